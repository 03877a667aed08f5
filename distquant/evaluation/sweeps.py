"""`distquant sweep`: one calibration for all trials that can share it, scored together."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from distquant import data
from distquant.base import remote
from distquant.config import (
    TARGETS,
    DataOptions,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    SweepConfig,
    group,
)
from distquant.config.arguments import as_command
from distquant.engine.jobs.scoring import Variant, score
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import provenance
from distquant.evaluation.runs import warn_if_calibrated_on, windows_for
from distquant.evaluation.shipping import text_to_score
from distquant.evaluation.sweep_folder import (
    CALIBRATIONS,
    choose_trials,
    is_sweep,
    write_results,
    writing_sweep,
)
from distquant.evaluation.trials import Trial, plan_options, read_trial, save_trial, trial_name
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.pipeline import job
from distquant.pipeline.export_folder import TooLarge
from distquant.pipeline.job import FinishedJob, plan_trials
from distquant.pipeline.preflight import DryRun, check_job, planned_gpus
from distquant.quant.batches import Batch, digest, make_batches
from distquant.quant.plan import RECIPES, Plan
from distquant.store.claim import commit_of, open_model
from distquant.store.run import EXPORTS, Run, arithmetic_of, content_digest, read_run, writing_run

log = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("model", "recipe", "smooth", "alpha", "rounding")


@dataclass(frozen=True)
class _Point:
    """One point of the grid."""

    number: int
    config: QuantizeConfig
    options: dict[str, Any]

    def failed(self, error: Exception) -> Trial:
        log.warning("Trial %d failed: %s", self.number + 1, error)
        return Trial(name=f"failed-{self.number + 1}", options=self.options, error=str(error))


def sweep(config: SweepConfig) -> list[Trial]:
    """Returns the grid's trials in order, without duplicates."""
    groups: dict[str, list[_Point]] = {}
    for point in grid_points(config):
        groups.setdefault(_calibration_key(point.config), []).append(point)
    found: dict[int, Trial] = {}
    with writing_sweep(Path(config.out)) as folder:
        for key, points in groups.items():
            try:
                found |= _run_group(config, points, folder, f"{CALIBRATIONS}/{key}")
            except UserError as error:  # a fault of the model, text or workers fails the group
                if len(groups) == 1:
                    raise
                found |= {point.number: point.failed(error) for point in points}
        trials: dict[str, Trial] = {}
        for number in sorted(found):
            trials.setdefault(found[number].name, found[number])
        if dropped := len(found) - len(trials):
            log.info("Dropped %d duplicate trials", dropped)
        write_results(folder, list(trials.values()))
    return list(trials.values())


def outline(config: SweepConfig) -> str:
    """For --dry-run."""
    points, checked = grid_points(config), check_trials(config, planned_gpus(config))
    keys = {_calibration_key(point.config) for point in points}
    lines = [f"{len(points)} trials before duplicates are dropped, from {len(keys)} calibrations"]
    failures = ((n, problem) for n, problem in enumerate(checked, 1) if isinstance(problem, str))
    return "\n".join([*lines, *(f"Trial {n} would fail: {problem}" for n, problem in failures)])


def check_trials(config: SweepConfig, gpus: int) -> list[DryRun | str]:
    """For each trial, what it needs or why it would fail. A sweep goes on unless all do."""
    checked, sources = list[DryRun | str](), dict[str, Source]()
    for one in (point.config for point in grid_points(config)):
        try:
            if (key := _calibration_key(one)) not in sources:
                sources[key] = open_model(one, weights=False)
            found = check_job(one, gpus, sources[key])
            checked.append(found.problems[0] if found.problems else found)
        except UserError as error:
            checked.append(str(error))
    if all(isinstance(each, str) for each in checked):
        raise UserError(f"Every trial would fail. {checked[0]}")
    return checked


def grid_points(config: SweepConfig) -> list[_Point]:
    base, points = group(config, QuantizeConfig), []
    for number, values in enumerate(itertools.product(*config.grid.values())):
        one = replace(base, **dict(zip(config.grid, values, strict=True)))
        shown = {name: getattr(one, name) for name in (*_ALWAYS_SHOWN, *config.grid)}
        shown = {
            name: " ".join(map(str, v)) if isinstance(v, tuple) else v for name, v in shown.items()
        }
        points.append(_Point(number, one, shown))
    return points


def _calibration_key(config: QuantizeConfig) -> str:
    settings = data.settings_of(group(config, DataOptions))
    settings |= {
        name: getattr(config, name)
        for name in ("model", "revision", "dtype", "rotate", "act_scales")
    }
    for name in ("model", "act_scales"):
        if settings[name] and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).resolve())
    return content_digest(settings)[:8]


def _run_group(
    config: SweepConfig, points: list[_Point], folder: Path, place: str
) -> dict[int, Trial]:
    first = points[0].config
    with writing_run(folder / place) as run, ExitStack() as stack:
        # The text to score on is checked before the long work, from the model's small files.
        revision = commit_of(run, first) or first.revision
        outline = open_source(locate(first.model, first.cache_dir, revision), weights=False)
        text = text_to_score(config)
        windows = windows_for(text, outline, config.trust_remote_code)
        workers_for = cache(lambda blocks: stack.enter_context(Supervisor(config, blocks)))
        source, plans = plan_trials(run, [point.config for point in points], workers_for)
        warn_if_calibrated_on(run, source, windows)
        batches, trials = make_batches(windows, text.batch_size), {}
        unscored: dict[str, Trial] = {}
        for point, plan in zip(points, plans, strict=True):
            if isinstance(plan, UserError):
                trials[point.number] = point.failed(plan)
                continue
            name, options = trial_name(run, plan), point.options | plan_options(plan)
            settings = asdict(group(point.config, NumberOptions)) | asdict(
                group(point.config, LayoutOptions)
            )
            settings["recipe"] = (
                _asked_recipe(point.config) if point.config.layers else plan.alias or plan.recipe
            )
            trial = Trial(
                name=name,
                options=options,
                settings=settings,
                plan=plan,
                run=place,
                text=digest(batches),
                weights=run.weights.digest if run.weights else None,
                arithmetic=arithmetic_of(plan),
            )
            trials[point.number], known = trial, read_trial(folder, name)
            same = known and (known.text, known.arithmetic) == (trial.text, trial.arithmetic)
            if not (same and known and known.figures and run.vouches_for(known.weights)):
                unscored.setdefault(name, trial)
        workers = workers_for(source.arch.blocks)
        for trial in _scored(list(unscored.values()), batches, run, source, workers):
            scoring = provenance.of_scoring(text, workers, as_command("sweep", config))
            save_trial(folder, replace(trial, facts=provenance.of_run(run) | scoring))
            remote.push(folder)
    return {
        n: replace(read_trial(folder, t.name) or t, options=t.options) for n, t in trials.items()
    }


def _asked_recipe(config: QuantizeConfig) -> str:
    target, _, recipe = (config.export or ("hf",))[0].partition(":")
    return recipe or config.recipe or TARGETS[target]


def _scored(
    trials: list[Trial], batches: list[Batch], run: Run, source: Source, workers: Supervisor
) -> Iterator[Trial]:
    def variant(plan: Plan | None) -> Variant:
        """Only blocks that took Hessians are stored: statistics give any other again."""
        assert plan is not None
        return Variant(plan, run.result_named(plan) if plan.method.needs_hessians else None)

    if trials:
        log.info("Scoring %d new trials", len(trials))
    scores = score(
        [variant(t.plan) for t in trials], batches, source, run.folder, workers, diagnose=True
    )
    for trial, scored in zip(trials, scores, strict=True):
        if scored.failure:
            log.warning("Trial %s failed: %s", trial.name, scored.failure)
        yield replace(trial, figures=scored.figures, error=scored.failure, blocks=scored.blocks)


def export(config: ExportConfig) -> FinishedJob:
    """`distquant export`. For a sweep, the first of the chosen trials that can be written."""
    folder = Path(config.run)
    if not is_sweep(folder):
        if config.trial:
            raise UserError(f"--trial chooses within a sweep, and {folder} is none.")
        return job.export(config)
    if ":" in config.to or any(vars(group(replace(config, max_size=None), NumberOptions)).values()):
        raise UserError("A trial fixes the recipe and its options. Leave those out.")
    refusals = []
    for trial in choose_trials(folder, config.trial, config.max_size, config.model):
        try:
            return job.export(_export_config(config, trial), config.max_size)
        except (job.NotPlanned, TooLarge) as refusal:
            refusals.append(f"{trial.name}: {refusal}")
            log.info("Passing over %s", refusals[-1])
    raise UserError(f"No chosen trial can be exported. {refusals[0]}")


def _export_config(config: ExportConfig, trial: Trial) -> ExportConfig:
    """The plain export that gives this trial."""
    folder = Path(config.run)
    assert trial.plan is not None
    run = read_run(folder / trial.run)
    if trial_name(run, trial.plan) != trial.name or not run.vouches_for(trial.weights):
        raise UserError(f"The statistics of {trial.name} have been replaced. Sweep again.")
    if not RECIPES.keys() >= {*trial.plan.name.split("+")}:
        raise job.NotPlanned("Its recipe was registered by a program. Export it from that program.")
    log.info("Exporting trial %s", trial.name)
    settings: dict[str, Any] = {"max_size": None} | {
        k: tuple(v) if isinstance(v, list) else v for k, v in trial.settings.items()
    }
    given = {
        k: v
        for k, v in asdict(group(config, LayoutOptions)).items()
        if v != getattr(LayoutOptions, k)
    }
    name = "-".join([config.to, trial.name, *(f"{k}{v}" for k, v in given.items())])
    name += f"-{config.dtype}" * (config.dtype != "auto")
    out = config.out or str(folder / EXPORTS / name)
    return replace(config, **settings | given, run=str(folder / trial.run), out=out)
