"""A checkpoint that was published in FP8, read as the floats that its codes and scales stand for.

Every layout multiplies a code by its scale, `weight_scale_inv` included. A scale serves the whole
matrix, a row, or a tile whose size the config gives.
"""

import re
from collections.abc import Iterable
from functools import partial
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    DerivedRead,
    Stored,
)

_CODES = (torch.float8_e4m3fn, torch.float8_e5m2)
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
# These scales were calibrated for the source's codes, so new codes have no use for them.
_SERVING_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "output_scale")
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")
# What GPTQ, AWQ, bitsandbytes, HQQ, compressed-tensors, ModelOpt and gpt-oss keep beside codes.
_QUANTIZED_NAMES = re.compile(
    r"\.(qweight|qzeros|absmax|SCB|W_q|weight_packed|weight_scale\w*|\w+_proj_blocks)$"
)

Labels = dict[str, Any]  # a config's `quantization_config`


def is_plain_fp8(labels: Labels) -> bool:
    if labels.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return True
    if "quant_algo" in labels:  # ModelOpt
        return str(labels["quant_algo"]).startswith("FP8")
    schemes = _weight_schemes(labels)
    fp8 = all((s.get("type"), s.get("num_bits")) == ("float", 8) for s in schemes)
    # A transform runs at serving time, so the weights alone are another model.
    return bool(schemes) and fp8 and not labels.get("transform_config")


def check_float(checkpoint: Checkpoint, labels: Labels, name: str) -> None:
    """Judge by the tensors, since a merge or a fine-tune often keeps its base's labels."""
    codes = [n for n, s in checkpoint.items() if n.endswith("weight") and not _is_float(s)]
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
        f"{name} is already quantized, and not in plain FP8: {sign}. Start from the float model "
        "that it was made from."
    )


def _is_float(stored: Stored) -> bool:
    return stored.dtype in (*FLOAT_TYPES, torch.float64)


def dequantized(checkpoint: Checkpoint, labels: Labels) -> Checkpoint:
    """Codes that have no float scale are left as they are, for the caller to refuse."""
    floats = [stored for stored in checkpoint.values() if stored.dtype in FLOAT_TYPES]
    if not (labels and floats):
        return checkpoint
    # The model's own type is its embedding's. Reads give float32, so they are rounded only once.
    dtype = max(floats, key=lambda stored: prod(stored.shape)).dtype
    dropped = (*_WEIGHT_SCALES, *_SERVING_SCALES, *_CACHE_SCALES)
    plain = {n: s for n, s in checkpoint.items() if n.rpartition(".")[2] not in dropped}
    for name, codes in plain.items():
        module = name.removesuffix("weight")
        scale = next(filter(None, (checkpoint.get(module + kind) for kind in _WEIGHT_SCALES)), None)
        if codes.dtype in _CODES and len(codes.shape) == 2 and scale and scale.dtype in FLOAT_TYPES:
            read = DerivedRead(partial(_read, _tile(name, codes, scale, labels)), (codes, scale))
            plain[name] = Stored(codes.shape, dtype, read)
    return plain


def _tile(name: str, codes: Stored, scale: Stored, labels: Labels) -> tuple[int, int]:
    """The rows and columns under one scale."""
    rows, columns = codes.shape
    stated = [labels.get("weight_block_size")]
    stated += [scheme.get("block_structure") for scheme in _weight_schemes(labels)]
    stated += [(1, size) for s in _weight_schemes(labels) if (size := s.get("group_size"))]
    grid = (prod(scale.shape[:1]), prod(scale.shape[1:]))
    for height, width in [(rows, columns), (1, columns), *filter(None, stated)]:
        if grid == (ceil(rows / height), ceil(columns / width)):
            return height, width
    raise UserError(
        f"The scales of {name} have shape {list(scale.shape)}, which fits no layout that its "
        "config.json names. Start from the float model that it was made from."
    )


def _read(tile: tuple[int, int], codes: Stored, scale: Stored, rows: slice) -> Tensor:
    height, width = tile
    grid = scale.read(ALL_ROWS).float().reshape(ceil(codes.shape[0] / height), -1)
    values = codes.read(rows).float()
    by_row = grid[torch.arange(codes.shape[0])[rows] // height]
    for columns, scales in zip(values.split(width, 1), by_row.split(1, 1), strict=True):
        columns.mul_(scales)
    return values


def _weight_schemes(labels: Labels) -> list[dict[str, Any]]:
    return [group.get("weights") or {} for group in (labels.get("config_groups") or {}).values()]
