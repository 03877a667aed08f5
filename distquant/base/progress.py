"""Progress on standard error: a bar on a terminal, plain lines in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

LOG_EVERY_SECONDS = 10


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of `total` steps."""
    if not sys.stderr.isatty():
        yield _Lines(label, total).advance
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # A block of a large model takes longer than rich's default 30 s of history.
    with bars.Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


class _Lines:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._printed = time.monotonic()
        self._print("")

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        elapsed = now - self._started
        if self._done == self._total:
            self._print(f" in {elapsed:.1f} s")
        elif now - self._printed >= LOG_EVERY_SECONDS:
            self._printed = now
            left = timedelta(seconds=round(elapsed / self._done * (self._total - self._done)))
            self._print(f", {left} left")

    def _print(self, ending: str) -> None:
        print(f"{self._label}: {self._done}/{self._total}{ending}", file=sys.stderr, flush=True)
