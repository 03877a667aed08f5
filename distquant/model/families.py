"""What is written down about model families. Any other architecture is traced (see `tracing/`).

A table gives each linear layer a role (q, k, v, o, gate, up, down), whatever the family calls it
and whether or not it is fused with others. Tracing can't see those roles, and the targets that
define a model's arithmetic themselves need them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from distquant.errors import UserError


@dataclass(frozen=True)
class Site:
    """An input that linear layers share. Smoothing divides it by a vector, which folds into the
    `norm` or into the rows of the `producer` that makes it. With neither, it can't be folded."""

    name: str
    consumers: tuple[str, ...]
    norm: str | None = None
    producer: str | None = None
    readers: tuple[str, ...] = ()  # layers that take it too and stay in float, such as a router
    per_expert: bool = False  # the input lies inside the experts, so each has its own
    norm_offset: float = 0.0  # the norm multiplies by this plus its weight
    # Where attention lies after the producer: [KV heads, queries for each, head size].
    sharing: tuple[int, int, int] | None = None

    @property
    def title(self) -> str:
        return self.name.replace("*", "")


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """To a traced layout. Each holds globs for modules' names, from a block's root."""

    ignore: tuple[str, ...] = ()  # linear layers that stay in float
    quantize: tuple[str, ...] = ()  # those that are quantized, though `STAYS_FLOAT` names them
    unsmoothed: tuple[str, ...] = ()  # those whose input is never smoothed


# Small layers that steer the rest, and that servers load unquantized: routers, gates of shared
# experts and of linear attention, and the indexers and compressors of sparse attention.
STAYS_FLOAT = (
    *("gate", "*.gate", "*.gate.*", "*router*", "*shared_expert_gate"),
    *("*.in_proj_[ab]", "*.in_proj_ba", "*indexer*", "*compressor*"),
)


@dataclass(frozen=True, kw_only=True)
class Family:
    # From the model's root: role -> module, for what lies before and after the blocks.
    outer: dict[str, str]
    blocks: str
    # From a block's root.
    attention: str = ""
    linears: dict[str, tuple[str, ...]] = field(default_factory=dict)  # module -> its roles
    norms: dict[str, str] = field(default_factory=dict)  # role -> module
    sites: tuple[Site, ...] = ()
    router: str | None = None  # in blocks whose experts take the feed-forward layers' place
    returns_pair: bool = False  # a block returns its attention weights too
    # Servers run each of these groups as one matrix product.
    fused_groups: tuple[tuple[str, ...], ...] = (("q", "k", "v"), ("gate", "up"))
    fused_by_kv_head: bool = False  # rows run q.., k, v for each KV head; else all q, all k, all v
    transposed: bool = False  # weights are stored [in, out]
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    stored_as: dict[str, str] = field(default_factory=dict)  # parts of names that differ on disk
    added: bool = False  # found, or given to `register_family`. Such a family must prove itself

    def module_of(self, role: str) -> str:
        return next(module for module, roles in self.linears.items() if role in roles)

    def stored_name(self, name: str) -> str:
        for own, stored in self.stored_as.items():
            name = name.replace(own, stored)
        return name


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

_QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
QWEN3 = replace(LLAMA, norms=LLAMA.norms | _QK_NORMS)

QWEN3_MOE = replace(QWEN3, router="mlp.gate")
MIXTRAL = replace(LLAMA, router="mlp.gate", stored_as={".mlp.": ".block_sparse_moe."})

GEMMA = replace(LLAMA, norm_offset=1.0)
GEMMA2 = replace(
    GEMMA,
    norms={
        "attn_norm": "input_layernorm",
        "attn_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    },
)
GEMMA3 = replace(GEMMA2, norms=GEMMA2.norms | _QK_NORMS)

PHI3 = replace(
    LLAMA,
    linears={
        "self_attn.qkv_proj": QKV,
        "self_attn.o_proj": ("o",),
        "mlp.gate_up_proj": ("gate", "up"),
        "mlp.down_proj": ("down",),
    },
)

OPT = Family(
    outer={
        "embedding": "model.decoder.embed_tokens",
        "positions": "model.decoder.embed_positions",
        "final_norm": "model.decoder.final_layer_norm",
        "head": "lm_head",
    },
    blocks="model.decoder.layers",
    attention="self_attn",
    linears={f"self_attn.{role}_proj": (role,) for role in QKV}
    | {"self_attn.out_proj": ("o",), "fc1": ("up",), "fc2": ("down",)},
    norms={"attn_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"},
    # A positive scale passes through ReLU.
    sites=(*_GELU_SITES[:3], Site("mlp_out", ("down",), producer="up")),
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
    returns_pair=True,
)
FALCON_7B = replace(FALCON_RW, norms={"attn_norm": "input_layernorm"}, sites=_ONE_NORM_SITES)
FALCON_40B = replace(FALCON_RW, norms={"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"})

BLOOM = replace(
    FALCON_RW, outer=FALCON_RW.outer | {"embedding_norm": "transformer.word_embeddings_layernorm"}
)


def _falcon(config: Any) -> Family:
    if not config.parallel_attn:
        return FALCON_RW
    two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1
    return FALCON_40B if two_norms else FALCON_7B


def _opt(config: Any) -> Family:
    family, outer = OPT, dict(OPT.outer)
    if config.activation_function != "relu":
        family = replace(family, sites=_GELU_SITES)
    if config.word_embed_proj_dim != config.hidden_size:
        outer |= {role: f"model.decoder.{role}" for role in ("project_in", "project_out")}
    if not config.do_layer_norm_before or config._remove_final_layer_norm:
        del outer["final_norm"]
    foldable = config.do_layer_norm_before and config.layer_norm_elementwise_affine
    return replace(family if foldable else _without_norm_folds(family), outer=outer)


def _bloom(config: Any) -> Family:
    if config.slow_but_exact and config.pretraining_tp > 1:
        raise UserError("`slow_but_exact` bypasses the linear layers. Turn it off in config.json.")
    return _without_norm_folds(BLOOM) if config.apply_residual_connection_post_layernorm else BLOOM


def _without_norm_folds(family: Family) -> Family:
    """For norms that have no weight, or whose output is the residual stream too."""
    return replace(family, sites=tuple(replace(site, norm=None) for site in family.sites))


# By the config's `model_type`. A function picks among tables by the config.
FAMILIES: dict[str, Family | Callable[[Any], Family] | Corrections] = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
    "opt": _opt,
    "bloom": _bloom,
    "gpt2": GPT2,
    "gptj": GPTJ,
    "falcon": _falcon,
}


def family_of(config: Any) -> Family | Corrections:
    entry = FAMILIES.get(config.model_type, Corrections())
    return entry(config) if callable(entry) else entry
