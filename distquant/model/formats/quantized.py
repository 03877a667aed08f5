"""Reading a checkpoint that was published quantized as the floats that its codes stand for.

The formats are FP8, MXFP8, NVFP4, MXFP4 (also as DeepSeek V4 and gpt-oss store their experts), and
the integers of compressed-tensors and ModelOpt. In every one, a value is its code times its scale,
even where the scale is named `weight_scale_inv`. A scale serves the whole matrix, a row or a tile.
GPTQ's and AWQ's own layouts are decoded in `gptq.py`.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from math import prod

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
from distquant.model.formats.code_layouts import FP8_TYPES, CodeLayout, find_code_layout, find_tile
from distquant.model.formats.codes import E8M0_TYPES, Decoder
from distquant.model.formats.gptq import with_gptq_weights
from distquant.model.formats.labels.records import Labels
from distquant.model.formats.packing import unpack_row_pairs, unpack_zero_points

_SCALE_TYPES = (*FLOAT_TYPES, *E8M0_TYPES, torch.float8_e4m3fn)
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")  # compressed-tensors', and ModelOpt's

# A server quantizes activations and its KV cache with these tensors. They were calibrated for the
# source's codes, so they are of no use to new codes.
RUN_TIME_TENSORS = (
    "input_scale",
    "input_global_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "q_scale",
    "prob_scale",
    "input_zero_point",
    "output_zero_point",
    "k_zero_point",
    "v_zero_point",
    "q_zero_point",
)
# These tensors lie beside a layer's codes and help to decode them. The float model has none.
LAYER_TENSORS = (
    "weight_scale",
    "weight_scale_inv",
    *_GLOBAL_SCALES,
    "weight_shape",
    "weight_zero_point",
    "pre_quant_scale",
)
# GPTQ, AWQ, bitsandbytes, HQQ, compressed-tensors, ModelOpt and gpt-oss leave tensors so named.
_QUANTIZED_NAMES = re.compile(
    r"\.(qweight|qzeros|absmax|SCB|W_q|weight_packed|weight_scale\w*|weight_g_idx|\w+_proj_blocks)$"
)


def dequantized(checkpoint: Checkpoint, labels: Labels) -> Checkpoint:
    """Return the checkpoint with each quantized weight as a float one that is decoded when read.

    Codes that can't be decoded, such as those with no scale, stay for `check_float` to refuse.
    """
    floats = [stored for stored in checkpoint.values() if stored.dtype in FLOAT_TYPES]
    if not floats or not labels.is_quantized:
        return checkpoint
    if labels.bits is None:  # The weights may be floats all the same, beside a KV cache's scales.
        return _without_kinds(checkpoint, RUN_TIME_TENSORS)

    # The largest float tensor, the embedding, shows the model's type. Decoding gives float32
    # whatever that type is, so that values are rounded only once.
    dtype = max(floats, key=lambda stored: prod(stored.shape)).dtype
    if labels.packing:
        return with_gptq_weights(_without_kinds(checkpoint, RUN_TIME_TENSORS), labels, dtype)
    if labels.is_modelopt:
        checkpoint = checkpoint | _unpack_modelopt_int4(checkpoint)

    tensors = _without_kinds(checkpoint, (*RUN_TIME_TENSORS, *LAYER_TENSORS))
    for name in list(tensors):
        layout = find_code_layout(name, checkpoint, labels)
        if layout is None:
            continue
        weight = _decoded_weight(name, layout, checkpoint, labels, dtype)
        if weight is None:
            continue
        if layout.weight_name != name and layout.weight_name in checkpoint:
            raise _ambiguity_error(name, layout.weight_name)
        for part in (name, *layout.scale_names):
            tensors.pop(part, None)
        tensors[layout.weight_name] = weight

    _fold_in_smoothing(tensors, checkpoint)
    return tensors


def coded_read(stored: Stored) -> CodedRead | None:
    """Return the read that decodes a weight from its codes, or None for a weight stored in float.

    That read may lie below others, which apply zero points, smoothing or a transpose.
    """
    read = stored.read
    if isinstance(read, CodedRead):
        return read
    if isinstance(read, DerivedRead) and read.parts:
        return coded_read(read.parts[0])
    return None


def check_float(checkpoint: Checkpoint, labels: Labels, model_name: str) -> None:
    """Refuse a checkpoint in which `dequantized` has left anything quantized.

    The tensors decide, since a merge or a fine-tune in float often keeps its base's labels.
    """
    # Marlin's packing calls its codes `B`.
    if labels.undecodable and any(name.endswith((".qweight", ".B")) for name in checkpoint):
        raise quantized_error(model_name, labels.undecodable)
    quantized = [name for name, stored in checkpoint.items() if _holds_codes(name, stored)]
    if not quantized:
        quantized = [name for name in checkpoint if _QUANTIZED_NAMES.search(name)]
    if quantized:
        name = quantized[0]
        raise quantized_error(model_name, f"it holds {name}, of type {checkpoint[name].dtype}")
    if labels.unreadable:
        raise quantized_error(model_name, labels.unreadable)


def check_names(tensor_names: Iterable[str], model_name: str) -> None:
    """Refuse a model whose tensors' names show that it is quantized, before they are downloaded."""
    for name in tensor_names:
        if _QUANTIZED_NAMES.search(name):
            raise quantized_error(model_name, f"it holds {name}")


def quantized_error(model_name: str, evidence: str) -> UserError:
    """Return the error for a model in a quantized format that distquant can't decode."""
    return UserError(
        f"{model_name} is already quantized, in a format that distquant doesn't read: {evidence}. "
        "Start from the float model that it was made from."
    )


def _holds_codes(name: str, stored: Stored) -> bool:
    """Return whether a tensor is in FP8, or is a weight whose type is no ordinary float."""
    is_float = stored.dtype in (*FLOAT_TYPES, torch.float64)
    is_weight = name.endswith(("weight", "_proj"))
    return stored.dtype in FP8_TYPES or (is_weight and not is_float)


def _without_kinds(checkpoint: Checkpoint, kinds: tuple[str, ...]) -> Checkpoint:
    """Return the checkpoint without the tensors whose names have one of `kinds` as last part."""
    return {
        name: stored for name, stored in checkpoint.items() if name.rpartition(".")[2] not in kinds
    }


def _decoded_weight(
    name: str,
    layout: CodeLayout,
    checkpoint: Checkpoint,
    labels: Labels,
    dtype: torch.dtype | None,
) -> Stored | None:
    """Return the float weight that the codes in the tensor `name` stand for.

    Return None if the layer's scales or zero points are missing, or don't suit its codes.
    """
    module = name.rpartition(".")[0]
    scale_name = _present_name(layout.scale_names, checkpoint)
    global_scale_name = _present_name([f"{module}.{kind}" for kind in _GLOBAL_SCALES], checkpoint)
    if scale_name is None or checkpoint[scale_name].dtype not in _SCALE_TYPES:
        return None
    scale = checkpoint[scale_name]
    tile = find_tile(layout, scale, labels)

    is_nvfp4 = layout.number == "fp4" and scale.dtype in FP8_TYPES
    if is_nvfp4 != (global_scale_name is not None):  # NVFP4, and only it, has a global scale.
        return None
    parts = [checkpoint[name], scale]
    if global_scale_name is not None:
        parts.append(checkpoint[global_scale_name])

    multiplies = global_scale_name == f"{module}.weight_scale_2"
    decoder = Decoder(layout.number, layout.unpack, tile, global_scale_multiplies=multiplies)
    *experts, rows, columns = layout.shape
    shape = (*experts, columns, rows) if layout.transposed else layout.shape
    read = CodedRead(decoder, tuple(parts), stacked=bool(experts), transposed=layout.transposed)
    weight = Stored(shape, dtype, read)

    zero_points = checkpoint.get(f"{module}.weight_zero_point")
    if zero_points is None:
        return weight
    if not layout.number.startswith("int"):  # Float codes have no zero points, so these must be 0.
        return None if zero_points.read(ALL_ROWS).float().any() else weight
    bits = int(layout.number.removeprefix("int"))
    subtract = partial(_subtract_zero_points, bits, tile[1])
    return replace(weight, read=DerivedRead(subtract, (weight, scale, zero_points)))


def _present_name(names: Iterable[str], checkpoint: Checkpoint) -> str | None:
    """Return which of several names for one tensor the checkpoint uses, if it uses any.

    Refuse a checkpoint that has different values under two of the names.
    """
    present = [name for name in names if name in checkpoint]
    if len(present) > 1 and not equal(checkpoint[present[0]], checkpoint[present[1]]):
        raise _ambiguity_error(present[0], present[1])
    return present[0] if present else None


def _ambiguity_error(first: str, second: str) -> UserError:
    return UserError(
        f"The model holds both {first} and {second}, of which a loader reads only one. Remove the "
        "other."
    )


def _subtract_zero_points(
    bits: int, group_size: int, weight: Stored, scale: Stored, zero_points: Stored, rows: slice
) -> Tensor:
    """Return some rows of an asymmetric weight, given `weight` as its codes times their scales."""
    height, width = weight.shape
    points = zero_points.read(ALL_ROWS)
    if points.dtype == torch.int32:
        points = unpack_zero_points(points, bits, height)

    shifts = points.float() * scale.read(ALL_ROWS).float()
    groups = points.shape[1:] or (1,)
    shifts = shifts.view(-1, *groups).expand(height, -1)  # [out, groups]
    shifts = shifts[rows].repeat_interleave(group_size, 1)
    return weight.read(rows) - shifts[:, :width]


def _unpack_modelopt_int4(checkpoint: Checkpoint) -> Checkpoint:
    """Return ModelOpt's INT4 weights as int8 codes, [out, in]. On disk, two rows share their bytes.

    FP4 codes are packed in bytes too. Only INT4 has scales of an ordinary float type.
    """
    unpacked: Checkpoint = {}
    for name, packed in checkpoint.items():
        scale = checkpoint.get(f"{name}_scale")
        if packed.dtype == torch.uint8 and scale is not None and scale.dtype in FLOAT_TYPES:
            shape = (2 * packed.shape[0], *packed.shape[1:])
            unpacked[name] = Stored(shape, torch.int8, DerivedRead(_read_row_pairs, (packed,)))
    return unpacked


def _read_row_pairs(packed: Stored, rows: slice) -> Tensor:
    return unpack_row_pairs(packed.read(ALL_ROWS))[rows]


def _fold_in_smoothing(tensors: Checkpoint, checkpoint: Checkpoint) -> None:
    """Multiply the columns of each weight in `tensors` by its `pre_quant_scale` in `checkpoint`.

    A server multiplies the layer's input by that vector, which gives the same product. A layer that
    stays in float may have such a vector too.
    """
    for name, vector in checkpoint.items():
        weight_name = name.replace(".pre_quant_scale", ".weight")
        if weight_name != name and weight_name in tensors:
            weight = tensors[weight_name]
            read = DerivedRead(_multiply_columns, (weight, vector))
            tensors[weight_name] = replace(weight, read=read)


def _multiply_columns(weight: Stored, vector: Stored, rows: slice) -> Tensor:
    return weight.read(rows) * vector.read(ALL_ROWS).float()
