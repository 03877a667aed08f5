"""A Slurm job's main process: `exec python -m distquant.cluster.slurm_launcher -- COMMAND ...`

The launcher starts Ray on every node, runs the command against it, and requeues the job if the
command was cut short. It replaces the batch shell, since that is the process to which Slurm sends
its early warning, SIGUSR1, before the time limit.
"""

import argparse
import logging
import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from distquant.base import early_warning, remote
from distquant.base.logs import log_to_stderr
from distquant.base.paths import PARTIAL, is_url
from distquant.cluster.slurm_queue import duration_seconds, job_fields, run_slurm
from distquant.cluster.slurm_step import RayStep, Signalled, ray_step
from distquant.config.arguments import parse_command
from distquant.errors import UserError

log = logging.getLogger("distquant.slurm")

# A shell gives this plus the signal's number as the exit code of a process that was killed.
_KILLED_BY_SIGNAL = 128
STOPPED = early_warning.EXIT_STATUS
TERMINATED = _KILLED_BY_SIGNAL + signal.SIGTERM
# The command is killed this long before the time limit, to leave time to stop Ray and requeue.
RESERVE_SECONDS = 10
_POLL_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the launcher's options, which `distquant submit slurm` takes too."""
    parser.add_argument(
        "--srun-arg",
        action="append",
        default=[],
        type=slurm_option,
        metavar="OPTION",
        help="an option of the srun that starts Ray, as in --srun-arg=--mpi=none; may be repeated",
    )
    parser.add_argument(
        "--interface", metavar="NAME", help="the network interface for Ray to use, such as ib0"
    )


def slurm_option(text: str) -> str:
    """Return an option such as `--exclude=n1`, `--exclude n1` or `-x n1` as a single word."""
    match = re.fullmatch(r"(-{0,2})(\w[\w-]*)(?:(=|\s+)(.*))?", text.strip(), re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an option such as --exclude=n1")
    dashes, name, separator, value = match.groups("")
    if dashes == "-":
        return f"-{name}{separator.strip()}{value}"
    return f"--{name}={value}" if separator else f"--{name}"


def check_command(config: Any) -> None:
    """Refuse a command that names a Ray cluster of its own."""
    if getattr(config, "ray", None) not in (None, os.environ.get("DISTQUANT_RAY")):
        raise UserError("A Slurm job starts its own Ray. Leave out --ray, or `ray` in the config.")


def main(argv: list[str]) -> int:
    """Run the launcher, and return the job's exit code."""
    received_signals: set[int] = set()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: received_signals.add(number))
    log_to_stderr()

    parser = argparse.ArgumentParser(
        "python -m distquant.cluster.slurm_launcher", allow_abbrev=False
    )
    add_arguments(parser)
    parser.add_argument("command", nargs="+", help="distquant's arguments, after a --")
    options = parser.parse_args(argv)
    try:
        return _launch(options, received_signals)
    except UserError as error:
        print(f"distquant: error: {error}", file=sys.stderr)
        return 2


def _launch(options: argparse.Namespace, received_signals: set[int]) -> int:
    """Start Ray, run the command, and requeue the job if it should go on. Return the exit code."""
    if "SLURMD_NODENAME" not in os.environ:
        raise UserError("The launcher runs in an sbatch script. See `distquant submit slurm`.")
    job = os.environ["SLURM_JOB_ID"]
    command = options.command[1:] if options.command[0] == "distquant" else options.command
    _, config = parse_command(command)
    check_command(config)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    log.info("Job %s, start %d", job, restarts + 1)

    files_before = saved_files(config)
    uses_workers = hasattr(config, "ray")
    ray = ray_step(options.srun_arg, options.interface, received_signals)
    try:
        with ray if uses_workers else nullcontext() as step:
            status = _run_command(command, step, job, received_signals)
    except Signalled:
        status = STOPPED

    if status == 0:
        return 0
    if signal.SIGTERM in received_signals:
        # The job was cancelled, or it was preempted and Slurm itself requeues it.
        return TERMINATED
    new_files = saved_files(config) - files_before
    _requeue_if_resumable(job, status, made_progress=bool(new_files))
    return status


def _run_command(
    command: list[str], step: RayStep | None, job: str, received_signals: set[int]
) -> int:
    """Run the command and return its exit code, or STOPPED if it was cut short and can resume.

    Slurm's early warning is passed on to the command, which then has until shortly before the time
    limit to save a snapshot.
    """
    environment = step.environment if step else None
    process = subprocess.Popen([sys.executable, "-m", "distquant", *command], env=environment)
    deadline = math.inf
    was_warned = False
    try:
        while process.poll() is None:
            if signal.SIGTERM in received_signals or time.monotonic() > deadline:
                return STOPPED
            if step and step.ended:
                log.warning("Ray has stopped while the command was running.")
                return STOPPED
            if signal.SIGUSR1 in received_signals and not was_warned:
                was_warned = True
                log.info("Early warning from Slurm: the job is about to end")
                if step:  # A command without workers has no snapshot, so it may as well go on.
                    process.send_signal(signal.SIGUSR1)
                deadline = time.monotonic() + _seconds_left(job) - RESERVE_SECONDS
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()  # This loses only the work since the last snapshot.
        process.wait()

    if process.returncode == -signal.SIGUSR1:
        return STOPPED  # The warning came before the command had set its handler.
    if process.returncode < 0:
        return _KILLED_BY_SIGNAL - process.returncode
    return process.returncode


def _seconds_left(job: str) -> float:
    """Return the time until the job's limit, or infinity if Slurm doesn't answer."""
    try:
        time_left = _fields_of_this_job(job, "TimeLeft")[0]
    except UserError:  # A busy controller must not cost the command its snapshot.
        return math.inf
    return duration_seconds(time_left)


def _fields_of_this_job(job: str, *names: str) -> list[str]:
    """Return some of squeue's fields for this job alone.

    One task of an array has the whole array's id, for which squeue lists every task.
    """
    rows = job_fields(job, "JobID", *names)
    return next(fields for job_id, *fields in rows if job_id == job)


def _requeue_if_resumable(job: str, status: int, made_progress: bool) -> None:
    """Requeue the job if it was preempted, or if it was stopped after saving something new."""
    try:
        state, preempt_time = _fields_of_this_job(job, "State", "PreemptTime")
        if state != "RUNNING":  # A cancelled job must never be brought back.
            return
        # With a GraceTime, preemption ends Ray's step and leaves the job running for a while.
        was_preempted = preempt_time[0].isdecimal()
        if was_preempted or (status == STOPPED and made_progress):
            log.info("Requeueing job %s", job)
            array = os.environ.get("SLURM_ARRAY_JOB_ID")
            # In an array, a bare id may mean all of its tasks.
            target = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else job
            run_slurm("scontrol", "requeue", target)
        elif status == STOPPED:
            log.warning(
                "The job saved nothing new since it started, so it is not requeued. Submit it "
                "again, with a longer --time if it ran out of time."
            )
    except UserError as error:
        log.warning("Can't requeue the job. Submit it again to go on. %s", error)


def saved_files(config: Any) -> set[Path]:
    """Return the finished files in a command's run and output folders.

    A job must add a file to be requeued, so that it can't loop forever.
    """
    files: set[Path] = set()
    for option in ("run", "out"):
        location = getattr(config, option, None)
        if not location:
            continue
        if is_url(location):
            files.update(Path(location, name) for name in remote.Bucket(location).contents())
        else:
            files.update(_finished_files(location))
    return files


def _finished_files(root: str) -> list[Path]:
    """Return the files under a folder, but for those that are in anything still being written."""
    files = []
    # Unlike a glob, os.walk lets folders vanish while it runs.
    for folder, _, names in os.walk(root):
        for name in names:
            path = Path(folder, name)
            if not any(part.endswith(PARTIAL) for part in path.relative_to(root).parts):
                files.append(path)
    return files


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
