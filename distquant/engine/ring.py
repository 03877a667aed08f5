"""The schedule. Worker w of N takes every Nth stage, and each micro-batch goes round them."""

import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distquant.engine.job import Job
from distquant.engine.pool import Pool
from distquant.engine.worker import Finished
from distquant.files import PARTIAL, atomic
from distquant.model.source import Source
from distquant.progress import progress


def run_ring(
    pool: Pool, job: Job, source: Source, folder: Path, positions: list[int], label: str
) -> Iterator[Finished]:
    """Yield each stage in order, once its files are in the run folder."""
    with _witness(folder) as witness:
        shared = [pool.share(value) for value in (job, source)]
        begun = [pool.call(w, "begin", *shared, folder, witness) for w in range(pool.size)]
        sees_folder = [pool.get(handle) for handle in begun]
    hidden: list[Any] = [None] * len(job.batches)
    pending: deque[Any] = deque()
    with progress(label, len(positions)) as advance:
        for turn, position in enumerate(positions):
            worker, later = turn % pool.size, turn + pool.size
            upcoming = positions[later] if later < len(positions) else None
            inputs = [] if sees_folder[worker] else job.inputs(position)
            contents = {n: (folder / n).read_bytes() for n in inputs if (folder / n).exists()}
            pool.call(worker, "start", position, upcoming, contents)
            for number in range(len(hidden)):
                # Replacing the handle frees the states once the next stage has used them.
                hidden[number] = pool.call(worker, "step", number, hidden[number])
            pending.append(pool.call(worker, "finish"))
            # Without a window, finished hidden states would pile up and spill to disk.
            while len(pending) > (pool.window if turn + 1 < len(positions) else 0):
                finished = pool.get(pending.popleft())
                _save_for_worker(folder, finished)
                advance()
                yield finished


def _save_for_worker(folder: Path, finished: Finished) -> None:
    for name, content in finished.contents.items():
        with atomic(folder / name) as path:
            path.write_bytes(content)


@contextmanager
def _witness(folder: Path) -> Iterator[str]:
    """A file that only this folder can hold: another node may have a folder of the same path."""
    path = folder / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        path.touch()
    except OSError:  # a read-only run can still be scored, through the driver
        yield path.name
        return
    try:
        yield path.name
    finally:
        path.unlink()
