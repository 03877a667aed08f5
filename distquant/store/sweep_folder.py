"""A sweep's folder: an ordinary run folder for each calibration, the scores, and the test texts.

Several jobs may work in it at once, each on calibrations of its own. So nothing lists the trials:
they are whatever files there are. The index file holds only what the jobs share, such as the order
in which the grids were run.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock

from distquant.base import folders
from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.base.paths import CALIBRATIONS, PARTIAL, SWEEP
from distquant.errors import UserError
from distquant.quant.default_rounding import DEFAULT_ROUNDING
from distquant.store.decision import Decision, parse_decision
from distquant.store.locks import locked_folder, refuse_unless_empty, shared_lock
from distquant.store.run import Run, is_run, read_run
from distquant.store.trials import (
    Trial,
    make_comparable,
    newest_scores,
    options_in_effect,
    read_trial,
    run_options,
    save_trial,
    shown_options,
    trial_files,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# The lock is named like a half-written file, so that it is never uploaded and gets cleaned up.
_INDEX_LOCK = f".turn.{'0' * 32}{PARTIAL}"
_VERSION_1_GRID = -1  # Format version 1 had a single grid, which sorts before all later ones.


def is_sweep(folder: Path) -> bool:
    """Tell whether a folder holds a sweep's index file."""
    return (folder / SWEEP).is_file()


class SweepFolder:
    """A sweep's folder, with caches of the runs and the trials that have been read from it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        # The key is a file's path and its change time. A damaged file is cached as None.
        self._trial_cache: dict[tuple[Path, int], Trial | None] = {}
        self._runs: dict[str, Run] = {}

    def runs(self) -> dict[str, Run]:
        """Return the sweep's runs by their relative paths, each as it was when first read."""
        for path in sorted((self.folder / CALIBRATIONS).glob("*")):
            relative_path = f"{CALIBRATIONS}/{path.name}"
            if relative_path not in self._runs and is_run(path):
                self._runs[relative_path] = read_run(path)
        return self._runs

    @cached_property
    def default_rounding(self) -> str:
        """The default rounding that the sweep was begun with, which all of its runs share."""
        for path in sorted((self.folder / CALIBRATIONS).glob("*")):
            if is_run(path):
                return read_run(path).default_rounding
        return DEFAULT_ROUNDING

    def trials(self) -> list[Trial]:
        """Return, in order, each trial's newest score on each text, and the last failures."""
        index = self._read_index()
        last_grid = index.get("last", _VERSION_1_GRID)
        trials = [
            trial
            for trial in self._all_trials(index)
            if trial.figures or trial.order[0] == last_grid
        ]

        # A table compares like with like. So a score of an export's files is shown only if its
        # trial has no score from the sweep itself on that text.
        scored_by_sweep = {
            (trial.name, trial.text) for trial in trials if trial.figures and not trial.files
        }
        trials = [
            trial
            for trial in trials
            if not trial.files or (trial.name, trial.text) not in scored_by_sweep
        ]
        trials.sort(key=lambda trial: (trial.order, trial.name, trial.test or ""))
        return newest_scores(trials)

    def table(self) -> list[Trial]:
        """Return the trials ready to be shown side by side, with the outdated ones marked."""
        self._runs.clear()  # This job may have changed them.
        runs = self.runs()
        replaced_texts = self._read_index().get("replaced_texts", ())
        trials = self.trials()

        # If a calibration's text has moved, all its trials show the newest name.
        data_by_run = {}
        for trial in sorted(trials, key=lambda trial: trial.scored_at):
            if trial.plan and trial.options["data"]:
                data_by_run[trial.run] = trial.options["data"]

        marked = []
        for trial in trials:
            options = dict(trial.options)
            if trial.run in data_by_run:
                options["data"] = data_by_run[trial.run]
            outdated = _outdated_options(trial, runs.get(trial.run), replaced_texts)
            marked.append(replace(trial, options=options, outdated=outdated))
        return make_comparable(marked)

    def save(self, trial: Trial) -> None:
        """Write a trial's file, and let a folder that mirrors object storage upload it."""
        save_trial(self.folder, trial)
        folders.announce_commit(self.folder)

    def begin_grid(self, key: str) -> int:
        """Record this grid as the last one run, and return its number, which all its jobs share."""
        with self.index_lock():
            index = self._read_index()
            grids = list(index.get("grids", ()))
            if key not in grids:
                grids.append(key)
            number = grids.index(key)
            index.update(format_version=FORMAT_VERSION, grids=grids, last=number)
            write_json(self.folder / SWEEP, index)
        return number

    def note_texts(self, replaced: set[str], current: set[str]) -> None:
        """Record, by their digests, the calibrations whose text files now give other tokens.

        A calibration in `current` is taken off that list, since its text has been put back.
        """
        with self.index_lock():
            index = self._read_index()
            before = set(index.get("replaced_texts", ()))
            after = (before | replaced) - current
            if after != before:
                write_json(self.folder / SWEEP, index | {"replaced_texts": sorted(after)})

    def save_decision(self, decision: Decision) -> None:
        """Record what `choose` has decided, in place of any earlier decision."""
        with self.index_lock():
            write_json(self.folder / SWEEP, self._read_index() | {"decision": asdict(decision)})

    def decisions(self) -> list[Decision]:
        """Return the last decision of `choose`, as a list that is empty if there is none intact."""
        try:
            return [parse_decision(self._read_index()["decision"])]
        except (KeyError, TypeError):
            return []

    @contextmanager
    def index_lock(self) -> Iterator[None]:
        """Wait for and hold the lock on the files that all jobs share. Hold it only briefly."""
        with filelock.FileLock(self.folder / _INDEX_LOCK):
            yield

    def _read_index(self) -> dict[str, Any]:
        """Read the index file. A damaged one counts as empty, since it holds no score."""
        try:
            index = read_json(self.folder / SWEEP)
        except UserError:
            index = {}
        refuse_later_version(index, FORMAT_VERSION, self.folder)
        return index

    def _all_trials(self, index: dict[str, Any]) -> list[Trial]:
        """Return every stored trial, with those of format version 1 brought up to date."""
        # Version 1 listed the trials in the index, and kept its failures only there.
        entries = index.get("trials", ())
        places = {entry["name"]: place for place, entry in enumerate(entries)}

        trials = []
        for trial in self._read_trial_files():
            if not trial.order:
                trial = self._upgrade_from_version_1(trial, places.get(trial.name, len(places)))
            trials.append(trial)
        if "last" not in index:
            for entry in entries:
                if entry["error"]:
                    trials.append(Trial(**entry, order=[_VERSION_1_GRID, places[entry["name"]]]))
        return trials

    def _read_trial_files(self) -> Iterator[Trial]:
        """Yield the trial in each intact file, and warn once of each damaged one."""
        for path in trial_files(self.folder):
            with suppress(FileNotFoundError):  # Another job has just mended a failed trial.
                key = (path, path.stat().st_ctime_ns)
                if key not in self._trial_cache:
                    self._trial_cache[key] = read_trial(path)
                    if self._trial_cache[key] is None:
                        log.warning("%s is damaged. The sweep that made it scores it again.", path)
                trial = self._trial_cache[key]
                if trial is not None:
                    yield trial

    def _upgrade_from_version_1(self, trial: Trial, place: int) -> Trial:
        """Add what format version 1 didn't store: all options, the fingerprint and the order."""
        run = self.runs().get(trial.run)
        shared_options = run_options(run) if run else {}
        options = shown_options(shared_options | trial.settings) | trial.options
        if trial.plan:
            options = options_in_effect(options, trial.plan)
        if run and run.model and trial.matches_weights_in(run):
            trial = replace(trial, fingerprint=run.model.fingerprint)
        return replace(trial, options=options, order=[_VERSION_1_GRID, place])


def _outdated_options(trial: Trial, run: Run | None, replaced_texts: list[str]) -> tuple[str, ...]:
    """Return `model` or `data`, if what that option names has changed since the trial."""
    if trial.plan is None or run is None:
        return ()
    if not trial.matches_weights_in(run):
        return ("model",)
    if not trial.is_current_in(run) or trial.calibration in replaced_texts:
        return ("data",)
    return ()


@contextmanager
def writing_sweep(folder: Path, shared: bool = False) -> Iterator[SweepFolder]:
    """Lock a sweep's folder and yield it, creating it if it is new.

    Jobs that each run a part of the sweep pass `shared`, so that they don't lock each other out.
    """
    sweep_folder = SweepFolder(folder)
    with ExitStack() as stack:
        if shared:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(shared_lock(folder))
        else:
            stack.enter_context(locked_folder(folder, is_sweep))

        with sweep_folder.index_lock():
            is_new = not is_sweep(folder)
            if is_new:
                refuse_unless_empty(folder)
                write_json(folder / SWEEP, {"format_version": FORMAT_VERSION})
        try:
            yield sweep_folder
        finally:
            # A new sweep that was refused before it stored anything leaves nothing behind.
            if is_new and not shared and not sweep_folder.runs() and not trial_files(folder):
                (folder / SWEEP).unlink(missing_ok=True)


def default_rounding_in(folder: Path) -> str:
    """Return the default rounding of the run or the sweep in this folder, or else of a new one."""
    if is_run(folder):
        return read_run(folder).default_rounding
    return SweepFolder(folder).default_rounding


def sweep_holding(export: Path) -> Path | None:
    """Return the folder of the sweep that holds this export, or None if no sweep does."""
    folder = export.resolve().parent.parent
    return folder if is_sweep(folder) else None
