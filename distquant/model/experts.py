"""Running a mixture of experts as stacked layers: one each for all experts' gate, up and down.

transformers multiplies by its 3-D parameters inside one function, which no hook can see into. So
`Experts` takes that module's place. The router and the gating stay transformers' own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from distquant.model.deferred import ExpertIndex, values_at_once
from distquant.model.kernels import add_rows, take_rows
from distquant.model.layout import ExpertsForm, Linear

GATE = "expert*_gate"
UP = "expert*_up"
DOWN = "expert*_down"
ROLES = (GATE, UP, DOWN)
INNER_SITE = "expert*_out"  # the input of each expert's `down`

# These classes have the usual parameters, but not transformers' common interface for experts.
# They are given every token once for each expert.
_REPEATED_CLASSES = ("Llama4TextExperts",)
_ONE_EXPERTS_WEIGHT = re.compile(r"experts\.\*\.(\w+)\.weight")

# An expert joins a chunk if it has this share of the rows of the chunk's busiest expert.
_SIMILAR_LOAD = 0.6
# If the busiest has no more rows than this, any expert may join. More rows are padded to a multiple
# of this number, since kernels are planned anew for each shape.
_FEW_ROWS = 32


def find_expert_forms(block: nn.Module, matrix_names: dict[str, list[str]]) -> list[ExpertsForm]:
    """Describe each module of a block that holds experts.

    `matrix_names` is from `expert_matrix_names`.
    """
    forms = []
    for name, module in block.named_modules():
        is_repeated = type(module).__name__ in _REPEATED_CLASSES
        if not (is_repeated or hasattr(module, "has_gate")):
            continue

        if getattr(module, "has_gate", True):
            published_inputs = matrix_names.get("gate_up_proj")
            input_layers = published_inputs or ["gate_proj", "up_proj"]
        else:
            published_inputs = matrix_names.get("up_proj")
            input_layers = published_inputs or ["up_proj"]
        output_layers = matrix_names.get("down_proj", ["down_proj"])
        form = ExpertsForm(
            module=name,
            layers=(*input_layers, *output_layers),
            loads_apart=bool(published_inputs),
            transposed=is_repeated or module.is_transposed,
            alternating=not (is_repeated or module.is_concatenated),
            repeated=is_repeated,
        )
        forms.append(form)
    return forms


def expert_matrix_names(model: Any) -> dict[str, list[str]]:
    """Map each 3-D parameter that transformers stacks as it loads to one expert's matrices in it.

    For Mixtral, `gate_up_proj` maps to `w1` and `w3`.
    """
    matrix_names = {}
    for conversion in get_model_conversion_mapping(model):
        matches = [_ONE_EXPERTS_WEIGHT.search(pattern) for pattern in conversion.source_patterns]
        if all(matches):
            parameter = conversion.target_patterns[0].rpartition(".")[2]
            matrix_names[parameter] = [match[1] for match in matches if match]
    return matrix_names


def expert_layers(block: Any, form: ExpertsForm) -> dict[str, Linear]:
    """Return the stacked layers of a block's experts by role: gate (if any), up and down."""
    down = block.get_submodule(form.module).down_proj
    count, hidden_size, intermediate_size = down.mT.shape if form.transposed else down.shape
    roles = ROLES[-len(form.layers) :]

    linears = {}
    for role, name in zip(roles, form.layers, strict=True):
        fused_group: tuple[str, ...]
        if role == DOWN:
            shape = (count, hidden_size, intermediate_size)
            fused_group = (DOWN,)
        else:
            shape = (count, intermediate_size, hidden_size)
            fused_group = roles[:-1]
        linears[role] = Linear(role, f"{form.module}.*.{name}", shape, "feed_forward", fused_group)
    return linears


@dataclass(frozen=True)
class Routed:
    """A chunk of experts that run as one batched product, and the tokens that each expert is given.

    Every expert is padded to the same number of rows by repeating its last, which changes no
    maximum.
    """

    numbers: list[int]  # the experts' numbers
    counts: list[int]  # each expert's number of rows before padding
    experts: Tensor  # `numbers`, on the device
    tokens: Tensor  # [experts, rows]: each row's position in the flattened micro-batch, ascending
    real: Tensor  # [experts, rows]: False where a row is padding

    @property
    def stack_index(self) -> ExpertIndex:
        """An index of these experts in a stack. For one expert it is a slice, to copy nothing."""
        if len(self.numbers) > 1:
            return self.experts
        return slice(self.numbers[0], self.numbers[0] + 1)


# This maps [experts, rows, in] and those experts' index to [experts, rows, out].
Product = Callable[[Tensor, ExpertIndex], Tensor]


class StackedLinear(nn.Module):
    """One linear layer of all the experts, whose weights are [experts, out, in].

    It is a module so that hooks can see a chunk's rows, [experts, rows, in], and their `Routed`.
    """

    def __init__(self, shape: tuple[int, ...], product: Product) -> None:
        super().__init__()
        self.shape = shape
        self.product = product

    def forward(self, rows: Tensor, routed: Routed) -> Tensor:
        return self.product(rows, routed.stack_index)


class Experts(nn.Module):
    """The module that replaces transformers' `original` experts, and runs them in chunks."""

    def __init__(self, original: Any, form: ExpertsForm, layers: list[StackedLinear]) -> None:
        super().__init__()
        self._form = form
        self._layers = layers
        # A plain assignment would make it a child, whose parameters would count as this module's.
        self.__dict__["_original"] = original
        # The layers get the names that the layout gives them, such as `mlp.experts.*.w1`.
        self.add_module("*", nn.ModuleDict(dict(zip(form.layers, layers, strict=True))))

    def inner(self, rows: Tensor, experts: ExpertIndex) -> Tensor:
        """Return the input of some experts' `down` for [experts, rows, in], unseen by any hook."""
        return self._activate(*(layer.product(rows, experts) for layer in self._layers[:-1]))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Take the original module's arguments, and return its output, [tokens, channels]."""
        # The families name these arguments differently, but pass them in one order.
        hidden, *routing = (*args, *kwargs.values())
        # The sum is rounded once, as in transformers, so that the experts' order doesn't show.
        output = torch.zeros_like(hidden, dtype=torch.float32)
        if self._form.repeated:
            self._add_repeated(output, hidden)
        else:
            self._add_weighted(output, hidden, *routing)
        return output.to(hidden.dtype)

    def routes(self, chosen: Tensor, tokens: Tensor) -> Iterator[tuple[Routed, Tensor]]:
        """Sort the router's picks by expert, and yield the experts in chunks of similar load.

        Pick `i` sends token `tokens[i]` to expert `chosen[i]`. A pick whose expert number is out of
        range is dropped. In a chunk, each expert has one row for each of its picks, and is padded
        to the length of the busiest. The chunk comes with the index of the pick in each row, as
        [experts, rows]. The host waits for the device only once, to learn the loads.
        """
        expert_count, *matrix_shape = self._layers[0].shape
        device = chosen.device
        sorted_experts, sorted_picks = chosen.sort(stable=True)
        edges = torch.searchsorted(sorted_experts, torch.arange(expert_count + 1, device=device))

        # From here on, the experts are in order of their loads, the busiest first.
        experts = edges.diff().argsort(descending=True, stable=True)
        first_picks = edges[experts, None]
        loads = edges.diff()[experts, None]
        # These are the host's copies of `experts` and `loads`.
        numbers, counts = torch.stack([experts, loads[:, 0]]).tolist()

        for chunk in _chunks_of_similar_load(counts, matrix_shape, values_at_once(device)):
            row_numbers = torch.arange(_padded_rows(counts[chunk.start]), device=device)
            picks = sorted_picks[first_picks[chunk] + row_numbers.minimum(loads[chunk] - 1)]
            is_real = row_numbers < loads[chunk]
            routed = Routed(numbers[chunk], counts[chunk], experts[chunk], tokens[picks], is_real)
            yield routed, picks

    def _add_weighted(self, output: Tensor, hidden: Tensor, chosen: Tensor, shares: Tensor) -> None:
        """Add to `output` the results of each token's chosen experts, weighted by their shares.

        `hidden` is [tokens, channels], and `chosen` and `shares` are [tokens, choices].
        """
        token_of_pick = torch.arange(chosen.numel(), device=hidden.device) // chosen.shape[-1]
        for routed, picks in self.routes(chosen.flatten(), token_of_pick):
            result = self._run_chunk(take_rows(hidden, routed.tokens), routed)
            weights = take_rows(shares.flatten(), picks) * routed.real
            add_rows(output, routed.tokens, result * weights[..., None])

    def _add_repeated(self, output: Tensor, hidden: Tensor) -> None:
        """Add the experts' results to `output`, where `hidden` is [experts * tokens, channels].

        A row of `hidden` is all zeros if its token is not routed to its expert, and is skipped.
        """
        expert_count = self._layers[0].shape[0]
        token_count = len(hidden) // expert_count
        row_numbers = torch.arange(len(hidden), device=hidden.device)
        chosen = (row_numbers // token_count).where(hidden.any(-1), expert_count)
        for routed, rows in self.routes(chosen, row_numbers % token_count):
            result = self._run_chunk(take_rows(hidden, rows), routed)
            add_rows(output, rows, result * routed.real[..., None])

    def _run_chunk(self, rows: Tensor, routed: Routed) -> Tensor:
        """Run a chunk of experts on their rows, [experts, rows, channels]."""
        *input_layers, down = self._layers
        inner = self._activate(*(layer(rows, routed) for layer in input_layers))
        result = down(inner, routed)

        original = self.__dict__["_original"]
        if not getattr(original, "has_post_expert_norm", False):
            return result
        expert_of_row = routed.experts[:, None].expand_as(routed.tokens).flatten()
        return original._apply_post_expert_norm(result.flatten(0, 1), expert_of_row).view_as(result)

    def _activate(self, *outputs: Tensor) -> Tensor:
        """Apply the model's own activation to the outputs of gate and up, or of up alone."""
        original = self.__dict__["_original"]
        if len(outputs) == 1:
            return original.act_fn(outputs[0])
        gate, up = outputs
        if self._form.repeated:
            return up * original.act_fn(gate)
        # The model's function takes one matrix, with the channels as its fused layer gives them.
        fused = torch.stack([gate, up], -1 if self._form.alternating else -2)
        return original._apply_gate(fused.flatten(-2).flatten(0, 1)).view_as(up)


def _chunks_of_similar_load(
    counts: list[int], matrix_shape: list[int], most_values: int
) -> Iterator[slice]:
    """Cut the experts into chunks, given each one's count of rows, the greatest first.

    A chunk's weights fit in `most_values`, and so do its rows, unless it is one expert. Experts
    with no rows are left out.
    """
    long_side = max(matrix_shape)
    short_side = min(matrix_shape)
    start = 0
    while start < len(counts) and counts[start] > 0:
        busiest = counts[start]
        most_experts = max(1, most_values // (long_side * max(short_side, busiest)))
        fewest_rows = _SIMILAR_LOAD * busiest if busiest > _FEW_ROWS else 1
        size = sum(count >= fewest_rows for count in counts[start : start + most_experts])
        yield slice(start, start + size)
        start += size


def _padded_rows(rows: int) -> int:
    """Round a number of rows up to a multiple of `_FEW_ROWS`, unless it is below that."""
    if rows <= _FEW_ROWS:
        return rows
    return rows + (-rows) % _FEW_ROWS
