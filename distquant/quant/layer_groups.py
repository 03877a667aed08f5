"""The groups of layers that must share a format, and the patterns by which users name layers."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear, layers_by_key
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.plan import Plan, layer_name

log = logging.getLogger(__name__)

_MODULES_IN_A_MESSAGE = 2


@dataclass(frozen=True)
class FusedGroup:
    """Layers of one block that a server runs together, and that therefore share a format.

    A group is either the layers of one fused product, such as q, k and v, or all the experts.
    """

    block: int
    linears: tuple[Linear, ...]

    @property
    def layers(self) -> list[str]:
        """The name of each matrix, such as `3.gate` and `3.up`, as `Plan.float_layers` has it."""
        return [f"{self.block}.{key}" for key in layers_by_key(self.linears)]

    @property
    def names(self) -> list[str]:
        """The name of each layer, as a mix has it. One name covers a matrix of every expert."""
        return [layer_name(self.block, linear) for linear in self.linears]

    @property
    def key(self) -> str:
        """The name of the group's first layer, which stands for the group in stored costs."""
        return layer_name(self.block, self.linears[0])

    def format_in(self, plan: Plan) -> LayerFormat:
        """Return the format that the plan gives this group's layers."""
        return plan.layer(self.block, self.linears[0])


def all_groups(arch: Architecture) -> list[FusedGroup]:
    """Return every fused group of the model's blocks, in the model's order."""
    members: dict[tuple[int, object], list[Linear]] = {}
    for block, linear in arch.linears():
        fused_with = "experts" if linear.experts else linear.fused_group
        members.setdefault((block, fused_with), []).append(linear)
    return [FusedGroup(block, tuple(linears)) for (block, _), linears in members.items()]


def costed_groups(plan: Plan, arch: Architecture) -> list[FusedGroup]:
    """Return the groups that each have a cost under this plan.

    They are the fused groups. But llama.cpp fuses nothing, so where a budget chooses among its
    types, each module is a group.
    """
    if not plan.has_measured_types:
        return all_groups(arch)
    return [
        FusedGroup(block, tuple(linears))
        for block, layout in enumerate(arch.layouts)
        for linears in layout.modules.values()
    ]


def weights_by_ggml_type(plan: Plan, arch: Architecture) -> Counter[str | None]:
    """Count the blocks' weights in each of llama.cpp's types. Float ones count under None."""
    weights: Counter[str | None] = Counter()
    for block, linear in arch.linears():
        weights[plan.layer(block, linear).ggml_type] += prod(linear.shape)
    return weights


def quantized_groups(plan: Plan, arch: Architecture) -> list[FusedGroup]:
    """Return the plan's `costed_groups`, but for those that it leaves in float."""
    return [group for group in costed_groups(plan, arch) if group.format_in(plan) != FLOAT]


def groups_holding(layers: Iterable[str], arch: Architecture) -> list[FusedGroup]:
    """Return the fused groups that hold any of these matrices, in the model's order."""
    layer_set = set(layers)
    if not layer_set:  # Listing every matrix of a large MoE model takes a while.
        return []
    return [group for group in all_groups(arch) if not layer_set.isdisjoint(group.layers)]


def with_fused_layers(layers: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """Return these matrices' names, and the names of all that are fused with them.

    The names come in the model's order, so that the same layers always make the same plan.
    """
    return tuple(layer for group in groups_holding(layers, arch) for layer in group.layers)


def module_names(arch: Architecture) -> dict[str, str]:
    """Map a plan's name for each matrix, such as `3.q`, to its module's name in the checkpoint."""
    modules = {}
    for block, layout in enumerate(arch.layouts):
        for module, keys, _ in layout.stored_modules():
            for key in keys:
                modules[f"{block}.{key}"] = arch.stored_name(block, module)
    return modules


def matching_layers(pattern: str, arch: Architecture, flag: str) -> list[str]:
    """Return the matrices that a user's pattern matches, or refuse one that matches none.

    The pattern is a glob over the checkpoint's module names. It may leave off the start of a name,
    and it may name a module that holds layers, such as `self_attn`. `flag` is for the message.
    """
    glob = pattern.strip().lower().removesuffix(".weight").strip(".")
    modules = module_names(arch)
    # The added dots make the pattern match whole components, so `1.mlp` doesn't match `11.mlp`.
    matches = [
        layer
        for layer, module in modules.items()
        if fnmatchcase(f".{module.lower()}.", f"*.{glob}.*")
    ]
    if matches:
        return matches

    first, *_, last = modules.values()
    raise UserError(
        f"{flag} `{pattern}` matches no linear layer of the blocks, which run from {first} "
        f"to {last}. Give one name, its end ({last.rpartition('.')[2]}), or a glob with *. "
        "The embedding is the target's choice, and so is the head unless you give --head."
    )


def log_widening(patterns: Iterable[str], arch: Architecture, flag: str) -> None:
    """Tell the user of layers that their patterns affect only because servers fuse them."""
    matched: set[str] = set()
    for pattern in patterns:
        matched.update(matching_layers(pattern, arch, flag))
    added = [layer for layer in with_fused_layers(matched, arch) if layer not in matched]
    if not added:
        return

    modules = module_names(arch)
    listing = ", ".join(modules[layer] for layer in added[:_MODULES_IN_A_MESSAGE])
    if len(added) > _MODULES_IN_A_MESSAGE:
        listing += f" and {len(added) - _MODULES_IN_A_MESSAGE} more"
    verb = "spares" if flag == "--keep-float" else "takes"
    log.info(
        "%s also %s %s: servers fuse them with the layers that you named.", flag, verb, listing
    )
