"""The exact size of an export that is not written yet, for the size budgets."""

from pathlib import Path
from tempfile import TemporaryDirectory

from distquant.base.files import checksum, json_text
from distquant.model.source import Source
from distquant.pipeline.card import CARD_BYTES
from distquant.pipeline.export_folder import make_record
from distquant.store.provenance import Provenance
from distquant.store.result import Result
from distquant.store.run import ARITHMETIC, content_digest
from distquant.writers import writer_for
from distquant.writers.request import Export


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
