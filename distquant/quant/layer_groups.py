"""The layers that must share a format, and the patterns by which users name them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear, keyed
from distquant.quant.formats import FLOAT
from distquant.quant.plan import Plan, layer_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """The layers that a server fuses, or all of a block's experts."""

    block: int
    linears: tuple[Linear, ...]

    @property
    def layers(self) -> list[str]:
        """As a plan's `float_layers` lists them, such as `3.gate` and `3.up`."""
        return [f"{self.block}.{key}" for key in keyed(self.linears)]

    @property
    def names(self) -> list[str]:
        """As a mix lists them, with one name for the same matrix of every expert."""
        return [layer_name(self.block, linear) for linear in self.linears]


def log_widening(patterns: Iterable[str], arch: Architecture, flag: str) -> None:
    matched = {layer for pattern in patterns for layer in matching_layers(pattern, arch, flag)}
    if added := [layer for layer in whole_groups(matched, arch) if layer not in matched]:
        more = f" and {len(added) - 2} more" if len(added) > 2 else ""
        log.info(
            "%s also %s %s%s: servers fuse them with the layers that you named.",
            flag,
            "spares" if flag == "--keep-float" else "takes",
            ", ".join(map(module_names(arch).__getitem__, added[:2])),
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


def module_names(arch: Architecture) -> dict[str, str]:
    """A plan's name for each matrix -> the checkpoint's."""
    return {
        f"{block}.{key}": arch.stored_name(block, module)
        for block, layout in enumerate(arch.layouts)
        for module, keys, _ in layout.stored_modules()
        for key in keys
    }


def matching_layers(pattern: str, arch: Architecture, flag: str) -> list[str]:
    """A pattern may leave off the start of a name, and may name a module that holds layers."""
    glob, names = pattern.strip().lower().removesuffix(".weight").strip("."), module_names(arch)
    if found := [n for n in names if fnmatchcase(f".{names[n].lower()}.", f"*.{glob}.*")]:
        return found
    first, *_, last = names.values()
    raise UserError(
        f"{flag} `{pattern}` matches no linear layer of the blocks, which run from {first} "
        f"to {last}. Give one name, its end ({last.rpartition('.')[2]}), or a glob with *. "
        "The embedding and the head are the target's choice."
    )
