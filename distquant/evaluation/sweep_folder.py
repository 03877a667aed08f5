"""A sweep's folder: an ordinary run folder for each calibration, the trials, and the results."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.errors import UserError
from distquant.evaluation.report import write_report, write_tables
from distquant.evaluation.trials import Trial, read_trial
from distquant.store.run import locked_folder

FORMAT_VERSION = 1
SWEEP = "sweep.json"
CALIBRATIONS = "calibrations"


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP).is_file()


@contextmanager
def writing_sweep(folder: Path) -> Iterator[Path]:
    with locked_folder(folder, is_sweep):
        fresh = not is_sweep(folder)
        if fresh:
            write_json(folder / SWEEP, {"format_version": FORMAT_VERSION, "trials": []})
        else:
            stored: dict[str, Any] = {}
            with suppress(UserError):  # a damaged list of trials is written anew
                stored = read_json(folder / SWEEP)
            refuse_later_version(stored, FORMAT_VERSION, folder)
        try:
            yield folder.resolve()
        finally:
            if fresh and not any(folder.glob(f"{CALIBRATIONS}/*")):
                (folder / SWEEP).unlink(missing_ok=True)


def write_results(folder: Path, trials: list[Trial]) -> None:
    listed = [{"name": t.name, "options": t.options, "error": t.error} for t in trials]
    write_json(folder / SWEEP, {"format_version": FORMAT_VERSION, "trials": listed})
    write_tables(folder, trials)
    write_report(folder, trials)


def read_sweep(folder: Path) -> list[Trial]:
    """The trials of the grid that last ran here."""
    stored = read_json(folder / SWEEP)
    refuse_later_version(stored, FORMAT_VERSION, folder)
    trials = []
    for listed in stored.get("trials", []):
        bare = Trial(**listed | {"error": listed["error"] or "Its file is damaged. Sweep again."})
        trials.append(replace(read_trial(folder, bare.name) or bare, options=bare.options))
    return trials


def choose_trials(
    folder: Path, wanted: str | None, max_size: int | None, model: str | None
) -> list[Trial]:
    """One trial by its name; or for `best`, one model's quantized trials, lowest KL first."""
    trials = read_sweep(folder)
    if wanted != "best":
        named = next((trial for trial in trials if trial.name == wanted), None)
        trial = named or (read_trial(folder, wanted) if wanted and "/" not in wanted else None)
        if trial is None or trial.plan is None:
            names = ", ".join(trial.name for trial in trials if trial.figures)
            raise UserError(f"{folder} is a sweep. Pass --trial best, or one of: {names}.")
        return [trial]
    scored = [(trial, trial.figures) for trial in trials if trial.figures and trial.quantized]
    models = sorted({trial.options["model"] for trial, _ in scored})
    if len(models) > 1:
        if model not in models:  # KL is from each model's own float version, so they don't compare
            raise UserError(
                f"The sweep has several models. Pass one as --model: {', '.join(models)}."
            )
        scored = [(trial, figures) for trial, figures in scored if trial.options["model"] == model]
    if not scored:
        raise UserError(f"{folder} has no scored, quantized trial. Run `distquant sweep` again.")
    fitting = [pair for pair in scored if max_size is None or pair[1].size_bytes <= max_size]
    if not fitting:
        smallest = min(figures.size_bytes for _, figures in scored)
        raise UserError(f"No trial fits --max-size. The smallest has {smallest:,} bytes.")
    return [trial for trial, _ in sorted(fitting, key=lambda pair: pair[1].kl)]
