"""A small model of the same make as a user's, for trying its export in a real loader.

Sizes in a config depend on each other, so this changes as few as it can. Each head keeps its width,
which leaves rope's settings valid, and the first blocks keep their places. A caller must still
check that the result builds and runs.
"""

from math import gcd, lcm
from typing import Any

Config = dict[str, Any]

VOCABULARY = 512
_WIDTH = 256  # every format's groups and tiles divide this
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_LIKE_HIDDEN = ("out_hidden_size", "attention_hidden_size", "lru_width")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
_GROUPS = ("n_group", "topk_group", "mamba_n_groups")
_INNER_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "lora_rank")


def shrunken(config: Config, blocks: int) -> Config:
    """Keep that many of the language model's first blocks, and make everything narrow."""
    small = _narrowed(_cut(config, blocks))
    for key, part in config.items():
        if key == "text_config" and part:
            small[key] = shrunken(part, blocks)
        elif key.endswith("_config") and isinstance(part, dict) and "model_type" in part:
            small[key] = _narrowed(_cut(part, 1), is_tower=True)
    return small


def _cut(config: Config, blocks: int) -> Config:
    depth = _first(config, _DEPTHS)
    if depth <= blocks:
        return config
    cut = dict(config)
    for key, value in config.items():
        if key in _DEPTHS and value == depth:
            cut[key] = blocks
        elif isinstance(value, list) and len(value) == depth:  # a setting for each block
            cut[key] = value[:blocks]
        elif key == "per_layer_config" and value:
            cut[key] = {index: changes for index, changes in value.items() if int(index) < blocks}
    return cut


def _narrowed(config: Config, is_tower: bool = False) -> Config:
    hidden = _first(config, _HIDDEN)
    heads = _first(config, _HEADS)
    small_hidden, small_heads = _attention_sizes(hidden, heads, config.get("head_dim"))
    if is_tower:  # text never reaches it, so it need only build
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
            # Together they span a multiple of the hidden size.
            small[key] = value * small_hidden // hidden
        elif key in (*_HIDDEN, *_LIKE_HIDDEN):
            small[key] = min(value, small_hidden)
        elif any(word in key for word in _INNER_WIDTHS):
            small[key] = min(value, _WIDTH)
    return small


def _attention_sizes(hidden: int, heads: int, head_dim: Any) -> tuple[int, int]:
    """The hidden size and the number of heads."""
    if not heads or hidden <= _WIDTH:
        return min(hidden, _WIDTH), heads
    if hidden % heads or head_dim not in (None, hidden // heads):  # the two are independent
        return _WIDTH, min(heads, 2)
    width = hidden // heads
    small_hidden = min(hidden, lcm(2 * width, gcd(hidden, _WIDTH)))
    return small_hidden, small_hidden // width


def _first(config: Config, keys: tuple[str, ...]) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)
