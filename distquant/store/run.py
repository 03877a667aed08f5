"""The run folder and its manifest, `run.json`. A file counts only once the manifest lists it."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from distquant.base import folders
from distquant.base.files import atomic, checksum, damaged, read_json, refuse_later_version
from distquant.base.paths import (
    ACT_SCALES,
    BACKWARD,
    CALIBRATION,
    GRADIENTS,
    KEPT,
    MANIFEST,
    SNAPSHOTS,
    SPARE,
    TOKENS,
    is_snapshot,
    result_file,
    result_folder,
    snapshot_file,
    statistics_file,
    stays_inside,
)
from distquant.errors import UserError
from distquant.quant.plan import Plan
from distquant.store.locks import locked_folder, shared_lock

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Raise this with any change to the statistics or the codes that the same inputs give. The order of
# a sum counts only where `arithmetic_of` says so, as it differs between processors too.
ARITHMETIC = 1


def arithmetic_of(plan: Plan) -> int:
    """Return the version of the rules that round this plan.

    A change to one method counts here, so that other methods' results can still be resumed.
    """
    version = ARITHMETIC
    if plan.has_searched_scales and plan.needs_statistics:
        version += 1
    # With error feedback, another order of a sum changes many codes, and not just a near tie.
    if plan.method.needs_hessians:
        version += 1
    return version


@dataclass(frozen=True)
class ModelRecord:
    name: str
    revision: str | None  # the hub commit
    cache_dir: str | None
    fingerprint: str
    dtype: str
    blocks: int
    rotated: bool = False
    asked_revision: str | None = None  # the branch or tag that led to that commit


@dataclass(frozen=True)
class CalibrationRecord:
    settings: dict[str, Any]  # the data options
    digest: str  # of the micro-batches
    samples: int
    tokens: int
    batch_tokens: int = 2048  # of a micro-batch, unless the settings give its samples

    @property
    def imported(self) -> bool:
        return "act_scales" in self.settings


@dataclass
class ResultRecord:
    plan: Plan
    targets: list[str] = field(default_factory=list)  # the targets that it was made for
    notes: dict[str, Any] = field(default_factory=dict)  # block -> its alphas and its check
    arithmetic: int = 1


@dataclass
class WeightsRecord:
    """What the run was made from, exactly: the fingerprint only samples the weights."""

    stamp: str  # of the sizes and times of the model's files
    digests: dict[str, str] = field(default_factory=dict)  # by block, and of all else together
    assumed: bool = False  # taken after the work was done, by a release that kept none

    @property
    def digest(self) -> str:
        return content_digest(self.digests)


@dataclass
class Run:
    folder: Path
    model: ModelRecord | None = None
    calibration: CalibrationRecord | None = None
    results: dict[str, ResultRecord] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # path in the folder -> checksum
    exports: dict[str, Any] = field(default_factory=dict)  # a copy of each one's record
    snapshot: int | None = None  # the stage whose outputs are saved
    device: str | None = None
    weights: WeightsRecord | None = None
    arithmetic: int = 1  # that of the statistics
    layout: dict[str, Any] | None = None  # one that was found by tracing, so no upgrade changes it
    plugins: list[str] = field(default_factory=list)  # that any of its jobs loaded
    awaited: list[str] = field(default_factory=list)  # exports that `quantize` has yet to write

    @property
    def has_work(self) -> bool:
        return bool(self.files.keys() - {TOKENS})

    def commit(self) -> None:
        assert self.model is not None
        results = {
            name: vars(record) | {"plan": record.plan.to_json()}
            for name, record in self.results.items()
        }
        manifest = {
            "format_version": FORMAT_VERSION,
            "model": asdict(self.model),
            "calibration": asdict(self.calibration) if self.calibration else None,
            "results": results,
            "files": dict(sorted(self.files.items())),
            "exports": self.exports,
            "snapshot": self.snapshot,
            "device": self.device,
            "weights": vars(self.weights) if self.weights else None,
            "arithmetic": self.arithmetic,
        }
        optional = {"layout": self.layout, "plugins": self.plugins, "awaited": self.awaited}
        manifest |= {key: value for key, value in optional.items() if value}
        manifest["checksum"] = content_digest(manifest)
        # A line for each key: this runs after every block, and json's own indenting is slow.
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in manifest.items())
        # Any other file can be made again, but the manifest can't, so it has a spare copy.
        for name in (MANIFEST, SPARE):
            with atomic(self.folder / name) as path:
                path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
        folders.committed(self.folder)

    def add_result(self, plan: Plan, target: str) -> str:
        """Return the name of the result with this plan, which is listed if there is none yet."""
        if (name := self.result_named(plan)) is None:
            name = f"{plan.name}-{content_digest(plan.to_json())[:8]}"
            self.results[name] = ResultRecord(plan, arithmetic=arithmetic_of(plan))
        if target:
            self.results[name].targets = sorted({*self.results[name].targets, target})
        return name

    def list_export(self, name: str, record: dict[str, Any]) -> None:
        """List a written export. A result whose export it replaces is no longer for that target."""
        replaced = self.exports.get(name)
        self.exports[name] = record
        self.awaited = [each for each in self.awaited if each != name]
        if replaced is None:
            return
        plan = Plan.from_json(replaced["plan"])
        target = replaced["target"]
        plans = (Plan.from_json(r["plan"]) for r in self.exports.values() if r["target"] == target)
        if (result := self.result_named(plan)) and plan not in plans:
            self.results[result].targets = [t for t in self.results[result].targets if t != target]

    def result_named(self, plan: Plan) -> str | None:
        return next((name for name, record in self.results.items() if record.plan == plan), None)

    def arithmetic_for(self, plan: Plan) -> int:
        """Return the version of the rules behind this plan's blocks: a finished result keeps its
        own, and any other will be made by today's."""
        name = self.result_named(plan)
        if name is not None and name in self.finished_results():
            return self.results[name].arithmetic
        return arithmetic_of(plan)

    def lacks(self, names: list[str]) -> list[str]:
        """Those of these files that were never finished, or have changed since."""
        listed = {name: self.files[name] for name in names if name in self.files}
        bad = set(damaged(self.folder, listed))
        return [name for name in names if name in bad or name not in listed]

    def list_file(self, name: str) -> None:
        """For a file that the driver wrote. It counts from the next commit."""
        self.files[name] = checksum(self.folder / name)

    def forget_damaged(self, names: list[str]) -> None:
        for name in self.lacks(names):
            # The kept inputs are not uploaded, so they are missing on any other machine.
            if self.files.pop(name, None) and not is_snapshot(name, KEPT):
                log.warning("%s is missing or altered, and will be made again.", name)

    def forget_other_arithmetic(self, names: list[str]) -> None:
        """Start over those of these results, and the statistics, that another release left
        unfinished, so that no result mixes two rules. Finished ones stay as they are."""
        assert self.model is not None
        prefixes = []
        for name in set(names) - set(self.finished_results()):
            if self.results[name].arithmetic != (now := arithmetic_of(self.results[name].plan)):
                self.results[name].arithmetic = now
                prefixes.append(f"{result_folder(name)}/")
        statistics = {statistics_file(position) for position in range(self.model.blocks + 1)}
        if self.arithmetic != ARITHMETIC and not statistics <= self.files.keys():
            self.arithmetic, self.snapshot = ARITHMETIC, None
            prefixes += [f"{CALIBRATION}/block-", ACT_SCALES, f"{SNAPSHOTS}/", f"{BACKWARD}/"]
        if older := [name for name in self.files if name.startswith(tuple(prefixes))]:
            log.info(
                "Another release left this unfinished, and computed differently: starting over"
            )
            self.files = {name: self.files[name] for name in self.files.keys() - older}

    def keep_snapshot(self, position: int | None) -> None:
        """Make this the snapshot to resume from, and delete those before it; or delete all."""
        snapshots = sorted((self.folder / SNAPSHOTS).glob("after-*"))
        kept = None if position is None else Path(snapshot_file(position, 0)).parent
        self.snapshot = position
        self.files = {
            name: digest
            for name, digest in self.files.items()
            if not name.startswith(f"{SNAPSHOTS}/") or Path(name).parent == kept
        }
        self.commit()
        for folder in snapshots:
            # A worker may be writing a later snapshot, so only earlier ones are deleted.
            if kept is None or folder.name < kept.name:
                shutil.rmtree(folder, ignore_errors=True)
        if kept is None:
            with suppress(OSError):
                (self.folder / SNAPSHOTS).rmdir()

    def saved(self, series: str, batches: int) -> list[int]:
        """The positions at which a series holds every micro-batch."""
        positions = range(-1, self.model.blocks + 1 if self.model else 0)
        return [
            p
            for p in positions
            if all(snapshot_file(p, n, series) in self.files for n in range(batches))
        ]

    def drop_backward(self, position: int | None) -> None:
        """Delete what the way back no longer needs once it has this block's gradients; or all."""
        doomed = [BACKWARD]
        if position is not None and self.model:
            passed = range(position, self.model.blocks + 1)
            spent = (*((p - 1, KEPT) for p in passed), *((p + 1, GRADIENTS) for p in passed))
            doomed = [str(Path(snapshot_file(p, 0, series)).parent) for p, series in spent]
        prefixes = tuple(f"{folder}/" for folder in doomed)
        self.files = {n: digest for n, digest in self.files.items() if not n.startswith(prefixes)}
        self.commit()
        for folder in doomed:
            shutil.rmtree(self.folder / folder, ignore_errors=True)

    def result_files(self, name: str) -> list[str]:
        assert self.model is not None
        stages = range(self.model.blocks + self.results[name].plan.stored_head)
        return [result_file(name, position) for position in stages]

    def finished_results(self) -> list[str]:
        return [name for name in self.results if self.files.keys() >= {*self.result_files(name)}]

    def discard(self, calibration_only: bool) -> None:
        """Forget the statistics and what was made from them, or else everything."""
        gone = [
            name
            for name, record in self.results.items()
            if record.plan.needs_statistics or not calibration_only
        ]
        prefixes = tuple(f"{f}/" for f in (CALIBRATION, *map(result_folder, gone)))
        files = [name for name in self.files if name.startswith(prefixes)]
        self.calibration = self.device = None
        self.weights = self.weights if calibration_only else None
        self.results = {name: record for name, record in self.results.items() if name not in gone}
        self.files = {name: digest for name, digest in self.files.items() if name not in files}
        self.keep_snapshot(None)
        self.drop_backward(None)
        for name in files:
            (self.folder / name).unlink(missing_ok=True)
        for name in prefixes:
            with suppress(OSError):  # it stays if the user keeps something in it
                (self.folder / name).rmdir()


def read_run(folder: Path) -> Run:
    if not is_run(folder):
        raise UserError(f"{folder} is not a run folder. Pass the --out of `distquant quantize`.")
    manifest = _read_manifest(folder)
    names = [*manifest["files"], *manifest["results"], *manifest["exports"]]
    if outside := [name for name in names if not stays_inside(name)]:
        raise UserError(f"{folder / MANIFEST} names {outside[0]!r}, which is outside the run.")
    calibration = manifest["calibration"]
    return Run(
        folder.resolve(),
        ModelRecord(**manifest["model"]),
        CalibrationRecord(**calibration) if calibration else None,
        {
            name: ResultRecord(**record | {"plan": Plan.from_json(record["plan"])})
            for name, record in manifest["results"].items()
        },
        **{key: manifest[key] for key in ("files", "exports", "snapshot", "device")},
        weights=WeightsRecord(**manifest["weights"]) if manifest.get("weights") else None,
        arithmetic=manifest.get("arithmetic", 1),
        layout=manifest.get("layout"),
        plugins=manifest.get("plugins", []),
        awaited=manifest.get("awaited", []),
    )


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / SPARE).is_file()


def _read_manifest(folder: Path) -> dict[str, Any]:
    for name in (MANIFEST, SPARE):
        try:
            manifest = read_json(folder / name)
        except UserError:
            continue
        refuse_later_version(manifest, FORMAT_VERSION, folder)
        if manifest.pop("checksum", None) == content_digest(manifest):
            if name == SPARE:
                log.warning("%s is damaged, so its spare is used.", folder / MANIFEST)
            return manifest
    raise UserError(f"{folder / MANIFEST} is damaged, or is not distquant's. Use another folder.")


def content_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextmanager
def writing_run(folder: Path) -> Iterator[Run]:
    with locked_folder(folder, is_run):
        yield read_run(folder) if is_run(folder) else Run(folder.resolve())


@contextmanager
def reading_run(folder: Path) -> Iterator[Run]:
    """Any number of commands may read a run at once, but none may write it meanwhile."""
    read_run(folder)
    with shared_lock(folder):
        yield read_run(folder)
