"""The command line. It imports torch only once there is work, so that --help is quick."""

import gc
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distquant.base import early_warning
from distquant.base.logs import log_to_stderr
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
from distquant.config.arguments import parse_command
from distquant.errors import GateFailed, Stopped, UserError
from distquant.store.places import in_local_folders


def _quantize(config: QuantizeConfig) -> str:
    from distquant.cli import summary
    from distquant.evaluation import gate, shipping
    from distquant.pipeline import job, preflight

    if config.dry_run:
        report, problems = preflight.dry_run(config)
        if problems:
            print(report)
            raise UserError(problems[0])
        return report
    is_early = isinstance(config, PrepareConfig)
    done, scores = (job.prepare(config), []) if is_early else shipping.quantize(config)
    if config.json:
        return gate.passed(json.dumps(summary.job_json(done, scores)), scores)
    return gate.passed(summary.describe_job(done, scores), scores)


def _export(config: ExportConfig) -> str:
    from distquant.cli import summary
    from distquant.evaluation import chosen

    return summary.describe_job(chosen.export(config))


def _eval(config: EvalConfig) -> str:
    from distquant.cli import summary
    from distquant.evaluation import checkpoints, chosen, gate

    if config.reference:
        rows = checkpoints.compare(config)
        text = summary.describe_checkpoints(rows, checkpoints.report_folder(config))
        whole = {"reference": config.reference, "folders": list(map(asdict, rows))}
        return gate.passed(json.dumps(whole) if config.json else text, rows)
    found = chosen.evaluate(config)
    scores = found if isinstance(found, list) else [found]
    text = "\n".join(summary.describe_scores(each, isinstance(found, list)) for each in scores)
    return gate.passed(json.dumps(found, default=asdict) if config.json else text, scores)


def _sweep(config: SweepConfig) -> str:
    from distquant.evaluation import outline, sweeps
    from distquant.evaluation.report.tables import terminal_table

    if config.dry_run:
        return outline.outline(config)
    if isinstance(config, PrepareSweepConfig):
        return f"The sweep now runs offline. Calibrations prepared: {sweeps.prepare(config)}."
    trials, succeeded = sweeps.sweep(config)
    if not succeeded:
        raise UserError(f"Every trial failed.\n{terminal_table([t for t in trials if t.error])}")
    wrote = f"Wrote results.csv, the tables, the charts and report.html in {config.out}"
    return f"{terminal_table(trials)}\n\n{wrote}"


def _report(config: ReportConfig) -> str:
    from distquant.evaluation import runs

    return f"Wrote {runs.report(config)}"


def _convert(config: ConvertConfig) -> str:
    from distquant.cli import summary
    from distquant.pipeline import job

    return "\n".join(summary.describe_export(job.convert(config), []))


def _inspect(config: InspectConfig) -> str:
    from distquant.pipeline import inspection

    listing = inspection.inspect(Path(config.path))
    return json.dumps(listing.to_json()) if config.json else listing.to_text()


def _verify(config: VerifyConfig) -> str:
    from distquant.pipeline import inspection

    return inspection.verify(config)


ACTIONS: dict[str, Callable[[Any], str]] = {
    "quantize": _quantize,
    "prepare": _quantize,
    "export": _export,
    "eval": _eval,
    "sweep": _sweep,
    "report": _report,
    "convert": _convert,
    "inspect": _inspect,
    "verify": _verify,
}


def run_process() -> None:
    """The `distquant` command. torch and transformers make millions of lasting objects, and
    scanning those for garbage at import and at exit would take seconds."""
    early_warning.listen()
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log_to_stderr()
    try:
        if argv[:1] == ["submit"]:
            from distquant import submit

            return submit.main(argv[1:])
        if argv[:1] == ["compat"]:
            from distquant.cli import compat

            return compat.main(argv[1:])
        name, config = parse_command(argv)
        print(
            in_local_folders(_sweep if isinstance(config, SweepConfig) else ACTIONS[name], config)
        )
    except UserError as error:
        print(f"distquant: error: {error}", file=sys.stderr)
        return 2
    except GateFailed as failure:
        print(failure.result)
        print(f"distquant: gate failed: {failure}", file=sys.stderr)
        return 3
    except Stopped:
        print("distquant: stopped as asked. The same command again goes on.", file=sys.stderr)
        return early_warning.EXIT_STATUS
    except BrokenPipeError:  # `distquant inspect ... | head`
        sys.stdout = None
        return 0
    except OSError as error:  # a full disk, a lost mount
        print(f"distquant: error: {error}. Mend that, and run the command again.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("distquant: interrupted", file=sys.stderr)
        return 130
    return 0
