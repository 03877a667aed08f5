"""`--max-kl`: saying where a result that is too far from the float model loses most, and what
would help."""

import shlex
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypeVar

from distquant.engine.jobs.scoring import Scored
from distquant.errors import GateFailed
from distquant.model.architecture import Architecture
from distquant.quant.plan import Plan

T = TypeVar("T")
_NAMED = 3
_UNRELATED = 1.0  # a drift at which the states are another rotation's, and so tell nothing


def passed(result: T, scores: Iterable[Any]) -> T:
    """`result`, unless any of these scores has failed its gate."""
    if failures := [each.gate for each in scores if each.gate]:
        raise GateFailed("\n".join(failures), result)
    return result


def verdict(
    name: str, scored: Scored, max_kl: float | None, arch: Architecture, plan: Plan | None
) -> str | None:
    """None if it passes. `plan` is None for another tool's checkpoint."""
    if not (max_kl and scored.figures and scored.figures.kl > max_kl):
        return None
    lines = [f"{name} has a KL of {scored.figures.kl:.4g}, over --max-kl {max_kl:g}."]
    worst = _worst_sites(scored, arch) or _worst_blocks(scored, arch)
    if worst:
        lines.append(f"It loses most at {'; '.join(f'{n} ({why})' for n, why in worst.items())}.")
    sparing = shlex.join(word for module in worst for word in ("--keep-float", module))
    remedies = [sparing] * bool(worst)
    if plan and not plan.is_float and not (plan.method.needs_gradients or plan.rounded_by_target):
        remedies.insert(0, "--rounding best, which adds no byte")
    if plan and any(fmt.bits < 8 for fmt in plan.formats):
        remedies.append("--promote-to w8 with a --max-size")
    if plan and (plan.head.weight or plan.kv_cache):
        remedies.append(
            "no --kv-cache" if plan.kv_cache else "a target that leaves the head in float"
        )
    return " ".join([*lines, *[f"Try quantizing with {'; or '.join(remedies)}."] * bool(remedies)])


def _worst_sites(scored: Scored, arch: Architecture) -> dict[str, str]:
    """Where the run has statistics: by the error of the site's layers. Each by its first one."""
    errors = []
    for index, found in enumerate(scored.blocks):
        layout = arch.block(index)
        for site in layout.sites:
            if (own := found.get(site.name) or found.get(f"worst {site.title}")) and own.error:
                module = layout.consumers(site)[0].module.partition(".*")[0]
                errors.append((own.error, arch.stored_name(index, module), site.title))
    worst = sorted(errors, reverse=True)[:_NAMED]
    return {module: f"{title}, {error:.1%} error" for error, module, title in worst}


def _worst_blocks(scored: Scored, arch: Architecture) -> dict[str, str]:
    """By what each adds to the distance between the hidden states and the float model's."""
    if not scored.drifts or not scored.drifts[0] < _UNRELATED:
        return {}
    added = enumerate(after - before for before, after in pairwise([0.0, *scored.drifts]))
    worst = sorted(((more, index) for index, more in added if more > 0), reverse=True)[:_NAMED]
    names = [(arch.stored_name(index, "").rstrip("."), more) for more, index in worst]
    return {name: f"adds {more**0.5:.1%} error" for name, more in names[: arch.blocks - 1]}
