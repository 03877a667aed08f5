"""Finding the codes of one block's matrices, by the plan's rounding method."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from distquant.model.deferred import real
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, Tensors, keyed
from distquant.quant.fisher import gradients_key
from distquant.quant.formats import WeightFormat
from distquant.quant.gptq import Feedback, Grid, Matrix, gptq_codes
from distquant.quant.plan import Plan
from distquant.quant.ranges import input_power
from distquant.quant.rounding import absmax, encode, global_scale, quantize
from distquant.quant.scales import GLOBAL_ROOM, group_costs, searched_scale
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import FIRST_TOKEN_SHARE, SiteStatistics, Statistics
from distquant.quant.weight import Weight

GPTQ_VALUES = 1 << 27  # weights that GPTQ rounds together, at most, unless one matrix is larger


def hessian_sites(layout: BlockLayout, plan: Plan, index: int) -> list[Site]:
    """The sites of a block whose Hessians this plan needs."""
    if not plan.method.needs_hessians:
        return []
    rounded = {role for role, linear in layout.linears.items() if plan.rounds(index, linear)}
    return [site for site in layout.sites if rounded.intersection(site.consumers)]


class Rounder:
    def __init__(self, smoothed: Smoothed, layout: BlockLayout, plan: Plan, index: int) -> None:
        self.tensors = layout.unstacked(smoothed.tensors)
        self._smoothed, self._layout, self._plan, self._index = smoothed, layout, plan, index
        matrices = keyed(layout.linears.values()).items()
        self._formats = {key: fmt for key, each in matrices if (fmt := plan.rounds(index, each))}
        self._peaks = self._shared_peaks()

    def to_nearest(self, statistics: Statistics | None) -> Tensors:
        stored: Tensors = {}
        for name, fmt, matrices in self._alike():
            seen, costs = statistics.sites.get(name) if statistics else None, None
            if self._searches(fmt) and seen and seen.tokens:  # imported maxima have no tokens
                scales = self._smoothed.scales.get(name, 1.0)
                costs = group_costs(
                    input_power(seen.with_first_tokens()) / scales**2, seen.rows, fmt
                )
            for key in matrices:
                stored |= self._nearest(key, costs)
        return stored

    def _nearest(self, key: str, costs: Tensor | None = None) -> Tensors:
        weight, fmt, outer = self._weight(key), self._formats[key], self._global_scale(key)
        if self._searches(fmt):
            scale, zero_point = searched_scale(weight, fmt, costs, outer), None
            codes = encode(weight, scale, fmt)
        else:
            codes, scale, zero_point = quantize(weight, fmt, self._peaks.get(key))
        return Weight.of(fmt, codes, scale, zero_point, outer).to_tensors(key)

    def with_feedback(self, hessians: Tensors, statistics: Statistics) -> Tensors:
        stored: Tensors = {}

        @lru_cache(maxsize=1)  # experts share the one of `down`, and come one after another
        def rows(key: str) -> Feedback | None:
            wanted = self._plan.method.needs_gradients
            return (
                Feedback.of_gradients(hessians[key], hessians[f"{key}.power"]) if wanted else None
            )

        for name, fmt, matrices in self._alike():
            if name not in hessians:
                stored |= {n: t for key in matrices for n, t in self._nearest(key).items()}
                continue
            size = fmt.group_size if self._searches(fmt) else None
            hessian = hessians[name]
            if size or self._plan.method.needs_gradients:
                hessian = _with_first_tokens(hessian, statistics.sites[name])
            columns = Feedback.of_inputs(hessian, self._smoothed.scales.get(name), size)
            for keys in _chunks(matrices):
                own = {key: rows(gradients_key(key, matrices[key])) for key in keys}
                stored |= self._together(own, columns)
        return stored

    def _alike(self) -> Iterator[tuple[str, WeightFormat, dict[str, Linear]]]:
        """The matrices that share an input and a format, after the key of that input."""
        inputs = {
            n: fed for site in self._layout.sites for n, fed in self._layout.fed_by(site).items()
        }
        # A registered family's sites may leave layers out.
        watched = {role for site in self._layout.sites for role in site.consumers}
        inputs[""] = keyed([e for role, e in self._layout.linears.items() if role not in watched])
        for name, fed in inputs.items():
            for fmt in dict.fromkeys(filter(None, map(self._formats.get, fed))):
                yield name, fmt, {key: e for key, e in fed.items() if self._formats.get(key) == fmt}

    def _together(self, rows: dict[str, Feedback | None], columns: Feedback) -> Tensors:
        matrices, stored = [self._matrix(key, own) for key, own in rows.items()], Tensors()
        rounded = gptq_codes(matrices, columns)
        for key, matrix, (codes, scale) in zip(rows, matrices, rounded, strict=True):
            fmt, zero_point = matrix.grid.fmt, matrix.grid.zero_point
            scale = scale[:1] if fmt.per in ("tensor", "fused") else scale
            weight = Weight.of(fmt, codes, scale, zero_point, self._global_scale(key))
            stored |= weight.to_tensors(key)
        return stored

    def _matrix(self, key: str, rows: Feedback | None) -> Matrix:
        weight, fmt = self._weight(key), self._formats[key]
        if self._searches(fmt):
            outer, signed = self._global_scale(key), self._plan.scales == "signed"
            outer = None if outer is None else outer.expand(len(weight), 1)
            grid = Grid(fmt, global_scale=outer, signed=signed)
        else:
            _, scale, zero_point = quantize(weight, fmt, self._peaks.get(key))
            grid = Grid(fmt, scale.expand(len(weight), -1), zero_point)
        return Matrix(weight, grid, rows, self._smoothed.divisors.get(key))

    def _weight(self, key: str) -> Tensor:
        return real(self.tensors[f"{key}.weight"])

    def _searches(self, fmt: WeightFormat) -> bool:
        return fmt.searched and self._plan.scales != "max"

    def _global_scale(self, key: str) -> Tensor | None:
        if not (fmt := self._formats[key]).has_global_scale:
            return None
        return global_scale(self._peaks[key], GLOBAL_ROOM if self._searches(fmt) else 1.0)

    def _shared_peaks(self) -> Tensors:
        """For the matrices that share a scale with those that a server fuses them with."""
        sharing = (
            k for k, fmt in self._formats.items() if fmt.per == "fused" or fmt.has_global_scale
        )
        own, linears = {key: absmax(self._weight(key)) for key in sharing}, self._layout.linears
        return {
            key: torch.stack([own[k] for k in fused if k in own]).max()
            for linear in linears.values()
            for key, *fused in zip(
                linear.keys, *(each.keys for each in self._layout.fused_with(linear)), strict=True
            )
            if key in own
        }


def _with_first_tokens(hessian: Tensor, seen: SiteStatistics) -> Tensor:
    """Its loudest tokens were capped, which leaves out most of what first tokens do."""
    if not (len(seen.first_rows) and seen.tokens):
        return hessian
    tokens = (hessian.diagonal() / input_power(seen)).median()
    rows = seen.first_rows.float() * (tokens * FIRST_TOKEN_SHARE / len(seen.first_rows)).sqrt()
    return torch.addmm(hessian, rows.t(), rows)


def _chunks(matrices: dict[str, Linear]) -> Iterator[list[str]]:
    """Their size depends on the shapes alone."""
    keys = list(matrices)
    count = max(1, GPTQ_VALUES // max(prod(each.shape[-2:]) for each in matrices.values()))
    return (keys[start : start + count] for start in range(0, len(keys), count))
