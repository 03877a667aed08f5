"""Saving and checksumming in a thread, so that the device goes on computing."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from distquant.base.files import checksum
from distquant.base.tensorfile import save_tensors
from distquant.engine.devices import CPU, Copier
from distquant.engine.memory import UNSAVED_BYTES
from distquant.model.layout import Tensors

Arrange = Callable[[Tensors], Tensors]


class Saver:
    def __init__(self, folder: Path, copier: Copier) -> None:
        self._folder, self._copier, self._thread = folder, copier, ThreadPoolExecutor(1)
        self._limit = UNSAVED_BYTES["cpu" if copier.device == CPU else "gpu"]
        self._checksums: dict[str, Future[str]] = {}
        self._queue: deque[tuple[int, Future[str]]] = deque()

    def save(self, name: str, tensors: Tensors, arrange: Arrange = dict) -> None:
        """`arrange` gives the file's tensors, from these once they are on the host."""
        arrived = self._copier.to_host(tensors)

        def write() -> str:
            save_tensors(self._folder / name, arrange(arrived()))
            return checksum(self._folder / name)

        self._checksums[name] = self._thread.submit(write)
        self._queue.append((sum(t.nbytes for t in tensors.values()), self._checksums[name]))

    def make_room(self) -> None:
        """Call this before making more to save, or a slow disk would fill the memory."""
        while self._queue and (self._queue[0][1].done() or self._unsaved() > self._limit):
            self._queue.popleft()[1].exception()  # its `checksum` raises that

    def checksum(self, name: str) -> str:
        """Waits for the file, unless a stage wrote it by itself."""
        saving = self._checksums.pop(name, None)
        return saving.result() if saving else checksum(self._folder / name)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _unsaved(self) -> int:
        return sum(size for size, _ in self._queue)
