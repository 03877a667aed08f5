"""The figures that a report shows for each site of a quantized block.

They are measured on the calibration rows that the statistics sampled. They describe the block and
choose nothing: layers are ranked by the costs of `engine/jobs/costs.py`.
"""

from dataclasses import dataclass, field
from functools import partial
from math import isfinite

import torch
from torch import Tensor

from distquant.model.deferred import (
    ExpertIndex,
    LazyTensors,
    expert_chunks,
    materialize,
    stack_by_chunks,
    values_at_once,
)
from distquant.model.families import Site
from distquant.model.kernels import linear
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics

QUANTILES = (0.0, 0.25, 0.5, 0.75, 0.99, 1.0)
_MEDIAN = QUANTILES.index(0.5)
_MEASURED_ROWS = 64  # The error is measured on about this many of a site's sampled rows.


@dataclass(frozen=True)
class SiteDiagnosis:
    """The error that quantization causes at one site, and what smoothing did to its input."""

    error: float | None  # This is the relative RMS error of the outputs of the site's layers.
    alpha: float | None
    # These are the `QUANTILES` of the channels' maxima over their median, before and after
    # smoothing.
    before: list[float]
    after: list[float]
    idle_experts: list[int] = field(default_factory=list)


def diagnose(
    rounded: LazyTensors,
    smoothed: Smoothed,
    statistics: Statistics,
    layout: BlockLayout,
    plan: Plan,
    index: int,
) -> dict[str, SiteDiagnosis]:
    """Compare block `index`, `rounded`, with its `smoothed` float version, at each site."""
    block = _ComparedBlock(rounded, smoothed, statistics, layout, plan, index)
    diagnoses = {}
    for site in layout.sites:
        if site.name in statistics.sites:
            name = f"worst {site.title}" if site.per_expert else site.name
            diagnoses[name] = block.diagnose(site)
    return diagnoses


@dataclass(frozen=True)
class _ComparedBlock:
    """A quantized block beside the smoothed float block that it was rounded from."""

    rounded: LazyTensors
    smoothed: Smoothed
    statistics: Statistics
    layout: BlockLayout
    plan: Plan
    index: int

    def diagnose(self, site: Site) -> SiteDiagnosis:
        """Diagnose a site. If each expert has its own, the worst one stands for them all."""
        stack_shape = self.layout.consumers(site)[0].shape if site.per_expert else ()
        measured = stack_by_chunks(self._chunks(stack_shape), partial(self._measure, site))
        by_expert = {name: values.view(-1, values.shape[-1]) for name, values in measured.items()}

        worst = int(by_expert["error"].nan_to_num(0.0, 0.0).argmax())
        error = float(by_expert["error"][worst])
        return SiteDiagnosis(
            error=error if isfinite(error) else None,
            alpha=self.smoothed.alphas.get(self.layout.site_keys(site)[worst]),
            before=_relative_quantiles(by_expert["before"][worst]),
            after=_relative_quantiles(by_expert["after"][worst]),
            idle_experts=self.statistics.idle_experts() if site.per_expert else [],
        )

    def _measure(self, site: Site, experts: ExpertIndex) -> Tensors:
        """Return the site's `error` [1], and its maxima `before` and `after` smoothing [channels].

        For a site that each expert has, every tensor has a leading dimension for these `experts`.
        """
        observed = self.statistics.sites[site.name][experts]
        if site.name in self.smoothed.scales:
            scales = self.smoothed.scales[site.name][experts]
        else:
            scales = torch.ones_like(observed.absmax)
        stride = max(1, observed.rows.shape[-2] // _MEASURED_ROWS)
        rows = observed.rows[..., ::stride, :] / scales[..., None, :]

        leading_shape = rows.shape[:-2]
        noise = rows.new_zeros(*leading_shape, 1)
        signal = rows.new_zeros(*leading_shape, 1)
        has_rows = rows.shape[-2] > 0  # Imported maxima come without any.
        layers = self.layout.consumers(site) if has_rows else []
        for layer in layers:
            chunks = [experts] if site.per_expert else self._chunks(layer.shape)
            for chunk in chunks:
                exact, quantized = self._outputs(layer, chunk, rows)
                noise += (quantized - exact).square().view(*leading_shape, -1).sum(-1, True)
                signal += exact.square().view(*leading_shape, -1).sum(-1, True)

        error = (noise / signal).sqrt()
        return {"error": error, "before": observed.peak, "after": observed.peak / scales}

    def _outputs(self, layer: Linear, experts: ExpertIndex, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float layer's and the quantized layer's outputs for `rows` [..., n, in]."""
        exact_weight = materialize(self.smoothed.tensors[f"{layer.role}.weight"][experts])
        rounded_weight = materialize(self.rounded[f"{layer.role}.weight"][experts])
        inputs = rows.expand(*exact_weight.shape[:-2], -1, -1)
        exact = linear(inputs, exact_weight.float())

        input_format = self.plan.layer(self.index, layer).input
        if input_format:
            static_scales = self.rounded.get(f"{layer.role}.input_scale")
            static_scale = None if static_scales is None else materialize(static_scales[experts])
            inputs = round_input(inputs, input_format, static_scale)
        return exact, linear(inputs, rounded_weight.float())

    def _chunks(self, shape: tuple[int, ...]) -> list[ExpertIndex]:
        """Divide a stack of experts of this shape into chunks that the device can take at once."""
        device = next(iter(self.rounded.values())).device
        return expert_chunks(shape, values_at_once(device))


def _relative_quantiles(peaks: Tensor) -> list[float]:
    """Return the `QUANTILES` of the channels' maxima over their median, to four digits."""
    quantiles = peaks.cpu().quantile(torch.tensor(QUANTILES))
    median = float(quantiles[_MEDIAN]) or 1.0
    return [float(f"{value:.4g}") for value in (quantiles / median).tolist()]


def describe_idle_experts(idle_by_block: dict[int, list[int]]) -> list[str]:
    """Return one line that lists the experts which no calibration token reached, or no line."""
    places = []
    for block, experts in idle_by_block.items():
        if experts:
            places.append(f"block {block}: {', '.join(map(str, experts))}")
    if not places:
        return []
    advice = "Their ranges come from other tokens; more varied text would reach them."
    return [f"Experts that no token reached ({'; '.join(places)}). {advice}"]
