"""Mixtures of experts, with each expert as three linear layers, as checkpoints store them.

transformers fuses a block's experts into 3-D parameters, which no hook can see into. These modules
take their place and replay the routing; the router and all else stay transformers' own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.families import Family
from distquant.model.formats.checkpoint import Checkpoint, DerivedRead, Stored


class Expert(nn.Module):
    tokens: Tensor  # during a call: its rows' places in the flattened micro-batch

    def __init__(self, names: list[str], width: int, ffn_width: int, activation: nn.Module) -> None:
        """`names` are those of gate, up and down."""
        super().__init__()
        self._names, self.activation = names, activation
        shapes = [(width, ffn_width), (width, ffn_width), (ffn_width, width)]
        for name, shape in zip(names, shapes, strict=True):
            self.add_module(name, nn.Linear(*shape, bias=False, device="meta"))

    def inner(self, rows: Tensor) -> Tensor:
        gate, up, _ = map(self.get_submodule, self._names)
        return self.activation(gate(rows)) * up(rows)

    def forward(self, rows: Tensor) -> Tensor:
        return self.get_submodule(self._names[2])(self.inner(rows))


class Experts(nn.ModuleList):
    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`hidden` is [tokens, width]; the router's two results are [tokens, experts a token]."""
        output, flat = torch.zeros_like(hidden), chosen.flatten()
        counts = flat.bincount(minlength=len(self)).tolist()
        for expert, picks in zip(self, flat.argsort(stable=True).split(counts), strict=True):
            if len(picks):
                expert.tokens = tokens = picks // chosen.shape[1]
                weighted = expert(hidden[tokens]) * shares.flatten()[picks, None]
                output.index_add_(0, tokens, weighted.to(output.dtype))
        return output


def unfuse_modules(skeleton: Any, family: Family) -> None:
    path, names = _layout(family)
    for block in skeleton.get_submodule(family.blocks):
        fused = block.get_submodule(path)
        count, width, ffn_width = fused.down_proj.shape
        experts = (Expert(names, width, ffn_width, fused.act_fn) for _ in range(count))
        block.set_submodule(path, Experts(experts))


def unfuse_tensors(checkpoint: Checkpoint, family: Family) -> Checkpoint:
    """For a checkpoint that was saved with its experts fused."""
    path, (gate, up, down) = _layout(family)
    split: Checkpoint = {}
    for name, stored in checkpoint.items():
        module, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": (gate, up), "down_proj": (down,)}.get(kind)
        if not (parts and module.endswith(path) and len(stored.shape) == 3):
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


def _layout(family: Family) -> tuple[str, list[str]]:
    """The module that holds a block's experts, and the names of one expert's layers."""
    layers = [family.module_of(f"expert0_{role}") for role in ("gate", "up", "down")]
    return layers[0].partition(".0.")[0], [layer.rpartition(".")[2] for layer in layers]
