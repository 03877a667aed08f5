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
from distquant.base.progress import progress
from distquant.config import TARGETS
from distquant.engine.pool import Pool
from distquant.engine.ring import run_tasks
from distquant.errors import UserError
from distquant.model.formats.checkpoint import open_file
from distquant.model.formats.hub import CARD
from distquant.model.opening import source_on_this_node
from distquant.model.source import Source
from distquant.pipeline.card import write_card
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.store.run import Run
from distquant.writers import Files, writer_for
from distquant.writers.request import Export
from distquant.writers.servers import servers_of
from distquant.writers.verification import check_units

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "distquant.json"
_DIFFERENCES = {
    "side_files": "other side files (such as a chat template or generation settings)",
    "weights": "other weights",
}

Record = dict[str, Any]


class TooLarge(UserError):
    """Only a written export shows its exact size. One that is too large is dropped again."""


def check_size(folder: Path, max_size: int | None) -> None:
    if max_size is not None and (size := folder_bytes(folder)) > max_size:
        raise TooLarge(f"Its export has {size:,} bytes, which is over --max-size.")


def read_record(folder: Path) -> Record:
    record = read_json(folder / RECORD)
    keys = {"target", "plan", "layout", "model", "dtype", "calibration", "files"}
    if record.get("format_version") != FORMAT_VERSION or not record.keys() >= keys:
        raise UserError(f"{folder / RECORD} is damaged, or from a later release of distquant.")
    return record


def made_from(record: Record, run: Run) -> bool:
    """Whether the run holds the weights and the statistics behind an export."""
    assert run.model is not None
    needs_statistics = Plan.from_json(record["plan"]).needs_statistics
    calibration = run.calibration.digest if run.calibration and needs_statistics else None
    held = [run.model.fingerprint, run.model.dtype, run.model.rotated, calibration]
    own = [record.get(key) for key in ("model", "dtype", "rotation", "calibration")]
    return own == held and run.vouches_for(record.get("weights"))


@dataclass(frozen=True)
class Destination:
    export: Export
    folder: Path
    identity: Record
    finished: bool  # the folder already holds this export, intact
    overwrite: bool
    held: Record  # the record of what the folder holds

    @classmethod
    def check(
        cls,
        export: Export,
        folder: Path,
        source: Source,
        identity: Record,
        overwrite: bool,
        known: Record | None = None,
    ) -> "Destination":
        """Refuse a folder that isn't ours to replace. `known` is the run's copy of its record."""
        _check_writable(folder)
        held = known or (read_record(folder) if (folder / RECORD).exists() else {"files": {}})
        changed = differences(held, identity, source, trusting=not overwrite)
        faulty = faulty_files(folder, held)
        if not changed and not faulty:
            return cls(export, folder, identity, True, overwrite, held)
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
        return cls(export, folder, identity, False, overwrite, held)

    def write(
        self,
        result: Result,
        pool: Pool | None,
        max_size: int | None = None,
        card: str | None = None,
    ) -> None:
        export = self.export
        with atomic_folder(self.folder) as building:
            checksums = _write_files(_FileTasks(export, result, building), pool)
            # The cheap part of `distquant verify`: every file opens, and one block reads back.
            list(writer_for(export.target).contents(building))
            check_units(export.target, result, export.layout, building, [result.arch.blocks - 1])
            record = {"format_version": FORMAT_VERSION, **self.identity, "files": checksums}
            write_json(building / RECORD, record)
            write_card(building, self.folder, card)
            check_size(building, max_size)
            # Again, since the user may have worked in the folder while the job ran.
            _refuse_foreign(self.folder, self.held)
            if not self.overwrite:
                refuse_edits(self.folder, faulty_files(self.folder, self.held), building)


def differences(held: Record, wanted: Record, source: Source, trusting: bool = True) -> list[str]:
    """How an export differs from the wanted one, in words. A `trusting` caller accepts one from
    a release that recorded less."""
    if trusting and "side_files" not in held:
        copies = {Path(name).name: digest for name, digest in held["files"].items()}
        companions = source.companions().items()
        if all(name not in copies or copies[name] == checksum(path) for name, path in companions):
            held = {"side_files": wanted["side_files"]} | held
    found = []
    for key in (key for key in wanted if held.get(key) != wanted[key]):
        if key == "plan" and key in held:
            plans = [Plan.from_json(each[key]).describe() for each in (held, wanted)]
            fields = [name for name, value in wanted[key].items() if held[key].get(name) != value]
            found.append(f"another plan ({plans[0]}; not {plans[1]}: see {', '.join(fields)})")
        else:
            found.append(_DIFFERENCES.get(key, f"another {key}"))
    return found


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
    return {RECORD, *record["files"], *[CARD] * has_card}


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
