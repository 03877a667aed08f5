"""An export's folder: checking what it holds, and replacing it without losing the user's files.

The folder's record, `distquant.json`, says what the export was made from and lists the checksums
of its files. A new export is built beside the folder and renamed into place, so nothing unfinished
ever looks finished.
"""

import logging
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from distquant.base.files import (
    atomic_folder,
    checksum,
    damaged_files,
    folder_bytes,
    is_prefix_of,
    json_text,
    leaf_paths,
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
from distquant.model.source import Source
from distquant.model.this_node import source_on_this_node
from distquant.pipeline.card import ExportCard, write_card
from distquant.store.provenance import NO_CALIBRATION, Provenance, differences
from distquant.store.result import Result
from distquant.store.run import Run, content_digest
from distquant.writers import Files, writer_for
from distquant.writers.request import Export
from distquant.writers.side_files import side_files_digest
from distquant.writers.verification import check_units

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Record = dict[str, Any]  # This is the content of `distquant.json`.
_NO_RECORD: Record = {"files": {}}
_REQUIRED_KEYS = {"target", "plan", "layout", "model", "dtype", "calibration", "files"}


class TooLarge(UserError):
    """An export turned out larger than --max-size once it was written, and is dropped again."""


@dataclass(frozen=True)
class SizeLimit:
    """The most bytes that an export's folder may have."""

    max_size: int
    reserved: int = 0  # A new export must leave this many bytes for what the caller will add.

    def check(self, folder: Path, is_new: bool) -> None:
        """Raise `TooLarge` if the folder is over the limit."""
        size = folder_bytes(folder)
        if is_new:
            size += self.reserved
        if size > self.max_size:
            raise TooLarge(f"Its export has {size:,} bytes, which is over --max-size.")


def read_record(folder: Path) -> Record:
    """Read an export's record. Refuse one that is malformed, or lists a file outside the folder."""
    record = read_json(folder / RECORD)
    unreadable = UserError(f"{folder / RECORD} is damaged, or from a later release of distquant.")
    if record.get("format_version") != FORMAT_VERSION or not record.keys() >= _REQUIRED_KEYS:
        raise unreadable
    try:
        Provenance.from_json(record)
        names = [*record["files"].keys(), *record.get("kept", ())]
    except (TypeError, KeyError, AttributeError, ValueError):
        raise unreadable from None

    for name in names:
        if not stays_inside(name):
            raise UserError(f"{folder / RECORD} names {name!r}, which is outside the export.")
    return record


def make_record(provenance: Provenance, checksums: dict[str, str]) -> Record:
    """Build an export's record from what it was made from, and its files' checksums."""
    return {"format_version": FORMAT_VERSION, **provenance.to_json(), "files": checksums}


def existing_record(folder: Path, record_in_run: Record | None = None) -> Record | None:
    """Return the record of the export in this folder, or None if there is no export.

    `record_in_run` is the run's copy of the record. It wins, since the folder's own may have been
    edited.
    """
    if record_in_run:
        return record_in_run
    return read_record(folder) if (folder / RECORD).exists() else None


def files_digest(record: Record) -> str:
    """Return one digest of all an export's files, which ties a score to those exact bytes."""
    return content_digest(record["files"])


def export_file_names(record: Record) -> set[str]:
    """Return the names of all files that belong to an export, with its record and any card."""
    names = {RECORD, *record["files"]}
    target = record.get("target")
    if target in TARGETS and writer_for(target).servers:
        names.add(CARD)
    return names


def export_provenance(export: Export, source: Source, calibration: str | None = None) -> Provenance:
    """Describe what an export will be made from, given the digest of its calibration.

    The weights' digest and the arithmetic's version are left open until the run has done the work.
    """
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
    exported = Provenance.from_json(record)
    assert exported.plan is not None
    return differences(exported, Provenance.of_result(run, exported.plan))


def changes_from(
    record: Record, requested: Provenance, source: Source, trusting: bool = True
) -> list[str]:
    """Say how an existing export differs from the requested one.

    The first release recorded no digest of the side files. A `trusting` caller accepts such an
    export if its copies of those files equal the source's.
    """
    exported = Provenance.from_json(record)
    if trusting and exported.side_files is None and _side_files_match_source(record, source):
        exported = replace(exported, side_files=requested.side_files)
    return differences(exported, requested)


def _side_files_match_source(record: Record, source: Source) -> bool:
    """Tell whether each side file that an export copied still equals the source's."""
    checksums = {Path(name).name: digest for name, digest in record["files"].items()}
    for name, path in source.side_files().items():
        if name in checksums and checksums[name] != checksum(path):
            return False
    return True


@dataclass(frozen=True)
class Destination:
    """A folder that has been checked, and may take this export."""

    export: Export
    folder: Path
    provenance: Provenance
    finished: bool  # The folder already holds this export, intact.
    overwrite: bool
    old_record: Record  # This is the record of the export that the folder holds now.

    @classmethod
    def check(
        cls,
        export: Export,
        folder: Path,
        source: Source,
        provenance: Provenance,
        overwrite: bool,
        record_in_run: Record | None = None,
    ) -> "Destination":
        """Check a folder before any long work, and refuse it if its content may not be replaced.

        `provenance` describes the requested export, and `record_in_run` is the run's copy of the
        record of the one that is there.
        """
        _check_writable(folder)
        record = existing_record(folder, record_in_run)
        destination = cls(
            export,
            folder,
            provenance,
            finished=False,
            overwrite=overwrite,
            old_record=record or _NO_RECORD,
        )
        if record is None:
            _refuse_user_files(folder, _NO_RECORD)
            return destination

        changes = changes_from(record, provenance, source, trusting=not overwrite)
        faulty = faulty_files(folder, record)
        if not changes and not faulty:
            return replace(destination, finished=True)

        _refuse_user_files(folder, record)
        present = leaf_paths(folder)
        if not present:  # The user has moved the export away, so nothing can be lost.
            return destination
        if not overwrite:
            if changes:
                raise UserError(
                    f"{folder} holds an export with {' and '.join(changes)}. Pass "
                    "--overwrite to replace it, or use another --out."
                )
            refuse_edits(folder, [name for name in faulty if name in present])
        if not changes:
            log.warning("%s is incomplete or altered, and will be written again.", folder)
        return destination

    def write(
        self,
        result: Result,
        pool: Pool | None,
        limit: SizeLimit | None = None,
        card: ExportCard | None = None,
    ) -> None:
        """Write the export, check it, and only then rename it into place.

        The `pool`'s workers write the files. With no pool, this process does.
        """
        export = self.export
        with atomic_folder(self.folder) as building:
            checksums = _write_files(_FileTasks(export, result, building), pool)

            # This is the cheap part of `verify`: every file opens, and the last block reads back.
            list(writer_for(export.target).contents(building))
            check_units(export.target, result, export.layout, building, [result.arch.blocks - 1])

            write_json(building / RECORD, make_record(self.provenance, checksums))
            write_card(building, self.folder, card)
            if limit is not None:
                limit.check(building, is_new=True)

            # The user may have worked in the folder while the job ran, so it is checked again.
            _refuse_user_files(self.folder, self.old_record)
            if not self.overwrite:
                refuse_edits(self.folder, faulty_files(self.folder, self.old_record), building)


def faulty_files(folder: Path, record: Record) -> list[str]:
    """List an export's files, the record included, that are missing or not as they were written."""
    faulty = damaged_files(folder, record["files"])
    record_path = folder / RECORD
    if not record_path.is_file() or record_path.read_bytes() != json_text(record).encode():
        faulty.append(RECORD)
    return faulty


def refuse_edits(folder: Path, faulty: list[str], rewritten: Path | None = None) -> None:
    """Refuse to replace a faulty file that the user may have edited.

    Only a file that is missing or cut short may be replaced unasked. The proof that it was cut
    short is that it is the start of its new version, in the folder `rewritten`. Before there is
    such a folder, a file that still parses is known to be an edit.
    """
    for name in faulty:
        path = folder / name
        if not path.is_file():
            continue
        if rewritten is None:
            is_edited = _parses(path)
        else:
            new_version = rewritten / name
            is_cut_short = new_version.exists() and is_prefix_of(path, new_version)
            is_edited = not is_cut_short
        if is_edited:
            raise UserError(
                f"{path} has changed since distquant wrote it. Pass --overwrite to replace it, or "
                "use another --out."
            )


def _parses(path: Path) -> bool:
    """Tell whether this is a JSON or tensor file that opens and holds something."""
    try:
        if path.suffix == ".json":
            return bool(read_json(path))
        if path.suffix in (".safetensors", ".pth"):
            return bool(open_file(path))
    except UserError:
        pass
    return False


def _refuse_user_files(folder: Path, record: Record) -> None:
    """Refuse a folder that holds anything that the record doesn't list, or any symbolic link."""
    our_files = {Path(name) for name in export_file_names(record)}
    our_paths = our_files | {path.parent for path in our_files}
    for name in leaf_paths(folder):
        # distquant writes no link, so a link is the user's whatever its name.
        if Path(name) not in our_paths or (folder / name).is_symlink():
            raise UserError(
                f"{folder} holds files that distquant didn't write, such as {name}. Move them, or "
                "use another folder."
            )


def _check_writable(folder: Path) -> None:
    """Refuse a path at which no folder can be created or replaced."""
    nearest_parent = next(path for path in folder.parents if path.exists())
    can_create = nearest_parent.is_dir() and os.access(nearest_parent, os.W_OK)
    if folder.is_file() or not can_create:
        raise UserError(f"Can't make the folder {folder}. Use another --out.")


@dataclass(frozen=True)
class _FileTasks:
    """The writing of an export's files, as tasks that workers can take, one for each file."""

    export: Export
    result: Result
    folder: Path

    def possible_here(self) -> bool:
        """Tell whether this node sees both the export's folder and the result's blocks."""
        sees_blocks = self.result.folder is None or self.result.folder.exists()
        return self.folder.exists() and sees_blocks

    def run(self, name: str) -> str:
        """Write one file, and return its checksum."""
        return checksum(self.write(name))

    def write(self, name: str) -> Path:
        """Write one file, and return its path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files[name](path)
        return path

    @cached_property
    def files(self) -> Files:
        """The function that writes each file, reading the source as this node has it."""
        result = replace(self.result, source=source_on_this_node(self.result.source))
        return writer_for(self.export.target).files(result, self.export.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields alone, so that each worker builds `files` for its own node."""
        return type(self), (self.export, self.result, self.folder)


def _write_files(tasks: _FileTasks, pool: Pool | None) -> dict[str, str]:
    """Write all of an export's files, and return their checksums, sorted by name."""
    # Some files are made from the others, and must wait for them.
    written_last = writer_for(tasks.export.target).written_last
    early_names = [name for name in tasks.files if name not in written_last]
    late_names = [name for name in tasks.files if name in written_last]

    checksums = {}
    with progress(f"Writing {tasks.export.name}", len(tasks.files)) as advance:
        for names in (early_names, late_names):
            if not names:
                continue
            written = run_tasks(pool, tasks, names) if pool else _write_in_process(tasks, names)
            for name, file_checksum in written:
                checksums[name] = file_checksum
                advance()
    return dict(sorted(checksums.items()))


def _write_in_process(tasks: _FileTasks, names: list[str]) -> Iterator[tuple[str, str]]:
    """Write files and yield their checksums. A thread hashes each while the next is written."""
    with ThreadPoolExecutor(1) as hasher:
        pending: deque[tuple[str, Future[str]]] = deque()
        for name in names:
            path = tasks.write(name)
            pending.append((name, hasher.submit(checksum, path)))
            while pending and pending[0][1].done():
                hashed_name, future = pending.popleft()
                yield hashed_name, future.result()
        for hashed_name, future in pending:
            yield hashed_name, future.result()
