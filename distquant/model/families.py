"""The tables that name the parts of well-known model families.

Tracing (see `tracing/`) finds every model's layout, but it can't tell which layer makes the queries
or which norm comes last. A family's table names such roles: q, k, v, o, gate, up and down, whatever
the family calls them and whether or not they are fused. Only the targets that define a model's
arithmetic themselves need them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from distquant.errors import UserError


@dataclass(frozen=True)
class Site:
    """An input that some linear layers share, which are its `consumers`.

    Smoothing divides the input by a vector of scales. That division is folded into the weight of
    the `norm`, or into the rows of the `producer` layer, that makes the input. A site with neither
    is never smoothed. Layers and norms are given by their roles.
    """

    name: str
    consumers: tuple[str, ...]
    norm: str | None = None
    producer: str | None = None
    readers: tuple[str, ...] = ()  # These take the input too but stay in float, as a router does.
    per_expert: bool = False  # The input lies inside the experts, so each expert has its own.
    norm_offset: float = 0.0  # The norm multiplies by its weight plus this number.
    # If attention lies between the producer and the site, the query heads of one KV head must share
    # their scales. This is then (KV heads, query heads for each, head size).
    sharing: tuple[int, int, int] | None = None

    @property
    def title(self) -> str:
        """The name to show to users, without the `*` that stands for an expert's number."""
        return self.name.replace("*", "")


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """Changes to what tracing finds. Each field holds globs for module names within a block."""

    ignore: tuple[str, ...] = ()  # These linear layers stay in float.
    quantize: tuple[str, ...] = ()  # These are quantized, even if `STAYS_FLOAT` names them.
    unsmoothed: tuple[str, ...] = ()  # The input of these is never smoothed.


# These small layers steer the others, and servers load them unquantized.
STAYS_FLOAT = (
    # Routers
    "gate",
    "*.gate",
    "*.gate.*",
    "*router*",
    # The gates of shared experts and of linear attention
    "*shared_expert_gate",
    "*.in_proj_[ab]",
    "*.in_proj_ba",
    # The helpers of sparse attention
    "*indexer*",
    "*compressor*",
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family's table, which says which module has which role.

    A model with no table gets one from tracing, with only its blocks, embedding and head.
    """

    # These names start at the model's root.
    outer: dict[str, str]  # role -> module, for the modules before and after the blocks
    blocks: str

    # These names start at a block's root.
    attention: str = ""
    linears: dict[str, tuple[str, ...]] = field(default_factory=dict)  # module -> its roles
    norms: dict[str, str] = field(default_factory=dict)  # role -> module
    router: str | None = None  # It is in the blocks that have experts for feed-forward layers.
    unsmoothed: tuple[str, ...] = ()  # The input of these modules is never smoothed.

    sites: tuple[Site, ...] = ()  # A user may state these, in place of the traced sites.
    norm_offset: float = 0.0  # Every norm, the final one too, multiplies by its weight plus this.
    stored_as: dict[str, str] = field(default_factory=dict)  # part of a name -> that part on disk
    transposed: bool = False  # The weights are stored as [in, out]. Tracing fills this in.
    added: bool = False  # The table is not built in: tracing or `register_family` made it.

    def module_with_role(self, role: str) -> str:
        """Return the name of the linear module that holds the layer with this role."""
        return next(module for module, roles in self.linears.items() if role in roles)

    def stored_name(self, name: str) -> str:
        """Return one of transformers' names as the family's checkpoints spell it."""
        for in_transformers, on_disk in self.stored_as.items():
            name = name.replace(in_transformers, on_disk)
        return name


QKV = ("q", "k", "v")

LLAMA = Family(
    outer={"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
    blocks="model.layers",
    attention="self_attn",
    linears={
        "self_attn.q_proj": ("q",),
        "self_attn.k_proj": ("k",),
        "self_attn.v_proj": ("v",),
        "self_attn.o_proj": ("o",),
        "mlp.gate_proj": ("gate",),
        "mlp.up_proj": ("up",),
        "mlp.down_proj": ("down",),
    },
    norms={"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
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
    linears={
        "self_attn.q_proj": ("q",),
        "self_attn.k_proj": ("k",),
        "self_attn.v_proj": ("v",),
        "self_attn.out_proj": ("o",),
        "fc1": ("up",),
        "fc2": ("down",),
    },
    norms={"attn_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"},
)

# The next three families have GELU between `up` and `down`, and no scale passes through it. Their
# rare variants with ReLU are left unsmoothed there too, as they are in the results that runs hold.
GPTJ = Family(
    outer={"embedding": "transformer.wte", "final_norm": "transformer.ln_f", "head": "lm_head"},
    blocks="transformer.h",
    attention="attn",
    linears={
        "attn.q_proj": ("q",),
        "attn.k_proj": ("k",),
        "attn.v_proj": ("v",),
        "attn.out_proj": ("o",),
        "mlp.fc_in": ("up",),
        "mlp.fc_out": ("down",),
    },
    norms={"attn_norm": "ln_1"},
    unsmoothed=("mlp.fc_out",),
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
    unsmoothed=("mlp.c_proj",),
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
    unsmoothed=("mlp.dense_4h_to_h",),
)
FALCON_7B = replace(FALCON_RW, norms={"attn_norm": "input_layernorm"})
FALCON_40B = replace(FALCON_RW, norms={"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"})

BLOOM = replace(
    FALCON_RW, outer=FALCON_RW.outer | {"embedding_norm": "transformer.word_embeddings_layernorm"}
)


def _falcon_table(config: Any) -> Family:
    """Choose among Falcon's tables, which differ in a block's norms."""
    if not config.parallel_attn:
        return FALCON_RW
    has_two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1
    return FALCON_40B if has_two_norms else FALCON_7B


def _opt_table(config: Any) -> Family:
    """Return OPT's table, with the modules that this config has outside the blocks."""
    outer = dict(OPT.outer)
    if config.word_embed_proj_dim != config.hidden_size:
        outer["project_in"] = "model.decoder.project_in"
        outer["project_out"] = "model.decoder.project_out"
    if not config.do_layer_norm_before or config._remove_final_layer_norm:
        del outer["final_norm"]
    return replace(OPT, outer=outer)


def _bloom_table(config: Any) -> Family:
    """Return BLOOM's table, or refuse a config under which its layers are never called."""
    if config.slow_but_exact and config.pretraining_tp > 1:
        raise UserError("`slow_but_exact` bypasses the linear layers. Turn it off in config.json.")
    return BLOOM


# The key is a config's `model_type`. A function makes the table from the parsed config.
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
    "opt": _opt_table,
    "bloom": _bloom_table,
    "gpt2": GPT2,
    "gptj": GPTJ,
    "falcon": _falcon_table,
}


def find_family(config: Any) -> Family | Corrections:
    """Return the table for a parsed config or, if it has none, the corrections to its tracing."""
    entry = FAMILIES.get(config.model_type, Corrections())
    return entry(config) if callable(entry) else entry


def has_built_in_table(model_type: str) -> bool:
    """Return whether this family's table is one of those above, and not a user's."""
    entry = FAMILIES.get(model_type)
    if isinstance(entry, Family):
        return not entry.added
    return callable(entry)
