"""Run a command on a Ray cluster, through the Jobs API. Importing this does not import Ray."""

import argparse
import ipaddress
import logging
import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import distquant
from distquant.cluster import head
from distquant.config.arguments import build_parser
from distquant.config.options import path, spelling
from distquant.errors import UserError, first_line

log = logging.getLogger(__name__)

PACKAGE = "distquant"
SHIPPED_CONFIG = f"{PACKAGE}/job.yaml"
POLL_SECONDS = 1
REQUEST_SECONDS = (10, 120)  # to connect, and to answer
OUTAGE_SECONDS = 300

Login = tuple[str, str] | None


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
    with tempfile.TemporaryDirectory(prefix="dq-job-") as folder:
        line = entrypoint(options.python, pack(command, Path(folder)))
        # The id is ours, so that even a job whose submission was interrupted can be stopped.
        job = Job(_connect(url, login), f"distquant-{secrets.token_hex(6)}")
        try:
            job.start(line, Path(folder, PACKAGE))
            if options.no_wait:
                print(job.id)
                return 0
            return job.follow()
        except KeyboardInterrupt:
            job.stop()
            raise


def split_login(address: str) -> tuple[str, Login]:
    """The address alone, which is all that messages show, and any `user:password@` from it."""
    scheme, login, place = re.findall(r"(\w+://)?(?:(.*)@)?(.*)", address.strip(), re.DOTALL)[0]
    user, _, password = login.partition(":")
    return scheme + place, (unquote(user), unquote(password)) if login else None


def dashboard_url(address: str) -> str:
    """Also takes HOST:PORT, and a page's URL as copied from the browser."""
    address = address.strip()
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"http://{address}")
        complete = parts.port or "://" in address
        if parts.scheme in ("http", "https") and parts.hostname and complete:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    raise UserError(
        f"--address can't be {address!r}. Give the URL of the cluster's dashboard, such as "
        "http://localhost:8265."
    )


def check_paths(config: Any) -> None:
    """A job starts in a temporary folder on the head, which holds only what `pack` put there."""
    for name, label, given in _paths(config):
        if not given or Path(given).is_absolute() or _is_on_the_hub(name, given):
            continue
        fate = "would vanish with" if name in ("out", "cache_dir") else "won't be in"
        raise UserError(
            f"{label} is the relative path {given}, which {fate} the job's temporary folder. Give "
            "an absolute path, as the cluster's head sees it."
        )


def _paths(config: Any, section: str = "") -> Iterator[tuple[str, str, str | None]]:
    """The option, how the user wrote it, and its value. A sweep has more in its sections."""
    grid = getattr(config, "grid", {})
    for spec in fields(config):
        name, value = spec.name, getattr(config, spec.name)
        if is_dataclass(value):
            yield from _paths(value, name)
        elif spec.metadata["parse"] is path or name == "data":
            place = "grid" if name in grid else section
            label = f"`{name}` in `{place}`" if place else spelling(spec)
            for each in grid.get(name, [value]):
                names = [source.data for source in each] if isinstance(each, tuple) else [each]
                yield from ((name, label, given) for given in names)


def _is_on_the_hub(option: str, name: str) -> bool:
    if option == "data":
        from distquant.data import is_local

        return not is_local(name)
    if option not in ("model", "source") or os.path.lexists(name):
        return False
    from huggingface_hub.utils import validate_repo_id

    with suppress(ValueError):
        validate_repo_id(name)
        return True
    return False


def pack(command: list[str], folder: Path) -> list[str]:
    """Put this very distquant and the config file in `folder`. Returns the command to run there."""
    ours = Path(distquant.__file__).parent
    shutil.copytree(ours, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    if not (file := getattr(build_parser().parse_args(command), "config", None)):
        return command
    if not Path(file).is_file():
        raise UserError(f"The config {file} is a pipe, and can't be sent. Save it in a file.")
    shutil.copyfile(file, folder / SHIPPED_CONFIG)
    end = command.index("--") if "--" in command else len(command)
    return [*command[:end], "--config", SHIPPED_CONFIG, *command[end:]]  # the last one counts


def entrypoint(python: str, command: list[str]) -> str:
    """A shell line. Anyone with access to the dashboard can read it, so it holds no secret."""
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


def _proxies(url: str, has_secret: bool) -> dict[str, str]:
    """For `requests`, which otherwise follows `http_proxy` everywhere. A proxy can't reach our
    loopback, and would read a token or password that travels in plain HTTP."""
    host = urlsplit(url).hostname or ""
    direct = f".{host}".endswith(".localhost") or (has_secret and url.startswith("http:"))
    with suppress(ValueError):
        direct |= ipaddress.ip_address(host).is_loopback
    return {"no_proxy": host} if direct else {}


def _connect(url: str, login: Login) -> Any:
    head.check_token_file()
    import ray
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *args: Any, **options: Any) -> Any:
            proxies = _proxies(url, has_secret=bool(login or self._headers))
            options |= {"auth": login, "proxies": proxies, "timeout": REQUEST_SECONDS}
            return super()._do_request(*args, **options)

    for chatty in "ray", "ray.dashboard.modules.dashboard_sdk":
        logging.getLogger(chatty).setLevel(logging.WARNING)
    try:
        # Ray prefers this variable, and then RAY_ADDRESS, to the address that it is given.
        with patch.dict(os.environ, RAY_API_SERVER_ADDRESS=url):
            client = Client(url)
    except AuthenticationError:
        raise UserError(
            f"The token for the Ray cluster at {url} is missing or wrong. Run "
            "`ray get-auth-token` on its head, save the token in a file and name that file in "
            "RAY_AUTH_TOKEN_PATH. For a cluster without tokens, set RAY_AUTH_MODE=disabled."
        ) from None
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise UserError(
            f"No Ray Jobs server answers at {url} ({first_line(error)}). Check that the cluster "
            "and any tunnel to it are up, and that this is the dashboard's port (usually 8265)."
        ) from None
    if client._server_ray_version.split(".")[:2] != ray.__version__.split(".")[:2]:
        raise UserError(
            f"The cluster runs Ray {client._server_ray_version}, and this distquant needs Ray "
            f"{ray.__version__}. Start the cluster from an environment with this distquant in it."
        )
    return client


@dataclass
class Job:
    client: Any
    id: str
    shown: int = 0  # characters of the log

    def start(self, line: str, package: Path) -> None:
        try:
            # Not as a working_dir: where two nodes share Ray's temporary folder, the second
            # deletes that and unpacks it again, under the running job.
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
        """Wait for the end too, so that the run folder is free for the next job."""
        log.info("Stopping %s. Submit the same command to resume.", self.id)
        try:
            self.client.stop_job(self.id)
        except (OSError, RuntimeError) as error:
            log.warning("That failed (%s). Try: %s", first_line(error), self._ray_job("stop"))
        else:
            self._wait()

    def _wait(self) -> Any:
        """Polling, unlike Ray's log stream, outlives a tunnel that drops and comes back."""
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
                self._show_log()  # after the status, so that an ended job's log is whole
                if info.status.is_terminal():
                    return info
            time.sleep(POLL_SECONDS)

    def _show_log(self) -> None:
        try:
            text = self.client.get_job_logs(self.id)
        except (OSError, RuntimeError):  # it lies on the driver's node, which may be gone
            return
        sys.stdout.write(text[self.shown :])
        sys.stdout.flush()
        self.shown = max(self.shown, len(text))

    def _ray_job(self, verb: str) -> str:
        return f"ray job {verb} --address {shlex.quote(self.client.get_address())} {self.id}"
