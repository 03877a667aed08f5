"""`distquant sweep`: one calibration for all trials that can share it, scored together."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

from distquant import data
from distquant.config import DataOptions, QuantizeConfig, SweepConfig, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.scoring import Variant, score
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import provenance
from distquant.evaluation.grid import Point, calibrations_of, texts_of, without_folders
from distquant.evaluation.report import write_report
from distquant.evaluation.texts import text_for_study, text_key, warn_if_calibrated_on
from distquant.model.source import Source
from distquant.pipeline import job
from distquant.quant.figures import figures_of
from distquant.quant.plan import Plan
from distquant.store.calibration import calibration_for, save_inputs
from distquant.store.claim import commit_of, outline_for
from distquant.store.run import Run, arithmetic_of, content_digest, is_run, writing_run
from distquant.store.study import CALIBRATIONS, Study, Text, writing_study
from distquant.store.trials import Options, Trial, unscored
from distquant.store.weights import have_changed

log = logging.getLogger(__name__)


def sweep(config: SweepConfig) -> tuple[list[Trial], bool]:
    """Every trial in the folder, and whether any that this job was asked for has a score."""
    groups, texts = calibrations_of(config), texts_of(config)
    keys = [p.key(text) for points in groups.values() for p in points for text in texts]
    part, parts = map(int, (config.part or "1/1").split("/"))
    own, succeeded = list(groups.items())[part - 1 :: parts], False
    with writing_study(Path(config.out), shared=parts > 1) as study:
        grid = study.begin_grid(content_digest(keys)[:12])
        for number, (key, points) in enumerate(own, 1):
            done = len(done_points(study) & {*keys})
            told = "Calibration %d of %d. The study has %d of its %d scores."
            log.info(told, number, len(own), done, len({*keys}))
            with writing_run(study.folder / place_of(study, key, points[0].config)) as run:
                try:
                    succeeded |= _run_group(config, study, run, points, grid)
                except UserError as error:  # a fault of the model, text or workers fails the group
                    if len(groups) == 1:
                        raise
                    for point in points:
                        _failed(study, point, grid, error)
        with study.turn():
            write_report(study.folder, trials := study.table())
        log.info(
            "The study has %d of its %d scores.", len(done_points(study) & {*keys}), len({*keys})
        )
    return trials, succeeded or not own


def prepare(config: SweepConfig) -> int:
    """All of `sweep` that needs the network. Returns the number of calibrations."""
    groups = calibrations_of(config)
    with writing_study(Path(config.out)) as study:
        for key, points in groups.items():
            with writing_run(study.folder / place_of(study, key, points[0].config)) as run:
                checked, *_ = _open_group(config, study, run, points)
                assert checked.calibration is not None
                save_inputs(run, checked.calibration, checked.source)
                run.commit()
    return len(groups)


def done_points(study: Study) -> set[str]:
    return {key for trial in study.trials() if trial.figures for key in trial.points}


def place_of(study: Study, key: str, config: QuantizeConfig) -> str:
    """A calibration is named by its paths. If they have changed, it is known by its content."""
    if not is_run(study.folder / (place := f"{CALIBRATIONS}/{key}")):
        with suppress(UserError):  # the job itself will say what is wrong
            return next((p for p, run in study.runs().items() if _holds(run, config)), place)
    return place


def _holds(run: Run, config: QuantizeConfig) -> bool:
    asked = data.settings_of(group(config, DataOptions))
    asked = {"act_scales": str(Path(config.act_scales).resolve())} if config.act_scales else asked
    held, model = run.calibration, run.model
    if not (held and model and without_folders(held.settings) == without_folders(asked)):
        return False
    source, is_local = outline_for(run, config), Path(config.model).is_dir()
    same = source.fingerprint == model.fingerprint if is_local else commit_of(run, config)
    if not same or (source.dtype_name, source.rotated) != (model.dtype, model.rotated):
        return False
    wanted = calibration_for(run, config, source, []).record
    return wanted.digest == held.digest and not (is_local and have_changed(run, source))


def _open_group(
    config: SweepConfig, study: Study, run: Run, points: list[Point]
) -> tuple[job.CheckedJob, list[job.Asked], list[Text]]:
    """The texts to score on are checked before the long work, from the model's small files."""
    outline, options = outline_for(run, points[0].config), texts_of(config)
    Supervisor(config, outline.arch.blocks)  # it checks the workers' options
    texts = [text_for_study(study, each, outline, config.trust_remote_code) for each in options]
    checked, asked = job.open_trials(run, outline, [point.config for point in points])
    for each, text in zip(options, texts, strict=True):
        study.keep_text(text_key(each, outline), text, data.origins(each))
    return checked, asked, texts


def _run_group(config: SweepConfig, study: Study, run: Run, points: list[Point], grid: int) -> bool:
    checked, asked, texts = _open_group(config, study, run, points)
    wanted: list[tuple[Trial, Text]] = []
    with Supervisor(config, checked.source.arch.blocks) as workers:
        for point, plan in zip(points, job.settle_trials(checked, asked, workers), strict=True):
            if isinstance(plan, UserError):
                _failed(study, point, grid, plan)
                continue
            (study.folder / _failure(point).file).unlink(missing_ok=True)
            trial = new_trial(study, run, plan, point.options, point.settings)
            for number, (options, text) in enumerate(zip(texts_of(config), texts, strict=True)):
                order, key = [grid, point.number, number], point.key(options)
                wanted.append((replace(trial, order=order, points=[key]), text))
        warn_if_calibrated_on(run, checked.source, texts)
        scored = with_scores(
            study, run, checked.source, wanted, workers, as_command("sweep", config)
        )
    return any(trial.figures for trial in scored)


def _failure(point: Point) -> Trial:
    return Trial(name=f"failed-{point.key()[:8]}", options=point.options)


def _failed(study: Study, point: Point, grid: int, error: Exception) -> None:
    log.warning("Trial %d failed: %s", point.number + 1, error)
    study.save(replace(_failure(point), error=str(error), order=[grid, point.number]))


def new_trial(study: Study, run: Run, plan: Plan, options: Options, settings: Options) -> Trial:
    place = str(run.folder.relative_to(study.folder))
    trial = replace(unscored(run, plan, options), settings=settings, run=place)
    is_stored = plan.method.needs_hessians
    return replace(trial, arithmetic=run.arithmetic_for(plan) if is_stored else arithmetic_of(plan))


def with_scores(
    study: Study,
    run: Run,
    source: Source,
    wanted: list[tuple[Trial, Text]],
    workers: Supervisor,
    command: str,
) -> list[Trial]:
    """These trials of one run, each with its score on its text. Only new ones are run."""
    known = {
        (t.name, t.text): t for t in study.trials() if t.figures and run.vouches_for(t.weights)
    }
    found: dict[tuple[str, str | None], Trial] = {}
    for trial, text in wanted:
        key, asked = (trial.name, text.digest), replace(trial, text=text.digest, test=text.name)
        old = known.get(key) if key in known and known[key].arithmetic == trial.arithmetic else None
        first = found.get(key) or (_renamed(old, asked) if old else asked)
        found[key] = replace(first, points=sorted({*first.points, *asked.points}))
    texts, lacking = {text.digest: text for _, text in wanted}, defaultdict[str, list[Trial]](list)
    for trial in found.values():
        if not trial.figures:
            lacking[trial.name].append(trial)
        elif trial != known[trial.name, trial.text]:
            study.save(trial)
    # A trial is rounded once for all its texts, so those that lack the same ones go together.
    alike = defaultdict[tuple[str, ...], list[list[Trial]]](list)
    for each in lacking.values():
        alike[tuple(str(trial.text) for trial in each)].append(each)
    for digests, trials in alike.items():
        own = [texts[digest] for digest in digests]
        for trial in _scored(trials, own, run, source, workers, command):
            study.save(trial)
            found[trial.name, trial.text] = trial
    return list(found.values())


def _renamed(old: Trial, asked: Trial) -> Trial:
    """A score keeps its place in the table, and takes today's names for its model and texts."""
    names = {key: asked.options[key] for key in ("model", "data")}
    old = replace(old, fingerprint=asked.fingerprint, calibration=asked.calibration)
    return replace(old, options=asked.options | old.options | names, test=asked.test)


def _scored(
    trials: list[list[Trial]],
    texts: list[Text],
    run: Run,
    source: Source,
    workers: Supervisor,
    command: str,
) -> Iterator[Trial]:
    """`trials` holds each one once for each text."""
    log.info("Scoring %d new trials", len(trials))
    plans = [own[0].plan for own in trials if own[0].plan]
    # Only blocks that took Hessians are stored: statistics give any other again.
    variants = [Variant(p, run.result_named(p) if p.method.needs_hessians else None) for p in plans]
    batches = [batch for text in texts for batch in text.batches]
    edges = list(pairwise(accumulate((len(text.windows) for text in texts), initial=0)))
    scores = score(variants, batches, source, run.folder, workers, diagnose=True)
    for own, scored in zip(trials, scores, strict=True):
        if scored.failure:
            log.warning("Trial %s failed: %s", own[0].name, scored.failure)
        for trial, text, (start, end) in zip(own, texts, edges, strict=True):
            windows = scored.windows[start:end] if scored.figures else []
            yield replace(
                trial,
                figures=scored.figures and figures_of(windows, scored.figures.size_bytes),
                windows=windows,
                error=scored.failure,
                blocks=scored.blocks,
                facts=provenance.of_run(run) | provenance.of_scoring(text, workers, command),
                scored_at=time.time(),
            )
