"""Finding the codes of one block's matrices, by the plan's rounding method."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor

from distquant.model.deferred import Some, at_once, by_runs, mapped, real, runs_of
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.added import added_codes, after_smoothing
from distquant.quant.fisher import gradients_key
from distquant.quant.formats import WeightFormat
from distquant.quant.gptq import Feedback, Grid, Matrix, gptq_codes
from distquant.quant.plan import Plan
from distquant.quant.ranges import input_power
from distquant.quant.rounding import absmax, global_scale, quantize
from distquant.quant.scales import GLOBAL_ROOM, group_costs, searched_codes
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
    """A layer of experts is rounded a run of them at a time."""

    def __init__(self, smoothed: Smoothed, layout: BlockLayout, plan: Plan, index: int) -> None:
        self._smoothed, self._layout, self._plan = smoothed, layout, plan
        self._formats = {e: fmt for e in layout.linears.values() if (fmt := plan.rounds(index, e))}
        self._values = at_once(next(iter(smoothed.tensors.values())).device)
        self._peaks = self._shared_peaks()

    def to_nearest(self, statistics: Statistics | None) -> Tensors:
        stored: Tensors = {}
        for name, fmt, layers in self._alike():
            seen, costs = statistics.sites.get(name) if statistics else None, None
            if self._searches(fmt) and seen and seen.rows.shape[-2]:  # imported maxima have none
                work = partial(self._costs, name, seen, fmt)
                costs = by_runs(runs_of(seen.rows.shape, self._values), work)["costs"]
            for layer in layers:
                stored |= self._nearest(layer, costs)
        return stored

    def with_feedback(self, hessians: Tensors, statistics: Statistics) -> Tensors:
        stored: Tensors = {}
        for name, fmt, layers in self._alike():
            if name not in hessians:
                stored |= {n: t for layer in layers for n, t in self._nearest(layer).items()}
                continue
            seen = statistics.sites[name]
            columns = _for_each_run(partial(self._columns, name, seen, fmt), hessians[name])
            for together in _chunks(layers):
                rows = {layer: self._rows(layer, hessians) for layer in together}
                *experts, height, width = together[0].shape
                shape = (*experts, len(together) * height + width, width)  # with the Hessian
                work = partial(self._together, rows, columns)
                stored |= by_runs(runs_of(shape, GPTQ_VALUES), work)
        return stored

    def by_added_method(self, hessians: Tensors, statistics: Statistics) -> Tensors:
        stored: Tensors = {}
        for name, _, layers in self._alike():
            for layer in layers:
                if not name:  # no site watches its input
                    stored |= self._nearest(layer)
                    continue
                hessian = hessians[name] if self._plan.method.needs_hessians else None
                work = partial(self._added, layer, name, statistics.sites[name], hessian)
                stored |= by_runs(runs_of(layer.shape, self._values), work)
        return stored

    def _added(
        self, layer: Linear, site: str, seen: SiteStatistics, hessian: Tensor | None, run: Some
    ) -> Tensors:
        own, fmt = ... if seen.counts is None else run, self._formats[layer]
        parts = (t if t is None else t[own] for t in (self._smoothed.scales.get(site), hessian))
        inputs = after_smoothing(seen[own], *parts)
        found = added_codes(self._plan, self._weight(layer, run), inputs, fmt)
        return Weight.of(fmt, *found, self._outer(layer, run)).to_tensors(layer.role)

    def _alike(self) -> Iterator[tuple[str, WeightFormat, list[Linear]]]:
        """The layers that share an input and a format, after the name of that input's site."""
        inputs = {site.name: self._layout.consumers(site) for site in self._layout.sites}
        # A registered family's sites may leave layers out.
        watched = {role for site in self._layout.sites for role in site.consumers}
        inputs[""] = [each for role, each in self._layout.linears.items() if role not in watched]
        for name, fed in inputs.items():
            for fmt in dict.fromkeys(filter(None, map(self._formats.get, fed))):
                yield name, fmt, [each for each in fed if self._formats.get(each) == fmt]

    def _costs(self, site: str, seen: SiteStatistics, fmt: WeightFormat, run: Some) -> Tensors:
        power, scales = input_power(seen[run].with_first_tokens()), self._smoothed.scales.get(site)
        power = power if scales is None else power / scales[run] ** 2
        return {"costs": group_costs(power, seen.rows[run], fmt)}

    def _nearest(self, layer: Linear, costs: Tensor | None = None) -> Tensors:
        def rounded(run: Some) -> Tensors:
            weight = self._weight(layer, run)
            fmt = self._formats[layer]
            outer = self._outer(layer, run)
            if self._searches(fmt):
                own = costs[run] if costs is not None and costs.dim() == 4 else costs
                codes, scale, zero_point = searched_codes(weight, fmt, own, outer)
            else:
                codes, scale, zero_point = quantize(weight, fmt, self._peak(layer, run))
            return Weight.of(fmt, codes, scale, zero_point, outer).to_tensors(layer.role)

        return by_runs(runs_of(layer.shape, self._values), rounded)

    def _columns(
        self, site: str, seen: SiteStatistics, fmt: WeightFormat, hessian: Tensor, run: Some
    ) -> Feedback:
        size = fmt.group_size if self._searches(fmt) else None
        scales = self._smoothed.scales.get(site)
        if size or self._plan.method.needs_gradients:
            hessian = _with_first_tokens(hessian, seen[run])
        return Feedback.of_inputs(hessian, None if scales is None else scales[run], size)

    def _rows(self, layer: Linear, hessians: Tensors) -> "_Feedbacks | None":
        if not self._plan.method.needs_gradients:
            return None
        hessian, power = (hessians[gradients_key(layer) + end] for end in ("", ".power"))
        return _for_each_run(lambda own, run: Feedback.of_gradients(own, power[run]), hessian)

    def _together(
        self, rows: dict[Linear, "_Feedbacks | None"], columns: "_Feedbacks", run: Some
    ) -> Tensors:
        matrices = [
            self._matrix(layer, run, own(run) if own else None) for layer, own in rows.items()
        ]
        rounded, stored = gptq_codes(matrices, columns(run)), Tensors()
        for layer, matrix, (codes, scale, *zeros) in zip(rows, matrices, rounded, strict=True):
            fmt, zero_point = matrix.grid.fmt, zeros[0] if zeros else None
            scale = scale[..., :1, :] if fmt.per in ("tensor", "fused") else scale
            weight = Weight.of(fmt, codes, scale, zero_point, self._outer(layer, run))
            stored |= weight.to_tensors(layer.role)
        return stored

    def _matrix(self, layer: Linear, run: Some, rows: Feedback | None) -> Matrix:
        weight, fmt = self._weight(layer, run), self._formats[layer]
        if self._searches(fmt):
            outer, signed = self._outer(layer, run), self._plan.scales == "signed"
            outer = None if outer is None else outer[..., None].expand(*weight.shape[:-1], 1)
            grid = Grid(fmt, global_scale=outer, signed=signed)
        else:
            _, scale, zero_point = quantize(weight, fmt, self._peak(layer, run))
            grid = Grid(fmt, scale.expand(*weight.shape[:-1], -1), zero_point)
        divisor = self._smoothed.divisors.get(layer.role)
        return Matrix(weight, grid, rows, None if divisor is None else divisor[run])

    def _weight(self, layer: Linear, run: Some) -> Tensor:
        return real(self._smoothed.tensors[f"{layer.role}.weight"][run])

    def _searches(self, fmt: WeightFormat) -> bool:
        return fmt.searched and self._plan.scales != "max"

    def _peak(self, layer: Linear, run: Some) -> Tensor | None:
        return self._peaks[layer][run] if layer in self._peaks else None

    def _outer(self, layer: Linear, run: Some) -> Tensor | None:
        """The global scale."""
        if not (fmt := self._formats[layer]).has_global_scale:
            return None
        return global_scale(self._peaks[layer][run], GLOBAL_ROOM if self._searches(fmt) else 1.0)

    def _shared_peaks(self) -> dict[Linear, Tensor]:
        """For the layers that share a scale with those that a server fuses them with."""
        peak, tensors = partial(absmax, dim=(-2, -1)), self._smoothed.tensors
        own = {
            layer: mapped(peak, tensors[f"{layer.role}.weight"], layer.shape)
            for layer, fmt in self._formats.items()
            if fmt.per == "fused" or fmt.has_global_scale
        }
        return {
            layer: torch.stack([own[e] for e in self._layout.fused_with(layer) if e in own]).amax(0)
            for layer in own
        }


_Feedbacks = Callable[[Some], Feedback]


def _for_each_run(make: Callable[[Tensor, Some], Feedback], hessian: Tensor) -> _Feedbacks:
    """A Hessian that all the experts share is factorized once."""
    if hessian.dim() == 3:
        return lambda run: make(hessian[run], run)
    shared = make(hessian, ...)
    return lambda _: shared


def _with_first_tokens(hessian: Tensor, seen: SiteStatistics) -> Tensor:
    """Its loudest tokens were capped, which leaves out most of what first tokens do."""
    tokens = (hessian.diagonal(0, -2, -1) / input_power(seen)).median(-1, True).values
    share = (tokens * FIRST_TOKEN_SHARE / seen.first_sampled).sqrt()
    rows = seen.first_rows.float() * share[..., None]
    return (torch.addmm if hessian.dim() == 2 else torch.baddbmm)(hessian, rows.mT, rows)


def _chunks(layers: list[Linear]) -> Iterator[list[Linear]]:
    """The layers that are rounded together, by their shapes alone."""
    if stacks := [layer for layer in layers if layer.experts]:
        yield stacks
    if dense := [layer for layer in layers if not layer.experts]:
        count = max(1, GPTQ_VALUES // max(prod(layer.shape) for layer in dense))
        yield from (dense[start : start + count] for start in range(0, len(dense), count))
