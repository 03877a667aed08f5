"""`config.json`, in the keys that each family's class in TensorRT-LLM reads."""

from typing import Any

from distquant import __version__
from distquant.config import Layout
from distquant.model.families import FALCON_40B
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm.float_layers import exclude_modules
from distquant.writers.tensorrt_llm.names import ALGORITHMS


def model_config(source: Source, plan: Plan, layout: Layout) -> dict[str, Any]:
    arch, weight = source.arch, plan.attention.weight
    groups = {}
    if weight and weight.group_size:
        groups = {"group_size": weight.group_size, "has_zero_point": False, "pre_quant_scale": True}
    return {
        "producer": {"name": "distquant", "version": __version__},
        "dtype": source.dtype_name,
        "logits_dtype": "float32",
        "num_hidden_layers": arch.blocks,
        "hidden_size": arch.width,
        "intermediate_size": arch.ffn_width,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_size": arch.head_size,
        "vocab_size": arch.vocab,
        "max_position_embeddings": arch.max_positions,
        **family_keys(source),
        "use_parallel_embedding": True,
        "embedding_sharding_dim": 0,
        "mapping": {
            "world_size": layout.tp * layout.pp,
            "tp_size": layout.tp,
            "pp_size": layout.pp,
        },
        "quantization": {
            "quant_algo": ALGORITHMS[plan.recipe].name,
            "kv_cache_quant_algo": plan.kv_cache and plan.kv_cache.upper(),
            "exclude_modules": exclude_modules(plan, arch, layout),
            **groups,
        },
    }


def family_keys(source: Source) -> dict[str, Any]:
    return FAMILY_KEYS[source.arch.model_type](source)


def has_parallel_blocks(source: Source) -> bool:
    """Whether attention and the feed-forward layers both start from the block's input."""
    return source.arch.model_type == "gptj" or bool(getattr(source.config, "parallel_attn", False))


def attention_windows(source: Source) -> list[int]:
    """One sliding window for all layers, or one for each; empty if no layer has one."""
    config, full = source.config, source.arch.max_positions
    if source.arch.model_type not in ("mistral", "qwen2", "qwen3") or not config.sliding_window:
        return []
    kinds = ["sliding_attention"] if source.arch.model_type == "mistral" else config.layer_types
    windows = [min(config.sliding_window, full) if "sliding" in kind else full for kind in kinds]
    if min(windows) == full:
        return []
    return windows if len(set(windows)) > 1 else windows[:1]


def _llama(source: Source) -> dict[str, Any]:
    config = source.config
    scaling = {k: v for k, v in config.rope_parameters.items() if v is not None}
    base, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    return {
        "architecture": source.class_name,
        "hidden_act": config.hidden_act,
        "norm_epsilon": config.rms_norm_eps,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": float(base),
        "rotary_scaling": None if kind == "default" else scaling | {"type": kind},
        "attn_bias": "self_attn.q_proj.bias" in source.block_names(0),
        "mlp_bias": "mlp.up_proj.bias" in source.block_names(0),
    }


def _qwen(source: Source) -> dict[str, Any]:
    # `seq_length` is required, but only the first Qwen's log-n scaling uses it.
    own = {"qwen_type": source.arch.model_type, "seq_length": source.arch.max_positions}
    return _llama(source) | own


def _gpt2(source: Source) -> dict[str, Any]:
    return {
        "architecture": "GPTForCausalLM",
        "hidden_act": source.config.activation_function,
        "norm_epsilon": source.config.layer_norm_epsilon,
        "position_embedding_type": "learned_absolute",
        "bias": True,
    }


def _gptj(source: Source) -> dict[str, Any]:
    return {
        "architecture": "GPTJForCausalLM",
        "hidden_act": source.config.activation_function,
        "norm_epsilon": source.config.layer_norm_epsilon,
        "position_embedding_type": "rope_gptj",
        "rotary_dim": source.config.rotary_dim or source.arch.head_size,
    }


def _falcon(source: Source) -> dict[str, Any]:
    config = source.config
    return {
        "architecture": "FalconForCausalLM",
        "hidden_act": config.activation,
        "norm_epsilon": config.layer_norm_epsilon,
        "position_embedding_type": "alibi_with_scale" if config.alibi else "rope_gpt_neox",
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
    "gpt2": _gpt2,
    "gptj": _gptj,
    "falcon": _falcon,
}
