"""The command line. It imports torch only once there is work, so that --help is quick."""

import argparse
import gc
import importlib
import json
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import MISSING, Field, asdict, fields
from pathlib import Path
from typing import Any

from distquant import __version__, early_warning
from distquant.config import (
    SECTIONS,
    ConvertConfig,
    EvalConfig,
    ExportConfig,
    InspectConfig,
    PrepareConfig,
    QuantizeConfig,
    ReportConfig,
    SweepConfig,
    VerifyConfig,
)
from distquant.config_file import read_config_file
from distquant.errors import Stopped, UserError
from distquant.options import parse_options, spelling


def _quantize(config: QuantizeConfig) -> str:
    from distquant import pipeline, preflight, summary

    if config.dry_run:
        report, possible = preflight.dry_run(config)
        if not possible:
            print(report)
            raise UserError("An export is impossible, for the reason above.")
        return report
    job = pipeline.prepare if isinstance(config, PrepareConfig) else pipeline.quantize
    return summary.describe_report(job(config))


def _export(config: ExportConfig) -> str:
    from distquant import pipeline, summary, sweeps

    return summary.describe_report(pipeline.export(sweeps.export_config(config)))


def _eval(config: EvalConfig) -> str:
    from distquant import evaluation, summary

    scores = evaluation.evaluate(config)
    return json.dumps(asdict(scores)) if config.json else summary.describe_scores(scores)


def _sweep(config: SweepConfig) -> str:
    from distquant import report, sweeps

    if config.dry_run:
        return sweeps.outline(config)
    trials = sweeps.sweep(config)
    table = report.terminal_table(trials)
    if not any(trial.figures for trial in trials):
        raise UserError(f"Every trial failed.\n{table}")
    return f"{table}\n\nWrote results.csv, results.json and report.html in {config.out}"


def _report(config: ReportConfig) -> str:
    from distquant import evaluation

    return f"Wrote {evaluation.report(config)}"


def _convert(config: ConvertConfig) -> str:
    from distquant import pipeline, summary

    return "\n".join(summary.describe_export(pipeline.convert(config), []))


def _inspect(config: InspectConfig) -> str:
    from distquant import inspection

    listing = inspection.inspect(Path(config.path))
    return json.dumps(listing.to_json()) if config.json else listing.to_text()


def _verify(config: VerifyConfig) -> str:
    from distquant import inspection

    return inspection.verify(config)


COMMANDS: dict[str, tuple[type, Callable[[Any], str]]] = {
    "quantize": (QuantizeConfig, _quantize),
    "prepare": (PrepareConfig, _quantize),
    "export": (ExportConfig, _export),
    "eval": (EvalConfig, _eval),
    "sweep": (SweepConfig, _sweep),
    "report": (ReportConfig, _report),
    "convert": (ConvertConfig, _convert),
    "inspect": (InspectConfig, _inspect),
    "verify": (VerifyConfig, _verify),
}


# These stand for, or wrap, one of the commands above. Each module has its own `main(argv)`.
WRAPPERS = {
    "submit": ("distquant.cluster.submit", "Run a command as a Slurm job or a Ray job."),
    "compat": (
        "distquant.compat",
        "Take the flags of NVIDIA's, AMD's, Meta's or Tenstorrent's script.",
    ),
}


def run_process() -> None:
    """The `distquant` command. torch and transformers make millions of lasting objects, and
    scanning those for garbage at import and at exit would take seconds."""
    early_warning.listen()
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def parse_command(argv: list[str]) -> tuple[str, Any]:
    """The name and the validated config of one of `COMMANDS`."""
    flags = vars(build_parser().parse_args(argv))
    name, config_file = flags.pop("command"), flags.pop("config", None)
    return name, parse_options(
        COMMANDS[name][0], read_config_file(config_file) if config_file else {}, flags
    )


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log_to_stderr()
    try:
        if argv and argv[0] in WRAPPERS:
            return int(importlib.import_module(WRAPPERS[argv[0]][0]).main(argv[1:]))
        name, config = parse_command(argv)
        print(COMMANDS[name][1](config))
    except UserError as error:
        print(f"distquant: error: {error}", file=sys.stderr)
        return 2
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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "distquant", description="Post-training quantization for LLMs at cluster scale."
    )
    parser.add_argument("--version", action="version", version=f"distquant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (kind, _) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=kind.__doc__,
            description=kind.__doc__,
            argument_default=argparse.SUPPRESS,  # an absent flag leaves the config file's value
            allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        )
        if kind is SweepConfig:
            command.add_argument(
                "config", nargs="?", metavar="CONFIG", help="YAML with `grid` and `eval`"
            )
        command.add_argument("--config", metavar="FILE", help="YAML of these options; flags win")
        sections: dict[str, Any] = {}
        for base in (base for base in kind.__mro__ if base in SECTIONS):
            section = command.add_argument_group(SECTIONS[base])
            sections |= dict.fromkeys(getattr(base, "__dataclass_fields__", ()), section)
        for spec in fields(kind):
            if not spec.metadata.get("section"):
                _add_option(sections.get(spec.name, command), spec)
    for name, (_, description) in WRAPPERS.items():
        commands.add_parser(name, help=description)
    return parser


def _add_option(section: Any, spec: Field[Any]) -> None:
    about = spec.metadata
    default = ", ".join(spec.default) if isinstance(spec.default, tuple) else spec.default
    text = about["help"] + (f" (default: {default})" if default and default is not MISSING else "")
    if about.get("positional"):
        section.add_argument(spec.name, nargs="?", metavar=about["metavar"], help=text)
    elif about.get("switch"):
        section.add_argument(spelling(spec), action="store_const", const="true", help=text)
    else:
        action = "append" if about.get("repeated") else "store"
        section.add_argument(spelling(spec), action=action, metavar=about["metavar"], help=text)


class _StderrHandler(logging.Handler):
    """Looks standard error up each time, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("distquant")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
