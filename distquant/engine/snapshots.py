"""Snapshots: every micro-batch's hidden states after one stage, from which the ring can restart.

Snapshots are kept in series, one for each purpose: resuming calibration, the blocks' inputs for a
backward pass, and that pass's gradients.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from safetensors.torch import load_file

from distquant.base.paths import RESUMING, snapshot_file
from distquant.engine.devices import Copier
from distquant.engine.job import Context, StageProducts
from distquant.model.states import States
from distquant.quant.batches import Batch

_SLOW_DISK_BYTES_PER_SECOND = 200e6
# The default interval is this many times as long as a slow disk takes to write a snapshot, so that
# the disk is busy for 4% of the time.
_INTERVAL_IN_WRITE_TIMES = 25
_SHORTEST_DEFAULT_SECONDS = 30.0


class Schedule:
    """A timer that says when the next snapshot of a series is due."""

    def __init__(self, every: float | None, snapshot_bytes: int, series: str = RESUMING) -> None:
        """Take a snapshot `every` so many seconds, or by default as often as its size allows."""
        if every is None:
            seconds = _INTERVAL_IN_WRITE_TIMES * snapshot_bytes / _SLOW_DISK_BYTES_PER_SECOND
            every = max(_SHORTEST_DEFAULT_SECONDS, seconds)
        self.series = series
        self._interval = every
        self._last_time = time.monotonic()

    def due(self) -> bool:
        """Return whether the interval has passed. If it has, start the next one."""
        if time.monotonic() - self._last_time < self._interval:
            return False
        self._last_time = time.monotonic()
        return True


def saved_states(context: Context, position: int, series: str) -> Iterator[States]:
    """Yield each micro-batch's states, on the device, from the snapshot after stage `position`.

    A thread reads the next file into pinned memory meanwhile, so the device waits for neither the
    disk nor the copy. The read past the last file fails, but nobody asks for its result.
    """
    copier = Copier(context.runner.device)

    def read(number: int) -> States:
        saved = load_file(context.folder / snapshot_file(position, number, series))
        return {key: copier.copy_for_upload(tensor) for key, tensor in saved.items()}

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read, 0)
        for next_number in count(1):
            states = reading.result()
            reading = thread.submit(read, next_number)
            yield {key: copier.to_device(tensor) for key, tensor in states.items()}


class RestoreStage:
    """A stage that replays the outputs in a snapshot, in place of the stage that computed them."""

    def __init__(self, context: Context, position: int, series: str = RESUMING) -> None:
        self._outputs = saved_states(context, position, series)

    def step(self, batch: Batch, states: None) -> States:
        return next(self._outputs)

    def finish(self) -> StageProducts:
        return StageProducts()
