"""A decoder in TFLite's builtin operators, with the signatures that LiteRT-LM calls.

Each signature takes T tokens, their positions, an additive mask and every block's KV cache, and
returns the caches. `decode` has T = 1 and also returns the logits. Hidden states are [1, T, width].
"""

from collections.abc import Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from distquant.base.tensorfile import as_bytes
from distquant.quant.formats import LayerFormat
from distquant.store.result import Result
from distquant.writers.mediapipe.flatbuffer import FLOAT32, INT32, Model, Shape, Subgraph, Value
from distquant.writers.mediapipe.traits import Rope, Traits, read_traits
from distquant.writers.mediapipe.weights import describe_parameters, stored_values

# A padded chunk of the prompt must fit in the free part of the cache. So there is a small size too,
# which lets a prompt nearly fill the cache.
PREFILL_LENGTHS = (128, 16)
# An attention score loses this much for each position by which its key lies outside the window.
_WINDOW_PENALTY = 1e9


def tflite_bytes(result: Result, context: int) -> Iterator[bytes | memoryview]:
    """Yield the bytes of the whole `.tflite` file: the graph, then one parameter at a time."""
    model = Model(describe_parameters(result))
    traits = read_traits(result.source)
    for length in PREFILL_LENGTHS:
        if length <= context:
            _Decoder(model, f"prefill_{length}", result, traits, length, context).build_prefill()
    _Decoder(model, "decode", result, traits, 1, context).build_decode()

    flatbuffer, offsets = model.pack()
    yield memoryview(flatbuffer)

    position = len(flatbuffer)
    previous_name = None
    for name, chunk in stored_values(result):
        # A parameter may come in several chunks. Only the first is preceded by padding.
        if name != previous_name:
            yield bytes(offsets[name] - position)
            position = offsets[name]
            previous_name = name
        yield as_bytes(chunk).data
        position += chunk.nbytes


class _Decoder:
    """The builder of one signature, which takes `length` tokens and caches `context` of them."""

    def __init__(
        self, model: Model, name: str, result: Result, traits: Traits, length: int, context: int
    ) -> None:
        graph = Subgraph(model, name)
        self._graph = graph
        self._parameter_names = model.parameters.keys()
        self._result = result
        self._arch = result.arch
        self._traits = traits
        self._length = length
        self._context = context
        # Blocks with the same window share a mask, and those with the same rope share its tables.
        self._masks: dict[int | None, Value] = {}
        self._rope_tables: dict[Rope, tuple[Value, Value]] = {}

        self._tokens = graph.input("tokens", (1, length), INT32)
        positions = graph.input("input_pos", (length,), INT32)
        self._causal_mask = graph.input("mask", (1, 1, length, context))
        self._float_positions = graph.apply("CAST", [positions], (length,))

        # New keys and values go into the caches from the first token's position on.
        first_position = graph.slice_last_axis(positions, 0, 1)
        zero = graph.constant([0])
        self._cache_starts = {
            "k": graph.concatenate([zero, zero, first_position, zero], 0),
            "v": graph.concatenate([zero, zero, zero, first_position], 0),
        }

    def build_prefill(self) -> None:
        """Add the operators that fill every block's KV cache from a chunk of the prompt."""
        # Nothing reads the last block's output, so that block only fills its cache.
        last_block = self._arch.blocks - 1
        hidden = self._run_blocks(last_block)
        normed = self._rms_norm(hidden, f"blocks.{last_block}.attn_norm")
        self._update_caches(normed, last_block)

    def build_decode(self) -> None:
        """Add the operators that run the whole model on one token, and output its logits."""
        hidden = self._run_blocks(self._arch.blocks)
        hidden = self._rms_norm(hidden, "final_norm")
        table = "embedding" if self._result.source.tied else "head"
        logits = self._linear(hidden, table, self._result.plan.head)
        self._graph.output("logits", self._soft_cap(logits, self._arch.logit_cap))

    def _run_blocks(self, count: int) -> Value:
        """Return the hidden states after the embedding and the first `count` blocks."""
        hidden = self._embed_tokens()
        for block in range(count):
            prefix = f"blocks.{block}"
            attended = self._attention(self._rms_norm(hidden, f"{prefix}.attn_norm"), block)
            attended = self._optional_norm(attended, f"{prefix}.attn_out_norm")
            hidden = self._graph.elementwise("ADD", hidden, attended)

            fed = self._feed_forward(self._rms_norm(hidden, f"{prefix}.mlp_norm"), block)
            fed = self._optional_norm(fed, f"{prefix}.mlp_out_norm")
            hidden = self._graph.elementwise("ADD", hidden, fed)
        return hidden

    def _embed_tokens(self) -> Value:
        """Return the input tokens' embeddings as [1, T, width], scaled if the family does that."""
        graph = self._graph
        shape = (self._length, self._arch.hidden_size)
        tokens = graph.reshape(self._tokens, self._length)
        table = graph.parameter("embedding.weight")
        hidden = graph.reshape(graph.apply("EMBEDDING_LOOKUP", [tokens, table], shape), 1, *shape)
        if self._traits.embedding_scale != 1:
            hidden = graph.elementwise("MUL", hidden, self._traits.embedding_scale)
        return hidden

    def _attention(self, hidden: Value, block: int) -> Value:
        """Return the output of a block's attention over its whole KV cache, which this updates."""
        graph = self._graph
        arch = self._arch
        keys, values = self._update_caches(hidden, block)

        queries = self._apply_rope(self._project_heads(hidden, block, "q"), block)
        queries = graph.elementwise("MUL", queries, self._traits.query_scale)
        # The queries that share a KV head are stacked as rows, so the cache is never repeated.
        stacked = (1, arch.kv_heads, arch.heads // arch.kv_heads * self._length)
        queries = graph.transpose(queries, 0, 2, 1, 3)
        queries = graph.reshape(queries, *stacked, arch.head_dim)

        transposing = schema.BatchMatMulOptionsT(adjY=True)
        scores_shape = (*stacked, self._context)
        scores = graph.apply("BATCH_MATMUL", [queries, keys], scores_shape, transposing)
        scores = self._soft_cap(scores, self._traits.score_cap)
        scores = graph.elementwise("ADD", scores, self._attention_mask(block))
        weights = graph.apply("SOFTMAX", [scores], scores.shape, schema.SoftmaxOptionsT(beta=1.0))

        attended = graph.apply("BATCH_MATMUL", [weights, values], queries.shape, transposing)
        attended = graph.reshape(attended, 1, arch.heads, self._length, arch.head_dim)
        attended = graph.transpose(attended, 0, 2, 1, 3)
        attended = graph.reshape(attended, 1, self._length, arch.heads * arch.head_dim)
        return self._block_linear(attended, block, "o")

    def _update_caches(self, hidden: Value, block: int) -> tuple[Value, Value]:
        """Write a block's new keys and values into its caches, and return the two caches.

        Keys are [1, KV heads, context, head size], and values [1, KV heads, head size, context].
        """
        keys = self._apply_rope(self._project_heads(hidden, block, "k"), block)
        keys = self._graph.transpose(keys, 0, 2, 1, 3)
        values = self._project_heads(hidden, block, "v")
        values = self._graph.transpose(values, 0, 2, 3, 1)

        heads = self._arch.kv_heads
        head_dim = self._arch.head_dim
        key_cache = self._write_cache("k", block, keys, (1, heads, self._context, head_dim))
        value_cache = self._write_cache("v", block, values, (1, heads, head_dim, self._context))
        return key_cache, value_cache

    def _write_cache(self, kind: str, block: int, new: Value, shape: Shape) -> Value:
        """Take a block's `k` or `v` cache as an input, write `new` into it, and output it."""
        name = f"kv_cache_{kind}_{block}"
        cache = self._graph.input(name, shape)
        start = self._cache_starts[kind]
        updated = self._graph.apply("DYNAMIC_UPDATE_SLICE", [cache, new, start], shape)
        self._graph.output(name, updated)
        return updated

    def _attention_mask(self, block: int) -> Value:
        """Return a block's additive mask, repeated for each query head that shares a KV head.

        It is the runtime's causal mask, narrowed to the block's sliding window if it has one.
        """
        window = self._traits.windows[block]
        if window not in self._masks:
            mask = self._causal_mask
            if window is not None and window < self._context:
                mask = self._graph.elementwise("ADD", mask, self._window_mask(window))
            copies = self._arch.heads // self._arch.kv_heads
            self._masks[window] = self._graph.concatenate([mask] * copies, 2)
        return self._masks[window]

    def _window_mask(self, window: int) -> Value:
        """Return a [1, 1, T, context] mask that hides keys `window` or more positions back."""
        graph = self._graph
        last_query_of_key = graph.constant(np.arange(self._context) + window - 1, FLOAT32)
        query_positions = graph.reshape(self._float_positions, 1, 1, self._length, 1)
        distance = graph.elementwise("SUB", query_positions, last_query_of_key)
        distance_outside = graph.elementwise("RELU", distance)
        return graph.elementwise("MUL", distance_outside, -_WINDOW_PENALTY)

    def _project_heads(self, hidden: Value, block: int, role: str) -> Value:
        """Return a block's `q`, `k` or `v` as [1, T, heads, head size], after any norm of heads."""
        projected = self._block_linear(hidden, block, role)
        head_dim = self._arch.head_dim
        head_count = projected.shape[-1] // head_dim
        heads = self._graph.reshape(projected, 1, self._length, head_count, head_dim)
        return self._optional_norm(heads, f"blocks.{block}.{role}_norm")

    def _apply_rope(self, heads: Value, block: int) -> Value:
        """Apply a block's rotary embedding to queries or keys of [1, T, heads, head size]."""
        graph = self._graph
        rope = self._traits.ropes[block]
        cos, sin = self._cos_and_sin(rope)

        # Swap the two halves of the rotated channels. Any other channels stay where they are.
        half = len(rope.frequencies)
        parts = [graph.slice_last_axis(heads, half, half), graph.slice_last_axis(heads, 0, half)]
        unrotated = self._arch.head_dim - 2 * half
        if unrotated:
            parts.append(graph.slice_last_axis(heads, 2 * half, unrotated))
        swapped = graph.concatenate(parts, 3)

        sin_term = graph.elementwise("MUL", swapped, sin)
        cos_term = graph.elementwise("MUL", heads, cos)
        return graph.elementwise("ADD", cos_term, sin_term)

    def _cos_and_sin(self, rope: Rope) -> tuple[Value, Value]:
        """Return the rotary cosines and sines at the input's positions, as [1, T, 1, head size].

        Negating the first half's angles puts the rotation's sign into the sines. Channels past a
        partial rotary embedding get an angle of 0 and a gain of 1, so they stay as they are.
        """
        if rope in self._rope_tables:
            return self._rope_tables[rope]

        graph = self._graph
        half = np.array(rope.frequencies)
        rotated = 2 * len(half)
        unrotated = self._arch.head_dim - rotated
        frequencies = graph.constant(np.concatenate([-half, half, np.zeros(unrotated)]), FLOAT32)
        gains = graph.constant([rope.gain] * rotated + [1.0] * unrotated, FLOAT32)

        positions = graph.reshape(self._float_positions, 1, self._length, 1, 1)
        angles = graph.elementwise("MUL", positions, frequencies)
        cos = graph.elementwise("MUL", graph.elementwise("COS", angles), gains)
        sin = graph.elementwise("MUL", graph.elementwise("SIN", angles), gains)
        self._rope_tables[rope] = (cos, sin)
        return cos, sin

    def _feed_forward(self, hidden: Value, block: int) -> Value:
        """Return `down(activation(gate(hidden)) * up(hidden))`, with GELU or SiLU."""
        graph = self._graph
        gate = self._block_linear(hidden, block, "gate")
        if self._traits.activation == "gelu_pytorch_tanh":
            gate = graph.apply("GELU", [gate], gate.shape, schema.GeluOptionsT(approximate=True))
        else:
            gate = graph.elementwise("MUL", gate, graph.elementwise("LOGISTIC", gate))
        up = self._block_linear(hidden, block, "up")
        return self._block_linear(graph.elementwise("MUL", gate, up), block, "down")

    def _soft_cap(self, value: Value, cap: float | None) -> Value:
        """Return `cap * tanh(value / cap)`, or the value itself if there is no cap."""
        if cap is None:
            return value
        scaled = self._graph.elementwise("MUL", value, 1 / cap)
        squashed = self._graph.elementwise("TANH", scaled)
        return self._graph.elementwise("MUL", squashed, cap)

    def _optional_norm(self, value: Value, name: str) -> Value:
        """Apply the RMS norm of this name if the model has it, as only some families do."""
        if f"{name}.weight" not in self._parameter_names:
            return value
        return self._rms_norm(value, name)

    def _rms_norm(self, value: Value, name: str) -> Value:
        """Apply the RMS norm of this name over the last axis."""
        graph = self._graph
        squares = graph.elementwise("MUL", value, value)
        last_axis = graph.constant([len(value.shape) - 1])
        options = schema.ReducerOptionsT(keepDims=True)
        mean = graph.apply("MEAN", [squares, last_axis], (*value.shape[:-1], 1), options)
        mean = graph.elementwise("ADD", mean, self._result.source.config.rms_norm_eps)
        normalized = graph.elementwise("MUL", value, graph.elementwise("RSQRT", mean))

        scaled = graph.elementwise("MUL", normalized, graph.parameter(f"{name}.weight"))
        if self._arch.family.norm_offset:
            # Gemma multiplies by 1 + w. The file keeps w, since the sum would lose its last bits.
            return graph.elementwise("ADD", scaled, normalized)
        return scaled

    def _block_linear(self, value: Value, block: int, role: str) -> Value:
        """Apply a block's linear layer of this role, in the format that the plan gives it."""
        return self._linear(value, f"blocks.{block}.{role}", self._result.format(block, role))

    def _linear(self, value: Value, name: str, layer_format: LayerFormat) -> Value:
        """Apply the linear layer of this name, with its bias if it has one."""
        graph = self._graph
        weight = graph.parameter(f"{name}.weight")
        # Given integer weights, the operator quantizes its input too. So a weight-only format
        # dequantizes them first.
        if layer_format.weight and not layer_format.input:
            weight = graph.apply("DEQUANTIZE", [weight], weight.shape)
        bias = None
        if f"{name}.bias" in self._parameter_names:
            bias = graph.parameter(f"{name}.bias")

        options = schema.FullyConnectedOptionsT(
            keepNumDims=True, asymmetricQuantizeInputs=layer_format.input is not None
        )
        shape = (*value.shape[:-1], weight.shape[0])
        return graph.apply("FULLY_CONNECTED", [value, weight, bias], shape, options)
