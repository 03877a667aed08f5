"""Check a Ray cluster's address and token before joining it.

Given wrong ones, Ray itself would retry for minutes.
"""

import importlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from distquant.errors import UserError, first_line

CONNECT_SECONDS = 5
# Connecting to a server that isn't Ray takes twice the first of these timeouts, plus the second.
SHORT_TIMEOUTS = {
    "RAY_gcs_rpc_server_connect_timeout_s": "2",
    "RAY_py_gcs_connect_timeout_s": str(CONNECT_SECONDS),
}


def find_head(address: str) -> str:
    """Return the HOST:PORT of the head that `address` names, once it has accepted our token."""
    address = address.strip()
    if address == "auto":
        address = _local_head()
    _check_reachable(address)
    check_token_file()
    _check_token_is_accepted(address)
    return address


def _local_head() -> str:
    """Return the address of the Ray cluster that runs on this machine."""
    from ray._private.services import get_ray_address_from_environment

    try:
        return get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise UserError(
            "--ray auto found no Ray cluster on this machine. Start one, or leave out --ray to "
            "use a private one."
        ) from None


def _check_reachable(address: str) -> None:
    """Refuse an address that is not a HOST:PORT, or at which nothing accepts a connection."""
    if "://" in address:
        raise UserError(
            f"{address} is the URL of a Ray dashboard or client server. On a node of the cluster, "
            "give --ray the head's HOST:PORT (usually port 6379). From another machine, use "
            "`distquant submit ray` with the dashboard's URL."
        )

    try:
        parts = urlsplit(f"//{address}")
        host = parts.hostname
        port = parts.port
    except ValueError:
        host = None
        port = None
    if not host or not port:
        raise UserError(
            f"{address!r} is not a Ray address. Give --ray the head's HOST:PORT (usually port "
            "6379), or `auto` for the cluster that runs on this machine."
        )

    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Nothing answers at {address} ({first_line(error)}). Check the address and that the "
            "Ray cluster is running, or leave out --ray to use a private one."
        ) from None


def check_token_file() -> None:
    """Refuse a token file that is missing or empty, since Ray would abort the process on it."""
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    with suppress(OSError):
        if not path or Path(path).read_bytes().strip():
            return
    raise UserError(
        f"RAY_AUTH_TOKEN_PATH names {path}, which can't be read or holds no token. Point it to "
        "a copy of the cluster's token."
    )


def wrong_token(address: str) -> UserError:
    """Return the error for a cluster that has rejected our token."""
    return UserError(
        f"The token for the Ray cluster at {address} is missing or wrong. Run "
        "`ray get-auth-token` on its head, save the token in a file and name that file in "
        "RAY_AUTH_TOKEN_PATH. For a cluster without tokens, set RAY_AUTH_MODE=disabled."
    )


def _check_token_is_accepted(address: str) -> None:
    """Connect to the head once. Refuse a server that rejects our token, or is not Ray's head."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray.exceptions import AuthenticationError, RayError

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        with _without_native_warnings():
            importlib.import_module("ray._raylet").GcsClient(address=address)
    except AuthenticationError:
        raise wrong_token(address) from None
    except RayError:
        raise UserError(
            f"What answers at {address} is not the head of a Ray cluster. Give --ray the head's "
            "own port (usually 6379), not the dashboard's."
        ) from None


@contextmanager
def _without_native_warnings() -> Iterator[None]:
    """Silence standard error, to which Ray's C++ half logs directly until Ray is connected."""
    saved_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
