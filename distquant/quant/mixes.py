"""`--layers PATTERN=RECIPE`: from patterns to the parts of a plan that mixes recipes."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.formats import FLOAT
from distquant.quant.layer_groups import Group, all_groups, groups_of, matching_layers
from distquant.quant.plan import Part, Plan


def assignments(settings: Iterable[str]) -> list[tuple[str, str]]:
    """Each pattern with its recipe."""
    pairs = (setting.rpartition("=") for setting in settings)
    return [(pattern, recipe) for pattern, _, recipe in pairs]


def mixed(
    plan: Plan, settings: Iterable[str], arch: Architecture, plan_of: Callable[[str], Plan]
) -> Plan:
    """`plan_of` gives a recipe's plan under the job's other options. A later pattern wins."""
    pairs = assignments(settings)
    if not pairs:
        return plan
    chosen: dict[Group, tuple[str, str]] = {}
    for pair in pairs:
        chosen |= dict.fromkeys(groups_of(matching_layers(pair[0], arch, "--layers"), arch), pair)
    if lost := next((pair for pair in pairs if pair not in chosen.values()), None):
        raise UserError(
            f"--layers {'='.join(lost)} has no effect: a later pattern takes all its layers, with "
            "those that servers fuse them with. Put the narrower pattern last."
        )
    plans = {recipe: plan_of(recipe) for _, recipe in pairs}
    spared = groups_of(plan.float_layers, arch)
    shares: dict[Plan, list[Group]] = {replace(plan, float_layers=()): []}
    for group in all_groups(arch):
        own = plans[chosen[group][1]] if group in chosen else next(iter(shares))
        shares.setdefault(plan_of("float") if group in spared else own, []).append(group)
    floats = {group for own, groups in shares.items() if own.is_float for group in groups}
    # The first recipe that quantizes any layer is the plan's own, so `float` can be the start.
    used = [(own, groups) for own, groups in shares.items() if groups and not own.is_float]
    if not used:
        raise UserError("--layers leaves every layer in float. Narrow it, or use --recipe float.")
    (first, _), *others = used
    return replace(
        first,
        mix=tuple(part_of(own, groups) for own, groups in others),
        alpha=next((own.alpha for own, _ in used if own.alpha is not None), None),
        float_layers=tuple(name for g in all_groups(arch) if g in floats for name in g.layers),
    )


def part_of(plan: Plan, groups: Iterable[Group]) -> Part:
    """These groups in the recipe of `plan`."""
    smooth = "none" if plan.attention == FLOAT else plan.smooth
    return Part(plan.name, plan.attention, smooth, tuple(n for g in groups for n in g.names))
