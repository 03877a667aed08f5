"""A tiny random model of any architecture in transformers, made by one rule.

The rule takes the default config, and sets each size that it has by the tables below. It keeps four
blocks, with every kind of block among them if the config lists their kinds.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig

from distquant.errors import first_line
from distquant.model.task import generator_class

Config = dict[str, Any]

VOCAB = 320
BLOCKS = 4
_HIDDEN = 128
_EXPERTS = 4
_MOST_WEIGHTS = 5 * 10**7

_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
# This maps each size to the config keys that get it, with spaces between them.
_KEYS_BY_SIZE = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len",
    _HIDDEN: "hidden_size n_embd d_model embedding_size emb_dim lru_width attention_hidden_size "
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
SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
# These are set even where their default is None, with which many a model can't be built.
_SET_ANYWAY = (
    "num_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
    "head_dim",
    "num_key_value_heads",
)
# Each of these keys stays equal to its partner, if the two are equal in the default config.
_EQUAL_PAIRS = {"num_key_value_heads": "num_attention_heads", "head_dim": "qk_rope_head_dim"}

# vLLM reads these keys of the published configs, and its kernels want these sizes.
_LATENT_ATTENTION: Config = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 64,
    },
}
_SPARSE_ATTENTION: Config = {
    **_LATENT_ATTENTION,
    "index_topk": 8,
    "index_head_dim": 128,
    # With few heads an indexer's scores often tie at zero, and the pick then depends on the length.
    "index_n_heads": 16,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
}
_GRANITE: Config = {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}
# As in the published models, the head is tied and attention is scaled by the head size.
_GRANITE_EXPERTS: Config = {
    **_GRANITE,
    "attention_multiplier": 1 / 32,
    "intermediate_size": 128,
    "tie_word_embeddings": True,
}
# The tests take these families, which have no table, with settings that bring out their oddities.
NAMED: dict[str, Config] = {
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "qwen2_moe": {},
    "gpt_oss": {},
    "olmo2": {},
    "smollm3": {},
    "gpt_neox": {},
    "qwen3_vl": {},
    "mistral3": {},
    "deepseek_v3": _LATENT_ATTENTION,
    "kimi_k25": _LATENT_ATTENTION,
    "deepseek_v32": _SPARSE_ATTENTION,
    "deepseek_v4": {
        "index_topk": 2,
        "swiglu_limit": 0.5,
        "head_dim": 512,
        "index_head_dim": 128,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "num_hash_layers": 1,
        "moe_intermediate_size": 256,
        "topk_method": "noaux_tc",
    },
    "glm4_moe": {"head_dim": 32},
    "glm_moe_dsa": {
        **_SPARSE_ATTENTION,
        "indexer_types": ["full", "shared"] * 2,
        "index_topk_pattern": "FSFS",
    },
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "gemma4": {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "moe_intermediate_size": 96,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "num_experts": 4,
        "global_head_dim": 64,
    },
    "llama4": {"attention_chunk_size": 128, "num_experts_per_tok": 1},
    "qwen3_vl_moe": {"norm_topk_prob": True, "moe_intermediate_size": 96},
    "cohere2": {"sliding_window": 32},  # vLLM's window is one longer, so prompts stay within it.
    "granite": _GRANITE,
    "granitemoe": _GRANITE_EXPERTS,
    "granitemoeshared": {**_GRANITE_EXPERTS, "shared_intermediate_size": 64},
    "granitemoe_swa": _GRANITE_EXPERTS,
    "granitemoehybrid": {
        **_GRANITE_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "hy_v4": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128},
    "aria": {},
    "mistral4": {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 64,
        "head_dim": 128,
    },
    "nemotron_h": {"moe_latent_size": 64},
}


def named_model(model_type: str, /, **changes: Any) -> Any:
    """Return the tiny model of a family in `NAMED`, with its settings there and these changes."""
    settings = copy.deepcopy(NAMED[model_type]) | changes
    return tiny_model(model_type, **settings)


def tiny_model(model_type: str, /, **changes: Any) -> Any:
    """Return a tiny random model that runs, with `changes` to its language model's config.

    Raise a `ValueError`, with the first failure as its cause, if the rule gives no such model.
    """
    errors = []
    for config in _candidate_configs(model_type, changes):
        try:
            return _random_model(config)
        except Exception as error:  # Each architecture fails in its own way.
            errors.append(error)
    raise ValueError(f"the rule gives no tiny model ({first_line(errors[0])})") from errors[0]


def _candidate_configs(model_type: str, changes: Config) -> Iterator[Config]:
    """Yield a tiny config that lists the default's kinds of blocks, then one that derives them."""
    default = CONFIG_MAPPING[model_type]().to_dict()
    if default.get("vision_config", {}) is None:  # Gemma 4's tower is optional.
        default = CONFIG_MAPPING[model_type](vision_config={}).to_dict()

    for keeps_block_lists in (True, False):
        config = _tiny_config(default, keeps_block_lists)
        config.get("text_config", config).update(changes)
        if "tie_word_embeddings" in changes:  # The wrapping model holds the head.
            config["tie_word_embeddings"] = changes["tie_word_embeddings"]
        yield config


def _tiny_config(default: Config, keeps_block_lists: bool) -> Config:
    """Apply the rule to a default config, and to the configs nested in it.

    A setting with an item for each block is cut to the kept blocks if `keeps_block_lists`, and is
    otherwise left out.
    """
    depth = next((default[key] for key in _DEPTHS if isinstance(default.get(key), int)), 0)
    block_lists = {
        key: value
        for key, value in default.items()
        if depth > 2 and isinstance(value, list) and len(value) == depth
    }
    kept_blocks = _blocks_to_keep(block_lists, depth)

    config: Config = {}
    for key, value in copy.deepcopy(default).items():
        if key in block_lists:
            if keeps_block_lists and len(kept_blocks) == BLOCKS:
                config[key] = [SIZES.get(key, value[index]) for index in kept_blocks]
        elif isinstance(value, dict) and key.endswith("_config"):
            if key != "per_layer_config":
                config[key] = _tiny_config(value, keeps_block_lists)
        elif key != "qk_head_dim":  # The config derives this from two other sizes.
            config[key] = _tiny_value(key, value)

    for key, partner in _EQUAL_PAIRS.items():
        if default.get(partner) is not None and default.get(key, 0) == default[partner]:
            config[key] = config[partner]
    if "decoder_layers" in config:
        config["is_encoder_decoder"] = False
    return config


def _blocks_to_keep(block_lists: dict[str, list[Any]], depth: int) -> list[int]:
    """Choose `BLOCKS` blocks: the first of each kind, then the last block, then the earliest."""
    kinds = list(zip(*block_lists.values(), strict=True))
    first_of_each_kind = [kinds.index(kind) for kind in kinds]
    by_preference = dict.fromkeys([*first_of_each_kind, depth - 1, *range(depth)])
    return sorted(list(by_preference)[:BLOCKS])


def _tiny_value(key: str, default: Any) -> Any:
    """Return what the rule makes of one plain setting."""
    if key in _DEPTHS and default:
        return BLOCKS
    is_positive_size = type(default) is int and default > 0
    if key in SIZES and (is_positive_size or key in _SET_ANYWAY):
        return default if default == 0 else SIZES[key]
    if key.endswith(("token_id", "token_index")) and default:
        return 0 if key.startswith(("bos", "eos", "pad")) else VOCAB - 1
    if key == "is_decoder":
        return True
    return default


def _random_model(fields: Config) -> Any:
    """Build a model with seeded random weights. Raise an error if it is large or doesn't run."""
    config = AutoConfig.for_model(**fields)
    model_class = getattr(transformers, generator_class(fields) or "")
    with torch.device("meta"):
        size = model_class._from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")

    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        _randomize(name, tensor, is_embedding=id(tensor) in embeddings)

    if not model(torch.arange(10, 30)[None], use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _randomize(name: str, tensor: Tensor, is_embedding: bool) -> None:
    """Fill one of a model's tensors with random values.

    Norms and biases are random too, with a few outlier channels, since ones and zeros hide faults.
    """
    if not tensor.is_floating_point():
        if name.endswith("tid2eid"):  # This lists each token's experts, where they go by its id.
            first_experts = torch.randint(_EXPERTS, (VOCAB, 1))
            tensor.copy_((first_experts + torch.arange(tensor.shape[1])) % _EXPERTS)
    elif "bias" in name.rpartition(".")[2]:
        tensor.normal_(0, 0.05)
    elif tensor.dim() > 1:
        if isinstance(tensor, nn.Parameter):  # A buffer, such as a mask, keeps its values.
            tensor.normal_(0, 0.1 if is_embedding else 0.5 * _HIDDEN**-0.5)
    elif name.endswith("weight"):
        gains = torch.empty_like(tensor).uniform_(0.5, 1.5)
        # Outliers in both a query norm and a key norm would make attention chaotic.
        if len(gains) == _HIDDEN and not re.search("[qk]_norm", name):
            gains[3::29] *= 4
        if not tensor.any():  # A norm whose weight starts at zero adds 1 to it.
            gains -= 1
        tensor.copy_(gains)
