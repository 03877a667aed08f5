"""Converts a quantized linear module to compressed-tensors' layout, and back."""

import torch

from distquant.model.formats.packing import (
    pack_words,
    pack_zero_points,
    unpack_words,
    unpack_zero_points,
)
from distquant.model.layout import Linear, Tensors
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.writers.hf.labels import storage_name
from distquant.writers.hf.weights import Dialect, scales_by_row, scales_by_tile


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    """Return a quantized module's scales and codes, by the last part of their names."""
    assert layer.weight is not None
    tensors = _scale_tensors(weight, layer.weight)
    if layer.weight.number == "fp4":  # The run already holds these codes two to a byte.
        tensors["weight_packed"] = weight.stored
    elif storage_name(layer, source.arch) == "pack-quantized":
        codes = weight.values
        bits = layer.weight.codes.bits
        tensors["weight_packed"] = pack_words(codes, bits)
        tensors["weight_shape"] = torch.tensor(codes.shape)
        if weight.zero_point is not None:
            tensors["weight_zero_point"] = pack_zero_points(weight.zero_point, bits)
    else:
        tensors["weight"] = weight.values
    return tensors


def _scale_tensors(weight: Weight, weight_format: WeightFormat) -> Tensors:
    """Return a module's weight and input scales, in compressed-tensors' names, shapes and types."""
    scale = weight.stored_scale
    assert scale is not None
    if weight_format.per in ("tensor", "fused"):
        scale = scale.view(1)
    elif weight_format.per == "block":
        scale = scales_by_tile(scale, weight_format)
    tensors = {"weight_scale": scale.to(getattr(torch, weight_format.scale_dtype))}

    if weight.global_scale is not None:
        tensors["weight_global_scale"] = weight.global_scale
        if weight.input_scale is not None:
            # In this layout a global scale divides, and our input scale multiplies.
            tensors["input_global_scale"] = 1 / weight.input_scale
    elif weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale
    return tensors


def _unpack(tensors: Tensors, weight_format: WeightFormat) -> Weight:
    """Convert one module's tensors from compressed-tensors' layout back to codes and scales."""
    codes = tensors.get("weight_packed", tensors.get("weight"))
    assert codes is not None
    if "weight_shape" in tensors:
        columns = int(tensors["weight_shape"][1])
        codes = unpack_words(codes, weight_format.codes.bits, columns)

    scale = tensors["weight_scale"]
    scale = scale.view(len(scale), -1)
    if weight_format.per == "block":
        scale = scales_by_row(scale, weight_format, len(codes))

    zero_point = tensors.get("weight_zero_point")
    if zero_point is not None:
        zero_point = unpack_zero_points(zero_point, weight_format.codes.bits, len(codes))

    input_scale = tensors.get("input_scale")
    if "input_global_scale" in tensors:
        input_scale = 1 / tensors["input_global_scale"]
    return Weight(
        codes.flatten(1),  # gpt-oss's stacks have an axis for the groups.
        scale,
        input_scale=input_scale,
        zero_point=zero_point,
        global_scale=tensors.get("weight_global_scale"),
        kind="fp4" if weight_format.number == "fp4" else "codes",
    )


COMPRESSED_TENSORS = Dialect(_pack, _unpack)
