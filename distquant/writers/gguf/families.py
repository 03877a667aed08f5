"""The families that the gguf target takes, and how llama.cpp rearranges each one's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from gguf import MODEL_ARCH, MODEL_TENSOR
from torch import Tensor

from distquant.errors import UserError
from distquant.model.source import Source
from distquant.writers.gguf import hyperparameters
from distquant.writers.gguf.hyperparameters import Metadata, head_size
from distquant.writers.gguf.pieces import Piece, Transforms, cut_into_pieces

_BIASES = ("attn_q", "attn_k", "attn_v", "exp_probs_b", "ssm_dt")
_LLAMAS_BIASES = (*_BIASES, "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class GgufFamily:
    """How one of transformers' families is stored in a GGUF file."""

    arch: MODEL_ARCH
    hyperparameters: Callable[[Source], Metadata]
    transforms: Transforms = field(default_factory=dict)
    biases: tuple[str, ...] = _BIASES  # llama.cpp loads a bias for only these kinds of tensor.
    has_windows: bool = False  # llama.cpp follows the config's sliding window.


def _rotary_pairs_adjacent(piece: Piece, source: Source) -> list[Piece]:
    """Put each two channels that rotate together side by side. transformers has them far apart."""
    halves = torch.arange(piece.origin_shape[0]).view(-1, 2, head_size(source) // 2)
    return [replace(piece, rows=halves.mT.flatten())]


def _plus(offset: float, piece: Piece, source: Source) -> list[Piece]:
    """Store a norm as the factor that it multiplies by."""
    return [replace(piece, offset=offset)]


def _named(tensor: MODEL_TENSOR, suffix: str, piece: Piece, source: Source) -> list[Piece]:
    return [piece.renamed(tensor, suffix)]


def _shared_gate_and_up(piece: Piece, source: Source) -> list[Piece]:
    """Split the fused first matrix of Granite's shared expert."""
    gate_rows, up_rows = torch.arange(piece.origin_shape[0]).chunk(2)
    return [
        replace(piece.renamed(MODEL_TENSOR.FFN_GATE_SHEXP), rows=gate_rows),
        replace(piece.renamed(MODEL_TENSOR.FFN_UP_SHEXP), rows=up_rows),
    ]


def _latent_keys_and_values(piece: Piece, source: Source) -> list[Piece]:
    """Split DeepSeek's `kv_b_proj` by head. The keys' half multiplies queries, so is transposed."""
    config = source.config
    heads = config.num_attention_heads
    by_head = torch.arange(piece.origin_shape[0]).view(heads, -1)
    key_rows, value_rows = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
    keys = replace(piece, rows=key_rows.flatten(), heads=heads, transposed=True)
    values = replace(piece, rows=value_rows.flatten(), heads=heads)
    return [keys.renamed(MODEL_TENSOR.ATTN_K_B), values.renamed(MODEL_TENSOR.ATTN_V_B)]


def _value_head_order(source: Source) -> Tensor:
    """Return linear attention's value heads as llama.cpp orders them.

    transformers keeps those of one key head together. llama.cpp goes round the key heads in turn.
    """
    config = source.config.get_text_config()
    heads = torch.arange(config.linear_num_value_heads)
    return heads.view(config.linear_num_key_heads, -1).T.flatten()


def _value_rows_reordered(piece: Piece, source: Source) -> list[Piece]:
    """Reorder the value heads among a tensor's rows, which come after any of queries and keys."""
    config = source.config.get_text_config()
    order = _value_head_order(source)
    rows = torch.arange(piece.origin_shape[0])
    value_rows = min(len(rows), len(order) * config.linear_value_head_dim)
    others, values = rows.split([len(rows) - value_rows, value_rows])
    reordered = values.view(len(order), -1)[order].flatten()
    return [replace(piece, rows=torch.cat([others, reordered]))]


def _value_columns_reordered(piece: Piece, source: Source) -> list[Piece]:
    order = _value_head_order(source)
    is_unchanged = bool((order.diff() == 1).all())
    return [piece if is_unchanged else replace(piece, head_order=order)]


def _as_decay(piece: Piece, source: Source) -> list[Piece]:
    return [replace(piece, is_log_decay=True)]


_LLAMA: Transforms = {"self_attn.[qk]_proj.*": _rotary_pairs_adjacent}
_GEMMA: Transforms = {"*norm.weight": partial(_plus, 1.0)}
_GRANITE_EXPERTS: Transforms = {
    **_LLAMA,
    "block_sparse_moe.router.weight": partial(_named, MODEL_TENSOR.FFN_GATE_INP, ".weight"),
    "shared_mlp.input_linear.weight": _shared_gate_and_up,
}
_ROUTER_BIAS: Transforms = {
    "*.e_score_correction_bias": partial(_named, MODEL_TENSOR.FFN_EXP_PROBS_B, ".bias")
}
_DEEPSEEK: Transforms = {**_ROUTER_BIAS, "self_attn.kv_b_proj.weight": _latent_keys_and_values}
_QWEN3_5: Transforms = {
    **_GEMMA,
    "linear_attn.norm.weight": partial(_plus, 0.0),  # This norm alone adds nothing to its weight.
    "linear_attn.in_proj_*": _value_rows_reordered,
    "linear_attn.conv1d.weight": _value_rows_reordered,
    "linear_attn.out_proj.weight": _value_columns_reordered,
    "linear_attn.A_log": _value_rows_reordered,
    "linear_attn.dt_bias": _value_rows_reordered,
    "*.A_log": _as_decay,
    "*.dt_bias": partial(_named, MODEL_TENSOR.SSM_DT, ".bias"),
}

_LLAMA_FAMILY = GgufFamily(MODEL_ARCH.LLAMA, hyperparameters.llama, _LLAMA, _LLAMAS_BIASES)
_GRANITE_MOE_FAMILY = GgufFamily(
    MODEL_ARCH.GRANITE_MOE, hyperparameters.granite, _GRANITE_EXPERTS, _LLAMAS_BIASES
)
_QWEN3_5_FAMILY = GgufFamily(MODEL_ARCH.QWEN35, hyperparameters.qwen3_5, _QWEN3_5)
_QWEN3_5_MOE_FAMILY = replace(_QWEN3_5_FAMILY, arch=MODEL_ARCH.QWEN35MOE)

# The key is a config's `model_type`.
FAMILIES = {
    "llama": _LLAMA_FAMILY,
    "mistral": _LLAMA_FAMILY,
    "mixtral": _LLAMA_FAMILY,
    "qwen2": GgufFamily(MODEL_ARCH.QWEN2, hyperparameters.qwen),
    "qwen3": GgufFamily(MODEL_ARCH.QWEN3, hyperparameters.qwen),
    "qwen3_moe": GgufFamily(MODEL_ARCH.QWEN3MOE, hyperparameters.qwen),
    "gemma2": GgufFamily(MODEL_ARCH.GEMMA2, hyperparameters.gemma, _GEMMA, has_windows=True),
    "gemma3_text": GgufFamily(MODEL_ARCH.GEMMA3, hyperparameters.gemma, _GEMMA, has_windows=True),
    "phi3": GgufFamily(MODEL_ARCH.PHI3, hyperparameters.phi3),
    "granite": GgufFamily(MODEL_ARCH.GRANITE, hyperparameters.granite, _LLAMA, _LLAMAS_BIASES),
    "granitemoe": _GRANITE_MOE_FAMILY,
    "granitemoeshared": _GRANITE_MOE_FAMILY,
    "glm4_moe": GgufFamily(MODEL_ARCH.GLM4_MOE, hyperparameters.glm4_moe, _ROUTER_BIAS),
    "qwen3_5": _QWEN3_5_FAMILY,
    "qwen3_5_text": _QWEN3_5_FAMILY,
    "qwen3_5_moe": _QWEN3_5_MOE_FAMILY,
    "qwen3_5_moe_text": _QWEN3_5_MOE_FAMILY,
    "deepseek_v3": GgufFamily(
        MODEL_ARCH.DEEPSEEK2, hyperparameters.deepseek_v3, _DEEPSEEK, ("exp_probs_b",)
    ),
}


def family_of(source: Source) -> GgufFamily:
    """Return a model's family, or refuse a model that has none."""
    model_type = source.arch.model_type
    if model_type not in FAMILIES:
        known = ", ".join(dict.fromkeys(name.removesuffix("_text") for name in FAMILIES))
        raise UserError(
            f"distquant has no GGUF layout for `{model_type}`, only for {known}. For llama.cpp's "
            "own converter and quantizer, --export imatrix writes an importance matrix."
        )
    if not source.generates:
        raise UserError(
            f"gguf would make a text generator of this {source.class_name}. Export it as hf."
        )
    return FAMILIES[model_type]


def model_pieces(source: Source, block: int | None) -> list[Piece]:
    """List a block's pieces, or those outside the blocks. Refuse any that llama.cpp lacks."""
    family = family_of(source)
    pieces = cut_into_pieces(source, block, family.arch, family.transforms)
    for piece in pieces:
        if piece.name is None or (piece.name.endswith(".bias") and piece.kind not in family.biases):
            raise UserError(
                f"This is a variant of `{source.arch.model_type}` that llama.cpp doesn't know: it "
                f"holds {piece.origin}. Export it as hf."
            )
    return pieces
