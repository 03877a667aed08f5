"""`--max-kl`: saying where a model that is too far from the float one loses most, and what would
help."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from distquant.config import LayoutOptions, NumberOptions
from distquant.errors import UserError
from distquant.evaluation.scoring import Reference
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.plan import RECIPES, Plan
from distquant.store.run import Run
from distquant.store.scores import Score
from distquant.writers.request import Export, plan_export

_NAMED = 3
_UNRELATED = 1.0  # a drift at which the states are another rotation's, and so tell nothing
_ANY_SIZE = 1 << 60


def verdict(
    name: str,
    score: Score,
    max_kl: float | None,
    source: Source,
    export: Export | None = None,
    run: Run | None = None,
) -> str | None:
    """Say why a score fails, or return None. Another tool's checkpoint has no `export` or `run`."""
    if not score.fails(max_kl):
        return None
    lines = [f"{name} has a KL of {score.worst_kl:.4g}, over --max-kl {max_kl:g}."]
    worst = _worst_sites(score, source.arch) or _worst_blocks(score, source.arch)
    if worst:
        places = "; ".join(f"{module} ({why})" for module, why in worst.items())
        lines.append(f"It loses most at {places}.")
    if export is None or run is None:
        remedies = [_sparing(worst)] if worst else []
    else:
        remedies = _remedies(export, list(worst), source, run)
    if remedies:
        lines.append(f"Try quantizing with {'; or '.join(remedies)}.")
    return " ".join(lines)


def verdict_in_run(
    name: str, score: Score, max_kl: float | None, reference: Reference, scored: Export | Plan
) -> str | None:
    """Say why a run's export, or a plan that has none, fails the gate. Return None if it passes."""
    export = scored if isinstance(scored, Export) else Export("", scored, LayoutOptions())
    return verdict(name, score, max_kl, reference.source, export, reference.run)


def _sparing(modules: Iterable[str]) -> str:
    return shlex.join(word for module in modules for word in ("--keep-float", module))


def _remedies(export: Export, worst: list[str], source: Source, run: Run) -> list[str]:
    """List the flags that would help, and that the same command would take.

    Most keep the export's name, so they need --overwrite. That keeps the calibration.
    """
    plan = export.plan
    has_text = not (run.calibration and run.calibration.imported)
    remedies = []
    can_round_better = not (plan.is_float or plan.method.needs_gradients)
    if can_round_better and has_text and _takes(export, source, rounding="best"):
        remedies.append("--rounding best --overwrite (the export is no larger)")
    if worst and _takes(export, source, keep_float=tuple(worst)):
        remedies.append(f"{_sparing(worst)} --overwrite")
    if plan.max_size:
        remedies.append("a larger --max-size and --overwrite")
    elif has_text and _takes(export, source, promote_to="w8", max_size=_ANY_SIZE):
        remedies.append("--promote-to w8 and a --max-size")
    if plan.kv_cache:
        remedies.append("--kv-cache none --overwrite")
    if plan.head.weight:
        remedies.append("a target that leaves the head in float")
    return remedies


def _takes(export: Export, source: Source, **change: Any) -> bool:
    """Tell whether the export's target takes its recipe with these options too."""
    plan = export.plan
    weights = [fmt.weight for fmt in plan.formats if fmt.weight and fmt.weight.has_any_group_size]
    numbers = NumberOptions(
        recipe=plan.alias if plan.alias in RECIPES else plan.recipe,
        smooth=plan.smooth,
        group_size=(weights[0].group_size if weights else None) or GROUP_SIZE,
    )
    if numbers.recipe not in RECIPES:  # a plugin's, which this command has not loaded
        return False
    try:
        plan_export(export.target, replace(numbers, **change), export.layout, source)
    except UserError:
        return False
    return True


def _worst_sites(score: Score, arch: Architecture) -> dict[str, str]:
    """Rank the sites by their layers' error, where the run has statistics. Each is named by its
    first layer."""
    errors = []
    for index, found in enumerate(score.blocks):
        layout = arch.block(index)
        for site in layout.sites:
            diagnosis = found.get(site.name) or found.get(f"worst {site.title}")
            if diagnosis and diagnosis.error:
                module = layout.consumers(site)[0].module.partition(".*")[0]
                errors.append((diagnosis.error, arch.stored_name(index, module), site.title))
    worst = sorted(errors, reverse=True)[:_NAMED]
    return {module: f"{title}, {error:.1%} error" for error, module, title in worst}


def _worst_blocks(score: Score, arch: Architecture) -> dict[str, str]:
    """Rank the blocks by what each adds to the hidden states' distance from the float model's."""
    if not score.drifts or not score.drifts[0] < _UNRELATED:
        return {}
    added = enumerate(after - before for before, after in pairwise([0.0, *score.drifts]))
    worst = sorted(((more, index) for index, more in added if more > 0), reverse=True)[:_NAMED]
    names = [(arch.stored_name(index, "").rstrip("."), more) for more, index in worst]
    return {name: f"adds {more**0.5:.1%} error" for name, more in names[: arch.blocks - 1]}
