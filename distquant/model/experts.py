"""Mixtures of experts, as three stacked layers: every expert's gate, up and down.

transformers multiplies by its 3-D parameters inside one function, which no hook can see into.
`Experts` takes that module's place. The router and the gating stay transformers' own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.families import ExpertNames, Family, Site
from distquant.model.formats.checkpoint import Checkpoint, DerivedRead, Stored
from distquant.model.kernels import linear
from distquant.model.layout import Linear

GATE, UP, DOWN = ROLES = ("expert*_gate", "expert*_up", "expert*_down")
# transformers' parameters, and which of those three each holds.
STACKED = {"gate_up_proj": slice(0, 2), "down_proj": slice(2, 3)}


def holds_experts(block: nn.Module, family: Family) -> bool:
    return family.experts is not None and family.experts.module in dict(block.named_modules())


def expert_layers(block: Any, names: ExpertNames) -> tuple[dict[str, Linear], list[Site]]:
    count, hidden_size, intermediate_size = block.get_submodule(names.module).down_proj.shape
    inward = (count, intermediate_size, hidden_size), (GATE, UP)
    outward = (count, hidden_size, intermediate_size), (DOWN,)
    linears = {
        role: Linear(role, f"{names.module}.*.{name}", shape, "feed_forward", group)
        for role, name, (shape, group) in zip(
            ROLES, names.layers, (inward, inward, outward), strict=True
        )
    }
    return linears, [
        Site("mlp_in", (GATE, UP), norm="mlp_norm", router="router"),
        Site("expert*_out", (DOWN,), producer=UP, per_expert=True),
    ]


class StackedLinear(nn.Module):
    """Its matrices may lie on several devices. A hook is given the rows and the expert."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__()
        self._matrices = matrices

    def forward(self, rows: Tensor, expert: int) -> Tensor:
        matrix = self._matrices[expert]
        return linear(rows.to(matrix.device), matrix).to(rows.device)


class Experts(nn.Module):
    tokens: Tensor  # while an expert runs: its rows' places in the flattened micro-batch

    def __init__(self, original: Any, names: ExpertNames, matrices: list[list[Tensor]]) -> None:
        """`matrices` are those of gate, up and down."""
        super().__init__()
        self._gating: Callable[[Tensor], Tensor] = original._apply_gate
        self._layers, self._count = [StackedLinear(each) for each in matrices], len(matrices[0])
        # Under the names that the layout gives them, such as `mlp.experts.*.w1`.
        self.add_module("*", nn.ModuleDict(dict(zip(names.layers, self._layers, strict=True))))

    def inner(self, rows: Tensor, expert: int) -> Tensor:
        """The input of an expert's `down`."""
        return self._gating(torch.cat([layer(rows, expert) for layer in self._layers[:2]], -1))

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`hidden` is [tokens, channels]; the router's results are [tokens, experts a token]."""
        output, flat = torch.zeros_like(hidden), chosen.flatten()
        counts = flat.bincount(minlength=self._count).tolist()
        for expert, picks in enumerate(flat.argsort(stable=True).split(counts)):
            if len(picks):
                self.tokens = tokens = picks // chosen.shape[1]
                result = self._layers[2](self.inner(hidden[tokens], expert), expert)
                weighted = result * shares.flatten()[picks, None]
                output.index_add_(0, tokens, weighted.to(output.dtype))
        return output


def one_by_one(checkpoint: Checkpoint, names: ExpertNames | None) -> Checkpoint:
    """transformers' 3-D parameters as a matrix for each expert, which most checkpoints hold."""
    if names is None:
        return checkpoint
    split: Checkpoint = {}
    for name, stored in checkpoint.items():
        module, _, kind = name.rpartition(".")
        parts = names.layers[STACKED.get(kind, slice(0))]
        if not (parts and module.endswith(names.module) and len(stored.shape) == 3):
            split[name] = stored
            continue
        shape = (stored.shape[1] // len(parts), stored.shape[2])
        for expert in range(stored.shape[0]):
            for number, part in enumerate(parts):
                read = DerivedRead(partial(_read_part, expert, number, len(parts)), (stored,))
                split[f"{module}.{expert}.{part}.weight"] = Stored(shape, stored.dtype, read)
    return split


def _read_part(expert: int, number: int, parts: int, fused: Stored, rows: slice) -> Tensor:
    return fused.read(slice(expert, expert + 1))[0].chunk(parts)[number][rows]
