"""`distquant report`: gathering the scores of runs and sweeps into one report."""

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
from distquant.evaluation.runs import check_intact, finished_results
from distquant.model.source import Source
from distquant.store.claim import open_model_of_run
from distquant.store.run import Run, current_arithmetic, reading_run
from distquant.store.sweep_folder import SweepFolder, is_sweep
from distquant.store.trials import (
    Trial,
    make_comparable,
    newest_scores,
    stored_trials,
    trial_of_result,
)

JOINED_REPORT = "distquant-report"


def report(config: ReportConfig) -> Path:
    """Write a report on one or more runs and sweeps, and return the path of its page.

    A single folder's report goes into that folder, unless --out is given. A score that is in two
    folders counts once.
    """
    out = Path(config.run)
    if config.out or config.others:
        out = Path(config.out or JOINED_REPORT)
        check_report_folder(out)

    trials = []
    decisions = []
    for name in (config.run, *config.others):
        folder = Path(name)
        if is_sweep(folder):
            trials += SweepFolder(folder).table()
            decisions += SweepFolder(folder).decisions()
        else:
            with reading_run(folder) as run:
                trials += _trials_of_run(run, config)
    write_report(out, make_comparable(newest_scores(trials)), decisions)
    return out / REPORT_PAGE


def _trials_of_run(run: Run, config: ReportConfig) -> list[Trial]:
    """Describe a run's results as trials: one for each text scored, or else one with no score."""
    results = finished_results(run)
    source = open_model_of_run(run, config.model)
    run_facts = facts.of_run(run) | _last_command(run)
    scores = newest_scores(
        [trial for trial in stored_trials(run.folder) if trial.is_current_in(run)]
    )

    trials = []
    for result in results:
        unscored = trial_of_result(run, run.results[result].plan)
        scored = [trial for trial in scores if trial.name == unscored.name]
        for trial in scored or [unscored]:
            # Results of different runs may have the same name, but their trials never do.
            name = trial.name if config.others else result
            all_facts = run_facts | trial.facts
            trials.append(replace(trial, name=name, options=unscored.options, facts=all_facts))
    return _add_site_errors(trials, run, source, config)


def _last_command(run: Run) -> facts.Facts:
    """Return the run's last `quantize` command as a fact, unless its config file is unreadable."""
    try:
        stored = read_config_file(str(run.folder / CONFIG))
        stored.pop("plugin", None)  # The plugin's file may be gone, and another fact names it.
        config = parse_options(QuantizeConfig, stored, {})
    except UserError:
        return {}
    return {"Last quantized by": as_command("quantize", config)}


def _add_site_errors(
    trials: list[Trial], run: Run, source: Source, config: ReportConfig
) -> list[Trial]:
    """Measure each result's error at each site and add it to its trials, if the run allows that."""
    blocks = range(source.arch.blocks)
    statistics_files = [statistics_file(index) for index in blocks]
    if not run.files.keys() >= set(statistics_files):
        return trials
    check_intact(run, statistics_files)

    readers: list[Reader] = []
    for name in run.finished_results():
        check_intact(run, [result_file(name, index) for index in blocks])
        result = run.results[name]
        # Measuring smooths each block again, which wouldn't give an earlier release's scales.
        if result.arithmetic == current_arithmetic(result.plan):
            readers.append(Unwritten(result.plan, name, diagnoses=True))

    with Supervisor(config, source.arch.blocks) as workers:
        all_measurements = list(measure(readers, [], source, run.folder, workers))
    plans = [reader.plan for reader in readers]
    measurements_by_plan = dict(zip(plans, all_measurements, strict=True))

    diagnosed = []
    for trial in trials:
        if trial.plan in measurements_by_plan:
            measurements = measurements_by_plan[trial.plan]
            error = trial.error or measurements.failure
            trial = replace(trial, blocks=measurements.blocks, error=error)
        diagnosed.append(trial)
    return diagnosed
