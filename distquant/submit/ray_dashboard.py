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

REQUEST_SECONDS = (10, 120)  # to connect, and to answer

Login = tuple[str, str] | None


def split_login(address: str) -> tuple[str, Login]:
    """Take any `user:password@` out of an address, so that no message shows it."""
    scheme, login, place = re.findall(r"(\w+://)?(?:(.*)@)?(.*)", address.strip(), re.DOTALL)[0]
    user, _, password = login.partition(":")
    return scheme + place, (unquote(user), unquote(password)) if login else None


def dashboard_url(address: str) -> str:
    """The dashboard's URL, from HOST:PORT or from the URL of one of its pages."""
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


def _proxies(url: str, has_secret: bool) -> dict[str, str]:
    """Tell `requests` when to ignore `http_proxy`: a proxy can't reach our loopback, and it could
    read a token or password that travels in plain HTTP."""
    host = urlsplit(url).hostname or ""
    direct = f".{host}".endswith(".localhost") or (has_secret and url.startswith("http:"))
    with suppress(ValueError):
        direct |= ipaddress.ip_address(host).is_loopback
    return {"no_proxy": host} if direct else {}


def connect(url: str, login: Login) -> Any:
    head.check_token_file()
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
        raise head.wrong_token(url) from None
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise UserError(
            f"No Ray Jobs server answers at {url} ({first_line(error)}). Check that the cluster "
            "and any tunnel to it are up, and that this is the dashboard's port (usually 8265)."
        ) from None
    return client
