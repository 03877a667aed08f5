"""A lock in object storage, which lets one job at a time write under a URL.

The lock is the newest of the numbered objects under `.locks`. A job takes it by creating the next
number, which the store lets only one job do. The holder then rewrites the object with a new
heartbeat every few seconds. Two machines' clocks are never compared: a lock is dead if we have
watched its heartbeat stand still.
"""

import json
import logging
import threading
import time
import uuid
from contextlib import suppress

from distquant.base.paths import URL_LOCKS
from distquant.base.remote.bucket import Bucket
from distquant.errors import UserError

log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
DEAD_SECONDS = 60.0
_POLLS_PER_BEAT = 5


class Lease:
    """One job's claim on the lock of a URL."""

    def __init__(self, url: str) -> None:
        """Wait until the URL's lock is free or dead, and refuse if a live job holds it."""
        # A heartbeat that queued behind large uploads would look like a dead job's.
        self._bucket = Bucket(url, shares_connections=False)
        self._released = threading.Event()
        self._write_lock = threading.Lock()

        self._number, first_heartbeat = self._read_newest_lock()
        if first_heartbeat:
            log.info("%s is locked. Waiting up to %d s to see if its job lives", url, DEAD_SECONDS)
        heartbeat = first_heartbeat
        deadline = time.monotonic() + DEAD_SECONDS
        while heartbeat and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / _POLLS_PER_BEAT)
            self._number, heartbeat = self._read_newest_lock()
            if heartbeat and heartbeat != first_heartbeat:
                raise self._in_use_error()

    def take(self) -> None:
        """Take the lock and start its heartbeat, or refuse if another job was quicker."""
        self._number += 1
        if not self._write_heartbeat(mode="create"):
            raise self._in_use_error()
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def check(self) -> None:
        """Refuse to go on if another job has taken the lock.

        Call this before each change at the URL, since a job that stalls for long loses its lock.
        """
        if max(self._lock_numbers(), default=None) != self._number:
            raise UserError(f"Another job has taken over {self._bucket.url}, so this one stops.")

    def release(self) -> None:
        """Mark the lock as free, and delete the older lock objects."""
        self._released.set()
        self._write_heartbeat()
        # The newest object stays, so that numbers only grow, unless there is nothing to guard.
        first_kept = self._number if self._bucket.contents() else self._number + 1
        for number in self._lock_numbers():
            if number < first_kept:
                self._bucket.delete(_lock_name(number))

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # If the store can't be reached, the job's next upload reports that.
            with suppress(UserError):
                self._write_heartbeat()

    def _write_heartbeat(self, mode: str = "overwrite") -> bool:
        """Write a new heartbeat, or false once released. Return whether the store took it."""
        with self._write_lock:
            heartbeat = False if self._released.is_set() else uuid.uuid4().hex
            content = json.dumps({"held": heartbeat}).encode()
            return self._bucket.write(_lock_name(self._number), content, mode)

    def _lock_numbers(self) -> list[int]:
        """Return the numbers of the URL's lock objects, in ascending order."""
        names = [name.removeprefix(f"{URL_LOCKS}/") for name in self._bucket.listing(URL_LOCKS)]
        return sorted(int(name) for name in names if name.isdecimal())

    def _read_newest_lock(self) -> tuple[int, str | None]:
        """Return the newest lock's number (0 if there is none), and its heartbeat if it is held."""
        number = max(self._lock_numbers(), default=0)
        if number == 0:
            return 0, None
        content = self._bucket.read(_lock_name(number))
        if not content:
            return number, None
        return number, json.loads(content).get("held") or None

    def _in_use_error(self) -> UserError:
        return UserError(f"Another job is using {self._bucket.url}. Wait, or use another --out.")


def _lock_name(number: int) -> str:
    return f"{URL_LOCKS}/{number:06}"
