"""The layers of `--keep-float`, as the `exclude_modules` list of TensorRT-LLM's config."""

from dataclasses import replace

from distquant.config import LayoutOptions
from distquant.model.architecture import Architecture
from distquant.quant.layer_groups import with_fused_layers
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm import names

# Our list replaces TensorRT-LLM's default one, so it must name these tables too.
_TABLES = ("*lm_head", "*vocab_embedding", "*position_embedding")


def same_in_every_stage(plan: Plan, arch: Architecture, pp: int) -> Plan:
    """Return the plan with each float layer repeated at the same place in every pipeline stage.

    The `pp` stages all number their blocks from 0, and all read one list of float layers.
    """
    blocks_per_stage = arch.blocks // pp
    layers = []
    for block, linear in arch.linears():
        if plan.spares(block, linear):
            for twin in range(block % blocks_per_stage, arch.blocks, blocks_per_stage):
                layers.append(f"{twin}.{linear.keys[0]}")
    return replace(plan, float_layers=with_fused_layers(layers, arch))


def keeps_any_in_float(plan: Plan, arch: Architecture, role: str) -> bool:
    """Return whether the plan keeps the layer of this role in float in at least one block."""
    return any(
        linear.role == role and plan.spares(block, linear) for block, linear in arch.linears()
    )


def exclude_modules(plan: Plan, arch: Architecture, layout: LayoutOptions) -> list[str] | None:
    """Return the modules that TensorRT-LLM must leave in float, or None for its default list.

    Layers go by their exact names, since its step that fuses `fc` and `gate` takes no globs.
    """
    if not plan.float_layers:
        return None

    modules = []
    weights = []
    for block in range(arch.blocks // layout.pp):
        prefix = names.layer_prefix(arch, layout, block)
        for module, linears in names.linear_modules(arch).items():
            if not plan.spares(block, linears[0]):
                continue
            # A block's experts are excluded together, as its whole `mlp`.
            modules.append(prefix + ("mlp" if linears[0].experts else module))
            # The loader that rounds W8A16 matches this list against the names of tensors.
            if plan.rounded_by_target:
                weights.append(f"{prefix}{module}.weight")

    routers = ["*router"] if arch.experts else []
    distinct_modules = dict.fromkeys(modules)
    return [*_TABLES, *routers, *distinct_modules, *weights]
