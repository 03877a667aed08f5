"""`distquant report`: gathering the scores of runs and sweeps."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distquant.base.paths import CONFIG, REPORT_PAGE, result_file, statistics_file
from distquant.config import QuantizeConfig, ReportConfig
from distquant.config.arguments import as_command
from distquant.config.files import read_config_file
from distquant.config.options import parse_options
from distquant.engine.jobs.readers import Reader, Unwritten
from distquant.engine.jobs.scoring import measure
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import facts
from distquant.evaluation.report import check_report_folder, write_report
from distquant.evaluation.runs import can_diagnose, check_intact, finished_results
from distquant.model.source import Source
from distquant.store.claim import source_of
from distquant.store.run import Run, reading_run
from distquant.store.study import Study, is_sweep
from distquant.store.trials import Trial, comparable, latest, stored_trials, trial_of_result

JOINED_REPORT = "distquant-report"


def report(config: ReportConfig) -> Path:
    """Report on one run or sweep, or on several together. A score in two of them counts once."""
    out = Path(config.run)
    if config.out or config.others:
        out = Path(config.out or JOINED_REPORT)
        check_report_folder(out)
    trials = []
    for folder in map(Path, (config.run, *config.others)):
        if is_sweep(folder):
            trials += Study(folder).table()
        else:
            with reading_run(folder) as run:
                trials += _run_trials(run, config)
    write_report(out, comparable(latest(trials)))
    return out / REPORT_PAGE


def _run_trials(run: Run, config: ReportConfig) -> list[Trial]:
    """Return a run's results as trials, one for each text that a result was scored on."""
    results = finished_results(run)
    source = source_of(run, config.model)
    made = facts.of_run(run) | _last_command(run)
    stored = latest([trial for trial in stored_trials(run.folder) if trial.is_of(run)])
    trials = []
    for result in results:
        unscored = trial_of_result(run, run.results[result].plan)
        for trial in [each for each in stored if each.name == unscored.name] or [unscored]:
            name = trial.name if config.others else result  # runs may share a result's name
            trials.append(
                replace(trial, name=name, options=unscored.options, facts=made | trial.facts)
            )
    return _diagnosed(trials, run, source, config)


def _last_command(run: Run) -> facts.Facts:
    with suppress(UserError):  # the user may have removed its config
        stored = read_config_file(str(run.folder / CONFIG))
        stored.pop("plugin", None)  # its file may be gone, and the run's facts name it anyway
        last = parse_options(QuantizeConfig, stored, {})
        return {"Last quantized by": as_command("quantize", last)}
    return {}


def _diagnosed(trials: list[Trial], run: Run, source: Source, config: ReportConfig) -> list[Trial]:
    """Add the error at each site, if the run has statistics."""
    blocks = range(source.arch.blocks)
    statistics = [statistics_file(index) for index in blocks]
    if not run.files.keys() >= set(statistics):
        return trials
    results = run.finished_results()
    check_intact(run, statistics + [result_file(name, i) for name in results for i in blocks])
    readers: list[Reader] = [
        Unwritten(run.results[name].plan, name, diagnoses=True)
        for name in results
        if can_diagnose(run, name)
    ]
    with Supervisor(config, source.arch.blocks) as workers:
        measured = measure(readers, [], source, run.folder, workers)
        by_plan = {reader.plan: each for reader, each in zip(readers, measured, strict=True)}
    diagnosed = []
    for trial in trials:
        if trial.plan in by_plan:
            found = by_plan[trial.plan]
            trial = replace(trial, blocks=found.blocks, error=trial.error or found.failure)
        diagnosed.append(trial)
    return diagnosed
