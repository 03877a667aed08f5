"""A sweep's folder: an ordinary run folder for each calibration, the scores, and the test texts.

Several jobs may work in it at once, each on calibrations of its own. So nothing lists the trials:
they are whatever files there are.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from distquant.base import folders
from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.base.paths import CALIBRATIONS, PARTIAL, SWEEP
from distquant.errors import UserError
from distquant.store.locks import locked_folder, refuse_foreign, shared_lock
from distquant.store.run import Run, is_run, read_run
from distquant.store.trials import (
    Trial,
    comparable,
    in_effect,
    latest,
    read_trial,
    run_options,
    save_trial,
    shown_options,
    trial_files,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_TURN = f".turn.{'0' * 32}{PARTIAL}"


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP).is_file()


class Study:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._files: dict[tuple[Path, int], Trial | None] = {}  # by path and time of change
        self._runs: dict[str, Run] = {}

    def runs(self) -> dict[str, Run]:
        """By their paths in the folder, as they were when this first saw them."""
        for path in sorted((self.folder / CALIBRATIONS).glob("*")):
            if (place := f"{CALIBRATIONS}/{path.name}") not in self._runs and is_run(path):
                self._runs[place] = read_run(path)
        return self._runs

    def trials(self) -> list[Trial]:
        """Every score, in the order of the grids; and the failures of the last grid."""
        index = self._index()
        listed = {each["name"]: number for number, each in enumerate(index.get("trials", ()))}
        found = [t if t.order else self._upgraded(t, listed) for t in self._stored()]
        if "last" not in index:  # version 1 kept its failures in the list
            failed = (each for each in index.get("trials", ()) if each["error"])
            found += [Trial(**each, order=[-1, listed[each["name"]]]) for each in failed]
        shown = [t for t in found if t.figures or t.order[0] == index.get("last", -1)]
        # Tables compare trials alike, so an export's score stands in only where its trial has none.
        unwritten = {(t.name, t.text) for t in shown if t.figures and not t.files}
        shown = [t for t in shown if not t.files or (t.name, t.text) not in unwritten]
        return latest(sorted(shown, key=lambda trial: (trial.order, trial.name, trial.test or "")))

    def table(self) -> list[Trial]:
        """Return the trials to be shown side by side, with those marked that are outdated."""
        self._runs.clear()  # this job may have changed them
        runs = self.runs()
        replaced = self._index().get("replaced_texts", ())
        trials = self.trials()
        # A calibration's text has one name, if it has moved.
        by_age = sorted((t for t in trials if t.plan), key=lambda trial: trial.scored_at)
        data = {t.run: {"data": t.options["data"]} for t in by_age if t.options["data"]}
        return comparable(
            [
                replace(
                    trial,
                    options=trial.options | data.get(trial.run, {}),
                    outdated=_outdated(trial, runs.get(trial.run), replaced),
                )
                for trial in trials
            ]
        )

    def save(self, trial: Trial) -> None:
        save_trial(self.folder, trial)
        folders.committed(self.folder)

    def begin_grid(self, key: str) -> int:
        """Its number, which is the same for every job that has a part of it."""
        with self.turn():
            index = self._index()
            grids = list(dict.fromkeys([*index.get("grids", ()), key]))
            index |= {"format_version": FORMAT_VERSION, "grids": grids, "last": grids.index(key)}
            write_json(self.folder / SWEEP, index)
        return grids.index(key)

    def note_texts(self, replaced: set[str], current: set[str]) -> None:
        """Record, by their digests, the calibrations whose text files now give other tokens."""
        with self.turn():
            index = self._index()
            known = set(index.get("replaced_texts", ()))
            if (now := (known | replaced) - current) != known:
                write_json(self.folder / SWEEP, index | {"replaced_texts": sorted(now)})

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For a moment's work on the files that all jobs share."""
        with filelock.FileLock(self.folder / _TURN):
            yield

    def _index(self) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        with suppress(UserError):  # it holds only the order of the grids
            stored = read_json(self.folder / SWEEP)
        refuse_later_version(stored, FORMAT_VERSION, self.folder)
        return stored

    def _stored(self) -> Iterator[Trial]:
        for path in trial_files(self.folder):
            with suppress(FileNotFoundError):  # another job has mended a failure
                if (key := (path, path.stat().st_ctime_ns)) not in self._files:
                    self._files[key] = read_trial(path)
                    if self._files[key] is None:
                        log.warning("%s is damaged. The sweep that made it scores it again.", path)
                if trial := self._files[key]:
                    yield trial

    def _upgraded(self, trial: Trial, listed: dict[str, int]) -> Trial:
        """Version 1 showed only the options that its grid varied."""
        run = self.runs().get(trial.run)
        options = shown_options((run_options(run) if run else {}) | trial.settings) | trial.options
        options = in_effect(options, trial.plan) if trial.plan else options
        if run and run.model and trial.has_weights_of(run):
            trial = replace(trial, fingerprint=run.model.fingerprint)
        return replace(trial, options=options, order=[-1, listed.get(trial.name, len(listed))])


def _outdated(trial: Trial, run: Run | None, replaced_texts: list[str]) -> tuple[str, ...]:
    """Name the options that stand for other content now than when the trial was scored."""
    if trial.plan is None or run is None:
        return ()
    if not trial.has_weights_of(run):
        return ("model",)
    if not trial.is_of(run) or trial.calibration in replaced_texts:
        return ("data",)
    return ()


@contextmanager
def writing_study(folder: Path, shared: bool = False) -> Iterator[Study]:
    """Jobs that each do a part of it hold it `shared`."""
    study = Study(folder)
    with ExitStack() as stack:
        if shared:
            folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(shared_lock(folder) if shared else locked_folder(folder, is_sweep))
        with study.turn():
            if fresh := not is_sweep(folder):
                refuse_foreign(folder)
                write_json(folder / SWEEP, {"format_version": FORMAT_VERSION})
        try:
            yield study
        finally:
            if fresh and not shared and not study.runs() and not trial_files(folder):
                (folder / SWEEP).unlink(missing_ok=True)


def study_of(export: Path) -> Path | None:
    """The sweep in whose own folder an export lies."""
    folder = export.resolve().parent.parent
    return folder if is_sweep(folder) else None
