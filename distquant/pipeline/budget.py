"""`--promote-to RECIPE --max-size SIZE`: spending a size budget where it removes most KL."""

from math import prod

from rich.filesize import decimal

from distquant.engine.jobs.costs import Costs
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.export_size import exact_bytes
from distquant.pipeline.type_budget import check_type_budget
from distquant.quant.layer_groups import FusedGroup
from distquant.quant.plan import Plan
from distquant.writers.request import (
    CheckedRequest,
    Export,
    Request,
    SizeBudget,
    TypeBudget,
    resolve,
)


def check_budget(checked: CheckedRequest, source: Source) -> None:
    """Refuse a size budget that the export exceeds even with no layer promoted."""
    budget = checked.request.choice
    if isinstance(budget, TypeBudget):
        check_type_budget(checked, source)
    if not isinstance(budget, SizeBudget):
        return
    smallest = _export_size(checked.plan, checked.request, source)
    if smallest > budget.max_size:
        raise UserError(
            f"With no layer promoted, this export has {smallest:,} bytes ({decimal(smallest)}), "
            "which is over --max-size. Raise that, or start from a smaller recipe."
        )


def spend_budget(
    checked: CheckedRequest, all_promoted: Plan, costs: dict[Plan, Costs], source: Source
) -> Plan:
    """Return the plan that promotes the groups which save most KL for a byte, within the budget.

    `costs` holds those of `checked.plan`, which promotes no group, and of `all_promoted`.
    """
    request = checked.request
    assert isinstance(request.choice, SizeBudget)
    max_size = request.choice.max_size
    costs_before = costs[checked.plan]
    costs_after = costs[all_promoted]

    prices: dict[FusedGroup, float] = {}
    gains_per_byte: dict[FusedGroup, float] = {}
    for group in checked.candidates(source.arch):
        gain = costs_before[group.key] - costs_after[group.key]
        if gain > 0:
            prices[group] = _added_bytes(group, checked.plan, all_promoted, source)
            gains_per_byte[group] = gain / prices[group]
    ranked = sorted(gains_per_byte, key=lambda group: -gains_per_byte[group])

    allowance = max_size - _export_size(checked.plan, request, source)
    while True:
        chosen = []
        spent = 0.0
        for group in ranked:
            if spent + prices[group] <= allowance:
                chosen.append(group)
                spent += prices[group]

        # The prices leave out labels and the scales of rows, so only the files show the true size.
        plan = resolve(request, source, chosen)
        excess = _export_size(plan, request, source) - max_size
        if excess <= 0 or not chosen:
            return plan
        allowance = int(min(spent - 1, allowance - excess))


def _export_size(plan: Plan, request: Request, source: Source) -> int:
    """Return the size of the request's export under this plan. With no target, size it as `hf`."""
    return exact_bytes(Export(request.target or "hf", plan, request.layout), source)


def _added_bytes(group: FusedGroup, before: Plan, after: Plan, source: Source) -> float:
    """Return about how many bytes a group's weights gain from one plan to the other.

    A format's `bits` include its groups' scales and zero points, but not a scale for each row.
    """
    narrow = group.format_in(before).weight
    wide = group.format_in(after).weight
    assert narrow is not None  # Only quantized groups are promoted.
    float_bits = 8 * source.in_type(before.dtype).dtype.itemsize
    bits_after = wide.bits if wide else float_bits
    weights = sum(prod(linear.shape) for linear in group.linears)
    return weights * (bits_after - narrow.bits) / 8
