"""Save and checksum files in a thread, so that the device can go on computing."""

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
    """A background thread that writes tensor files into one folder, in the order given."""

    def __init__(self, folder: Path, copier: Copier) -> None:
        self._folder = folder
        self._copier = copier
        self._thread = ThreadPoolExecutor(1)
        self._unsaved_limit = UNSAVED_BYTES["cpu" if copier.device == CPU else "gpu"]
        self._checksums: dict[str, Future[str]] = {}
        self._writes: deque[tuple[int, Future[str]]] = deque()  # Each with its size in bytes.

    def save(self, name: str, tensors: Tensors, arrange: Arrange = dict) -> None:
        """Start copying `tensors` to the host and writing them to the file `name`.

        The thread calls `arrange` on the host's copies, and writes the tensors that it returns.
        """
        wait_for_copies = self._copier.to_host(tensors)

        def write() -> str:
            save_tensors(self._folder / name, arrange(wait_for_copies()))
            return checksum(self._folder / name)

        writing = self._thread.submit(write)
        self._checksums[name] = writing
        size = sum(tensor.nbytes for tensor in tensors.values())
        self._writes.append((size, writing))

    def make_room(self) -> None:
        """Wait until the tensors that are still unsaved fit within the limit.

        Call this before computing more tensors to save, or a slow disk would fill the memory.
        """
        while self._writes:
            _, oldest = self._writes[0]
            if not oldest.done() and self._unsaved_bytes() <= self._unsaved_limit:
                return
            self._writes.popleft()
            oldest.exception()  # This only waits. Any error is raised later, by `checksum`.

    def checksum(self, name: str) -> str:
        """Wait until the file `name` is written, and return its checksum.

        A file that a stage wrote by itself, without this saver, is read and checksummed now.
        """
        writing = self._checksums.pop(name, None)
        return writing.result() if writing else checksum(self._folder / name)

    def close(self) -> None:
        """Wait for the file that is being written, and abandon the others."""
        self._thread.shutdown(cancel_futures=True)

    def _unsaved_bytes(self) -> int:
        return sum(size for size, _ in self._writes)
