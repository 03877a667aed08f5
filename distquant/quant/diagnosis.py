"""Where a quantized block's error arises, measured on the sampled calibration rows."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from distquant.model.deferred import LazyTensors, real
from distquant.model.layout import BlockLayout, Linear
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
    found, exact = {}, layout.unstacked(smoothed.tensors)

    def measure(key: str, fed: dict[str, Linear]) -> SiteDiagnosis:
        seen, scales = statistics.sites[key], smoothed.scales.get(key, 1.0)
        rows = seen.rows[:: max(1, len(seen.rows) // _ROWS)].float() / scales
        noise = signal = 0.0
        for name, linear in fed.items() if len(rows) else ():
            fmt, scale = plan.layer(index, linear).input, rounded.get(f"{name}.input_scale")
            inputs = round_input(rows, fmt, None if scale is None else real(scale)) if fmt else rows
            want = rows @ real(exact[f"{name}.weight"]).float().T
            got = inputs @ real(rounded[f"{name}.weight"]).to(rows).T
            noise += float((got - want).square().sum())
            signal += float(want.square().sum())
        error, alpha = (noise / signal) ** 0.5 if signal else None, smoothed.alphas.get(key)
        return SiteDiagnosis(error, alpha, _spread(seen.peak), _spread(seen.peak / scales))

    for site in layout.sites:
        each = [measure(k, fed) for k, fed in layout.fed_by(site).items() if k in statistics.sites]
        if each and site.per_expert:  # the worst stands for them all, as there may be hundreds
            worst = max(each, key=lambda diagnosis: diagnosis.error or 0)
            found[f"worst {site.title}"] = replace(
                worst, idle_experts=statistics.idle_experts(layout)
            )
        elif each:
            found[site.name] = each[0]
    return found


def _spread(peaks: Tensor) -> list[float]:
    quantiles = peaks.quantile(torch.tensor(QUANTILES, device=peaks.device))
    return [float(f"{value:.4g}") for value in (quantiles / (float(quantiles[2]) or 1.0)).tolist()]


def describe_idle_experts(idle: dict[int, list[int]]) -> list[str]:
    """One line, or none. `idle` goes by block."""
    named = [f"block {b}: {', '.join(map(str, experts))}" for b, experts in idle.items() if experts]
    advice = "Their ranges come from other tokens; more varied text would reach them."
    return [f"Experts that no token reached ({'; '.join(named)}). {advice}"] if named else []
