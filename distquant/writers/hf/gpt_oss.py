"""gpt-oss's own layout, the only one in which its loaders take quantized experts: MXFP4 stacks
named `_blocks` and `_scales`, with every other layer in float."""

from dataclasses import replace
from typing import Any

from distquant.base.tensorfile import NamedTensors
from distquant.model.architecture import Architecture
from distquant.model.formats.stacks import put_together
from distquant.model.layout import ExpertsForm, Tensors
from distquant.quant.formats import MXFP4_WEIGHTS
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Plan

_BYTES_IN_A_GROUP = 16


def has_mxfp4_stacks(plan: Plan, arch: Architecture) -> bool:
    if arch.model_type != "gpt_oss" or plan.kv_cache or plan.mix:
        return False
    formats = {plan.layer(index, linear) for index, linear in arch.linears() if linear.experts}
    return formats == {MXFP4_WEIGHTS}


def with_only_experts(plan: Plan, arch: Architecture) -> Plan:
    dense = (group for group in all_groups(arch) if not group.linears[0].experts)
    return replace(plan, float_layers=tuple(name for group in dense for name in group.layers))


def stack_labels(arch: Architecture) -> dict[str, Any]:
    blocks, outer = f"{arch.family.blocks}.*", arch.family.outer
    floats = [f"{blocks}.self_attn", f"{blocks}.mlp.router", outer["embedding"], outer["head"]]
    return {"quant_method": "mxfp4", "modules_to_not_convert": floats}


def mxfp4_stacks(tensors: Tensors, form: ExpertsForm) -> NamedTensors:
    """From a block's root, an expert at a time. It takes their matrices out of `tensors`."""
    for parameter, layers in form.parameters.items():
        name = f"{form.module}.{parameter}"
        for codes in put_together(tensors, form, layers, "weight_packed", False):
            yield f"{name}_blocks", codes.unflatten(-1, (-1, _BYTES_IN_A_GROUP))
        for scales in put_together(tensors, form, layers, "weight_scale", False):
            yield f"{name}_scales", scales
