"""Retry the requests that a busy hub turns away, and show each wait.

huggingface_hub's own `http_backoff` is not enough. The library does not use it to ask for a data
set's details, and it sleeps for as long as the hub asks, even for an hour.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

from distquant.errors import UserError

logger = logging.getLogger(__name__)

MAX_RETRIES = 5
MAX_WAIT_SECONDS = 300  # The hub's rate limits last this long.
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)


@contextmanager
def retrying_requests(repo: str) -> Iterator[None]:
    """Retry every request to the hub within this context, and hide the libraries' own logs."""
    from huggingface_hub import get_session

    client: Any = get_session()
    with ExitStack() as undo:
        undo.callback(setattr, client, "send", client.send)
        client.send = partial(_send_with_retries, client.send, repo)

        for library in ("datasets", "huggingface_hub"):
            library_logger = logging.getLogger(library)
            undo.callback(setattr, library_logger, "handlers", library_logger.handlers)
            undo.callback(setattr, library_logger, "propagate", library_logger.propagate)
            undo.callback(library_logger.setLevel, library_logger.level)
            library_logger.handlers = [_WaitReporter()]
            library_logger.propagate = False
            library_logger.setLevel(logging.WARNING)
        yield


class _WaitReporter(logging.Handler):
    """A log handler that shows only the waits that the libraries make after a broken connection."""

    def emit(self, record: logging.LogRecord) -> None:
        wait = re.search(r"Retrying in ([\d.]+)", record.getMessage())
        if wait:
            logger.warning(f"The connection to the hub broke. Retrying in {wait[1]} s.")


def _send_with_retries(send: Any, repo: str, request: Any, **options: Any) -> Any:
    """Send a request until the hub is no longer busy, and return the response."""
    for attempt in count(1):
        response = send(request, **options)
        if response.status_code not in _BUSY_STATUSES:
            return response
        response.close()

        answer = f"The hub answered {response.status_code} for the data set {repo}"
        remedy = "Try again later, or pass a file with --data FILE."
        seconds = _requested_wait(response.headers) or 2 ** (attempt - 1)
        if attempt > MAX_RETRIES:
            raise UserError(f"{answer} {attempt} times. {remedy}")
        if seconds > MAX_WAIT_SECONDS:
            raise UserError(f"{answer} and asks to wait {seconds} s. {remedy}")
        logger.warning(f"{answer}. Retrying in {seconds} s ({attempt} of {MAX_RETRIES}).")
        time.sleep(seconds)


def _requested_wait(headers: Any) -> int | None:
    """Return the seconds that a response asks the client to wait, or None if it names none."""
    from huggingface_hub.utils import parse_ratelimit_headers

    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    rate_limit = parse_ratelimit_headers(headers)
    if rate_limit and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    return None
