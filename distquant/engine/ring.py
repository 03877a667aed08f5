"""The driver's schedule for a ring of workers.

A job's stages are cut into spans of consecutive stages, and worker w of N takes every Nth span.
Each micro-batch's hidden states go from worker to worker, through all the spans in order.
"""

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
from distquant.engine.worker import StageReport, StageTask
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
) -> Iterator[StageReport]:
    """Run the job's stages at `positions` on the pool, under a progress bar named `label`.

    Yield each stage's report in order, once its files are in the run `folder`. A span's outputs are
    saved whenever `snapshots` says that it is time. The outputs of the stages in `saves` are always
    saved, each to the series of snapshots that it names. After a scheduler's early warning, finish
    the spans that are under way and raise `Stopped`.
    """
    blocks = source.arch.blocks
    ring_size, span_length = ring_shape(pool, needs, len(positions))
    spans = _cut_into_spans(positions, span_length, blocks)
    ring_size = min(ring_size, len(spans))
    home = needs.home(pool.workers[0].capacity, span_length) if ring_size == 1 else None
    sees_folder = _begin_job(pool, ring_size, job, source, folder, home)

    messages: list[Any] = [None] * len(job.batches)  # Handles to each micro-batch's latest states.
    reports = _ReportQueue(pool, folder, blocks)
    with progress(label, len(positions)) as advance:
        for number, span in enumerate(spans):
            worker = number % ring_size
            is_last = number + 1 == len(spans)
            stopping = early_warning.received.is_set() and not is_last

            series = _requested_series(span, saves or {})
            # The first stage's outputs are cheap to make again, and the last stage has none.
            is_worth_a_snapshot = span[-1] != positions[0] and not is_last
            if snapshots and is_worth_a_snapshot and (stopping or snapshots.due()):
                series[span[-1]].add(snapshots.series)

            tasks = []
            for position in span:
                inputs = {} if sees_folder[worker] else _share_inputs(pool, job, position, folder)
                tasks.append(StageTask(position, inputs, sorted(series[position])))
            its_next_span = spans[number + ring_size] if number + ring_size < len(spans) else []

            pool.call(worker, "start", tasks, its_next_span)
            _pass_batches(pool, worker, messages)
            # The worker has been saving its previous span while it computed this one.
            if reports.unrequested == ring_size:
                reports.request_oldest()
            pool.call(worker, "finish")
            reports.add_span(worker, span)

            must_drain = is_last or stopping
            while must_drain and reports.unrequested:
                reports.request_oldest()
            # If the driver ran far ahead, finished hidden states would pile up and spill to disk.
            while reports.awaited > (0 if must_drain else pool.window):
                for report in reports.collect_oldest():
                    advance()
                    yield report

            if stopping:
                _end_job(pool)
                raise Stopped
    _end_job(pool)


def run_tasks(pool: Pool, tasks: Tasks, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Divide independent tasks among the workers, and yield each task's name and outcome in order.

    A worker whose node can't do the tasks gets none. If no worker can, the driver does them.
    """
    shared_tasks = pool.share(tasks)
    answers = [pool.call(worker, "take_tasks", shared_tasks) for worker in range(len(pool.workers))]
    with _naming_lost_work(f"the writing of {names[0]}"):
        able_workers = [worker for worker, answer in enumerate(answers) if pool.get(answer)]
    if not able_workers:
        for name in names:
            yield name, tasks.run(name)
        return

    handles = []
    for number, name in enumerate(names):
        worker = able_workers[number % len(able_workers)]
        handles.append(pool.call(worker, "run_task", name))
    for name, handle in zip(names, handles, strict=True):
        with _naming_lost_work(f"the writing of {name}"):
            outcome = pool.get(handle)
        yield name, outcome


class _ReportQueue:
    """The finished spans whose reports the driver has yet to collect, oldest first.

    A worker answers a request for reports only when the span's files are saved, and does nothing
    else meanwhile. So the driver makes that request later than it finishes the span.
    """

    def __init__(self, pool: Pool, folder: Path, blocks: int) -> None:
        self._pool = pool
        self._folder = folder
        self._blocks = blocks
        # Each entry has a span's first position, and its worker or the handle to its reports.
        self._unrequested: deque[tuple[int, int]] = deque()
        self._awaited: deque[tuple[int, Any]] = deque()

    @property
    def unrequested(self) -> int:
        """The number of spans whose reports have not been requested."""
        return len(self._unrequested)

    @property
    def awaited(self) -> int:
        """The number of spans whose reports have been requested, and not collected."""
        return len(self._awaited)

    def add_span(self, worker: int, span: list[int]) -> None:
        """Note that `worker` has been told to finish `span`."""
        self._unrequested.append((span[0], worker))

    def request_oldest(self) -> None:
        """Ask a worker for the reports of the oldest span that has had no such request."""
        position, worker = self._unrequested.popleft()
        self._awaited.append((position, self._pool.call(worker, "reports")))

    def collect_oldest(self) -> list[StageReport]:
        """Wait for the oldest requested reports, and write any files that came with them."""
        position, handle = self._awaited.popleft()
        nearest_block = min(max(position, 0), self._blocks - 1)
        with _naming_lost_work(f"block {nearest_block}"):
            reports: list[StageReport] = self._pool.get(handle)
            for report in reports:
                for name, content in report.contents.items():
                    with atomic(self._folder / name, guarded=True) as path:
                        path.write_bytes(self._pool.get(content))
        return reports


def _cut_into_spans(positions: list[int], span_length: int, blocks: int) -> list[list[int]]:
    """Cut the stages' positions into spans of `span_length` consecutive ones.

    The embedding and the head are little work. Unless spans have only one stage, those two join the
    first or the last span, and don't count towards its length.
    """
    uncounted = []
    if span_length > 1:
        uncounted = [position for position in positions if position in (EMBEDDING, blocks)]
    counted = [position for position in positions if position not in uncounted]

    starts = range(0, len(counted), span_length)
    spans = [counted[start : start + span_length] for start in starts] or [[]]
    for position in uncounted:
        if position == positions[0]:
            spans[0].insert(0, position)
        else:
            spans[-1].append(position)
    return spans


def _requested_series(span: list[int], saves: dict[int, str]) -> dict[int, set[str]]:
    """Return, for each stage of a span, the series of snapshots that `saves` assigns to it."""
    return {position: {saves[position]} if position in saves else set() for position in span}


def _share_inputs(pool: Pool, job: Job, position: int, folder: Path) -> dict[str, Any]:
    """Put the files that a stage reads into the object store, and return their handles by name."""
    handles = {}
    for name in job.inputs(position):
        if (folder / name).exists():
            handles[name] = pool.share((folder / name).read_bytes())
    return handles


def _pass_batches(pool: Pool, worker: int, messages: list[Any]) -> None:
    """Send every micro-batch through a worker's span, and put its outputs in `messages`.

    Replacing a handle in `messages` frees the old states, once the step has used them.
    """
    # A GPU gets its next micro-batch first, and computes that while the previous one is handed on.
    lag = 1 if pool.workers[worker].capacity.gpus else 0
    for number in range(len(messages) + lag):
        if number < len(messages):
            pool.call(worker, "step", number, messages[number])
        if number >= lag:
            messages[number - lag] = pool.call(worker, "output", number - lag)


def _begin_job(
    pool: Pool, ring_size: int, job: Job, source: Source, folder: Path, home: Home | None
) -> list[bool]:
    """Give the job to the ring's workers, and return whether each of them sees the run folder."""
    # Another node may have a folder of the same path, but it won't have this file in it.
    marker = folder / f".{uuid.uuid4().hex}{PARTIAL}"
    with suppress(OSError):  # A read-only run can still be scored, through the driver.
        marker.touch()
    try:
        shared_job = pool.share(job)
        shared_source = pool.share(source)
        answers = [
            pool.call(worker, "begin", shared_job, shared_source, folder, marker.name, home)
            for worker in range(ring_size)
        ]
        return [pool.get(answer) for answer in answers]
    finally:
        with suppress(OSError):
            marker.unlink()


def _end_job(pool: Pool) -> None:
    """Tell every worker to drop the job, and wait until it has.

    Without the wait, a worker could be killed before it had removed its temporary folders.
    """
    handles = [pool.call(worker, "end") for worker in range(len(pool.workers))]
    for handle in handles:
        with suppress(WorkerLost):  # The lost worker's files are saved already.
            pool.get(handle)


@contextmanager
def _naming_lost_work(work: str) -> Iterator[None]:
    """Make a `WorkerLost` that the body raises say that it happened during `work`."""
    try:
        yield
    except WorkerLost as lost:
        raise WorkerLost(lost.cause, work) from None
