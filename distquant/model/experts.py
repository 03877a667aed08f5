"""Mixtures of experts, as stacked layers: every expert's gate, up and down.

transformers multiplies by its 3-D parameters inside one function, which no hook can see into.
`Experts` takes that module's place. The router and the gating stay transformers' own.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from distquant.model.layout import ExpertsForm, Linear

GATE, UP, DOWN = ROLES = ("expert*_gate", "expert*_up", "expert*_down")
INNER_SITE = "expert*_out"
# Outside transformers' common interface for experts, but with the same parameters.
_REPEATED = ("Llama4TextExperts",)


def forms_in(block: nn.Module, apart: dict[str, list[str]]) -> list[ExpertsForm]:
    """The modules of a block that hold experts. `apart` is the model's `names_apart`."""
    forms = []
    for name, module in block.named_modules():
        repeated = type(module).__name__ in _REPEATED
        if not (repeated or hasattr(module, "has_gate")):
            continue
        usual = ["gate_proj", "up_proj"] if getattr(module, "has_gate", True) else ["up_proj"]
        inward = apart.get("gate_up_proj" if usual[1:] else "up_proj")
        forms.append(
            ExpertsForm(
                name,
                (*(inward or usual), *apart.get("down_proj", ["down_proj"])),
                loads_apart=bool(inward),
                transposed=repeated or module.is_transposed,
                alternating=not (repeated or module.is_concatenated),
                repeated=repeated,
            )
        )
    return forms


def names_apart(model: Any) -> dict[str, list[str]]:
    """For each 3-D parameter that transformers can stack as it loads, its matrices' names."""
    names = {}
    for conversion in get_model_conversion_mapping(model):
        found = [re.search(r"experts\.\*\.(\w+)\.weight", p) for p in conversion.source_patterns]
        if all(found):
            names[conversion.target_patterns[0].rpartition(".")[2]] = [f[1] for f in found if f]
    return names


def expert_layers(block: Any, form: ExpertsForm) -> dict[str, Linear]:
    down = block.get_submodule(form.module).down_proj
    count, hidden_size, intermediate_size = (down.mT if form.transposed else down).shape
    roles, linears = ROLES[-len(form.layers) :], {}
    for role, name in zip(roles, form.layers, strict=True):
        shape, group = (count, intermediate_size, hidden_size), roles[:-1]
        if role == DOWN:
            shape, group = (count, hidden_size, intermediate_size), (DOWN,)
        linears[role] = Linear(role, f"{form.module}.*.{name}", shape, "feed_forward", group)
    return linears


class StackedLinear(nn.Module):
    """A hook is given the rows and the expert."""

    def __init__(self, products: list[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.products = products

    def forward(self, rows: Tensor, expert: int) -> Tensor:
        return self.products[expert](rows)


class Experts(nn.Module):
    tokens: Tensor  # while an expert runs: its rows' places in the flattened micro-batch

    def __init__(self, original: Any, form: ExpertsForm, layers: list[StackedLinear]) -> None:
        super().__init__()
        self._form, self._layers, self._count = form, layers, len(layers[0].products)
        # Not a child, whose parameters would count as this module's.
        self.__dict__["_original"] = original
        # Under the names that the layout gives them, such as `mlp.experts.*.w1`.
        self.add_module("*", nn.ModuleDict(dict(zip(form.layers, layers, strict=True))))

    def inner(self, rows: Tensor, expert: int) -> Tensor:
        """The input of an expert's `down`."""
        original: Any = self._original
        *gate, up = (layer(rows, expert) for layer in self._layers[:-1])
        if not gate:
            return original.act_fn(up)
        if self._form.repeated:
            return up * original.act_fn(*gate)
        both = torch.stack([*gate, up], -1 if self._form.alternating else -2)
        return original._apply_gate(both.flatten(-2))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Takes [tokens, channels], and the router's choices and shares: [tokens, choices]."""
        hidden, *routing = (*args, *kwargs.values())
        output = torch.zeros_like(hidden)
        if self._form.repeated:
            given, taken = (t.view(self._count, -1, t.shape[-1]) for t in (hidden, output))
            for expert, rows in enumerate(given):
                if len(tokens := rows.any(-1).nonzero()[:, 0]):
                    taken[expert, tokens] = self._run(rows, tokens, expert)
            return output
        chosen, shares = routing
        for expert, picks in self.picks(chosen.flatten()):
            tokens = picks // chosen.shape[-1]
            weighted = self._run(hidden, tokens, expert) * shares.flatten()[picks, None]
            output.index_add_(0, tokens, weighted.to(output.dtype))
        return output

    def picks(self, chosen: Tensor) -> Iterator[tuple[int, Tensor]]:
        """A choice past the last expert means none."""
        each = chosen.argsort(stable=True).split(chosen.bincount().tolist())[: self._count]
        return ((expert, picks) for expert, picks in enumerate(each) if len(picks))

    def _run(self, hidden: Tensor, tokens: Tensor, expert: int) -> Tensor:
        self.tokens = tokens
        result = self._layers[-1](self.inner(hidden[tokens], expert), expert)
        original: Any = self._original
        if getattr(original, "has_post_expert_norm", False):
            return original._apply_post_expert_norm(result, torch.full_like(tokens, expert))
        return result
