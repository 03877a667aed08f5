"""One writer for each prefix.

The newest of the numbered objects under `.locks` is the lock, and a job takes it by creating the
next, which the store lets only one job do. Its holder rewrites it every few seconds. We never
compare two machines' clocks: a lock is dead if we have watched it stand still.
"""

import json
import logging
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from distquant.base.paths import URL_LOCKS
from distquant.base.remote.bucket import Bucket
from distquant.errors import UserError

log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
DEAD_SECONDS = 60.0


class Lease:
    def __init__(self, url: str) -> None:
        """Waits until no job is writing there, or refuses."""
        # A heartbeat that queued behind large uploads would look like a dead job's.
        self._bucket = Bucket(url, shares_connections=False)
        self._ended = threading.Event()
        self._writing = threading.Lock()
        self._number, first = self._newest()
        if first.get("held"):
            log.info("%s is locked. Waiting up to %d s to see if its job lives", url, DEAD_SECONDS)
        state = first
        deadline = time.monotonic() + DEAD_SECONDS
        while state.get("held") and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 5)
            self._number, state = self._newest()
            if state.get("held") and state != first:
                raise self._taken()

    def take(self) -> None:
        self._number += 1
        if not self._write(held=True, mode="create"):
            raise self._taken()
        threading.Thread(target=self._beat, daemon=True).start()

    def check(self) -> None:
        """Call this before each change, since a job that stalls for long loses its lock."""
        if self._numbers()[-1:] != [self._number]:
            raise UserError(f"Another job has taken over {self._bucket.url}, so this one stops.")

    def release(self) -> None:
        self._ended.set()
        self._write(held=False)
        # The newest stays, so that numbers only grow, unless there is nothing to guard.
        first_kept = self._number if self._bucket.contents() else self._number + 1
        for number in self._numbers():
            if number < first_kept:
                self._bucket.delete(_name(number))

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with suppress(UserError):  # the job's next upload says so
                self._write(held=True)

    def _write(self, held: bool, mode: str = "overwrite") -> bool:
        with self._writing:
            held = held and not self._ended.is_set()
            state = {"held": held and uuid.uuid4().hex}
            return self._bucket.write(_name(self._number), json.dumps(state).encode(), mode)

    def _numbers(self) -> list[int]:
        names = (name.removeprefix(f"{URL_LOCKS}/") for name in self._bucket.listing(URL_LOCKS))
        return sorted(int(name) for name in names if name.isdecimal())

    def _newest(self) -> tuple[int, dict[str, Any]]:
        number = max(self._numbers(), default=0)
        return number, json.loads((number and self._bucket.read(_name(number))) or "{}")

    def _taken(self) -> UserError:
        return UserError(f"Another job is using {self._bucket.url}. Wait, or use another --out.")


def _name(number: int) -> str:
    return f"{URL_LOCKS}/{number:06}"
