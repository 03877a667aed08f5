"""Model families as data: exact module names, and how each site can be smoothed.

Inside distquant a block's linear layers go by role (q, k, v, o, gate, up, down), whatever the
family calls them and whether or not it fuses them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Site:
    """An input that linear layers share. Smoothing divides it by a vector, which folds into the
    `norm` or into the rows of the `producer` that makes it. With neither, it can't be folded."""

    name: str
    consumers: tuple[str, ...]
    norm: str | None = None
    producer: str | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    # From the model's root: role -> module, for what lies before and after the blocks.
    outer: dict[str, str]
    blocks: str
    # From a block's root.
    attention: str
    linears: dict[str, tuple[str, ...]]  # module -> the roles fused in it
    norms: dict[str, str]  # role -> module
    sites: tuple[Site, ...]
    fused_by_kv_head: bool = False  # rows run q.., k, v for each KV head; else all q, all k, all v
    transposed: bool = False  # weights are stored [in, out]
    added: bool = False  # by a program, through `register_family`

    def module_of(self, role: str) -> str:
        return next(module for module, roles in self.linears.items() if role in roles)

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for roles in self.linears.values() for role in roles)


QKV = ("q", "k", "v")
_ATTN_IN = Site("attn_in", QKV, norm="attn_norm")
_ATTN_OUT = Site("attn_out", ("o",), producer="v")
# GELU lies between `up` and `down`, and a scale does not pass through it.
_GELU_OUT = Site("mlp_out", ("down",))
_GELU_SITES = (_ATTN_IN, _ATTN_OUT, Site("mlp_in", ("up",), norm="mlp_norm"), _GELU_OUT)
_ONE_NORM_SITES = (Site("attn_in", (*QKV, "up"), norm="attn_norm"), _ATTN_OUT, _GELU_OUT)

LLAMA = Family(
    outer={"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
    blocks="model.layers",
    attention="self_attn",
    linears={f"self_attn.{role}_proj": (role,) for role in (*QKV, "o")}
    | {f"mlp.{role}_proj": (role,) for role in ("gate", "up", "down")},
    norms={"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    sites=(
        _ATTN_IN,
        _ATTN_OUT,
        Site("mlp_in", ("gate", "up"), norm="mlp_norm"),
        Site("mlp_out", ("down",), producer="up"),
    ),
)

QWEN3 = replace(
    LLAMA, norms=LLAMA.norms | {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
)

GPTJ = Family(
    outer={"embedding": "transformer.wte", "final_norm": "transformer.ln_f", "head": "lm_head"},
    blocks="transformer.h",
    attention="attn",
    linears={f"attn.{role}_proj": (role,) for role in QKV}
    | {"attn.out_proj": ("o",), "mlp.fc_in": ("up",), "mlp.fc_out": ("down",)},
    norms={"attn_norm": "ln_1"},
    sites=_ONE_NORM_SITES,
)

GPT2 = Family(
    outer=GPTJ.outer | {"positions": "transformer.wpe"},
    blocks="transformer.h",
    attention="attn",
    linears={
        "attn.c_attn": QKV,
        "attn.c_proj": ("o",),
        "mlp.c_fc": ("up",),
        "mlp.c_proj": ("down",),
    },
    norms={"attn_norm": "ln_1", "mlp_norm": "ln_2"},
    sites=_GELU_SITES,
    transposed=True,
)

FALCON_RW = Family(
    outer=GPTJ.outer | {"embedding": "transformer.word_embeddings"},
    blocks="transformer.h",
    attention="self_attention",
    linears={
        "self_attention.query_key_value": QKV,
        "self_attention.dense": ("o",),
        "mlp.dense_h_to_4h": ("up",),
        "mlp.dense_4h_to_h": ("down",),
    },
    norms={"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
    sites=_GELU_SITES,
    fused_by_kv_head=True,
)
FALCON_7B = replace(FALCON_RW, norms={"attn_norm": "input_layernorm"}, sites=_ONE_NORM_SITES)
FALCON_40B = replace(FALCON_RW, norms={"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"})


def _falcon(config: Any) -> Family:
    if not config.parallel_attn:
        return FALCON_RW
    two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1
    return FALCON_40B if two_norms else FALCON_7B


# By the config's `model_type`. A function picks among layouts by the config.
FAMILIES: dict[str, Family | Callable[[Any], Family]] = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": QWEN3,
    "gpt2": GPT2,
    "gptj": GPTJ,
    "falcon": _falcon,
}
