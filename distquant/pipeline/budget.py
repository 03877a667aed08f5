"""`--promote-to RECIPE --max-size SIZE`: spending a size budget where it removes most KL."""

from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.filesize import decimal

from distquant.base.files import checksum, json_text
from distquant.engine.jobs.costs import Costs
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.card import CARD_BYTES
from distquant.pipeline.export_folder import make_record
from distquant.quant.layer_groups import FusedGroup
from distquant.quant.plan import Plan
from distquant.store.provenance import Provenance
from distquant.store.result import Result
from distquant.store.run import ARITHMETIC, content_digest
from distquant.writers import writer_for
from distquant.writers.request import CheckedRequest, Export, Request, SizeBudget, resolve


def exact_bytes(export: Export, source: Source) -> int:
    """Return the size of all the files that an export will have, with room for its model card.

    This reads no weights. The writer is given meta tensors, and says how large each file would be.
    """
    shapes = Result(source, export.plan).shapes()
    files = writer_for(export.target).files(shapes, export.layout)
    total = 0
    checksums = {}
    with TemporaryDirectory() as scratch:
        for name, write in files.items():
            path = Path(scratch, Path(name).name)
            path.touch()
            reported_size = write(path)
            total += reported_size if isinstance(reported_size, int) else path.stat().st_size
            checksums[name] = checksum(path)
    return total + _record_bytes(export, source, checksums) + CARD_BYTES


def _record_bytes(export: Export, source: Source, checksums: dict[str, str]) -> int:
    """Return the size of the export's `distquant.json`."""
    # All digests are equally long, and a dry run has no weights to take the real ones from.
    any_digest = content_digest(None)
    provenance = Provenance(
        model=any_digest,
        weights=any_digest,
        dtype=source.dtype_name,
        rotation=source.rotated,
        side_files=any_digest,
        calibration=any_digest if export.plan.needs_statistics else None,
        plan=export.plan,
        target=export.target,
        layout=export.layout_used,
        arithmetic=ARITHMETIC,
    )
    return len(json_text(make_record(provenance, checksums)).encode())


def check_budget(checked: CheckedRequest, source: Source) -> None:
    """Refuse a size budget that the export exceeds even with no layer promoted."""
    budget = checked.request.choice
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
    """Return about how many bytes a group's weights gain from one plan to the other."""
    narrow = group.format_in(before).weight
    wide = group.format_in(after).weight
    float_bits = 8 * source.in_type(before.dtype).dtype.itemsize
    bits_before = narrow.bits if narrow else 0
    bits_after = wide.bits if wide else float_bits
    weights = sum(prod(linear.shape) for linear in group.linears)
    return weights * (bits_after - bits_before) / 8
