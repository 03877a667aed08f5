"""A decoder in TFLite's builtin operators, with the signatures that LiteRT-LM calls.

Each signature takes T tokens, their positions, an additive mask and every block's KV cache, and
returns the caches. `decode` has T = 1 and also returns the logits.
"""

from collections.abc import Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from distquant.base.tensorfile import as_bytes
from distquant.quant.formats import LayerFormat
from distquant.store.result import Result
from distquant.writers.mediapipe.flatbuffer import FLOAT32, INT32, Model, Subgraph, Value
from distquant.writers.mediapipe.traits import Rope, Traits, read_traits
from distquant.writers.mediapipe.weights import describe_parameters, stored_values

# A padded chunk must fit the free cache, so the small one lets a prompt come close to filling it.
PREFILL_LENGTHS = (128, 16)
_HIDDEN = 1e9  # taken from a score for each position that its key lies outside the window


def tflite_bytes(result: Result, context: int) -> Iterator[bytes | memoryview]:
    """The whole .tflite, in order, one tensor at a time."""
    model, traits = Model(describe_parameters(result)), read_traits(result.source)
    for length in PREFILL_LENGTHS:
        if length <= context:
            _Decoder(model, f"prefill_{length}", result, traits, length, context).prefill()
    _Decoder(model, "decode", result, traits, 1, context).decode()
    packed, offsets = model.pack()
    yield memoryview(packed)
    end, previous = len(packed), None
    for name, tensor in stored_values(result):
        if name != previous:
            yield bytes(offsets[name] - end)
            end, previous = offsets[name], name
        yield as_bytes(tensor).data
        end += tensor.nbytes


class _Decoder:
    def __init__(
        self, model: Model, name: str, result: Result, traits: Traits, length: int, context: int
    ) -> None:
        self._graph = graph = Subgraph(model, name)
        self._names, self._result, self._arch = model.parameters.keys(), result, result.arch
        self._traits, self._length, self._context = traits, length, context
        self._tokens = graph.input("tokens", (1, length), INT32)
        positions = graph.input("input_pos", (length,), INT32)
        self._mask = graph.input("mask", (1, 1, length, context))
        self._masks: dict[int | None, Value] = {}
        self._waves: dict[Rope, list[Value]] = {}
        self._positions = graph.apply("CAST", [positions], (length,))

        first, zero = graph.last_slice(positions, 0, 1), graph.constant([0])
        self._cache_starts = {
            "k": graph.concatenate([zero, zero, first, zero], 0),
            "v": graph.concatenate([zero, zero, zero, first], 0),
        }

    def prefill(self) -> None:
        """Nothing reads the last block's output, so it only fills its cache."""
        last = self._arch.blocks - 1
        self._update_cache(self._norm(self._run_blocks(last), f"blocks.{last}.attn_norm"), last)

    def decode(self) -> None:
        hidden = self._norm(self._run_blocks(self._arch.blocks), "final_norm")
        table = "embedding" if self._result.source.tied else "head"
        logits = self._linear(hidden, table, self._result.plan.head)
        self._graph.output("logits", self._capped(logits, self._arch.logit_cap))

    def _run_blocks(self, count: int) -> Value:
        graph, shape = self._graph, (self._length, self._arch.hidden_size)
        lookup = graph.reshape(self._tokens, self._length), graph.parameter("embedding.weight")
        hidden = graph.reshape(graph.apply("EMBEDDING_LOOKUP", [*lookup], shape), 1, *shape)
        if self._traits.embedding_scale != 1:
            hidden = graph.elementwise("MUL", hidden, self._traits.embedding_scale)
        for block in range(count):
            for part, compute in (("attn", self._attention), ("mlp", self._feed_forward)):
                name = f"blocks.{block}.{part}"
                change = compute(self._norm(hidden, f"{name}_norm"), block)
                hidden = graph.elementwise(
                    "ADD", hidden, self._any_norm(change, f"{name}_out_norm")
                )
        return hidden

    def _attention(self, x: Value, block: int) -> Value:
        graph, arch, length = self._graph, self._arch, self._length
        keys, values = self._update_cache(x, block)
        queries = self._rotate(self._heads(x, block, "q"), block)
        queries = graph.elementwise("MUL", queries, self._traits.query_scale)
        # The queries that share a KV head are stacked as rows, so the cache is never repeated.
        rows = (1, arch.kv_heads, arch.heads // arch.kv_heads * length)
        queries = graph.reshape(graph.transpose(queries, 0, 2, 1, 3), *rows, arch.head_dim)
        transposed = schema.BatchMatMulOptionsT(adjY=True)
        scores = graph.apply("BATCH_MATMUL", [queries, keys], (*rows, self._context), transposed)
        scores = self._capped(scores, self._traits.score_cap)
        scores = graph.elementwise("ADD", scores, self._mask_for(block))
        weights = graph.apply("SOFTMAX", [scores], scores.shape, schema.SoftmaxOptionsT(beta=1.0))
        mixed = graph.apply("BATCH_MATMUL", [weights, values], queries.shape, transposed)
        mixed = graph.reshape(mixed, 1, arch.heads, length, arch.head_dim)
        mixed = graph.transpose(mixed, 0, 2, 1, 3)
        mixed = graph.reshape(mixed, 1, length, arch.heads * arch.head_dim)
        return self._layer(mixed, block, "o")

    def _update_cache(self, x: Value, block: int) -> list[Value]:
        """Keys are [1, heads, context, head size] and values [1, heads, head size, context]."""
        graph, heads, size = self._graph, self._arch.kv_heads, self._arch.head_dim
        keys = graph.transpose(self._rotate(self._heads(x, block, "k"), block), 0, 2, 1, 3)
        values = graph.transpose(self._heads(x, block, "v"), 0, 2, 3, 1)
        caches = []
        for kind, new, shape in (
            ("k", keys, (1, heads, self._context, size)),
            ("v", values, (1, heads, size, self._context)),
        ):
            name, start = f"kv_cache_{kind}_{block}", self._cache_starts[kind]
            cache = graph.input(name, shape)
            caches.append(graph.apply("DYNAMIC_UPDATE_SLICE", [cache, new, start], shape))
            graph.output(name, caches[-1])
        return caches

    def _mask_for(self, block: int) -> Value:
        """The runtime's causal mask, narrowed to any window and repeated for stacked queries."""
        graph, window = self._graph, self._traits.windows[block]
        if window not in self._masks:
            mask = self._mask
            if window is not None and window < self._context:
                last_readers = graph.constant(np.arange(self._context) + window - 1, FLOAT32)
                readers = graph.reshape(self._positions, 1, 1, self._length, 1)
                late = graph.elementwise("RELU", graph.elementwise("SUB", readers, last_readers))
                mask = graph.elementwise("ADD", mask, graph.elementwise("MUL", late, -_HIDDEN))
            copies = self._arch.heads // self._arch.kv_heads
            self._masks[window] = graph.concatenate([mask] * copies, 2)
        return self._masks[window]

    def _heads(self, x: Value, block: int, role: str) -> Value:
        """[1, T, heads, head size]."""
        x, size = self._layer(x, block, role), self._arch.head_dim
        x = self._graph.reshape(x, 1, self._length, x.shape[-1] // size, size)
        return self._any_norm(x, f"blocks.{block}.{role}_norm")

    def _rotate(self, x: Value, block: int) -> Value:
        graph, rope = self._graph, self._traits.ropes[block]
        half, (cos, sin) = len(rope.frequencies), self._cos_and_sin(rope)
        spans = ((half, half), (0, half), (2 * half, self._arch.head_dim - 2 * half))
        swapped = graph.concatenate([graph.last_slice(x, at, n) for at, n in spans if n], 3)
        turned = graph.elementwise("MUL", swapped, sin)
        return graph.elementwise("ADD", graph.elementwise("MUL", x, cos), turned)

    def _cos_and_sin(self, rope: Rope) -> list[Value]:
        """Negating the first half's angles puts the rotation's sign into the sines. Channels
        past a partial rotary embedding get angle 0 and no gain, so they stay as they are."""
        if rope not in self._waves:
            graph, frequencies = self._graph, np.array(rope.frequencies)
            still = np.zeros(self._arch.head_dim - 2 * len(frequencies))
            signed = graph.constant([*-frequencies, *frequencies, *still], FLOAT32)
            gains = graph.constant([*[rope.gain] * 2 * len(frequencies), *still + 1], FLOAT32)
            positions = graph.reshape(self._positions, 1, self._length, 1, 1)
            angles = graph.elementwise("MUL", positions, signed)
            waves = (graph.elementwise(wave, angles) for wave in ("COS", "SIN"))
            self._waves[rope] = [graph.elementwise("MUL", wave, gains) for wave in waves]
        return self._waves[rope]

    def _feed_forward(self, x: Value, block: int) -> Value:
        graph, gate = self._graph, self._layer(x, block, "gate")
        if self._traits.activation == "gelu_pytorch_tanh":
            gate = graph.apply("GELU", [gate], gate.shape, schema.GeluOptionsT(approximate=True))
        else:
            gate = graph.elementwise("MUL", gate, graph.elementwise("LOGISTIC", gate))
        gated = graph.elementwise("MUL", gate, self._layer(x, block, "up"))
        return self._layer(gated, block, "down")

    def _capped(self, x: Value, cap: float | None) -> Value:
        if cap is None:
            return x
        squashed = self._graph.elementwise("TANH", self._graph.elementwise("MUL", x, 1 / cap))
        return self._graph.elementwise("MUL", squashed, cap)

    def _any_norm(self, x: Value, name: str) -> Value:
        """For a norm that only some families have."""
        return self._norm(x, name) if f"{name}.weight" in self._names else x

    def _norm(self, x: Value, name: str) -> Value:
        graph, epsilon = self._graph, self._result.source.config.rms_norm_eps
        squares, axis = graph.elementwise("MUL", x, x), graph.constant([len(x.shape) - 1])
        options = schema.ReducerOptionsT(keepDims=True)
        mean = graph.apply("MEAN", [squares, axis], (*x.shape[:-1], 1), options)
        inverse = graph.elementwise("RSQRT", graph.elementwise("ADD", mean, epsilon))
        normal = graph.elementwise("MUL", x, inverse)
        scaled = graph.elementwise("MUL", normal, graph.parameter(f"{name}.weight"))
        # Gemma multiplies by 1 + w. The file keeps w, since the sum would lose its last bits.
        return graph.elementwise("ADD", scaled, normal) if self._arch.family.norm_offset else scaled

    def _layer(self, x: Value, block: int, role: str) -> Value:
        return self._linear(x, f"blocks.{block}.{role}", self._result.format(block, role))

    def _linear(self, x: Value, name: str, fmt: LayerFormat) -> Value:
        """Integer weights make the operator round its input; DEQUANTIZE keeps it in float."""
        graph = self._graph
        weight = graph.parameter(f"{name}.weight")
        if fmt.weight and not fmt.input:
            weight = graph.apply("DEQUANTIZE", [weight], weight.shape)
        bias = graph.parameter(f"{name}.bias") if f"{name}.bias" in self._names else None
        options = schema.FullyConnectedOptionsT(
            keepNumDims=True, asymmetricQuantizeInputs=fmt.input is not None
        )
        shape = (*x.shape[:-1], weight.shape[0])
        return graph.apply("FULLY_CONNECTED", [x, weight, bias], shape, options)
