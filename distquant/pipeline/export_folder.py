"""An export's folder: what it already holds, and replacing it so that nothing unfinished looks
finished. `distquant.json` in it says what it was made from, and lists its files' checksums."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from distquant.base.files import (
    atomic_folder,
    checksum,
    damaged,
    entries,
    folder_bytes,
    is_start_of,
    json_text,
    read_json,
    write_json,
)
from distquant.base.paths import CARD, RECORD, stays_inside
from distquant.base.progress import progress
from distquant.config import TARGETS
from distquant.engine.pool import Pool
from distquant.engine.ring import run_tasks
from distquant.errors import UserError
from distquant.model.formats.checkpoint import open_file
from distquant.model.opening import source_on_this_node
from distquant.model.source import Source
from distquant.pipeline.card import write_card
from distquant.pipeline.card_marks import Card
from distquant.store.provenance import NO_CALIBRATION, Provenance, differences
from distquant.store.result import Result
from distquant.store.run import Run, content_digest
from distquant.writers import Files, writer_for
from distquant.writers.request import Export
from distquant.writers.servers import servers_of
from distquant.writers.side_files import side_files_digest
from distquant.writers.verification import check_units

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Record = dict[str, Any]
_NO_RECORD: Record = {"files": {}}


class TooLarge(UserError):
    """Only a written export shows its exact size. One that is too large is dropped again."""


@dataclass(frozen=True)
class SizeLimit:
    max_size: int
    reserved: int = 0  # for what the caller will add to a new export

    def check(self, folder: Path, is_new: bool) -> None:
        size = folder_bytes(folder) + (self.reserved if is_new else 0)
        if size > self.max_size:
            raise TooLarge(f"Its export has {size:,} bytes, which is over --max-size.")


def read_record(folder: Path) -> Record:
    record = read_json(folder / RECORD)
    damage = UserError(f"{folder / RECORD} is damaged, or from a later release of distquant.")
    keys = {"target", "plan", "layout", "model", "dtype", "calibration", "files"}
    if record.get("format_version") != FORMAT_VERSION or not record.keys() >= keys:
        raise damage
    try:
        Provenance.from_json(record)
        names = [*record["files"].keys(), *record.get("kept", ())]
    except (TypeError, KeyError, AttributeError, ValueError):
        raise damage from None
    if outside := [name for name in names if not stays_inside(name)]:
        raise UserError(f"{folder / RECORD} names {outside[0]!r}, which is outside the export.")
    return record


def record_of(provenance: Provenance, checksums: dict[str, str]) -> Record:
    return {"format_version": FORMAT_VERSION, **provenance.to_json(), "files": checksums}


def files_digest(record: Record) -> str:
    """Return what a score knows an export's bytes by."""
    return content_digest(record["files"])


def provenance_of(export: Export, source: Source, calibration: str | None = None) -> Provenance:
    """Describe an export that is asked for. Its weights' digest and its arithmetic come from the
    run, once the work is done."""
    return replace(
        Provenance.of_source(source),
        traced_layout=None,
        side_files=side_files_digest(source),
        calibration=calibration if export.plan.needs_statistics else NO_CALIBRATION,
        plan=export.plan,
        target=export.target,
        layout=export.layout_used,
    )


def changes_since(record: Record, run: Run) -> list[str]:
    """Say how an export's weights or statistics differ from those that the run now holds."""
    held = Provenance.from_json(record)
    assert held.plan is not None
    return differences(held, Provenance.of_result(run, held.plan))


def changes_from(
    record: Record, wanted: Provenance, source: Source, trusting: bool = True
) -> list[str]:
    """Say how an export differs from the wanted one. A `trusting` caller accepts one from a
    release that recorded no side files, if its copies of them are the source's."""
    held = Provenance.from_json(record)
    if trusting and held.side_files is None:
        copies = {Path(name).name: digest for name, digest in record["files"].items()}
        companions = source.companions().items()
        if all(name not in copies or copies[name] == checksum(path) for name, path in companions):
            held = replace(held, side_files=wanted.side_files)
    return differences(held, wanted)


def held_record(folder: Path, known: Record | None = None) -> Record | None:
    """`known` is the run's copy of the record, which shows whether the folder's was edited."""
    return known or (read_record(folder) if (folder / RECORD).exists() else None)


@dataclass(frozen=True)
class Destination:
    export: Export
    folder: Path
    provenance: Provenance
    finished: bool  # the folder already holds this export, intact
    overwrite: bool
    held: Record  # the record of what the folder holds

    @classmethod
    def check(
        cls,
        export: Export,
        folder: Path,
        source: Source,
        wanted: Provenance,
        overwrite: bool,
        known: Record | None = None,
    ) -> "Destination":
        """Refuse a folder that isn't ours to replace. `known` is the run's copy of its record."""
        _check_writable(folder)
        held = held_record(folder, known)
        if held is None:
            _refuse_foreign(folder, _NO_RECORD)
            return cls(export, folder, wanted, False, overwrite, _NO_RECORD)
        changed = changes_from(held, wanted, source, trusting=not overwrite)
        faulty = faulty_files(folder, held)
        if not changed and not faulty:
            return cls(export, folder, wanted, True, overwrite, held)
        _refuse_foreign(folder, held)
        if present := entries(folder):
            if changed and not overwrite:
                raise UserError(
                    f"{folder} holds an export with {' and '.join(changed)}. Pass "
                    "--overwrite to replace it, or use another --out."
                )
            if not overwrite:
                refuse_edits(folder, [name for name in faulty if name in present])
            if not changed:
                log.warning("%s is incomplete or altered, and will be written again.", folder)
        return cls(export, folder, wanted, False, overwrite, held)

    def write(
        self,
        result: Result,
        pool: Pool | None,
        limit: SizeLimit | None = None,
        card: Card | None = None,
    ) -> None:
        export = self.export
        with atomic_folder(self.folder) as building:
            checksums = _write_files(_FileTasks(export, result, building), pool)
            # The cheap part of `distquant verify`: every file opens, and one block reads back.
            list(writer_for(export.target).contents(building))
            check_units(export.target, result, export.layout, building, [result.arch.blocks - 1])
            write_json(building / RECORD, record_of(self.provenance, checksums))
            write_card(building, self.folder, card)
            if limit is not None:
                limit.check(building, is_new=True)
            # Again, since the user may have worked in the folder while the job ran.
            _refuse_foreign(self.folder, self.held)
            if not self.overwrite:
                refuse_edits(self.folder, faulty_files(self.folder, self.held), building)


def faulty_files(folder: Path, record: Record) -> list[str]:
    """An export's files, the record included, that are missing or not as they were written."""
    path = folder / RECORD
    intact = path.is_file() and path.read_bytes() == json_text(record).encode()
    return damaged(folder, record["files"]) + ([] if intact else [RECORD])


def refuse_edits(folder: Path, faulty: list[str], rewritten: Path | None = None) -> None:
    """Only a file that is missing or cut short may be replaced unasked.

    The proof is that it is the start of the `rewritten` file. Before there is one, a file that
    still parses is known to be an edit.
    """
    for name in (name for name in faulty if (folder / name).is_file()):
        if rewritten is None:
            edited = _parses(folder / name)
        else:
            edited = not (
                (rewritten / name).exists() and is_start_of(folder / name, rewritten / name)
            )
        if edited:
            raise UserError(
                f"{folder / name} has changed since distquant wrote it. Pass --overwrite to "
                "replace it, or use another --out."
            )


def _parses(path: Path) -> bool:
    parse = {".json": read_json, ".safetensors": open_file, ".pth": open_file}.get(path.suffix)
    with suppress(UserError):
        return bool(parse and parse(path))
    return False


def own_files(record: Record) -> set[str]:
    has_card = record.get("target") in TARGETS and bool(servers_of(record["target"]))
    return {RECORD, *record["files"], *([CARD] if has_card else [])}


def _refuse_foreign(folder: Path, record: Record) -> None:
    """distquant writes no link, so a link is the user's whatever its name."""
    ours = {Path(name) for name in own_files(record)}
    ours |= {name.parent for name in ours}
    for name in entries(folder):
        if Path(name) not in ours or (folder / name).is_symlink():
            raise UserError(
                f"{folder} holds files that distquant didn't write, such as {name}. Move them, or "
                "use another folder."
            )


@dataclass(frozen=True)
class _FileTasks:
    export: Export
    result: Result
    folder: Path

    def possible_here(self) -> bool:
        return self.folder.exists() and (self.result.folder is None or self.result.folder.exists())

    def run(self, name: str) -> str:
        return checksum(self.write(name))

    def write(self, name: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files[name](path)
        return path

    @cached_property
    def files(self) -> Files:
        result = replace(self.result, source=source_on_this_node(self.result.source))
        return writer_for(self.export.target).files(result, self.export.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.export, self.result, self.folder)  # leaves out the cached `files`


def _write_files(tasks: _FileTasks, pool: Pool | None) -> dict[str, str]:
    last = [n for n in tasks.files if n in writer_for(tasks.export.target).written_last]
    first = [name for name in tasks.files if name not in last]
    checksums = {}
    with progress(f"Writing {tasks.export.name}", len(tasks.files)) as advance:
        for names in filter(None, (first, last)):
            for name, value in run_tasks(pool, tasks, names) if pool else _write_here(tasks, names):
                checksums[name] = value
                advance()
    return dict(sorted(checksums.items()))


def _write_here(tasks: _FileTasks, names: list[str]) -> Iterator[tuple[str, str]]:
    """One file's checksum is computed while the next is written."""
    with ThreadPoolExecutor(1) as hasher:
        previous = []
        for name in names:
            previous.append((name, hasher.submit(checksum, tasks.write(name))))
            while previous and previous[0][1].done():
                done, value = previous.pop(0)
                yield done, value.result()
        yield from ((name, value.result()) for name, value in previous)


def _check_writable(folder: Path) -> None:
    parent = next(path for path in folder.parents if path.exists())
    if folder.is_file() or not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"Can't make the folder {folder}. Use another --out.")
