"""Layers that a server runs as one product, which then has one scale where they had one each.

The rules are those of vLLM's `process_weights_after_loading`. They change nothing where the layers
agree, as ours always do.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, CodedRead, DerivedRead, Stored
from distquant.model.formats.codes import Decoder
from distquant.model.formats.quantized import coded_read
from distquant.model.layout import Linear, numbered
from distquant.model.source import Source
from distquant.quant.numbers import NUMBERS
from distquant.quant.rounding import round_to
from distquant.quant.served.labels import Unsupported

# Tracing finds the layers that a server could fuse. These are the ones that vLLM is known to.
_KNOWN_GROUPS = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
)


def weight_names(source: Source, index: int, linear: Linear) -> tuple[str, ...]:
    """Name the layer's weight in the source, or each of its experts' weights."""
    return numbered(f"{source.arch.family.blocks}.{index}.{linear.module}.weight", linear.experts)


def fused_groups(source: Source) -> Iterator[tuple[int, list[Linear]]]:
    """Yield each group of several modules once, with its block's index."""
    for index, linear in source.arch.linears():
        group = source.arch.block(index).fused_with(linear)
        if linear == group[0] and len({each.module for each in group}) > 1:
            yield index, group


def check_known_group(source: Source, index: int, group: list[Linear]) -> None:
    """Call this for a group whose scales differ, where it matters whether it is really fused."""
    names = {linear.module.rpartition(".")[2] for linear in group}
    if source.arch.found and not group[0].experts and not any(names <= k for k in _KNOWN_GROUPS):
        raise Unsupported(
            f"unequal scales in {' and '.join(sorted(names))} of block {index}, which a server may "
            "or may not fuse under one"
        )


def unequal_global_scale(source: Source) -> str | None:
    """Name a module whose global scale a server would replace, if there is one."""
    for _, _, reads in _disagreeing(source):
        name, read = next(iter(reads.items()))
        if len(read.parts) == 3:
            return name.removesuffix(".weight")
    return None


def with_fused_weights(source: Source) -> Source:
    """Return the source with the weights that a server holds once it has loaded them."""
    changed: Checkpoint = {}
    for index, group, reads in _disagreeing(source):
        check_known_group(source, index, group)
        scales = [read.parts[-1] for read in reads.values()]
        largest = max(scales, key=_value)
        for name, read in reads.items():
            stored = source.checkpoint[name]
            if len(read.parts) == 2:  # FP8's codes are rounded again, to the largest scale
                requantized = DerivedRead(partial(_requantized, _value(largest)), (stored,))
                changed[name] = replace(stored, read=requantized)
            else:  # NVFP4's codes stay, so their values change. Experts take their gate's scale
                shared = scales[0] if group[0].experts else largest
                changed[name] = _with_global_scale(stored, shared)
    return replace(source, checkpoint=source.checkpoint | changed) if changed else source


def _disagreeing(source: Source) -> Iterator[tuple[int, list[Linear], dict[str, CodedRead]]]:
    """Yield the matrices that are fused, wherever their scales for a whole matrix differ."""
    for index, group in fused_groups(source):
        for names in zip(*(weight_names(source, index, linear) for linear in group), strict=True):
            found = {name: _with_one_scale(source.checkpoint[name]) for name in names}
            reads = {name: read for name, read in found.items() if read}
            if len({_value(read.parts[-1]) for read in reads.values()}) > 1:
                yield index, group, reads


def _with_one_scale(stored: Stored) -> CodedRead | None:
    """Return its read if the last part is a scale for the whole matrix: NVFP4's, or FP8's only."""
    read = coded_read(stored)
    if read is None or not isinstance(read.function, Decoder):
        return None
    is_fp8 = read.function.number == "fp8" and set(read.parts[1].shape) <= {1}
    return read if is_fp8 or len(read.parts) == 3 else None


def _value(scale: Stored) -> float:
    return float(scale.read(ALL_ROWS).float().max())


def _with_global_scale(stored: Stored, scale: Stored) -> Stored:
    read = stored.read
    assert isinstance(read, DerivedRead)
    if isinstance(read, CodedRead):
        return replace(stored, read=replace(read, parts=(*read.parts[:2], scale)))
    inner = _with_global_scale(read.parts[0], scale)
    return replace(stored, read=replace(read, parts=(inner, *read.parts[1:])))


def _requantized(scale: float, weight: Stored, rows: slice) -> Tensor:
    values = weight.read(rows)
    return round_to(values, torch.tensor(scale, device=values.device), NUMBERS["fp8"])
