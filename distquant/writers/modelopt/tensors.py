"""Converts a quantized linear module to ModelOpt's tensors, and back."""

import torch

from distquant.model.formats.packing import pack_int4, unpack_row_pairs
from distquant.model.layout import Linear, Tensors
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.writers.hf.weights import Dialect, scales_by_row, scales_by_tile


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    """Return a quantized module's tensors in ModelOpt's layout, by the last part of their names."""
    weight_format = layer.weight
    scale = weight.stored_scale
    assert weight_format is not None and scale is not None
    if weight_format.number == "int4":
        return _pack_int4_module(weight, linear, source)

    tensors = {"weight": weight.stored}
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.view(())

    if weight.global_scale is not None:
        # Our global scale divides the groups' scales, and ModelOpt's multiplies them.
        tensors["weight_scale"] = scale
        tensors["weight_scale_2"] = 1 / weight.global_scale.view(())
    elif weight_format.per == "block" and linear.experts:
        # vLLM and TensorRT-LLM load such experts only as DeepSeek's are stored.
        tensors["weight_scale_inv"] = scales_by_tile(scale, weight_format)
    elif weight_format.per == "block":
        tensors["weight_scale"] = scales_by_tile(scale, weight_format)[:, None, :, None]
    else:
        tensors["weight_scale"] = scale.view(())
    return tensors


def _pack_int4_module(weight: Weight, linear: Linear, source: Source) -> Tensors:
    """Return an INT4 module's tensors. Each byte of `weight`, [out / 2, in], holds two rows."""
    scale = weight.stored_scale
    assert scale is not None
    tensors = {"weight": pack_int4(weight.values.T).T, "weight_scale": scale.float()}

    # TensorRT-LLM wants a smoothing vector on each layer that it doesn't fuse. Our smoothing is
    # already folded into the model, so the vector holds ones.
    if len(linear.fused_group) == 1 and not linear.experts:
        inputs = linear.shape[-1]
        tensors["pre_quant_scale"] = torch.ones(inputs, dtype=source.dtype, device=scale.device)
    return tensors


def _unpack(tensors: Tensors, weight_format: WeightFormat) -> Weight:
    """Convert one module's tensors from ModelOpt's layout back to codes and scales."""
    codes = tensors["weight"]
    scale = tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    assert scale is not None
    scale = torch.atleast_2d(scale).flatten(1)
    if weight_format.per == "block":
        scale = scales_by_row(scale, weight_format, len(codes))
    if weight_format.number == "int4":
        codes = unpack_row_pairs(codes)

    # ModelOpt multiplies by these two tensors, where we divide.
    pre_quant_scale = tensors.get("pre_quant_scale")
    weight_scale_2 = tensors.get("weight_scale_2")
    return Weight(
        codes,
        scale,
        input_scale=tensors.get("input_scale"),
        smoother=None if pre_quant_scale is None else 1 / pre_quant_scale,
        global_scale=None if weight_scale_2 is None else 1 / weight_scale_2.view(1),
        kind="fp4" if weight_format.number == "fp4" else "codes",
    )


MODELOPT = Dialect(
    _pack,
    _unpack,
    k_scale_name="k_proj.k_scale",
    v_scale_name="v_proj.v_scale",
    kv_scale_shape=(),
)
