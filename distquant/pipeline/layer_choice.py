"""Choosing layers by their measured costs, for `--keep-float auto:N` and `--max-size`."""

import logging
from dataclasses import replace

from distquant.base.files import read_json
from distquant.base.paths import CALIBRATION
from distquant.engine.jobs.costs import Costs, measure_costs
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.pipeline.budget import spend_budget
from distquant.pipeline.type_budget import choose_types
from distquant.quant.layer_groups import FusedGroup, all_groups, module_names, quantized_groups
from distquant.quant.plan import Plan
from distquant.store.calibration import Calibration
from distquant.store.run import Run, content_digest
from distquant.writers.request import (
    CheckedRequest,
    SizeBudget,
    SpareCostliest,
    TypeBudget,
    resolve,
)

log = logging.getLogger(__name__)

_MOST_MODULES_LISTED = 3  # A group with more, as experts have, is shown by its first module.


def choose_layers(
    requests: list[CheckedRequest],
    run: Run,
    source: Source,
    calibration: Calibration | None,
    workers: Supervisor,
) -> list[Plan | UserError]:
    """Return each request's final plan, or the reason why its target refuses the chosen layers.

    One backward pass measures all the costs that the run lacks.
    """
    costs: dict[Plan, Costs] = {}
    # This maps a budget's plan to the same plan with no size limit.
    all_promoted: dict[Plan, Plan] = {}
    to_measure: list[Plan] = []
    for checked in requests:
        if isinstance(checked.request.choice, SizeBudget):
            promoted = resolve(checked.request, source, checked.candidates(source.arch))
            all_promoted[checked.plan] = promoted
            to_measure += [checked.plan, promoted]
        elif isinstance(checked.request.choice, TypeBudget):
            to_measure.append(checked.plan)
        elif isinstance(checked.request.choice, SpareCostliest):
            earlier_scores = _scores_from_earlier_release(run, checked.plan, source.arch)
            if earlier_scores is None:
                to_measure.append(checked.plan)
            else:
                costs[checked.plan] = earlier_scores

    if to_measure:
        assert calibration is not None
        measured = measure_costs(run, source, calibration, to_measure, workers)
        costs.update(zip(to_measure, measured, strict=True))

    outcomes: list[Plan | UserError] = []
    for checked in requests:
        choice = checked.request.choice
        try:
            if isinstance(choice, SizeBudget):
                outcomes.append(spend_budget(checked, all_promoted[checked.plan], costs, source))
            elif isinstance(choice, TypeBudget):
                outcomes.append(choose_types(checked, costs[checked.plan], source))
            elif isinstance(choice, SpareCostliest):
                outcomes.append(_spare_costliest(checked, choice, costs[checked.plan], source))
            else:
                outcomes.append(checked.plan)
        except UserError as refusal:
            outcomes.append(refusal)
    return outcomes


def costliest_groups(plan: Plan, arch: Architecture, costs: Costs, count: int) -> list[FusedGroup]:
    """Return the `count` groups that the plan quantizes at the greatest cost, costliest first."""
    ranked = sorted(quantized_groups(plan, arch), key=lambda group: -costs[group.key])
    return ranked[:count]


def _spare_costliest(
    checked: CheckedRequest, choice: SpareCostliest, costs: Costs, source: Source
) -> Plan:
    """Return the request's plan with its costliest groups in float, and log which they are."""
    chosen = costliest_groups(checked.plan, source.arch, costs, choice.count)

    modules_by_layer = module_names(source.arch)
    descriptions = []
    for group in chosen:
        modules = list(dict.fromkeys(modules_by_layer[layer] for layer in group.layers))
        if len(modules) > _MOST_MODULES_LISTED:
            modules = [modules[0], f"{len(modules) - 1} more"]
        descriptions.append(" + ".join(modules))
    log.info("%s keeps in float, costliest first: %s", checked.plan.recipe, ", ".join(descriptions))

    return resolve(checked.request, source, chosen)


def _scores_from_earlier_release(run: Run, plan: Plan, arch: Architecture) -> Costs | None:
    """Return the scores that an earlier release stored for `auto:N`, if the run has them intact.

    They are in other units than costs, and may rank the groups differently. The run's results and
    exports were chosen by them, so they go on serving until its statistics are discarded.
    """
    scored_plan = replace(
        plan.to_nearest(),
        float_layers=(),
        rounded_by_target=False,
        kv_cache=None,
        shared_kv_scale=False,
    )
    name = f"{CALIBRATION}/harm-{plan.recipe}-{content_digest(scored_plan.to_json())[:8]}.json"
    run.forget_damaged([name])
    if name not in run.files:
        return None

    scores = read_json(run.folder / name)  # These go by the name of each group's first matrix.
    return {group.key: scores.get(group.layers[0], 0.0) for group in all_groups(arch)}
