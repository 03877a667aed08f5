"""`eval` on a sweep's folder: scoring its stored trials, or an export of one, on other tests."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from distquant.config import EvalConfig, LayoutOptions
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports, facts, gate
from distquant.evaluation.report import write_report
from distquant.evaluation.runs import Scores
from distquant.evaluation.scoring import Reference, score
from distquant.evaluation.suite import Test, keep_texts, read_tests
from distquant.evaluation.sweeps import new_trial, with_scores
from distquant.evaluation.views import refuse_failed
from distquant.pipeline.export_folder import changes_since, read_record
from distquant.quant.plan import Plan
from distquant.store.claim import open_model_of_run
from distquant.store.run import Run, writing_run
from distquant.store.sweep_folder import SweepFolder, is_sweep, sweep_holding, writing_sweep
from distquant.store.trials import Trial
from distquant.writers.request import Export


def evaluate(config: EvalConfig) -> Scores | list[Scores]:
    """Score all of a sweep's trials, or those of --recipe, on more texts or tasks.

    If the config names one of the sweep's exports instead, return the one score of its files.
    """
    path = Path(config.run)
    is_export = not is_sweep(path)
    sweep_path = (sweep_holding(path) or path) if is_export else path
    with writing_sweep(sweep_path) as sweep_folder:
        by_name = {
            trial.name: trial for trial in sweep_folder.trials() if trial.figures and trial.plan
        }
        trials = [
            trial
            for trial in by_name.values()
            if config.recipe in (None, trial.name, trial.options["recipe"])
        ]
        if is_export:
            trials = _trials_behind_export(sweep_folder, path, trials)[:1]
        if not trials:
            raise UserError(f"{path} has no such scored trial. Its results.csv lists those it has.")
        if config.model:
            trials = trials_of_one_model(trials, config.model)

        scores = []
        for run, trials_in_run in trials_by_run(sweep_folder, trials):
            scores += _score_on_new_tests(sweep_folder, run, trials_in_run, config)
        write_report(sweep_folder.folder, sweep_folder.table())
    return scores[0] if is_export else scores


def _trials_behind_export(
    sweep_folder: SweepFolder, folder: Path, trials: list[Trial]
) -> list[Trial]:
    """Return the trials that this export could have been written from.

    Refuse the export if their runs have since been given other weights or statistics.
    """
    record = read_record(folder)
    plan = Plan.from_json(record["plan"])
    runs = sweep_folder.runs()
    same_plan = [trial for trial in trials if trial.plan == plan and trial.run in runs]
    current = [
        trial
        for trial in same_plan
        if trial.is_current_in(runs[trial.run]) and not changes_since(record, runs[trial.run])
    ]
    if same_plan and not current:
        exports.refuse_outdated(folder, record, runs[same_plan[0].run])
    return current


def _score_on_new_tests(
    sweep_folder: SweepFolder, run: Run, trials: list[Trial], config: EvalConfig
) -> list[Scores]:
    """Score one run's trials on the config's tests, or the export that it names, and gate them."""
    path = Path(config.run)
    source = open_model_of_run(run, config.model or moved_model(run, trials[0]))
    tests = read_tests(config, config, source, config.trust_remote_code, sweep_folder.folder)
    keep_texts(sweep_folder.folder, tests, source)

    with Supervisor(config, source.arch.blocks) as workers:
        reference = Reference(source, run, workers, as_command("eval", config))
        if not is_sweep(path):
            scored = score_export(sweep_folder, path, trials[0], tests, reference)
            exports.show_on_card(path, sweep_folder.folder)
            return [_with_verdict(scored, tests, reference)]

        unscored = [follow_up_trial(sweep_folder, run, trial) for trial in trials]
        to_score = [(trial, test.text) for trial in unscored for test in tests]
        by_key = {(t.name, t.text): t for t in with_scores(sweep_folder, to_score, reference)}
        return [
            _with_verdict([by_key[name, test.text.digest] for test in tests], tests, reference)
            for name in dict.fromkeys(trial.name for trial in unscored)
        ]


def _with_verdict(trials: list[Trial], tests: list[Test], reference: Reference) -> Scores:
    """Return one trial's scores as `eval` shows them, with the gate's verdict. Refuse a failure."""
    trial = trials[0]
    refuse_failed(trial.name, trials)
    assert trial.plan is not None

    # The option lists the trial's exports, as in `hf:w4 npz`, and its plan is the first one's.
    first_export, _, _ = str(trial.options.get("export") or "").partition(" ")
    target, _, _ = first_export.partition(":")
    scored = Export(target, trial.plan, LayoutOptions()) if target else trial.plan

    failure = gate.verdict_in_run(trial.name, trials, tests, reference, scored)
    return Scores.of(trials, tests, trial.name, failure)


def trials_of_one_model(trials: list[Trial], model: str | None) -> list[Trial]:
    """Return the trials of `model`, which must be given if the trials are of several.

    Each KL is from its own model's float version, so those of two models don't compare. A model
    that has moved is matched by its folder's name.
    """
    models = sorted({trial.options["model"] for trial in trials})
    if len(models) == 1:
        return trials

    if model not in models:
        same_name = [name for name in models if Path(name).name == Path(model or "").name]
        if len(same_name) != 1:
            listing = ", ".join(models)
            raise UserError(f"The sweep has several models. Pass one as --model: {listing}.")
        model = same_name[0]
    return [trial for trial in trials if trial.options["model"] == model]


def trials_by_run(
    sweep_folder: SweepFolder, trials: list[Trial]
) -> Iterator[tuple[Run, list[Trial]]]:
    """Yield each run with its trials, and hold the run's lock meanwhile.

    Trials whose weights or statistics have been replaced are left out. Refuse if all of them are.
    """
    has_current_trials = False
    for folder in dict.fromkeys(trial.run for trial in trials):
        with writing_run(sweep_folder.folder / folder) as run:
            current = [
                trial for trial in trials if trial.run == folder and trial.is_current_in(run)
            ]
            if current:
                has_current_trials = True
                yield run, current
    if not has_current_trials:
        raise UserError(f"The statistics of {trials[0].name} have been replaced. Sweep again.")


def follow_up_trial(sweep_folder: SweepFolder, run: Run, trial: Trial) -> Trial:
    """Return an unscored trial with this one's plan and options, placed after it in the table."""
    assert trial.plan is not None
    unscored = new_trial(sweep_folder, run, trial.plan, trial.options, trial.settings)
    return replace(unscored, order=[*trial.order, 1])


def score_export(
    sweep_folder: SweepFolder, folder: Path, trial: Trial, tests: list[Test], reference: Reference
) -> list[Trial]:
    """Score the files that were exported from a trial, and keep the scores in the sweep."""
    run = reference.run
    assert run is not None
    subject = exports.export_as_subject(folder, run, reference.source)
    (scores,) = score([subject], [test.text for test in tests], reference)
    unscored = follow_up_trial(sweep_folder, run, trial)
    stored = []
    for new_score, test in zip(scores, tests, strict=True):
        scored = unscored.with_score(replace(new_score, facts=facts.of_run(run) | new_score.facts))
        stored.append(exports.store_score(scored, sweep_folder.folder, test.limits))
    return stored


def moved_model(run: Run, trial: Trial) -> str | None:
    """Return the trial's own path to its model, if the run's absolute path leads nowhere.

    A relative path in the sweep's config still holds after the whole project has moved.
    """
    if run.model is None or run.model.revision or Path(run.model.name).is_dir():
        return None
    path = trial.options["model"]
    return path if Path(path).is_dir() else None
