"""Folding SmoothQuant's scales into a block, so that it computes what it did before."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Tensors, numbered
from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.plan import FLOAT, Plan
from distquant.quant.ranges import input_range
from distquant.quant.statistics import Statistics


@dataclass
class Smoothed:
    tensors: Tensors  # the whole block by role, with `ROLE.smoother` where nothing could be folded
    changed: set[str] = field(default_factory=set)  # the tensors that differ, as files name them
    # These go by the names of the statistics, so a site inside the experts has one for each.
    scales: dict[str, Tensor] = field(default_factory=dict)  # what divides the site's input
    alphas: dict[str, float | None] = field(default_factory=dict)  # None: left unsmoothed
    v_scales: Tensor | None = None  # what divides V's channels


def smooths(site: Site, plan: Plan) -> bool:
    if plan.smooth == "all":
        return bool(site.norm or site.producer or plan.explicit_smoothers)
    return plan.smooth == "norms" and site.norm is not None


def smooth_block(
    tensors: Tensors, statistics: Statistics, arch: Architecture, plan: Plan, index: int
) -> Smoothed:
    """`tensors` are left as they are. What changes is in float32."""
    smoothed, layout = Smoothed(dict(tensors)), arch.block(index)
    # Every site sees these original weights, so the order of the sites doesn't matter.
    matrices = layout.unstacked(tensors)
    for site in (site for site in layout.sites if smooths(site, plan)):
        consumers, keys = layout.consumers(site), layout.site_keys(site)
        fmt = next((f for each in consumers if (f := plan.layer(index, each)) != FLOAT), FLOAT)
        smoothed.alphas |= dict.fromkeys(keys)
        # Spared layers gain nothing, and no target applies a vector to a float layer's input.
        spared = all(plan.spares(index, linear) for linear in consumers)
        if spared or (fmt == FLOAT and not (site.norm or site.producer)):
            continue
        # Attention lies between this producer and the site, and queries share each value head.
        attended = site.producer and layout.linears[site.producer].kind == "attention"
        sharing = (arch.kv_heads, arch.heads // arch.kv_heads, arch.head_dim) if attended else None
        for expert, (key, fed) in enumerate(layout.fed_by(site).items()):
            seen = statistics.sites[key]
            producer = tensors[f"{site.producer}.weight"] if site.producer else None
            problem = SiteProblem(
                seen,
                # A fixed alpha is the paper's formula, on the maxima as they were seen.
                input_range(seen, fmt.input, searched=True) if plan.alpha is None else seen.peak,
                [matrices[f"{name}.weight"] for name in fed],
                producer[expert] if producer is not None and site.per_expert else producer,
                fmt,
                sharing,
            )
            scales, smoothed.alphas[key] = choose_scales(problem, plan.alpha)
            if smoothed.alphas[key] is not None:
                smoothed.scales[key] = scales
        if not smoothed.scales.keys().isdisjoint(keys):
            _fold(smoothed, layout, site, sharing, arch.family.norm_offset)
    return smoothed


def _fold(
    smoothed: Smoothed,
    layout: BlockLayout,
    site: Site,
    sharing: tuple[int, int, int] | None,
    offset: float,
) -> None:
    """Multiply the consumers' columns by the site's scales, and divide what makes its input."""
    tensors, keys, new = smoothed.tensors, layout.site_keys(site), {}
    found = [smoothed.scales.get(key) for key in keys]
    scales = next(each for each in found if each is not None)
    if site.per_expert:
        scales = torch.stack([torch.ones_like(scales) if each is None else each for each in found])
    if site.norm:
        scales = representable_scales(tensors[f"{site.norm}.weight"], scales, offset)
        smoothed.scales[site.name] = scales
    divisor = scales
    if sharing:
        divisor = smoothed.v_scales = scales.view(sharing)[:, 0].flatten()
    if maker := site.norm or site.producer:
        for name in tensors.keys() & {f"{maker}.weight", f"{maker}.bias"}:
            by_row = tensors[name].dim() > divisor.dim()
            new[name] = tensors[name] / (divisor[..., None] if by_row else divisor)
    else:
        new = {f"{role}.smoother": scales.clone() for role in site.consumers}
    if site.norm and offset:
        gain = tensors[f"{site.norm}.weight"].float() + offset
        new[f"{site.norm}.weight"] = gain / scales - offset
    for role in filter(None, (*site.consumers, site.router)):
        new[f"{role}.weight"] = tensors[f"{role}.weight"] * scales[..., None, :]
    tensors.update(new)
    for name in new:
        for expert, own in enumerate(numbered(name, layout.experts)):
            if not site.per_expert or found[expert] is not None:
                smoothed.changed.add(own)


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
