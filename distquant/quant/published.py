"""Keeping the codes of layers that an already quantized source holds in the planned format.

Rounding such a layer again, or smoothing it, could only add error.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from distquant.model.formats.checkpoint import ALL_ROWS, CodedRead, Read
from distquant.model.formats.codes import E8M0_TYPES, Decoder
from distquant.model.formats.gptq import GptqDecoder, as_symmetric_read
from distquant.model.layout import Linear, Tensors, expert_names, unfuse
from distquant.model.source import Source
from distquant.quant.formats import WeightFormat
from distquant.quant.layer_groups import FusedGroup, all_groups
from distquant.quant.plan import Plan
from distquant.quant.weight import Weight


class _CodedMatrix(NamedTuple):
    """A matrix that the source holds as codes.

    The parts of `read` are its codes, its scales and, in some formats, a global scale.
    """

    read: CodedRead
    decoder: Decoder

    @property
    def has_global_scale(self) -> bool:
        return len(self.read.parts) > 2

    def global_scale(self) -> torch.Tensor:
        return self.decoder.global_scale(*self.read.parts[2:])


def with_published(plan: Plan, source: Source, allows_negative_scales: bool) -> Plan:
    """Return the plan with `published` listing the layers that can keep the source's codes.

    If that leaves nothing to round, the plan also loses its smoothing and its rounding method.
    """
    if not source.stored_bits or source.rotated or plan.rounded_by_target:
        return plan

    kept: list[str] = []
    for group in all_groups(source.arch):
        weight_format = group.format_in(plan).weight
        if weight_format is None or not _can_keep_group(source, group, weight_format):
            continue
        takes_negative_scales = allows_negative_scales and weight_format.scale != "e4m3_by_row"
        if takes_negative_scales or not _has_negative_scales(source, group):
            kept += group.names
    plan = replace(plan, published=tuple(kept))

    if not kept or any(plan.rounds(block, linear) for block, linear in source.arch.linears()):
        return plan
    unsmoothed_mix = tuple(replace(part, smooth="none") for part in plan.mix)
    return replace(
        plan.to_nearest(), smooth="none", alpha=None, scales="positive", mix=unsmoothed_mix
    )


def published_codes(source: Source, plan: Plan, index: int) -> Tensors:
    """Return the codes and scales that block `index` keeps, named as a result stores them."""
    stored: Tensors = {}
    for module, keys, linears in source.arch.block(index).stored_modules():
        if not plan.keeps_codes(index, linears[0]):
            continue
        weight_format = plan.layer(index, linears[0]).weight
        matrix = _coded_matrix(source, index, module)
        assert weight_format is not None and matrix is not None

        # One module of the checkpoint may hold several layers, such as q, k and v.
        fused_codes, fused_scales = matrix.decoder.codes_and_scales(*matrix.read.parts, ALL_ROWS)
        codes_by_layer = unfuse(linears, fused_codes)
        scales_by_layer = unfuse(linears, fused_scales)
        global_scale = matrix.global_scale() if weight_format.has_global_scale else None
        for key, codes, scales in zip(keys, codes_by_layer, scales_by_layer, strict=True):
            typed_codes = codes.to(weight_format.codes.dtype)
            weight = Weight.of(weight_format, typed_codes, scales, None, global_scale)
            stored.update(weight.to_tensors(key))
    return stored


def _coded_matrix(source: Source, block: int, module: str) -> _CodedMatrix | None:
    """Return a module's weight as codes, or None if the source doesn't hold it as codes."""
    name = f"{source.arch.family.blocks}.{block}.{module}.weight"
    read: Read | None = source.checkpoint[name].read
    if isinstance(read, CodedRead) and isinstance(read.function, GptqDecoder):
        read = as_symmetric_read(read)
    if isinstance(read, CodedRead) and isinstance(read.function, Decoder):
        return _CodedMatrix(read, read.function)
    return None


def _can_keep_group(source: Source, group: FusedGroup, weight_format: WeightFormat) -> bool:
    """Tell whether the source holds all of a group's layers in this format.

    A format with one scale for a row or a matrix needs no keeping, because rounding its values
    finds the same codes again.
    """
    if not weight_format.group_size or weight_format.asymmetric or weight_format.ggml_type:
        return False
    return all(
        _can_keep_layer(source, group.block, linear, weight_format) for linear in group.linears
    )


def _can_keep_layer(
    source: Source, block: int, linear: Linear, weight_format: WeightFormat
) -> bool:
    """Tell whether a layer, and those fused with it, are in this format under one global scale."""
    fused_layers = source.arch.block(block).fused_with(linear)
    modules_by_layer = [expert_names(layer.module, linear.experts) for layer in fused_layers]
    for fused_modules in zip(*modules_by_layer, strict=True):  # Each expert is fused separately.
        global_scales = set()
        for module in fused_modules:
            matrix = _coded_matrix(source, block, module)
            if matrix is None or not _is_in_format(matrix, weight_format):
                return False
            if matrix.has_global_scale:
                global_scales.add(float(matrix.global_scale()))
        if len(global_scales) > 1:  # A server would run them all under one of these.
            return False
    return True


def _has_negative_scales(source: Source, group: FusedGroup) -> bool:
    """Tell whether the source gives the group any negative scale.

    A tool that uses negative scales does so for about half of them, so one matrix is enough.
    """
    first_module = group.linears[0].module.replace("*", "0")
    matrix = _coded_matrix(source, group.block, first_module)
    if matrix is None:
        return False
    scales = matrix.read.parts[1].read(ALL_ROWS)
    return bool(scales.float().min() < 0)


def _is_in_format(matrix: _CodedMatrix, weight_format: WeightFormat) -> bool:
    """Tell whether a matrix has this format's number, tile shape and kind of scales."""
    tile_rows = weight_format.group_size if weight_format.per == "block" else 1
    if matrix.decoder.number != weight_format.number:
        return False
    if matrix.decoder.tile != (tile_rows, weight_format.group_size):
        return False

    scale_dtype = matrix.read.parts[1].dtype
    if weight_format.scale == "e8m0" and scale_dtype not in E8M0_TYPES:
        return False
    if weight_format.scale == "e4m3" and scale_dtype != torch.float8_e4m3fn:
        return False
    expected_parts = 3 if weight_format.has_global_scale else 2
    return len(matrix.read.parts) == expected_parts
