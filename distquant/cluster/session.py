"""Start a private Ray, or join an existing one. Importing this module does not import Ray.

Ray has no public switch for much of this, so some of its internals are patched while it starts.
A patch fails if its target is gone, so a changed Ray stops the run before anything listens.
"""

import functools
import importlib
import inspect
import logging
import os
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from distquant.cluster.head import CONNECT_SECONDS, SHORT_TIMEOUTS, find_head
from distquant.cluster.janitor import swept_up
from distquant.errors import UserError

NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off://"}
# Despite its name this works on Linux. Ray then listens on loopback, and doesn't look for its
# own address by opening a socket to a public DNS server.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A Ray that we start follows these of the user's RAY_ variables. The others describe some other
# cluster: its address, token, Redis or job.
KEPT_SETTINGS = ("RAY_memory_", "RAY_worker_register_timeout_seconds")


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Run a Ray of our own that stays on this machine and leaves nothing behind."""
    variables = new_cluster_environment(os.environ) | LOOPBACK_ONLY
    variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with ray_settings(variables), swept_up() as (folder, spills, mark), _connection():
        with environment(os.environ | mark), without_side_services():
            _init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_spilling_directory=spills,
                _temp_dir=folder,
            )
        yield


@contextmanager
def existing_ray(address: str) -> Iterator[None]:
    """Join the cluster whose head is at `address`, HOST:PORT or `auto`, and leave it running."""
    with ray_settings(os.environ | NO_USAGE_STATS | SHORT_TIMEOUTS), _connection():
        _join(find_head(address))
        yield


def new_cluster_environment(inherited: Mapping[str, str], *also_kept: str) -> dict[str, str]:
    """The variables for a Ray that we start: it asks for a token, and reports no usage."""
    variables = {
        name: value
        for name, value in inherited.items()
        if not name.startswith("RAY_") or name.startswith(KEPT_SETTINGS + also_kept)
    }
    # Ray would lower its workers' priority, and beside any other load they would then starve.
    variables["RAY_worker_niceness"] = "0"
    # A worker hangs up on a driver that is suspended for half a minute, and its calls are lost.
    variables["RAY_grpc_keepalive_timeout_ms"] = str(3600 * 1000)
    return variables | NO_USAGE_STATS | {"RAY_AUTH_MODE": "token"}


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Replace os.environ. patch.dict would empty it for a moment, while Ray's threads read it."""

    def become(target: dict[str, str]) -> None:
        for name in os.environ.keys() - target.keys():
            del os.environ[name]
        os.environ.update(target.items() - os.environ.items())

    before = dict(os.environ)
    become(variables)
    try:
        yield
    finally:
        become(before)


@contextmanager
def ray_settings(variables: dict[str, str]) -> Iterator[None]:
    """Make Ray follow this environment, whether or not it is imported yet."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise UserError(
            "This process is already connected to a Ray cluster, and distquant makes its own "
            "connection. Call ray.shutdown() first, or run distquant in another process."
        )
    try:
        with (
            environment(variables),
            # Ray sets these constants when it is imported. Turning off the first makes loopback
            # this machine's address; a driver that joins a cluster still takes its node's.
            # With the second on, Ray would copy the working folder and install packages whenever
            # distquant is started by `uv run`.
            patch.multiple(
                "ray._private.ray_constants",
                ENABLE_RAY_CLUSTER=False,
                RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
            ),
        ):
            _reload_settings()
            yield
    finally:
        _reload_settings()


def _reload_settings() -> None:
    """Ray's C++ half caches its settings and the token for the life of the process."""
    native = importlib.import_module("ray._raylet")
    native.Config.initialize("")
    native.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def without_side_services() -> Iterator[None]:
    """Have Ray start only the services that tasks and actors need. It then starts much faster."""
    with (
        patch.multiple(
            "ray._private.node.Node",
            # The dashboard starts even when it is not included, and queries cloud metadata.
            start_api_server=lambda *_, **__: None,
            start_monitor=lambda _: None,
            start_log_monitor=lambda _: None,
        ),
        # Told that its packages are missing, the node's agent serves no metrics and no HTTP.
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
        # On a machine with TPUs, Ray would ask Google's metadata server about them.
        patch(
            "ray._private.accelerators.TPUAcceleratorManager.get_current_node_num_accelerators",
            lambda: 0,
        ),
    ):
        yield


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray replaces SIGTERM's handler when it connects, and resets it when it disconnects."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _connection() -> Iterator[None]:
    """Send Ray's notices to the debug log during this block, and disconnect from Ray after it."""
    import ray

    def log_notice(notice: dict[str, Any], **_: Any) -> None:
        logging.getLogger(__name__).debug("Ray: %s", "\n".join(notice["lines"]))

    # Ray prints notices, such as a worker's death, on standard output, where our results go.
    with patch("ray._private.worker.print_to_stdstream", log_notice):
        try:
            yield
        finally:
            with _keeping_sigterm_handler():
                ray.shutdown(**_if_taken(ray.shutdown, wait_for_processes=True))


def _if_taken(function: Any, **options: Any) -> dict[str, Any]:
    """Those of these conveniences that this version of Ray has."""
    taken = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in taken}


def _init(address: str, **options: Any) -> None:
    import ray

    with _keeping_sigterm_handler(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def _join(address: str) -> None:
    from ray._private import services

    find_node = services.get_node_to_connect_for_driver
    find_node = functools.partial(
        find_node, **_if_taken(find_node, timeout_seconds=CONNECT_SECONDS)
    )
    try:
        with patch.object(services, "get_node_to_connect_for_driver", find_node):
            _init(address)
    except ConnectionError as error:
        if "No node info found" not in str(error.__cause__):
            raise
        raise UserError(
            f"This machine is not a node of the Ray cluster at {address}. Run distquant on one "
            "of its nodes, or send the command there with `distquant submit ray`."
        ) from None
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        raise UserError(f"{error}Install distquant with the cluster's Ray and Python.") from None
