"""Choose what the command line prints for each command's outcome: text, or one JSON value.

The summaries are imported only when they are needed, since they import torch.
"""

import json
from dataclasses import asdict
from typing import Any

from distquant.commands import Outcome
from distquant.config import (
    ConvertConfig,
    EvalConfig,
    InspectConfig,
    PrepareSweepConfig,
    ReportConfig,
    SweepConfig,
    VerifyConfig,
)
from distquant.config.choosing import PrepareChooseConfig


def render_outcome(config: Any, outcome: Outcome) -> str:
    """Return what a command prints: JSON if it was given `--json`, and otherwise text."""
    if getattr(config, "json", False):
        return json.dumps(_json_value(config, outcome), default=asdict)
    return as_text(config, outcome)


def as_text(config: Any, outcome: Outcome) -> str:
    """Describe a command's outcome for a person to read. The config's class names the command."""
    from distquant.cli import choice, summary
    from distquant.cli.scores import describe_checkpoints, describe_scores
    from distquant.evaluation import checkpoints
    from distquant.evaluation.report.tables import terminal_table

    result = outcome.result
    if isinstance(result, choice.FinishedChoice):
        return choice.describe_choice(result, config.out)
    if getattr(config, "dry_run", False):
        return result

    match config:
        case PrepareChooseConfig():
            return "Prepared. `choose` can now run offline with the same arguments."
        case PrepareSweepConfig():
            return f"The sweep can now run offline. Calibrations prepared: {result}."
        case SweepConfig():
            wrote = f"Wrote results.csv, the tables, the charts and report.html in {config.out}"
            return f"{terminal_table(result)}\n\n{wrote}"
        case EvalConfig() if config.reference:
            return describe_checkpoints(result, checkpoints.report_folder(config))
        case EvalConfig():
            are_trials = isinstance(result, list)
            blocks = [describe_scores(scores, are_trials) for scores in outcome.scores]
            return "\n".join(blocks)
        case ReportConfig():
            return f"Wrote {result}"
        case ConvertConfig():
            return "\n".join(summary.describe_export(result, []))
        case InspectConfig():
            return result.to_text()
        case VerifyConfig():
            return result
        case _:
            return summary.describe_job(result, outcome.scores)


def _json_value(config: Any, outcome: Outcome) -> Any:
    """Return what `--json` prints for a command, as JSON values and dataclasses."""
    from distquant.cli import choice, summary

    if isinstance(outcome.result, choice.FinishedChoice):
        return choice.choice_json(outcome.result)
    if isinstance(config, PrepareChooseConfig):
        return {"exports": []}
    if isinstance(config, InspectConfig):
        return outcome.result.to_json()
    if isinstance(config, EvalConfig) and config.reference:
        return {"reference": config.reference, "folders": outcome.result}
    if isinstance(config, EvalConfig) or config.dry_run:
        return outcome.result
    return summary.job_json(outcome.result, outcome.scores)
