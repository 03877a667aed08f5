"""The gate: saying why a model fails it, where it loses most, and what would help."""

import logging
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from distquant.config import LayoutOptions
from distquant.engine.jobs.costs import Costs, estimate_costs
from distquant.errors import UserError
from distquant.evaluation.scoring import Reference
from distquant.evaluation.suite import Test
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.pipeline.layer_choice import costliest_groups
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.plan import RECIPES, Plan
from distquant.store.calibration import stored_calibration
from distquant.store.scores import Score
from distquant.writers.request import Export, Request, SizeBudget, check_request

log = logging.getLogger(__name__)

_PLACES_NAMED = 3
_LATE_GROWTH = 1.5  # A KL that grows more than this along a window is worth a sentence.
# Hidden states that are this far from the float model's after one block are in another rotation,
# so their distance says nothing about error.
_UNRELATED_DRIFT = 1.0
_UNLIMITED_W8 = SizeBudget("w8", max_size=1 << 60)

# This maps a module's name, as --keep-float takes it, to a few words on how much is lost there.
Losses = dict[str, str]


def verdict(name: str, scores: Sequence[Score], tests: list[Test], source: Source) -> str | None:
    """Say why a third-party checkpoint fails the gate, or return None if it passes every test."""
    failures = _describe_failures(name, scores, tests)
    if not failures:
        return None
    losses = _worst_blocks(scores[0], source.arch)
    remedies = [_keep_float_flags(losses)] if losses else []
    return _with_advice(failures, losses, remedies)


def verdict_in_run(
    name: str,
    scores: Sequence[Score],
    tests: list[Test],
    reference: Reference,
    scored: Export | Plan,
) -> str | None:
    """Say why a run's export, or a plan that has none, fails the gate. Return None if it passes.

    Finding the layers that lose most takes the reference's workers a short backward pass.
    """
    failures = _describe_failures(name, scores, tests)
    if not failures:
        return None
    run = reference.run
    assert run is not None
    arch = reference.source.arch
    plan = scored.plan if isinstance(scored, Export) else scored
    has_only_maxima = run.calibration is not None and run.calibration.imported

    costs = _costs_if_measurable(plan, reference)
    losses = _worst_groups(plan, costs, arch) if costs else _worst_blocks(scores[0], arch)
    remedies = _remedies(scored, list(losses), reference.source, has_only_maxima)
    return _with_advice(failures, losses, remedies)


def _describe_failures(name: str, scores: Sequence[Score], tests: list[Test]) -> list[str]:
    """Return a sentence for each limit that a model is beyond, and for a KL that grows late."""
    sentences = []
    for score, test in zip(scores, tests, strict=True):
        failures = score.failures(test.limits)
        place = f"On {score.test}, " if len(tests) > 1 and not score.tasks else ""
        sentences += [f"{place}{name} has {failure}." for failure in failures]

        if failures and score.kl_by_position:
            by_position = list(score.kl_by_position.items())
            first_range, first_kl = by_position[0]
            last_range, last_kl = by_position[-1]
            if last_kl > _LATE_GROWTH * first_kl:
                sentences.append(
                    f"Its KL grows from {first_kl:.4g} at positions {first_range} to "
                    f"{last_kl:.4g} at {last_range}."
                )
    return sentences


def _with_advice(failures: list[str], losses: Losses, remedies: list[str]) -> str:
    sentences = list(failures)
    if losses:
        places = "; ".join(f"{module} ({amount})" for module, amount in losses.items())
        sentences.append(f"It loses most at {places}.")
    if remedies:
        sentences.append(f"Try quantizing with {'; or '.join(remedies)}.")
    return " ".join(sentences)


def _costs_if_measurable(plan: Plan, reference: Reference) -> Costs | None:
    """Estimate the costs of a plan's fused groups, or return None if the run has no text for it."""
    run = reference.run
    assert run is not None
    if plan.is_float or run.calibration is None or run.calibration.imported:
        return None
    try:
        calibration = stored_calibration(run, reference.source, [])
        return estimate_costs(run, reference.source, calibration, plan, reference.workers)
    except UserError as error:  # The verdict must not be lost for the sake of its advice.
        log.warning("The layers' costs can't be measured, so the gate names blocks. %s", error)
        return None


def _worst_groups(plan: Plan, costs: Costs, arch: Architecture) -> Losses:
    """Return the fused groups that cause most KL. Each is named by its first layer."""
    total = sum(costs.values())
    losses = {}
    for group in costliest_groups(plan, arch, costs, _PLACES_NAMED):
        cost = costs[group.key]
        if cost > 0:
            module = group.linears[0].module.partition(".*")[0]  # Experts are named all together.
            losses[arch.stored_name(group.block, module)] = f"{cost / total:.0%} of the layers' KL"
    return losses


def _worst_blocks(score: Score, arch: Architecture) -> Losses:
    """Return the blocks that add most to the hidden states' distance from the float model's.

    This needs only the score, so it serves where costs can't be measured. It never names every
    block, since sparing them all would quantize nothing.
    """
    if not score.drifts or not score.drifts[0] < _UNRELATED_DRIFT:
        return {}

    increases = []
    for block, (before, after) in enumerate(pairwise([0.0, *score.drifts])):
        if after > before:
            increases.append((after - before, block))
    increases.sort(reverse=True)

    losses = {}
    for squared_error, block in increases[: min(_PLACES_NAMED, arch.blocks - 1)]:
        module = arch.stored_name(block, "").rstrip(".")
        losses[module] = f"adds {squared_error**0.5:.1%} error"
    return losses


def _keep_float_flags(modules: Iterable[str]) -> str:
    """Return the flags that keep these modules in float, quoted for a shell."""
    return " ".join(shlex.join(["--keep-float", module]) for module in modules)


def _remedies(
    scored: Export | Plan, worst_modules: list[str], source: Source, has_only_maxima: bool
) -> list[str]:
    """List the flags that would lower the KL, and that the same command would accept.

    Most of those flags leave the export's name unchanged, so they need --overwrite, which doesn't
    discard the calibration.
    """
    plan = scored.plan if isinstance(scored, Export) else scored
    request = _equivalent_request(scored)

    def accepts(**changes: Any) -> bool:
        if request is None:
            return False
        try:
            check_request(replace(request, **changes), source)
        except UserError:
            return False
        return True

    remedies = []
    can_round_better = not (plan.is_float or plan.method.needs_gradients or has_only_maxima)
    if can_round_better and accepts(rounding="best"):
        remedies.append("--rounding best --overwrite (the export is no larger)")
    if worst_modules and accepts(keep_float=tuple(worst_modules)):
        remedies.append(f"{_keep_float_flags(worst_modules)} --overwrite")
    if plan.attention.ggml_type and not plan.max_size:
        remedies.append("a wider recipe, or --export gguf with a --max-size")
    elif plan.max_size:
        remedies.append("a larger --max-size and --overwrite")
    elif not has_only_maxima and accepts(choice=_UNLIMITED_W8):
        remedies.append("--promote-to w8 and a --max-size")
    if plan.kv_cache:
        remedies.append("--kv-cache none --overwrite")
    if plan.head_recipe:
        remedies.append("--head float --overwrite")
    elif plan.head.weight and not plan.head.ggml_type:
        remedies.append("a target that leaves the head in float")
    return remedies


def _equivalent_request(scored: Export | Plan) -> Request | None:
    """Return a request for the same target, recipe, smoothing and group size as was scored.

    It serves to test which remedies would be accepted. Return None if the recipe is a plugin's,
    which this command has not loaded.
    """
    plan = scored.plan if isinstance(scored, Export) else scored
    recipe = plan.alias if plan.alias in RECIPES else plan.recipe
    if recipe is None or recipe not in RECIPES:
        return None

    group_size = GROUP_SIZE
    for layer in plan.formats:
        if layer.weight and layer.weight.follows_group_size_option and layer.weight.group_size:
            group_size = layer.weight.group_size
            break

    request = Request(
        target=None,
        layout=LayoutOptions(),
        recipe=recipe,
        smooth=plan.smooth,
        group_size=group_size,
    )
    if isinstance(scored, Export):
        request = replace(request, target=scored.target, layout=scored.layout)
    return request
