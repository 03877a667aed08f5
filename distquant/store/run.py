"""The run folder and its manifest, `run.json`. A file counts only once the manifest lists it."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from distquant.base import folders
from distquant.base.files import atomic, checksum, damaged_files, read_json, refuse_later_version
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
# Raise this with any change to the statistics or the codes that the same inputs give. A change in
# the order of a sum counts only where `current_arithmetic` says so, since that order differs
# between processors anyway.
ARITHMETIC = 1


def current_arithmetic(plan: Plan) -> int:
    """Return the version of the rules that round this plan.

    A change to one method counts here, so that other methods' results can still be resumed.
    """
    version = ARITHMETIC
    if plan.has_searched_scales and plan.needs_statistics:
        version += 1
    # With error feedback, another order of a sum changes many codes, and not just a near tie.
    # The second increment is for the damping that depends on the number of tokens.
    if plan.method.needs_hessians:
        version += 2
    # The search for alpha weighs sinks and the largest weights.
    if plan.is_smoothed and plan.alpha is None:
        version += 1
    return version


def content_digest(content: Any) -> str:
    """Return the SHA-256 of any JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class ModelRecord:
    """The manifest's description of the run's float model."""

    name: str
    revision: str | None  # This is the commit of a hub model.
    cache_dir: str | None
    fingerprint: str
    dtype: str
    blocks: int
    rotated: bool = False
    asked_revision: str | None = None  # This is the branch or tag that led to that commit.


@dataclass(frozen=True)
class CalibrationRecord:
    """The manifest's description of the calibration text."""

    settings: dict[str, Any]  # These are the data options.
    digest: str  # It covers the micro-batches.
    samples: int
    tokens: int
    batch_tokens: int = 2048  # It sizes a micro-batch, unless the settings give a `batch_size`.

    @property
    def imported(self) -> bool:
        """Whether the statistics came from --act-scales, and not from text."""
        return "act_scales" in self.settings


@dataclass
class ResultRecord:
    """The manifest's description of one plan's quantized blocks."""

    plan: Plan
    targets: list[str] = field(default_factory=list)  # It was made for these targets.
    notes: dict[str, Any] = field(default_factory=dict)  # By block, its alphas and its check.
    arithmetic: int = 1


@dataclass
class WeightsRecord:
    """Exact digests of the weights that the run has read. The fingerprint only samples them."""

    stamp: str  # It covers the sizes and times of the model's files.
    # Each block has a digest, and the tensors outside the blocks share one more.
    digests: dict[str, str] = field(default_factory=dict)
    assumed: bool = False  # They were taken late, because the release that did the work kept none.

    @property
    def digest(self) -> str:
        return content_digest(self.digests)


@dataclass
class Run:
    """A run folder's manifest in memory. Changes reach the disk with `commit`."""

    folder: Path
    model: ModelRecord | None = None
    calibration: CalibrationRecord | None = None
    results: dict[str, ResultRecord] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # Each finished file has a checksum here.
    exports: dict[str, Any] = field(default_factory=dict)  # These are copies of their records.
    snapshot: int | None = None  # Calibration can resume from the outputs of this stage.
    device: str | None = None
    weights: WeightsRecord | None = None
    arithmetic: int = 1  # The statistics were computed by this version of our rules.
    layout: dict[str, Any] | None = None  # A traced layout is kept, so no upgrade changes it.
    plugins: list[str] = field(default_factory=list)  # Some job of this run has loaded these.
    awaited: list[str] = field(default_factory=list)  # `quantize` has yet to write these exports.
    # Layers of 4 bits or fewer get this method in this run, unless a command names another.
    default_rounding: str = "best"

    @property
    def has_work(self) -> bool:
        """Whether the run holds anything computed, which is any file but the tokens."""
        return bool(self.files.keys() - {TOKENS})

    def commit(self) -> None:
        """Write the manifest atomically, with a checksum and a spare copy."""
        manifest = self._to_json()
        manifest["checksum"] = content_digest(manifest)
        # Each key gets one line. This runs after every block, and json's own indenting is slow.
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in manifest.items())
        # Any other file can be made again, but the manifest can't, so it is written twice.
        for name in (MANIFEST, SPARE):
            with atomic(self.folder / name) as path:
                path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
        folders.announce_commit(self.folder)

    def _to_json(self) -> dict[str, Any]:
        """Return the manifest as JSON values."""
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
        if self.layout:
            manifest["layout"] = self.layout
        if self.plugins:
            manifest["plugins"] = self.plugins
        if self.awaited:
            manifest["awaited"] = self.awaited
        if self.default_rounding != "nearest":
            manifest["default_rounding"] = self.default_rounding
        return manifest

    def add_result(self, plan: Plan, target: str | None) -> str:
        """Return the name of this plan's result, adding it if it is new, and note its target.

        A sweep's trial may have no target.
        """
        name = self.result_named(plan)
        if name is None:
            name = f"{plan.name}-{content_digest(plan.to_json())[:8]}"
            self.results[name] = ResultRecord(plan, arithmetic=current_arithmetic(plan))
        if target:
            self.results[name].targets = sorted({*self.results[name].targets, target})
        return name

    def result_named(self, plan: Plan) -> str | None:
        """Return the name of the result that has this plan, or None if the run has none."""
        for name, record in self.results.items():
            if record.plan == plan:
                return name
        return None

    def result_files(self, name: str) -> list[str]:
        """List the files of a finished result: one for each block, and one for a stored head."""
        assert self.model is not None
        count = self.model.blocks
        if self.results[name].plan.stored_head:
            count += 1
        return [result_file(name, position) for position in range(count)]

    def finished_results(self) -> list[str]:
        """Return the names of the results whose files are all in the manifest."""
        return [name for name in self.results if self.files.keys() >= set(self.result_files(name))]

    def result_arithmetic(self, plan: Plan) -> int:
        """Return the version of the rules behind this plan's blocks.

        A finished result keeps the version that made it. Any other will be made by today's.
        """
        name = self.result_named(plan)
        if name is not None and name in self.finished_results():
            return self.results[name].arithmetic
        return current_arithmetic(plan)

    def list_export(self, name: str, record: dict[str, Any]) -> None:
        """Add a written export to the manifest, in place of any earlier export of that name."""
        replaced = self.exports.get(name)
        self.exports[name] = record
        self.awaited = [awaited for awaited in self.awaited if awaited != name]
        if replaced is not None:
            self._drop_unused_target(Plan.from_json(replaced["plan"]), replaced["target"])

    def _drop_unused_target(self, plan: Plan, target: str) -> None:
        """Take a target off this plan's result, unless some export still joins the two."""
        name = self.result_named(plan)
        if name is None:
            return
        for record in self.exports.values():
            if record["target"] == target and Plan.from_json(record["plan"]) == plan:
                return
        result = self.results[name]
        result.targets = [other for other in result.targets if other != target]

    def list_file(self, name: str) -> None:
        """Add a file that the driver wrote to the manifest. It counts from the next commit."""
        self.files[name] = checksum(self.folder / name)

    def missing_or_damaged(self, names: list[str]) -> list[str]:
        """Return those of these files that were never finished, or have changed since."""
        checksums = {name: self.files[name] for name in names if name in self.files}
        damaged_names = set(damaged_files(self.folder, checksums))
        return [name for name in names if name in damaged_names or name not in checksums]

    def forget_damaged(self, names: list[str]) -> None:
        """Take any of these files that is damaged out of the manifest, so that it is made again."""
        for name in self.missing_or_damaged(names):
            was_listed = self.files.pop(name, None) is not None
            # A backward pass's inputs are never uploaded, so they are missing on other machines.
            if was_listed and not is_snapshot(name, KEPT):
                log.warning("%s is missing or altered, and will be made again.", name)

    def forget_other_arithmetic(self, names: list[str]) -> None:
        """Restart the statistics and the named results, if another release left them unfinished.

        That way no result mixes two versions of the rules. Finished work stays as it is.
        """
        assert self.model is not None
        outdated_prefixes = []
        for name in set(names) - set(self.finished_results()):
            result = self.results[name]
            if result.arithmetic != current_arithmetic(result.plan):
                result.arithmetic = current_arithmetic(result.plan)
                outdated_prefixes.append(f"{result_folder(name)}/")

        statistics = {statistics_file(position) for position in range(self.model.blocks + 1)}
        is_calibrated = statistics <= self.files.keys()
        if self.arithmetic != ARITHMETIC and not is_calibrated:
            self.arithmetic = ARITHMETIC
            self.snapshot = None
            outdated_prefixes.extend(
                [f"{CALIBRATION}/block-", ACT_SCALES, f"{SNAPSHOTS}/", f"{BACKWARD}/"]
            )

        if self._unlist(outdated_prefixes):
            log.info(
                "Another release left this work unfinished, and its arithmetic differs, so the "
                "work is starting over."
            )

    def _unlist(self, prefixes: Iterable[str]) -> list[str]:
        """Take the files whose paths start with any prefix out of the manifest, and return them."""
        starts = tuple(prefixes)
        removed = [name for name in self.files if name.startswith(starts)]
        for name in removed:
            del self.files[name]
        return removed

    def keep_snapshot(self, position: int | None) -> None:
        """Resume from this stage's snapshot, and delete earlier ones. With None, delete all."""
        snapshot_folders = sorted((self.folder / SNAPSHOTS).glob("after-*"))
        kept_folder = None if position is None else Path(snapshot_file(position, 0)).parent

        self.snapshot = position
        for name in list(self.files):
            if name.startswith(f"{SNAPSHOTS}/") and Path(name).parent != kept_folder:
                del self.files[name]
        self.commit()

        for folder in snapshot_folders:
            # A worker may be writing a later snapshot, so only earlier ones are deleted.
            if kept_folder is None or folder.name < kept_folder.name:
                shutil.rmtree(folder, ignore_errors=True)
        if kept_folder is None:
            with suppress(OSError):
                (self.folder / SNAPSHOTS).rmdir()

    def complete_snapshots(self, series: str, batches: int) -> list[int]:
        """Return the stages for which a series of snapshots has a file for every micro-batch.

        Stage -1 is the embedding, and the stage after the last block is the head.
        """
        stop = self.model.blocks + 1 if self.model else 0
        complete = []
        for position in range(-1, stop):
            names = (snapshot_file(position, batch, series) for batch in range(batches))
            if all(name in self.files for name in names):
                complete.append(position)
        return complete

    def drop_backward(self, position: int | None) -> None:
        """Delete the saved inputs and gradients that a backward pass no longer needs.

        The pass has the gradients of stage `position`. With None it is over, and all are deleted.
        """
        if position is None or self.model is None:
            spent_folders = [BACKWARD]
        else:
            spent_folders = []
            for passed in range(position, self.model.blocks + 1):
                # A stage's inputs are the outputs of the stage before it.
                inputs = snapshot_file(passed - 1, 0, KEPT)
                gradients = snapshot_file(passed + 1, 0, GRADIENTS)
                spent_folders += [str(Path(inputs).parent), str(Path(gradients).parent)]

        self._unlist(f"{folder}/" for folder in spent_folders)
        self.commit()
        for folder in spent_folders:
            shutil.rmtree(self.folder / folder, ignore_errors=True)

    def discard(self, calibration_only: bool) -> None:
        """Delete the calibration and every result, or only the results that depend on it."""
        discarded_folders = [CALIBRATION]
        for name, record in list(self.results.items()):
            if record.plan.needs_statistics or not calibration_only:
                del self.results[name]
                discarded_folders.append(result_folder(name))
        discarded_files = self._unlist(f"{folder}/" for folder in discarded_folders)
        self.calibration = None
        self.device = None
        if not calibration_only:
            self.weights = None

        # Both calls commit, so the manifest has let go of the files before they are deleted.
        self.keep_snapshot(None)
        self.drop_backward(None)
        for name in discarded_files:
            (self.folder / name).unlink(missing_ok=True)
        for folder in discarded_folders:
            with suppress(OSError):  # The folder stays if the user keeps something in it.
                (self.folder / folder).rmdir()


def is_run(folder: Path) -> bool:
    """Tell whether a folder holds a run's manifest, or its spare copy."""
    return (folder / MANIFEST).is_file() or (folder / SPARE).is_file()


def read_run(folder: Path) -> Run:
    """Load a run folder's manifest, without locking the folder."""
    if not is_run(folder):
        raise UserError(f"{folder} is not a run folder. Pass the --out of `distquant quantize`.")
    manifest = _read_manifest(folder)
    for name in (*manifest["files"], *manifest["results"], *manifest["exports"]):
        if not stays_inside(name):
            raise UserError(f"{folder / MANIFEST} names {name!r}, which is outside the run.")

    results = {}
    for name, record in manifest["results"].items():
        results[name] = ResultRecord(**record | {"plan": Plan.from_json(record["plan"])})
    calibration = manifest["calibration"]
    weights = manifest.get("weights")
    return Run(
        folder=folder.resolve(),
        model=ModelRecord(**manifest["model"]),
        calibration=CalibrationRecord(**calibration) if calibration else None,
        results=results,
        files=manifest["files"],
        exports=manifest["exports"],
        snapshot=manifest["snapshot"],
        device=manifest["device"],
        weights=WeightsRecord(**weights) if weights else None,
        arithmetic=manifest.get("arithmetic", 1),
        layout=manifest.get("layout"),
        plugins=manifest.get("plugins", []),
        awaited=manifest.get("awaited", []),
        # Earlier releases recorded none, and their default was to round to nearest.
        default_rounding=manifest.get("default_rounding", "nearest"),
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest if its checksum holds, or else the spare copy if that one's does."""
    for name in (MANIFEST, SPARE):
        try:
            manifest = read_json(folder / name)
        except UserError:
            continue
        refuse_later_version(manifest, FORMAT_VERSION, folder)
        stated_checksum = manifest.pop("checksum", None)
        if stated_checksum == content_digest(manifest):
            if name == SPARE:
                log.warning("%s is damaged, so its spare is used.", folder / MANIFEST)
            return manifest
    raise UserError(f"{folder / MANIFEST} is damaged, or is not distquant's. Use another folder.")


@contextmanager
def writing_run(folder: Path) -> Iterator[Run]:
    """Lock a folder for writing, and yield its run. A new folder gives an empty run."""
    with locked_folder(folder, is_run):
        yield read_run(folder) if is_run(folder) else Run(folder.resolve())


@contextmanager
def reading_run(folder: Path) -> Iterator[Run]:
    """Yield a run, locked so that other commands may read it meanwhile, but none may write it."""
    read_run(folder)  # Anything that is no run is refused before a lock file is put in it.
    with shared_lock(folder):
        yield read_run(folder)
