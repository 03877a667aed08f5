"""`--keep-float`: from patterns, or from scores of harm, to a plan's `float_layers`."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear, keyed
from distquant.quant.plan import FLOAT, Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """Layers that are spared together: those that a server fuses, or all of a block's experts."""

    block: int
    linears: tuple[Linear, ...]

    @property
    def layers(self) -> list[str]:
        """As a plan lists them, such as `3.gate` and `3.up`."""
        return [f"{self.block}.{key}" for key in keyed(self.linears)]


_AUTO = re.compile(r"\s*auto\s*(?:[:=]\s*(.*?)\s*)?", re.IGNORECASE)


def auto_count(patterns: Iterable[str]) -> int:
    """The N of `auto:N`, or 0."""
    counts = {found[1] or "" for pattern in patterns if (found := _AUTO.fullmatch(pattern))}
    if len(counts) > 1 or not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", n) for n in counts):
        raise UserError("--keep-float auto takes one count of 1 or more, such as auto:6.")
    return int(counts.pop()) if counts else 0


def named_layers(patterns: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """What the patterns match, widened to whole fused groups."""
    return whole_groups({layer for p in patterns for layer in _matches(p, arch)}, arch)


def log_widening(patterns: Iterable[str], arch: Architecture) -> None:
    matched = {layer for pattern in patterns for layer in _matches(pattern, arch)}
    if added := [layer for layer in whole_groups(matched, arch) if layer not in matched]:
        more = f" and {len(added) - 2} more" if len(added) > 2 else ""
        log.info(
            "--keep-float also spares %s%s: servers fuse them with the layers that you named.",
            ", ".join(map(_module_names(arch).__getitem__, added[:2])),
            more,
        )


def whole_groups(layers: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """In the model's order, so that the same layers always make the same plan."""
    return tuple(layer for group in groups_of(layers, arch) for layer in group.layers)


def groups_of(layers: Iterable[str], arch: Architecture) -> list[Group]:
    wanted = set(layers)
    return [group for group in all_groups(arch) if wanted and wanted.intersection(group.layers)]


def all_groups(arch: Architecture) -> list[Group]:
    groups: dict[tuple[int, object], list[Linear]] = {}
    for block, linear in arch.linears():
        groups.setdefault((block, linear.experts or linear.fused_group), []).append(linear)
    return [Group(block, tuple(linears)) for (block, _), linears in groups.items()]


def quantized_groups(plan: Plan, arch: Architecture) -> list[Group]:
    return [g for g in all_groups(arch) if plan.layer(g.block, g.linears[0]) != FLOAT]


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
    module_names = _module_names(arch)
    modules = (list(dict.fromkeys(module_names[n] for n in group.layers)) for group in chosen)
    names = (" + ".join(m if len(m) <= 3 else [m[0], f"{len(m) - 1} more"]) for m in modules)
    log.info("%s keeps in float, most harmful first: %s", plan.recipe, ", ".join(names))
    return [layer for group in chosen for layer in group.layers]


def _module_names(arch: Architecture) -> dict[str, str]:
    """A plan's name for each matrix -> the checkpoint's."""
    return {
        f"{block}.{key}": arch.stored_name(block, module)
        for block, layout in enumerate(arch.layouts)
        for module, keys, _ in layout.stored_modules()
        for key in keys
    }


def _matches(pattern: str, arch: Architecture) -> list[str]:
    """A pattern may leave off the start of a name, and may name a module that holds layers."""
    if _AUTO.fullmatch(pattern) or pattern.lower() == "none":
        return []
    glob, names = pattern.strip().lower().removesuffix(".weight").strip("."), _module_names(arch)
    if found := [n for n in names if fnmatchcase(f".{names[n].lower()}.", f"*.{glob}.*")]:
        return found
    first, *_, last = names.values()
    raise UserError(
        f"--keep-float `{pattern}` matches no linear layer of the blocks, which run from {first} "
        f"to {last}. Give one name, its end ({last.rpartition('.')[2]}), a glob with *, or auto:N. "
        "The embedding and the head are the target's choice."
    )
