"""What each command does, and when it has failed. The command line and the Python API both run
their commands here, and differ only in how they present the result.

Each function imports its work when it is called, so that --help needs no torch.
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
from distquant.errors import GateFailed, Impossible, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    result: Any
    scores: Sequence[Any] = ()  # each has a `gate`, which says why it failed --max-kl
    problems: Sequence[str] = ()  # that a dry run has found


def run(config: Any, present: Callable[[Any, Outcome], T]) -> T:
    """Run the command that takes this config, and return what `present` makes of its outcome.

    A command that doesn't raise has done all that it was asked for, and has uploaded it.
    """
    with in_local_folders(config) as local:
        command = _dry_run if getattr(config, "dry_run", False) else _COMMANDS[type(config)]
        outcome = command(local)
        presented = present(config, outcome)
    if outcome.problems:
        raise Impossible(outcome.problems[0], presented)
    failures = [score.gate for score in outcome.scores if score.gate]
    if failures:
        raise GateFailed("\n".join(failures), presented)
    return presented


def _dry_run(config: QuantizeConfig) -> Outcome:
    from distquant.evaluation import outline
    from distquant.pipeline import preflight

    if isinstance(config, SweepConfig):
        return Outcome(outline.outline(config))
    report, problems = preflight.dry_run_json(config) if config.json else preflight.dry_run(config)
    return Outcome(report, problems=problems)


def _quantize(config: QuantizeConfig) -> Outcome:
    from distquant.evaluation import shipping

    finished, scores = shipping.quantize(config)
    return Outcome(finished, scores)


def _prepare(config: PrepareConfig) -> Outcome:
    from distquant.evaluation import shipping

    return Outcome(shipping.prepare(config))


def _export(config: ExportConfig) -> Outcome:
    from distquant.evaluation import chosen
    from distquant.pipeline import job
    from distquant.store.study import is_sweep

    if is_sweep(Path(config.run)):
        return Outcome(chosen.export(config))
    if config.trial or config.test_text:
        raise UserError(f"--trial chooses within a sweep, and {config.run} is none.")
    return Outcome(job.export(config))


def _evaluate(config: EvalConfig) -> Outcome:
    """The result is a list for checkpoints and for a sweep. For a run it is one score."""
    from distquant.evaluation import checkpoints, chosen, runs
    from distquant.store.run import is_run
    from distquant.store.study import is_sweep, study_of

    if config.reference:
        rows = checkpoints.compare(config)
        return Outcome(rows, rows)
    if config.others or config.dtype or config.out:
        raise UserError("Several folders, --dtype and --out are for checkpoints. Give --reference.")
    path = Path(config.run)
    in_a_sweep = is_sweep(path) or (study_of(path) and not is_run(path))
    found = chosen.evaluate(config) if in_a_sweep else runs.evaluate(config)
    return Outcome(found, found if isinstance(found, list) else [found])


def _sweep(config: SweepConfig) -> Outcome:
    from distquant.evaluation import sweeps
    from distquant.evaluation.report import check_replaceable
    from distquant.evaluation.report.tables import terminal_table

    if not config.part:  # another part may be replacing the report just now
        check_replaceable(Path(config.out))
    trials, succeeded = sweeps.sweep(config)
    if not succeeded:
        failed = [trial for trial in trials if trial.error]
        raise UserError(f"Every trial failed.\n{terminal_table(failed)}")
    return Outcome(trials)


def _prepare_sweep(config: PrepareSweepConfig) -> Outcome:
    from distquant.evaluation import sweeps

    return Outcome(sweeps.prepare(config))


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
    ReportConfig: _report,
    ConvertConfig: _convert,
    InspectConfig: _inspect,
    VerifyConfig: _verify,
}
