"""A checkpoint that was published quantized, read as the floats that its codes stand for.

These are FP8, FP4 experts as DeepSeek V4 and gpt-oss have them, and compressed-tensors' packed
integers, as Kimi has them. Every layout multiplies a code by its scale, `weight_scale_inv`
included. A scale serves the whole matrix, a row, or a tile whose size the config gives.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, FLOAT_TYPES, Checkpoint, CodedRead, Stored
from distquant.model.formats.packing import unpack_fp4, unpack_words

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a scale b stands for 2 ** (b - 127)
_FP4_GROUP = 32
# These were made for the source's codes, so new codes have no use for them.
_DROPPED = (
    *("weight_scale", "weight_scale_inv", "weight_shape"),
    *("input_scale", "input_scale_ub", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"),
)
# What GPTQ, AWQ, bitsandbytes, HQQ, compressed-tensors, ModelOpt and gpt-oss keep beside codes.
_QUANTIZED_NAMES = re.compile(
    r"\.(qweight|qzeros|absmax|SCB|W_q|weight_packed|weight_scale\w*|weight_g_idx|\w+_proj_blocks)$"
)

Labels = dict[str, Any]  # a config's `quantization_config`


@dataclass(frozen=True)
class _Coded:
    name: str  # of the float tensor
    shape: tuple[int, ...]  # [out, in], after any axis of experts
    unpack: Callable[[Tensor], Tensor]
    scales: tuple[str, ...]  # the names that its scale may have
    group: int | None = None
    turned: bool = False  # the model has it as [in, out]


def readable_bits(labels: Labels) -> int | None:
    """The bits of a code, or None for a format that we don't read."""
    if labels.get("quant_method") in ("fp8", "fbgemm_fp8", "mxfp4"):
        return 4 if labels["quant_method"] == "mxfp4" else 8
    if "quant_algo" in labels:  # ModelOpt
        return 8 if str(labels["quant_algo"]).startswith("FP8") else None
    # A transform runs at serving time, so the weights alone are another model.
    if not (schemes := _weight_schemes(labels)) or labels.get("transform_config"):
        return None
    if all((s.get("type"), s.get("num_bits")) == ("float", 8) for s in schemes):
        return 8
    plain = all(s.get("type", "int") == "int" and s.get("symmetric", True) for s in schemes)
    bits = {scheme.get("num_bits") for scheme in schemes}
    packed = labels.get("format") == "pack-quantized"
    return bits.pop() if packed and plain and bits in ({4}, {8}) else None


def check_float(checkpoint: Checkpoint, labels: Labels, name: str) -> None:
    """Judge by the tensors, since a merge or a fine-tune often keeps its base's labels."""
    codes = [n for n, s in checkpoint.items() if _holds_codes(n, s)]
    if signs := codes or [n for n in checkpoint if _QUANTIZED_NAMES.search(n)]:
        raise quantized_error(name, f"it holds {signs[0]}, of type {checkpoint[signs[0]].dtype}")
    if labels.get("transform_config"):
        raise quantized_error(name, "its weights go with transforms that a server applies")


def check_names(names: Iterable[str], name: str) -> None:
    """As far as an index of shards tells, before they are downloaded."""
    if signs := [n for n in names if _QUANTIZED_NAMES.search(n)]:
        raise quantized_error(name, f"it holds {signs[0]}")


def quantized_error(name: str, sign: str) -> UserError:
    return UserError(
        f"{name} is already quantized, in a format that distquant doesn't read: {sign}. Start from "
        "the float model that it was made from."
    )


def _holds_codes(name: str, stored: Stored) -> bool:
    is_float = stored.dtype in (*FLOAT_TYPES, torch.float64)
    return stored.dtype in _FP8 or (name.endswith(("weight", "_proj")) and not is_float)


def dequantized(checkpoint: Checkpoint, labels: Labels) -> Checkpoint:
    """Codes that have no scale are left as they are, for the caller to refuse."""
    floats = [stored for stored in checkpoint.values() if stored.dtype in FLOAT_TYPES]
    if not (floats and readable_bits(labels)):
        return checkpoint
    # The model's own type is its embedding's. Reads give float32, so they are rounded only once.
    dtype = max(floats, key=lambda stored: prod(stored.shape)).dtype
    plain = {n: s for n, s in checkpoint.items() if n.rpartition(".")[2] not in _DROPPED}
    for name, codes in checkpoint.items():
        coded = _coded(name, checkpoint, labels) if name in plain else None
        scale = coded and next((n for n in coded.scales if n in checkpoint), None)
        if not (coded and scale and checkpoint[scale].dtype in (*FLOAT_TYPES, *_EXPONENTS)):
            continue
        decode = partial(_read, coded.unpack, _tile(coded, checkpoint[scale], labels))
        read = CodedRead(decode, (codes, checkpoint[scale]), len(coded.shape) == 3, coded.turned)
        shape = (*coded.shape[:-2], *coded.shape[:-3:-1]) if coded.turned else coded.shape
        del plain[name]
        plain.pop(scale, None)
        plain[coded.name] = Stored(shape, dtype, read)
    return plain


def _coded(name: str, checkpoint: Checkpoint, labels: Labels) -> _Coded | None:
    codes, method = checkpoint[name], labels.get("quant_method")
    module, shape = name.rpartition(".")[0], codes.shape
    scales = (f"{name}_scale", f"{name}_scale_inv", f"{module}.scale")
    if codes.dtype in _FP8 and len(shape) in (2, 3):
        return _Coded(name, shape, Tensor.float, scales)
    if codes.dtype == torch.int8 and len(shape) == 2 and method == "fp8":
        return _Coded(name, (shape[0], 2 * shape[1]), unpack_fp4, scales, _FP4_GROUP)
    if name.endswith("_proj_blocks") and len(shape) == 4 and method == "mxfp4":
        own, shape = name.removesuffix("_blocks"), (*shape[:2], 2 * prod(shape[2:]))
        return _Coded(own, shape, unpack_fp4, (f"{own}_scales",), _FP4_GROUP, turned=True)
    if name.endswith(".weight_packed") and codes.dtype == torch.int32 and len(shape) == 2:
        if not (stated := checkpoint.get(f"{module}.weight_shape")):
            return None
        shape = tuple(stated.read(ALL_ROWS).tolist())
        unpack = partial(unpack_words, bits=readable_bits(labels) or 0, columns=shape[1])
        return _Coded(f"{module}.weight", shape, unpack, (f"{module}.weight_scale",))
    return None


def _tile(coded: _Coded, scale: Stored, labels: Labels) -> tuple[int, int]:
    """The rows and columns under one scale."""
    *experts, rows, columns = coded.shape
    stated = [labels.get("weight_block_size")]
    stated += [scheme.get("block_structure") for scheme in _weight_schemes(labels)]
    stated += [(1, size) for s in _weight_schemes(labels) if (size := s.get("group_size"))]
    tiles = [(1, coded.group)] if coded.group else [(rows, columns), (1, columns), *stated]
    own = scale.shape[len(experts) :]
    for height, width in filter(None, tiles):
        if (prod(own[:1]), prod(own[1:])) == (ceil(rows / height), ceil(columns / width)):
            return height, width
    raise UserError(
        f"The scales of {coded.name} have shape {list(scale.shape)}, which fits no layout that its "
        "config.json names. Start from the float model that it was made from."
    )


def _read(
    unpack: Callable[[Tensor], Tensor],
    tile: tuple[int, int],
    codes: Stored,
    scale: Stored,
    rows: slice,
) -> Tensor:
    height, width = tile
    grid = scale.read(ALL_ROWS).reshape(ceil(codes.shape[0] / height), -1)
    wanted = torch.arange(codes.shape[0], device=grid.device)[rows] // height
    if grid.dtype in _EXPONENTS:
        by_row = (grid.view(torch.uint8)[wanted].float() - 127).exp2()
    else:
        by_row = grid[wanted].float()
    values = unpack(codes.read(rows)).flatten(1).float()
    whole = values.shape[1] // width
    values[:, : whole * width].unflatten(1, (whole, width)).mul_(by_row[:, :whole, None])
    values[:, whole * width :].mul_(by_row[:, -1:])
    return values


def _weight_schemes(labels: Labels) -> list[dict[str, Any]]:
    return [group.get("weights") or {} for group in (labels.get("config_groups") or {}).values()]
