"""Ask Slurm about a job, and wait for its end."""

import logging
import math
import os
import re
import subprocess
import time

from distquant.errors import UserError

log = logging.getLogger(__name__)

# PREEMPTED and NODE_FAIL are shown only for a job that Slurm does not requeue.
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_SILENT_CONTROLLER_SECONDS = 1800


def slurm(*command: str, stdin: bytes = b"") -> str:
    """Run one of Slurm's commands, log its warnings and return its output."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise UserError(
            f"`{command[0]}` is not on the PATH. Run this on a login node of a Slurm cluster."
        ) from None
    notes = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise UserError(f"Slurm refused: {notes}")
    if notes:
        log.info("%s", notes)
    return done.stdout.decode(errors="replace")


def job_fields(job: str, *names: str) -> list[list[str]]:
    """squeue's row for a job, or for each task of an array. `job` is sbatch's ID or ID;CLUSTER."""
    number, _, cluster = job.partition(";")
    columns = ",".join(f"{name}:40" for name in names)
    where = [f"--clusters={cluster}"] if cluster else []
    text = slurm(
        "squeue", "--noheader", "--states=all", f"--jobs={number}", f"--Format={columns}", *where
    )
    return [line.split() for line in text.splitlines() if not line.startswith("CLUSTER:")]


def duration_seconds(text: str) -> float:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. A word, such as UNLIMITED, means infinity."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        return math.inf
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def wait_for_end(job: str) -> tuple[str, int]:
    """The job's last state and exit code. `sbatch --wait` gives 0 for some cancelled jobs."""
    started = answered = time.monotonic()
    while True:
        try:
            rows = job_fields(job, "State", "exit_code")
            answered = time.monotonic()
        except UserError as error:
            rows = None
            silent = time.monotonic() - answered > _SILENT_CONTROLLER_SECONDS
            if silent or "Invalid job id" in str(error):
                raise UserError(f"Lost track of job {job}. See `sacct`. {error}") from None
        if rows and all(row[0] in _ENDED for row in rows):
            ends = [(row[0], exit_code(*row)) for row in rows]
            return max(ends, key=lambda end: end[1])
        # The pause grows: a short job's end is seen soon, and a long job spares the controller.
        time.sleep(min(30, 1 + (time.monotonic() - started) / 60))


def exit_code(state: str, status: str = "0") -> int:
    """squeue prints CODE:SIGNAL, or in older releases the raw status of wait(2)."""
    code, colon, _ = status.partition(":")
    number = int(code) if colon else os.WEXITSTATUS(int(code)) * os.WIFEXITED(int(code))
    return number or int(state != "COMPLETED")
