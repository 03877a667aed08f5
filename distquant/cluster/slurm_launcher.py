"""A Slurm job's main process: `exec python -m distquant.cluster.slurm_launcher -- COMMAND ...`

It starts Ray on every node, runs the command against it, and requeues the job if the command was
cut short. It replaces the batch shell, which is what Slurm sends the early warning to.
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
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from distquant.base import early_warning, remote
from distquant.base.logs import log_to_stderr
from distquant.base.paths import PARTIAL, is_url
from distquant.cluster.slurm_queue import duration_seconds, job_fields, slurm
from distquant.cluster.slurm_step import RayStep, Signalled, ray_step
from distquant.config.arguments import parse_command
from distquant.errors import UserError

log = logging.getLogger("distquant.slurm")

STOPPED = early_warning.EXIT_STATUS
TERMINATED = 128 + signal.SIGTERM
# The command is killed this long before the time limit, to leave time to stop Ray and requeue.
RESERVE_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--srun-arg",
        action="append",
        default=[],
        type=slurm_option,
        metavar="OPTION",
        help="repeatable: an option of the srun that starts Ray, as in --srun-arg=--mpi=none",
    )
    parser.add_argument("--interface", metavar="NAME", help="network interface, such as ib0")


def slurm_option(text: str) -> str:
    """Make one word of an option such as `--exclude=n1`, `--exclude n1` or `-x n1`."""
    match = re.fullmatch(r"(-{0,2})(\w[\w-]*)(?:(=|\s+)(.*))?", text.strip(), re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an option such as --exclude=n1")
    dashes, name, separator, value = match.groups("")
    if dashes == "-":
        return f"-{name}{separator.strip()}{value}"
    return f"--{name}={value}" if separator else f"--{name}"


def check_command(config: Any) -> None:
    if getattr(config, "ray", None) not in (None, os.environ.get("DISTQUANT_RAY")):
        raise UserError("A Slurm job starts its own Ray. Leave out --ray, or `ray` in the config.")


def main(argv: list[str]) -> int:
    signals: set[int] = set()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.add(number))
    log_to_stderr()
    parser = argparse.ArgumentParser(
        "python -m distquant.cluster.slurm_launcher", allow_abbrev=False
    )
    add_arguments(parser)
    parser.add_argument("command", nargs="+", help="after --: distquant's arguments")
    options = parser.parse_args(argv)
    try:
        return _launch(options, signals)
    except UserError as error:
        print(f"distquant: error: {error}", file=sys.stderr)
        return 2


def _launch(options: argparse.Namespace, signals: set[int]) -> int:
    if "SLURMD_NODENAME" not in os.environ:
        raise UserError("The launcher runs in an sbatch script. See `distquant submit slurm`.")
    job = os.environ["SLURM_JOB_ID"]
    command = options.command[1:] if options.command[0] == "distquant" else options.command
    _, config = parse_command(command)
    check_command(config)
    log.info("Job %s, start %d", job, int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1)
    before = saved_files(config)
    ray = ray_step(options.srun_arg, options.interface, signals)
    try:
        # A command without a `ray` option has no workers.
        with ray if hasattr(config, "ray") else nullcontext() as step:
            status = _run(command, step, job, signals)
    except Signalled:
        status = STOPPED
    if status == 0:
        return 0
    if signal.SIGTERM in signals:  # the job was cancelled, or preempted and requeued by Slurm
        return TERMINATED
    return _requeue_or_end(job, status, progressed=bool(saved_files(config) - before))


def _run(command: list[str], step: RayStep | None, job: str, signals: set[int]) -> int:
    """Run the command and return its exit code, or STOPPED if it was cut short and can resume."""
    environment = step.environment if step else None
    process = subprocess.Popen([sys.executable, "-m", "distquant", *command], env=environment)
    deadline, warned = math.inf, False
    try:
        while process.poll() is None:
            if signal.SIGTERM in signals or time.monotonic() > deadline:
                return STOPPED
            if step and step.ended:
                log.warning("Ray has stopped under the command.")
                return STOPPED
            if signal.SIGUSR1 in signals and not warned:
                warned = True
                log.info("Early warning from Slurm: the job is about to end")
                if step:  # a command without workers has no snapshot, so it may as well go on
                    process.send_signal(signal.SIGUSR1)
                deadline = time.monotonic() + _seconds_left(job) - RESERVE_SECONDS
            time.sleep(0.1)
    finally:
        process.kill()  # this loses only the work since the last snapshot
        process.wait()
    if process.returncode == -signal.SIGUSR1:  # the warning came before the command listened for it
        return STOPPED
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _seconds_left(job: str) -> float:
    with suppress(UserError):  # a busy controller must not cost the snapshot
        return duration_seconds(_own_fields(job, "TimeLeft")[0])
    return math.inf


def _own_fields(job: str, *names: str) -> list[str]:
    """Pick this job's row: one task of an array has the array's id, for which squeue lists all."""
    rows = job_fields(job, "JobID", *names)
    return next(row[1:] for row in rows if row[0] == job)


def _requeue_or_end(job: str, status: int, progressed: bool) -> int:
    try:
        state, preempted_at = _own_fields(job, "State", "PreemptTime")
        if state != "RUNNING":  # never bring back a cancelled job
            return status
        # With a GraceTime, preemption ends Ray's step and leaves the job running for a while.
        if preempted_at[0].isdecimal() or (status == STOPPED and progressed):
            log.info("Requeueing job %s", job)
            if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # a bare id may mean the whole array
                job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
            slurm("scontrol", "requeue", job)
        elif status == STOPPED:
            log.warning(
                "The job saved nothing new since it started, so it is not requeued. Submit it "
                "again, with a longer --time if it ran out of time."
            )
    except UserError as error:
        log.warning("Can't requeue the job. Submit it again to go on. %s", error)
    return status


def saved_files(config: Any) -> set[Path]:
    """The command's finished files. A job must add one to be requeued, so it can't loop forever."""
    places = [place for name in ("run", "out") if (place := getattr(config, name, None))]
    urls = list(filter(is_url, places))
    return {Path(url, name) for url in urls for name in remote.Bucket(url).contents()} | {
        Path(folder, name)
        for place in (place for place in places if place not in urls)
        for folder, _, names in os.walk(
            place
        )  # which, unlike a glob, lets folders vanish meanwhile
        for name in names
        if not any(part.endswith(PARTIAL) for part in Path(folder, name).relative_to(place).parts)
    }


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
