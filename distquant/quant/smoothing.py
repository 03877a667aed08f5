"""Folding SmoothQuant's scales into a block, so that it computes what it did before."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from distquant.model.architecture import Architecture, Tensors
from distquant.model.families import Site
from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.plan import FLOAT, Plan
from distquant.quant.ranges import input_range
from distquant.quant.statistics import Statistics


@dataclass
class Smoothed:
    tensors: Tensors  # the whole block by role, with `ROLE.smoother` where nothing could be folded
    changed: set[str] = field(default_factory=set)  # names of the tensors that differ
    scales: dict[str, Tensor] = field(default_factory=dict)  # site -> what divides its input
    alphas: dict[str, float | None] = field(default_factory=dict)
    v_scales: Tensor | None = None  # what divides V's channels


def smooths(site: Site, plan: Plan) -> bool:
    if plan.smooth == "all":
        return bool(site.norm or site.producer or plan.explicit_smoothers)
    return plan.smooth == "norms" and site.norm is not None


def smooth_block(
    tensors: Tensors, statistics: Statistics, arch: Architecture, plan: Plan, block: int
) -> Smoothed:
    """`tensors` are left as they are. What changes is in float32."""
    smoothed = Smoothed(dict(tensors))
    for site in arch.family.sites:
        if not smooths(site, plan):
            continue
        sharing = (arch.kv_heads, arch.heads // arch.kv_heads, arch.head_size)
        formats = [plan.layer(block, role) for role in site.consumers]
        seen, fmt = statistics.sites[site.name], next((f for f in formats if f != FLOAT), FLOAT)
        spared = all(f"{block}.{role}" in plan.float_layers for role in site.consumers)
        # Spared layers gain nothing, and no target applies a vector to a float layer's input.
        if spared or (fmt == FLOAT and not (site.norm or site.producer)):
            smoothed.alphas[site.name] = None
            continue
        problem = SiteProblem(
            seen,
            # A fixed alpha is the paper's formula, on the maxima as they were seen.
            input_range=input_range(seen, fmt.input, searched=True)
            if plan.alpha is None
            else seen.peak,
            # Every site sees the original weights, so their order doesn't matter.
            consumers=[tensors[f"{role}.weight"].float() for role in site.consumers],
            producer=tensors[f"{site.producer}.weight"].float() if site.producer else None,
            fmt=fmt,
            sharing=sharing if site.producer == "v" else None,
        )
        scales, alpha = choose_scales(problem, plan.alpha)
        smoothed.alphas[site.name] = alpha
        if alpha is not None:
            _fold(smoothed, site, scales, problem.sharing, arch.family.norm_offset)
    return smoothed


def _fold(
    smoothed: Smoothed,
    site: Site,
    scales: Tensor,
    sharing: tuple[int, int, int] | None,
    offset: float,
) -> None:
    tensors, new = smoothed.tensors, {}
    if site.norm:
        scales = representable_scales(tensors[f"{site.norm}.weight"], scales, offset)
    divisor = scales
    if sharing:
        divisor = smoothed.v_scales = scales.view(sharing)[:, 0].flatten()
    if maker := site.norm or site.producer:
        for name in tensors.keys() & {f"{maker}.weight", f"{maker}.bias"}:
            new[name] = tensors[name] / (divisor[:, None] if tensors[name].dim() == 2 else divisor)
    else:
        new = {f"{role}.smoother": scales.clone() for role in site.consumers}
    if site.norm and offset:
        new[f"{site.norm}.weight"] = (
            tensors[f"{site.norm}.weight"].float() + offset
        ) / scales - offset
    for role in filter(None, (*site.consumers, site.router)):
        new[f"{role}.weight"] = tensors[f"{role}.weight"] * scales
    tensors.update(new)
    smoothed.changed.update(new)
    smoothed.scales[site.name] = scales


def representable_scales(norm: Tensor, scales: Tensor, offset: float = 0.0) -> Tensor:
    """The nearest scales for which `(offset + norm) / scales - offset` is exact in the norm's type.

    Otherwise rounding the folded norm to 16 bits would put an error on every channel.
    """
    gain = norm.float() + offset
    # Beside an offset, a gain below the type's step would round to zero.
    wanted = (gain / scales).abs().clamp(min=offset * torch.finfo(norm.dtype).eps) * gain.sign()
    folded = (wanted - offset).to(norm.dtype).float() + offset
    usable = folded.isfinite() & (folded != 0)
    # A zero gain stays zero under any scale. One that would overflow or vanish is left alone.
    exact = scales if norm.dtype == torch.float32 and not offset else gain / folded
    return torch.where(usable, exact, torch.where(gain == 0, scales, 1.0))
