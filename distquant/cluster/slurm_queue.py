"""Run Slurm's commands, ask about a job, and wait for its end."""

import logging
import math
import os
import re
import subprocess
import time

from distquant.errors import UserError

log = logging.getLogger(__name__)

# PREEMPTED and NODE_FAIL are shown only for a job that Slurm does not requeue.
_FINAL_STATES = {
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
# Waiting for a job ends when Slurm's controller has given no answer for this long.
_SILENT_CONTROLLER_SECONDS = 1800
_LONGEST_PAUSE_SECONDS = 30
_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR


def run_slurm(*command: str, stdin: bytes = b"") -> str:
    """Run one of Slurm's commands, log its warnings and return its output."""
    try:
        process = subprocess.run(command, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise UserError(
            f"`{command[0]}` is not on the PATH. Run this on a login node of a Slurm cluster."
        ) from None
    messages = process.stderr.decode(errors="replace").strip()
    if process.returncode:
        raise UserError(f"Slurm refused: {messages}")
    if messages:
        log.info("%s", messages)
    return process.stdout.decode(errors="replace")


def job_fields(job: str, *names: str) -> list[list[str]]:
    """Return squeue's fields of these `names`: one row for a job, or one for each task of an array.

    `job` is as sbatch prints it: an ID, or ID;CLUSTER.
    """
    number, _, cluster = job.partition(";")
    columns = ",".join(f"{name}:40" for name in names)
    command = ["squeue", "--noheader", "--states=all", f"--jobs={number}", f"--Format={columns}"]
    if cluster:
        command.append(f"--clusters={cluster}")
    lines = run_slurm(*command).splitlines()
    return [line.split() for line in lines if not line.startswith("CLUSTER:")]


def duration_seconds(text: str) -> float:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. A word, such as UNLIMITED, means infinity."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        return math.inf
    days, clock = match.groups()
    numbers = [int(number) for number in clock.split(":")]
    starts_with_hours = days or len(numbers) == 3
    units = (_HOUR, _MINUTE, 1) if starts_with_hours else (_MINUTE, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * _DAY + seconds


def wait_for_end(job: str) -> tuple[str, int]:
    """Wait for a job to end, and return its state and exit code; for an array, the worst task's.

    `sbatch --wait` won't do, since it gives 0 for some cancelled jobs.
    """
    start_time = time.monotonic()
    last_answer_time = start_time
    while True:
        try:
            rows = job_fields(job, "State", "exit_code")
            last_answer_time = time.monotonic()
        except UserError as error:
            rows = []
            silent_too_long = time.monotonic() - last_answer_time > _SILENT_CONTROLLER_SECONDS
            if silent_too_long or "Invalid job id" in str(error):
                raise UserError(f"Lost track of job {job}. See `sacct`. {error}") from None

        if rows and all(row[0] in _FINAL_STATES for row in rows):
            worst = max(rows, key=lambda row: exit_code(*row))
            return worst[0], exit_code(*worst)
        # The pause grows: a short job's end is seen soon, and a long job spares the controller.
        minutes_waited = (time.monotonic() - start_time) / _MINUTE
        time.sleep(min(_LONGEST_PAUSE_SECONDS, 1 + minutes_waited))


def exit_code(state: str, status: str = "0") -> int:
    """Return the exit code of an ended job. It is 1 if the job failed and Slurm recorded no code.

    squeue prints the `status` as CODE:SIGNAL, or in older releases as the raw status of wait(2).
    """
    if ":" in status:
        code = int(status.partition(":")[0])
    elif os.WIFEXITED(int(status)):
        code = os.WEXITSTATUS(int(status))
    else:
        code = 0
    if code == 0 and state != "COMPLETED":
        return 1
    return code
