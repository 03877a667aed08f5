"""`distquant submit slurm`: write a job script that starts the launcher, and submit it."""

import argparse
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distquant.cluster import slurm_launcher
from distquant.cluster.session import environment
from distquant.cluster.slurm_queue import duration_seconds, slurm, wait_for_end
from distquant.config import SweepConfig
from distquant.config.options import path as expanded
from distquant.errors import UserError
from distquant.submit import slurm_request

log = logging.getLogger(__name__)

WARNING_SECONDS = 300
_SITE_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as for sbatch; the job has one task on each node")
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
        help="repeatable: any other option of sbatch, as in --sbatch-arg=--exclusive",
    )
    slurm_launcher.add_arguments(parser)
    parser.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="repeatable: a line of bash to run first, such as 'module load cuda'",
    )
    parser.add_argument("--log", metavar="FILE", help="default: distquant-JOB.log")
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--wait", action="store_true", help="wait, and exit with the job's code")
    ending.add_argument("--print", action="store_true", help="print the script; submit nothing")


def submit(options: argparse.Namespace, command: list[str], config: Any) -> int:
    slurm_launcher.check_command(config)
    options.array = options.array and _array(options.array, config)
    directives = _directives(options, command, {})  # so that their mistakes are refused at once
    if not options.print:
        _check_log(_log_file(options.log, "JOB"))
    directives = _directives(options, command, slurm_request.defaults(options, config))
    script = _script(directives, options, command)
    if options.print:
        sys.stdout.write(script)
        return 0
    # The directives are flags too, since a variable such as SBATCH_ACCOUNT beats an #SBATCH line.
    with environment(_outside_any_job(os.environ)):
        answer = slurm("sbatch", "--parsable", *directives, stdin=os.fsencode(script)).split()
    if not answer:  # with --test-only, sbatch submits nothing
        return 0
    job = answer[-1]
    number = job.partition(";")[0]
    print(number, flush=True)
    where = f"Its log is {_log_file(options.log, f'{number}_TASK' if options.array else number)}."
    if any(option.startswith(("--output", "-o")) for option in options.sbatch_arg):
        where = f"`scontrol show job {number}` names its log."
    log.info("Submitted job %s. %s", number, where)
    if not options.wait:
        return 0
    try:
        state, code = wait_for_end(job)
    except KeyboardInterrupt:
        log.info("Job %s goes on. `scancel %s` ends it.", number, number)
        raise
    log.info("Job %s ended: %s, exit code %d. %s", number, state, code, where)
    return code


def _array(text: str, config: Any) -> tuple[int, str]:
    """The number of jobs, and sbatch's limit on those that run at once."""
    if not (match := re.fullmatch(r"([1-9]\d{0,5})(%[1-9]\d{0,5})?", text.strip())):
        raise UserError("--array takes a number of jobs, such as 8, or 8%2 to run two at a time.")
    if type(config) is not SweepConfig or config.part:
        raise UserError("--array divides a whole `sweep`. Give that command, with no --part.")
    from distquant.evaluation.grid import calibrations_of

    replace(config, part="1/1")  # which refuses what can't be done in parts
    if (most := len(calibrations_of(config))) < int(match[1]):
        log.info("The sweep has only %d calibrations, so the array has as many jobs.", most)
    return min(most, int(match[1])), match[2] or ""


def _outside_any_job(variables: Mapping[str, str]) -> dict[str, str]:
    """A job that is submitted from another would inherit its memory and its CPU binding, which
    are fatal to our srun."""
    inherited = {n for n in variables if n.startswith(("SLURM_", "SLURMD_"))} - _SITE_SETTINGS
    dropped = inherited if "SLURM_JOB_ID" in variables else set()
    return {name: value for name, value in variables.items() if name not in dropped}


def _directives(
    options: argparse.Namespace, command: list[str], defaults: dict[str, str]
) -> list[str]:
    """The job's options for sbatch. The user's come last, so that they override ours."""
    given = {name: value for name in _SBATCH_FLAGS if (value := getattr(options, name))}
    if given.get("gpus-per-node") == "0":
        del given["gpus-per-node"]
    if "gpus-per-node" in given and any(o.startswith("--gres=gpu") for o in options.sbatch_arg):
        raise UserError("Slurm takes --gpus-per-node or --gres=gpu, and not both. Drop one.")
    limit = duration_seconds(given.get("time", "")) or math.inf  # to Slurm, 0 is no limit
    directives = [
        f"--job-name=distquant-{command[0]}",
        f"--output={_log_pattern(options.log, '%A_%a' if options.array else '%j')}",
        *(["--array=1-{}{}".format(*options.array)] if options.array else []),
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{math.ceil(min(WARNING_SECONDS, limit / 4))}",
        "--ntasks-per-node=1",
        *(f"--{name}={value}" for name, value in (defaults | given).items()),
        *options.sbatch_arg,
    ]
    for directive in directives:
        if "\n" in directive or "\r" in directive:
            remedy = "Choose another --log." if directive.startswith("--output") else "Drop it."
            raise UserError(f"An #SBATCH line can't hold the line break in {directive!r}. {remedy}")
    return directives


def _log_file(given: str | None, job: str) -> Path:
    """Where a path has a backslash, Slurm can't put the job's id into it."""
    default = "distquant.log" if "\\" in str(Path.cwd()) else f"distquant-{job}.log"
    return Path(expanded(given or default)).absolute()


def _log_pattern(given: str | None, job: str) -> str:
    """Slurm expands % in the whole path, working folder included, unless it has a backslash."""
    path = _log_file(given, job)
    if "\\" in str(path):
        return str(path).replace("\\", "\\\\")
    name = path.name.replace("%", "%%") if given else path.name
    folder = str(path.parent)
    if "\n" in folder and "%" not in folder and path.parent == Path.cwd():
        return name  # an #SBATCH line can't hold the folder's line break
    return str(Path(folder.replace("%", "%%"), name))


def _check_log(path: Path) -> None:
    """Slurm fails a job whose log it can't write, silently and only after its wait in the queue."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(
            f"Can't write the job's log at {path}. Give --log a file in a folder that exists and "
            "that the nodes can write to."
        )


def _script(directives: list[str], options: argparse.Namespace, command: list[str]) -> str:
    launcher = [sys.executable, "-m", slurm_launcher.__name__]
    launcher += [f"--interface={options.interface}"] if options.interface else []
    launcher += [f"--srun-arg={option}" for option in options.srun_arg]
    end = command.index("--") if "--" in command else len(command)
    words = [*map(shlex.quote, [*launcher, "--", *command[:end]])]
    words += [f'--part "$SLURM_ARRAY_TASK_ID/{options.array[0]}"'] if options.array else []
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote_directive(directive)}" for directive in directives),
        "",
        "set -e",
        "trap '' USR1  # the early warning is for the launcher",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *options.setup,
        " ".join(["exec", *words, *map(shlex.quote, command[end:])]),
    ]
    return "\n".join(lines) + "\n"


def _quote_directive(text: str) -> str:
    """sbatch parses these lines itself: unlike a shell, it obeys a backslash in any quotes."""
    if shlex.quote(text) == text:
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
