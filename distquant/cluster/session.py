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
from distquant.cluster.janitor import ray_cleanup
from distquant.errors import UserError

NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off://"}
# Despite its name this works on Linux. Ray then listens on loopback, and doesn't look for its
# own address by opening a socket to a public DNS server.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A Ray that we start follows these of the user's RAY_ variables. The others describe some other
# cluster: its address, token, Redis or job.
KEPT_SETTINGS = ("RAY_memory_", "RAY_worker_register_timeout_seconds")
_KEEPALIVE_MILLISECONDS = 3600 * 1000


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Run a Ray of our own that stays on this machine and leaves nothing behind."""
    variables = new_cluster_environment(os.environ) | LOOPBACK_ONLY
    variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with ray_settings(variables), ray_cleanup() as (folder, spill_folder, marks), _connection():
        with environment(os.environ | marks), without_side_services():
            _init_ray(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_spilling_directory=spill_folder,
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
    """Return the environment for a Ray that we start, which needs a token and reports no usage.

    Of the `inherited` RAY_ variables, it has only `KEPT_SETTINGS` and those that are `also_kept`.
    """
    variables = {
        name: value
        for name, value in inherited.items()
        if not name.startswith("RAY_") or name.startswith(KEPT_SETTINGS + also_kept)
    }
    # Ray would lower its workers' priority, and beside any other load they would then starve.
    variables["RAY_worker_niceness"] = "0"
    # A worker hangs up on a driver that is suspended for half a minute, and its calls are lost.
    variables["RAY_grpc_keepalive_timeout_ms"] = str(_KEEPALIVE_MILLISECONDS)
    return variables | NO_USAGE_STATS | {"RAY_AUTH_MODE": "token"}


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Replace os.environ with `variables` for the length of a `with` block.

    mock's patch.dict would empty it for a moment, while Ray's threads are reading it.
    """

    def switch_to(target: dict[str, str]) -> None:
        for name in os.environ.keys() - target.keys():
            del os.environ[name]
        os.environ.update(target.items() - os.environ.items())

    before = dict(os.environ)
    switch_to(variables)
    try:
        yield
    finally:
        switch_to(before)


@contextmanager
def ray_settings(variables: dict[str, str]) -> Iterator[None]:
    """Make Ray follow this environment within a `with` block, even if it is already imported."""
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
    """Make Ray's C++ half read its settings and token again, which it otherwise reads only once."""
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
    """Restore SIGTERM's handler afterwards. Ray changes it when it connects or disconnects."""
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
                ray.shutdown(**_supported_options(ray.shutdown, wait_for_processes=True))


def _supported_options(function: Any, **options: Any) -> dict[str, Any]:
    """Return those keyword `options` that `function` accepts in the installed version of Ray."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init` quietly, and keep our own handler for SIGTERM."""
    import ray

    with _keeping_sigterm_handler(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def _join(address: str) -> None:
    """Connect to a running cluster. Refuse if this is not one of its nodes, or versions differ."""
    from ray._private import services

    # On a machine that is not a node, Ray would go on looking for one much longer.
    find_node = services.get_node_to_connect_for_driver
    short_timeout = _supported_options(find_node, timeout_seconds=CONNECT_SECONDS)
    find_node_quickly = functools.partial(find_node, **short_timeout)
    try:
        with patch.object(services, "get_node_to_connect_for_driver", find_node_quickly):
            _init_ray(address)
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
