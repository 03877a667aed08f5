"""Folding SmoothQuant's scales into a block, so that it computes what it did before."""

from dataclasses import dataclass, field
from math import isnan
from typing import Any

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import Deferred, LazyTensors, Some, at_once, by_runs, real, runs_of
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.plan import Plan, Smoothing
from distquant.quant.ranges import input_range
from distquant.quant.statistics import SiteStatistics, Statistics

Choices = dict[tuple[Any, ...], Tensors]


@dataclass
class Smoothed:
    tensors: LazyTensors  # the whole block by role, with `ROLE.smoother` where nothing folds
    # The tensors that differ. Each is in float32, and had this type if it is no layer's weight.
    changed: dict[str, torch.dtype | None] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)  # what divides each site's input
    # By `site_keys`, so each expert has its own. None: left unsmoothed.
    alphas: dict[str, float | None] = field(default_factory=dict)
    v_scales: Tensor | None = None  # what divides V's channels
    divisors: dict[str, Tensor] = field(default_factory=dict)  # of matrices' rows, by role


def site_smoothing(site: Site, layout: BlockLayout, plan: Plan, index: int) -> Smoothing:
    """That of the site's coarsest layer. Published codes must not move."""
    touched = (layout.linears[role] for role in (*site.consumers, site.producer) if role)
    if any(plan.keeps_codes(index, linear) for linear in touched):
        return "none"
    return plan.smoothing(index, _coarsest(site, layout, plan, index))


def smooths(site: Site, layout: BlockLayout, plan: Plan, index: int) -> bool:
    if (smoothing := site_smoothing(site, layout, plan, index)) == "all":
        return bool(site.norm or site.producer or plan.explicit_smoothers)
    return smoothing == "norms" and site.norm is not None


def _coarsest(site: Site, layout: BlockLayout, plan: Plan, index: int) -> Linear:
    """In a mix, a site may feed several formats, such as those of routed and of shared experts."""
    return min(layout.consumers(site), key=lambda linear: plan.layer(index, linear).bits)


def smooth_block(
    tensors: LazyTensors,
    statistics: Statistics,
    arch: Architecture,
    plan: Plan,
    index: int,
    known: Choices | None = None,
) -> Smoothed:
    """`tensors` are left as they are. A smoothed matrix is computed only when it is used. Plans
    for the same block may share what is `known`, so that no search is repeated."""
    smoothed, layout, known = (
        Smoothed(dict(tensors)),
        arch.block(index),
        {} if known is None else known,
    )
    for site in (site for site in layout.sites if smooths(site, layout, plan, index)):
        keys, fmt = layout.site_keys(site), plan.layer(index, _coarsest(site, layout, plan, index))
        smoothed.alphas |= dict.fromkeys(keys)
        # Spared layers gain nothing, and no target applies a vector to a float layer's input.
        spared = all(plan.spares(index, linear) for linear in layout.consumers(site))
        if spared or (fmt == FLOAT and not (site.norm or site.producer)):
            continue
        # Every site sees the original weights, so the order of the sites doesn't matter.
        if (asked := (site.name, fmt, plan.alpha, plan.method.needs_hessians)) not in known:
            known[asked] = _chosen(tensors, statistics.sites[site.name], layout, site, fmt, plan)
        chosen = known[asked]
        alphas = zip(keys, chosen["alphas"].flatten().tolist(), strict=True)
        if used := {key: alpha for key, alpha in alphas if not isnan(alpha)}:
            smoothed.alphas |= used
            smoothed.scales[site.name] = chosen["scales"]
            _fold(smoothed, layout, site, plan.dtype and getattr(torch, plan.dtype))
    return smoothed


def _chosen(
    tensors: LazyTensors,
    seen: SiteStatistics,
    layout: BlockLayout,
    site: Site,
    fmt: LayerFormat,
    plan: Plan,
) -> Tensors:
    """The site's `scales` and `alphas`."""
    weights = {each: tensors[f"{each.role}.weight"] for each in layout.consumers(site)}
    producer, values = tensors.get(f"{site.producer}.weight"), at_once(seen.absmax.device)

    def choose(experts: Some) -> Tensors:
        own = seen[experts]
        problem = SiteProblem(
            own,
            # A fixed alpha is the paper's formula, on the maxima as they were seen.
            input_range(own, fmt.input, searched=True) if plan.alpha is None else own.peak,
            [
                weight[run]
                for layer, weight in weights.items()
                for run in ([experts] if site.per_expert else runs_of(layer.shape, values))
            ],
            None if producer is None else producer[experts],
            fmt,
            site.sharing,
            plan.method.needs_hessians,
        )
        return dict(zip(("scales", "alphas"), choose_scales(problem, plan.alpha), strict=True))

    return by_runs(runs_of(next(iter(weights)).shape if site.per_expert else (), values), choose)


def _fold(smoothed: Smoothed, layout: BlockLayout, site: Site, shipped: Any) -> None:
    """Multiply the consumers' columns by the site's scales, and divide what makes its input. A norm
    is then exact in the type that it is `shipped` in, or else in its own."""
    tensors, scales, new = smoothed.tensors, smoothed.scales[site.name], LazyTensors()
    if site.norm:
        norm, offset = real(tensors[f"{site.norm}.weight"]), site.norm_offset
        smoothed.scales[site.name] = scales = representable_scales(norm, scales, offset, shipped)
        new[f"{site.norm}.weight"] = (norm.float() + offset) / scales - offset
    divisor = scales
    if site.sharing:
        divisor = smoothed.v_scales = scales.view(site.sharing)[:, 0].flatten()
    if site.producer:
        name = f"{site.producer}.weight"
        new[name] = Deferred(torch.div, (tensors[name], divisor[..., None]))
        smoothed.divisors[site.producer] = divisor
    if (maker := site.norm or site.producer) and f"{maker}.bias" in tensors:
        new[f"{maker}.bias"] = real(tensors[f"{maker}.bias"]) / divisor
    for role in site.readers:
        new[f"{role}.weight"] = real(tensors[f"{role}.weight"]) * scales
    for linear in layout.consumers(site):
        own = scales.expand(linear.experts, -1) if linear.experts else scales
        name = f"{linear.role}.weight"
        new[name] = Deferred(torch.mul, (tensors[name], own[..., None, :]))
        new |= {} if maker else {f"{linear.role}.smoother": own.clone()}
    for name, tensor in new.items():
        before = tensors.get(name) if isinstance(tensor, Tensor) else None
        smoothed.changed.setdefault(name, None if before is None else real(before).dtype)
    tensors.update(new)


def representable_scales(
    norm: Tensor, scales: Tensor, offset: float = 0.0, dtype: Any = None
) -> Tensor:
    """The nearest scales for which `(offset + norm) / scales - offset` is exact in `dtype`,
    which is the norm's own unless it is given.

    Otherwise rounding the folded norm to 16 bits would put an error on every channel.
    """
    gain, dtype = norm.float() + offset, dtype or norm.dtype
    # Where the norm adds an offset, a gain below the type's step would round to zero.
    wanted = (gain / scales).abs().clamp(min=offset * torch.finfo(dtype).eps) * gain.sign()
    folded = (wanted - offset).to(dtype).float() + offset
    usable = folded.isfinite() & (folded != 0)
    # A zero gain stays zero under any scale. One that would overflow or vanish is left alone.
    exact = scales if dtype == torch.float32 and not offset else gain / folded
    return torch.where(usable, exact, torch.where(gain == 0, scales, 1.0))
