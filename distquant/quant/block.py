"""A quantized block, in a form that no target owns."""

from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from distquant.model.deferred import Deferred, LazyTensors, map_by_chunks, materialize
from distquant.model.layout import BlockLayout, Tensors, expert_names, layers_by_key
from distquant.model.source import Source
from distquant.quant.importance import importance_tensors
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import Plan
from distquant.quant.published import published_codes
from distquant.quant.ranges import input_range
from distquant.quant.rounder import Rounder
from distquant.quant.rounding import as_server_runs, scale_for, static_scale
from distquant.quant.smoothing import Smoothed
from distquant.quant.statistics import Statistics
from distquant.quant.weight import CODES, SCALES, Weight, empty_weight, has_codes


@dataclass(frozen=True)
class Block:
    """A block's tensors as files hold them, with a separate `Weight` for each expert.

    The tensors are views of the file or of a stack of experts, never copies.
    """

    weights: dict[str, Weight]  # by the layers' keys
    others: Tensors  # `attn_norm.weight`, `router.weight` and so on, and all that has no role
    k_scale: Tensor | None = None  # float32 [1]
    v_scale: Tensor | None = None

    @classmethod
    def of(cls, layout: BlockLayout, floats: Tensors, stored: Tensors | None = None) -> "Block":
        """Build a block from the source's `floats` and the tensors that a result has `stored`.

        A stored tensor replaces the float of the same name, and codes replace a weight.
        """
        others = layout.unstacked(floats) | (stored or {})
        weights = {
            key: Weight.taken_from(others, key) for key in layers_by_key(layout.linears.values())
        }
        k_scale = others.pop("k_scale", None)
        v_scale = others.pop("v_scale", None)
        return cls(weights, others, k_scale, v_scale)

    def floats(self) -> Tensors:
        """Return all the block's tensors by role, with each matrix dequantized."""
        tensors = dict(self.others)
        for key, weight in self.weights.items():
            tensors[f"{key}.weight"] = weight.floats()
            if weight.bias is not None:
                tensors[f"{key}.bias"] = weight.bias
        return tensors


def stack_experts(layout: BlockLayout, stored: Tensors, floats: LazyTensors) -> Tensors:
    """Return a result file's tensors with the experts' stacked, as a running block needs them.

    Each expert's tensors are removed from `stored`, to free their memory. A file may leave out the
    experts that smoothing didn't change, and those are taken from `floats`.
    """
    kinds = sorted({name.partition(".")[2] for name in stored})
    expert_roles = [role for role, linear in layout.linears.items() if linear.experts]
    stacks = {}
    for role in expert_roles:
        for kind in kinds:
            name = f"{role}.{kind}"
            keys = expert_names(name, layout.experts)
            if stored.keys().isdisjoint(keys):
                continue
            parts = []
            for number, key in enumerate(keys):
                if key in stored:
                    parts.append(stored.pop(key))
                else:
                    parts.append(materialize(floats[name][number : number + 1])[0].cpu())
            stacks[name] = torch.stack(parts)
    return stored | stacks


def with_codes(layout: BlockLayout, floats: LazyTensors, stored: Tensors) -> LazyTensors:
    """Return a block's `floats` with a result's `stored` tensors in their place.

    A quantized matrix stays in its codes, and is dequantized each time it is used.
    """
    device = next(iter(floats.values())).device
    tensors = floats | {name: tensor.to(device) for name, tensor in stored.items()}
    for role in layout.linears:
        if not has_codes(stored, role):
            continue
        names = [f"{role}.{kind}" for kind in (*CODES, *SCALES) if f"{role}.{kind}" in stored]
        parts = tuple(tensors.pop(name) for name in names)
        tensors[f"{role}.weight"] = Deferred(partial(_dequantize, role, names), parts)
    return tensors


def _dequantize(key: str, names: list[str], *parts: Tensor) -> Tensor:
    return Weight.taken_from(dict(zip(names, parts, strict=True)), key).floats()


def rounded_by_target(tensors: LazyTensors, layout: BlockLayout, plan: Plan, index: int) -> Tensors:
    """Return the codes and scales that a target which rounds by itself will give these weights."""
    return Rounder(Smoothed(tensors), layout, plan, index).to_nearest(None)


def planned_shapes(layout: BlockLayout, plan: Plan, index: int) -> Tensors:
    """Return meta tensors in the shapes of the codes and scales that `quantize_block` will give."""
    stored = Tensors()
    one_scale = torch.empty(1, device="meta")
    for linear in layout.linears.values():
        fmt = plan.layer(index, linear)
        if fmt.weight:
            rows, columns = linear.shape[-2:]
            weight = empty_weight(rows, columns, fmt.weight)
            for key in linear.keys:
                stored |= weight.to_tensors(key)
        if fmt.input and fmt.input.calibrated:
            for key in linear.keys:
                stored[f"{key}.input_scale"] = one_scale
    if plan.kv_cache and layout.attention:
        stored["k_scale"] = one_scale
        stored["v_scale"] = one_scale
    return stored


def quantize_block(
    smoothed: Smoothed,
    statistics: Statistics | None,
    source: Source,
    plan: Plan,
    index: int,
    hessians: Tensors | None = None,
) -> Tensors:
    """Quantize block `index`, and return the tensors to store, with the experts stacked.

    Any tensor that is not returned is the source's, unchanged. `hessians` are those of the block
    before smoothing, for each of `hessian_sites`.
    """
    # Statistics that are at hand for another plan's sake must not change this plan's result.
    if not plan.needs_statistics:
        statistics = None
    layout = source.arch.block(index)

    stored = _round_matrices(Rounder(smoothed, layout, plan, index), plan, statistics, hessians)
    stored |= stack_experts(layout, published_codes(source, plan, index), {})
    stored |= _changed_floats(smoothed, stored, source, plan, index)
    if statistics is not None:
        stored |= _input_scales(smoothed, statistics, layout, plan, index)
        stored |= _cache_scales(smoothed, statistics, plan)
        if plan.stores_importance:
            stored |= importance_tensors(statistics)
    return stored


def _round_matrices(
    rounder: Rounder, plan: Plan, statistics: Statistics | None, hessians: Tensors | None
) -> Tensors:
    if not plan.method.needs_text:
        return {} if plan.rounded_by_target else rounder.to_nearest(statistics)
    assert statistics is not None
    assert hessians is not None or not plan.method.needs_hessians
    if plan.added_method:
        return rounder.by_added_method(hessians or {}, statistics)
    return rounder.with_feedback(hessians or {}, statistics)


def _changed_floats(
    smoothed: Smoothed, codes: Tensors, source: Source, plan: Plan, index: int
) -> Tensors:
    """Return the tensors that smoothing changed and that got no codes, in the type they ship in."""
    layout = source.arch.block(index)
    floats = {}
    for name, original_dtype in sorted(smoothed.changed.items()):
        role, kind = name.split(".")
        tensor = smoothed.tensors[name]
        if kind == "smoother":
            floats[name] = materialize(tensor)
            continue
        if kind == "weight" and has_codes(codes, role):
            continue

        # A tensor that the source keeps in a type of its own stays in that type.
        checkpoint_name = f"{source.arch.family.blocks}.{index}.{layout.norms.get(role)}.{kind}"
        keeps_dtype = (
            original_dtype not in (None, source.dtype) or checkpoint_name in source.float32
        )
        dtype = original_dtype if keeps_dtype else source.in_type(plan.dtype).dtype
        shape = layout.linears[role].shape if role in layout.linears else ()
        floats[name] = map_by_chunks(methodcaller("to", dtype), tensor, shape)
    return floats


def _input_scales(
    smoothed: Smoothed, statistics: Statistics, layout: BlockLayout, plan: Plan, index: int
) -> Tensors:
    """Return the static input scale of each layer that needs one.

    Smoothing kept the block's function, so the new ranges are the old ones over its scales.
    """
    stored = {}
    for site in layout.sites:
        alpha_was_searched = plan.alpha is None and layout.site_keys(site)[0] in smoothed.alphas
        for linear in layout.consumers(site):
            fmt = plan.layer(index, linear).input
            if fmt is None or not fmt.calibrated:
                continue
            is_attention_output = site.sharing is not None
            ranges = input_range(
                statistics.sites[site.name], fmt, alpha_was_searched, is_attention_output
            )
            smoothed_ranges = ranges / smoothed.scales.get(site.name, 1.0)
            peak = as_server_runs(smoothed_ranges.amax(-1), fmt)
            scale = static_scale(peak, fmt).expand(*linear.shape[:-2], 1)
            stored[f"{linear.role}.input_scale"] = scale.contiguous()
    return stored


def _cache_scales(smoothed: Smoothed, statistics: Statistics, plan: Plan) -> Tensors:
    """Return the scales of a quantized KV cache. A hybrid model's block may have no attention."""
    if not plan.kv_cache or statistics.k_absmax is None or statistics.v_absmax is None:
        return {}
    v_ranges = statistics.v_absmax.flatten()
    if smoothed.v_scales is not None:
        v_ranges = v_ranges / smoothed.v_scales

    k_peak = statistics.k_absmax.max()
    v_peak = v_ranges.max()
    if plan.shared_kv_scale:
        k_peak = v_peak = torch.maximum(k_peak, v_peak)
    number = NUMBERS[plan.kv_cache]
    return {
        "k_scale": scale_for(k_peak, number).reshape(1),
        "v_scale": scale_for(v_peak, number).reshape(1),
    }
