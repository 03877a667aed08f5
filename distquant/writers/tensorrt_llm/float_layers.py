"""`--keep-float` as `exclude_modules`."""

from dataclasses import replace

from distquant.config import LayoutOptions
from distquant.model.architecture import Architecture
from distquant.quant.layer_groups import whole_groups
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm import names

# Our list replaces TensorRT-LLM's default one, so it must spare these tables too.
_TABLES = ("*lm_head", "*vocab_embedding", "*position_embedding")


def in_every_stage(plan: Plan, arch: Architecture, pp: int) -> Plan:
    """Stages number their layers from 0 and read one list, so they must spare the same ones."""
    depth = arch.blocks // pp
    layers = [
        f"{stage * depth + block % depth}.{linear.keys[0]}"
        for block, linear in arch.linears()
        if plan.spares(block, linear)
        for stage in range(pp)
    ]
    return replace(plan, float_layers=whole_groups(layers, arch))


def spares_any(plan: Plan, arch: Architecture, role: str) -> bool:
    return any(linear.role == role and plan.spares(i, linear) for i, linear in arch.linears())


def exclude_modules(plan: Plan, arch: Architecture, layout: LayoutOptions) -> list[str] | None:
    """Layers go by exact names, since the step that fuses `fc` and `gate` takes no globs."""
    if not plan.float_layers:
        return None
    modules, weights = [], []
    for block in range(arch.blocks // layout.pp):
        prefix = names.layer_prefix(arch, layout, block)
        for module, (linear, *_) in names.linears(arch).items():
            if plan.spares(block, linear):
                modules.append(prefix + ("mlp" if linear.experts else module))
                # The loader that rounds W8A16 matches this list against the names of tensors.
                weights += [f"{prefix}{module}.weight"] if plan.rounded_by_target else []
    routers = ["*router"] if arch.experts else []
    return [*_TABLES, *routers, *dict.fromkeys(modules), *weights]
