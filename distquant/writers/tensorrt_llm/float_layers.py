"""`--keep-float` as `exclude_modules`."""

from dataclasses import replace

from distquant.config import Layout
from distquant.model.architecture import Architecture
from distquant.quant.keep_float import whole_groups
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm import names

# A list replaces the default, which spares these.
_TABLES = ("*lm_head", "*vocab_embedding", "*position_embedding")


def in_every_stage(plan: Plan, arch: Architecture, pp: int) -> Plan:
    """Stages number their layers from 0 and read one list, so they must spare the same ones."""
    depth = arch.blocks // pp
    layers = [
        f"{stage * depth + int(block) % depth}.{role}"
        for block, role in (layer.split(".") for layer in plan.float_layers)
        for stage in range(pp)
    ]
    return replace(plan, float_layers=whole_groups(layers, arch))


def exclude_modules(plan: Plan, arch: Architecture, layout: Layout) -> list[str] | None:
    """Exact names, since the step that fuses `fc` and `gate` takes no globs."""
    if not plan.float_layers:
        return None
    family, modules, weights = arch.family, [], []
    for block in range(arch.blocks // layout.pp):
        prefix = names.layer_prefix(arch, layout, block)
        for module, roles in names.linears(family).items():
            experts = names.experts_in(family, module)
            if f"{block}.{experts[0] if experts else ''}{roles[0]}" in plan.float_layers:
                modules.append(prefix + ("mlp" if experts else module))
                # The loader that rounds W8A16 matches this list against the names of tensors.
                weights += [f"{prefix}{module}.weight"] if plan.rounded_by_target else []
    routers = ["*router"] if family.experts else []
    return [*_TABLES, *routers, *dict.fromkeys(modules), *weights]
