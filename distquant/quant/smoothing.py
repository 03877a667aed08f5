"""Folding SmoothQuant's scales into a block, so that it computes what it did before."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import Deferred, LazyTensors, real
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, numbered
from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.formats import FLOAT
from distquant.quant.plan import Plan, Smoothing
from distquant.quant.ranges import input_range
from distquant.quant.statistics import Statistics


@dataclass
class Smoothed:
    tensors: LazyTensors  # the whole block by role, with `ROLE.smoother` where nothing folds
    # The tensors that differ, as files name them. Each is in float32, and had this type if it is
    # no linear layer's weight.
    changed: dict[str, torch.dtype | None] = field(default_factory=dict)
    # These go by the names of the statistics, so a site inside the experts has one for each.
    scales: dict[str, Tensor] = field(default_factory=dict)  # what divides the site's input
    alphas: dict[str, float | None] = field(default_factory=dict)  # None: left unsmoothed
    v_scales: Tensor | None = None  # what divides V's channels
    divisors: dict[str, Tensor] = field(default_factory=dict)  # of matrices' rows, by their keys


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
    tensors: LazyTensors, statistics: Statistics, arch: Architecture, plan: Plan, index: int
) -> Smoothed:
    """`tensors` are left as they are. A smoothed matrix is computed only when it is used."""
    smoothed, layout = Smoothed(dict(tensors)), arch.block(index)
    # Every site sees these original weights, so the order of the sites doesn't matter.
    matrices = layout.unstacked(tensors)
    for site in (site for site in layout.sites if smooths(site, layout, plan, index)):
        consumers, keys = layout.consumers(site), layout.site_keys(site)
        fmt = plan.layer(index, _coarsest(site, layout, plan, index))
        smoothed.alphas |= dict.fromkeys(keys)
        # Spared layers gain nothing, and no target applies a vector to a float layer's input.
        spared = all(plan.spares(index, linear) for linear in consumers)
        if spared or (fmt == FLOAT and not (site.norm or site.producer)):
            continue
        for expert, (key, fed) in enumerate(layout.fed_by(site).items()):
            seen = statistics.sites[key]
            producer = site.producer and layout.linears[site.producer].keys[expert]
            problem = SiteProblem(
                seen,
                # A fixed alpha is the paper's formula, on the maxima as they were seen.
                input_range(seen, fmt.input, searched=True) if plan.alpha is None else seen.peak,
                [matrices[f"{name}.weight"] for name in fed],
                matrices.get(f"{producer}.weight"),
                fmt,
                site.sharing,
                plan.method.needs_hessians,
            )
            scales, smoothed.alphas[key] = choose_scales(problem, plan.alpha)
            if smoothed.alphas[key] is not None:
                smoothed.scales[key] = scales
        if not smoothed.scales.keys().isdisjoint(keys):
            _fold(smoothed, layout, site)
    return smoothed


def _fold(smoothed: Smoothed, layout: BlockLayout, site: Site) -> None:
    """Multiply the consumers' columns by the site's scales, and divide what makes its input."""
    tensors, keys, new = smoothed.tensors, layout.site_keys(site), LazyTensors()
    found = [smoothed.scales.get(key) for key in keys]
    scales = next(each for each in found if each is not None)
    if site.per_expert:
        scales = torch.stack([torch.ones_like(scales) if each is None else each for each in found])
    if site.norm:
        norm, offset = real(tensors[f"{site.norm}.weight"]), site.norm_offset
        smoothed.scales[site.name] = scales = representable_scales(norm, scales, offset)
        new[f"{site.norm}.weight"] = (norm.float() + offset) / scales - offset
    divisor = scales
    if site.sharing:
        divisor = smoothed.v_scales = scales.view(site.sharing)[:, 0].flatten()
    if site.producer:
        name = f"{site.producer}.weight"
        new[name] = Deferred(torch.div, (tensors[name], divisor[..., None]))
        smoothed.divisors |= layout.unstacked({site.producer: divisor})
    if not (maker := site.norm or site.producer):
        new |= {f"{role}.smoother": scales.clone() for role in site.consumers}
    elif f"{maker}.bias" in tensors:
        new[f"{maker}.bias"] = real(tensors[f"{maker}.bias"]) / divisor
    for role in site.readers:
        new[f"{role}.weight"] = real(tensors[f"{role}.weight"]) * scales
    for linear in layout.consumers(site):
        own = scales.expand(linear.experts, -1) if linear.experts else scales
        new[f"{linear.role}.weight"] = Deferred(torch.mul, (tensors[f"{linear.role}.weight"], own))
    for name, tensor in new.items():
        before = tensors.get(name) if isinstance(tensor, Tensor) else None
        for expert, key in enumerate(numbered(name, layout.experts)):
            if not site.per_expert or found[expert] is not None:
                smoothed.changed.setdefault(key, None if before is None else real(before).dtype)
    tensors.update(new)


def representable_scales(norm: Tensor, scales: Tensor, offset: float = 0.0) -> Tensor:
    """The nearest scales for which `(offset + norm) / scales - offset` is exact in the norm's type.

    Otherwise rounding the folded norm to 16 bits would put an error on every channel.
    """
    gain = norm.float() + offset
    # Where the norm adds an offset, a gain below the type's step would round to zero.
    wanted = (gain / scales).abs().clamp(min=offset * torch.finfo(norm.dtype).eps) * gain.sign()
    folded = (wanted - offset).to(norm.dtype).float() + offset
    usable = folded.isfinite() & (folded != 0)
    # A zero gain stays zero under any scale. One that would overflow or vanish is left alone.
    exact = scales if norm.dtype == torch.float32 and not offset else gain / folded
    return torch.where(usable, exact, torch.where(gain == 0, scales, 1.0))
