"""An export's folder: what it already holds, and replacing it so that nothing unfinished looks
finished. `distquant.json` in it says what it was made from, and lists its files' checksums."""

import glob
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from distquant.engine.pool import Pool
from distquant.engine.ring import run_tasks
from distquant.errors import UserError
from distquant.exports import Export
from distquant.files import PARTIAL, checksum, damaged, json_text, read_json, write_json
from distquant.model.source import source_on_this_node
from distquant.progress import progress
from distquant.result import Result
from distquant.verification import check_units
from distquant.writers import Files, writer_for

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "distquant.json"

Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    record = read_json(folder / RECORD)
    keys = {"target", "plan", "layout", "model", "dtype", "calibration", "files"}
    if record.get("format_version") != FORMAT_VERSION or not record.keys() >= keys:
        raise UserError(f"{folder / RECORD} is damaged, or from a later release of distquant.")
    return record


@dataclass(frozen=True)
class Destination:
    export: Export
    folder: Path
    identity: Record
    finished: bool  # the folder already holds this export, intact

    @classmethod
    def check(
        cls,
        export: Export,
        folder: Path,
        identity: Record,
        overwrite: bool,
        known: Record | None = None,
    ) -> "Destination":
        """Refuse a folder that isn't ours to replace. `known` is the run's copy of its record."""
        _check_writable(folder)
        present = {str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir()}
        record = known or (read_record(folder) if RECORD in present else {"files": {}})
        changed = [key for key, value in identity.items() if record.get(key) != value]
        recorded = (
            RECORD in present and (folder / RECORD).read_bytes() == json_text(record).encode()
        )
        if recorded and not changed and not damaged(folder, record["files"]):
            return cls(export, folder, identity, finished=True)
        if foreign := present - record["files"].keys() - {RECORD}:
            raise UserError(
                f"{folder} holds files that distquant didn't write, such as {min(foreign)}. Move "
                "them, or use another folder."
            )
        if changed and present and not overwrite:
            raise UserError(
                f"{folder} holds an export with another {' and '.join(changed)}. Pass --overwrite "
                "to replace it, or use another --out."
            )
        if present and not changed:
            log.warning("%s is incomplete or altered, and will be written again.", folder)
        return cls(export, folder, identity, finished=False)

    def write(self, result: Result, pool: Pool | None) -> Record:
        export, folder = self.export, self.folder
        self._remove_temporaries()
        # A new name each time, since a lost worker may still be writing under the last.
        building, old = (
            folder.with_name(f".{folder.name}.{uuid.uuid4().hex}{PARTIAL}") for _ in "12"
        )
        try:
            building.mkdir(parents=True)
            checksums = _write_files(_FileTasks(export, result, building), pool)
            # The cheap part of `distquant verify`: every file opens, and one block reads back.
            list(writer_for(export.target).contents(building))
            check_units(export.target, result, export.layout, building, [result.arch.blocks - 1])
            record = {"format_version": FORMAT_VERSION, **self.identity, "files": checksums}
            write_json(building / RECORD, record)
            if folder.exists():
                folder.rename(old)
            building.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            self._remove_temporaries()
        return record

    def _remove_temporaries(self) -> None:
        pattern = f".{glob.escape(self.folder.name)}.{'[0-9a-f]' * 32}{PARTIAL}"
        for path in self.folder.parent.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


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
        return type(self), (self.export, self.result, self.folder)  # each worker lists its own


def _write_files(tasks: _FileTasks, pool: Pool | None) -> dict[str, str]:
    last = [n for n in tasks.files if n in getattr(writer_for(tasks.export.target), "LAST", ())]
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
