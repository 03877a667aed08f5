"""What one block holds, and how its tensors are renamed between the model's names and our roles.

A block's experts are stacked: one layer holds the same matrix of every expert. Files hold those
matrices one by one, so a `*` in a stacked layer's names stands for the expert's number.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from distquant.model.families import Site

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Linear:
    """One linear layer of a block. A fused module, such as `qkv_proj`, holds several."""

    role: str  # its key in our files, such as `q`, `expert*_up` or `mixer/in_proj`
    module: str  # its module's name within the block
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]
    kind: Literal["attention", "feed_forward"]
    fused_group: tuple[str, ...]  # the roles that a server runs as one product, this one included
    # The module's rows form this many equal chunks, each with rows of all the module's layers.
    # BLOOM has a chunk of q, k and v for each head.
    interleaved: int = 1

    @property
    def experts(self) -> int:
        """The number of experts in a stacked layer. It is 0 for a dense layer."""
        return self.shape[0] if len(self.shape) == 3 else 0

    @property
    def keys(self) -> tuple[str, ...]:
        """The key of each matrix in our files: the role, numbered for each expert if stacked."""
        return expert_names(self.role, self.experts)


@dataclass(frozen=True)
class ExpertsForm:
    """How transformers keeps a block's experts, which is in 3-D parameters of one module."""

    module: str
    layers: tuple[str, ...]  # one expert's gate (if any), up and down, as checkpoints name them
    loads_apart: bool  # transformers can also load them from a matrix for each expert.
    transposed: bool = False  # The parameters are [experts, in, out].
    alternating: bool = False  # The rows of gate and up alternate.
    repeated: bool = False  # Each expert is given every token, as zeros where it is not routed.

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """The layers in each 3-D parameter, by its name. Its bias adds `_bias` to that name."""
        *input_layers, down = self.layers
        input_parameter = "gate_up_proj" if len(input_layers) > 1 else "up_proj"
        return {input_parameter: tuple(input_layers), "down_proj": (down,)}


class _Renaming(NamedTuple):
    """One of the model's tensors, and the tensors that it becomes in our files."""

    name: str  # such as `self_attn.qkv_proj.weight`
    keys: list[str]  # such as `q.weight`, `k.weight` and `v.weight`
    linears: list[Linear]  # the layer of each key; none for a norm


@dataclass(frozen=True)
class BlockLayout:
    """One block's linear layers, the inputs that they share, and the tensors that stay in float."""

    linears: dict[str, Linear]  # by role
    sites: tuple[Site, ...]
    norms: dict[str, str]  # role -> module, for the norms and for the sites' readers
    attention: str | None = None  # the module that caches keys and values, if those can be scaled
    form: ExpertsForm | None = None
    ignore: tuple[str, ...] = ()  # the linear modules that always stay in float
    unnamed: tuple[str, ...] = ()  # the tensors that have no role, and pass through unchanged
    transposed: bool = False  # The model keeps its weights as [in, out].

    def with_leftovers(self, block: nn.Module) -> "BlockLayout":
        """Return a copy whose `ignore` and `unnamed` list the parts of `block` with no role."""
        with_a_matrix = {
            name.removesuffix(".weight")
            for name, parameter in block.named_parameters()
            if parameter.dim() == 2
        }
        without_role = with_a_matrix - self.modules.keys()
        ignore = tuple(
            name
            for name, module in block.named_modules()
            if name in without_role and not isinstance(module, nn.Embedding)
        )

        with_role = set()
        for module in (*self.modules, *self.norms.values()):
            with_role.update([f"{module}.weight", f"{module}.bias"])
        if self.form:
            for parameter in self.form.parameters:
                stack = f"{self.form.module}.{parameter}"
                with_role.update([stack, f"{stack}_bias"])
        unnamed = tuple(name for name in block.state_dict() if name not in with_role)
        return replace(self, ignore=ignore, unnamed=unnamed)

    @cached_property
    def experts(self) -> int:
        """The number of experts. It is 0 for a dense block."""
        return max((linear.experts for linear in self.linears.values()), default=0)

    @cached_property
    def modules(self) -> dict[str, list[Linear]]:
        """The layers that each linear module holds, by the module's name."""
        modules: dict[str, list[Linear]] = {}
        for linear in self.linears.values():
            modules.setdefault(linear.module, []).append(linear)
        return modules

    @cached_property
    def tensor_names(self) -> list[str]:
        """The model's name, within the block, for every tensor that the block may hold."""
        return [renaming.name for renaming in self._renamings] + list(self.unnamed)

    def consumers(self, site: Site) -> list[Linear]:
        """Return the quantizable layers that take a site's input."""
        return [self.linears[role] for role in site.consumers]

    def fused_with(self, linear: Linear) -> list[Linear]:
        """Return the layers of a layer's fused group, itself included.

        The group may name a role that this block lacks, as (gate, up) does where there is no gate.
        """
        return [self.linears[role] for role in linear.fused_group if role in self.linears]

    def channels(self, site: Site) -> int:
        """Return the width of a site's input."""
        return self.linears[site.consumers[0]].shape[-1]

    def site_keys(self, site: Site) -> tuple[str, ...]:
        """Return the keys of a site's statistics: its name, or a numbered one for each expert."""
        return expert_names(site.name, self.experts)

    def module_to_hook(self, site: Site) -> str:
        """Return the name of a module on which a hook sees all of a site's input.

        An expert is given only the tokens that are routed to it. So if experts consume the site,
        this is a dense layer or a router beside them, or else the module that holds them all.
        """
        for linear in self.consumers(site):
            if site.per_expert or not linear.experts:
                return linear.module
        if site.readers:
            return self.norms[site.readers[0]]
        assert self.form is not None
        return self.form.module

    def stored_modules(self) -> Iterator[tuple[str, list[str], list[Linear]]]:
        """Yield each linear module as a checkpoint has it, with one for each expert.

        An item is the module's name, the keys of its matrices, and the layer of each matrix.
        """
        for expert in range(self.experts or 1):
            for module, linears in self.modules.items():
                if expert < len(linears[0].keys):  # A dense module comes only in the first round.
                    keys = [linear.keys[expert] for linear in linears]
                    yield module.replace("*", str(expert)), keys, linears

    def by_role(self, state: Tensors) -> Tensors:
        """Rename a block's tensors from the model's names to keys such as `q.weight`.

        Fused modules are split into their layers, and every matrix becomes [out, in].
        """
        tensors = dict(state)
        for name, keys, linears in self._renamings:
            if name in state:
                parts = unfuse(linears, self._transpose_if_needed(tensors.pop(name)))
                tensors.update(zip(keys, parts, strict=True))
        return tensors

    def by_module(self, tensors: Tensors) -> Tensors:
        """Rename a block's tensors from our keys to the model's names, undoing `by_role`.

        A stack of experts becomes one tensor for each expert.
        """
        state = self.unstacked(tensors)
        for name, keys, linears in self._renamings:
            if keys[0] in state:
                parts = [state.pop(key) for key in keys]
                state[name] = self._transpose_if_needed(fuse(linears, *parts))
        return state

    def unstacked(self, tensors: Tensors) -> Tensors:
        """Return the tensors with each stack split into a view for each expert, as in files."""
        separate: Tensors = {}
        for name, tensor in tensors.items():
            if "*" in name:
                separate.update(zip(expert_names(name, self.experts), tensor.unbind(), strict=True))
            else:
                separate[name] = tensor
        return separate

    @cached_property
    def _renamings(self) -> list[_Renaming]:
        """A renaming for the weight and for the bias of every module that has a role."""
        modules = list(self.stored_modules())
        modules += [(module, [role], []) for role, module in self.norms.items()]
        renamings = []
        for module, roles, linears in modules:
            for kind in ("weight", "bias"):
                keys = [f"{role}.{kind}" for role in roles]
                renamings.append(_Renaming(f"{module}.{kind}", keys, linears))
        return renamings

    def _transpose_if_needed(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed else tensor


def fuse(linears: list[Linear], *parts: Tensor) -> Tensor:
    """Join the rows of one module's layers, in the order in which the model keeps them.

    `parts` has a tensor of [out, ...] for each layer: its weight, its bias or its scales.
    """
    if len(parts) == 1:
        return parts[0]
    chunks = linears[0].interleaved
    chunked_parts = [part.unflatten(0, (chunks, -1)) for part in parts]
    return torch.cat(chunked_parts, 1).flatten(0, 1)


def unfuse(linears: list[Linear], fused: Tensor) -> list[Tensor]:
    """Split a fused module's tensor of [out, ...] into one for each layer, undoing `fuse`."""
    if len(linears) <= 1:
        return [fused]
    chunks = linears[0].interleaved
    rows_per_chunk = [linear.shape[0] // chunks for linear in linears]
    chunked_parts = fused.unflatten(0, (chunks, -1)).split(rows_per_chunk, 1)
    return [part.flatten(0, 1) for part in chunked_parts]


@cache
def expert_names(name: str, experts: int) -> tuple[str, ...]:
    """List a name for each expert, with the expert's number for the `*`. No `*` gives one name."""
    if "*" not in name:
        return (name,)
    return tuple(name.replace("*", str(expert)) for expert in range(experts))


def layers_by_key(linears: Collection[Linear]) -> dict[str, Linear]:
    """Map the key of each matrix of these layers to its layer, in order of the experts."""
    most_matrices = max((len(linear.keys) for linear in linears), default=0)
    layer_by_key = {}
    for expert in range(most_matrices):
        for linear in linears:
            if expert < len(linear.keys):
                layer_by_key[linear.keys[expert]] = linear
    return layer_by_key
