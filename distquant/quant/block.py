"""A quantized block, in a form that no target owns."""

from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from distquant.model.deferred import Deferred, LazyTensors, mapped, real
from distquant.model.layout import BlockLayout, Tensors, keyed, numbered
from distquant.model.source import Source
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import Plan
from distquant.quant.published import published_codes
from distquant.quant.ranges import input_range
from distquant.quant.rounder import Rounder
from distquant.quant.rounding import as_served, scale_for, static_scale
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics
from distquant.quant.weight import CODES, SCALES, Weight, has_codes


@dataclass(frozen=True)
class Block:
    """As files hold it, and so with a `Weight` for each expert: these are views, never copies."""

    weights: dict[str, Weight]  # by the layers' keys
    others: Tensors  # `attn_norm.weight`, `router.weight` and so on, and all that has no role
    k_scale: Tensor | None = None  # float32 [1]
    v_scale: Tensor | None = None

    @classmethod
    def of(cls, layout: BlockLayout, floats: Tensors, stored: Tensors | None = None) -> "Block":
        """What is `stored` takes the place of the `floats` of the same name, and codes take the
        place of a weight."""
        others = layout.unstacked(floats) | (stored or {})
        weights = {key: Weight.taken_from(others, key) for key in keyed(layout.linears.values())}
        return cls(weights, others, others.pop("k_scale", None), others.pop("v_scale", None))

    def floats(self) -> Tensors:
        """The tensors of a float block that computes with these codes, by role."""
        tensors = dict(self.others)
        for key, weight in self.weights.items():
            tensors[f"{key}.weight"] = weight.floats()
            if weight.bias is not None:
                tensors[f"{key}.bias"] = weight.bias
        return tensors


def stacked(layout: BlockLayout, stored: Tensors, floats: LazyTensors) -> Tensors:
    """From a result's tensors as its file has them, which it empties. A file may leave out the
    `floats` of those experts that smoothing didn't change."""
    kinds = {name.partition(".")[2] for name in stored}
    roles = [role for role, linear in layout.linears.items() if linear.experts]
    stacks = {}
    for name in (f"{role}.{kind}" for role in roles for kind in sorted(kinds)):
        if not stored.keys().isdisjoint(keys := numbered(name, layout.experts)):
            stacks[name] = torch.stack(
                [
                    stored.pop(key) if key in stored else real(floats[name][n : n + 1])[0].cpu()
                    for n, key in enumerate(keys)
                ]
            )
    return stored | stacks


def with_codes(layout: BlockLayout, floats: LazyTensors, stored: Tensors) -> LazyTensors:
    """A block's tensors with what is `stored` in their place, each weight as its codes give it."""
    device = next(iter(floats.values())).device
    tensors = floats | {name: tensor.to(device) for name, tensor in stored.items()}
    for role in (role for role in layout.linears if has_codes(stored, role)):
        names = [name for kind in (*CODES, *SCALES) if (name := f"{role}.{kind}") in stored]
        parts = tuple(tensors.pop(name) for name in names)
        tensors[f"{role}.weight"] = Deferred(partial(_decoded, role, names), parts)
    return tensors


def _decoded(key: str, names: list[str], *parts: Tensor) -> Tensor:
    return Weight.taken_from(dict(zip(names, parts, strict=True)), key).floats()


def rounded_by_target(tensors: LazyTensors, layout: BlockLayout, plan: Plan, index: int) -> Tensors:
    """What a target that rounds by itself will make of these float weights."""
    return Rounder(Smoothed(tensors), layout, plan, index).to_nearest(None)


def planned_shapes(layout: BlockLayout, plan: Plan, index: int) -> Tensors:
    """The codes and scales that `quantize_block` will give, as meta tensors."""
    stored, one = Tensors(), torch.empty(1, device="meta")
    for linear in layout.linears.values():
        layer = plan.layer(index, linear)
        if fmt := layer.weight:
            rows, columns = linear.shape[-2:]
            grid = (rows, columns // (fmt.group_size or columns))
            scale = one.new_empty((1, 1) if fmt.per in ("tensor", "fused") else grid)
            codes = one.new_empty(rows, columns, dtype=fmt.codes.dtype)
            zero_point = scale if fmt.asymmetric else None
            outer = one if fmt.has_global_scale else None
            weight = Weight.of(fmt, codes, scale, zero_point, outer)
            stored |= {n: t for key in linear.keys for n, t in weight.to_tensors(key).items()}
        if layer.input and layer.input.calibrated:
            stored |= {f"{key}.input_scale": one for key in linear.keys}
    return stored | ({"k_scale": one, "v_scale": one} if plan.kv_cache and layout.attention else {})


def quantize_block(
    smoothed: Smoothed,
    statistics: Statistics | None,
    source: Source,
    plan: Plan,
    index: int,
    hessians: Tensors | None = None,
) -> Tensors:
    """The tensors to store, with the experts stacked. What they lack is the source's, unchanged.

    `hessians` are the unsmoothed block's, for each of `hessian_sites`.
    """
    # Statistics that are at hand for another plan's sake must not change this plan's result.
    statistics, layout = statistics if plan.needs_statistics else None, source.arch.block(index)
    rounder, stored = Rounder(smoothed, layout, plan, index), {}
    if plan.method.needs_text:
        assert statistics and (hessians is not None or not plan.method.needs_hessians)
        rounded = rounder.by_added_method if plan.added_method else rounder.with_feedback
        stored = rounded(hessians or {}, statistics)
    elif not plan.rounded_by_target:
        stored = rounder.to_nearest(statistics)
    stored |= stacked(layout, published_codes(source, plan, index), {})
    for name, own in sorted(smoothed.changed.items()):
        (role, kind), tensor = name.split("."), smoothed.tensors[name]
        if kind == "smoother":
            stored[name] = real(tensor)
        elif not (kind == "weight" and has_codes(stored, role)):
            shape = layout.linears[role].shape if role in layout.linears else ()
            module = f"{source.arch.family.blocks}.{index}.{layout.norms.get(role)}"
            stays = own not in (None, source.dtype) or f"{module}.{kind}" in source.float32
            dtype = own if stays else source.in_type(plan.dtype).dtype
            stored[name] = mapped(methodcaller("to", dtype), tensor, shape)
    if statistics is not None:
        stored |= _input_scales(smoothed, statistics, layout, plan, index)
        stored |= _cache_scales(smoothed, statistics, plan)
    return stored


def _input_scales(
    smoothed: Smoothed, statistics: Statistics, layout: BlockLayout, plan: Plan, index: int
) -> Tensors:
    """Smoothing kept the block's function, so the new ranges are the old ones over its scales."""
    stored = {}
    for site in layout.sites:
        for linear in layout.consumers(site):
            if (fmt := plan.layer(index, linear).input) is None or not fmt.calibrated:
                continue
            searched = plan.alpha is None and layout.site_keys(site)[0] in smoothed.alphas
            ranges = input_range(statistics.sites[site.name], fmt, searched)
            peak = as_served((ranges / smoothed.scales.get(site.name, 1.0)).amax(-1), fmt)
            scale = static_scale(peak, fmt).expand(*linear.shape[:-2], 1)
            stored[f"{linear.role}.input_scale"] = scale.contiguous()
    return stored


def _cache_scales(smoothed: Smoothed, statistics: Statistics, plan: Plan) -> Tensors:
    if not plan.kv_cache or statistics.k_absmax is None or statistics.v_absmax is None:
        return {}  # a block of a hybrid model may have no attention
    values = statistics.v_absmax.flatten()
    values = values if smoothed.v_scales is None else values / smoothed.v_scales
    peaks = {"k_scale": statistics.k_absmax.max(), "v_scale": values.max()}
    if plan.shared_kv_scale:
        peaks = dict.fromkeys(peaks, torch.maximum(*peaks.values()))
    return {name: scale_for(p, NUMBERS[plan.kv_cache]).reshape(1) for name, p in peaks.items()}
