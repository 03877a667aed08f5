"""The schedule. Worker w of N takes every Nth span of stages, and each micro-batch goes round."""

import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distquant.base import early_warning
from distquant.base.files import atomic
from distquant.base.paths import PARTIAL
from distquant.base.progress import progress
from distquant.engine.job import EMBEDDING, Job, Tasks
from distquant.engine.memory import Home, Needs
from distquant.engine.pool import Pool, ring_shape
from distquant.engine.snapshots import Schedule
from distquant.engine.worker import StageReceipt, Turn
from distquant.errors import Stopped, WorkerLost
from distquant.model.source import Source


def run_ring(
    pool: Pool,
    job: Job,
    source: Source,
    folder: Path,
    positions: list[int],
    label: str,
    needs: Needs,
    snapshots: Schedule | None = None,
    saves: dict[int, str] | None = None,
) -> Iterator[StageReceipt]:
    """Yield each stage in order, once its files are in the run folder. The outputs of the stages
    in `saves` are written to that series, whether or not a snapshot is due."""
    blocks = source.arch.blocks
    size, span = ring_shape(pool, needs, len(positions))
    spans = _spans(positions, span, blocks)
    size = min(size, len(spans))
    home = needs.home(pool.workers[0].capacity, span) if size == 1 else None
    sees_folder = _begin(pool, size, job, source, folder, home)
    hidden: list[Any] = [None] * len(job.batches)
    saving, pending = deque[int](), deque[tuple[int, Any]]()  # turns, before and after we ask

    def ask_for_receipts() -> None:
        turn = saving.popleft()
        pending.append((spans[turn][0], pool.call(turn % size, "receipts")))

    with progress(label, len(positions)) as advance:
        for turn, own in enumerate(spans):
            worker, last = turn % size, turn + 1 == len(spans)
            stopping = early_warning.received.is_set() and not last
            series = {p: {saves[p]} if saves and p in saves else set() for p in own}
            # The first stage's outputs are cheap to make again, and the last has none.
            if snapshots and own[-1] != positions[0] and not last and (stopping or snapshots.due()):
                series[own[-1]].add(snapshots.series)
            sent = {p: {} if sees_folder[worker] else _shared(pool, job, p, folder) for p in own}
            upcoming = spans[turn + size] if turn + size < len(spans) else []
            pool.call(worker, "start", [Turn(p, sent[p], sorted(series[p])) for p in own], upcoming)
            _pass_batches(pool, worker, hidden)
            if len(saving) == size:  # this worker's last span was saved meanwhile
                ask_for_receipts()
            pool.call(worker, "finish")
            saving.append(turn)
            while saving and (last or stopping):
                ask_for_receipts()
            # If the driver ran far ahead, finished hidden states would pile up and spill to disk.
            while len(pending) > (0 if last or stopping else pool.window):
                for finished in _collect(pool, *pending.popleft(), folder, blocks):
                    advance()
                    yield finished
            if stopping:
                _end(pool)
                raise Stopped
    _end(pool)


def _spans(positions: list[int], span: int, blocks: int) -> list[list[int]]:
    """The embedding and the head are little work, so they join a longer span without counting."""
    outer = [p for p in positions if p in (EMBEDDING, blocks)] if span > 1 else []
    inner = [p for p in positions if p not in outer]
    spans = [inner[start : start + span] for start in range(0, len(inner), span)] or [[]]
    spans[0][:0] = [p for p in outer if p == positions[0]]
    spans[-1] += [p for p in outer if p != positions[0]]
    return spans


def _pass_batches(pool: Pool, worker: int, hidden: list[Any]) -> None:
    """A GPU is given its next micro-batch first, and works on that while the last is handed on.
    Replacing a handle frees its states once the step has used them."""
    behind = int(bool(pool.workers[worker].capacity.gpus))
    for number in range(len(hidden) + behind):
        if number < len(hidden):
            pool.call(worker, "step", number, hidden[number])
        if number >= behind:
            hidden[number - behind] = pool.call(worker, "output", number - behind)


def _shared(pool: Pool, job: Job, position: int, folder: Path) -> dict[str, Any]:
    names = (name for name in job.inputs(position) if (folder / name).exists())
    return {name: pool.share((folder / name).read_bytes()) for name in names}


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


def _begin(
    pool: Pool, size: int, job: Job, source: Source, folder: Path, home: Home | None
) -> list[bool]:
    # Another node may have a folder of the same path, but not this file in it.
    witness = folder / f".{uuid.uuid4().hex}{PARTIAL}"
    with suppress(OSError):  # a read-only run can still be scored, through the driver
        witness.touch()
    try:
        shared = [pool.share(value) for value in (job, source)]
        begun = [pool.call(w, "begin", *shared, folder, witness.name, home) for w in range(size)]
        return [pool.get(handle) for handle in begun]
    finally:
        with suppress(OSError):
            witness.unlink()


def _end(pool: Pool) -> None:
    """Wait, or the workers could be killed before they have removed their temporary folders."""
    for handle in [pool.call(worker, "end") for worker in range(len(pool.workers))]:
        with suppress(WorkerLost):  # the lost worker's files are saved already
            pool.get(handle)


def _collect(
    pool: Pool, position: int, handle: Any, folder: Path, blocks: int
) -> list[StageReceipt]:
    with _during(f"block {min(max(position, 0), blocks - 1)}"):
        receipts: list[StageReceipt] = pool.get(handle)
        for name, content in (each for own in receipts for each in own.contents.items()):
            with atomic(folder / name, guarded=True) as path:
                path.write_bytes(pool.get(content))
    return receipts


@contextmanager
def _during(what: str) -> Iterator[None]:
    try:
        yield
    except WorkerLost as lost:
        raise WorkerLost(lost.cause, what) from None
