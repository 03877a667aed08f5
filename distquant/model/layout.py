"""What one block holds, and the translation between its own tensors and ours, which go by role.

A block's experts are stacked: one layer holds the same matrix of every expert. A `*` in such a
layer's names stands for the expert's number, since files hold the matrices one by one.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import torch
from torch import Tensor

from distquant.model.families import Site

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Linear:
    role: str  # its key in our files, such as `q` or `expert*_up`
    module: str  # from the block's root
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]
    kind: Literal["attention", "feed_forward"]
    fused_group: tuple[str, ...]  # the roles that a server runs as one product, this one included

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 0

    @property
    def keys(self) -> tuple[str, ...]:
        """The role of each of its matrices."""
        return numbered(self.role, self.experts)


@dataclass(frozen=True)
class BlockLayout:
    linears: dict[str, Linear]  # by role
    sites: tuple[Site, ...]
    norms: dict[str, str]  # role -> module. A router is here too, since it also stays in float
    ignore: tuple[str, ...] = ()  # modules that are linear layers, and always stay in float
    unnamed: tuple[str, ...] = ()  # tensors that have no role, and pass through unchanged
    transposed: bool = False  # the model keeps its weights as [in, out]
    interleaved: int = 1  # a fused attention module repeats its q, k and v this many times

    @cached_property
    def experts(self) -> int:
        return max(linear.experts for linear in self.linears.values())

    @cached_property
    def modules(self) -> dict[str, list[Linear]]:
        """Module -> the layers that are fused in it."""
        modules: dict[str, list[Linear]] = {}
        for linear in self.linears.values():
            modules.setdefault(linear.module, []).append(linear)
        return modules

    @cached_property
    def tensor_names(self) -> list[str]:
        """Every tensor that the block may hold, under the model's own names."""
        return [*(name for name, *_ in self._renamed), *self.unnamed]

    def consumers(self, site: Site) -> list[Linear]:
        return [self.linears[role] for role in site.consumers]

    def channels(self, site: Site) -> int:
        return self.linears[site.consumers[0]].shape[-1]

    def site_keys(self, site: Site) -> tuple[str, ...]:
        """The names of a site's statistics: one set, or one for each expert."""
        return numbered(site.name, self.experts)

    def fed_by(self, site: Site) -> dict[str, dict[str, Linear]]:
        """For each of `site_keys`, the matrices that take that input: their keys and layers."""
        consumers = self.consumers(site)
        if not site.per_expert:
            return {site.name: keyed(consumers)}
        keys = enumerate(self.site_keys(site))
        return {key: {each.keys[expert]: each for each in consumers} for expert, key in keys}

    def watched_at(self, site: Site) -> str:
        """A module that is given all of the site's input."""
        return self.norms[site.router] if site.router else self.linears[site.consumers[0]].module

    def stored_modules(self) -> Iterator[tuple[str, list[str], list[Linear]]]:
        """Each linear module as a checkpoint has it: its name, its keys and their layers."""
        for expert in range(self.experts or 1):
            for module, linears in self.modules.items():
                if expert < len(linears[0].keys):
                    keys = [linear.keys[expert] for linear in linears]
                    yield module.replace("*", str(expert)), keys, linears

    def fuse(self, parts: list[Tensor]) -> Tensor:
        """Join a fused module's rows of weights, biases or scales, in the model's order."""
        if len(parts) == 1:
            return parts[0]
        return torch.cat([p.unflatten(0, (self.interleaved, -1)) for p in parts], 1).flatten(0, 1)

    def unfuse(self, fused: Tensor, linears: list[Linear]) -> list[Tensor]:
        if len(linears) <= 1:
            return [fused]
        rows = [linear.shape[0] // self.interleaved for linear in linears]
        return [p.flatten(0, 1) for p in fused.unflatten(0, (self.interleaved, -1)).split(rows, 1)]

    def by_role(self, state: Tensors) -> Tensors:
        """A block's own tensors, renamed to `q.weight`, `attn_norm.bias` and so on."""
        tensors = dict(state)
        for name, keys, linears in self._renamed:
            if name in state:
                parts = self.unfuse(self._turned(tensors.pop(name)), linears)
                tensors.update(zip(keys, parts, strict=True))
        return tensors

    def by_module(self, tensors: Tensors) -> Tensors:
        """The inverse of `by_role`. It takes stacked experts too."""
        state = self.unstacked(tensors)
        for name, keys, _ in self._renamed:
            if keys[0] in state:
                state[name] = self._turned(self.fuse([state.pop(key) for key in keys]))
        return state

    def unstacked(self, tensors: Tensors) -> Tensors:
        """With each tensor of a stacked layer as one view for each expert."""
        apart: Tensors = {}
        for name, tensor in tensors.items():
            if "*" in name:
                apart |= dict(zip(numbered(name, self.experts), tensor, strict=True))
            else:
                apart[name] = tensor
        return apart

    @cached_property
    def _renamed(self) -> list[tuple[str, list[str], list[Linear]]]:
        norms = ((module, [role], list[Linear]()) for role, module in self.norms.items())
        return [
            (f"{module}.{kind}", [f"{key}.{kind}" for key in keys], linears)
            for module, keys, linears in (*self.stored_modules(), *norms)
            for kind in ("weight", "bias")
        ]

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed else tensor


@cache
def numbered(name: str, experts: int) -> tuple[str, ...]:
    """A stacked name for each expert; any other name alone."""
    return tuple(name.replace("*", str(n)) for n in range(experts if "*" in name else 1))


def keyed(linears: Collection[Linear]) -> dict[str, Linear]:
    """The key of each matrix of these layers, expert by expert, and the layer that it lies in."""
    experts = range(max(len(linear.keys) for linear in linears))
    return {each.keys[n]: each for n in experts for each in linears if n < len(each.keys)}
