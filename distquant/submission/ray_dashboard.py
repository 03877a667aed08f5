"""Connect to a Ray cluster's Jobs API, which its dashboard serves."""

import ipaddress
import logging
import os
import re
from contextlib import suppress
from typing import Any
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from distquant.cluster import head
from distquant.errors import UserError, first_line

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 120

Login = tuple[str, str] | None  # A user name and a password.


def split_login(address: str) -> tuple[str, Login]:
    """Return an address without any `user:password@`, which no message may show, and that login."""
    pattern = r"(\w+://)?(?:(.*)@)?(.*)"
    scheme, login, location = re.findall(pattern, address.strip(), re.DOTALL)[0]
    if not login:
        return scheme + location, None
    user, _, password = login.partition(":")
    return scheme + location, (unquote(user), unquote(password))


def dashboard_url(address: str) -> str:
    """Return the dashboard's URL, given its HOST:PORT or the URL of one of its pages."""
    address = address.strip()
    has_scheme = "://" in address
    with suppress(ValueError):
        parts = urlsplit(address if has_scheme else f"http://{address}")
        # Reading the port first also checks that it is a number.
        is_complete = parts.port or has_scheme
        if parts.scheme in ("http", "https") and parts.hostname and is_complete:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    raise UserError(
        f"--address can't be {address!r}. Give the URL of the cluster's dashboard, such as "
        "http://localhost:8265."
    )


def connect(url: str, login: Login) -> Any:
    """Return Ray's `JobSubmissionClient` for the dashboard at `url`, once that has answered."""
    head.check_token_file()
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        """Ray's client, with our login, proxy rule and timeouts on every request."""

        def _do_request(self, *args: Any, **options: Any) -> Any:
            has_secret = bool(login or self._headers)
            options["auth"] = login
            options["proxies"] = _proxy_settings(url, has_secret)
            options["timeout"] = (_CONNECT_SECONDS, _ANSWER_SECONDS)
            return super()._do_request(*args, **options)

    for logger_name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    try:
        # Ray prefers this variable, and then RAY_ADDRESS, to the address that it is given.
        with patch.dict(os.environ, RAY_API_SERVER_ADDRESS=url):
            return Client(url)
    except AuthenticationError:
        raise head.wrong_token(url) from None
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise UserError(
            f"No Ray Jobs server answers at {url} ({first_line(error)}). Check that the cluster "
            "and any tunnel to it are up, and that this is the dashboard's port (usually 8265)."
        ) from None


def _proxy_settings(url: str, has_secret: bool) -> dict[str, str]:
    """Return the `proxies` argument of `requests`, which says when to ignore `http_proxy`.

    A proxy can't reach our loopback, and it could read a token or password in plain HTTP.
    """
    host = urlsplit(url).hostname or ""
    would_show_secret = has_secret and url.startswith("http:")
    if would_show_secret or _is_loopback(host):
        return {"no_proxy": host}
    return {}


def _is_loopback(host: str) -> bool:
    if host == "localhost" or host.endswith(".localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
