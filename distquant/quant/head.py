"""Rounding the head, for `--head`, or for a target that must have it in few bits.

No later layer averages its errors away, so a head of few bits is smoothed through the final norm
and rounded by GPTQ. The stored sample of its inputs stands in for a Hessian, so this needs no pass
over the text.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import LazyTensors, materialize
from distquant.model.layout import Tensors
from distquant.quant.alpha import smoothing_scales
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import HeadRecipe, Plan
from distquant.quant.ranges import input_power, input_range
from distquant.quant.rounder import gptq_weight, searched_weight
from distquant.quant.rounding import absmax, global_scale_for, quantize, static_scale
from distquant.quant.scales import GLOBAL_ROOM, group_costs
from distquant.quant.smoothing import representable_scales
from distquant.quant.statistics import HEAD_SITE, SiteStatistics, Statistics
from distquant.quant.weight import Weight, empty_weight

HEAD_INPUT_SCALE = "head.input_scale"

_ALPHA = 1 / 3
_SMOOTHING_EXPONENT = 0.75  # Smoothing goes only part of the way, and GPTQ evens out the rest.
_CHUNK_VALUES = 1 << 23


def can_smooth_head(arch: Architecture) -> bool:
    """Tell whether the head's input comes straight from a final norm that only multiplies."""
    others = ("final_norm.bias", "project_out.weight")
    return "final_norm.weight" in arch.outer and arch.outer.keys().isdisjoint(others)


def planned_head(shape: tuple[int, ...], plan: Plan) -> Tensors:
    """Return meta tensors in the shapes of the codes and scales that `quantize_head` will give."""
    assert plan.head.weight is not None
    rows, columns = shape
    stored = empty_weight(rows, columns, plan.head.weight).to_tensors("head")
    if plan.head.input and plan.head.input.calibrated:
        stored[HEAD_INPUT_SCALE] = torch.empty(1, device="meta")
    return stored


def quantize_head(
    outer: LazyTensors, statistics: Statistics | None, arch: Architecture, plan: Plan
) -> Tensors:
    """Return the tensors to store: the head's codes, and the final norm if smoothing changed it."""
    fmt = plan.head.weight
    assert fmt is not None
    is_smoothed = plan.is_smoothed and can_smooth_head(arch)
    recipe = plan.head_recipe or HeadRecipe(plan.recipe, is_smoothed, plan.scales != "max")
    weight = materialize(outer["head.weight"])
    chunks = weight.split(_chunk_rows(weight.shape[1], fmt))
    # Maxima that were imported have no site for the head.
    inputs = statistics.sites.get(HEAD_SITE) if statistics and plan.needs_statistics else None
    stored = Tensors()

    scales = None
    if inputs and recipe.smoothed:
        norm = materialize(outer["final_norm.weight"])
        offset = arch.family.norm_offset
        dtype = getattr(torch, plan.dtype) if plan.dtype else norm.dtype
        scales = representable_scales(norm, _smoothing_scales(chunks, inputs), offset, dtype)
        stored["final_norm.weight"] = ((norm.float() + offset) / scales - offset).to(dtype)

    def smoothed(chunk: Tensor) -> Tensor:
        return chunk if scales is None else chunk * scales

    peak = None
    if fmt.has_global_scale or fmt.per in ("tensor", "fused"):
        peak = torch.stack([absmax(smoothed(chunk)) for chunk in chunks]).max()
    rounder = _HeadRounder(fmt, plan, peak)
    if inputs and recipe.feedback:
        round_rows = rounder.with_feedback(inputs, scales)
    else:
        round_rows = rounder.to_nearest(inputs, scales)
    stored |= _join_chunks([round_rows(smoothed(chunk)) for chunk in chunks], fmt)

    input_format = plan.head.input
    if input_format and input_format.calibrated:
        assert inputs is not None
        ranges = input_range(inputs, input_format, scales is not None)
        smoothed_ranges = ranges if scales is None else ranges / scales
        stored[HEAD_INPUT_SCALE] = static_scale(smoothed_ranges.amax(-1), input_format)
    return stored


def _chunk_rows(columns: int, fmt: WeightFormat) -> int:
    """Return how many rows are rounded at once. A chunk never ends inside a tile."""
    tile_rows = fmt.group_size if fmt.per == "block" and fmt.group_size else 1
    return max(1, _CHUNK_VALUES // columns // tile_rows) * tile_rows


@dataclass(frozen=True)
class _HeadRounder:
    """Makes the function that rounds a chunk of the head's smoothed rows."""

    fmt: WeightFormat
    plan: Plan
    peak: Tensor | None  # This is the largest weight, if some scale serves the whole head.

    @property
    def _searches_scales(self) -> bool:
        return self.plan.searches_scales(self.fmt)

    @property
    def _global_scale(self) -> Tensor | None:
        if self.peak is None or not self.fmt.has_global_scale:
            return None
        return global_scale_for(self.peak, GLOBAL_ROOM if self._searches_scales else 1.0)

    def with_feedback(
        self, inputs: SiteStatistics, smoothing: Tensor | None
    ) -> Callable[[Tensor], Weight]:
        """Return a function that rounds rows by GPTQ, on the sample of the head's inputs."""
        fmt = self.fmt
        sample = inputs.rows.float()
        group_size = fmt.group_size if self._searches_scales else None
        feedback = ColumnFeedback.of(sample.T @ sample, smoothing, group_size, inputs.sampled)
        global_scale = self._global_scale
        return lambda rows: gptq_weight(rows, fmt, self.plan, self.peak, global_scale, feedback)

    def to_nearest(
        self, inputs: SiteStatistics | None, smoothing: Tensor | None
    ) -> Callable[[Tensor], Weight]:
        """Return a function that rounds rows to nearest. Any `inputs` guide a search for scales."""
        fmt = self.fmt
        if not self._searches_scales:
            return lambda rows: Weight.of(fmt, *quantize(rows, fmt, self.peak), self._global_scale)

        costs = None
        if inputs:
            power = input_power(inputs) if smoothing is None else input_power(inputs) / smoothing**2
            costs = group_costs(power, inputs.rows, fmt)
        return lambda rows: searched_weight(rows, fmt, costs, self._global_scale)


def _join_chunks(chunks: list[Weight], fmt: WeightFormat) -> Tensors:
    """Return the tensors of the whole head, from its rounded chunks of rows."""
    shared = {"head.global_scale"}
    if fmt.per in ("tensor", "fused"):
        shared.add("head.scale")

    parts = [chunk.to_tensors("head") for chunk in chunks]
    joined = {}
    for name, first in parts[0].items():
        joined[name] = first if name in shared else torch.cat([part[name] for part in parts])
    return joined


def _smoothing_scales(chunks: tuple[Tensor, ...], inputs: SiteStatistics) -> Tensor:
    """Return the scales that divide the head's input, given the head's rows in `chunks`.

    Most tokens are hardly ever likely, so each row counts by its token's effect on the KL.
    """
    logits = torch.cat([inputs.rows.float() @ rows.float().T for rows in chunks], 1)
    probabilities = logits.softmax(-1)
    effects = (probabilities * (1 - probabilities)).sum(0).clamp(min=1e-12)

    column_powers = []
    for chunk_effects, rows in zip(effects.split(len(chunks[0])), chunks, strict=True):
        column_powers.append(chunk_effects @ rows.float().square())
    weight_sizes = torch.stack(column_powers).sum(0).sqrt()

    input_sizes = input_power(inputs).sqrt()
    scales = smoothing_scales(input_sizes, weight_sizes / weight_sizes.mean(), _ALPHA)
    scales = scales**_SMOOTHING_EXPONENT
    return scales / scales.median()
