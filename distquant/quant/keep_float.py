"""`--keep-float`: from patterns, or from scores of harm, to a plan's `float_layers`."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.plan import FLOAT, Plan, fused_with

log = logging.getLogger(__name__)

Group = tuple[str, ...]  # layers that are spared together, such as ("3.gate", "3.up")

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
            ", ".join(module_name(layer, arch) for layer in added[:2]),
            more,
        )


def whole_groups(layers: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """In the model's order, so that the same layers always make the same plan."""
    return tuple(layer for group in groups_of(layers, arch) for layer in group)


def groups_of(layers: Iterable[str], arch: Architecture) -> list[Group]:
    wanted = set(layers)
    return [g for block in range(arch.blocks) for g in block_groups(arch, block) if wanted & set(g)]


def block_groups(arch: Architecture, block: int) -> list[Group]:
    """Servers run all of a block's experts as one layer."""
    groups: dict[object, list[str]] = {}
    for role in arch.family.roles:
        key = "experts" if role.startswith("expert") else fused_with(role)
        groups.setdefault(key, []).append(f"{block}.{role}")
    return [tuple(group) for group in groups.values()]


def quantized_groups(plan: Plan, arch: Architecture, blocks: Iterable[int]) -> list[Group]:
    return [
        group
        for block in blocks
        for group in block_groups(arch, block)
        if any(plan.layer(block, role_of(layer)) != FLOAT for layer in group)
    ]


def trial_layers(plan: Plan, arch: Architecture, count: int) -> list[str]:
    """Layers that `auto:count` might choose, to ask the target about before they are known:
    one group of each kind, from different blocks."""
    groups = quantized_groups(plan, arch, range(arch.blocks))
    if count >= len(groups):
        raise UserError(
            f"--keep-float auto:{count} would leave nothing to quantize: `{plan.recipe}` has "
            f"{len(groups)} groups of layers here. Use a smaller count."
        )
    kinds: dict[str, list[Group]] = {}
    for group in groups:
        kinds.setdefault(role_of(group[0]), []).append(group)
    picks = [alike[turn % len(alike)] for turn, alike in enumerate(kinds.values())]
    return [layer for group in picks[: len(groups) - 1] for layer in group]


def most_harmful(plan: Plan, arch: Architecture, harm: dict[str, float], count: int) -> list[str]:
    """`harm` goes by each group's first layer. Groups that are float already don't count."""
    groups = quantized_groups(plan, arch, range(arch.blocks))
    chosen = sorted(groups, key=lambda group: -harm[group[0]])[:count]
    modules = (list(dict.fromkeys(module_name(n, arch) for n in group)) for group in chosen)
    names = (" + ".join(m if len(m) <= 3 else [m[0], f"{len(m) - 1} more"]) for m in modules)
    log.info("%s keeps in float, most harmful first: %s", plan.recipe, ", ".join(names))
    return [layer for group in chosen for layer in group]


def role_of(layer: str) -> str:
    return layer.partition(".")[2]


def module_name(layer: str, arch: Architecture) -> str:
    block, _, role = layer.partition(".")
    return arch.family.stored_name(f"{arch.family.blocks}.{block}.{arch.family.module_of(role)}")


def _matches(pattern: str, arch: Architecture) -> list[str]:
    """A pattern may leave off the start of a name, and may name a module that holds layers."""
    if _AUTO.fullmatch(pattern):
        return []
    glob = pattern.strip().lower().removesuffix(".weight").strip(".")
    layers = [f"{block}.{role}" for block in range(arch.blocks) for role in arch.family.roles]
    dotted = {layer: f".{module_name(layer, arch).lower()}." for layer in layers}
    if found := [layer for layer in layers if fnmatchcase(dotted[layer], f"*.{glob}.*")]:
        return found
    first, last = (module_name(layer, arch) for layer in (layers[0], layers[-1]))
    raise UserError(
        f"--keep-float `{pattern}` matches no linear layer of the blocks, which run from {first} "
        f"to {last}. Give one name, its end ({last.rpartition('.')[2]}), a glob with *, or auto:N. "
        "The embedding and the head are the target's choice."
    )
