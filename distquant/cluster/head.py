"""Check a Ray cluster's address and token first: given wrong ones, Ray retries for minutes."""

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
    """The HOST:PORT of the head that `address` names, once it has accepted our token."""
    address = address.strip()
    if address == "auto":
        address = _local_head()
    _check_reachable(address)
    check_token_file()
    _shake_hands(address)
    return address


def _local_head() -> str:
    from ray._private.services import get_ray_address_from_environment

    try:
        return get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise UserError(
            "--ray auto found no Ray cluster on this machine. Start one, or leave out --ray to "
            "use a private one."
        ) from None


def _check_reachable(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"{address} is the URL of a Ray dashboard or client server. On a node of the cluster, "
            "give --ray the head's HOST:PORT (usually port 6379). From another machine, use "
            "`distquant submit ray` with the dashboard's URL."
        )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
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
    """Ray would abort the whole process if the token's file were missing or empty."""
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    with suppress(OSError):
        if not path or Path(path).read_bytes().strip():
            return
    raise UserError(
        f"RAY_AUTH_TOKEN_PATH names {path}, which can't be read or holds no token. Point it to "
        "a copy of the cluster's token."
    )


def wrong_token(address: str) -> UserError:
    return UserError(
        f"The token for the Ray cluster at {address} is missing or wrong. Run "
        "`ray get-auth-token` on its head, save the token in a file and name that file in "
        "RAY_AUTH_TOKEN_PATH. For a cluster without tokens, set RAY_AUTH_MODE=disabled."
    )


def _shake_hands(address: str) -> None:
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
    """Until Ray is connected, its C++ half logs straight to standard error."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
