"""What one block holds, and the translation between its own tensors and ours, which go by role.

A block's experts are stacked: one layer holds the same matrix of every expert. A `*` in such a
layer's names stands for the expert's number, since files hold the matrices one by one.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from distquant.model.families import Site

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Linear:
    role: str  # its key in our files, such as `q`, `expert*_up` or `mixer/in_proj`
    module: str  # from the block's root
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]
    kind: Literal["attention", "feed_forward"]
    fused_group: tuple[str, ...]  # the roles that a server runs as one product, this one included
    interleaved: int = 1  # the layers in one module take turns in its rows, this many times

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 0

    @property
    def keys(self) -> tuple[str, ...]:
        """The role of each of its matrices."""
        return numbered(self.role, self.experts)


@dataclass(frozen=True)
class ExpertsForm:
    """How transformers keeps a block's experts: in 3-D parameters of one module."""

    module: str
    layers: tuple[str, ...]  # one expert's gate (if any), up and down, as checkpoints name them
    loads_apart: bool  # transformers also loads them from a matrix for each expert
    transposed: bool = False  # [experts, in, out]
    alternating: bool = False  # the rows of gate and up alternate
    repeated: bool = False  # it is given every token for each expert, as zeros where not routed

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """Each parameter, and the layers that it holds. Its bias adds `_bias` to its name."""
        *inward, down = self.layers
        return {"gate_up_proj" if inward[1:] else "up_proj": (*inward,), "down_proj": (down,)}


@dataclass(frozen=True)
class BlockLayout:
    linears: dict[str, Linear]  # by role
    sites: tuple[Site, ...]
    norms: dict[str, str]  # role -> module. The sites' readers are here too: they stay in float
    attention: str | None = None  # the module that caches keys and values, if we can scale those
    form: ExpertsForm | None = None
    ignore: tuple[str, ...] = ()  # modules that are linear layers, and always stay in float
    unnamed: tuple[str, ...] = ()  # tensors that have no role, and pass through unchanged
    transposed: bool = False  # the model keeps its weights as [in, out]

    def with_the_rest(self, block: nn.Module) -> "BlockLayout":
        """With `ignore` and `unnamed`: all of this block of the skeleton that has no role yet."""
        matrices = {n.removesuffix(".weight") for n, p in block.named_parameters() if p.dim() == 2}
        ignore = [
            name
            for name, module in block.named_modules()
            if name in matrices - self.modules.keys() and not isinstance(module, nn.Embedding)
        ]
        named = (*self.modules, *self.norms.values())
        known = {f"{module}.{kind}" for module in named for kind in ("weight", "bias")}
        if form := self.form:
            known |= {f"{form.module}.{n}{end}" for n in form.parameters for end in ("", "_bias")}
        unnamed = tuple(name for name in block.state_dict() if name not in known)
        return replace(self, ignore=tuple(ignore), unnamed=unnamed)

    @cached_property
    def experts(self) -> int:
        return max((linear.experts for linear in self.linears.values()), default=0)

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

    def fused_with(self, linear: Linear) -> list[Linear]:
        """Its fused group, itself included. A table's group may name a role that a family lacks."""
        return [self.linears[role] for role in linear.fused_group if role in self.linears]

    def channels(self, site: Site) -> int:
        return self.linears[site.consumers[0]].shape[-1]

    def site_keys(self, site: Site) -> tuple[str, ...]:
        """The names of a site's statistics: one set, or one for each expert."""
        return numbered(site.name, self.experts)

    def watched_at(self, site: Site) -> str:
        """A module that is given all of the site's input, which no single expert is."""
        whole = [e.module for e in self.consumers(site) if site.per_expert or not e.experts]
        whole += [self.norms[role] for role in site.readers]
        return whole[0] if whole or self.form is None else self.form.module

    def stored_modules(self) -> Iterator[tuple[str, list[str], list[Linear]]]:
        """Each linear module as a checkpoint has it: its name, its keys and their layers."""
        for expert in range(self.experts or 1):
            for module, linears in self.modules.items():
                if expert < len(linears[0].keys):
                    keys = [linear.keys[expert] for linear in linears]
                    yield module.replace("*", str(expert)), keys, linears

    def by_role(self, state: Tensors) -> Tensors:
        """A block's own tensors, renamed to `q.weight`, `attn_norm.bias` and so on."""
        tensors = dict(state)
        for name, keys, linears in self._renamed:
            if name in state:
                parts = unfuse(linears, self._turned(tensors.pop(name)))
                tensors.update(zip(keys, parts, strict=True))
        return tensors

    def by_module(self, tensors: Tensors) -> Tensors:
        """The inverse of `by_role`. It takes stacked experts too."""
        state = self.unstacked(tensors)
        for name, keys, linears in self._renamed:
            if keys[0] in state:
                state[name] = self._turned(fuse(linears, *(state.pop(key) for key in keys)))
        return state

    def unstacked(self, tensors: Tensors) -> Tensors:
        """With each tensor of a stacked layer as one view for each expert, as files have them."""
        apart: Tensors = {}
        for name, tensor in tensors.items():
            if "*" in name:
                apart.update(zip(numbered(name, self.experts), tensor.unbind(), strict=True))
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


def fuse(linears: list[Linear], *parts: Tensor) -> Tensor:
    """Join the rows of one module's layers (weights, biases or scales), in the model's order."""
    if len(parts) == 1:
        return parts[0]
    turns = linears[0].interleaved
    return torch.cat([part.unflatten(0, (turns, -1)) for part in parts], 1).flatten(0, 1)


def unfuse(linears: list[Linear], fused: Tensor) -> list[Tensor]:
    if len(linears) <= 1:
        return [fused]
    turns = linears[0].interleaved
    rows = [linear.shape[0] // turns for linear in linears]
    return [part.flatten(0, 1) for part in fused.unflatten(0, (turns, -1)).split(rows, 1)]


@cache
def numbered(name: str, experts: int) -> tuple[str, ...]:
    """A stacked name for each expert; any other name alone."""
    return tuple(name.replace("*", str(n)) for n in range(experts if "*" in name else 1))


def keyed(linears: Collection[Linear]) -> dict[str, Linear]:
    """The key of each matrix of these layers, expert by expert, and the layer that it lies in."""
    experts = range(max((len(linear.keys) for linear in linears), default=0))
    return {each.keys[n]: each for n in experts for each in linears if n < len(each.keys)}
