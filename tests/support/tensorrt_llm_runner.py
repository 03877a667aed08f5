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

FP8, INT8, F32 = torch.float8_e4m3fn, torch.int8, torch.float32
LARGEST = {FP8: 448, INT8: 127}
PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
AWQ = "W4A16_AWQ"
# quant_algo -> the type of its codes
CODES = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, PLUGIN: INT8, "W8A8_SQ_PER_CHANNEL": INT8}

RMS = (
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


def capped(values, cap):
    return (values / cap).tanh() * cap if cap else values


def swiglu(values):
    linear, gate = values.chunk(2, -1)
    return linear * functional.silu(gate)


def rounded(values, scale, dtype):
    codes = (values / scale).clamp(-LARGEST[dtype], LARGEST[dtype])
    return (codes.to(FP8).float() if dtype == FP8 else codes.round()) * scale


class Engine:
    """TensorRT-LLM finds the scales of tokens and of W8A16 rows on each rank alone, and those of
    W8A16 with 128 steps. `as_eval` finds them over all ranks and with 127, as `eval` does."""

    def __init__(self, folder, as_eval):
        self.config = config = json.loads((folder / "config.json").read_text())
        self.as_eval, self.dtype = as_eval, getattr(torch, config["dtype"])
        self.algorithm = config["quantization"]["quant_algo"]
        self.excluded = config["quantization"]["exclude_modules"]
        if self.excluded is not None:  # a list replaces the default, and not all algorithms read it
            assert "PER_TOKEN" not in self.algorithm
            tables = ("lm_head", "transformer.vocab_embedding", "transformer.position_embedding")
            assert all(map(self.spares, tables))
        self.tp, self.pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
        assert config["mapping"]["world_size"] == self.tp * self.pp
        self.files = [load_file(folder / f"rank{n}.safetensors") for n in range(self.tp * self.pp)]
        self.width, self.head_size = config["hidden_size"], config["head_size"]
        self.heads = config["num_attention_heads"] // self.tp
        self.kv_heads = -(-config["num_key_value_heads"] // self.tp)
        self.family = config["architecture"].removesuffix("ForCausalLM")
        self.rms = self.family in RMS
        self.outer_norms = self.family in ("Gemma2", "Gemma3")  # on what joins the residual stream
        self.norms_first = self.family != "OPT" or config["do_layer_norm_before"]
        assert self.pp == 1 or self.family not in ("GPTJ", "Phi3", "OPT", "Bloom")
        self.parallel = self.family == "GPTJ" or config.get("parallel_attention", False)
        self.windows = [config["max_position_embeddings"]]
        if (folder / "serve.yaml").exists():
            options = yaml.safe_load((folder / "serve.yaml").read_text())
            self.windows = options["kv_cache_config"]["max_attention_window"]

    def logits(self, tokens):
        config, depth = self.config, self.config["num_hidden_layers"] // self.pp
        self.ranks = self.files[: self.tp]
        hidden = self.embed("transformer.vocab_embedding", config["vocab_size"], tokens)
        if self.family.startswith("Gemma"):
            hidden = hidden * self.width**0.5
        if self.family == "Bloom":
            hidden = self.norm_once("transformer.ln_embed", hidden)
        if config["position_embedding_type"] == "learned_absolute":
            positions = torch.arange(tokens.shape[1])
            size = config["max_position_embeddings"]
            hidden = hidden + self.embed("transformer.position_embedding", size, positions)
        for stage in range(self.pp):
            self.ranks = self.files[stage * self.tp : (stage + 1) * self.tp]
            for local in range(depth):
                self.index = stage * depth + local
                window = self.windows[self.index % len(self.windows)]
                hidden = self.layer(f"transformer.layers.{local}", hidden, window)
        rows = -(-config["vocab_size"] // self.tp)
        hidden = [hidden] * self.tp
        if self.norms_first:
            hidden = self.norm("transformer.ln_f", hidden)
        weights = self.take("lm_head.weight", (rows, self.width))
        biases = self.take("lm_head.bias", (rows,)) if self.family == "GPTJ" else [None] * self.tp
        logits = torch.cat(list(map(functional.linear, hidden, weights, biases)), -1)
        assert not any(self.files), "tensors that TensorRT-LLM would not ask for"
        return capped(logits[..., : config["vocab_size"]], config.get("final_logit_softcapping"))

    def spares(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.excluded or ())

    def take(self, name, shape, dtype=None):
        """A tensor from each rank of the current stage."""
        tensors = [rank.pop(name) for rank in self.ranks]
        assert {(t.shape, t.dtype) for t in tensors} == {(shape, dtype or self.dtype)}, name
        return [tensor.float() for tensor in tensors]

    def embed(self, name, size, ids):
        assert self.config["use_parallel_embedding"] and self.config["embedding_sharding_dim"] == 0
        return torch.cat(self.take(f"{name}.weight", (-(-size // self.tp), self.width)))[ids]

    def norm(self, name, inputs):
        shape, eps = inputs[0].shape[-1:], self.config["norm_epsilon"]
        weights = self.take(f"{name}.weight", shape)
        if self.algorithm == PLUGIN and not name.endswith(("ln_f", "ln_embed")):
            assert self.take(f"{name}.scale_to_int", (1,), F32) == [1] * self.tp
        if self.rms:
            return [
                functional.rms_norm(x, shape, w, eps) for x, w in zip(inputs, weights, strict=True)
            ]
        parts = zip(inputs, weights, self.take(f"{name}.bias", shape), strict=True)
        return [functional.layer_norm(x, shape, w, b, eps) for x, w, b in parts]

    def norm_once(self, name, hidden):
        first, *others = self.norm(name, [hidden] * self.tp)
        assert all(torch.equal(other, first) for other in others)
        return first

    def layer(self, name, hidden, window):
        config, copies = self.config, [hidden] * self.tp
        if not self.norms_first:
            hidden = hidden + self.attention(f"{name}.attention", copies, window)
            hidden = self.norm_once(f"{name}.input_layernorm", hidden)
            hidden = hidden + self.mlp(f"{name}.mlp", [hidden] * self.tp)
            return self.norm_once(f"{name}.post_layernorm", hidden)
        normed = self.norm(f"{name}.input_layernorm", copies)
        attended = self.attention(f"{name}.attention", normed, window)
        if self.outer_norms:
            hidden = hidden + self.norm_once(f"{name}.post_layernorm", attended)
            normed = self.norm(f"{name}.pre_feedforward_layernorm", [hidden] * self.tp)
            fed = self.mlp(f"{name}.mlp", normed)
            return hidden + self.norm_once(f"{name}.post_feedforward_layernorm", fed)
        hidden = hidden + attended
        if not self.parallel:
            normed = self.norm(f"{name}.post_layernorm", [hidden] * self.tp)
        elif config.get("new_decoder_architecture") and config["num_ln_in_parallel_attn"] == 2:
            normed = self.norm(f"{name}.mlp_layernorm", copies)
        return hidden + (self.mixture if "moe" in config else self.mlp)(f"{name}.mlp", normed)

    def biased(self, key):
        fixed = {"Phi3": False, "OPT": True, "Bloom": True, "GPTJ": key == "mlp_bias"}
        if self.family in fixed:
            return fixed[self.family]
        return self.config[key if self.rms else "bias"]

    def mlp(self, name, inputs):
        size, bias = self.config["intermediate_size"] // self.tp, self.biased("mlp_bias")
        if self.config["hidden_act"] == "swiglu":
            inner = list(map(swiglu, self.column(f"{name}.fc", inputs, 2 * size, bias)))
            return self.row(f"{name}.proj", inner, bias)
        # BLOOM's `gelu` is the tanh form, as is TensorRT-LLM's.
        activation = ACT2FN["gelu_new" if self.family == "Bloom" else self.config["hidden_act"]]
        inner = [activation(x) for x in self.column(f"{name}.fc", inputs, size, bias)]
        if self.rms:
            inner = list(map(torch.mul, inner, self.column(f"{name}.gate", inputs, size, bias)))
        return self.row(f"{name}.proj", inner, bias)

    def mixture(self, name, inputs):
        """Each rank routes by itself. Every expert runs on every token, most with a share of 0."""
        moe, count = self.config["moe"], self.config["moe"]["num_experts"]
        assert self.algorithm in (None, "FP8", "W8A16", AWQ)
        assert self.excluded is None or self.spares(f"{name}.router")
        routers = self.take(f"{name}.router.weight", (count, self.width), F32)
        shares = []
        for logits in map(functional.linear, inputs, routers):
            best, chosen = logits.softmax(-1).topk(moe["top_k"])
            if {0: False, 1: True}[moe["normalization_mode"]]:
                best = best / best.sum(-1, keepdim=True)
            shares.append(torch.zeros_like(logits).scatter(-1, chosen, best))
        self.unstack(name, count)
        total = 0
        size = self.config[f"{'moe_' * ('qwen_type' in self.config)}intermediate_size"] // self.tp
        assert self.config["hidden_act"] == "swiglu"
        for n in range(count):
            inner = self.products(f"{name}.fc", inputs, 2 * size, row=False, expert=f"#{n}")
            outputs = self.products(
                f"{name}.proj", list(map(swiglu, inner)), self.width, True, f"#{n}"
            )
            total = total + sum(x * s[..., n, None] for x, s in zip(outputs, shares, strict=True))
        return total

    def unstack(self, name, count):
        """`fc.weight` becomes `fc#0.weight` and so on. All experts scale their inputs alike."""
        for rank in self.ranks:
            for key in [key for key in rank if key.startswith(f"{name}.")]:
                (module, _, kind), tensor = key.rpartition("."), rank.pop(key)
                own = tensor if kind in ("weight", "weights_scaling_factor") else [tensor] * count
                assert len(own) == count
                rank |= {f"{module}#{n}.{kind}": part for n, part in enumerate(own)}

    def attention(self, name, inputs, window):
        config, counts = self.config, (self.heads, self.kv_heads, self.kv_heads)
        bias = self.biased("attn_bias")
        fused = self.column(f"{name}.qkv", inputs, sum(counts) * self.head_size, bias)
        heads = [x.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for x in fused]
        q, k, v = zip(*(x.split(counts, 1) for x in heads), strict=True)
        if config.get("qwen_type") in ("qwen3", "qwen3_moe") or self.family == "Gemma3":
            q, k = self.norm(f"{name}.q_layernorm", q), self.norm(f"{name}.k_layernorm", k)
        q, k = map(self.rotate, q), map(self.rotate, k)
        if cache := config["quantization"]["kv_cache_quant_algo"]:
            scales = self.take(f"{name}.kv_cache_scaling_factor", (1,), F32)
            types = [{"FP8": FP8, "INT8": INT8}[cache]] * self.tp
            k, v = map(rounded, k, scales, types), map(rounded, v, scales, types)
        masks = (self.mask(inputs[0].shape[1], window, rank) for rank in range(self.tp))
        contexts = list(map(self.attend, q, k, v, masks))
        return self.row(f"{name}.dense", contexts, bias and "qwen_type" not in config)

    def attend(self, q, k, v, mask):
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
        scalar = self.config["query_pre_attn_scalar"] if self.outer_norms else self.head_size
        cap = self.config["attn_logit_softcapping"] if self.family == "Gemma2" else None
        scores = capped(q @ k.mT / scalar**0.5, cap) + mask
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    def mask(self, length, window, rank):
        positions = torch.arange(length)
        behind = positions[:, None] - positions
        mask = torch.where((behind >= 0) & (behind < window), 0.0, -torch.inf)
        if not (kind := self.config["position_embedding_type"]).startswith("alibi"):
            return mask
        heads = torch.arange(self.heads) + rank * self.heads + 1
        slopes = 2 ** (-8 * heads / (self.heads * self.tp))  # for a power of two of heads
        scale = self.head_size**-0.5 if kind == "alibi_with_scale" else 1
        return mask + slopes[:, None, None] * positions * scale

    def rotate(self, x):
        config, kind = self.config, self.config["position_embedding_type"]
        if "rope" not in kind:
            return x
        size = config.get("rotary_dim", int(self.head_size * config.get("rotary_pct", 1)))
        cos, sin = (self.long_angles if kind == "long_rope" else self.angles)(x.shape[2], size)
        first, second = slice(0, size // 2), slice(size // 2, size)
        if kind == "rope_gptj":
            first, second = slice(0, size, 2), slice(1, size, 2)
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned

    def angles(self, length, size):
        config, scaling = self.config, self.config.get("rotary_scaling") or {}
        local = self.family == "Gemma3" and (self.index + 1) % config["_sliding_window_pattern"]
        base = config["rope_local_base_freq"] if local else config.get("rotary_base", 10000.0)
        rope = scaling | {"rope_type": scaling.get("type", "default"), "rope_theta": base}
        if rope["rope_type"] == "yarn":
            rope.setdefault("original_max_position_embeddings", 4096)
        limit = config["max_position_embeddings"]
        table = LlamaConfig(head_dim=size, max_position_embeddings=limit, rope_parameters=rope)
        angles = LlamaRotaryEmbedding(table)(torch.empty(0), torch.arange(length)[None])
        return (values[0, :, : size // 2] for values in angles)

    def long_angles(self, length, size):
        config, original = self.config, self.config["original_max_position_embeddings"]
        factors = config[f"longrope_scaling_{'long' if length > original else 'short'}_factors"]
        periods = torch.tensor(factors) * config["rotary_base"] ** (torch.arange(0, size, 2) / size)
        stretch = max(1, config["max_position_embeddings"] / original)
        gain = math.sqrt(1 + math.log(stretch) / math.log(original))
        angles = torch.arange(length)[:, None] / periods
        return angles.cos() * gain, angles.sin() * gain

    def column(self, name, inputs, size, bias):
        outputs = self.products(name, inputs, size, row=False)
        return (
            list(map(torch.add, outputs, self.take(f"{name}.bias", (size,)))) if bias else outputs
        )

    def row(self, name, inputs, bias):
        total = sum(self.products(name, inputs, self.width, row=True))
        if not bias:
            return total
        biases = self.take(f"{name}.bias", (self.width,))
        if self.algorithm == AWQ:  # the loader clears them on all ranks but the first
            biases[1:] = map(torch.zeros_like, biases[1:])
        if self.algorithm == AWQ and not self.spares(name):  # the kernel adds its own
            return total + sum(biases)
        if self.parallel:  # each rank adds its own before the sum; the loader clears GPT-J's
            return total + (biases[0] if self.family == "GPTJ" else sum(biases))
        assert all(torch.equal(other, biases[0]) for other in biases)
        return total + biases[0]

    def products(self, name, inputs, size, row, expert=""):
        spared = self.spares(name.rpartition(".")[0] if expert else name)
        algorithm, width = None if spared else self.algorithm, inputs[0].shape[-1]
        if self.algorithm == "W8A16":  # the loader must round the layers that were swapped
            assert self.spares(f"{name}.weight") == spared
        name += expert
        if algorithm == AWQ:
            return self.awq_products(name, inputs, size, row)
        codes = CODES.get(algorithm)
        weights = self.take(f"{name}.weight", (size, width), codes)
        if algorithm == "W8A16":
            steps = 127 if self.as_eval else 128
            scales = [peak / steps for peak in self.peaks(weights, row)]
            weights = map(rounded, weights, scales, [INT8] * self.tp)
        if not codes:
            return list(map(functional.linear, inputs, weights))
        if algorithm == "W8A8_SQ_PER_CHANNEL":
            inputs = map(torch.mul, inputs, self.take(f"{name}.prequant_scaling_factor", (width,)))
        if algorithm == PLUGIN and row:
            inputs = list(map(torch.div, inputs, self.take(f"{name}.smoother", (1, width), F32)))
        if "PER_TOKEN" in algorithm:
            shape = (1, size) if algorithm == PLUGIN else (size,)
            scales = self.take(f"{name}.per_channel_scale", shape, F32)
            steps = [peak / LARGEST[codes] for peak in self.peaks(inputs, row)]
        else:
            shape = (1,) if algorithm == "FP8" else (size,)
            scales = self.take(f"{name}.weights_scaling_factor", shape, F32)
            steps = self.take(f"{name}.activation_scaling_factor", (1,), F32)
        weights = [w * scale.view(-1, 1) for w, scale in zip(weights, scales, strict=True)]
        return list(map(functional.linear, map(rounded, inputs, steps, [codes] * self.tp), weights))

    def awq_products(self, name, inputs, size, row):
        settings, width = self.config["quantization"], inputs[0].shape[-1]
        group = settings["group_size"]
        assert group in (64, 128) and settings["pre_quant_scale"] and not settings["has_zero_point"]
        whole = (width * self.tp, size) if row else (width, size * self.tp)
        assert not any(n % (group * self.tp) for n in whole), "the layer would be padded"
        packed = self.take(f"{name}.weight", (size // 2, width), INT8)
        scales = self.take(f"{name}.weights_scaling_factor", (size, width // group), F32)
        vectors = self.take(f"{name}.prequant_scaling_factor", (width,))
        outputs = []
        for x, pairs, scale, vector in zip(inputs, packed, scales, vectors, strict=True):
            codes = torch.empty(size, width)
            codes[0::2], codes[1::2] = (pairs + 8) % 16 - 8, pairs // 16
            weight = codes * scale.to(self.dtype).float().repeat_interleave(group, 1)
            outputs.append(functional.linear(x * vector, weight))
        return outputs

    def peaks(self, tensors, row):
        peaks = [tensor.abs().amax(-1, keepdim=True) for tensor in tensors]
        return [torch.stack(peaks).amax(0)] * self.tp if row and self.as_eval else peaks


def engine_logits(folder, tokens, as_eval=True):
    return Engine(folder, as_eval).logits(tokens)
