"""Pools of workers: how many to start, starting them here or on Ray, and replacing dead ones."""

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
from distquant.engine.memory import REMEDY, Capacity, Needs, assumed_capacity, check_memory
from distquant.engine.timing import job_seconds, quickest_shape
from distquant.engine.worker import ObjectStore, Worker, WorkerInfo
from distquant.errors import UserError, WorkerLost

log = logging.getLogger(__name__)

T = TypeVar("T")
# A job gives up when workers have died this many times at the same place in it.
MAX_DEATHS = 3


class Pool(ObjectStore, Protocol):
    """Some running workers, and the object store through which values reach them."""

    options: WorkerOptions
    workers: list[WorkerInfo]  # The workers of one node are next to each other.
    window: int  # The driver may run ahead until it awaits the reports of this many spans.
    store_bytes: int  # How much Ray's object store can hold in memory.

    def call(self, worker: int, method: str, *args: Any) -> Any:
        """Call a method of a worker, and return a handle to its result.

        A handle may be an argument of later calls. Each worker does its calls in order.
        """

    def close(self) -> None:
        """Stop the workers."""


class LocalPool:
    """A pool of one worker in this process. Calls run at once, and a handle is the value itself."""

    window = 0
    store_bytes = 0

    def __init__(self, options: WorkerOptions, gpus: int) -> None:
        self.options = options
        self._worker = Worker(gpus, threads=None, store=self)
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
    """The owner of a command's pool, which starts it on first use and replaces it after a death.

    The options are checked at once, but no worker starts until there is work.
    """

    def __init__(self, options: WorkerOptions, blocks: int) -> None:
        self.options = options
        self.first: list[WorkerInfo] = []  # The workers of the first pool that was started.
        self._blocks = blocks
        self._address = cluster_address(options)
        self._local_gpus = local_gpus(options)
        # On an existing cluster, the number of workers is known only after joining it.
        self._size = None if self._address else worker_count(options, self._local_gpus, blocks)
        self._pool: Pool | None = None
        self._ray_session: ExitStack | None = None
        # Deaths are counted by their place in the job. The key None stands for starting a pool.
        self._deaths: Counter[str | None] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()
        if self._ray_session is not None:
            self._ray_session.close()

    @property
    def in_process(self) -> bool:
        """Whether there is a single worker, which runs in this process without Ray."""
        return self._size == 1

    def expect(self, needs: Needs) -> None:
        """Settle for one local GPU, if it would finish a job with these `needs` as soon as several.

        Several need a private Ray, which takes time to start. A running pool is left as it is.
        """
        if self._local_gpus and self._size and self._pool is None:
            self._size = pool_size(self.options, self._size, needs, self._blocks)

    @contextmanager
    def surviving_worker_loss(self) -> Iterator[Pool]:
        """Provide the pool to a `with` block, which ends early and quietly if a worker dies.

        The caller should then try again, and gets a new pool. Every worker is replaced, since those
        that survived hold half-finished blocks.
        """
        while self._pool is None:
            try:
                self._pool = self._start_pool()
            except WorkerLost as lost:
                self._count_death(lost, place=None)
        if not self.first:
            self.first = self._pool.workers
        # Each lost node may spoil one start, which is no sign of a fault that repeats.
        self._deaths[None] = 0

        try:
            yield self._pool
            self._deaths.clear()
        except WorkerLost as lost:
            self._count_death(lost, place=lost.during)
            self._pool.close()
            self._pool = None

    def attempt(self, work: Callable[[Pool], T]) -> T:
        """Return the result of `work` on the pool. If a worker dies, call `work` again."""
        while True:
            with self.surviving_worker_loss() as pool:
                return work(pool)

    def _count_death(self, lost: WorkerLost, place: str | None) -> None:
        """Log a worker's death, or give up if too many have died at the same place in the job."""
        self._deaths[place] += 1
        if self._deaths[place] == MAX_DEATHS:
            self._deaths.clear()
            raise UserError(
                f"A worker died {MAX_DEATHS} times during {lost.during} ({lost.cause}), most "
                f"likely because it ran out of memory. {REMEDY}"
            ) from None
        log.warning("Lost a worker during %s (%s). Restarting.", lost.during, lost.cause)

    def _start_pool(self) -> Pool:
        """Start the workers. The first pool that needs Ray also starts or joins the cluster."""
        if self.in_process:
            gpus = self.options.gpus_per_worker if self._local_gpus else 0
            return LocalPool(self.options, gpus)

        # These imports are late, so that a single worker runs where Ray is not installed.
        from distquant.cluster.session import existing_ray, private_ray

        if self._ray_session is None:
            self._ray_session = ExitStack()
            if self._address:
                self._ray_session.enter_context(existing_ray(self._address))
            else:
                cpus = max(cores(), self._size or 1)
                self._ray_session.enter_context(private_ray(cpus, self._local_gpus))

        from distquant.engine.ray_pool import RayPool

        return RayPool(self.options, self._blocks, self.first)


def cluster_address(options: WorkerOptions) -> str | None:
    """Return the address of the Ray cluster to join, or None to run on this machine alone.

    It comes from --ray, or from the variable in which a job's launcher names its cluster.
    """
    return options.ray or ray_address(os.environ.get("DISTQUANT_RAY", "")) or None


def local_gpus(options: WorkerOptions) -> int:
    """Return how many of this machine's GPUs the options let workers use."""
    return 0 if options.device == "cpu" else torch.cuda.device_count()


def worker_count(options: WorkerOptions, gpus: int, blocks: int, cpu_default: int = 1) -> int:
    """Return the number of workers for this many `gpus`. Refuse options that need more GPUs.

    Without GPUs and without --workers, at most `cpu_default` workers are used.
    """
    if options.device == "cuda" and not gpus:
        raise UserError("--device cuda found no GPU. Check the driver, or use --device cpu.")
    uses_gpus = gpus > 0 or options.gpus_per_worker > 1
    gpus_needed = (options.workers or 1) * options.gpus_per_worker
    if uses_gpus and gpus_needed > gpus:
        raise UserError(
            f"The workers need {gpus_needed} GPUs, and there are {gpus}. Lower --workers or "
            "--gpus-per-worker."
        )

    if options.workers is not None:
        return min(options.workers, blocks)
    gpu_workers = gpus // options.gpus_per_worker
    return fewest_workers(gpu_workers or cpu_default, blocks)


def fewest_workers(available: int, blocks: int) -> int:
    """Return the fewest workers that finish the blocks in as few rounds as all `available` do."""
    blocks_per_worker = ceil(blocks / available)
    return ceil(blocks / blocks_per_worker)


def pool_size(options: WorkerOptions, most: int, needs: Needs, blocks: int) -> int:
    """Return how many GPU workers to start: the `most` that there can be, or only one.

    A single worker is chosen if the user named no number, and more workers would not shorten the
    job's estimated time.
    """
    if options.workers:
        return most
    capacity = assumed_capacity(options.gpus_per_worker)

    def estimated_seconds(size: int) -> float:
        ring_size, span = plan_ring(options, [capacity] * size, needs, blocks)
        return job_seconds(needs.time, blocks, ring_size, span, size)

    return min((1, most), key=estimated_seconds)


def ring_shape(pool: Pool, needs: Needs, stages: int) -> tuple[int, int]:
    """Return, and log, how many of the pool's workers to use and the length of their spans."""
    capacities = [worker.capacity for worker in pool.workers]
    ring_size, span = plan_ring(pool.options, capacities, needs, stages)
    if span > 1 or ring_size < len(pool.workers):
        log.info(
            "Using %d of %d workers, each on %d block(s) at a time",
            ring_size,
            len(pool.workers),
            span,
        )
    return ring_size, span


def plan_ring(
    options: WorkerOptions, capacities: list[Capacity], needs: Needs, blocks: int
) -> tuple[int, int]:
    """Return how many of the workers with these `capacities` to use, and the length of a span.

    The choice is the one with the shortest estimated time, among those that fit in memory and obey
    --workers and --span.
    """
    available = len(capacities)
    if not all(capacity.gpus for capacity in capacities):
        # A CPU computes far longer than it takes to hand states on, so a span would gain nothing.
        return available, options.span or 1

    if options.span:
        spans = range(options.span, options.span + 1)
    else:
        longest = min(needs.longest_span(capacity, blocks) for capacity in set(capacities))
        spans = range(1, longest + 1)
    fewest = available if options.workers else 1
    ring_size, span = quickest_shape(needs.time, blocks, range(fewest, available + 1), spans)

    if ring_size == 1 and needs.home(capacities[0], span) != "device":
        # The states leave the GPU after every span, as they would in a ring of two workers.
        _, span = quickest_shape(needs.time, blocks, range(2, 3), spans)
    return ring_size, span


def check_workers(pool: Pool, needs: Needs) -> None:
    """Refuse a job that clearly won't fit in the workers' memory. Warn if it may not, or spills."""
    distinct_workers = dict.fromkeys((worker.capacity, worker.host) for worker in pool.workers)
    for capacity, host in distinct_workers:
        check_memory(needs, capacity, pool.options.span or 1, host)

    if len(pool.workers) > 1 and needs.hidden > pool.store_bytes:
        log.warning(
            "The hidden states take %s, and Ray's object store has %s of memory, so they will go "
            "through the disk. Give the job more memory, or a larger /dev/shm.",
            decimal(needs.hidden),
            decimal(pool.store_bytes),
        )


def check_devices(workers: list[WorkerInfo], options: WorkerOptions) -> None:
    """Warn if a worker can't use its GPU or the fused kernels.

    Under --device cuda, a GPU that can't be used is an error.
    """
    without_gpu = next((worker for worker in workers if worker.gpu_problem), None)
    if without_gpu:
        problem = f"{without_gpu.host} has a GPU that torch can't use: {without_gpu.gpu_problem}"
        if options.device == "cuda":
            raise UserError(
                f"{problem}. Install the build of torch for the CUDA version that nvidia-smi "
                "shows, or use --device cpu."
            )
        log.warning("%s. That worker computes on the CPU.", problem)

    without_kernels = next((worker for worker in workers if worker.kernel_problem), None)
    if without_kernels:
        log.warning(
            "On %s, %s. That worker uses torch's own operations, which are far slower for GPTQ.",
            without_kernels.host,
            without_kernels.kernel_problem,
        )
