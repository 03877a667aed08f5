"""Mixtures of experts, as stacked layers: every expert's gate, up and down.

transformers multiplies by its 3-D parameters inside one function, which no hook can see into.
`Experts` takes that module's place. The router and the gating stay transformers' own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from distquant.model.deferred import Some, at_once
from distquant.model.kernels import add_rows, take_rows
from distquant.model.layout import ExpertsForm, Linear

GATE, UP, DOWN = ROLES = ("expert*_gate", "expert*_up", "expert*_down")
INNER_SITE = "expert*_out"
# Outside transformers' common interface for experts, but with the same parameters.
_REPEATED = ("Llama4TextExperts",)
# Experts run together if they have this share of the busiest one's rows, or if it has few.
# More rows are padded to a multiple of that few, since kernels are planned anew for each shape.
_ALIKE, _FEW_ROWS = 0.6, 32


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


@dataclass(frozen=True)
class Routed:
    """Experts that run as one batched product. Each one's last row is repeated, to give them all as
    many as the busiest has, which changes no maximum."""

    numbers: list[int]
    counts: list[int]  # of their own rows
    experts: Tensor  # `numbers`, on the device
    tokens: Tensor  # [experts, rows], ascending: the rows' places in the flattened micro-batch
    real: Tensor  # [experts, rows] bool

    @property
    def some(self) -> Some:
        """An index into a stack, which for a lone expert copies nothing."""
        return self.experts if self.numbers[1:] else slice(self.numbers[0], self.numbers[0] + 1)


Product = Callable[[Tensor, Some], Tensor]


class StackedLinear(nn.Module):
    """A hook is given the rows, [experts, rows, in], and their `Routed`."""

    def __init__(self, shape: tuple[int, ...], product: Product) -> None:
        super().__init__()
        self.shape, self.product = shape, product

    def forward(self, rows: Tensor, routed: Routed) -> Tensor:
        return self.product(rows, routed.some)


class Experts(nn.Module):
    def __init__(self, original: Any, form: ExpertsForm, layers: list[StackedLinear]) -> None:
        super().__init__()
        self._form, self._layers = form, layers
        # Not a child, whose parameters would count as this module's.
        self.__dict__["_original"] = original
        # Under the names that the layout gives them, such as `mlp.experts.*.w1`.
        self.add_module("*", nn.ModuleDict(dict(zip(form.layers, layers, strict=True))))

    def inner(self, rows: Tensor, experts: Some) -> Tensor:
        """The inputs of some experts' `down`. No hook sees this."""
        return self._gated(*(layer.product(rows, experts) for layer in self._layers[:-1]))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Takes [tokens, channels], and the router's choices and shares: [tokens, choices]."""
        hidden, *routing = (*args, *kwargs.values())
        # Rounded once, as transformers does, so that the experts' order doesn't show.
        output, count = torch.zeros_like(hidden, dtype=torch.float32), self._layers[0].shape[0]
        if self._form.repeated:
            tokens, picks = len(hidden) // count, torch.arange(len(hidden), device=hidden.device)
            chosen = (picks // tokens).where(hidden.any(-1), count)
            for routed, rows in self.routes(chosen, picks % tokens):
                result = self._run(take_rows(hidden, rows), routed)
                add_rows(output, rows, result * routed.real[..., None])
            return output.to(hidden.dtype)
        chosen, shares = routing
        picks = torch.arange(chosen.numel(), device=hidden.device)
        for routed, own in self.routes(chosen.flatten(), picks // chosen.shape[-1]):
            result = self._run(take_rows(hidden, routed.tokens), routed)
            weights = take_rows(shares.flatten(), own) * routed.real
            add_rows(output, routed.tokens, result * weights[..., None])
        return output.to(hidden.dtype)

    def routes(self, chosen: Tensor, tokens: Tensor) -> Iterator[tuple[Routed, Tensor]]:
        """From each pick's expert and token: each batch of experts, and its rows' picks. A choice
        past the last expert means none. The host waits for the device once, for the loads."""
        count, *sides = self._layers[0].shape
        chosen, picks = chosen.sort(stable=True)
        edges = torch.searchsorted(chosen, torch.arange(count + 1, device=chosen.device))
        order = edges.diff().argsort(descending=True, stable=True)
        starts, loads = edges[order, None], edges.diff()[order, None]
        numbers, counts = torch.stack([order, loads[:, 0]]).tolist()
        sizes = _batch_sizes(counts, max(sides), min(sides), at_once(chosen.device))
        for start, end in pairwise(accumulate(sizes, initial=0)):
            rows = counts[start] + -counts[start] % _FEW_ROWS * (counts[start] > _FEW_ROWS)
            places, own = torch.arange(rows, device=chosen.device), slice(start, end)
            taken = picks[starts[own] + places.minimum(loads[own] - 1)]
            real = places < loads[own]
            yield Routed(numbers[own], counts[own], order[own], tokens[taken], real), taken

    def _run(self, rows: Tensor, routed: Routed) -> Tensor:
        inner = self._gated(*(layer(rows, routed) for layer in self._layers[:-1]))
        result, original = self._layers[-1](inner, routed), self.__dict__["_original"]
        if not getattr(original, "has_post_expert_norm", False):
            return result
        experts = routed.experts[:, None].expand_as(routed.tokens).flatten()
        return original._apply_post_expert_norm(result.flatten(0, 1), experts).view_as(result)

    def _gated(self, *outputs: Tensor) -> Tensor:
        (*gate, up), original = outputs, self.__dict__["_original"]
        if not gate:
            return original.act_fn(up)
        if self._form.repeated:
            return up * original.act_fn(*gate)
        both = torch.stack([*gate, up], -1 if self._form.alternating else -2)
        return original._apply_gate(both.flatten(-2).flatten(0, 1)).view_as(up)


def _batch_sizes(counts: list[int], width: int, height: int, values: int) -> Iterator[int]:
    """How many experts go in each batch, from their loads, the greatest first. Their weights and
    their rows each fit in `values`."""
    start = 0
    while start < len(counts) and (busiest := counts[start]):
        room = max(1, values // (width * max(height, busiest)))
        least = _ALIKE * busiest if busiest > _FEW_ROWS else 1
        yield (size := sum(count >= least for count in counts[start : start + room]))
        start += size
