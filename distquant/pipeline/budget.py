"""`--promote-to RECIPE --max-size SIZE`: the layers whose promotion removes most KL for a byte."""

from dataclasses import replace
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.filesize import decimal

from distquant.base.files import checksum, json_text
from distquant.engine.jobs.costs import Costs
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.card import CARD_BYTES
from distquant.pipeline.export_folder import record_of
from distquant.quant.layer_groups import Group
from distquant.store.provenance import Provenance
from distquant.store.result import Result
from distquant.store.run import ARITHMETIC, content_digest
from distquant.writers import writer_for
from distquant.writers.request import Export


def exact_bytes(export: Export, source: Source) -> int:
    """Of every file that the export will have, from shapes alone, with room for its card. A trial
    counts as `hf`."""
    export = replace(export, target=export.target or "hf")
    sizes = []
    checksums = {}
    files = writer_for(export.target).files(Result(source, export.plan).shapes(), export.layout)
    with TemporaryDirectory() as scratch:
        for name, write in files.items():
            (path := Path(scratch, Path(name).name)).touch()
            told = write(path)
            sizes.append(told if isinstance(told, int) else path.stat().st_size)
            checksums[name] = checksum(path)
    # All digests are as long. A dry run may have no weights to take the real ones from.
    digest = content_digest(None)
    provenance = Provenance(
        model=digest,
        weights=digest,
        dtype=source.dtype_name,
        rotation=source.rotated,
        side_files=digest,
        calibration=digest if export.plan.needs_statistics else None,
        plan=export.plan,
        target=export.target,
        layout=export.layout_used,
        arithmetic=ARITHMETIC,
    )
    record = record_of(provenance, checksums)
    return sum(sizes) + len(json_text(record).encode()) + CARD_BYTES


def check_budget(export: Export, source: Source) -> None:
    if export.plan.max_size and (least := exact_bytes(export, source)) > export.plan.max_size:
        raise UserError(
            f"With no layer promoted, this export has {least:,} bytes ({decimal(least)}), which is "
            "over --max-size. Raise that, or start from a smaller recipe."
        )


def within_budget(export: Export, source: Source, before: Costs, after: Costs) -> Export:
    """`before` and `after` are the costs with no group promoted, and with all of them."""
    plan, promoted = export.plan, export.promoting(export.promotable(source), source).plan
    assert plan.max_size is not None

    def added(group: Group) -> float:
        low, high = (each.layer(group.block, group.linears[0]).weight for each in (plan, promoted))
        bits = (high.bits if high else 8 * source.in_type(plan.dtype).dtype.itemsize) - (
            low.bits if low else 0
        )
        return sum(prod(linear.shape) for linear in group.linears) * bits / 8

    gains = {g: before[g.names[0]] - after[g.names[0]] for g in export.promotable(source)}
    ranked = sorted((g for g in gains if gains[g] > 0), key=lambda g: -gains[g] / added(g))
    spare = plan.max_size - exact_bytes(export, source)
    while True:
        chosen, spent = [], 0.0
        for group in ranked:
            if spent + added(group) <= spare:
                chosen.append(group)
                spent += added(group)
        decided = export.promoting(chosen, source)
        # Labels and the scales of rows add a little, which only the files' own layout shows.
        if (excess := exact_bytes(decided, source) - plan.max_size) <= 0 or not chosen:
            return decided
        spare = int(min(spent - 1, spare - excess))
