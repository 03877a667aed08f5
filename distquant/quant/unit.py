"""A quantized block, in a form that no target owns."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distquant.model.architecture import Architecture, Tensors
from distquant.quant.plan import FUSED_GROUPS, Plan
from distquant.quant.ranges import input_range
from distquant.quant.rounding import absmax, decode, quantize, scale_for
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
    norms: Tensors  # `attn_norm.weight` and so on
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


def quantize_block(
    smoothed: Smoothed,
    statistics: Statistics | None,
    arch: Architecture,
    plan: Plan,
    index: int,
    dtype: torch.dtype,
) -> Tensors:
    """The tensors to store. What is absent from them is the source's, unchanged."""
    tensors, stored = smoothed.tensors, {}
    if not plan.rounded_by_target:
        weights = {role: tensors[f"{role}.weight"] for role in arch.family.roles}
        stored = _round_weights(weights, plan, index)
    for name in sorted(smoothed.changed):
        role, kind = name.split(".")
        if kind == "smoother":
            stored[name] = tensors[name]
        elif not (kind == "weight" and f"{role}.codes" in stored):
            stored[name] = tensors[name].to(dtype)
    if statistics is not None:
        stored |= _calibrated_scales(smoothed, statistics, arch, plan, index)
    return stored


def _round_weights(weights: Tensors, plan: Plan, index: int) -> Tensors:
    stored = {}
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
            group = next((roles for roles in FUSED_GROUPS if role in roles), (role,))
            peak = torch.stack([peaks[member] for member in group if member in peaks]).max()
        codes, scale, zero_point = quantize(weight, fmt, peak)
        stored |= {f"{role}.scale": scale, f"{role}.codes": codes}
        if zero_point is not None:
            stored[f"{role}.zero_point"] = zero_point
    return stored


def _calibrated_scales(
    smoothed: Smoothed, statistics: Statistics, arch: Architecture, plan: Plan, index: int
) -> Tensors:
    """Smoothing kept the block's function, so the new ranges are the old ones over the scales."""
    stored = {}
    for site in arch.family.sites:
        for role in site.consumers:
            if (fmt := plan.layer(index, role).input) and fmt.per == "static":
                ranges = input_range(statistics.sites[site.name], fmt, plan)
                peak = (ranges / smoothed.scales.get(site.name, 1.0)).max()
                stored[f"{role}.input_scale"] = scale_for(peak, fmt.number).reshape(1)
    if plan.kv_cache:
        assert statistics.k_absmax is not None and statistics.v_absmax is not None
        values = statistics.v_absmax.flatten()
        values = values if smoothed.v_scales is None else values / smoothed.v_scales
        peaks = {"k_scale": statistics.k_absmax.max(), "v_scale": values.max()}
        for name, peak in peaks.items():
            peak = torch.maximum(*peaks.values()) if plan.shared_kv_scale else peak
            stored[name] = scale_for(peak, plan.kv_cache).reshape(1)
    return stored
