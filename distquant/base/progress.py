"""Progress on standard error: a bar on a terminal, and plain lines in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

LOG_EVERY_SECONDS = 10
# A block of a large model takes longer than the 30 s from which rich estimates speed by default.
_SPEED_HISTORY_SECONDS = 3600


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show the progress of `total` steps, and yield the function to call after each step."""
    if not sys.stderr.isatty():
        yield _ProgressLines(label, total).advance
        return

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        speed_estimate_period=_SPEED_HISTORY_SECONDS,
    )
    with display:
        task = display.add_task(label, total=total)
        yield lambda: display.advance(task)


class _ProgressLines:
    """Progress for a log file: a line at the start, one now and then, and one at the end."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._started_at = time.monotonic()
        self._printed_at = self._started_at
        self._print("")

    def advance(self) -> None:
        """Count one step, and print a line if it is the last or if one is due."""
        self._done += 1
        now = time.monotonic()
        elapsed = now - self._started_at
        if self._done == self._total:
            self._print(f" in {elapsed:.1f} s")
        elif now - self._printed_at >= LOG_EVERY_SECONDS:
            self._printed_at = now
            seconds_left = elapsed / self._done * (self._total - self._done)
            self._print(f", {timedelta(seconds=round(seconds_left))} left")

    def _print(self, ending: str) -> None:
        print(f"{self._label}: {self._done}/{self._total}{ending}", file=sys.stderr, flush=True)
