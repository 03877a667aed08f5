"""A checkpoint that was published quantized, read as the floats that its codes stand for.

These are FP8, NVFP4, MXFP4 (also as DeepSeek V4 and gpt-oss have their experts), and the integers
of compressed-tensors and ModelOpt. Every layout multiplies a code by its scale, `weight_scale_inv`
included. A scale serves the whole matrix, a row, or a tile.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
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
    CodedRead,
    DerivedRead,
    Stored,
    equal,
)
from distquant.model.formats.codes import EXPONENTS, Decoder
from distquant.model.formats.packing import unpack_fp4, unpack_row_pairs, unpack_words

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_TYPES = (*FLOAT_TYPES, *EXPONENTS, torch.float8_e4m3fn)
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")  # compressed-tensors', and ModelOpt's
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", *_GLOBAL_SCALES)
# A server rounds activations and its cache with these. They were made for the source's codes, so
# new codes have no use for them.
RUN_TIME_TENSORS = (
    *("input_scale", "input_global_scale", "input_scale_ub", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"),
    *("input_zero_point", "output_zero_point", "k_zero_point", "v_zero_point", "q_zero_point"),
)
# These lie beside a layer's weight, and are no tensors of the model.
LAYER_TENSORS = (*_WEIGHT_SCALES, "weight_shape", "weight_zero_point", "pre_quant_scale")
# What GPTQ, AWQ, bitsandbytes, HQQ, compressed-tensors, ModelOpt and gpt-oss keep beside codes.
_QUANTIZED_NAMES = re.compile(
    r"\.(qweight|qzeros|absmax|SCB|W_q|weight_packed|weight_scale\w*|weight_g_idx|\w+_proj_blocks)$"
)

Labels = dict[str, Any]  # a config's `quantization_config`


@dataclass(frozen=True)
class _Coded:
    name: str  # of the float tensor
    shape: tuple[int, ...]  # [out, in], after any axis of experts
    number: str
    unpack: Callable[[Tensor], Tensor]
    scales: tuple[str, ...]  # the names that its scale may have
    turned: bool = False  # the model has it as [in, out]


def readable_bits(labels: Labels) -> int | None:
    """The bits of a code, the fewest in a mix, or None for a format that we don't read."""
    if labels.get("quant_method") in ("fp8", "fbgemm_fp8", "mxfp4"):
        return 4 if labels["quant_method"] == "mxfp4" else 8
    if "quant_algo" in labels:  # ModelOpt
        layers = (labels.get("quantized_layers") or {"": labels}).values()
        bits = [_modelopt_bits(str(layer.get("quant_algo"))) for layer in layers]
    else:
        groups = config_groups(labels)
        bits = [_group_bits(each, each.get("format") or labels.get("format")) for each in groups]
    # A transform runs at serving time, so the weights alone are another model.
    return None if labels.get("transform_config") else min(bits, default=0) or None


def config_groups(labels: Labels) -> list[dict[str, Any]]:
    """Return compressed-tensors' groups, in the file's order."""
    groups = labels.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise UserError(
            "The `config_groups` in config.json must spell out each group's scheme, as servers "
            "need them to. Export the model again."
        )
    return list(groups.values())


def _modelopt_bits(algorithm: str) -> int:
    if algorithm.upper().startswith(("FP8", "MXFP8", "W8A16", "INT8_PB_WO")):
        return 8
    return 4 * (algorithm in ("NVFP4", "MXFP4", "W4A16_NVFP4", "W4A16_MXFP4", "W4A16_AWQ"))


def _group_bits(group: dict[str, Any], storage: str | None) -> int:
    scheme = group.get("weights") or {}
    is_int = scheme.get("type", "int") == "int"
    if scheme.get("num_bits") not in (4, 8):
        return 0
    is_plain = storage == "int-quantized" and scheme["num_bits"] == 8
    return scheme["num_bits"] * (storage == "pack-quantized" or is_plain or not is_int)


def check_float(checkpoint: Checkpoint, labels: Labels, name: str) -> None:
    """Judge by the tensors, since a merge or a fine-tune often keeps its base's labels."""
    codes = [n for n, s in checkpoint.items() if _holds_codes(n, s)]
    if signs := codes or [n for n in checkpoint if _QUANTIZED_NAMES.search(n)]:
        raise quantized_error(name, f"it holds {signs[0]}, of type {checkpoint[signs[0]].dtype}")
    if labels.get("transform_config"):
        raise quantized_error(name, "its weights go with transforms that a server applies")
    if encoding := labels.get("weight_scale_encoding"):
        raise quantized_error(name, f"its `weight_scale_encoding` is {encoding}")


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
    """Decode each layer's weight. Codes that have no scale are left, for the caller to refuse."""
    floats = [stored for stored in checkpoint.values() if stored.dtype in FLOAT_TYPES]
    if not (floats and labels):
        return checkpoint
    plain = {n: s for n, s in checkpoint.items() if n.rpartition(".")[2] not in RUN_TIME_TENSORS}
    if not readable_bits(labels):  # its weights may be floats all the same, beside a KV cache's
        return plain
    # The model's own type is its embedding's. Reads give float32, so they are rounded only once.
    dtype = max(floats, key=lambda stored: prod(stored.shape)).dtype
    if "quant_algo" in labels:
        checkpoint = checkpoint | _int4_codes(checkpoint)
    plain = {n: checkpoint[n] for n in plain if n.rpartition(".")[2] not in LAYER_TENSORS}
    for name in list(plain):
        coded = _coded(name, checkpoint, labels)
        if coded and (decoded := _decoded(name, coded, checkpoint, labels, dtype)):
            if coded.name != name and coded.name in checkpoint:
                raise _ambiguous(name, coded.name)
            for part in (name, *coded.scales):
                plain.pop(part, None)
            plain[coded.name] = decoded
    for name, vector in checkpoint.items():  # a layer that stays in float may have one too
        weight = name.replace(".pre_quant_scale", ".weight")
        if weight != name and weight in plain:
            read = DerivedRead(_times_columns, (plain[weight], vector))
            plain[weight] = replace(plain[weight], read=read)
    return plain


def _decoded(
    name: str, coded: _Coded, checkpoint: Checkpoint, labels: Labels, dtype: Any
) -> Stored | None:
    module = name.rpartition(".")[0]
    scale = _one_of(coded.scales, checkpoint)
    outer = _one_of([f"{module}.{kind}" for kind in _GLOBAL_SCALES], checkpoint)
    if scale is None or checkpoint[scale].dtype not in _SCALE_TYPES:
        return None
    tile = _tile(coded, checkpoint[scale], labels)
    if bool(outer) != (coded.number == "fp4" and checkpoint[scale].dtype in _FP8):
        return None
    decoder = Decoder(coded.number, coded.unpack, tile, outer == f"{module}.weight_scale_2")
    parts = tuple(checkpoint[part] for part in (name, scale, outer) if part)
    shape = (*coded.shape[:-2], *coded.shape[:-3:-1]) if coded.turned else coded.shape
    values = Stored(shape, dtype, CodedRead(decoder, parts, len(coded.shape) == 3, coded.turned))
    zeros = checkpoint.get(f"{module}.weight_zero_point")
    if zeros is None:
        return values
    if not coded.number.startswith("int"):  # floats have no zero point, so it must say nothing
        return None if zeros.read(ALL_ROWS).float().any() else values
    shift = partial(_less_zero_points, int(coded.number.removeprefix("int")), tile[1])
    return replace(values, read=DerivedRead(shift, (values, checkpoint[scale], zeros)))


def _one_of(names: Iterable[str], checkpoint: Checkpoint) -> str | None:
    """Tools have different names for one tensor, and a layer must have just one of them."""
    found = [name for name in names if name in checkpoint]
    if len(found) > 1 and not equal(checkpoint[found[0]], checkpoint[found[1]]):
        raise _ambiguous(*found[:2])
    return found[0] if found else None


def _ambiguous(first: str, second: str) -> UserError:
    return UserError(
        f"The model holds both {first} and {second}, of which a loader reads only one. Remove the "
        "other."
    )


def coded_read(stored: Stored) -> CodedRead | None:
    """Find the codes behind a weight, under any zero points, smoothing or transposing."""
    read = stored.read
    if isinstance(read, CodedRead):
        return read
    return coded_read(read.parts[0]) if isinstance(read, DerivedRead) and read.parts else None


def _int4_codes(checkpoint: Checkpoint) -> Checkpoint:
    """ModelOpt's, with a byte for each. It packs two rows together, and FP4's scales are bytes."""
    return {
        name: Stored((2 * s.shape[0], *s.shape[1:]), torch.int8, DerivedRead(_from_pairs, (s,)))
        for name, s in checkpoint.items()
        if s.dtype == torch.uint8 and (scale := checkpoint.get(f"{name}_scale"))
        if scale.dtype in FLOAT_TYPES
    }


def _from_pairs(packed: Stored, rows: slice) -> Tensor:
    return unpack_row_pairs(packed.read(ALL_ROWS))[rows]


def _times_columns(values: Stored, vector: Stored, rows: slice) -> Tensor:
    """A server multiplies the layer's input by this vector, which comes to the same."""
    return values.read(rows) * vector.read(ALL_ROWS).float()


def _less_zero_points(
    bits: int, width: int, values: Stored, scale: Stored, zeros: Stored, rows: slice
) -> Tensor:
    """Packed zero points share their words down the rows, where codes share theirs along them."""
    height, points = values.shape[0], zeros.read(ALL_ROWS)
    if points.dtype == torch.int32:
        points = unpack_words(points.t().contiguous(), bits, height).t()
    shifts = (points.float() * scale.read(ALL_ROWS).float()).view(-1, *points.shape[1:] or [1])
    shifts = shifts.expand(height, -1)[rows].repeat_interleave(width, 1)
    return values.read(rows) - shifts[:, : values.shape[1]]


def _coded(name: str, checkpoint: Checkpoint, labels: Labels) -> _Coded | None:
    codes, method = checkpoint[name], labels.get("quant_method")
    module, shape = name.rpartition(".")[0], codes.shape
    scales = (f"{name.removesuffix('_packed')}_scale", f"{name}_scale_inv", f"{module}.scale")
    if codes.dtype in _FP8 and len(shape) in (2, 3):
        number = "fp8" if codes.dtype == torch.float8_e4m3fn else "e5m2"
        return _Coded(name, shape, number, Tensor.float, scales)
    if codes.dtype == (torch.int8 if method == "fp8" else torch.uint8) and len(shape) == 2:
        own = name.removesuffix("_packed")
        return _Coded(own, (shape[0], 2 * shape[1]), "fp4", unpack_fp4, scales)
    if codes.dtype == torch.int8 and name.endswith(".weight") and len(shape) == 2:
        return _Coded(name, shape, "int8", Tensor.float, scales)
    if name.endswith("_proj_blocks") and len(shape) == 4 and method == "mxfp4":
        own, shape = name.removesuffix("_blocks"), (*shape[:2], 2 * prod(shape[2:]))
        return _Coded(own, shape, "fp4", unpack_fp4, (f"{own}_scales",), turned=True)
    if name.endswith(".weight_packed") and codes.dtype == torch.int32 and len(shape) == 2:
        if not (stated := checkpoint.get(f"{module}.weight_shape")):
            return None
        rows, columns = stated.read(ALL_ROWS).tolist()
        bits = 4 if shape[1] == ceil(columns / 8) else 8
        unpack = partial(unpack_words, bits=bits, columns=columns)
        return _Coded(f"{module}.weight", (rows, columns), f"int{bits}", unpack, scales)
    return None


def _tile(coded: _Coded, scale: Stored, labels: Labels) -> tuple[int, int]:
    """The rows and columns under one scale."""
    *experts, rows, columns = coded.shape
    stated = [labels.get("weight_block_size")]
    stated += [scheme.get("block_structure") for scheme in _weight_schemes(labels)]
    if "quant_algo" in labels and coded.number == "fp8":  # ModelOpt may state no size
        stated.append((1, 32) if scale.dtype in EXPONENTS else (128, 128))
    schemes = (*_weight_schemes(labels), labels, *(labels.get("quantized_layers") or {}).values())
    stated += [(1, size) for scheme in schemes if (size := scheme.get("group_size"))]
    # A small matrix may have just one of the stated tiles, and then counts as tiled.
    tiles = [*stated, (rows, columns), (1, columns)]
    if coded.number == "fp4":
        tiles = [(1, 32 if scale.dtype in EXPONENTS else 16)]
    own = scale.shape[len(experts) :]
    for height, width in filter(None, tiles):
        if (prod(own[:1]), prod(own[1:])) == (ceil(rows / height), ceil(columns / width)):
            return height, width
    raise UserError(
        f"The scales of {coded.name} have shape {list(scale.shape)}, which fits no layout that its "
        "config.json names. Start from the float model that it was made from."
    )


def _weight_schemes(labels: Labels) -> list[dict[str, Any]]:
    return [group.get("weights") or {} for group in config_groups(labels)]
