"""gpt-oss's published layout, the only one in which its loaders take quantized experts.

Each block's experts are MXFP4 stacks, with codes named `_blocks` and scales named `_scales`. Every
other layer is in float.
"""

from dataclasses import replace
from typing import Any

from distquant.base.tensorfile import NamedTensors
from distquant.model.architecture import Architecture
from distquant.model.formats.stacks import join_stack
from distquant.model.layout import ExpertsForm, Tensors
from distquant.quant.formats import MXFP4_WEIGHTS
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Plan

# A group is 32 codes of 4 bits.
_BYTES_IN_A_GROUP = 16


def has_mxfp4_stacks(plan: Plan, arch: Architecture) -> bool:
    """Return whether this is a gpt-oss whose plan is written in the published layout."""
    if arch.model_type != "gpt_oss" or plan.kv_cache or plan.mix:
        return False
    formats = {plan.layer(index, linear) for index, linear in arch.linears() if linear.experts}
    return formats == {MXFP4_WEIGHTS}


def with_only_experts(plan: Plan, arch: Architecture) -> Plan:
    """Return the plan with every layer but the experts left in float."""
    float_layers: list[str] = []
    for group in all_groups(arch):
        if not group.linears[0].experts:
            float_layers += group.layers
    return replace(plan, float_layers=tuple(float_layers))


def stack_labels(arch: Architecture) -> dict[str, Any]:
    """Return the `quantization_config` of the published layout."""
    every_block = f"{arch.family.blocks}.*"
    float_modules = [
        f"{every_block}.self_attn",
        f"{every_block}.mlp.router",
        arch.family.outer["embedding"],
        arch.family.outer["head"],
    ]
    return {"quant_method": "mxfp4", "modules_to_not_convert": float_modules}


def mxfp4_stacks(tensors: Tensors, form: ExpertsForm) -> NamedTensors:
    """Take a block's packed experts out of `tensors`, and yield them as chunks of their stacks.

    Each chunk is one expert: [1, out, groups, 16] of codes, or [1, out, groups] of scales. Names
    are relative to the block.
    """
    for parameter, layers in form.parameters.items():
        name = f"{form.module}.{parameter}"
        for codes in join_stack(tensors, form, layers, "weight_packed", transposed=False):
            yield f"{name}_blocks", codes.unflatten(-1, (-1, _BYTES_IN_A_GROUP))
        for scales in join_stack(tensors, form, layers, "weight_scale", transposed=False):
            yield f"{name}_scales", scales
