"""What the command line prints of each command's outcome: text, or one JSON value."""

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


def printed(config: Any, outcome: Outcome) -> str:
    return _json(config, outcome) if getattr(config, "json", False) else text(config, outcome)


def text(config: Any, outcome: Outcome) -> str:
    from distquant.cli import summary
    from distquant.evaluation import checkpoints
    from distquant.evaluation.report.tables import terminal_table

    result = outcome.result
    if getattr(config, "dry_run", False):
        return result
    match config:
        case PrepareSweepConfig():
            return f"The sweep now runs offline. Calibrations prepared: {result}."
        case SweepConfig():
            wrote = f"Wrote results.csv, the tables, the charts and report.html in {config.out}"
            return f"{terminal_table(result)}\n\n{wrote}"
        case EvalConfig() if config.reference:
            return summary.describe_checkpoints(result, checkpoints.report_folder(config))
        case EvalConfig():
            are_trials = isinstance(result, list)
            return "\n".join(summary.describe_scores(each, are_trials) for each in outcome.scores)
        case ReportConfig():
            return f"Wrote {result}"
        case ConvertConfig():
            return "\n".join(summary.describe_export(result, []))
        case InspectConfig():
            return result.to_text()
        case VerifyConfig():
            return result
    return summary.describe_job(result, outcome.scores)


def _json(config: Any, outcome: Outcome) -> str:
    from distquant.cli import summary

    content = outcome.result
    if isinstance(config, InspectConfig):
        content = content.to_json()
    elif isinstance(config, EvalConfig):
        if config.reference:
            content = {"reference": config.reference, "folders": content}
    elif not config.dry_run:
        content = summary.job_json(content, outcome.scores)
    return json.dumps(content, default=asdict)
