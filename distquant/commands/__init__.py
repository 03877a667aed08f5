"""Run each command, and decide whether it has failed.

The command line and the Python API both run their commands here, and differ only in how they
present the result. Each function imports its work when it is called, so that --help needs no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from distquant.commands.locations import in_local_folders
from distquant.config import (
    ConvertConfig,
    EvalConfig,
    ExportConfig,
    InspectConfig,
    PrepareConfig,
    PrepareSweepConfig,
    QuantizeConfig,
    ReportConfig,
    SweepConfig,
    VerifyConfig,
)
from distquant.config.choosing import ChooseConfig, PrepareChooseConfig
from distquant.errors import GateFailed, Impossible, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """What a command produced, and anything that makes it a failure all the same."""

    result: Any  # Each command has its own type of result.
    scores: Sequence[Any] = ()  # Each score has a `gate`, which says which limit it failed.
    problems: Sequence[str] = ()  # These are the reasons why a dry run's job can't be done.
    shortfall: str | None = None  # This says that `choose` found nothing within its limits.


def run(config: Any, present: Callable[[Any, Outcome], T]) -> T:
    """Run the command that takes this config, and return what `present` makes of its outcome.

    A command that doesn't raise has done all that it was asked for, and has uploaded any output
    that goes to a URL. An impossible dry run and a failed gate raise after they are presented.
    """
    command = _dry_run if getattr(config, "dry_run", False) else _COMMANDS[type(config)]
    with in_local_folders(config) as local_config:
        outcome = command(local_config)
        presented = present(config, outcome)

    if outcome.problems:
        raise Impossible(outcome.problems[0], presented)
    failures = [score.gate for score in outcome.scores if score.gate]
    if outcome.shortfall:
        failures.append(outcome.shortfall)
    if failures:
        raise GateFailed("\n".join(failures), presented)
    return presented


def _dry_run(config: QuantizeConfig) -> Outcome:
    """Report what a job or a sweep would do, without doing it."""
    from distquant.evaluation import choosing, sweep_dry_run
    from distquant.pipeline import preflight

    if isinstance(config, ChooseConfig):
        planned = choosing.dry_run(config)
        return Outcome(planned, problems=[] if planned.forecast else [planned.decision.describe()])
    if isinstance(config, SweepConfig):
        return Outcome(sweep_dry_run.describe_dry_run(config))
    make_report = preflight.dry_run_json if config.json else preflight.dry_run
    report, problems = make_report(config)
    return Outcome(report, problems=problems)


def _quantize(config: QuantizeConfig) -> Outcome:
    from distquant.evaluation import shipping

    finished, scores = shipping.quantize(config)
    return Outcome(finished, scores)


def _prepare(config: PrepareConfig) -> Outcome:
    from distquant.evaluation import shipping

    return Outcome(shipping.prepare(config))


def _export(config: ExportConfig) -> Outcome:
    """Export a run, or the chosen trial of a sweep."""
    from distquant.evaluation import chosen
    from distquant.pipeline import job
    from distquant.store.sweep_folder import is_sweep

    if is_sweep(Path(config.run)):
        return Outcome(chosen.export(config))
    if config.trial or config.test_text:
        raise UserError(
            f"{config.run} is not a sweep, so it has no trials to choose from. "
            "Drop --trial and --test-text."
        )
    return Outcome(job.export(config))


def _evaluate(config: EvalConfig) -> Outcome:
    """Score a run, a sweep's trials, or checkpoints against a `--reference`.

    A run's result is one score. The other two give a list of scores.
    """
    from distquant.evaluation import checkpoints, rescoring, runs
    from distquant.store.run import is_run
    from distquant.store.sweep_folder import is_sweep, sweep_holding

    if config.reference:
        rows = checkpoints.compare(config)
        return Outcome(rows, rows)
    if config.others or config.dtype or config.out:
        raise UserError(
            "Several folders, --dtype and --out apply only to scoring checkpoints against a float "
            "model. Give --reference MODEL, or drop them."
        )

    path = Path(config.run)
    is_inside_a_sweep = sweep_holding(path) and not is_run(path)
    evaluate = rescoring.evaluate if is_sweep(path) or is_inside_a_sweep else runs.evaluate
    result = evaluate(config)
    scores = result if isinstance(result, list) else [result]
    return Outcome(result, scores)


def _sweep(config: SweepConfig) -> Outcome:
    """Run a sweep's trials, and refuse if none of them succeeds."""
    from distquant.evaluation import sweeps
    from distquant.evaluation.report import check_replaceable
    from distquant.evaluation.report.tables import terminal_table

    # One part of a sweep skips this check, since another may be replacing the report just now.
    if not config.part:
        check_replaceable(Path(config.out))
    trials, succeeded = sweeps.sweep(config)
    if not succeeded:
        failed = [trial for trial in trials if trial.error]
        raise UserError(f"Every trial failed.\n{terminal_table(failed)}")
    return Outcome(trials)


def _prepare_sweep(config: PrepareSweepConfig) -> Outcome:
    from distquant.evaluation import sweeps

    return Outcome(sweeps.prepare(config))


def _choose(config: ChooseConfig) -> Outcome:
    from distquant.evaluation import choosing
    from distquant.evaluation.report import check_replaceable

    check_replaceable(Path(config.out))
    finished = choosing.choose(config)
    shortfall = None if finished.job else finished.decision.describe()
    return Outcome(finished, finished.scores, shortfall=shortfall)


def _prepare_choice(config: PrepareChooseConfig) -> Outcome:
    from distquant.evaluation import choosing

    return Outcome(choosing.prepare(config))


def _report(config: ReportConfig) -> Outcome:
    from distquant.evaluation import reporting

    return Outcome(reporting.report(config))


def _convert(config: ConvertConfig) -> Outcome:
    from distquant.pipeline import job

    return Outcome(job.convert(config))


def _inspect(config: InspectConfig) -> Outcome:
    from distquant.pipeline import inspection

    return Outcome(inspection.inspect(Path(config.path)))


def _verify(config: VerifyConfig) -> Outcome:
    from distquant.pipeline import inspection

    return Outcome(inspection.verify(config))


_COMMANDS: dict[type, Callable[[Any], Outcome]] = {
    QuantizeConfig: _quantize,
    PrepareConfig: _prepare,
    ExportConfig: _export,
    EvalConfig: _evaluate,
    SweepConfig: _sweep,
    PrepareSweepConfig: _prepare_sweep,
    ChooseConfig: _choose,
    PrepareChooseConfig: _prepare_choice,
    ReportConfig: _report,
    ConvertConfig: _convert,
    InspectConfig: _inspect,
    VerifyConfig: _verify,
}
