"""`--keep-float`: from patterns, or from scores of harm, to a plan's `float_layers`."""

import logging
import re
from collections.abc import Iterable

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.layer_groups import (
    Group,
    matching_layers,
    module_names,
    quantized_groups,
    whole_groups,
)
from distquant.quant.plan import Plan

log = logging.getLogger(__name__)


_AUTO = re.compile(r"\s*auto\s*(?:[:=]\s*(.*?)\s*)?", re.IGNORECASE)


def auto_count(patterns: Iterable[str]) -> int:
    """The N of `auto:N`, or 0."""
    counts = {found[1] or "" for pattern in patterns if (found := _AUTO.fullmatch(pattern))}
    if len(counts) > 1 or not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", n) for n in counts):
        raise UserError("--keep-float auto takes one count of 1 or more, such as auto:6.")
    return int(counts.pop()) if counts else 0


def named_patterns(patterns: Iterable[str]) -> list[str]:
    return [p for p in patterns if not (_AUTO.fullmatch(p) or p.lower() == "none")]


def named_layers(patterns: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """What the patterns match, widened to whole fused groups."""
    found = (matching_layers(p, arch, "--keep-float") for p in named_patterns(patterns))
    return whole_groups({layer for layers in found for layer in layers}, arch)


def trial_layers(plan: Plan, arch: Architecture, count: int) -> list[str]:
    """Layers that `auto:count` might choose, to ask the target about before they are known:
    one group of each kind, from different blocks."""
    groups = quantized_groups(plan, arch)
    if count >= len(groups):
        raise UserError(
            f"--keep-float auto:{count} would leave nothing to quantize: `{plan.recipe}` has "
            f"{len(groups)} groups of layers here. Use a smaller count."
        )
    kinds: dict[str, list[Group]] = {}
    for group in groups:
        kinds.setdefault(group.linears[0].role, []).append(group)
    picks = [alike[turn % len(alike)] for turn, alike in enumerate(kinds.values())]
    return [layer for group in picks[: len(groups) - 1] for layer in group.layers]


def most_harmful(plan: Plan, arch: Architecture, harm: dict[str, float], count: int) -> list[str]:
    """`harm` goes by each group's first layer. Groups that are float already don't count."""
    chosen = sorted(quantized_groups(plan, arch), key=lambda group: -harm[group.layers[0]])[:count]
    stored = module_names(arch)
    modules = (list(dict.fromkeys(stored[n] for n in group.layers)) for group in chosen)
    names = (" + ".join(m if len(m) <= 3 else [m[0], f"{len(m) - 1} more"]) for m in modules)
    log.info("%s keeps in float, most harmful first: %s", plan.recipe, ", ".join(names))
    return [layer for group in chosen for layer in group.layers]
