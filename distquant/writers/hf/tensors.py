"""A quantized module in compressed-tensors' layout."""

import torch

from distquant.model.formats.packing import pack_words, unpack_words
from distquant.model.layout import Linear, Tensors
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.writers.hf.labels import storage_of
from distquant.writers.hf.weights import Dialect


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    fmt, scale, inputs = layer.weight, weight.stored_scale, weight.input_scale
    assert fmt is not None and scale is not None
    scale = scale.view(1) if fmt.per in ("tensor", "fused") else scale
    scale = scale[:: fmt.group_size] if fmt.per == "block" else scale
    tensors = {"weight_scale": scale.to(getattr(torch, fmt.scale_dtype))}
    if weight.global_scale is not None:
        tensors["weight_global_scale"] = weight.global_scale
        tensors |= {} if inputs is None else {"input_global_scale": 1 / inputs}
    elif inputs is not None:
        tensors["input_scale"] = inputs
    if fmt.number == "fp4":  # as the run holds them
        return tensors | {"weight_packed": weight.stored}
    codes = weight.values
    if storage_of(layer, source.arch) != "pack-quantized":
        return tensors | {"weight": codes}
    words = pack_words(codes, fmt.codes.bits)
    return tensors | {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}


def _unpack(tensors: Tensors, fmt: WeightFormat) -> Weight:
    codes, scale = tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]
    assert codes is not None
    if "weight_shape" in tensors:
        codes = unpack_words(codes, fmt.codes.bits, int(tensors["weight_shape"][1]))
    scale, outer = scale.view(len(scale), -1), tensors.get("input_global_scale")
    return Weight(
        codes.flatten(1),
        scale.repeat_interleave(fmt.group_size or 1, 0)[: len(codes)]
        if fmt.per == "block"
        else scale,
        input_scale=tensors.get("input_scale") if outer is None else 1 / outer,
        global_scale=tensors.get("weight_global_scale"),
        kind="fp4" if fmt.number == "fp4" else "codes",
    )


COMPRESSED_TENSORS = Dialect(_pack, _unpack)
