"""Finding the codes of one block's matrices, by the plan's rounding method."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from distquant.model.deferred import Some, at_once, by_runs, mapped, real, runs_of
from distquant.model.experts import DOWN
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant import fused
from distquant.quant.added import added_codes, after_smoothing
from distquant.quant.feedback import ColumnFeedback, RowFeedback
from distquant.quant.fisher import gradients_key
from distquant.quant.formats import WeightFormat
from distquant.quant.gptq import gptq_codes
from distquant.quant.plan import Plan
from distquant.quant.ranges import input_power
from distquant.quant.rounding import absmax, global_scale, quantize, scales_of
from distquant.quant.scales import GLOBAL_ROOM, group_costs, searched_codes
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import FIRST_TOKEN_SHARE, SiteStatistics, Statistics
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight

# As many experts as have this many weights take each of GPTQ's steps together. The number is fixed,
# since a batched product may sum in another order for another size of batch.
CPU_GPTQ_VALUES, GPTQ_VALUES = 1 << 24, 1 << 29


def hessian_sites(layout: BlockLayout, plan: Plan, index: int) -> list[Site]:
    """The sites of a block whose Hessians this plan needs."""
    if not plan.method.needs_hessians:
        return []
    rounded = {role for role, linear in layout.linears.items() if plan.rounds(index, linear)}
    return [site for site in layout.sites if rounded.intersection(site.consumers)]


def gptq_runs(layer: Linear, on_gpu: bool) -> list[Some]:
    """Return the runs of a layer's experts that GPTQ rounds together."""
    *experts, height, width = layer.shape
    # Each expert has one square factor of its own: `down` for its columns, the others for their
    # rows. The factor of the residual stream's side is shared, and takes no room here.
    side = width if layer.role == DOWN else height
    values = GPTQ_VALUES if on_gpu else CPU_GPTQ_VALUES
    return runs_of((*experts, max(height * width, side**2), 1), values)


def searched_weight(
    weight: Tensor, fmt: WeightFormat, costs: Tensor | None, outer: Tensor | None
) -> Weight:
    """Round to nearest under searched scales, as `scales.searched_codes` does, and pack."""
    if fused.enabled_on(weight.device) and fmt.group_size in fused.GROUP_SIZES:
        from distquant.quant.fused.groups import round_groups

        return round_groups(weight, fmt, costs, outer)
    return Weight.of(fmt, *searched_codes(weight, fmt, costs, outer), outer)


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
            for layer in layers:
                work = partial(self._gptq, layer, columns, self._rows(layer, hessians))
                stored |= by_runs(gptq_runs(layer, not hessians[name].is_cpu), work)
                del work  # before the next layer's factor is made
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
                run_costs = costs[run] if costs is not None and costs.dim() == 4 else costs
                return searched_weight(weight, fmt, run_costs, outer).to_tensors(layer.role)
            nearest = quantize(weight, fmt, self._peak(layer, run))
            return Weight.of(fmt, *nearest, outer).to_tensors(layer.role)

        return by_runs(runs_of(layer.shape, self._values), rounded)

    def _columns(
        self, site: str, seen: SiteStatistics, fmt: WeightFormat, hessian: Tensor, run: Some
    ) -> ColumnFeedback:
        size = fmt.group_size if self._searches(fmt) else None
        scales = self._smoothed.scales.get(site)
        if size or self._plan.method.needs_gradients:
            hessian = _with_first_tokens(hessian, seen[run])
        return ColumnFeedback.of(hessian, None if scales is None else scales[run], size)

    def _rows(self, layer: Linear, hessians: Tensors) -> Callable[[Some], RowFeedback | None]:
        if not self._plan.method.needs_gradients:
            return lambda _: None
        power = hessians[f"{gradients_key(layer)}.power"]
        divisor = self._smoothed.divisors.get(layer.role)

        def feedback(hessian: Tensor, run: Some) -> RowFeedback:
            return RowFeedback.of(hessian, power[run], None if divisor is None else divisor[run])

        return _for_each_run(feedback, hessians[gradients_key(layer)])

    def _gptq(
        self,
        layer: Linear,
        columns: Callable[[Some], ColumnFeedback],
        rows: Callable[[Some], RowFeedback | None],
        run: Some,
    ) -> Tensors:
        weight = self._weight(layer, run)
        fmt = self._formats[layer]
        outer = self._outer(layer, run)
        if self._searches(fmt):
            grid = Grid(fmt, global_scale=outer, signed=self._plan.scales == "signed")
        else:
            grid = Grid(fmt, *scales_of(weight, fmt, self._peak(layer, run)))
        rounded = gptq_codes(weight, grid, columns(run), rows(run))
        return Weight.of(fmt, *rounded, outer).to_tensors(layer.role)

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


_Feedback = TypeVar("_Feedback")


def _for_each_run(
    make: Callable[[Tensor, Some], _Feedback], hessian: Tensor
) -> Callable[[Some], _Feedback]:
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
