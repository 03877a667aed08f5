"""An export's folder: what is asked of it, what it already holds, and replacing it safely."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from math import gcd
from pathlib import Path
from typing import Any

from distquant.config import Layout, NumberOptions
from distquant.errors import UserError
from distquant.files import PARTIAL, checksum, damaged, read_json, write_json
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.options import spelling
from distquant.progress import progress
from distquant.quant.plan import Plan, recipe_plan
from distquant.result import Result
from distquant.verification import check_units
from distquant.writers import TARGETS, writer_for

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "distquant.json"


@dataclass(frozen=True)
class Export:
    target: str
    plan: Plan
    layout: Layout

    @property
    def layout_used(self) -> dict[str, Any]:
        """The layout options that were given and that this target reads."""
        values = {name: getattr(self.layout, name) for name in writer_for(self.target).LAYOUT}
        return {name: value for name, value in values.items() if value != getattr(Layout, name)}

    @property
    def name(self) -> str:
        """Such as `tensorrt-llm-fp8-tp4`."""
        options = {name.replace("_", "-"): value for name, value in self.layout_used.items()}
        suffixes = [
            value if isinstance(value, str) else name if value is True else f"{name}{value}"
            for name, value in options.items()
        ]
        return "-".join([self.target, self.plan.recipe, *suffixes])

    def identity(self, source: Source, calibration: str | None) -> dict[str, Any]:
        """All that its bytes depend on. It holds no path, time or worker count."""
        return {
            "target": self.target,
            "plan": self.plan.to_json(),
            "layout": self.layout_used,
            "model": source.fingerprint,
            "dtype": source.dtype_name,
            "calibration": calibration if self.plan.needs_statistics else None,
        }


def plan_export(request: str, numbers: NumberOptions, layout: Layout, source: Source) -> Export:
    """Resolve `TARGET[:RECIPE]`. The target refuses here what it can't express."""
    target, _, recipe = request.partition(":")
    plan = recipe_plan(
        recipe or numbers.recipe or TARGETS[target],
        numbers.smooth,
        None if numbers.alpha == "auto" else numbers.alpha,
        None if numbers.kv_cache == "none" else numbers.kv_cache,
        numbers.group_size,
    )
    plan = writer_for(target).resolve(plan, source, layout)
    _check_groups(plan, source.arch)
    return Export(target, plan, layout)


def warn_of_unused_layout(exports: list[Export]) -> None:
    used = {name for export in exports for name in export.layout_used}
    for spec in fields(Layout):
        if getattr(exports[0].layout, spec.name) != spec.default and spec.name not in used:
            log.warning(
                "%s has no effect on %s.", spelling(spec), " or ".join(e.target for e in exports)
            )


def _check_groups(plan: Plan, arch: Architecture) -> None:
    formats = [(plan.embedding, arch.width), (plan.head.weight, arch.width)]
    formats += [
        (plan.layer(block, role).weight, arch.input_width(role))
        for block in range(arch.blocks)
        for role in arch.family.roles
    ]
    for fmt, width in formats:
        if fmt and fmt.group_size and width % fmt.group_size:
            raise UserError(
                f"--group-size {fmt.group_size} doesn't divide this model's width of {width}. "
                f"Use a divisor of {gcd(*map(arch.input_width, arch.family.roles))}."
            )


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if record.get("format_version") != FORMAT_VERSION or "files" not in record:
        raise UserError(f"{folder / RECORD} is damaged or from a later distquant. Upgrade it.")
    return record


def is_finished(folder: Path, identity: dict[str, Any], overwrite: bool) -> bool:
    """Whether `folder` already holds this export, intact. If not, it must be ours to replace."""
    _check_writable(folder)
    present = {str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir()}
    record = read_record(folder) if RECORD in present else {"files": {}}
    changed = [key for key, value in identity.items() if record.get(key) != value]
    if not changed and not damaged(folder, record["files"]):
        return True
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
    return False


def write_export(export: Export, result: Result, folder: Path, identity: dict[str, Any]) -> None:
    """Build it under a temporary name, so that nothing unfinished looks finished."""
    files = writer_for(export.target).files(result, export.layout)
    building, old = (folder.with_name(f".{folder.name}.{n}{PARTIAL}") for n in ("new", "old"))
    for path in (building, old):
        shutil.rmtree(path, ignore_errors=True)
    try:
        # One file's checksum is computed while the next is written.
        with (
            progress(f"Writing {export.name}", len(files)) as advance,
            ThreadPoolExecutor(1) as pool,
        ):
            sums = {}
            for name, write in files.items():
                (building / name).parent.mkdir(parents=True, exist_ok=True)
                write(building / name)
                sums[name] = pool.submit(checksum, building / name)
                advance()
        checksums = {name: sums[name].result() for name in sorted(sums)}
        # The cheap part of `distquant verify`: every file opens, and one block reads back right.
        list(writer_for(export.target).contents(building))
        check_units(export.target, result, export.layout, building, [result.arch.blocks - 1])
        write_json(
            building / RECORD, {"format_version": FORMAT_VERSION, **identity, "files": checksums}
        )
        if folder.exists():
            folder.rename(old)
        building.rename(folder)
    finally:
        for path in (building, old):
            shutil.rmtree(path, ignore_errors=True)


def _check_writable(folder: Path) -> None:
    parent = next(path for path in folder.parents if path.exists())
    if folder.is_file() or not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"Can't make the folder {folder}. Use another --out.")
