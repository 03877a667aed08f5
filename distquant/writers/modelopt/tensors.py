"""A quantized module in ModelOpt's layout."""

import torch

from distquant.model.formats.packing import pack_int4, unpack_row_pairs
from distquant.model.layout import Linear, Tensors
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.writers.hf.weights import Dialect


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    fmt, scale, tensors = layer.weight, weight.stored_scale, {"weight": weight.stored}
    assert fmt is not None and scale is not None
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.view(())
    if weight.global_scale is not None:
        return tensors | {"weight_scale": scale, "weight_scale_2": 1 / weight.global_scale.view(())}
    if fmt.per == "block":
        # vLLM and TensorRT-LLM load such experts only as DeepSeek's are stored.
        tiles = scale[:: fmt.group_size]
        own = (
            {"weight_scale_inv": tiles}
            if linear.experts
            else {"weight_scale": tiles[:, None, :, None]}
        )
        return tensors | own
    if fmt.number == "fp8":
        return tensors | {"weight_scale": scale.view(())}
    tensors = {"weight": pack_int4(weight.values.T).T, "weight_scale": scale.float()}
    # TensorRT-LLM wants a smoothing vector on each layer that it doesn't fuse. Ours is folded in.
    if len(linear.fused_group) == 1 and not linear.experts:
        ones = torch.ones(linear.shape[-1], dtype=source.dtype, device=scale.device)
        tensors["pre_quant_scale"] = ones
    return tensors


def _unpack(tensors: Tensors, fmt: WeightFormat) -> Weight:
    codes, scale = tensors["weight"], tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    assert scale is not None
    scale = torch.atleast_2d(scale).flatten(1)
    if fmt.per == "block":
        scale = scale.repeat_interleave(fmt.group_size or 1, 0)[: len(codes)]
    outer, vector = tensors.get("weight_scale_2"), tensors.get("pre_quant_scale")
    return Weight(
        unpack_row_pairs(codes) if fmt.number == "int4" else codes,
        scale,
        input_scale=tensors.get("input_scale"),
        smoother=None if vector is None else 1 / vector,
        global_scale=None if outer is None else 1 / outer.view(1),
        kind="fp4" if fmt.number == "fp4" else "codes",
    )


MODELOPT = Dialect(_pack, _unpack, cache_scale="{0}_proj.{0}_scale", scalar=())
