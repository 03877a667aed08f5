"""`distquant submit slurm`: write a job script that starts the launcher, and submit it."""

import argparse
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distquant.cluster import slurm_launcher
from distquant.cluster.session import environment
from distquant.cluster.slurm_queue import duration_seconds, run_slurm, wait_for_end
from distquant.config import SweepConfig
from distquant.config.options import path as expanded
from distquant.errors import UserError
from distquant.submission.slurm_request import default_resources

log = logging.getLogger(__name__)

EXAMPLES = {
    "Quantize as a Slurm job, on two nodes of four GPUs": (
        "submit slurm --nodes 2 --gpus-per-node 4 --time 2:00:00 -- quantize MODEL --out RUN"
    ),
    "Print a Slurm job's script, without submitting it": (
        "submit slurm --gpus-per-node 1 --print -- eval RUN"
    ),
}
# Slurm warns a job this long before its time limit, or a quarter of the limit if that is less.
WARNING_SECONDS = 300
# These variables say how to reach the site's Slurm, and describe no job.
_SITE_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
# These flags go to sbatch as they are. The values are their placeholders in `--help`.
_SBATCH_FLAGS = {
    "nodes": "N",
    "gpus-per-node": "[TYPE:]N",
    "cpus-per-task": "N",
    "mem": "SIZE",
    "time": "LIMIT",
    "partition": "NAME",
    "account": "NAME",
    "qos": "NAME",
    "constraint": "FEATURES",
}


@dataclass(frozen=True)
class _Array:
    """A job array, whose tasks each do one part of a sweep."""

    tasks: int
    throttle: str  # This is "%K" if at most K tasks may run at once, and is otherwise empty.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `distquant submit slurm`."""
    group = parser.add_argument_group("options of sbatch (the job has one task on each node)")
    for name, metavar in _SBATCH_FLAGS.items():
        group.add_argument(f"--{name}", dest=name, metavar=metavar)
    parser.add_argument(
        "--array",
        metavar="N[%K]",
        help="divide a sweep's calibrations among N jobs, of which K at most run at once",
    )
    parser.add_argument(
        "--sbatch-arg",
        action="append",
        default=[],
        type=slurm_launcher.slurm_option,
        metavar="OPTION",
        help="any other option of sbatch, as in --sbatch-arg=--exclusive; may be repeated",
    )
    slurm_launcher.add_arguments(parser)
    parser.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of bash to run first, such as 'module load cuda'; may be repeated",
    )
    parser.add_argument("--log", metavar="FILE", help="the job's log (default: distquant-JOB.log)")
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument(
        "--wait", action="store_true", help="wait for the job, and exit with its code"
    )
    ending.add_argument(
        "--print", action="store_true", help="print the job script, and submit nothing"
    )


def submit(options: argparse.Namespace, command: list[str], config: Any) -> int:
    """Check a command, whose parsed form is `config`, and queue it. Return the exit code."""
    slurm_launcher.check_command(config)
    array = _parse_array(options.array, config) if options.array else None
    # Finding the default resources is slow, so mistakes in the options are refused before that.
    _sbatch_options(options, command, array, defaults={})
    if not options.print:
        _check_log_is_writable(_log_file(options.log, "JOB"))

    sbatch_options = _sbatch_options(options, command, array, default_resources(options, config))
    script = _job_script(sbatch_options, options, command, array)
    if options.print:
        sys.stdout.write(script)
        return 0

    # The options are flags too, since a variable such as SBATCH_ACCOUNT beats an #SBATCH line.
    with environment(_without_enclosing_job(os.environ)):
        answer = run_slurm("sbatch", "--parsable", *sbatch_options, stdin=os.fsencode(script))
    if not answer.strip():  # With --test-only, sbatch submits nothing.
        return 0
    return _announce_and_wait(answer.split()[-1], options, array)


def _announce_and_wait(job: str, options: argparse.Namespace, array: _Array | None) -> int:
    """Print a queued job's id and say where its log is. With --wait, return its exit code."""
    number = job.partition(";")[0]
    print(number, flush=True)
    if any(option.startswith(("--output", "-o")) for option in options.sbatch_arg):
        about_log = f"`scontrol show job {number}` names its log."
    else:
        log_file = _log_file(options.log, f"{number}_TASK" if array else number)
        about_log = f"Its log is {log_file}."
    log.info("Submitted job %s. %s", number, about_log)
    if not options.wait:
        return 0

    try:
        state, code = wait_for_end(job)
    except KeyboardInterrupt:
        log.info("Job %s goes on. `scancel %s` ends it.", number, number)
        raise
    log.info("Job %s ended: %s, exit code %d. %s", number, state, code, about_log)
    return code


def _parse_array(text: str, config: Any) -> _Array:
    """Parse the value of --array. The array gets no more tasks than the sweep has calibrations."""
    match = re.fullmatch(r"([1-9]\d{0,5})(%[1-9]\d{0,5})?", text.strip())
    if not match:
        raise UserError("--array takes a number of jobs, such as 8, or 8%2 to run two at a time.")
    if type(config) is not SweepConfig or config.part:
        raise UserError("--array divides a whole `sweep`. Give that command, with no --part.")
    from distquant.evaluation.grid import points_by_calibration

    replace(config, part="1/1")  # The config's own checks refuse what can't be done in parts.
    tasks = int(match[1])
    calibrations = len(points_by_calibration(config))
    if calibrations < tasks:
        log.info("The sweep has only %d calibrations, so the array has as many jobs.", calibrations)
        tasks = calibrations
    return _Array(tasks, throttle=match[2] or "")


def _without_enclosing_job(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the variables of any Slurm job in which we are running.

    The new job would inherit that job's memory and CPU binding, which are fatal to our srun.
    """
    if "SLURM_JOB_ID" not in variables:
        return dict(variables)
    return {
        name: value
        for name, value in variables.items()
        if name in _SITE_SETTINGS or not name.startswith(("SLURM_", "SLURMD_"))
    }


def _sbatch_options(
    options: argparse.Namespace, command: list[str], array: _Array | None, defaults: dict[str, str]
) -> list[str]:
    """Return the job's options for sbatch. The user's come last, so that they override ours."""
    given = {name: getattr(options, name) for name in _SBATCH_FLAGS if getattr(options, name)}
    if given.get("gpus-per-node") == "0":
        del given["gpus-per-node"]
    has_gres_gpus = any(option.startswith("--gres=gpu") for option in options.sbatch_arg)
    if "gpus-per-node" in given and has_gres_gpus:
        raise UserError("Slurm takes --gpus-per-node or --gres=gpu, and not both. Drop one.")

    time_limit = duration_seconds(given.get("time", "")) or math.inf  # To Slurm, 0 is no limit.
    warning_seconds = math.ceil(min(WARNING_SECONDS, time_limit / 4))
    log_pattern = _log_pattern(options.log, "%A_%a" if array else "%j")

    words = [f"--job-name=distquant-{command[0]}", f"--output={log_pattern}"]
    if array:
        words.append(f"--array=1-{array.tasks}{array.throttle}")
    words += ["--open-mode=append", "--requeue", f"--signal=B:USR1@{warning_seconds}"]
    words.append("--ntasks-per-node=1")
    words += [f"--{name}={value}" for name, value in (defaults | given).items()]
    words += options.sbatch_arg

    for word in words:
        if "\n" in word or "\r" in word:
            remedy = "Choose another --log." if word.startswith("--output") else "Drop it."
            raise UserError(f"An #SBATCH line can't hold the line break in {word!r}. {remedy}")
    return words


def _log_file(given: str | None, job: str) -> Path:
    """Return the absolute path of the log: the `given` one, or else one that is named for `job`."""
    # Slurm can't put the job's id into a path that has a backslash.
    default = "distquant.log" if "\\" in str(Path.cwd()) else f"distquant-{job}.log"
    return Path(expanded(given or default)).absolute()


def _log_pattern(given: str | None, job_pattern: str) -> str:
    """Return the log's path, escaped for sbatch's --output. `job_pattern` stands for the job's id.

    Slurm expands % in the whole path, working folder included, unless the path has a backslash.
    """
    path = _log_file(given, job_pattern)
    if "\\" in str(path):
        return str(path).replace("\\", "\\\\")
    name = path.name.replace("%", "%%") if given else path.name
    folder = str(path.parent)
    if "\n" in folder and "%" not in folder and path.parent == Path.cwd():
        return name  # An #SBATCH line can't hold the folder's line break.
    return str(Path(folder.replace("%", "%%"), name))


def _check_log_is_writable(path: Path) -> None:
    """Refuse a log that can't be written. Slurm would fail the job silently, after its wait."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(
            f"Can't write the job's log at {path}. Give --log a file in a folder that exists and "
            "that the nodes can write to."
        )


def _job_script(
    sbatch_options: list[str], options: argparse.Namespace, command: list[str], array: _Array | None
) -> str:
    """Return the text of the job's bash script."""
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote_for_sbatch(option)}" for option in sbatch_options),
        "",
        "set -e",
        "trap '' USR1  # Slurm sends this before the time limit, and the launcher handles it",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *options.setup,
        _launcher_line(options, command, array),
    ]
    return "\n".join(lines) + "\n"


def _launcher_line(options: argparse.Namespace, command: list[str], array: _Array | None) -> str:
    """Return the script's last line, which replaces the shell with the launcher."""
    launcher = [sys.executable, "-m", slurm_launcher.__name__]
    if options.interface:
        launcher.append(f"--interface={options.interface}")
    launcher += [f"--srun-arg={option}" for option in options.srun_arg]

    # The command may have a `--` of its own, and a flag that we add must come before that.
    end_of_flags = command.index("--") if "--" in command else len(command)
    words = ["exec", shlex.join([*launcher, "--", *command[:end_of_flags]])]
    if array:
        words.append(f'--part "$SLURM_ARRAY_TASK_ID/{array.tasks}"')
    words += [shlex.quote(word) for word in command[end_of_flags:]]
    return " ".join(words)


def _quote_for_sbatch(option: str) -> str:
    """Quote an option for an #SBATCH line, where a backslash escapes within any kind of quotes."""
    if shlex.quote(option) == option:
        return option
    escaped = option.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
