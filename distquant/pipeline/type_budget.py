"""`--export gguf --max-size SIZE`: giving each tensor the type that the budget serves best.

A tensor's cost is measured once, under `q4_k_m`. KL grows with the squared rounding error, so its
cost in any other type follows from that type's error.
"""

import heapq
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

from rich.filesize import decimal

from distquant.engine.jobs.costs import Costs
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.export_size import exact_bytes
from distquant.quant.formats import GGML_TYPES
from distquant.quant.plan import Plan, layer_name
from distquant.writers.request import CheckedRequest

if TYPE_CHECKING:
    from distquant.writers.gguf.pieces import Piece

# This is each type's mean squared error on normally distributed weights, relative to their power.
ERRORS = {
    "q2_k": 7.0e-2,
    "q3_k": 2.1e-2,
    "q4_0": 6.6e-3,
    "iq4_xs": 5.7e-3,
    "iq4_nl": 5.6e-3,
    "q4_k": 5.1e-3,
    "q5_0": 1.6e-3,
    "q5_k": 1.25e-3,
    "q5_1": 1.2e-3,
    "q6_k": 2.8e-4,
    "q8_0": 2.9e-5,
}
# A budget chooses among these, or among the types that take their place in a narrow tensor.
_CHOICES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")


@dataclass(frozen=True)
class _Tensor:
    """One tensor whose type is to be chosen."""

    piece: "Piece"
    weights: int
    sensitivity: float  # This is the KL that it would cause with a relative error of 1.
    types: tuple[str, ...]  # These are the types that it can have, narrowest first.

    def size(self, ggml_type: str) -> float:
        return self.weights * GGML_TYPES[ggml_type].bits / 8


def check_type_budget(checked: CheckedRequest, source: Source) -> None:
    """Refuse a size that the export exceeds even with every tensor in its narrowest type."""
    tensors = _tensors(checked.plan, source, costs=None)
    smallest = _size(checked, _plan_for(checked.plan, source, tensors, allowance=0), source)
    if smallest > (checked.plan.max_size or 0):
        raise UserError(
            f"With every tensor in its narrowest type, this export has {smallest:,} bytes "
            f"({decimal(smallest)}), which is over --max-size. Raise that."
        )


def choose_types(checked: CheckedRequest, costs: Costs, source: Source) -> Plan:
    """Return the plan whose types cause the least KL, by these costs, within the size budget."""
    max_size = checked.plan.max_size
    assert max_size is not None
    tensors = _tensors(checked.plan, source, costs)
    narrowest = _plan_for(checked.plan, source, tensors, allowance=0)
    allowance = max_size - _size(checked, narrowest, source)

    # The embedding's type and the record's length follow the choice, so only files show the size.
    while True:
        plan = _plan_for(checked.plan, source, tensors, allowance)
        excess = _size(checked, plan, source) - max_size
        if excess <= 0 or allowance <= 0:
            return plan
        allowance -= excess


def _tensors(plan: Plan, source: Source, costs: Costs | None) -> list[_Tensor]:
    """List the tensors that the plan quantizes, and that --layers has not given a recipe."""
    from distquant.writers.gguf.mixes import fitted_type, matrix_pieces

    assigned = {layer for part in plan.mix for layer in part.layers}
    tensors = []
    for piece in matrix_pieces(source):
        assert piece.block is not None
        layer = layer_name(piece.block, piece.linears[0])
        measured_type = plan.layer(piece.block, piece.linears[0]).ggml_type
        if measured_type is None or layer in assigned:
            continue
        fitted = {str(fitted_type(ggml_type, piece)) for ggml_type in _CHOICES}
        types = sorted(
            fitted, key=lambda ggml_type: (GGML_TYPES[ggml_type].bits, ERRORS[ggml_type])
        )
        weights = sum(prod(linear.shape) for linear in piece.linears)
        sensitivity = costs[layer] / ERRORS[measured_type] if costs else 0.0
        tensors.append(_Tensor(piece, weights, sensitivity, tuple(types)))
    return tensors


def _plan_for(plan: Plan, source: Source, tensors: list[_Tensor], allowance: float) -> Plan:
    """Return the plan that spends this many bytes more than the narrowest types take."""
    from distquant.writers.gguf.mixes import matrix_pieces, with_types

    chosen = _spend(tensors, allowance)
    by_origin = {(t.piece.block, t.piece.origin): c for t, c in zip(tensors, chosen, strict=True)}
    types = {}
    for piece in matrix_pieces(source):
        assert piece.block is not None
        planned = plan.layer(piece.block, piece.linears[0]).ggml_type
        types[piece] = by_origin.get((piece.block, piece.origin), planned)

    # The tables' costs aren't measured. They get the types of the recipe whose bits are as many.
    total_bytes = sum(tensor.size(name) for tensor, name in zip(tensors, chosen, strict=True))
    mean_bits = 8 * total_bytes / max(1, sum(tensor.weights for tensor in tensors))
    affordable = [name for name in _CHOICES if GGML_TYPES[name].bits <= mean_bits]
    return with_types(plan, source, types, affordable[-1] if affordable else _CHOICES[0])


def _spend(tensors: list[_Tensor], allowance: float) -> list[str]:
    """Widen one tensor after another, always where a byte removes most KL. Return their types."""
    chosen = [tensor.types[0] for tensor in tensors]
    steps: list[tuple[float, int, str, str]] = []

    def add_steps(number: int) -> None:
        tensor = tensors[number]
        now = chosen[number]
        for wider in tensor.types:
            price = tensor.size(wider) - tensor.size(now)
            gain = tensor.sensitivity * (ERRORS[now] - ERRORS[wider])
            if price > 0:
                heapq.heappush(steps, (-gain / price, number, now, wider))

    for number in range(len(tensors)):
        add_steps(number)
    while steps:
        _, number, narrower, wider = heapq.heappop(steps)
        price = tensors[number].size(wider) - tensors[number].size(narrower)
        if chosen[number] == narrower and price <= allowance:
            chosen[number] = wider
            allowance -= price
            add_steps(number)
    return chosen


def with_types_of(plan: Plan, other: Plan) -> Plan:
    """Return a budget's plan with the types that were chosen for another plan."""
    return replace(plan, target_mix=other.target_mix, embedding=other.embedding, head=other.head)


def _size(checked: CheckedRequest, plan: Plan, source: Source) -> int:
    return exact_bytes(replace(checked.export, plan=plan), source)
