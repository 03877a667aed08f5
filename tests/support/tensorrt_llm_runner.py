"""Runs an engine-build checkpoint rank by rank, as TensorRT-LLM's model classes describe it.

It imports nothing of distquant. Every tensor must have the name, shape and type that TensorRT-LLM
declares for it, and none may be left over.
"""

import json
import math
from fnmatch import fnmatchcase

import torch
import yaml
from safetensors.torch import load_file
from torch.nn import functional
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

FP8 = torch.float8_e4m3fn
INT8 = torch.int8
F32 = torch.float32
LARGEST_CODE = {FP8: 448, INT8: 127}
INT8_PER_TOKEN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
INT8_STATIC = "W8A8_SQ_PER_CHANNEL"
AWQ = "W4A16_AWQ"
# These algorithms quantize both weights and inputs, to codes of this type.
CODE_TYPES = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, INT8_PER_TOKEN: INT8, INT8_STATIC: INT8}

# These families have RMS norms and gated feed-forward layers.
LLAMA_LIKE = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Phi3",
    "Gemma",
    "Gemma2",
    "Gemma3",
)


def engine_logits(folder, tokens, as_eval=True):
    """Return the logits that the checkpoint in `folder` gives for [sequences, length] tokens."""
    return Engine(folder, as_eval).logits(tokens)


def soft_cap(values, cap):
    return (values / cap).tanh() * cap if cap else values


def swiglu(values):
    linear, gate = values.chunk(2, -1)
    return linear * functional.silu(gate)


def fake_quantize(values, scale, dtype):
    """Return the values after rounding them to FP8 or INT8 codes on this scale."""
    codes = (values / scale).clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    codes = codes.to(FP8).float() if dtype == FP8 else codes.round()
    return codes * scale


def fake_quantize_ranks(tensors, scales, dtype):
    """Quantize each rank's tensor on that rank's scale."""
    pairs = zip(tensors, scales, strict=True)
    return [fake_quantize(tensor, scale, dtype) for tensor, scale in pairs]


def on_each_rank(function, *arguments):
    """Call a function once for each rank. Every argument is a list with one entry for each rank."""
    return [function(*entries) for entries in zip(*arguments, strict=True)]


class Engine:
    """A checkpoint, which can be run once. What differs between ranks is kept in lists, by rank.

    TensorRT-LLM finds the scales of tokens and of W8A16 rows on each rank alone, and those of
    W8A16 with 128 steps. `as_eval` finds them over all ranks and with 127, as `eval` does.
    """

    def __init__(self, folder, as_eval):
        config = json.loads((folder / "config.json").read_text())
        self.config = config
        self.as_eval = as_eval
        self.dtype = getattr(torch, config["dtype"])

        self.algorithm = config["quantization"]["quant_algo"]
        self.excluded = config["quantization"]["exclude_modules"]
        if self.excluded is not None:
            # Not all algorithms read the list. It replaces the default, which excludes the tables.
            assert "PER_TOKEN" not in self.algorithm
            tables = ("lm_head", "transformer.vocab_embedding", "transformer.position_embedding")
            assert all(map(self.is_excluded, tables))

        self.tp = config["mapping"]["tp_size"]
        self.pp = config["mapping"]["pp_size"]
        world_size = self.tp * self.pp
        assert config["mapping"]["world_size"] == world_size
        self.files = [load_file(folder / f"rank{rank}.safetensors") for rank in range(world_size)]

        self.width = config["hidden_size"]
        self.head_size = config["head_size"]
        self.heads_per_rank = config["num_attention_heads"] // self.tp
        self.kv_heads_per_rank = math.ceil(config["num_key_value_heads"] / self.tp)

        self.family = config["architecture"].removesuffix("ForCausalLM")
        assert self.pp == 1 or self.family not in ("GPTJ", "Phi3", "OPT", "Bloom")
        self.is_llama_like = self.family in LLAMA_LIKE
        self.is_later_gemma = self.family in ("Gemma2", "Gemma3")
        self.norms_come_first = self.family != "OPT" or config["do_layer_norm_before"]
        self.has_parallel_blocks = self.family == "GPTJ" or config.get("parallel_attention", False)

        self.windows = [config["max_position_embeddings"]]
        if (folder / "serve.yaml").exists():
            options = yaml.safe_load((folder / "serve.yaml").read_text())
            self.windows = options["kv_cache_config"]["max_attention_window"]

    def logits(self, tokens):
        """Run every pipeline stage in turn, and check that no tensor is left over."""
        self.stage_files = self.files[: self.tp]
        hidden = self.embed(tokens)

        layers_per_stage = self.config["num_hidden_layers"] // self.pp
        for stage in range(self.pp):
            self.stage_files = self.files[stage * self.tp : (stage + 1) * self.tp]
            for index_in_stage in range(layers_per_stage):
                self.layer_index = stage * layers_per_stage + index_in_stage
                window = self.windows[self.layer_index % len(self.windows)]
                hidden = self.layer(f"transformer.layers.{index_in_stage}", hidden, window)

        logits = self.head(hidden)
        assert not any(self.files), "tensors that TensorRT-LLM would not ask for"
        return logits

    def is_excluded(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.excluded or ())

    def take(self, name, shape, dtype=None):
        """Remove a tensor from each rank of the current stage, and return them in float32."""
        tensors = [file.pop(name) for file in self.stage_files]
        for tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (shape, dtype or self.dtype), name
        return [tensor.float() for tensor in tensors]

    def replicate(self, value):
        return [value] * self.tp

    def embed(self, tokens):
        """Return the hidden states that enter the first layer."""
        config = self.config
        hidden = self.look_up("transformer.vocab_embedding", config["vocab_size"], tokens)
        if self.family.startswith("Gemma"):
            hidden = hidden * self.width**0.5
        if self.family == "Bloom":
            hidden = self.replicated_norm("transformer.ln_embed", hidden)
        if config["position_embedding_type"] == "learned_absolute":
            positions = torch.arange(tokens.shape[1])
            size = config["max_position_embeddings"]
            hidden = hidden + self.look_up("transformer.position_embedding", size, positions)
        return hidden

    def look_up(self, name, size, ids):
        """Return rows of a table of `size` rows, which the ranks split between them."""
        assert self.config["use_parallel_embedding"] and self.config["embedding_sharding_dim"] == 0
        rows_per_rank = math.ceil(size / self.tp)
        table = torch.cat(self.take(f"{name}.weight", (rows_per_rank, self.width)))
        return table[ids]

    def head(self, hidden):
        """Return the logits for the last layer's hidden states, without the padding's."""
        vocab_size = self.config["vocab_size"]
        inputs = self.replicate(hidden)
        if self.norms_come_first:
            inputs = self.norm("transformer.ln_f", inputs)

        rows_per_rank = math.ceil(vocab_size / self.tp)
        weights = self.take("lm_head.weight", (rows_per_rank, self.width))
        biases = self.replicate(None)
        if self.family == "GPTJ":
            biases = self.take("lm_head.bias", (rows_per_rank,))
        logits = torch.cat(on_each_rank(functional.linear, inputs, weights, biases), -1)
        return soft_cap(logits[..., :vocab_size], self.config.get("final_logit_softcapping"))

    def norm(self, name, inputs):
        """Apply each rank's copy of a norm to that rank's input."""
        shape = inputs[0].shape[-1:]
        shapes = self.replicate(shape)
        epsilons = self.replicate(self.config["norm_epsilon"])
        weights = self.take(f"{name}.weight", shape)
        if self.algorithm == INT8_PER_TOKEN and not name.endswith(("ln_f", "ln_embed")):
            assert self.take(f"{name}.scale_to_int", (1,), F32) == self.replicate(1)
        if self.is_llama_like:
            return on_each_rank(functional.rms_norm, inputs, shapes, weights, epsilons)
        biases = self.take(f"{name}.bias", shape)
        return on_each_rank(functional.layer_norm, inputs, shapes, weights, biases, epsilons)

    def replicated_norm(self, name, hidden):
        """Apply a norm to hidden states that all ranks share, and check that the ranks agree."""
        first, *others = self.norm(name, self.replicate(hidden))
        assert all(torch.equal(other, first) for other in others)
        return first

    def layer(self, name, hidden, window):
        """Return the hidden states after one decoder layer, whose norms are as its family's."""
        config = self.config
        inputs = self.replicate(hidden)
        if not self.norms_come_first:
            hidden = hidden + self.attention(f"{name}.attention", inputs, window)
            hidden = self.replicated_norm(f"{name}.input_layernorm", hidden)
            hidden = hidden + self.mlp(f"{name}.mlp", self.replicate(hidden))
            return self.replicated_norm(f"{name}.post_layernorm", hidden)

        normed = self.norm(f"{name}.input_layernorm", inputs)
        attended = self.attention(f"{name}.attention", normed, window)
        if self.is_later_gemma:  # These also have norms on what joins the residual stream.
            hidden = hidden + self.replicated_norm(f"{name}.post_layernorm", attended)
            normed = self.norm(f"{name}.pre_feedforward_layernorm", self.replicate(hidden))
            fed = self.mlp(f"{name}.mlp", normed)
            return hidden + self.replicated_norm(f"{name}.post_feedforward_layernorm", fed)

        hidden = hidden + attended
        if not self.has_parallel_blocks:
            normed = self.norm(f"{name}.post_layernorm", self.replicate(hidden))
        elif config.get("new_decoder_architecture") and config["num_ln_in_parallel_attn"] == 2:
            normed = self.norm(f"{name}.mlp_layernorm", inputs)
        if "moe" in config:
            return hidden + self.mixture_of_experts(f"{name}.mlp", normed)
        return hidden + self.mlp(f"{name}.mlp", normed)

    def has_bias(self, key):
        """Return the `attn_bias` or `mlp_bias` setting, which some families fix or share."""
        fixed = {"Phi3": False, "OPT": True, "Bloom": True, "GPTJ": key == "mlp_bias"}
        if self.family in fixed:
            return fixed[self.family]
        return self.config[key if self.is_llama_like else "bias"]

    def mlp(self, name, inputs):
        """Return the output of a dense feed-forward module, summed over the ranks."""
        size = self.config["intermediate_size"] // self.tp
        has_bias = self.has_bias("mlp_bias")
        if self.config["hidden_act"] == "swiglu":
            fused = self.column_parallel(f"{name}.fc", inputs, 2 * size, has_bias)
            return self.row_parallel(f"{name}.proj", on_each_rank(swiglu, fused), has_bias)

        # BLOOM's `gelu` is the tanh form, as is TensorRT-LLM's.
        activation = ACT2FN["gelu_new" if self.family == "Bloom" else self.config["hidden_act"]]
        inner = on_each_rank(activation, self.column_parallel(f"{name}.fc", inputs, size, has_bias))
        if self.is_llama_like:
            gates = self.column_parallel(f"{name}.gate", inputs, size, has_bias)
            inner = on_each_rank(torch.mul, inner, gates)
        return self.row_parallel(f"{name}.proj", inner, has_bias)

    def mixture_of_experts(self, name, inputs):
        """Return the experts' output. Every expert runs on every token, most with a share of 0."""
        assert self.algorithm in (None, "FP8", "W8A16", AWQ)
        assert self.config["hidden_act"] == "swiglu"
        count = self.config["moe"]["num_experts"]
        shares = self.route(f"{name}.router", inputs)
        self.unstack_experts(name, count)

        size_key = "moe_intermediate_size" if "qwen_type" in self.config else "intermediate_size"
        size = self.config[size_key] // self.tp
        total = 0
        for expert in range(count):
            fused = self.products(f"{name}.fc", inputs, 2 * size, is_row=False, expert=expert)
            inner = on_each_rank(swiglu, fused)
            outputs = self.products(f"{name}.proj", inner, self.width, is_row=True, expert=expert)
            expert_shares = [rank_shares[..., expert, None] for rank_shares in shares]
            total = total + sum(on_each_rank(torch.mul, outputs, expert_shares))
        return total

    def route(self, name, inputs):
        """Return each token's share for each expert, as each rank finds it by itself."""
        moe = self.config["moe"]
        assert self.excluded is None or self.is_excluded(name)
        assert moe["normalization_mode"] in (0, 1)
        routers = self.take(f"{name}.weight", (moe["num_experts"], self.width), F32)
        shares = []
        for logits in on_each_rank(functional.linear, inputs, routers):
            best, chosen = logits.softmax(-1).topk(moe["top_k"])
            if moe["normalization_mode"] == 1:
                best = best / best.sum(-1, keepdim=True)
            shares.append(torch.zeros_like(logits).scatter(-1, chosen, best))
        return shares

    def unstack_experts(self, name, count):
        """Split `fc.weight` into `fc#0.weight` and so on. All experts scale their inputs alike."""
        for file in self.stage_files:
            for key in [key for key in file if key.startswith(f"{name}.")]:
                module, _, kind = key.rpartition(".")
                tensor = file.pop(key)
                is_stacked = kind in ("weight", "weights_scaling_factor")
                by_expert = tensor if is_stacked else [tensor] * count
                assert len(by_expert) == count
                for expert, part in enumerate(by_expert):
                    file[f"{module}#{expert}.{kind}"] = part

    def attention(self, name, inputs, window):
        """Return the output of an attention module, summed over the ranks."""
        config = self.config
        has_bias = self.has_bias("attn_bias")
        head_counts = (self.heads_per_rank, self.kv_heads_per_rank, self.kv_heads_per_rank)
        size = sum(head_counts) * self.head_size

        def split_heads(fused):
            heads = fused.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            return heads.split(head_counts, 1)

        fused = self.column_parallel(f"{name}.qkv", inputs, size, has_bias)
        queries, keys, values = zip(*on_each_rank(split_heads, fused), strict=True)
        if config.get("qwen_type") in ("qwen3", "qwen3_moe") or self.family == "Gemma3":
            queries = self.norm(f"{name}.q_layernorm", queries)
            keys = self.norm(f"{name}.k_layernorm", keys)
        queries = on_each_rank(self.rotate, queries)
        keys = on_each_rank(self.rotate, keys)

        cache_algorithm = config["quantization"]["kv_cache_quant_algo"]
        if cache_algorithm:
            scales = self.take(f"{name}.kv_cache_scaling_factor", (1,), F32)
            cache_type = {"FP8": FP8, "INT8": INT8}[cache_algorithm]
            keys = fake_quantize_ranks(keys, scales, cache_type)
            values = fake_quantize_ranks(values, scales, cache_type)

        length = inputs[0].shape[1]
        masks = [self.mask(length, window, tp_rank) for tp_rank in range(self.tp)]
        attended = on_each_rank(self.attend, queries, keys, values, masks)
        # Qwen has biases only in its queries, keys and values.
        return self.row_parallel(f"{name}.dense", attended, has_bias and "qwen_type" not in config)

    def attend(self, queries, keys, values, mask):
        """Return one rank's attention, from tensors of [sequences, heads, length, head size]."""
        copies = self.heads_per_rank // self.kv_heads_per_rank
        keys = keys.repeat_interleave(copies, 1)
        values = values.repeat_interleave(copies, 1)
        scalar = self.config["query_pre_attn_scalar"] if self.is_later_gemma else self.head_size
        cap = self.config["attn_logit_softcapping"] if self.family == "Gemma2" else None
        scores = soft_cap(queries @ keys.mT / scalar**0.5, cap) + mask
        return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)

    def mask(self, length, window, tp_rank):
        """Return what is added to a rank's attention scores: a causal window, and any ALiBi."""
        positions = torch.arange(length)
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf)
        kind = self.config["position_embedding_type"]
        if not kind.startswith("alibi"):
            return mask

        # These slopes are right only if the number of heads is a power of two.
        head_numbers = torch.arange(self.heads_per_rank) + tp_rank * self.heads_per_rank + 1
        slopes = 2 ** (-8 * head_numbers / (self.heads_per_rank * self.tp))
        scale = self.head_size**-0.5 if kind == "alibi_with_scale" else 1
        return mask + slopes[:, None, None] * positions * scale

    def rotate(self, heads):
        """Apply any rotary embedding to [sequences, heads, length, head size] queries or keys."""
        kind = self.config["position_embedding_type"]
        if "rope" not in kind:
            return heads
        size = self.config.get("rotary_dim", int(self.head_size * self.config.get("rotary_pct", 1)))
        find_tables = self.longrope_tables if kind == "long_rope" else self.rope_tables
        cos, sin = find_tables(heads.shape[2], size)

        if kind == "rope_gptj":  # GPT-J pairs neighbouring channels, and the others two halves.
            first = slice(0, size, 2)
            second = slice(1, size, 2)
        else:
            first = slice(0, size // 2)
            second = slice(size // 2, size)
        rotated = heads.clone()
        rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
        rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return rotated

    def rope_tables(self, length, size):
        """Return the current layer's rotary cosines and sines, each [length, size / 2]."""
        config = self.config
        base = config.get("rotary_base", 10000.0)
        if self.family == "Gemma3" and (self.layer_index + 1) % config["_sliding_window_pattern"]:
            base = config["rope_local_base_freq"]
        scaling = config.get("rotary_scaling") or {}
        rope = {**scaling, "rope_type": scaling.get("type", "default"), "rope_theta": base}
        if rope["rope_type"] == "yarn":
            rope.setdefault("original_max_position_embeddings", 4096)

        limit = config["max_position_embeddings"]
        settings = LlamaConfig(head_dim=size, max_position_embeddings=limit, rope_parameters=rope)
        cos, sin = LlamaRotaryEmbedding(settings)(torch.empty(0), torch.arange(length)[None])
        return cos[0, :, : size // 2], sin[0, :, : size // 2]

    def longrope_tables(self, length, size):
        """Return LongRoPE's cosines and sines, each [length, size / 2]."""
        config = self.config
        original_length = config["original_max_position_embeddings"]
        if length > original_length:
            factors = config["longrope_scaling_long_factors"]
        else:
            factors = config["longrope_scaling_short_factors"]
        periods = torch.tensor(factors) * config["rotary_base"] ** (torch.arange(0, size, 2) / size)
        extension = max(1, config["max_position_embeddings"] / original_length)
        gain = math.sqrt(1 + math.log(extension) / math.log(original_length))
        angles = torch.arange(length)[:, None] / periods
        return angles.cos() * gain, angles.sin() * gain

    def column_parallel(self, name, inputs, size, has_bias):
        """Apply a layer whose outputs the ranks split, and return each rank's `size` outputs."""
        outputs = self.products(name, inputs, size, is_row=False)
        if not has_bias:
            return outputs
        return on_each_rank(torch.add, outputs, self.take(f"{name}.bias", (size,)))

    def row_parallel(self, name, inputs, has_bias):
        """Apply a layer whose inputs the ranks split, and return the sum of the ranks' outputs."""
        total = sum(self.products(name, inputs, self.width, is_row=True))
        if not has_bias:
            return total

        biases = self.take(f"{name}.bias", (self.width,))
        if self.algorithm == AWQ:
            # The loader clears the biases of all ranks but the first, and each kernel adds its own.
            biases[1:] = [torch.zeros_like(bias) for bias in biases[1:]]
            if not self.is_excluded(name):
                return total + sum(biases)
        if self.has_parallel_blocks:
            # Each rank adds its own bias before the sum. For GPT-J, the loader clears all but one.
            return total + (biases[0] if self.family == "GPTJ" else sum(biases))
        assert all(torch.equal(bias, biases[0]) for bias in biases)
        return total + biases[0]

    def products(self, name, inputs, size, is_row, expert=None):
        """Return each rank's input times its [size, in] weight, by the layer's algorithm."""
        # Experts are excluded by the name of the module above them.
        is_excluded = self.is_excluded(name if expert is None else name.rpartition(".")[0])
        if self.algorithm == "W8A16":  # The loader must round exactly the layers that are swapped.
            assert self.is_excluded(f"{name}.weight") == is_excluded
        algorithm = None if is_excluded else self.algorithm
        if expert is not None:
            name = f"{name}#{expert}"

        if algorithm == AWQ:
            return self.awq_products(name, inputs, size, is_row)
        if algorithm in CODE_TYPES:
            return self.eight_bit_products(name, inputs, size, is_row)
        weights = self.take(f"{name}.weight", (size, inputs[0].shape[-1]))
        if algorithm == "W8A16":
            steps = 127 if self.as_eval else 128
            scales = [peak / steps for peak in self.row_peaks(weights, is_row)]
            weights = fake_quantize_ranks(weights, scales, INT8)
        return on_each_rank(functional.linear, inputs, weights)

    def eight_bit_products(self, name, inputs, size, is_row):
        """Return each rank's product for a layer whose weights and inputs are FP8 or INT8."""
        algorithm = self.algorithm
        code_type = CODE_TYPES[algorithm]
        width = inputs[0].shape[-1]
        codes = self.take(f"{name}.weight", (size, width), code_type)
        if algorithm == INT8_STATIC:
            multipliers = self.take(f"{name}.prequant_scaling_factor", (width,))
            inputs = on_each_rank(torch.mul, inputs, multipliers)
        if algorithm == INT8_PER_TOKEN and is_row:
            inputs = on_each_rank(torch.div, inputs, self.take(f"{name}.smoother", (1, width), F32))

        if "PER_TOKEN" in algorithm:
            shape = (1, size) if algorithm == INT8_PER_TOKEN else (size,)
            weight_scales = self.take(f"{name}.per_channel_scale", shape, F32)
            peaks = self.row_peaks(inputs, is_row)
            input_scales = [peak / LARGEST_CODE[code_type] for peak in peaks]
        else:
            shape = (1,) if algorithm == "FP8" else (size,)
            weight_scales = self.take(f"{name}.weights_scaling_factor", shape, F32)
            input_scales = self.take(f"{name}.activation_scaling_factor", (1,), F32)

        weights = on_each_rank(torch.mul, codes, [scale.view(-1, 1) for scale in weight_scales])
        inputs = fake_quantize_ranks(inputs, input_scales, code_type)
        return on_each_rank(functional.linear, inputs, weights)

    def awq_products(self, name, inputs, size, is_row):
        """Return each rank's product for a layer of packed 4-bit weights with scales by group."""
        settings = self.config["quantization"]
        group_size = settings["group_size"]
        assert group_size in (64, 128)
        assert settings["pre_quant_scale"] and not settings["has_zero_point"]
        width = inputs[0].shape[-1]
        whole_shape = (width * self.tp, size) if is_row else (width, size * self.tp)
        for side in whole_shape:
            assert side % (group_size * self.tp) == 0, "the layer would be padded"

        def product(rank_input, packed, scales, multiplier):
            # A byte's low four bits are an even row's code, and its high four the next row's.
            codes = torch.empty(size, width)
            codes[0::2] = (packed + 8) % 16 - 8
            codes[1::2] = packed // 16
            weight = codes * scales.to(self.dtype).float().repeat_interleave(group_size, 1)
            return functional.linear(rank_input * multiplier, weight)

        return on_each_rank(
            product,
            inputs,
            self.take(f"{name}.weight", (size // 2, width), INT8),
            self.take(f"{name}.weights_scaling_factor", (size, width // group_size), F32),
            self.take(f"{name}.prequant_scaling_factor", (width,)),
        )

    def row_peaks(self, tensors, is_row):
        """Return the largest magnitude in each row of each rank's tensor.

        The ranks of a row-parallel layer each hold a part of every row, which `eval` takes whole.
        """
        peaks = [tensor.abs().amax(-1, keepdim=True) for tensor in tensors]
        if is_row and self.as_eval:
            return self.replicate(torch.stack(peaks).amax(0))
        return peaks
