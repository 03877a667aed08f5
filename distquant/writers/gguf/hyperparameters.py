"""The metadata that stands for a model's config.json, for each of llama.cpp's architectures.

llama.cpp fixes in its code much that transformers reads from a config. Each function here refuses a
config that says otherwise, since llama.cpp would run it as another model without a word.
"""

from math import isclose
from typing import Any

import torch
from gguf import ExpertGatingFuncType, Keys
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from distquant.errors import UserError
from distquant.model.source import Source

# Each key has `{arch}` in place of the architecture's name, as the `gguf` package spells it.
Metadata = dict[str, Any]

# llama.cpp knows the Gemmas of 27B by their depth, and scales their queries in another way.
_GEMMA_27B_BLOCKS = {"gemma2": 46, "gemma3_text": 62}
# It takes a DeepSeek of these depths for a Lite model, which has no low-rank queries.
_DEEPSEEK_LITE_BLOCKS = (26, 27)
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "truncate": True}


def llama(source: Source) -> Metadata:
    """Return the metadata of Llama, Mistral and Mixtral."""
    return _common(source, rope_types=("llama3",))


def qwen(source: Source) -> Metadata:
    """Return the metadata of Qwen2, Qwen3 and Qwen3-MoE."""
    config = _config(source)
    metadata = _common(source)
    if source.arch.experts:
        _require_equal(source, "norm_topk_prob", config.norm_topk_prob, True)
        if not all(layout.experts for layout in source.arch.layouts):
            raise _refusal(source, "has blocks with no experts")
        metadata[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = config.moe_intermediate_size
    return metadata


def gemma(source: Source) -> Metadata:
    """Return the metadata of Gemma 2 and Gemma 3."""
    config = _config(source)
    is_gemma2 = config.model_type == "gemma2"
    is_27b = source.arch.blocks == _GEMMA_27B_BLOCKS[config.model_type]
    query_scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    _require_equal(source, "query_pre_attn_scalar", config.query_pre_attn_scalar, query_scalar)
    _require_equal(source, "hidden_activation", config.hidden_activation, "gelu_pytorch_tanh")
    is_bidirectional = bool(getattr(config, "use_bidirectional_attention", False))
    _require_equal(source, "use_bidirectional_attention", is_bidirectional, False)

    metadata = _common(source)
    metadata[Keys.Attention.SLIDING_WINDOW] = config.sliding_window
    metadata[Keys.Attention.SLIDING_WINDOW_PATTERN] = _full_attention_period(source)
    if config.final_logit_softcapping:
        metadata[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = float(config.final_logit_softcapping)
    if is_gemma2:
        if not (source.tied and config.attn_logit_softcapping and config.final_logit_softcapping):
            raise _refusal(source, "lacks Gemma 2's tied head, or one of its caps on logits")
        metadata[Keys.LLM.ATTN_LOGIT_SOFTCAPPING] = float(config.attn_logit_softcapping)
    else:
        local_rope = config.rope_parameters["sliding_attention"]
        _require_equal(source, "the sliding layers' rope_type", local_rope["rope_type"], "default")
        metadata[Keys.Rope.FREQ_BASE_SWA] = float(local_rope["rope_theta"])
    return metadata


def phi3(source: Source) -> Metadata:
    """Return the metadata of Phi-3, and of Phi-4, which has the same architecture."""
    config = _config(source)
    metadata = _common(source, rope_types=("longrope",))
    metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = config.original_max_position_embeddings
    metadata[Keys.Attention.SLIDING_WINDOW] = config.sliding_window or 0
    if _rope(config)["rope_type"] == "longrope":
        _, attention_factor = ROPE_INIT_FUNCTIONS["longrope"](config)
        metadata[Keys.Rope.SCALING_ATTN_FACTOR] = float(attention_factor)
    return metadata


def granite(source: Source) -> Metadata:
    """Return the metadata of Granite, with or without experts."""
    config = _config(source)
    metadata = llama(source) | {
        Keys.Attention.SCALE: float(config.attention_multiplier),
        Keys.LLM.EMBEDDING_SCALE: float(config.embedding_multiplier),
        Keys.LLM.RESIDUAL_SCALE: float(config.residual_multiplier),
        Keys.LLM.LOGIT_SCALE: float(config.logits_scaling),
    }
    shared_width = getattr(config, "shared_intermediate_size", 0)
    if shared_width:
        metadata[Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH] = shared_width
    return metadata


def glm4_moe(source: Source) -> Metadata:
    """Return the metadata of GLM-4-MoE."""
    return _common(source) | _sigmoid_experts(source)


def deepseek_v3(source: Source) -> Metadata:
    """Return the metadata of DeepSeek-V3, whose latent attention llama.cpp runs as one KV head."""
    config = _config(source)
    _require_equal(source, "rope_interleave", config.rope_interleave, True)
    if source.arch.blocks in _DEEPSEEK_LITE_BLOCKS:
        _require_equal(source, "q_lora_rank", config.q_lora_rank, None)

    metadata = _common(source, has_mscale=True) | _sigmoid_experts(source)
    return metadata | {
        Keys.Attention.HEAD_COUNT_KV: 1,
        Keys.Attention.Q_LORA_RANK: config.q_lora_rank or 0,
        Keys.Attention.KV_LORA_RANK: config.kv_lora_rank,
        Keys.Attention.KEY_LENGTH: config.kv_lora_rank + config.qk_rope_head_dim,
        Keys.Attention.VALUE_LENGTH: config.kv_lora_rank,
        Keys.Attention.KEY_LENGTH_MLA: config.qk_nope_head_dim + config.qk_rope_head_dim,
        Keys.Attention.VALUE_LENGTH_MLA: config.v_head_dim,
        Keys.Rope.DIMENSION_COUNT: config.qk_rope_head_dim,
    }


def qwen3_5(source: Source) -> Metadata:
    """Return the metadata of Qwen3.5, with or without experts."""
    config = _config(source)
    head_size = config.linear_key_head_dim
    _require_equal(source, "linear_value_head_dim", config.linear_value_head_dim, head_size)
    sections = list(_rope(config).get("mrope_section", (11, 11, 10)))
    metadata = _common(source) | {
        Keys.Rope.DIMENSION_SECTIONS: [*sections, 0][:4],
        Keys.LLM.FULL_ATTENTION_INTERVAL: _full_attention_period(source),
        Keys.SSM.CONV_KERNEL: config.linear_conv_kernel_dim,
        Keys.SSM.STATE_SIZE: head_size,
        Keys.SSM.GROUP_COUNT: config.linear_num_key_heads,
        Keys.SSM.TIME_STEP_RANK: config.linear_num_value_heads,
        Keys.SSM.INNER_SIZE: config.linear_num_value_heads * head_size,
    }
    if source.arch.experts:
        shared_width = config.shared_expert_intermediate_size
        metadata[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = config.moe_intermediate_size
        metadata[Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH] = shared_width
    return metadata


def rope_tensors(source: Source) -> dict[str, Tensor]:
    """Return the tensors that divide the rotary frequencies, for the kinds of scaling with any."""
    config = _config(source)
    rope = _rope(config)
    if rope["rope_type"] == "longrope":
        return {
            f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"], dtype=torch.float32)
            for kind in ("long", "short")
        }
    if rope["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = 1 / rope["rope_theta"] ** (torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": plain / scaled}


def head_size(source: Source) -> int:
    """Return the width of an attention head."""
    config = _config(source)
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _common(source: Source, rope_types: tuple[str, ...] = (), has_mscale: bool = False) -> Metadata:
    """Return the keys that every family has. `rope_types` are its further kinds of scaling."""
    config = _config(source)
    if not hasattr(config, "hidden_activation"):
        _require_equal(source, "hidden_act", config.hidden_act, "silu")

    rotated_share = _rope(config).get("partial_rotary_factor", 1.0)
    metadata = {
        Keys.LLM.BLOCK_COUNT: source.arch.blocks,
        Keys.LLM.VOCAB_SIZE: source.arch.vocab_size,
        Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        Keys.Attention.KEY_LENGTH: head_size(source),
        Keys.Attention.VALUE_LENGTH: head_size(source),
        Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
        Keys.Rope.DIMENSION_COUNT: int(head_size(source) * rotated_share),
    }
    if hasattr(config, "intermediate_size"):
        metadata[Keys.LLM.FEED_FORWARD_LENGTH] = config.intermediate_size
    if source.arch.experts:
        metadata[Keys.LLM.EXPERT_COUNT] = source.arch.experts
        metadata[Keys.LLM.EXPERT_USED_COUNT] = config.num_experts_per_tok
    return metadata | _rope_metadata(source, rope_types, has_mscale)


def _rope_metadata(source: Source, further_types: tuple[str, ...], has_mscale: bool) -> Metadata:
    """Return the rotary embedding's keys. Only DeepSeek's YaRN `has_mscale`."""
    rope = _rope(_config(source))
    rope_type = rope["rope_type"]
    # Dynamic scaling begins only past the context length that the file states.
    if rope_type not in ("default", "dynamic", "linear", "yarn", *further_types):
        raise _refusal(source, f"has the rope_type `{rope_type}`")

    metadata: Metadata = {Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
    if rope_type in ("linear", "yarn"):
        metadata[Keys.Rope.SCALING_TYPE] = rope_type
        metadata[Keys.Rope.SCALING_FACTOR] = float(rope["factor"])
    if rope_type != "yarn":
        return metadata

    for key, default in _YARN_DEFAULTS.items():
        stated = rope.get(key)
        _require_equal(source, f"YaRN's {key}", default if stated is None else stated, default)
    metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
    mscale = rope.get("mscale_all_dim")
    if not has_mscale:
        _require_equal(source, "YaRN's mscale_all_dim", mscale, None)
    elif mscale and isclose(rope.get("mscale") or 0, mscale):
        metadata[Keys.Rope.SCALING_YARN_LOG_MUL] = 0.1 * mscale
    else:
        raise _refusal(source, "has YaRN with no equal `mscale` and `mscale_all_dim`")
    return metadata


def _sigmoid_experts(source: Source) -> Metadata:
    """Return the keys of DeepSeek-V3's router and shared experts, which GLM-4-MoE has too."""
    config = _config(source)
    return {
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: config.first_k_dense_replace,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
        Keys.LLM.EXPERT_SHARED_COUNT: config.n_shared_experts,
        Keys.LLM.EXPERT_GROUP_COUNT: config.n_group,
        Keys.LLM.EXPERT_GROUP_USED_COUNT: config.topk_group,
        Keys.LLM.EXPERT_GATING_FUNC: int(ExpertGatingFuncType.SIGMOID),
        Keys.LLM.EXPERT_WEIGHTS_SCALE: float(config.routed_scaling_factor),
        Keys.LLM.EXPERT_WEIGHTS_NORM: bool(config.norm_topk_prob),
    }


def _full_attention_period(source: Source) -> int:
    """Return N, if just every Nth block has full attention. Refuse any other order of blocks."""
    is_full = [kind == "full_attention" for kind in _config(source).layer_types]
    period = [*is_full, True].index(True) + 1
    if is_full != [(block + 1) % period == 0 for block in range(len(is_full))]:
        raise _refusal(source, "has `layer_types` with no regular pattern")
    return period


def _config(source: Source) -> Any:
    return source.config.get_text_config()


def _rope(config: Any) -> dict[str, Any]:
    """Return a config's rotary settings, or those of its blocks with full attention."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _require_equal(source: Source, key: str, value: object, assumed: object) -> None:
    """Refuse a model whose setting differs from the one that llama.cpp assumes."""
    if value != assumed:
        raise _refusal(source, f"sets {key} to {value}, and not to {assumed}")


def _refusal(source: Source, difference: str) -> UserError:
    return UserError(
        f"llama.cpp would run this `{source.arch.model_type}` as another model, since it "
        f"{difference}. Export it as hf."
    )
