"""A tiny random model of any architecture in transformers, by one rule.

The rule: take the default config, set each size that it has by the tables below, and keep four
blocks, with every kind of block among them if the config lists their kinds.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig

from distquant.errors import first_line
from distquant.model.task import generator_class

VOCAB, BLOCKS = 320, 4
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len",
    128: "hidden_size n_embd d_model embedding_size emb_dim lru_width attention_hidden_size "
    "word_embed_proj_dim out_hidden_size projection_hidden_size",
    192: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank "
    "moe_latent_size global_head_dim",
    32: "head_dim kv_channels qk_nope_head_dim v_head_dim kv_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head "
    "hidden_size_per_layer_input swa_head_dim",
    16: "qk_rope_head_dim rotary_dim sliding_window attention_chunk_size chunk_size "
    "mamba_chunk_size ssm_state_size mamba_d_state state_size window_size",
    8: "mamba_num_heads mamba_n_heads",
    4: "num_attention_heads n_head n_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads num_heads "
    "swa_num_attention_heads index_n_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token "
    "top_k_experts moe_k moe_topk o_groups "
    "linear_num_key_heads swa_num_key_value_heads n_groups",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# These are set even where the default is None, which many a model can't be built with.
_SET_ANYWAY = (
    *("num_experts", "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"),
    *("head_dim", "num_key_value_heads"),
)
# These stay equal where the default has them so.
_ALIKE = {"num_key_value_heads": "num_attention_heads", "head_dim": "qk_rope_head_dim"}

# vLLM reads these keys of the published configs, and its kernels want these sizes.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_LATENT: dict[str, Any] = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "kv_lora_rank": 512,
}
_LATENT |= {"qk_rope_head_dim": 64, "head_dim": 64, "tie_word_embeddings": False}
_LATENT |= {"rope_parameters": _YARN | {"original_max_position_embeddings": 64}}
# With few heads an indexer's scores often tie at zero, and the pick then depends on the length.
_SPARSE = _LATENT | {"index_topk": 8, "index_head_dim": 128, "index_n_heads": 16}
_SPARSE |= {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
# The traced families that the tests take by name, with what brings out their oddities.
NAMED: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen2_moe", "gpt_oss")},
    **{name: {} for name in ("olmo2", "smollm3", "gpt_neox", "qwen3_vl", "mistral3")},
    **dict.fromkeys(("deepseek_v3", "kimi_k25"), _LATENT),
    "deepseek_v32": _SPARSE,
    "deepseek_v4": {"index_topk": 2, "swiglu_limit": 0.5, "head_dim": 512, "index_head_dim": 128}
    | {"mlp_layer_types": ["hash_moe", "moe", "moe", "moe"], "num_hash_layers": 1}
    | {"moe_intermediate_size": 256, "topk_method": "noaux_tc"},
    "glm4_moe": {"head_dim": 32},
    "glm_moe_dsa": _SPARSE
    | {"indexer_types": ["full", "shared"] * 2, "index_topk_pattern": "FSFS"},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "gemma4": {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 96}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "attention_k_eq_v": True}
    | {"num_kv_shared_layers": 2, "num_experts": 4, "global_head_dim": 64},
    "llama4": {"attention_chunk_size": 128, "num_experts_per_tok": 1},
    "qwen3_vl_moe": {"norm_topk_prob": True, "moe_intermediate_size": 96},
    "cohere2": {"sliding_window": 32},  # vLLM's is one longer, so its prompts stay within it
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "nemotron_h": {"moe_latent_size": 64},
}


def named_model(model_type: str, **changes: Any) -> Any:
    return tiny_model(model_type, **copy.deepcopy(NAMED[model_type]) | changes)


def tiny_model(model_type: str, **changes: Any) -> Any:
    """`changes` go to the language model's config. Raises the first error if nothing runs."""
    errors = []
    for fields in _candidates(model_type, changes):
        try:
            return _random(fields)
        except Exception as error:  # each architecture fails in its own way
            errors.append(error)
    raise ValueError(f"the rule gives no tiny model ({first_line(errors[0])})") from errors[0]


def _candidates(model_type: str, changes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """First with the default's kinds of blocks, then with those that the config derives."""
    default = CONFIG_MAPPING[model_type]().to_dict()
    if default.get("vision_config", {}) is None:  # Gemma 4's tower is optional
        default = CONFIG_MAPPING[model_type](vision_config={}).to_dict()
    for keeps_kinds in (True, False):
        fields = _shrunken(default, keeps_kinds)
        fields.get("text_config", fields).update(changes)
        yield fields | {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}


def _shrunken(default: dict[str, Any], keeps_kinds: bool) -> dict[str, Any]:
    depth = next((default[key] for key in _DEPTHS if isinstance(default.get(key), int)), 0)
    by_block = {k: v for k, v in default.items() if isinstance(v, list) and len(v) == depth > 2}
    kinds = list(zip(*by_block.values(), strict=True))
    firsts = [kinds.index(kind) for n, kind in enumerate(kinds) if kind not in kinds[:n]]
    kept = sorted([*dict.fromkeys([*firsts, depth - 1, *range(depth)])][:BLOCKS])
    fields: dict[str, Any] = {}
    for key, value in copy.deepcopy(default).items():
        if key in by_block:
            own = [SIZES.get(key, value[index]) for index in kept]
            fields |= {key: own} if keeps_kinds and len(own) == BLOCKS else {}
        elif isinstance(value, dict) and key.endswith("_config"):
            fields |= {} if key == "per_layer_config" else {key: _shrunken(value, keeps_kinds)}
        elif key in _DEPTHS and value:
            fields[key] = BLOCKS
        elif key in SIZES and ((type(value) is int and value > 0) or key in _SET_ANYWAY):
            fields[key] = value if value == 0 else SIZES[key]
        elif key.endswith(("token_id", "token_index")) and value:
            fields[key] = 0 if key[:3] in ("bos", "eos", "pad") else VOCAB - 1
        elif key != "qk_head_dim":
            fields[key] = True if key == "is_decoder" else value
    for key, other in _ALIKE.items():
        if default.get(key, 0) == default.get(other) is not None:
            fields[key] = fields[other]
    if "decoder_layers" in fields:
        fields["is_encoder_decoder"] = False
    return fields


def _random(fields: dict[str, Any]) -> Any:
    """Norms and biases are random too, with a few outlier channels: ones and zeros hide faults."""
    config, kind = (
        AutoConfig.for_model(**fields),
        getattr(transformers, generator_class(fields) or ""),
    )
    with torch.device("meta"):
        if (size := kind._from_config(copy.deepcopy(config)).num_parameters()) > 5 * 10**7:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            if name.endswith("tid2eid"):  # the experts of each token, where they go by its id
                tensor.copy_((torch.randint(4, (VOCAB, 1)) + torch.arange(tensor.shape[1])) % 4)
        elif "bias" in name.rpartition(".")[2]:
            tensor.normal_(0, 0.05)
        elif tensor.dim() > 1 and not isinstance(tensor, nn.Parameter):
            continue  # such as a mask
        elif tensor.dim() > 1:
            tensor.normal_(0, 0.1 if id(tensor) in tables else 0.5 * 128**-0.5)
        elif name.endswith("weight"):
            gains = torch.empty_like(tensor).uniform_(0.5, 1.5)
            # Outliers in both a query and a key norm would make attention chaotic.
            gains[3::29] *= 4 if len(gains) == 128 and not re.search("[qk]_norm", name) else 1
            tensor.copy_(gains - float(not tensor.any()))  # a norm that starts at 0 adds 1
    if not model(torch.arange(10, 30)[None], use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model
