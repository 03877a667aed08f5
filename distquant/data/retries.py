"""Waiting for a hub that is busy, and saying so."""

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

RETRIES = 5
MAX_WAIT = 300  # seconds, which is how long the hub's rate limits last
_BUSY = (408, 429, 500, 502, 503, 504)


@contextmanager
def patient_hub(repo: str) -> Iterator[None]:
    """Retry every request. The libraries retry only some, and give up on a data set's details."""
    from huggingface_hub import get_session

    client: Any = get_session()
    with ExitStack() as undo:
        undo.callback(setattr, client, "send", client.send)
        client.send = partial(_send, client.send, repo)
        for library in map(logging.getLogger, ("datasets", "huggingface_hub")):
            for name, value in {"handlers": [_Waits()], "propagate": False}.items():
                undo.callback(setattr, library, name, getattr(library, name))
                setattr(library, name, value)
            undo.callback(library.setLevel, library.level)
            library.setLevel(logging.WARNING)
        yield


class _Waits(logging.Handler):
    """Of the libraries' logs, shows only that they wait, as they do when a connection breaks."""

    def emit(self, record: logging.LogRecord) -> None:
        if wait := re.search(r"Retrying in ([\d.]+)", record.getMessage()):
            logger.warning(f"The connection to the hub broke. Retrying in {wait[1]} s.")


def _send(send: Any, repo: str, request: Any, **options: Any) -> Any:
    for retry in count(1):
        response = send(request, **options)
        if response.status_code not in _BUSY:
            return response
        response.close()
        answer = f"The hub answered {response.status_code} for the data set {repo}"
        wait = _asked_wait(response.headers) or 2 ** (retry - 1)
        if retry > RETRIES or wait > MAX_WAIT:
            cause = f"{retry} times" if retry > RETRIES else f"and asks to wait {wait} s"
            raise UserError(f"{answer} {cause}. Try again later, or pass a file with --data FILE.")
        logger.warning(f"{answer}. Retrying in {wait} s ({retry} of {RETRIES}).")
        time.sleep(wait)


def _asked_wait(headers: Any) -> int | None:
    seconds = re.fullmatch(r"\s*(\d+)\s*", headers.get("Retry-After", ""))
    until_reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(found[1]) if (found := seconds or until_reset) else None
