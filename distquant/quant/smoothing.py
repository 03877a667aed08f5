"""Folding SmoothQuant's scales into a block, so that it computes what it did before."""

from dataclasses import dataclass, field
from math import isnan
from typing import Any

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import (
    Deferred,
    ExpertIndex,
    LazyTensors,
    expert_chunks,
    materialize,
    stack_by_chunks,
    values_at_once,
)
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.plan import Plan, Smoothing
from distquant.quant.ranges import input_range
from distquant.quant.statistics import SiteStatistics, Statistics

# This caches the scales that were searched for one block, so that its plans can share them.
Choices = dict[tuple[Any, ...], Tensors]


@dataclass
class Smoothed:
    """A block's tensors after smoothing, and a record of what was done to them."""

    # These are all the block's tensors, by role. A layer whose scales could not be folded into an
    # earlier one has them as `ROLE.smoother`.
    tensors: LazyTensors
    # These tensors were changed, and are now in float32. A small one maps to the type that it had,
    # and a layer's weight to None.
    changed: dict[str, torch.dtype | None] = field(default_factory=dict)
    scales: dict[str, Tensor] = field(default_factory=dict)  # These divide each site's input.
    # The keys are those of `site_keys`, so each expert has its own. None means not smoothed.
    alphas: dict[str, float | None] = field(default_factory=dict)
    v_scales: Tensor | None = None  # These divide V's channels.
    divisors: dict[str, Tensor] = field(default_factory=dict)  # These divide a role's rows.


def site_smoothing(site: Site, layout: BlockLayout, plan: Plan, index: int) -> Smoothing:
    """Return the `--smooth` setting that applies to a site: that of its layer with fewest bits.

    A site that touches a layer whose published codes are kept is never smoothed.
    """
    roles = [role for role in (*site.consumers, site.producer) if role]
    if any(plan.keeps_codes(index, layout.linears[role]) for role in roles):
        return "none"
    return plan.smoothing(index, _layer_with_fewest_bits(site, layout, plan, index))


def smooths(site: Site, layout: BlockLayout, plan: Plan, index: int) -> bool:
    """Return whether the plan asks to smooth this site, and there is somewhere for the scales."""
    smoothing = site_smoothing(site, layout, plan, index)
    if smoothing == "all":
        return bool(site.norm or site.producer or plan.explicit_smoothers)
    return smoothing == "norms" and site.norm is not None


def _layer_with_fewest_bits(site: Site, layout: BlockLayout, plan: Plan, index: int) -> Linear:
    """Pick among a site's layers, which in a mix of recipes may have different formats."""
    return min(layout.consumers(site), key=lambda linear: plan.layer(index, linear).bits)


def smooth_block(
    tensors: LazyTensors,
    statistics: Statistics,
    arch: Architecture,
    plan: Plan,
    index: int,
    search_cache: Choices | None = None,
) -> Smoothed:
    """Choose the scales for each site of block `index`, and fold them into a copy of its tensors.

    A smoothed matrix is computed only when it is used. Calls for the same block may share the
    same `search_cache`, so that no search is repeated.
    """
    smoothed = Smoothed(dict(tensors))
    layout = arch.block(index)
    search_cache = {} if search_cache is None else search_cache
    shipped_dtype = getattr(torch, plan.dtype) if plan.dtype else None

    for site in layout.sites:
        if not smooths(site, layout, plan, index):
            continue
        keys = layout.site_keys(site)
        smoothed.alphas.update(dict.fromkeys(keys))
        fmt = plan.layer(index, _layer_with_fewest_bits(site, layout, plan, index))

        # Layers that are kept in float gain nothing, and no target divides a float layer's input.
        kept_in_float = all(plan.spares(index, linear) for linear in layout.consumers(site))
        can_fold = site.norm or site.producer
        if kept_in_float or (fmt == FLOAT and not can_fold):
            continue

        # Every search sees the original weights, so the order of the sites doesn't matter.
        question = (site.name, fmt, plan.alpha, plan.method.needs_hessians)
        if question not in search_cache:
            site_statistics = statistics.sites[site.name]
            search_cache[question] = _search_site(tensors, site_statistics, layout, site, fmt, plan)
        choice = search_cache[question]

        alphas = zip(keys, choice["alphas"].flatten().tolist(), strict=True)
        chosen_alphas = {key: alpha for key, alpha in alphas if not isnan(alpha)}
        if chosen_alphas:
            smoothed.alphas.update(chosen_alphas)
            _fold(smoothed, layout, site, choice["scales"], shipped_dtype)
    return smoothed


def _search_site(
    tensors: LazyTensors,
    statistics: SiteStatistics,
    layout: BlockLayout,
    site: Site,
    fmt: LayerFormat,
    plan: Plan,
) -> Tensors:
    """Return a site's `scales` and `alphas`. A site inside the experts has them for each expert."""
    consumers = layout.consumers(site)
    producer = tensors.get(f"{site.producer}.weight")
    chunk_values = values_at_once(statistics.absmax.device)

    def search(experts: ExpertIndex) -> Tensors:
        chunk_statistics = statistics[experts]
        if plan.alpha is None:
            is_attention_output = site.sharing is not None
            ranges = input_range(
                chunk_statistics, fmt.input, searched=True, is_attention_output=is_attention_output
            )
        else:
            # A fixed alpha is the paper's formula, on the maxima as they were seen.
            ranges = chunk_statistics.peak

        weights = []
        for linear in consumers:
            chunks = [experts] if site.per_expert else expert_chunks(linear.shape, chunk_values)
            weights += [tensors[f"{linear.role}.weight"][chunk] for chunk in chunks]

        problem = SiteProblem(
            statistics=chunk_statistics,
            input_range=ranges,
            consumers=weights,
            producer=None if producer is None else producer[experts],
            fmt=fmt,
            sharing=site.sharing,
            uses_gptq=plan.method.needs_hessians,
            follows_norm=site.norm is not None,
        )
        scales, alphas = choose_scales(problem, plan.alpha)
        return {"scales": scales, "alphas": alphas}

    if not site.per_expert:
        return search(...)
    return stack_by_chunks(expert_chunks(consumers[0].shape, chunk_values), search)


def _fold(
    smoothed: Smoothed,
    layout: BlockLayout,
    site: Site,
    scales: Tensor,
    shipped_dtype: torch.dtype | None,
) -> None:
    """Divide the norm or layer that makes a site's input by `scales`, and multiply its readers.

    The scales are first adjusted so that a folded norm is exact in `shipped_dtype`, or else in the
    norm's own type.
    """
    tensors = smoothed.tensors
    folded = LazyTensors()

    if site.norm:
        norm = materialize(tensors[f"{site.norm}.weight"])
        offset = site.norm_offset
        scales = representable_scales(norm, scales, offset, shipped_dtype)
        folded[f"{site.norm}.weight"] = (norm.float() + offset) / scales - offset
    smoothed.scales[site.name] = scales

    # Several query heads may read one head of V, which therefore has fewer channels than the site.
    divisor = scales
    if site.sharing:
        divisor = scales.view(site.sharing)[:, 0].flatten()
        smoothed.v_scales = divisor
    if site.producer:
        name = f"{site.producer}.weight"
        folded[name] = Deferred(torch.div, (tensors[name], divisor[..., None]))
        smoothed.divisors[site.producer] = divisor
    maker = site.norm or site.producer
    if maker and f"{maker}.bias" in tensors:
        folded[f"{maker}.bias"] = materialize(tensors[f"{maker}.bias"]) / divisor

    for role in site.readers:
        folded[f"{role}.weight"] = materialize(tensors[f"{role}.weight"]) * scales
    for linear in layout.consumers(site):
        column_scales = scales.expand(linear.experts, -1) if linear.experts else scales
        name = f"{linear.role}.weight"
        folded[name] = Deferred(torch.mul, (tensors[name], column_scales[..., None, :]))
        if not maker:
            folded[f"{linear.role}.smoother"] = column_scales.clone()

    for name, tensor in folded.items():
        is_small = isinstance(tensor, Tensor) and name in tensors
        smoothed.changed.setdefault(name, materialize(tensors[name]).dtype if is_small else None)
    tensors.update(folded)


def representable_scales(
    norm: Tensor, scales: Tensor, offset: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the nearest scales for which `(offset + norm) / scales - offset` is exact in `dtype`.

    Otherwise rounding the folded norm to 16 bits would put an error on every channel. The type is
    the norm's own unless one is given.
    """
    dtype = dtype or norm.dtype
    gain = norm.float() + offset
    # Where the norm adds an offset, a gain below the type's step would round to zero.
    least_gain = offset * torch.finfo(dtype).eps
    ideal_gain = (gain / scales).abs().clamp(min=least_gain) * gain.sign()
    stored_gain = (ideal_gain - offset).to(dtype).float() + offset
    exact = scales if dtype == torch.float32 and not offset else gain / stored_gain

    # A zero gain stays zero under any scale. One that would overflow or vanish is left alone.
    usable = stored_gain.isfinite() & (stored_gain != 0)
    return torch.where(usable, exact, torch.where(gain == 0, scales, 1.0))
