"""`config.json`, in the keys that each family's class in TensorRT-LLM reads."""

from typing import Any

from distquant import __version__
from distquant.config import LayoutOptions
from distquant.model.families import FALCON_40B
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm.float_layers import exclude_modules
from distquant.writers.tensorrt_llm.names import algorithm_for
from distquant.writers.tensorrt_llm.rope import rope_keys

_BLOOM_POSITIONS = 2048  # BLOOM was trained at this length. ALiBi itself sets no limit.
_OPT_NORM_EPSILON = 1e-5  # OPT's config has no setting for it, so this is torch's default.
_WINDOW_IN_ALL_LAYERS = ("mistral", "mixtral", "phi3", "qwen3_moe")
_WINDOW_BY_LAYER = ("qwen2", "qwen3", "gemma2", "gemma3_text")


def model_config(source: Source, plan: Plan, layout: LayoutOptions) -> dict[str, Any]:
    """Return the content of the checkpoint's `config.json`."""
    arch = source.arch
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
        "mapping": _rank_mapping(source, layout),
        "quantization": _quantization_keys(source, plan, layout),
    }


def _rank_mapping(source: Source, layout: LayoutOptions) -> dict[str, int]:
    """Return the config's `mapping`, which says how the model is split over ranks."""
    mapping = {"world_size": layout.tp * layout.pp, "tp_size": layout.tp, "pp_size": layout.pp}
    if source.arch.experts:
        # Every rank holds a share of every expert.
        mapping["moe_tp_size"] = layout.tp
        mapping["moe_ep_size"] = 1
    return mapping


def _quantization_keys(source: Source, plan: Plan, layout: LayoutOptions) -> dict[str, Any]:
    """Return the config's `quantization`: the algorithm, the KV cache's type and float layers."""
    keys: dict[str, Any] = {
        "quant_algo": algorithm_for(plan).name,
        "kv_cache_quant_algo": plan.kv_cache.upper() if plan.kv_cache else None,
        "exclude_modules": exclude_modules(plan, source.arch, layout),
    }
    weight_format = plan.attention.weight
    if weight_format and weight_format.group_size:
        keys["group_size"] = weight_format.group_size
        keys["has_zero_point"] = False
        keys["pre_quant_scale"] = True
    return keys


def family_keys(source: Source) -> dict[str, Any]:
    """Return the config's keys that depend on the model's family, such as its activation."""
    return FAMILY_KEYS[source.arch.model_type](source)


def max_positions(source: Source) -> int:
    """Return the longest sequence that an engine should be built for."""
    return _BLOOM_POSITIONS if source.arch.model_type == "bloom" else source.arch.max_positions


def has_parallel_blocks(source: Source) -> bool:
    """Return whether attention and the feed-forward layers both start from the block's input."""
    return source.arch.model_type == "gptj" or bool(getattr(source.config, "parallel_attn", False))


def attention_windows(source: Source) -> list[int]:
    """Return the sliding attention window of each layer, or just one if they are all the same.

    A layer with full attention gets the model's context length. The list is empty if all do.
    """
    config = source.config
    family = source.arch.model_type
    full_length = source.arch.max_positions
    if family not in (*_WINDOW_IN_ALL_LAYERS, *_WINDOW_BY_LAYER) or not config.sliding_window:
        return []

    window = min(config.sliding_window, full_length)
    windows = [window]
    if family in _WINDOW_BY_LAYER:
        windows = [window if "sliding" in kind else full_length for kind in config.layer_types]

    if min(windows) == full_length:
        return []
    if len(set(windows)) == 1:
        return [window]
    return windows


def sliding_period(source: Source) -> int | None:
    """Return N if exactly every Nth layer has full attention, and otherwise None.

    TensorRT-LLM's Gemma 3 can express no other pattern. If all layers slide, N is past the last.
    """
    is_full = [kind == "full_attention" for kind in source.config.layer_types]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    periodic = [(layer + 1) % period == 0 for layer in range(len(is_full))]
    return period if is_full == periodic else None


def _llama_keys(source: Source) -> dict[str, Any]:
    """Return the keys of a model with RMS norms and rotary positions, which most families share."""
    config = source.config
    is_later_gemma = source.arch.model_type in ("gemma2", "gemma3_text")
    return {
        "architecture": source.class_name,
        "hidden_act": config.hidden_activation if is_later_gemma else config.hidden_act,
        "norm_epsilon": config.rms_norm_eps,
        **rope_keys(source),
        "attn_bias": "self_attn.q_proj.bias" in source.block_names(0),
        "mlp_bias": "mlp.up_proj.bias" in source.block_names(0),
    }


def _qwen_keys(source: Source) -> dict[str, Any]:
    return {
        **_llama_keys(source),
        "qwen_type": source.arch.model_type,
        # This key is required, but only the first Qwen's log-n scaling uses it.
        "seq_length": source.arch.max_positions,
    }


def _mixtral_keys(source: Source) -> dict[str, Any]:
    return {**_llama_keys(source), **_expert_keys(source, renormalized=True)}


def _qwen3_moe_keys(source: Source) -> dict[str, Any]:
    return {
        **_qwen_keys(source),
        "moe_intermediate_size": source.arch.intermediate_size,
        **_expert_keys(source, renormalized=source.config.norm_topk_prob),
    }


def _expert_keys(source: Source, renormalized: bool) -> dict[str, Any]:
    """Return the keys of a mixture of experts. If `renormalized`, the chosen weights sum to 1."""
    return {
        "hidden_act": "swiglu",
        "moe": {
            "num_experts": source.arch.experts,
            "top_k": source.config.num_experts_per_tok,
            "normalization_mode": int(renormalized),
        },
    }


def _phi3_keys(source: Source) -> dict[str, Any]:
    return {**_llama_keys(source), "hidden_act": "swiglu"}


def _gemma2_keys(source: Source) -> dict[str, Any]:
    config = source.config
    return {
        **_llama_keys(source),
        "query_pre_attn_scalar": config.query_pre_attn_scalar,
        "final_logit_softcapping": config.final_logit_softcapping,
        "attn_logit_softcapping": config.attn_logit_softcapping,
    }


def _gemma3_keys(source: Source) -> dict[str, Any]:
    config = source.config
    period = sliding_period(source)
    return {
        **_llama_keys(source),
        "architecture": "Gemma3ForCausalLM",
        "query_pre_attn_scalar": config.query_pre_attn_scalar,
        "final_logit_softcapping": config.final_logit_softcapping,
        "sliding_window": config.sliding_window,
        # TensorRT-LLM's releases differ in how they spell this key.
        "sliding_window_pattern": period,
        "_sliding_window_pattern": period,
    }


def _opt_keys(source: Source) -> dict[str, Any]:
    return {
        "architecture": "OPTForCausalLM",
        "hidden_act": source.config.activation_function,
        "norm_epsilon": _OPT_NORM_EPSILON,
        "position_embedding_type": "learned_absolute",
        "do_layer_norm_before": source.config.do_layer_norm_before,
    }


def _bloom_keys(source: Source) -> dict[str, Any]:
    return {
        "architecture": "BloomForCausalLM",
        "hidden_act": "gelu",
        "norm_epsilon": source.config.layer_norm_epsilon,
        "position_embedding_type": "alibi",
    }


def _gpt2_keys(source: Source) -> dict[str, Any]:
    return {
        "architecture": "GPTForCausalLM",
        "hidden_act": source.config.activation_function,
        "norm_epsilon": source.config.layer_norm_epsilon,
        "position_embedding_type": "learned_absolute",
        "bias": True,
    }


def _gptj_keys(source: Source) -> dict[str, Any]:
    return {
        "architecture": "GPTJForCausalLM",
        "hidden_act": source.config.activation_function,
        "norm_epsilon": source.config.layer_norm_epsilon,
        "position_embedding_type": "rope_gptj",
        "rotary_dim": source.config.rotary_dim or source.arch.head_dim,
    }


def _falcon_keys(source: Source) -> dict[str, Any]:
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


# This maps each `model_type` that the target takes to the function that returns its keys.
FAMILY_KEYS = {
    "llama": _llama_keys,
    "mistral": _llama_keys,
    "qwen2": _qwen_keys,
    "qwen3": _qwen_keys,
    "qwen3_moe": _qwen3_moe_keys,
    "mixtral": _mixtral_keys,
    "gemma": _llama_keys,
    "gemma2": _gemma2_keys,
    "gemma3_text": _gemma3_keys,
    "phi3": _phi3_keys,
    "opt": _opt_keys,
    "bloom": _bloom_keys,
    "gpt2": _gpt2_keys,
    "gptj": _gptj_keys,
    "falcon": _falcon_keys,
}
