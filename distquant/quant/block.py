"""A quantized block, in a form that no target owns."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distquant.model.architecture import Architecture, Tensors
from distquant.model.families import Site
from distquant.quant.clipping import searched_scale
from distquant.quant.gptq import Feedback, gptq_codes
from distquant.quant.plan import Plan, fused_with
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


@dataclass(frozen=True)
class Block:
    weights: dict[str, Weight]  # by role
    norms: Tensors  # `attn_norm.weight` and so on, and `router.weight`
    k_scale: Tensor | None = None  # float32 [1]
    v_scale: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: Tensors, arch: Architecture) -> "Block":
        """Codes take the place of a float weight of the same role."""
        extras = ("scale", "bias", "input_scale", "smoother", "zero_point")
        weights = {
            role: Weight(
                tensors[f"{role}.codes" if f"{role}.codes" in tensors else f"{role}.weight"],
                **{name: tensors.get(f"{role}.{name}") for name in extras},
            )
            for role in arch.family.roles
        }
        norms = {n: t for n, t in tensors.items() if n.split(".")[0] in arch.family.norms}
        return cls(weights, norms, tensors.get("k_scale"), tensors.get("v_scale"))

    def floats(self) -> Tensors:
        """The tensors of a float block that computes with these codes, by role."""
        tensors = dict(self.norms)
        for role, weight in self.weights.items():
            tensors[f"{role}.weight"] = weight.floats()
            if weight.bias is not None:
                tensors[f"{role}.bias"] = weight.bias
        return tensors

    def rounded(self, plan: Plan, index: int) -> "Block":
        """What a target that rounds by itself will make of these float weights."""
        codes = _round_weights({r: w.values for r, w in self.weights.items()}, plan, index)
        weights = {
            role: replace(
                weight,
                values=codes[f"{role}.codes"],
                scale=codes[f"{role}.scale"],
                zero_point=codes.get(f"{role}.zero_point"),
            )
            for role, weight in self.weights.items()
            if f"{role}.codes" in codes
        }
        return replace(self, weights=self.weights | weights)


def gptq_sites(arch: Architecture, plan: Plan, index: int) -> list[Site]:
    """The sites of a block whose Hessians this plan needs."""
    if plan.rounding != "gptq" or plan.rounded_by_target:
        return []
    return [s for s in arch.family.sites if any(plan.layer(index, r).weight for r in s.consumers)]


def quantize_block(
    smoothed: Smoothed,
    statistics: Statistics | None,
    arch: Architecture,
    plan: Plan,
    index: int,
    dtype: torch.dtype,
    hessians: Tensors | None = None,
) -> Tensors:
    """The tensors to store. What is absent from them is the source's, unchanged.

    GPTQ needs `hessians`: those of the unsmoothed inputs, for each of `gptq_sites`.
    """
    # Those that are at hand for another plan's sake must not change this one's result.
    statistics = statistics if plan.needs_statistics else None
    tensors, stored = smoothed.tensors, {}
    if not plan.rounded_by_target:
        weights = {role: tensors[f"{role}.weight"] for role in arch.family.roles}
        powers = _input_powers(smoothed, statistics, arch) if statistics else None
        stored = _round_weights(weights, plan, index, powers)
    for site in gptq_sites(arch, plan, index):
        assert hessians is not None, "GPTQ runs only within a pass over the calibration text"
        stored |= _gptq_site(site, smoothed, stored, hessians[site.name], plan, index)
    for name in sorted(smoothed.changed):
        role, kind = name.split(".")
        if kind == "smoother":
            stored[name] = tensors[name]
        elif not (kind == "weight" and f"{role}.codes" in stored):
            stored[name] = tensors[name].to(dtype)
    if statistics is not None:
        stored |= _calibrated_scales(smoothed, statistics, arch, plan, index)
    return stored


def _round_weights(
    weights: Tensors, plan: Plan, index: int, powers: Tensors | None = None
) -> Tensors:
    """To nearest. `powers` holds, by role, the mean square of each input channel."""
    stored: Tensors = {}
    peaks = {
        role: absmax(weight)
        for role, weight in weights.items()
        if (fmt := plan.layer(index, role).weight) and fmt.per == "fused"
    }
    for role, weight in weights.items():
        if (fmt := plan.layer(index, role).weight) is None:
            continue
        peak = None
        if fmt.per == "fused":
            peak = torch.stack([peaks[r] for r in fused_with(role) if r in peaks]).max()
        if fmt.searched:
            scale, zero_point = searched_scale(weight, fmt, (powers or {}).get(role)), None
            codes = encode(weight, scale, fmt)
        else:
            codes, scale, zero_point = quantize(weight, fmt, peak)
        stored |= {f"{role}.scale": scale, f"{role}.codes": codes}
        if zero_point is not None:
            stored[f"{role}.zero_point"] = zero_point
    return stored


def _input_powers(smoothed: Smoothed, statistics: Statistics, arch: Architecture) -> Tensors:
    return {
        role: input_power(seen) / smoothed.scales.get(site.name, 1.0) ** 2
        for site in arch.family.sites
        if (seen := statistics.sites.get(site.name)) and seen.tokens  # imported maxima have none
        for role in site.consumers
    }


def _gptq_site(
    site: Site, smoothed: Smoothed, nearest: Tensors, hessian: Tensor, plan: Plan, index: int
) -> Tensors:
    """Better codes for the scales in `nearest`. Layers of one format are rounded as one matrix."""
    formats = {role: plan.layer(index, role).weight for role in site.consumers}
    feedback = Feedback.of(hessian, smoothed.scales.get(site.name))
    stored: Tensors = {}
    for fmt in dict.fromkeys(filter(None, formats.values())):
        weights = {r: smoothed.tensors[f"{r}.weight"] for r in formats if formats[r] == fmt}
        scale = torch.cat([nearest[f"{r}.scale"].expand(len(w), -1) for r, w in weights.items()])
        zero_point = None
        if fmt.asymmetric:
            zero_point = torch.cat([nearest[f"{role}.zero_point"] for role in weights])
        codes = gptq_codes(list(weights.values()), scale, zero_point, fmt, feedback)
        stored |= {f"{role}.codes": part for role, part in zip(weights, codes, strict=True)}
    return stored


def _calibrated_scales(
    smoothed: Smoothed, statistics: Statistics, arch: Architecture, plan: Plan, index: int
) -> Tensors:
    """Smoothing kept the block's function, so the new ranges are the old ones over the scales."""
    stored = {}
    for site in arch.family.sites:
        for role in site.consumers:
            if (fmt := plan.layer(index, role).input) and fmt.per == "static":
                searched = plan.alpha is None and site.name in smoothed.alphas
                ranges = input_range(statistics.sites[site.name], fmt, searched)
                peak = (ranges / smoothed.scales.get(site.name, 1.0)).max()
                stored[f"{role}.input_scale"] = scale_for(peak, fmt.number).reshape(1)
    # Servers run a block's FP8 experts as one kernel, which takes the largest input scale.
    downs = stored.keys() & {f"expert{n}_down.input_scale" for n in range(arch.family.experts)}
    if downs and plan.feed_forward.input and plan.feed_forward.input.number == "fp8":
        largest = torch.stack([stored[name] for name in downs]).amax(0)
        stored |= {name: largest.clone() for name in sorted(downs)}
    if plan.kv_cache:
        assert statistics.k_absmax is not None and statistics.v_absmax is not None
        values = statistics.v_absmax.flatten()
        values = values if smoothed.v_scales is None else values / smoothed.v_scales
        peaks = {"k_scale": statistics.k_absmax.max(), "v_scale": values.max()}
        for name, peak in peaks.items():
            peak = torch.maximum(*peaks.values()) if plan.shared_kv_scale else peak
            stored[name] = scale_for(peak, plan.kv_cache).reshape(1)
    return stored
