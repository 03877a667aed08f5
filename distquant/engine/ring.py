"""The schedule. Worker w of N takes every Nth stage, and each micro-batch goes round them."""

import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distquant.base import early_warning
from distquant.base.files import PARTIAL, atomic
from distquant.base.progress import progress
from distquant.engine.job import Job, Tasks
from distquant.engine.pool import Pool
from distquant.engine.snapshots import Schedule
from distquant.engine.worker import StageReceipt
from distquant.errors import Stopped, WorkerLost
from distquant.model.source import Source


def run_ring(
    pool: Pool,
    job: Job,
    source: Source,
    folder: Path,
    positions: list[int],
    label: str,
    snapshots: Schedule | None = None,
    saves: dict[int, str] | None = None,
) -> Iterator[StageReceipt]:
    """Yield each stage in order, once its files are in the run folder. The outputs of the stages
    in `saves` are written to that series, whether or not a snapshot is due."""
    size, sees_folder = len(pool.workers), _begin(pool, job, source, folder)
    hidden: list[Any] = [None] * len(job.batches)
    pending: deque[tuple[int, Any]] = deque()
    with progress(label, len(positions)) as advance:
        for turn, position in enumerate(positions):
            worker, last = turn % size, turn + 1 == len(positions)
            stopping = early_warning.received.is_set() and not last
            # The first stage's outputs are cheap to make again, and the last has none.
            series = {saves[position]} if saves and position in saves else set()
            if snapshots is not None and turn > 0 and not last and (stopping or snapshots.due()):
                series.add(snapshots.series)
            upcoming = positions[turn + size] if turn + size < len(positions) else None
            inputs = [] if sees_folder[worker] else job.inputs(position)
            contents = {n: (folder / n).read_bytes() for n in inputs if (folder / n).exists()}
            pool.call(worker, "start", position, upcoming, contents, sorted(series))
            for number in range(len(hidden)):
                # Replacing the handle frees the states once the next stage has used them.
                hidden[number] = pool.call(worker, "step", number, hidden[number])
            pending.append((position, pool.call(worker, "finish")))
            # If the driver ran far ahead, finished hidden states would pile up and spill to disk.
            while len(pending) > (0 if last or stopping else pool.window):
                finished = _collect(pool, *pending.popleft(), folder, source.arch.blocks)
                advance()
                yield finished
            if stopping:
                _end(pool)
                raise Stopped
    _end(pool)


def run_tasks(pool: Pool, tasks: Tasks, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Deal independent tasks out to the workers that can do them. If none can, do them here."""
    shared = pool.share(tasks)
    offers = [pool.call(worker, "take_tasks", shared) for worker in range(len(pool.workers))]
    with _during(f"the writing of {names[0]}"):
        able = [worker for worker, offer in enumerate(offers) if pool.get(offer)]
    if not able:
        yield from ((name, tasks.run(name)) for name in names)
        return
    handles = [pool.call(able[n % len(able)], "run_task", name) for n, name in enumerate(names)]
    for name, handle in zip(names, handles, strict=True):
        with _during(f"the writing of {name}"):
            outcome = pool.get(handle)
        yield name, outcome


def _begin(pool: Pool, job: Job, source: Source, folder: Path) -> list[bool]:
    # Another node may have a folder of the same path, but not this file in it.
    witness = folder / f".{uuid.uuid4().hex}{PARTIAL}"
    with suppress(OSError):  # a read-only run can still be scored, through the driver
        witness.touch()
    try:
        shared = [pool.share(value) for value in (job, source)]
        begun = [
            pool.call(w, "begin", *shared, folder, witness.name) for w in range(len(pool.workers))
        ]
        return [pool.get(handle) for handle in begun]
    finally:
        with suppress(OSError):
            witness.unlink()


def _end(pool: Pool) -> None:
    """Wait, or the workers could be killed before they have removed their temporary folders."""
    for handle in [pool.call(worker, "end") for worker in range(len(pool.workers))]:
        with suppress(WorkerLost):  # the lost worker's files are saved already
            pool.get(handle)


def _collect(pool: Pool, position: int, handle: Any, folder: Path, blocks: int) -> StageReceipt:
    with _during(f"block {min(max(position, 0), blocks - 1)}"):
        finished: StageReceipt = pool.get(handle)
    for name, content in finished.contents.items():
        with atomic(folder / name, guarded=True) as path:
            path.write_bytes(content)
    return finished


@contextmanager
def _during(what: str) -> Iterator[None]:
    try:
        yield
    except WorkerLost as lost:
        raise WorkerLost(lost.cause, what) from None
