"""Where workers live, in this process or as Ray actors, and replacing those that die."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any, Protocol, Self, TypeVar

import torch
from rich.filesize import decimal

from distquant.cluster.allocation import cores
from distquant.config import WorkerOptions
from distquant.config.values import ray_address
from distquant.engine.memory import REMEDY, Capacity, Needs, check_memory, usual_gpus
from distquant.engine.timing import job_seconds, quickest
from distquant.engine.worker import ObjectStore, Worker, WorkerInfo
from distquant.errors import UserError, WorkerLost

log = logging.getLogger(__name__)

T = TypeVar("T")
TRIES = 3  # at one place in the job


class Pool(ObjectStore, Protocol):
    options: WorkerOptions
    workers: list[WorkerInfo]  # those of a node lie side by side
    window: int  # receipts that may be asked for beyond the last one that has come
    store_bytes: int  # that Ray's object store can hold in memory

    def call(self, worker: int, method: str, *args: Any) -> Any:
        """Return a handle, which may be an argument of later calls. Each worker keeps order."""

    def close(self) -> None: ...


class LocalPool:
    window = store_bytes = 0

    def __init__(self, options: WorkerOptions, gpus: int) -> None:
        self.options, self._worker = options, Worker(gpus, threads=None, store=self)
        self.workers = [self._worker.info()]
        check_devices(self.workers, options)
        log.info("1 worker, in this process, on %s", self.workers[0].device)

    def call(self, worker: int, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def share(self, value: Any) -> Any:
        return value

    def get(self, handle: Any) -> Any:
        return handle

    def close(self) -> None:
        self._worker.end()


class Supervisor:
    """Starts a pool and replaces it. It checks the options at once, but starts no worker until
    there turns out to be work."""

    def __init__(self, options: WorkerOptions, blocks: int) -> None:
        self.options, self._blocks = options, blocks
        self._address = cluster_address(options)
        self._gpus = local_gpus(options)
        self._count = None if self._address else worker_count(options, self._gpus, blocks)
        self._pool: Pool | None = None
        self.first: list[WorkerInfo] = []  # the workers that the job began with
        self._session: ExitStack | None = None
        self._losses: Counter[str | None] = Counter()  # by place in the job; None is a start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()
        if self._session is not None:
            self._session.close()

    @property
    def in_process(self) -> bool:
        return self._count == 1

    def expect(self, needs: Needs) -> None:
        """A job that is short on one GPU is over before a private Ray has started on several."""
        if self._gpus and self._count and self._pool is None:
            self._count = pool_size(self.options, self._count, needs, self._blocks)

    @contextmanager
    def surviving(self) -> Iterator[Pool]:
        """Lend the pool. If a worker dies, the body ends there without an error, and the next
        call starts a new pool. Every worker is replaced, since the others hold half a block."""
        while self._pool is None:
            try:
                self._pool = self._start()
            except WorkerLost as lost:
                self._count_loss(lost, None)
        self.first = self.first or self._pool.workers
        # Each lost node may spoil one start, which is no sign of a fault that repeats.
        self._losses[None] = 0
        try:
            yield self._pool
            self._losses.clear()
        except WorkerLost as lost:
            self._count_loss(lost, lost.during)
            self._pool.close()
            self._pool = None

    def attempt(self, work: Callable[[Pool], T]) -> T:
        """Do `work`, and do it again after each lost worker."""
        while True:
            with self.surviving() as pool:
                return work(pool)

    def _count_loss(self, lost: WorkerLost, place: str | None) -> None:
        self._losses[place] += 1
        if self._losses[place] == TRIES:
            self._losses.clear()
            raise UserError(
                f"A worker died {TRIES} times during {lost.during} ({lost.cause}), most likely "
                f"out of memory. {REMEDY}"
            ) from None
        log.warning("Lost a worker during %s (%s). Restarting.", lost.during, lost.cause)

    def _start(self) -> Pool:
        if self.in_process:
            return LocalPool(self.options, self.options.gpus_per_worker if self._gpus else 0)
        # Imported here, so that a single worker runs where Ray is not installed.
        from distquant.cluster.session import existing_ray, private_ray

        if self._session is None:
            self._session = ExitStack()
            cpus = max(cores(), self._count or 1)
            self._session.enter_context(
                existing_ray(self._address) if self._address else private_ray(cpus, self._gpus)
            )
        from distquant.engine.ray_pool import RayPool

        return RayPool(self.options, self._blocks, self.first)


def pool_size(options: WorkerOptions, most: int, needs: Needs, blocks: int) -> int:
    """`most` workers with GPUs, or 1 if that would be as quick and the user named no number."""
    has = usual_gpus(options.gpus_per_worker)

    def seconds(size: int) -> float:
        workers, span = plan_ring(options, [has] * size, needs, blocks)
        return job_seconds(needs.time, blocks, workers, span, size)

    return most if options.workers else min((1, most), key=seconds)


def check_workers(pool: Pool, needs: Needs) -> None:
    for has, host in dict.fromkeys((worker.capacity, worker.host) for worker in pool.workers):
        check_memory(needs, has, pool.options.span or 1, host)
    if pool.workers[1:] and needs.hidden > pool.store_bytes:
        log.warning(
            "The hidden states take %s, and Ray's object store has %s of memory, so they will go "
            "through the disk. Give the job more memory, or a larger /dev/shm.",
            *map(decimal, (needs.hidden, pool.store_bytes)),
        )


def check_devices(workers: list[WorkerInfo], options: WorkerOptions) -> None:
    if blind := next((worker for worker in workers if worker.gpu_problem), None):
        problem = f"{blind.host} has a GPU that torch can't use: {blind.gpu_problem}"
        if options.device == "cuda":
            raise UserError(
                f"{problem}. Install the build of torch for the CUDA version that nvidia-smi "
                "shows, or use --device cpu."
            )
        log.warning("%s. That worker computes on the CPU.", problem)
    unfused = next((worker for worker in workers if worker.kernel_problem), None)
    if unfused:
        log.warning(
            "On %s, %s. That worker uses torch's own operations, which are far slower for GPTQ.",
            unfused.host,
            unfused.kernel_problem,
        )


def ring_shape(pool: Pool, needs: Needs, stages: int) -> tuple[int, int]:
    """How many of the pool's workers to use, and their span."""
    size, span = plan_ring(pool.options, [w.capacity for w in pool.workers], needs, stages)
    if span > 1 or size < len(pool.workers):
        log.info("Spans of %d, on %d of %d workers", span, size, len(pool.workers))
    return size, span


def plan_ring(
    options: WorkerOptions, capacities: list[Capacity], needs: Needs, blocks: int
) -> tuple[int, int]:
    """Beside a CPU's arithmetic, handing on is quick, so a span would gain it nothing."""
    most = len(capacities)
    if not all(has.gpus for has in capacities):
        return most, options.span or 1
    longest = options.span or min(needs.longest_span(has, blocks) for has in {*capacities})
    counts = range(most if options.workers else 1, most + 1)
    size, span = quickest(needs.time, blocks, counts, range(options.span or 1, longest + 1))
    if size == 1 and needs.home(capacities[0], span) != "device":  # it hands on to itself
        _, span = quickest(needs.time, blocks, range(2, 3), range(options.span or 1, longest + 1))
    return size, span


def cluster_address(options: WorkerOptions) -> str | None:
    """A job's launcher names its cluster in the environment."""
    return options.ray or ray_address(os.environ.get("DISTQUANT_RAY", "")) or None


def local_gpus(options: WorkerOptions) -> int:
    return 0 if options.device == "cpu" else torch.cuda.device_count()


def worker_count(options: WorkerOptions, gpus: int, blocks: int, cpu_default: int = 1) -> int:
    if options.device == "cuda" and not gpus:
        raise UserError("--device cuda found no GPU. Check the driver, or use --device cpu.")
    each = options.gpus_per_worker
    if (gpus or each > 1) and (options.workers or 1) * each > gpus:
        raise UserError(
            f"The workers need {(options.workers or 1) * each} GPUs, and there are {gpus}. Lower "
            "--workers or --gpus-per-worker."
        )
    if options.workers is not None:
        return min(options.workers, blocks)
    return fewest_workers(gpus // each or cpu_default, blocks)


def fewest_workers(available: int, blocks: int) -> int:
    """The fewest workers that need no more laps of the ring than all `available` would."""
    return ceil(blocks / ceil(blocks / available))
