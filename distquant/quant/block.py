"""A quantized block, in a form that no target owns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.model.deferred import Deferred, LazyTensors, real
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Tensors, keyed
from distquant.quant.clipping import searched_scale
from distquant.quant.gptq import Feedback, gptq_codes
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import Plan, WeightFormat
from distquant.quant.ranges import input_power, input_range
from distquant.quant.rounding import absmax, decode, encode, quantize, scale_for
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics


@dataclass(frozen=True)
class Weight:
    """One [out, in] linear layer, or a chunk of its rows."""

    values: Tensor  # codes (INT4 unpacked, in int8), or floats if there is no scale
    scale: Tensor | None = None  # float32 grid: [1, 1], [out, 1] or [out, groups]
    bias: Tensor | None = None
    input_scale: Tensor | None = None  # float32 [1], for static inputs
    smoother: Tensor | None = None  # float32 [in]: divides the input before it is rounded
    zero_point: Tensor | None = None  # float32, on the grid of `scale`, for asymmetric formats

    def floats(self) -> Tensor:
        if self.scale is None:
            return self.values
        return decode(self.values, self.scale, self.zero_point)


GPTQ_VALUES = 1 << 27  # weights that GPTQ rounds together, at most, unless one matrix is larger
_EXTRAS = ("scale", "bias", "input_scale", "smoother", "zero_point")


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
        others, weights = layout.unstacked(floats) | (stored or {}), {}
        for key in keyed(layout.linears.values()):
            values = others.pop(f"{key}.codes", others.pop(f"{key}.weight", None))
            assert values is not None
            weights[key] = Weight(values, *(others.pop(f"{key}.{n}", None) for n in _EXTRAS))
        return cls(weights, others, others.pop("k_scale", None), others.pop("v_scale", None))

    def floats(self) -> Tensors:
        """The tensors of a float block that computes with these codes, by role."""
        tensors = dict(self.others)
        for key, weight in self.weights.items():
            tensors[f"{key}.weight"] = weight.floats()
            if weight.bias is not None:
                tensors[f"{key}.bias"] = weight.bias
        return tensors


def with_codes(layout: BlockLayout, floats: LazyTensors, stored: Tensors) -> LazyTensors:
    """A block's tensors with what is `stored` in their place, each weight as its codes give it."""
    tensors = layout.unstacked(floats) | stored
    for key in (name.removesuffix(".codes") for name in stored if name.endswith(".codes")):
        names = (f"{key}.{kind}" for kind in ("codes", "scale", "zero_point"))
        parts = tuple(tensors.pop(name) for name in names if name in tensors)
        tensors[f"{key}.weight"] = Deferred(decode, parts)
    return tensors


def rounded_by_target(tensors: LazyTensors, layout: BlockLayout, plan: Plan, index: int) -> Tensors:
    """What a target that rounds by itself will make of these float weights."""
    return _round_to_nearest(tensors, layout, plan, index, {})


def hessian_sites(layout: BlockLayout, plan: Plan, index: int) -> list[Site]:
    """The sites of a block whose Hessians this plan needs."""
    if not plan.method.needs_hessians:
        return []
    rounded = {role for role, linear in layout.linears.items() if plan.layer(index, linear).weight}
    return [site for site in layout.sites if rounded.intersection(site.consumers)]


def quantize_block(
    smoothed: Smoothed,
    statistics: Statistics | None,
    layout: BlockLayout,
    plan: Plan,
    index: int,
    dtype: torch.dtype,
    hessians: Tensors | None = None,
) -> Tensors:
    """The tensors to store. What is absent from them is the source's, unchanged.

    `hessians` are those of the unsmoothed inputs, for each of `hessian_sites`.
    """
    # Statistics that are at hand for another plan's sake must not change this plan's result.
    statistics = statistics if plan.needs_statistics else None
    tensors, stored = layout.unstacked(smoothed.tensors), {}
    if not plan.rounded_by_target:
        powers = _input_powers(smoothed, statistics, layout) if statistics else {}
        stored = _round_to_nearest(tensors, layout, plan, index, powers)
    for site in hessian_sites(layout, plan, index):
        assert hessians is not None, "this method runs only within a pass over the text"
        for key, fed in layout.fed_by(site).items():
            formats = {name: plan.layer(index, linear).weight for name, linear in fed.items()}
            feedback = Feedback.of(hessians[key], smoothed.scales.get(key))
            _gptq(formats, tensors, stored, feedback)
    for name, own in sorted(smoothed.changed.items()):
        key, kind = name.split(".")
        if kind == "smoother":
            stored[name] = tensors[name]
        elif not (kind == "weight" and f"{key}.codes" in stored):
            stored[name] = real(tensors[name]).to(own or dtype)
    if statistics is not None:
        stored |= _input_scales(smoothed, statistics, layout, plan, index)
        stored |= _cache_scales(smoothed, statistics, plan)
    return stored


def _round_to_nearest(
    tensors: LazyTensors, layout: BlockLayout, plan: Plan, index: int, powers: Tensors
) -> Tensors:
    """`powers` holds, by key, the mean square of each input channel."""
    formats = {role: plan.layer(index, linear).weight for role, linear in layout.linears.items()}
    peaks = {
        role: torch.stack(
            [absmax(real(tensors[f"{key}.weight"])) for key in layout.linears[role].keys]
        )
        for role, fmt in formats.items()
        if fmt and fmt.per == "fused"
    }
    stored: Tensors = {}
    for role, linear in layout.linears.items():
        if (fmt := formats[role]) is None:
            continue
        shared = [peaks[other] for other in linear.fused_group if role in peaks and other in peaks]
        for expert, key in enumerate(linear.keys):
            weight = real(tensors[f"{key}.weight"])
            if fmt.searched:
                scale, zero_point = searched_scale(weight, fmt, powers.get(key)), None
                codes = encode(weight, scale, fmt)
            else:
                peak = torch.stack([each[expert] for each in shared]).max() if shared else None
                codes, scale, zero_point = quantize(weight, fmt, peak)
            stored |= {f"{key}.scale": scale, f"{key}.codes": codes}
            if zero_point is not None:
                stored[f"{key}.zero_point"] = zero_point
    return stored


def _input_powers(smoothed: Smoothed, statistics: Statistics, layout: BlockLayout) -> Tensors:
    powers: Tensors = {}
    for key, fed in (pair for site in layout.sites for pair in layout.fed_by(site).items()):
        if (seen := statistics.sites.get(key)) and seen.tokens:  # imported maxima have no tokens
            powers |= dict.fromkeys(fed, input_power(seen) / smoothed.scales.get(key, 1.0) ** 2)
    return powers


def _gptq(
    formats: dict[str, WeightFormat | None],
    tensors: LazyTensors,
    nearest: Tensors,
    feedback: Feedback,
) -> None:
    """Put better codes into `nearest`, for its scales. Matrices of one format are rounded as one,
    or in chunks whose size depends on their shapes alone."""
    for fmt in dict.fromkeys(filter(None, formats.values())):
        keys = [key for key in formats if formats[key] == fmt]
        count = max(1, GPTQ_VALUES // max(nearest[f"{key}.codes"].numel() for key in keys))
        for start in range(0, len(keys), count):
            weights = {key: real(tensors[f"{key}.weight"]) for key in keys[start : start + count]}
            scales = [nearest[f"{key}.scale"].expand(len(w), -1) for key, w in weights.items()]
            zero_point = None
            if fmt.asymmetric:
                zero_point = torch.cat([nearest[f"{key}.zero_point"] for key in weights])
            codes = gptq_codes([*weights.values()], torch.cat(scales), zero_point, fmt, feedback)
            nearest |= {f"{key}.codes": part for key, part in zip(weights, codes, strict=True)}


def _input_scales(
    smoothed: Smoothed, statistics: Statistics, layout: BlockLayout, plan: Plan, index: int
) -> Tensors:
    """Smoothing kept the block's function, so the new ranges are the old ones over its scales."""
    stored = {}
    for site in layout.sites:
        for linear in layout.consumers(site):
            if (fmt := plan.layer(index, linear).input) is None or fmt.per != "static":
                continue
            peaks = []
            for key in layout.site_keys(site):
                searched = plan.alpha is None and key in smoothed.alphas
                ranges = input_range(statistics.sites[key], fmt, searched)
                peaks.append((ranges / smoothed.scales.get(key, 1.0)).max())
            scales = scale_for(torch.stack(peaks), fmt.codes)[:, None]
            # Servers run a block's FP8 experts as one kernel, which takes the largest input scale.
            scales = scales.amax(0) if fmt.codes.label == "float" else scales
            for key, scale in zip(linear.keys, scales.expand(len(linear.keys), 1), strict=True):
                stored[f"{key}.input_scale"] = scale.clone()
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
