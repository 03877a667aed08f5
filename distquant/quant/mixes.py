"""`--layers PATTERN=RECIPE`: turning patterns into the parts of a plan that mixes recipes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.formats import FLOAT
from distquant.quant.layer_groups import FusedGroup, all_groups, groups_holding, matching_layers
from distquant.quant.plan import Part, Plan


class Assignment(NamedTuple):
    """One value of --layers: the layers that match `pattern` get `recipe`."""

    pattern: str
    recipe: str


def parse_assignments(settings: Iterable[str]) -> tuple[Assignment, ...]:
    """Split each `PATTERN=RECIPE` at its last equals sign."""
    assignments = []
    for setting in settings:
        pattern, _, recipe = setting.rpartition("=")
        assignments.append(Assignment(pattern, recipe))
    return tuple(assignments)


def mixed_plan(
    base: Plan,
    assignments: Sequence[Assignment],
    arch: Architecture,
    plan_for_recipe: Callable[[str], Plan],
) -> Plan:
    """Return the plan in which the assigned layers have their recipes, and all others `base`'s.

    The `float_layers` of `base` stay in float, whatever is assigned to them. `plan_for_recipe`
    gives a recipe's plan under the job's other options.
    """
    recipe_by_group = _assigned_recipes(assignments, arch)
    plans = {recipe: plan_for_recipe(recipe) for _, recipe in assignments}
    spared = set(groups_holding(base.float_layers, arch))
    default = replace(base, float_layers=())

    float_layers: list[str] = []
    groups_by_plan: dict[Plan, list[FusedGroup]] = {default: []}
    for group in all_groups(arch):
        plan = plans[recipe_by_group[group]] if group in recipe_by_group else default
        if group in spared or plan.is_float:
            float_layers += group.layers
        else:
            groups_by_plan.setdefault(plan, []).append(group)

    used_plans = [plan for plan, groups in groups_by_plan.items() if groups]
    if not used_plans:
        raise UserError("--layers leaves every layer in float. Narrow it, or use --recipe float.")

    # The first recipe that quantizes any layer is the main one, so --recipe may be `float`.
    main_plan, *other_plans = used_plans
    alphas = [plan.alpha for plan in used_plans if plan.alpha is not None]
    return replace(
        main_plan,
        mix=tuple(part_in_recipe(plan, groups_by_plan[plan]) for plan in other_plans),
        alpha=alphas[0] if alphas else None,
        float_layers=tuple(float_layers),
    )


def part_in_recipe(recipe_plan: Plan, groups: Iterable[FusedGroup]) -> Part:
    """Return the part of a mix that gives these groups the recipe of `recipe_plan`."""
    smooth = "none" if recipe_plan.attention == FLOAT else recipe_plan.smooth
    layers = tuple(name for group in groups for name in group.names)
    return Part(recipe_plan.name, recipe_plan.attention, smooth, layers)


def _assigned_recipes(
    assignments: Sequence[Assignment], arch: Architecture
) -> dict[FusedGroup, str]:
    """Map each matched group to the recipe of the last pattern that matches it.

    Refuse a pattern that later ones leave with no group.
    """
    winners: dict[FusedGroup, Assignment] = {}
    for assignment in assignments:
        layers = matching_layers(assignment.pattern, arch, "--layers")
        for group in groups_holding(layers, arch):
            winners[group] = assignment

    for assignment in assignments:
        if assignment not in winners.values():
            raise UserError(
                f"--layers {assignment.pattern}={assignment.recipe} has no effect: a later pattern "
                "takes all its layers, with those that servers fuse them with. Put the narrower "
                "pattern last."
            )
    return {group: assignment.recipe for group, assignment in winners.items()}
