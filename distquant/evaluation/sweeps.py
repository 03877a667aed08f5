"""`distquant sweep`: calibrating once for all trials that can share it, and scoring them together.

A *point* is one combination of the grid's values. It resolves into a *trial*, which is a plan on
one calibration. Several points may come to the same trial.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distquant import data
from distquant.base.paths import CALIBRATIONS
from distquant.config import DataOptions, EvalText, QuantizeConfig, SweepConfig, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Unwritten
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import facts
from distquant.evaluation.grid import (
    Point,
    eval_text_options,
    points_by_calibration,
    without_folders,
)
from distquant.evaluation.planning import TrialRequest, is_stored, open_trials, plan_trials
from distquant.evaluation.report import write_report
from distquant.evaluation.scoring import Reference, Subject, has_decode_figures, score
from distquant.evaluation.tasks import Tasks
from distquant.evaluation.texts import stored_or_read_text, text_key
from distquant.model.source import Source
from distquant.pipeline.checks import CheckedJob
from distquant.quant.plan import Plan
from distquant.store.calibration import calibration_for, save_inputs
from distquant.store.claim import calibration_changes, model_changes, open_for_run, pinned_commit
from distquant.store.provenance import Provenance, differences
from distquant.store.run import Run, content_digest, current_arithmetic, is_run, writing_run
from distquant.store.sweep_folder import SweepFolder, writing_sweep
from distquant.store.texts import Text, save_text
from distquant.store.trials import Options, Trial, unscored_trial

log = logging.getLogger(__name__)

_ScoreKey = tuple[str, str | None]  # A score is known by its trial's name and its text's digest.
_ToScore = tuple[Trial, Text | Tasks]
CheckedPoint = tuple[Point, TrialRequest]
TestText = tuple[EvalText, Text]  # A text goes with the options that gave it.


def sweep(config: SweepConfig) -> tuple[list[Trial], bool]:
    """Score the grid's trials, or those of its --part, and write the report.

    Return every trial in the folder, and whether any trial of this job has a score.
    """
    calibrations = points_by_calibration(config)
    score_keys = []
    for points in calibrations.values():
        for point in points:
            score_keys += [point.key(text) for text in eval_text_options(config)]

    part, part_count = map(int, (config.part or "1/1").split("/"))
    keys_of_part = list(calibrations)[part - 1 :: part_count]
    succeeded = not keys_of_part  # A part that has no calibration to do has not failed.

    with writing_sweep(Path(config.out), shared=part_count > 1) as sweep_folder:
        grid_number = sweep_folder.begin_grid(content_digest(score_keys)[:12])
        for number, key in enumerate(keys_of_part, 1):
            progress = _describe_progress(sweep_folder, score_keys)
            log.info("Calibration %d of %d. %s", number, len(keys_of_part), progress)
            points = calibrations[key]
            folder = sweep_folder.folder / calibration_folder(sweep_folder, key, points[0].config)
            with writing_run(folder) as run:
                try:
                    if _score_points(config, sweep_folder, run, points, grid_number):
                        succeeded = True
                except UserError as error:
                    # A fault in the model, the text or the workers fails every point of this
                    # calibration.
                    if len(calibrations) == 1:
                        raise
                    for point in points:
                        _record_failure(sweep_folder, point, grid_number, error)

        configs = [points[0].config for points in calibrations.values()]
        trials = write_results(sweep_folder, configs if part == 1 else [])
        log.info("%s", _describe_progress(sweep_folder, score_keys))
    return trials, succeeded


def write_results(sweep_folder: SweepFolder, configs: list[QuantizeConfig]) -> list[Trial]:
    """Write a sweep's report, and return its trials.

    `configs` has one config for each calibration whose text is to be checked for edits.
    """
    if configs:
        _note_edited_texts(sweep_folder, configs)
    with sweep_folder.index_lock():
        trials = sweep_folder.table()
        write_report(sweep_folder.folder, trials)
    return trials


def prepare(config: SweepConfig) -> int:
    """Do all of `sweep` that needs the network, and return the number of calibrations prepared."""
    prepared = 0
    refusals = []
    with writing_sweep(Path(config.out)) as sweep_folder:
        for key, points in points_by_calibration(config).items():
            folder = sweep_folder.folder / calibration_folder(sweep_folder, key, points[0].config)
            with writing_run(folder) as run:
                job, requests, _ = open_points(config, sweep_folder, run, points)
                if all(isinstance(request, UserError) for request in requests):
                    refusals.append(requests[0])
                    continue
                assert job.calibration is not None
                save_inputs(run, job.calibration, job.source)
                run.commit()
                prepared += 1
    if not prepared:
        raise UserError(f"Every trial would fail. {refusals[0]}")
    return prepared


def done_points(trials: list[Trial]) -> set[str]:
    """Return the key of each point and text that these trials hold a current score for."""
    keys: set[str] = set()
    for trial in trials:
        if trial.figures and not trial.outdated:
            keys.update(trial.points)
    return keys


def _describe_progress(sweep_folder: SweepFolder, score_keys: list[str]) -> str:
    asked = set(score_keys)
    done = done_points(sweep_folder.trials()) & asked
    return f"The sweep has {len(done)} of its {len(asked)} scores."


def calibration_folder(sweep_folder: SweepFolder, key: str, config: QuantizeConfig) -> str:
    """Return the run folder for a config's calibration, relative to the sweep's folder.

    The folder is named by `key`, a digest of options that include paths. If the project has moved,
    the key is new, so an existing run is recognized by its model and its tokens instead.
    """
    named_folder = f"{CALIBRATIONS}/{key}"
    if is_run(sweep_folder.folder / named_folder):
        return named_folder
    with suppress(UserError):  # The job itself will say what is wrong with the config.
        for folder, run in sweep_folder.runs().items():
            if _holds_calibration(run, config):
                return folder
    return named_folder


def _holds_calibration(run: Run, config: QuantizeConfig) -> bool:
    """Tell whether a run holds the config's model and calibration, wherever their files lay."""
    if config.act_scales:
        settings = {"act_scales": str(Path(config.act_scales).resolve())}
    else:
        settings = data.token_settings(group(config, DataOptions))
    if run.calibration is None:
        return False
    if without_folders(run.calibration.settings) != without_folders(settings):
        return False

    source = open_for_run(run, config)
    if Path(config.model).is_dir():
        if model_changes(run, source):
            return False
    else:  # A hub model is known by its commit, since its weights may not be downloaded.
        asked = Provenance(dtype=source.dtype_name, rotation=source.rotated)
        if not pinned_commit(run, config) or differences(Provenance.of_run(run), asked):
            return False
    return not calibration_changes(run, calibration_for(run, config, source, []))


def _note_edited_texts(sweep_folder: SweepFolder, configs: list[QuantizeConfig]) -> None:
    """Record which of the sweep's calibrations come from files that have been edited since.

    `configs` holds one config for each calibration of the current grid. Earlier grids may have read
    the same files with other options, such as another seed, so those are tokenized again.
    """
    grids_settings = [data.token_settings(group(config, DataOptions)) for config in configs]
    replaced: set[str] = set()
    current: set[str] = set()
    # Other parts of the sweep may have added runs since `sweep_folder` listed them.
    for run in SweepFolder(sweep_folder.folder).runs().values():
        record = run.calibration
        if record is None or record.imported:
            continue
        if record.settings in grids_settings:  # This grid has just read its files.
            current.add(record.digest)
            continue

        config = next((config for config in configs if _reads_same_files(run, config)), None)
        if config is None:
            continue
        with suppress(UserError):  # An edit may have made the earlier options impossible.
            earlier = replace(replace(config, **record.settings), data=config.data)
            tokenized_now = calibration_for(run, earlier, open_for_run(run, earlier), [])
            if calibration_changes(run, tokenized_now):
                replaced.add(record.digest)
            else:
                current.add(record.digest)
    sweep_folder.note_texts(replaced, current)


def _reads_same_files(run: Run, config: QuantizeConfig) -> bool:
    """Tell whether the config names the run's model, and the local files of its calibration."""
    assert run.model is not None and run.calibration is not None
    options = group(config, DataOptions)
    return (
        run.model.name in (config.model, str(Path(config.model).resolve()))
        and run.calibration.settings["data"] == data.token_settings(options)["data"]
        and bool(data.origins(options))
    )


def open_points(
    config: SweepConfig,
    sweep_folder: SweepFolder,
    run: Run,
    points: list[Point],
    source: Source | None = None,
) -> tuple[CheckedJob, list[TrialRequest], list[Text]]:
    """Check the points that share one calibration, and keep the test texts in the sweep's folder.

    Return the job, each point's request or refusal, and the texts. The texts are checked first,
    before any weights are downloaded. `source` is the run's model, if that is open already.
    """
    source = source or open_for_run(run, points[0].config)
    Supervisor(config, source.arch.blocks)  # This checks the workers' options, and starts none.
    text_options = eval_text_options(config)
    texts = [
        stored_or_read_text(sweep_folder.folder, options, source, config.trust_remote_code)
        for options in text_options
    ]

    run.default_rounding = sweep_folder.default_rounding  # All of a sweep's runs share this.
    job, requests = open_trials(run, source, [point.config for point in points])
    for options, text in zip(text_options, texts, strict=True):
        save_text(sweep_folder.folder, text_key(options, source), text, data.origins(options))
    return job, requests, texts


def _score_points(
    config: SweepConfig, sweep_folder: SweepFolder, run: Run, points: list[Point], grid_number: int
) -> bool:
    """Calibrate for these points, and score each on every text. Tell whether any has a score."""
    job, requests, texts = open_points(config, sweep_folder, run, points)
    with Supervisor(config, job.source.arch.blocks) as workers:
        reference = Reference(job.source, run, workers, as_command("sweep", config))
        scored = PointScorer(sweep_folder, job, reference, grid_number).score(
            list(zip(points, requests, strict=True)),
            list(zip(eval_text_options(config), texts, strict=True)),
        )
    return any(trial.figures for trials in scored for trial in trials)


@dataclass(frozen=True)
class PointScorer:
    """What it takes to score the points of one grid that share a calibration."""

    sweep_folder: SweepFolder
    job: CheckedJob
    reference: Reference
    grid_number: int

    def score(self, points: list[CheckedPoint], texts: list[TestText]) -> list[list[Trial]]:
        """Return each point's trial on each text. A point with no plan gets one failed trial."""
        sweep_folder = self.sweep_folder
        plans = plan_trials(self.job, [request for _, request in points], self.reference.workers)

        to_score: list[tuple[Trial, Text]] = []
        trials = []
        for (point, _), plan in zip(points, plans, strict=True):
            if isinstance(plan, UserError):
                trials.append(_record_failure(sweep_folder, point, self.grid_number, plan))
                continue
            (sweep_folder.folder / _failed_trial(point).file).unlink(missing_ok=True)
            trial = new_trial(sweep_folder, self.job.run, plan, point.options, point.settings)
            trials.append(trial)
            for text_number, (options, text) in enumerate(texts):
                order = [self.grid_number, point.number, text_number]
                to_score.append((replace(trial, order=order, points=[point.key(options)]), text))

        scored = with_scores(sweep_folder, to_score, self.reference)
        by_key = {(trial.name, trial.text): trial for trial in scored}
        return [
            [trial] if trial.error else [by_key[trial.name, text.digest] for _, text in texts]
            for trial in trials
        ]


def _failed_trial(point: Point) -> Trial:
    """Return the trial that stands in the table for a point which got no plan."""
    return Trial(name=f"failed-{point.key()[:8]}", options=point.options)


def _record_failure(
    sweep_folder: SweepFolder, point: Point, grid_number: int, error: Exception
) -> Trial:
    log.warning("Trial %d failed: %s", point.number + 1, error)
    trial = replace(_failed_trial(point), error=str(error), order=[grid_number, point.number])
    sweep_folder.save(trial)
    return trial


def new_trial(
    sweep_folder: SweepFolder, run: Run, plan: Plan, options: Options, settings: Options
) -> Trial:
    """Return an unscored trial of this plan in one of the sweep's runs.

    `options` are what its row in the table shows, and `settings` are what makes its plan again.
    """
    folder = str(run.folder.relative_to(sweep_folder.folder))
    trial = replace(unscored_trial(run, plan, options), settings=settings, run=folder)
    if is_stored(plan):
        return trial
    # A plan whose blocks aren't stored is rounded as it is scored, and so by today's rules.
    return replace(trial, arithmetic=current_arithmetic(plan))


def with_scores(
    sweep_folder: SweepFolder, to_score: Sequence[_ToScore], reference: Reference
) -> list[Trial]:
    """Return these trials of one run, each with its score on its text, and save them in the sweep.

    A trial that is listed twice with the same text is returned once. Only scores that the sweep
    lacks are computed.
    """
    stored = {
        (trial.name, trial.text): trial
        for trial in sweep_folder.trials()
        if _is_reusable(trial, reference)
    }
    trials = _merge_with_stored(to_score, stored)

    unscored_by_name: dict[str, list[Trial]] = {}
    for key, trial in trials.items():
        if not trial.figures:
            unscored_by_name.setdefault(trial.name, []).append(trial)
        # The trial has gained a point, or a new name for its model or text.
        elif trial != stored[key]:
            sweep_folder.save(trial)

    # A plan is rounded once for all its texts, so trials that lack the same texts go together.
    by_missing_texts: dict[tuple[str, ...], list[list[Trial]]] = {}
    for on_each_text in unscored_by_name.values():
        digests = tuple(str(trial.text) for trial in on_each_text)
        by_missing_texts.setdefault(digests, []).append(on_each_text)

    texts_by_digest = {text.digest: text for _, text in to_score}
    for digests, together in by_missing_texts.items():
        texts = [texts_by_digest[digest] for digest in digests]
        for trial in _score_together(together, texts, reference):
            sweep_folder.save(trial)
            trials[trial.name, trial.text] = trial
    return list(trials.values())


def _merge_with_stored(
    to_score: Sequence[_ToScore], stored: dict[_ScoreKey, Trial]
) -> dict[_ScoreKey, Trial]:
    """Return one trial for each name and text: the stored one if it can serve, or else the new one.

    Each trial lists all the points that resolve to it.
    """
    merged: dict[_ScoreKey, Trial] = {}
    for trial, text in to_score:
        key = (trial.name, text.digest)
        if key not in merged:
            merged[key] = replace(trial, text=text.digest, test=text.name)
            if key in stored and stored[key].arithmetic == trial.arithmetic:
                merged[key] = _with_current_names(stored[key], merged[key])
        points = sorted({*merged[key].points, *trial.points})
        merged[key] = replace(merged[key], points=points)
    return merged


def _is_reusable(trial: Trial, reference: Reference) -> bool:
    """Tell whether a stored trial is a plan's score that scoring in this run would give again."""
    run = reference.run
    if trial.files:  # This is the score of an export's files.
        return False
    if not (trial.figures and trial.plan and run and run.model and trial.is_current_in(run)):
        return False
    # Earlier releases scored no decoding in a sweep, and never computed in an export's own type.
    is_from_earlier_release = trial.scored_text is None
    if is_from_earlier_release:
        return not has_decode_figures(trial.plan) and not trial.plan.dtype
    return True


def _with_current_names(stored: Trial, current: Trial) -> Trial:
    """Give a stored score today's names for its model and texts, and keep its place."""
    options = current.options | stored.options
    options["model"] = current.options["model"]
    options["data"] = current.options["data"]
    return replace(
        stored,
        options=options,
        test=current.test,
        fingerprint=current.fingerprint,
        calibration=current.calibration,
    )


def _score_together(
    trials: list[list[Trial]], texts: list[Text | Tasks], reference: Reference
) -> Iterator[Trial]:
    """Score several plans on the same texts, and yield each trial as soon as it has its score.

    `trials[i][j]` is the trial of plan `i` on `texts[j]`.
    """
    log.info("Scoring %d new trials", len(trials))
    run = reference.run
    assert run is not None

    subjects = []
    for on_each_text in trials:
        plan = on_each_text[0].plan
        assert plan is not None
        stored_as = run.result_named(plan) if is_stored(plan) else None
        reader = Unwritten(plan, stored_as, diagnoses=True)
        subjects.append(Subject.unwritten(reader, reference.source))

    for on_each_text, scores in zip(trials, score(subjects, texts, reference), strict=True):
        for trial, new_score in zip(on_each_text, scores, strict=True):
            if new_score.error:
                log.warning("Trial %s failed: %s", trial.name, new_score.error)
            yield trial.with_score(replace(new_score, facts=facts.of_run(run) | new_score.facts))
