"""A snapshot is every micro-batch's hidden states after one stage. The ring can restart there."""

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

_SLOW_DISK = 200e6  # bytes a second
_SHORTEST_INTERVAL = 30.0


class Schedule:
    """Says when a snapshot is due. By default, even a slow disk is busy for 4% of the time."""

    def __init__(self, every: float | None, snapshot_bytes: int, series: str = RESUMING) -> None:
        self.series = series
        default = max(_SHORTEST_INTERVAL, 25 * snapshot_bytes / _SLOW_DISK)
        self._every = default if every is None else every
        self._last = time.monotonic()

    def due(self) -> bool:
        if time.monotonic() - self._last < self._every:
            return False
        self._last = time.monotonic()
        return True


def saved_states(context: Context, position: int, series: str) -> Iterator[States]:
    """Yield each micro-batch's states in turn, on the device.

    A thread reads the next file into pinned memory meanwhile, so the device waits for neither the
    disk nor the copy. The read past the last file fails, and nobody asks for its result.
    """
    copier = Copier(context.runner.device)

    def read(number: int) -> States:
        saved = load_file(context.folder / snapshot_file(position, number, series))
        return {key: copier.staged(tensor) for key, tensor in saved.items()}

    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(read, 0)
        for following in count(1):
            states = reading.result()
            reading = reader.submit(read, following)
            yield {key: copier.to_device(tensor) for key, tensor in states.items()}


class RestoreStage:
    """Stands in for the stage whose outputs a snapshot holds."""

    def __init__(self, context: Context, position: int, series: str = RESUMING) -> None:
        self._saved = saved_states(context, position, series)

    def step(self, batch: Batch, states: None) -> States:
        return next(self._saved)

    def finish(self) -> StageProducts:
        return StageProducts()
