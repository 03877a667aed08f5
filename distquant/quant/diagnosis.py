"""Where a quantized block's error arises, measured on the sampled calibration rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics
from distquant.quant.unit import Block

QUANTILES = (0.0, 0.25, 0.5, 0.75, 0.99, 1.0)
_ROWS = 64


@dataclass(frozen=True)
class SiteDiagnosis:
    error: float | None  # of the site's layers' outputs, relative, in root mean square
    alpha: float | None
    # `QUANTILES` of the channels' maxima, over their median.
    before: list[float]
    after: list[float]


def diagnose(
    block: Block,
    smoothed: Smoothed,
    statistics: Statistics,
    arch: Architecture,
    plan: Plan,
    index: int,
) -> dict[str, SiteDiagnosis]:
    found = {}
    for site in arch.family.sites:
        if (seen := statistics.sites.get(site.name)) is None:
            continue
        scales = smoothed.scales.get(site.name, 1.0)
        rows = seen.rows[:: max(1, len(seen.rows) // _ROWS)].float() / scales
        noise = signal = 0.0
        for role in site.consumers if len(rows) else ():
            weight, fmt = block.weights[role], plan.layer(index, role).input
            scale = None if weight.input_scale is None else weight.input_scale.to(rows.device)
            want = rows @ smoothed.tensors[f"{role}.weight"].float().T
            got = (round_input(rows, fmt, scale) if fmt else rows) @ weight.floats().to(rows).T
            noise, signal = (
                noise + float((got - want).square().sum()),
                signal + float(want.square().sum()),
            )
        found[site.name] = SiteDiagnosis(
            (noise / signal) ** 0.5 if signal else None,
            smoothed.alphas.get(site.name),
            _spread(seen.peak),
            _spread(seen.peak / scales),
        )
    return found


def _spread(peaks: Tensor) -> list[float]:
    quantiles = peaks.quantile(torch.tensor(QUANTILES, device=peaks.device))
    return [float(f"{value:.4g}") for value in (quantiles / (float(quantiles[2]) or 1.0)).tolist()]
