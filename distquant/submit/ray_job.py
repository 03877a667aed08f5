"""Run a command on a Ray cluster, through the Jobs API. Importing this does not import Ray."""

import argparse
import logging
import os
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import distquant
from distquant.base.paths import is_url
from distquant.config.arguments import build_parser
from distquant.config.options import local_path, path_or_url, spelling
from distquant.config.plugins import is_file
from distquant.errors import UserError, first_line
from distquant.submit.ray_dashboard import connect, dashboard_url, split_login

log = logging.getLogger(__name__)

PACKAGE = "distquant"
SHIPPED_CONFIG = f"{PACKAGE}/job.yaml"
POLL_SECONDS = 1
OUTAGE_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", required=True, metavar="URL", help="the dashboard, such as http://HEAD:8265"
    )
    parser.add_argument(
        "--python", default="python", metavar="PATH", help="the Python that runs Ray on the head"
    )
    parser.add_argument("--no-wait", action="store_true", help="print the job's id and return")


def submit(options: argparse.Namespace, command: list[str], config: Any) -> int:
    address, login = split_login(options.address)
    url = dashboard_url(address)
    check_paths(config)
    if getattr(config, "others", None) and not config.out:
        raise UserError("The report would vanish with the job's temporary folder. Give --out.")
    if not options.no_check and hasattr(config, "dry_run"):
        from distquant.submit.checks import check_exports

        check_exports(config)
    with tempfile.TemporaryDirectory(prefix="dq-job-") as folder:
        line = entrypoint(
            options.python, pack(command, Path(folder), getattr(config, "plugin", ()))
        )
        # We choose the job's id, so that we can stop a job whose submission was interrupted.
        job = Job(connect(url, login), f"distquant-{secrets.token_hex(6)}")
        try:
            job.start(line, Path(folder, PACKAGE))
            if options.no_wait:
                print(job.id)
                return 0
            return job.follow()
        except KeyboardInterrupt:
            job.stop()
            raise


def check_paths(config: Any) -> None:
    """A job starts in a temporary folder on the head, which holds only what `pack` put there."""
    for name, label, given in _paths(config):
        if not given or Path(given).is_absolute() or is_url(given) or _is_on_the_hub(name, given):
            continue
        fate = "would vanish with" if name in ("out", "cache_dir") else "won't be in"
        raise UserError(
            f"{label} is the relative path {given}, which {fate} the job's temporary folder. Give "
            "an absolute path, as the cluster's head sees it."
        )


def _paths(config: Any, section: str = "") -> Iterator[tuple[str, str, str | None]]:
    """Each path option's name, label and value, including those in a sweep's sections and grid."""
    grids: Any = getattr(config, "grid", ({},))
    for spec in fields(config):
        name, value = spec.name, getattr(config, spec.name)
        if name == "eval" and value:
            for text in value if isinstance(value, tuple) else [value]:
                yield from _paths(text, name)
        elif spec.metadata["parse"] in (local_path, path_or_url) or name == "data":
            place = "grid" if any(name in grid for grid in grids) else section
            label = f"`{name}` in `{place}`" if place else spelling(spec)
            for each in (each for grid in grids for each in grid.get(name, [value])):
                names = [getattr(n, "data", n) for n in each] if isinstance(each, tuple) else [each]
                kind = (
                    "checkpoint" if name == "run" and getattr(config, "reference", None) else name
                )
                yield from ((kind, label, given) for given in names)


def _is_on_the_hub(option: str, name: str) -> bool:
    if option == "data":
        from distquant.data import is_local

        return not is_local(name)
    if option not in ("model", "source", "reference", "checkpoint", "others") or os.path.lexists(
        name
    ):
        return False
    from huggingface_hub.utils import validate_repo_id

    with suppress(ValueError):
        validate_repo_id(name)
        return True
    return False


def pack(command: list[str], folder: Path, plugins: tuple[str, ...] = ()) -> list[str]:
    """Put this very distquant, the config and the plugins' files in `folder`. Returns the command
    to run there."""
    ours = Path(distquant.__file__).parent
    shutil.copytree(ours, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    end, flags = command.index("--") if "--" in command else len(command), list[str]()
    words = command[command[:2] == ["prepare", "sweep"] :]
    if file := getattr(build_parser().parse_args(words), "config", None):
        if not Path(file).is_file():
            raise UserError(f"The config {file} is a pipe, and can't be sent. Save it in a file.")
        shutil.copyfile(file, folder / SHIPPED_CONFIG)
        flags += ["--config", SHIPPED_CONFIG]  # the last --config wins
    for number, plugin in enumerate(plugins):
        if is_file(plugin):
            shipped = f"{PACKAGE}/plugin-{number}-{Path(plugin).name}"
            shutil.copyfile(plugin, folder / shipped)
        flags += ["--plugin", shipped if is_file(plugin) else plugin]
    pairs = pairwise(["", *command[:end]])
    kept = (word for last, word in pairs if "--plugin" not in (last, word.partition("=")[0]))
    return [*kept, *flags, *command[end:]]


def entrypoint(python: str, command: list[str]) -> str:
    """The job's shell line. Anyone who sees the dashboard can read it, so it holds no secret."""
    # A job inherits OMP_NUM_THREADS=1 from the actor that starts it, which would hold every
    # worker to one thread.
    threads = os.environ.get("OMP_NUM_THREADS")
    setting = (
        f"export OMP_NUM_THREADS={shlex.quote(threads)}" if threads else "unset OMP_NUM_THREADS"
    )
    run = shlex.join([python, "-m", "distquant", *command])
    # Ray has put the folder that we sent first on PYTHONPATH.
    enter = 'cd "${PYTHONPATH%%:*}" && export DISTQUANT_RAY="$RAY_ADDRESS"'
    return f"{enter} && {setting} && exec {run}"


@dataclass
class Job:
    client: Any
    id: str
    shown: int = 0  # how many characters of the log have been printed

    def start(self, line: str, package: Path) -> None:
        try:
            # The package is not sent as a working_dir: where two nodes share Ray's temporary
            # folder, the second would delete the running job's copy to unpack its own.
            self.client.submit_job(
                entrypoint=line, submission_id=self.id, runtime_env={"py_modules": [str(package)]}
            )
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The cluster did not confirm the job ({first_line(error)}). If "
                f"`{self._ray_job('status')}` doesn't find it, submit again."
            ) from None
        log.info(
            "Submitted %s. From anywhere, follow it with: %s", self.id, self._ray_job("logs -f")
        )

    def follow(self) -> int:
        """Show the log until the job ends, and return its exit code as a shell would."""
        info = self._wait()
        if info.driver_exit_code is None:
            if info.status == "STOPPED":
                log.warning("%s was stopped. Submit the same command to resume.", self.id)
                return 128 + signal.SIGTERM
            log.warning("Ray ended %s with no exit code: %s", self.id, info.message)
            return int(info.status != "SUCCEEDED")
        if (code := int(info.driver_exit_code)) < 0:
            log.warning("Signal %d killed %s. Submit the same command to resume.", -code, self.id)
            return 128 - code
        return code

    def stop(self) -> None:
        """Stop the job and wait for its end, so that the run folder is free for the next job."""
        log.info("Stopping %s. Submit the same command to resume.", self.id)
        try:
            self.client.stop_job(self.id)
        except (OSError, RuntimeError) as error:
            log.warning("That failed (%s). Try: %s", first_line(error), self._ray_job("stop"))
        else:
            self._wait()

    def _wait(self) -> Any:
        """Poll until the job ends. Ray's log stream would not survive a tunnel that drops."""
        lost_at = None
        while True:
            try:
                info, lost_at = self.client.get_job_info(self.id), None
            except (OSError, RuntimeError) as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    log.warning("Lost sight of the job (%s). Retrying.", first_line(error))
                if time.monotonic() - lost_at >= OUTAGE_SECONDS:
                    raise UserError(
                        f"No word of the job for {OUTAGE_SECONDS} s. It may still be running: "
                        f"see `{self._ray_job('logs -f')}`."
                    ) from None
            else:
                self._show_log()  # read after the status, so that an ended job's log is whole
                if info.status.is_terminal():
                    return info
            time.sleep(POLL_SECONDS)

    def _show_log(self) -> None:
        try:
            text = self.client.get_job_logs(self.id)
        except (OSError, RuntimeError):  # the log lies on the driver's node, which may be gone
            return
        sys.stdout.write(text[self.shown :])
        sys.stdout.flush()
        self.shown = max(self.shown, len(text))

    def _ray_job(self, verb: str) -> str:
        return f"ray job {verb} --address {shlex.quote(self.client.get_address())} {self.id}"
