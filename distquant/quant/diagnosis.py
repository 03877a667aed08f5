"""Where a quantized block's error arises, measured on the sampled calibration rows."""

from dataclasses import dataclass, field
from functools import partial
from math import isfinite

import torch
from torch import Tensor

from distquant.model.deferred import LazyTensors, Some, at_once, by_runs, real, runs_of
from distquant.model.families import Site
from distquant.model.kernels import linear
from distquant.model.layout import BlockLayout, Tensors
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics

QUANTILES = (0.0, 0.25, 0.5, 0.75, 0.99, 1.0)
_ROWS = 64


@dataclass(frozen=True)
class SiteDiagnosis:
    error: float | None  # of the site's layers' outputs, relative, in root mean square
    alpha: float | None
    # `QUANTILES` of the channels' maxima, over their median.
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
    def measure(site: Site, experts: Some) -> Tensors:
        seen, scales = statistics.sites[site.name][experts], smoothed.scales.get(site.name)
        scales = torch.ones_like(seen.absmax) if scales is None else scales[experts]
        rows = seen.rows[..., :: max(1, seen.rows.shape[-2] // _ROWS), :] / scales[..., None, :]
        noise, signal = rows.new_zeros(2, *rows.shape[:-2], 1)
        for layer in layout.consumers(site) if rows.shape[-2] else ():
            fmt, static = plan.layer(index, layer).input, rounded.get(f"{layer.role}.input_scale")
            for run in [experts] if site.per_expert else runs_of(layer.shape, values):
                exact, own = (
                    real(t[f"{layer.role}.weight"][run]) for t in (smoothed.tensors, rounded)
                )
                given = rows.expand(*exact.shape[:-2], -1, -1)
                scale = None if static is None else real(static[run])
                want = linear(given, exact.float())
                got = linear(round_input(given, fmt, scale) if fmt else given, own.float())
                noise += (got - want).square().view(*noise.shape[:-1], -1).sum(-1, True)
                signal += want.square().view(*noise.shape[:-1], -1).sum(-1, True)
        return {"error": (noise / signal).sqrt(), "before": seen.peak, "after": seen.peak / scales}

    found, values = {}, at_once(next(iter(rounded.values())).device)
    for site in (site for site in layout.sites if site.name in statistics.sites):
        runs = runs_of(layout.consumers(site)[0].shape if site.per_expert else (), values)
        each = {
            n: t.view(-1, t.shape[-1]) for n, t in by_runs(runs, partial(measure, site)).items()
        }
        # The worst expert stands for them all, as there may be hundreds.
        worst = int(each["error"].nan_to_num(0.0, 0.0).argmax())
        error = float(each["error"][worst])
        found[f"worst {site.title}" if site.per_expert else site.name] = SiteDiagnosis(
            error if isfinite(error) else None,
            smoothed.alphas.get(layout.site_keys(site)[worst]),
            _spread(each["before"][worst]),
            _spread(each["after"][worst]),
            statistics.idle_experts() if site.per_expert else [],
        )
    return found


def _spread(peaks: Tensor) -> list[float]:
    quantiles = peaks.cpu().quantile(torch.tensor(QUANTILES))
    return [float(f"{value:.4g}") for value in (quantiles / (float(quantiles[2]) or 1.0)).tolist()]


def describe_idle_experts(idle: dict[int, list[int]]) -> list[str]:
    """One line, or none. `idle` goes by block."""
    named = [f"block {b}: {', '.join(map(str, experts))}" for b, experts in idle.items() if experts]
    advice = "Their ranges come from other tokens; more varied text would reach them."
    return [f"Experts that no token reached ({'; '.join(named)}). {advice}"] if named else []
