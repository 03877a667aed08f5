"""Shrinking a user's config to that of a small model, whose export a real loader can try.

Sizes in a config depend on each other, so this changes as few as it can. Each head keeps its width,
which leaves rope's settings valid, and the first blocks keep their places. A caller must still
check that the result builds and runs.
"""

from math import gcd, lcm
from typing import Any

Config = dict[str, Any]

VOCABULARY = 512
_WIDTH = 256  # Every format's groups and tiles divide this.

# The families' configs have these keys for one size.
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_LIKE_HIDDEN = ("out_hidden_size", "attention_hidden_size", "lru_width")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
_GROUPS = ("n_group", "topk_group", "mamba_n_groups")
_INNER_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "lora_rank")


def shrink_config(config: Config, blocks: int) -> Config:
    """Return a narrow copy of a config, with the first `blocks` blocks, and one in each tower."""
    small = _narrow_config(_with_first_blocks(config, blocks))
    for key, part in config.items():
        if key == "text_config" and part:
            small[key] = shrink_config(part, blocks)
        elif key.endswith("_config") and isinstance(part, dict) and "model_type" in part:
            small[key] = _narrow_config(_with_first_blocks(part, 1), is_tower=True)
    return small


def _with_first_blocks(config: Config, blocks: int) -> Config:
    """Return a config that keeps at most the first `blocks` blocks, with their settings."""
    depth = _stated_size(config, _DEPTHS)
    if depth <= blocks:
        return config

    shallow = dict(config)
    for key, value in config.items():
        if key in _DEPTHS and value == depth:
            shallow[key] = blocks
        elif isinstance(value, list) and len(value) == depth:  # It has an item for each block.
            shallow[key] = value[:blocks]
        elif key == "per_layer_config" and value:
            shallow[key] = {index: value[index] for index in value if int(index) < blocks}
    return shallow


def _narrow_config(config: Config, is_tower: bool = False) -> Config:
    """Return a config with small widths, few heads, few experts and a small vocabulary."""
    hidden = _stated_size(config, _HIDDEN)
    heads = _stated_size(config, _HEADS)
    small_hidden, small_heads = _small_attention(hidden, heads, config.get("head_dim"))
    if is_tower:  # Text never reaches a tower, so it need only build.
        small_hidden = _WIDTH

    small = dict(config)
    for key, value in config.items():
        if key.endswith(("token_id", "token_index")) and value:
            small[key] = 1 if key.startswith(("bos", "eos", "pad")) else VOCABULARY - 1
        elif type(value) is not int or value <= 0:
            continue
        elif "vocab_size" in key:
            small[key] = VOCABULARY
        elif key in _EXPERTS:
            small[key] = min(value, 4)
        elif key in (*_CHOICES, "index_n_heads"):
            small[key] = min(value, 2)
        elif key in _GROUPS:
            small[key] = 1
        elif is_tower and key.endswith("heads"):
            small[key] = 2
        elif key in _HEADS and value == heads:
            small[key] = small_heads
        elif key.endswith(("key_value_heads", "kv_heads")):
            small[key] = small_heads if value == heads else 1
        elif key == "mamba_n_heads" and not config.get("mamba_d_ssm"):
            # Together, Mamba's heads are as wide as a fixed multiple of the hidden size.
            small[key] = value * small_hidden // hidden
        elif key in (*_HIDDEN, *_LIKE_HIDDEN):
            small[key] = min(value, small_hidden)
        elif any(word in key for word in _INNER_WIDTHS):
            small[key] = min(value, _WIDTH)
    return small


def _small_attention(hidden: int, heads: int, head_dim: Any) -> tuple[int, int]:
    """Return a small hidden size and a number of heads under which each head keeps its width."""
    if not heads or hidden <= _WIDTH:
        return min(hidden, _WIDTH), heads
    heads_divide_hidden = hidden % heads == 0 and head_dim in (None, hidden // heads)
    if not heads_divide_hidden:
        return _WIDTH, min(heads, 2)

    # Keep at least two heads, and every group size that divided the original hidden size.
    head_width = hidden // heads
    small_hidden = min(hidden, lcm(2 * head_width, gcd(hidden, _WIDTH)))
    return small_hidden, small_hidden // head_width


def _stated_size(config: Config, keys: tuple[str, ...]) -> int:
    """Return the first whole number that a config has under any of these keys, or else 0."""
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)
