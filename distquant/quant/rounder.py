"""Finding the codes of one block's matrices, by the plan's rounding method."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from distquant.model.deferred import (
    ExpertIndex,
    expert_chunks,
    map_by_chunks,
    materialize,
    stack_by_chunks,
    values_at_once,
)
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
from distquant.quant.rounding import absmax, global_scale_for, quantize, unclipped_scales
from distquant.quant.scales import GLOBAL_ROOM, group_costs, searched_codes, super_scales_for
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import FIRST_TOKEN_SHARE, SiteStatistics, Statistics
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight

# As many experts as have this many weights take each of GPTQ's steps together. The number is fixed,
# since a batched product may sum in another order for another size of batch.
CPU_GPTQ_VALUES = 1 << 24
GPTQ_VALUES = 1 << 29


def hessian_sites(layout: BlockLayout, plan: Plan, index: int) -> list[Site]:
    """Return the sites of block `index` whose Hessians this plan needs."""
    if not plan.method.needs_hessians:
        return []
    rounded = {role for role, linear in layout.linears.items() if plan.rounds(index, linear)}
    return [site for site in layout.sites if rounded.intersection(site.consumers)]


def gptq_chunks(layer: Linear, on_gpu: bool) -> list[ExpertIndex]:
    """Split a layer's experts into the chunks that GPTQ rounds together."""
    *experts, height, width = layer.shape
    # Each expert has one square factor of its own: `down` for its columns, the others for their
    # rows. The factor of the residual stream's side is shared, and takes no room here.
    factor_side = width if layer.role == DOWN else height
    values_per_expert = max(height * width, factor_side**2)
    return expert_chunks(
        (*experts, values_per_expert, 1), GPTQ_VALUES if on_gpu else CPU_GPTQ_VALUES
    )


def searched_weight(
    weight: Tensor, fmt: WeightFormat, costs: Tensor | None, global_scale: Tensor | None
) -> Weight:
    """Search each group's scale, round to nearest and pack, in one kernel if the device has it."""
    super_scales = super_scales_for(weight, fmt)
    if fused.enabled_on(weight.device) and fmt.group_size in fused.GROUP_SIZES:
        from distquant.quant.fused.groups import round_groups

        return round_groups(weight, fmt, costs, global_scale, super_scales)
    rounded = searched_codes(weight, fmt, costs, global_scale, super_scales)
    return Weight.of(fmt, *rounded, global_scale, super_scales=super_scales)


def gptq_weight(
    weight: Tensor,
    fmt: WeightFormat,
    plan: Plan,
    peak: Tensor | None,
    global_scale: Tensor | None,
    columns: ColumnFeedback,
    rows: RowFeedback | None = None,
) -> Weight:
    """Round by GPTQ and pack. `peak` is for a scale that other matrices share with this one."""
    super_scales = super_scales_for(weight, fmt)
    if plan.searches_scales(fmt):
        signed = plan.scales == "signed"
        grid = Grid(fmt, global_scale=global_scale, signed=signed, super_scales=super_scales)
    else:
        grid = Grid(fmt, *unclipped_scales(weight, fmt, peak))
    rounded = gptq_codes(weight, grid, columns, rows)
    return Weight.of(fmt, *rounded, global_scale, super_scales=super_scales)


class Rounder:
    """Rounds the matrices of one smoothed block, and returns the tensors that a result stores.

    A layer of experts is rounded a chunk of experts at a time. A dense layer's chunk is `...`.
    """

    def __init__(self, smoothed: Smoothed, layout: BlockLayout, plan: Plan, index: int) -> None:
        self._smoothed = smoothed
        self._layout = layout
        self._plan = plan
        self._formats: dict[Linear, WeightFormat] = {}
        for layer in layout.linears.values():
            fmt = plan.rounds(index, layer)
            if fmt is not None:
                self._formats[layer] = fmt
        device = next(iter(smoothed.tensors.values())).device
        self._chunk_values = values_at_once(device)
        self._fused_peaks = self._find_fused_peaks()

    def to_nearest(self, statistics: Statistics | None) -> Tensors:
        """Round each weight to its nearest code. Any statistics guide the search for scales."""
        stored: Tensors = {}
        for site, fmt, layers in self._layers_by_site_and_format():
            costs = None
            inputs = statistics.sites.get(site) if statistics and site else None
            # Maxima that were imported have no sampled rows.
            if site and inputs and inputs.rows.shape[-2] and self._plan.searches_scales(fmt):
                chunks = expert_chunks(inputs.rows.shape, self._chunk_values)
                costs = stack_by_chunks(chunks, partial(self._group_costs, site, inputs, fmt))[
                    "costs"
                ]
            for layer in layers:
                stored |= self._round_to_nearest(layer, costs)
        return stored

    def with_feedback(self, hessians: Tensors, statistics: Statistics) -> Tensors:
        """Round by GPTQ, with feedback between rows too if the plan's method has gradients."""
        stored: Tensors = {}
        for site, fmt, layers in self._layers_by_site_and_format():
            if site is None or site not in hessians:
                for layer in layers:
                    stored |= self._round_to_nearest(layer)
                continue
            hessian = hessians[site]
            factorize = partial(self._column_feedback, site, statistics.sites[site], fmt)
            columns = _feedback_by_chunk(factorize, hessian)
            for layer in layers:
                rows = self._row_feedback(layer, hessians)
                chunks = gptq_chunks(layer, on_gpu=not hessian.is_cpu)
                stored |= stack_by_chunks(
                    chunks, partial(self._round_by_gptq, layer, columns, rows)
                )
                del rows  # This frees its factor before the next layer's is made.
        return stored

    def by_added_method(self, hessians: Tensors, statistics: Statistics) -> Tensors:
        """Round by the function that the user registered for the plan's method."""
        stored: Tensors = {}
        for site, _, layers in self._layers_by_site_and_format():
            for layer in layers:
                if site is None:
                    stored |= self._round_to_nearest(layer)
                    continue
                hessian = hessians[site] if self._plan.method.needs_hessians else None
                inputs = statistics.sites[site]
                round_chunk = partial(self._round_by_added_method, layer, site, inputs, hessian)
                stored |= stack_by_chunks(
                    expert_chunks(layer.shape, self._chunk_values), round_chunk
                )
        return stored

    def _layers_by_site_and_format(self) -> Iterator[tuple[str | None, WeightFormat, list[Linear]]]:
        """Yield a site's name, a format, and the layers that read that site and have that format.

        A registered family's sites may leave some layers out. Those come last, with None.
        """
        layout = self._layout
        readers: dict[str | None, list[Linear]] = {
            site.name: layout.consumers(site) for site in layout.sites
        }
        observed = {role for site in layout.sites for role in site.consumers}
        readers[None] = [layer for role, layer in layout.linears.items() if role not in observed]

        for site, layers in readers.items():
            by_format: dict[WeightFormat, list[Linear]] = {}
            for layer in layers:
                if layer in self._formats:
                    by_format.setdefault(self._formats[layer], []).append(layer)
            for fmt, alike in by_format.items():
                yield site, fmt, alike

    def _group_costs(
        self, site: str, inputs: SiteStatistics, fmt: WeightFormat, chunk: ExpertIndex
    ) -> Tensors:
        """Return under `costs` what `scales.group_costs` gives for a site's smoothed inputs."""
        power = input_power(inputs[chunk].with_first_tokens())
        scales = self._smoothed.scales.get(site)
        if scales is not None:
            power = power / scales[chunk] ** 2
        return {"costs": group_costs(power, inputs.rows[chunk], fmt)}

    def _round_to_nearest(self, layer: Linear, costs: Tensor | None = None) -> Tensors:
        """Round one layer to nearest. Any `costs` guide the search for its groups' scales."""
        fmt = self._formats[layer]

        def round_chunk(chunk: ExpertIndex) -> Tensors:
            weight = self._weight(layer, chunk)
            global_scale = self._global_scale(layer, chunk)
            if self._plan.searches_scales(fmt):
                # Costs have an axis of experts only if each expert has its own inputs.
                chunk_costs = costs[chunk] if costs is not None and costs.dim() == 4 else costs
                rounded = searched_weight(weight, fmt, chunk_costs, global_scale)
            else:
                nearest = quantize(weight, fmt, self._fused_peak(layer, chunk))
                rounded = Weight.of(fmt, *nearest, global_scale)
            return rounded.to_tensors(layer.role)

        return stack_by_chunks(expert_chunks(layer.shape, self._chunk_values), round_chunk)

    def _round_by_added_method(
        self,
        layer: Linear,
        site: str,
        inputs: SiteStatistics,
        hessian: Tensor | None,
        chunk: ExpertIndex,
    ) -> Tensors:
        fmt = self._formats[layer]
        scales = self._smoothed.scales.get(site)
        each_expert_has_its_own_inputs = inputs.counts is not None
        if each_expert_has_its_own_inputs:
            inputs = inputs[chunk]
            scales = None if scales is None else scales[chunk]
            hessian = None if hessian is None else hessian[chunk]
        smoothed_inputs = after_smoothing(inputs, scales, hessian)
        rounded = added_codes(self._plan, self._weight(layer, chunk), smoothed_inputs, fmt)
        return Weight.of(fmt, *rounded, self._global_scale(layer, chunk)).to_tensors(layer.role)

    def _column_feedback(
        self,
        site: str,
        inputs: SiteStatistics,
        fmt: WeightFormat,
        hessian: Tensor,
        chunk: ExpertIndex,
    ) -> ColumnFeedback:
        """Factorize the Hessian of a site's inputs, for one chunk of experts."""
        group_size = fmt.group_size if self._plan.searches_scales(fmt) else None
        if group_size or self._plan.method.needs_gradients:
            hessian = _with_first_tokens(hessian, inputs[chunk])
        scales = self._smoothed.scales.get(site)
        smoothing = None if scales is None else scales[chunk]
        return ColumnFeedback.of(hessian, smoothing, group_size, inputs.tokens[chunk])

    def _row_feedback(
        self, layer: Linear, hessians: Tensors
    ) -> Callable[[ExpertIndex], RowFeedback] | None:
        """Return a function that gives a chunk's feedback between rows, if the method has any."""
        if not self._plan.method.needs_gradients:
            return None
        key = gradients_key(layer)
        row_power = hessians[f"{key}.power"]
        divisor = self._smoothed.divisors.get(layer.role)

        def factorize(hessian: Tensor, chunk: ExpertIndex) -> RowFeedback:
            chunk_divisor = None if divisor is None else divisor[chunk]
            return RowFeedback.of(hessian, row_power[chunk], chunk_divisor)

        return _feedback_by_chunk(factorize, hessians[key])

    def _round_by_gptq(
        self,
        layer: Linear,
        columns: Callable[[ExpertIndex], ColumnFeedback],
        rows: Callable[[ExpertIndex], RowFeedback] | None,
        chunk: ExpertIndex,
    ) -> Tensors:
        rounded = gptq_weight(
            self._weight(layer, chunk),
            self._formats[layer],
            self._plan,
            self._fused_peak(layer, chunk),
            self._global_scale(layer, chunk),
            columns(chunk),
            rows(chunk) if rows else None,
        )
        return rounded.to_tensors(layer.role)

    def _weight(self, layer: Linear, chunk: ExpertIndex) -> Tensor:
        return materialize(self._smoothed.tensors[f"{layer.role}.weight"][chunk])

    def _fused_peak(self, layer: Linear, chunk: ExpertIndex) -> Tensor | None:
        return self._fused_peaks[layer][chunk] if layer in self._fused_peaks else None

    def _global_scale(self, layer: Linear, chunk: ExpertIndex) -> Tensor | None:
        fmt = self._formats[layer]
        if not fmt.has_global_scale:
            return None
        room = GLOBAL_ROOM if self._plan.searches_scales(fmt) else 1.0
        return global_scale_for(self._fused_peaks[layer][chunk], room)

    def _find_fused_peaks(self) -> dict[Linear, Tensor]:
        """Return the largest weight in each layer's fused group, where the group shares a scale."""
        peaks = {}
        for layer, fmt in self._formats.items():
            if fmt.per == "fused" or fmt.has_global_scale:
                weight = self._smoothed.tensors[f"{layer.role}.weight"]
                peaks[layer] = map_by_chunks(partial(absmax, dim=(-2, -1)), weight, layer.shape)

        fused_peaks = {}
        for layer in peaks:
            group = [peaks[member] for member in self._layout.fused_with(layer) if member in peaks]
            fused_peaks[layer] = torch.stack(group).amax(0)
        return fused_peaks


_Feedback = TypeVar("_Feedback")


def _feedback_by_chunk(
    factorize: Callable[[Tensor, ExpertIndex], _Feedback], hessian: Tensor
) -> Callable[[ExpertIndex], _Feedback]:
    """Return a function from a chunk of experts to the factorization of their Hessians.

    A Hessian that all the experts share, or a dense layer's, is factorized only once.
    """
    if hessian.dim() == 3:
        return lambda chunk: factorize(hessian[chunk], chunk)
    shared = factorize(hessian, ...)
    return lambda _: shared


def _with_first_tokens(hessian: Tensor, inputs: SiteStatistics) -> Tensor:
    """Return the Hessian with the sampled first tokens added at their share of all tokens.

    The Hessian's own sum caps the largest tokens, which leaves out most of what first tokens do.
    """
    tokens = (hessian.diagonal(0, -2, -1) / input_power(inputs)).median(-1, keepdim=True).values
    row_weight = (tokens * FIRST_TOKEN_SHARE / inputs.first_sampled).sqrt()
    rows = inputs.first_rows.float() * row_weight[..., None]
    add_product = torch.addmm if hessian.dim() == 2 else torch.baddbmm
    return add_product(hessian, rows.mT, rows)
