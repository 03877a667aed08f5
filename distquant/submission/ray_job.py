"""Run a command on a Ray cluster, through the Jobs API. Importing this does not import Ray."""

import argparse
import logging
import os
import secrets
import shlex
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distquant.errors import UserError, first_line
from distquant.submission.ray_dashboard import connect, dashboard_url, split_login
from distquant.submission.ray_files import PACKAGE, check_paths, pack

log = logging.getLogger(__name__)

EXAMPLES = {
    "Quantize on a Ray cluster, through a tunnel to its dashboard": (
        "submit ray --address http://localhost:8265 -- quantize MODEL --out /data/run"
    ),
}
POLL_SECONDS = 1
# Following a job ends when the dashboard has given no answer for this long.
OUTAGE_SECONDS = 300
# A shell gives this plus the signal's number as the exit code of a process that was killed.
_KILLED_BY_SIGNAL = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `distquant submit ray`."""
    parser.add_argument(
        "--address",
        required=True,
        metavar="URL",
        help="the address of Ray's dashboard, such as http://HEAD:8265",
    )
    parser.add_argument(
        "--python", default="python", metavar="PATH", help="the Python that runs Ray on the head"
    )
    parser.add_argument(
        "--no-wait", action="store_true", help="print the job's id, and return without waiting"
    )


def submit(options: argparse.Namespace, command: list[str], config: Any) -> int:
    """Check a command, whose parsed form is `config`, and run it as a job. Return the exit code."""
    address, login = split_login(options.address)
    url = dashboard_url(address)
    _check_command(options, config)

    with tempfile.TemporaryDirectory(prefix="dq-job-") as folder:
        packed_command = pack(command, Path(folder), getattr(config, "plugin", ()))
        shell_line = entrypoint(options.python, packed_command)
        # We choose the job's id, so that we can stop a job whose submission was interrupted.
        job = Job(connect(url, login), f"distquant-{secrets.token_hex(6)}")
        try:
            job.start(shell_line, Path(folder, PACKAGE))
            if options.no_wait:
                print(job.id)
                return 0
            return job.follow()
        except KeyboardInterrupt:
            job.stop()
            raise


def _check_command(options: argparse.Namespace, config: Any) -> None:
    """Refuse a command that would fail on the cluster, or whose output would be lost there."""
    check_paths(config)
    if getattr(config, "others", None) and not config.out:
        raise UserError("The report would vanish with the job's temporary folder. Give --out.")
    if not options.no_check and hasattr(config, "dry_run"):
        from distquant.submission.checks import check_exports

        check_exports(config)


def entrypoint(python: str, command: list[str]) -> str:
    """Return the shell line that runs a command as a job.

    Anyone who sees the dashboard can read this line, so it holds no secret.
    """
    # Ray has put the folder that we sent first on PYTHONPATH.
    steps = ['cd "${PYTHONPATH%%:*}"', 'export DISTQUANT_RAY="$RAY_ADDRESS"']
    # A job inherits OMP_NUM_THREADS=1 from the actor that starts it, which would hold every
    # worker to one thread.
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads:
        steps.append(f"export OMP_NUM_THREADS={shlex.quote(threads)}")
    else:
        steps.append("unset OMP_NUM_THREADS")
    steps.append("exec " + shlex.join([python, "-m", "distquant", *command]))
    return " && ".join(steps)


@dataclass
class Job:
    """One job on a Ray cluster, reached through Ray's `JobSubmissionClient`."""

    client: Any
    id: str
    characters_shown: int = 0  # How much of the job's log has been printed.

    def start(self, shell_line: str, package: Path) -> None:
        """Upload the `package` folder, and submit the job."""
        try:
            # The package is not sent as a working_dir: where two nodes share Ray's temporary
            # folder, the second would delete the running job's copy to unpack its own.
            self.client.submit_job(
                entrypoint=shell_line,
                submission_id=self.id,
                runtime_env={"py_modules": [str(package)]},
            )
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The cluster did not confirm the job ({first_line(error)}). If "
                f"`{self._ray_command('status')}` doesn't find it, submit again."
            ) from None
        log.info(
            "Submitted %s. From anywhere, follow it with: %s", self.id, self._ray_command("logs -f")
        )

    def follow(self) -> int:
        """Show the log until the job ends, and return its exit code as a shell would."""
        info = self._wait_for_end()
        if info.driver_exit_code is None:
            if info.status == "STOPPED":
                log.warning("%s was stopped. Submit the same command to resume.", self.id)
                return _KILLED_BY_SIGNAL + signal.SIGTERM
            log.warning("Ray ended %s with no exit code: %s", self.id, info.message)
            return 0 if info.status == "SUCCEEDED" else 1

        code = int(info.driver_exit_code)
        if code < 0:
            log.warning("Signal %d killed %s. Submit the same command to resume.", -code, self.id)
            return _KILLED_BY_SIGNAL - code
        return code

    def stop(self) -> None:
        """Stop the job and wait for its end, so that the run folder is free for the next job."""
        log.info("Stopping %s. Submit the same command to resume.", self.id)
        try:
            self.client.stop_job(self.id)
        except (OSError, RuntimeError) as error:
            log.warning(
                "Can't stop the job (%s). Try: %s", first_line(error), self._ray_command("stop")
            )
        else:
            self._wait_for_end()

    def _wait_for_end(self) -> Any:
        """Print the job's log until it ends, and return Ray's last `JobInfo`.

        This polls, since Ray's own stream of the log would not survive a tunnel that drops.
        """
        outage_start = None
        while True:
            try:
                info = self.client.get_job_info(self.id)
            except (OSError, RuntimeError) as error:
                if outage_start is None:
                    outage_start = time.monotonic()
                    log.warning("Can't reach the cluster (%s). Retrying.", first_line(error))
                if time.monotonic() - outage_start >= OUTAGE_SECONDS:
                    raise UserError(
                        f"The cluster has not answered for {OUTAGE_SECONDS} s. The job may still "
                        f"be running: see `{self._ray_command('logs -f')}`."
                    ) from None
            else:
                outage_start = None
                # The log is read after the status, so that an ended job's log is whole.
                self._print_new_log()
                if info.status.is_terminal():
                    return info
            time.sleep(POLL_SECONDS)

    def _print_new_log(self) -> None:
        """Print the part of the job's log that has not been printed yet."""
        try:
            text = self.client.get_job_logs(self.id)
        except (OSError, RuntimeError):  # The log lies on the driver's node, which may be gone.
            return
        sys.stdout.write(text[self.characters_shown :])
        sys.stdout.flush()
        self.characters_shown = max(self.characters_shown, len(text))

    def _ray_command(self, verb: str) -> str:
        """Return a `ray job` command for this job, which the user can type."""
        return f"ray job {verb} --address {shlex.quote(self.client.get_address())} {self.id}"
