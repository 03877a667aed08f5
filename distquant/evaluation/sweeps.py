"""`distquant sweep`: one calibration for all trials that can share it, scored together."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distquant import data
from distquant.base.paths import CALIBRATIONS
from distquant.config import DataOptions, QuantizeConfig, SweepConfig, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Unwritten
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import facts
from distquant.evaluation.grid import Point, calibrations_of, texts_of, without_folders
from distquant.evaluation.planning import Asked, is_stored, open_trials, settle_trials
from distquant.evaluation.report import write_report
from distquant.evaluation.scoring import Reference, Subject, has_decode_figures, score
from distquant.evaluation.texts import kept_or_read, text_key
from distquant.pipeline.job import CheckedJob
from distquant.quant.plan import Plan
from distquant.store.calibration import calibration_for, save_inputs
from distquant.store.claim import calibration_changes, commit_of, model_changes, outline_for
from distquant.store.provenance import Provenance, differences
from distquant.store.run import Run, arithmetic_of, content_digest, is_run, writing_run
from distquant.store.study import Study, writing_study
from distquant.store.texts import Text, keep_text
from distquant.store.trials import Options, Trial, unscored

log = logging.getLogger(__name__)


def sweep(config: SweepConfig) -> tuple[list[Trial], bool]:
    """Return every trial in the folder, and whether any that this job was asked for has a score."""
    groups = calibrations_of(config)
    texts = texts_of(config)
    keys = [point.key(text) for points in groups.values() for point in points for text in texts]
    part, parts = map(int, (config.part or "1/1").split("/"))
    share = list(groups.items())[part - 1 :: parts]
    succeeded = not share

    def progress() -> str:
        done = done_points(study.trials()) & set(keys)
        return f"The study has {len(done)} of its {len(set(keys))} scores."

    with writing_study(Path(config.out), shared=parts > 1) as study:
        grid = study.begin_grid(content_digest(keys)[:12])
        for number, (key, points) in enumerate(share, 1):
            log.info("Calibration %d of %d. %s", number, len(share), progress())
            with writing_run(study.folder / place_of(study, key, points[0].config)) as run:
                try:
                    succeeded |= _run_group(config, study, run, points, grid)
                except UserError as error:  # a fault of the model, text or workers fails the group
                    if len(groups) == 1:
                        raise
                    for point in points:
                        _failed(study, point, grid, error)
        if part == 1:
            _note_edited_texts(study, groups)
        with study.turn():
            trials = study.table()
            write_report(study.folder, trials)
        log.info("%s", progress())
    return trials, succeeded


def prepare(config: SweepConfig) -> int:
    """Do all of `sweep` that needs the network. Return the number of calibrations."""
    prepared = 0
    refusals = []
    with writing_study(Path(config.out)) as study:
        for key, points in calibrations_of(config).items():
            with writing_run(study.folder / place_of(study, key, points[0].config)) as run:
                checked, asked, _ = _open_group(config, study, run, points)
                if all(isinstance(each, UserError) for each in asked):
                    refusals.append(asked[0])
                    continue
                assert checked.calibration is not None
                save_inputs(run, checked.calibration, checked.source)
                run.commit()
                prepared += 1
    if not prepared:
        raise UserError(f"Every trial would fail. {refusals[0]}")
    return prepared


def done_points(trials: list[Trial]) -> set[str]:
    return {key for trial in trials if trial.figures and not trial.outdated for key in trial.points}


def place_of(study: Study, key: str, config: QuantizeConfig) -> str:
    """A calibration is named by its paths. If they have changed, it is known by its content."""
    if not is_run(study.folder / (place := f"{CALIBRATIONS}/{key}")):
        with suppress(UserError):  # the job itself will say what is wrong
            return next((p for p, run in study.runs().items() if _holds(run, config)), place)
    return place


def _holds(run: Run, config: QuantizeConfig) -> bool:
    asked = data.settings_of(group(config, DataOptions))
    asked = {"act_scales": str(Path(config.act_scales).resolve())} if config.act_scales else asked
    if not run.calibration or without_folders(run.calibration.settings) != without_folders(asked):
        return False
    source = outline_for(run, config)
    if Path(config.model).is_dir():
        if model_changes(run, source):
            return False
    else:  # a hub model is known by its commit, since its weights may not be here
        wanted = Provenance(dtype=source.dtype_name, rotation=source.rotated)
        if not commit_of(run, config) or differences(Provenance.of_run(run), wanted):
            return False
    return not calibration_changes(run, calibration_for(run, config, source, []))


def _note_edited_texts(study: Study, groups: dict[str, list[Point]]) -> None:
    """Earlier grids may have calibrated on the same files with other options, such as another
    seed. Tokenize those again, so that their scores are marked if the files have been edited."""
    configs = [points[0].config for points in groups.values()]
    asked = [data.settings_of(group(config, DataOptions)) for config in configs]
    replaced: set[str] = set()
    current: set[str] = set()
    for run in Study(study.folder).runs().values():
        held = run.calibration
        if held is None or held.imported:
            continue
        alike = (c for c, settings in zip(configs, asked, strict=True) if _reads(run, c, settings))
        if held.settings in asked:  # this grid has just read it
            current.add(held.digest)
        elif config := next(alike, None):
            with suppress(UserError):  # an edit may have made those options impossible
                again = replace(replace(config, **held.settings), data=config.data)
                now = calibration_for(run, again, outline_for(run, again), [])
                found = replaced if calibration_changes(run, now) else current
                found.add(held.digest)
    study.note_texts(replaced, current)


def _reads(run: Run, config: QuantizeConfig, settings: Options) -> bool:
    """Tell whether the config names the run's model, and the local files of its calibration."""
    assert run.model is not None and run.calibration is not None
    return (
        run.model.name in (config.model, str(Path(config.model).resolve()))
        and run.calibration.settings["data"] == settings["data"]
        and bool(data.origins(group(config, DataOptions)))
    )


def _open_group(
    config: SweepConfig, study: Study, run: Run, points: list[Point]
) -> tuple[CheckedJob, list[Asked], list[Text]]:
    """The texts to score on are checked before the long work, from the model's small files."""
    outline = outline_for(run, points[0].config)
    options = texts_of(config)
    Supervisor(config, outline.arch.blocks)  # it checks the workers' options
    texts = [kept_or_read(study.folder, o, outline, config.trust_remote_code) for o in options]
    checked, asked = open_trials(run, outline, [point.config for point in points])
    for each, text in zip(options, texts, strict=True):
        keep_text(study.folder, text_key(each, outline), text, data.origins(each))
    return checked, asked, texts


def _run_group(config: SweepConfig, study: Study, run: Run, points: list[Point], grid: int) -> bool:
    checked, asked, texts = _open_group(config, study, run, points)
    wanted: list[tuple[Trial, Text]] = []
    with Supervisor(config, checked.source.arch.blocks) as workers:
        for point, plan in zip(points, settle_trials(checked, asked, workers), strict=True):
            if isinstance(plan, UserError):
                _failed(study, point, grid, plan)
                continue
            (study.folder / _failure(point).file).unlink(missing_ok=True)
            trial = new_trial(study, run, plan, point.options, point.settings)
            for number, (options, text) in enumerate(zip(texts_of(config), texts, strict=True)):
                order = [grid, point.number, number]
                wanted.append((replace(trial, order=order, points=[point.key(options)]), text))
        reference = Reference(checked.source, run, workers, as_command("sweep", config))
        scored = with_scores(study, wanted, reference)
    return any(trial.figures for trial in scored)


def _failure(point: Point) -> Trial:
    return Trial(name=f"failed-{point.key()[:8]}", options=point.options)


def _failed(study: Study, point: Point, grid: int, error: Exception) -> None:
    log.warning("Trial %d failed: %s", point.number + 1, error)
    study.save(replace(_failure(point), error=str(error), order=[grid, point.number]))


def new_trial(study: Study, run: Run, plan: Plan, options: Options, settings: Options) -> Trial:
    place = str(run.folder.relative_to(study.folder))
    trial = replace(unscored(run, plan, options), settings=settings, run=place)
    # Any other is rounded as it is scored, and so by today's rules.
    return trial if is_stored(plan) else replace(trial, arithmetic=arithmetic_of(plan))


def with_scores(
    study: Study, wanted: list[tuple[Trial, Text]], reference: Reference
) -> list[Trial]:
    """Return these trials of one run, each with its score on its text. Only new ones are run."""
    known = {(t.name, t.text): t for t in study.trials() if _is_reusable(t, reference)}
    found: dict[tuple[str, str | None], Trial] = {}
    for trial, text in wanted:
        key = (trial.name, text.digest)
        asked = replace(trial, text=text.digest, test=text.name)
        if key not in found:
            is_known = key in known and known[key].arithmetic == trial.arithmetic
            found[key] = _renamed(known[key], asked) if is_known else asked
        found[key] = replace(found[key], points=sorted({*found[key].points, *asked.points}))
    lacking = defaultdict[str, list[Trial]](list)
    for trial in found.values():
        if not trial.figures:
            lacking[trial.name].append(trial)
        elif trial != known[trial.name, trial.text]:
            study.save(trial)
    # A trial is rounded once for all its texts, so those that lack the same ones go together.
    alike = defaultdict[tuple[str, ...], list[list[Trial]]](list)
    for on_each_text in lacking.values():
        alike[tuple(str(trial.text) for trial in on_each_text)].append(on_each_text)
    texts = {text.digest: text for _, text in wanted}
    for digests, trials in alike.items():
        for trial in _scored(trials, [texts[digest] for digest in digests], reference):
            study.save(trial)
            found[trial.name, trial.text] = trial
    return list(found.values())


def _is_reusable(trial: Trial, reference: Reference) -> bool:
    run = reference.run
    if trial.files or not (trial.figures and trial.plan and run and run.model and trial.is_of(run)):
        return False
    # Earlier releases scored no decoding in a sweep, and never computed in an export's own type.
    is_earlier = trial.scored_text is None
    return not (is_earlier and (has_decode_figures(trial.plan) or trial.plan.dtype))


def _renamed(old: Trial, asked: Trial) -> Trial:
    """A score keeps its place in the table, and takes today's names for its model and texts."""
    names = {key: asked.options[key] for key in ("model", "data")}
    old = replace(old, fingerprint=asked.fingerprint, calibration=asked.calibration)
    return replace(old, options=asked.options | old.options | names, test=asked.test)


def _scored(trials: list[list[Trial]], texts: list[Text], reference: Reference) -> Iterator[Trial]:
    """`trials` holds each one once for each text."""
    log.info("Scoring %d new trials", len(trials))
    run = reference.run
    assert run is not None
    subjects = []
    for first, *_ in trials:
        assert first.plan is not None
        stored_as = run.result_named(first.plan) if is_stored(first.plan) else None
        reader = Unwritten(first.plan, stored_as, diagnoses=True)
        subjects.append(Subject.unwritten(reader, reference.source))
    for on_each_text, scores in zip(trials, score(subjects, texts, reference), strict=True):
        for trial, found in zip(on_each_text, scores, strict=True):
            if found.error:
                log.warning("Trial %s failed: %s", trial.name, found.error)
            yield trial.with_score(replace(found, facts=facts.of_run(run) | found.facts))
