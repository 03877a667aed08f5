"""Layers that the source already holds in the asked format. They keep their codes, since rounding
them again, or smoothing them, could only add error."""

from dataclasses import replace

import torch

from distquant.model.formats.checkpoint import ALL_ROWS, CodedRead
from distquant.model.formats.codes import EXPONENTS, Decoder
from distquant.model.layout import Linear, Tensors, numbered, unfuse
from distquant.model.source import Source
from distquant.quant.formats import WeightFormat
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Plan, layer_name
from distquant.quant.weight import Weight


def with_published(plan: Plan, source: Source, signs: bool) -> Plan:
    """If that leaves nothing to round, the plan needs no smoothing and no rounding method.
    Negative scales are kept only where `signs` allows them."""
    if not source.stored_bits or source.rotated or plan.rounded_by_target:
        return plan
    kept = [
        layer_name(group.block, linear)
        for group in all_groups(source.arch)
        if (fmt := plan.layer(group.block, group.linears[0]).weight)
        and all(_can_keep(source, group.block, linear, fmt) for linear in group.linears)
        and (signs or not _is_signed(source, group.block, group.linears[0]))
        for linear in group.linears
    ]
    plan = replace(plan, published=tuple(kept))
    if not kept or any(plan.rounds(index, linear) for index, linear in source.arch.linears()):
        return plan
    mix = tuple(replace(part, smooth="none") for part in plan.mix)
    return replace(plan.to_nearest(), smooth="none", alpha=None, scales="positive", mix=mix)


def published_codes(source: Source, plan: Plan, index: int) -> Tensors:
    """As a result stores them."""
    stored: Tensors = {}
    for module, keys, linears in source.arch.block(index).stored_modules():
        if not plan.keeps_codes(index, linears[0]):
            continue
        fmt, found = plan.layer(index, linears[0]).weight, _coded(source, index, module)
        assert fmt and found
        read, decoder = found
        codes, scale = (unfuse(linears, t) for t in decoder.apart(*read.parts, ALL_ROWS))
        outer = decoder.global_scale(*read.parts[2:]) if fmt.has_global_scale else None
        for key, *own in zip(keys, codes, scale, strict=True):
            stored |= Weight.of(fmt, own[0].to(fmt.codes.dtype), own[1], None, outer).to_tensors(
                key
            )
    return stored


def _coded(source: Source, index: int, module: str) -> tuple[CodedRead, Decoder] | None:
    read = source.checkpoint[f"{source.arch.family.blocks}.{index}.{module}.weight"].read
    if isinstance(read, CodedRead) and isinstance(read.function, Decoder):
        return read, read.function
    return None


def _can_keep(source: Source, index: int, linear: Linear, fmt: WeightFormat) -> bool:
    """Formats with larger tiles need no keeping: their rule finds the same codes again."""
    if not fmt.group_size or fmt.asymmetric:
        return False
    layers = source.arch.block(index).fused_with(linear)
    modules = (numbered(each.module, linear.experts) for each in layers)
    for fused in zip(*modules, strict=True):
        coded = [each for module in fused if (each := _coded(source, index, module))]
        if len(coded) < len(fused) or not all(_is_in(fmt, *each) for each in coded):
            return False
        outer = {float(d.global_scale(*read.parts[2:])) for read, d in coded if read.parts[2:]}
        if len(outer) > 1:  # a server would run them all under one
            return False
    return True


def _is_signed(source: Source, index: int, linear: Linear) -> bool:
    """A tool that uses negative scales does so for half of them, so one matrix tells."""
    found = _coded(source, index, linear.module.replace("*", "0"))
    return bool(found and found[0].parts[1].read(ALL_ROWS).float().min() < 0)


def _is_in(fmt: WeightFormat, read: CodedRead, decoder: Decoder) -> bool:
    tile, dtype = (fmt.group_size if fmt.per == "block" else 1, fmt.group_size), read.parts[1].dtype
    types = {"e8m0": EXPONENTS, "e4m3": (torch.float8_e4m3fn,)}.get(fmt.scale, (dtype,))
    same_scales = dtype in types and len(read.parts) == 2 + fmt.has_global_scale
    return (decoder.number, decoder.tile) == (fmt.number, tile) and same_scales
