"""`config.json`, in the keys that each family's class in TensorRT-LLM reads."""

from typing import Any

from distquant import __version__
from distquant.config import LayoutOptions
from distquant.model.families import FALCON_40B
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm.float_layers import exclude_modules
from distquant.writers.tensorrt_llm.names import algorithm
from distquant.writers.tensorrt_llm.rope import rope_keys

_BLOOM_POSITIONS = 2048  # as it was trained; ALiBi itself sets no limit
_WINDOW_IN_ALL_LAYERS = ("mistral", "mixtral", "phi3", "qwen3_moe")
_WINDOW_BY_LAYER = ("qwen2", "qwen3", "gemma2", "gemma3_text")


def model_config(source: Source, plan: Plan, layout: LayoutOptions) -> dict[str, Any]:
    arch, weight = source.arch, plan.attention.weight
    groups = {}
    if weight and weight.group_size:
        groups = {"group_size": weight.group_size, "has_zero_point": False, "pre_quant_scale": True}
    return {
        "producer": {"name": "distquant", "version": __version__},
        "dtype": source.dtype_name,
        "logits_dtype": "float32",
        "num_hidden_layers": arch.blocks,
        "hidden_size": arch.hidden_size,
        "intermediate_size": arch.intermediate_size,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_size": arch.head_dim,
        "vocab_size": arch.vocab_size,
        "max_position_embeddings": max_positions(source),
        **family_keys(source),
        "use_parallel_embedding": True,
        "embedding_sharding_dim": 0,
        "mapping": {
            "world_size": layout.tp * layout.pp,
            "tp_size": layout.tp,
            "pp_size": layout.pp,
            # Every rank holds a share of every expert.
            **({"moe_tp_size": layout.tp, "moe_ep_size": 1} if arch.experts else {}),
        },
        "quantization": {
            "quant_algo": algorithm(plan).name,
            "kv_cache_quant_algo": plan.kv_cache and plan.kv_cache.upper(),
            "exclude_modules": exclude_modules(plan, arch, layout),
            **groups,
        },
    }


def family_keys(source: Source) -> dict[str, Any]:
    return FAMILY_KEYS[source.arch.model_type](source)


def max_positions(source: Source) -> int:
    return _BLOOM_POSITIONS if source.arch.model_type == "bloom" else source.arch.max_positions


def has_parallel_blocks(source: Source) -> bool:
    """Whether attention and the feed-forward layers both start from the block's input."""
    return source.arch.model_type == "gptj" or bool(getattr(source.config, "parallel_attn", False))


def attention_windows(source: Source) -> list[int]:
    """One sliding window for all layers, or one for each; empty if no layer has one."""
    config, full = source.config, source.arch.max_positions
    family = source.arch.model_type
    if family not in (*_WINDOW_IN_ALL_LAYERS, *_WINDOW_BY_LAYER) or not config.sliding_window:
        return []
    kinds = config.layer_types if family in _WINDOW_BY_LAYER else ["sliding_attention"]
    windows = [min(config.sliding_window, full) if "sliding" in kind else full for kind in kinds]
    if min(windows) == full:
        return []
    return windows if len(set(windows)) > 1 else windows[:1]


def sliding_period(source: Source) -> int | None:
    """In TensorRT-LLM's Gemma 3, every Nth layer has full attention. Return N, if one fits."""
    full = [kind == "full_attention" for kind in source.config.layer_types]
    period = full.index(True) + 1 if any(full) else len(full) + 1
    return period if full == [(n + 1) % period == 0 for n in range(len(full))] else None


def _llama(source: Source) -> dict[str, Any]:
    config = source.config
    gemma = source.arch.model_type in ("gemma2", "gemma3_text")
    return {
        "architecture": source.class_name,
        "hidden_act": config.hidden_activation if gemma else config.hidden_act,
        "norm_epsilon": config.rms_norm_eps,
        **rope_keys(source),
        "attn_bias": "self_attn.q_proj.bias" in source.block_names(0),
        "mlp_bias": "mlp.up_proj.bias" in source.block_names(0),
    }


def _qwen(source: Source) -> dict[str, Any]:
    # `seq_length` is required, but only the first Qwen's log-n scaling uses it.
    own = {"qwen_type": source.arch.model_type, "seq_length": source.arch.max_positions}
    return _llama(source) | own


def _mixtral(source: Source) -> dict[str, Any]:
    return _llama(source) | _experts(source, renormalized=True)


def _qwen3_moe(source: Source) -> dict[str, Any]:
    own = {"moe_intermediate_size": source.arch.intermediate_size}
    return _qwen(source) | own | _experts(source, source.config.norm_topk_prob)


def _experts(source: Source, renormalized: bool) -> dict[str, Any]:
    moe = {
        "num_experts": source.arch.experts,
        "top_k": source.config.num_experts_per_tok,
        "normalization_mode": int(renormalized),
    }
    return {"hidden_act": "swiglu", "moe": moe}


def _phi3(source: Source) -> dict[str, Any]:
    return _llama(source) | {"hidden_act": "swiglu"}


def _gemma2(source: Source) -> dict[str, Any]:
    keys = ("query_pre_attn_scalar", "final_logit_softcapping", "attn_logit_softcapping")
    return _llama(source) | {key: getattr(source.config, key) for key in keys}


def _gemma3(source: Source) -> dict[str, Any]:
    keys = ("query_pre_attn_scalar", "final_logit_softcapping", "sliding_window")
    own = {key: getattr(source.config, key) for key in keys}
    # Releases differ in how they spell it.
    period = dict.fromkeys(
        ("sliding_window_pattern", "_sliding_window_pattern"), sliding_period(source)
    )
    return _llama(source) | own | period | {"architecture": "Gemma3ForCausalLM"}


def _layer_norm_model(name: str, activation: str, epsilon: float, positions: str) -> dict[str, Any]:
    return {
        "architecture": f"{name}ForCausalLM",
        "hidden_act": activation,
        "norm_epsilon": epsilon,
        "position_embedding_type": positions,
    }


def _opt(source: Source) -> dict[str, Any]:
    config = source.config  # it has no setting for the epsilon, which is torch's default
    keys = _layer_norm_model("OPT", config.activation_function, 1e-5, "learned_absolute")
    return keys | {"do_layer_norm_before": config.do_layer_norm_before}


def _bloom(source: Source) -> dict[str, Any]:
    return _layer_norm_model("Bloom", "gelu", source.config.layer_norm_epsilon, "alibi")


def _gpt2(source: Source) -> dict[str, Any]:
    own = source.config.activation_function, source.config.layer_norm_epsilon
    return _layer_norm_model("GPT", *own, "learned_absolute") | {"bias": True}


def _gptj(source: Source) -> dict[str, Any]:
    own = source.config.activation_function, source.config.layer_norm_epsilon
    rotary_dim = source.config.rotary_dim or source.arch.head_dim
    return _layer_norm_model("GPTJ", *own, "rope_gptj") | {"rotary_dim": rotary_dim}


def _falcon(source: Source) -> dict[str, Any]:
    config = source.config
    positions = "alibi_with_scale" if config.alibi else "rope_gpt_neox"
    return _layer_norm_model("Falcon", config.activation, config.layer_norm_epsilon, positions) | {
        "rotary_base": float(config.rope_parameters["rope_theta"]),
        "bias": config.bias,
        "parallel_attention": config.parallel_attn,
        "new_decoder_architecture": config.new_decoder_architecture,
        "num_ln_in_parallel_attn": 2 if source.arch.family == FALCON_40B else 1,
    }


FAMILY_KEYS = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3_moe": _qwen3_moe,
    "mixtral": _mixtral,
    "gemma": _llama,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "opt": _opt,
    "bloom": _bloom,
    "gpt2": _gpt2,
    "gptj": _gptj,
    "falcon": _falcon,
}
