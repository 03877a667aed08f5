"""Where workers live: one in this process, or Ray actors."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from math import ceil
from typing import Any, Protocol

import torch

from distquant.config import WorkerOptions
from distquant.engine.worker import Worker
from distquant.errors import UserError

log = logging.getLogger(__name__)


class Pool(Protocol):
    size: int
    window: int  # stages that may be submitted beyond the last finished one

    def call(self, worker: int, method: str, *args: Any) -> Any:
        """Return a handle, which may be an argument of later calls. Each worker keeps order."""

    def share(self, value: Any) -> Any:
        """A handle to a value that many calls take."""

    def get(self, handle: Any) -> Any: ...


class LocalPool:
    size, window = 1, 0

    def __init__(self, use_gpu: bool) -> None:
        self._worker = Worker(use_gpu, threads=None, alone=True)

    def call(self, worker: int, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def share(self, value: Any) -> Any:
        return value

    def get(self, handle: Any) -> Any:
        return handle


LazyPool = Callable[[], Pool]


@contextmanager
def lazy_pool(options: WorkerOptions, blocks: int) -> Iterator[LazyPool]:
    """Check the options now, but start workers only if there turns out to be work."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    count = 0 if options.ray else worker_count(options, gpus, blocks)
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(_open_pool(options, blocks, count, gpus)))


@contextmanager
def _open_pool(options: WorkerOptions, blocks: int, count: int, gpus: int) -> Iterator[Pool]:
    if count == 1:
        log.info("1 worker, in this process, on %s", "cuda" if gpus else "cpu")
        yield LocalPool(use_gpu=gpus > 0)
        return
    # Imported here, so that a single worker runs where Ray is not installed.
    from distquant.cluster.session import existing_ray, private_ray

    with existing_ray(options.ray) if options.ray else private_ray(max(cores(), count), gpus):
        from distquant.engine.ray_pool import RayPool

        pool = RayPool(options, blocks)
        try:
            yield pool
        finally:
            pool.close()


def worker_count(options: WorkerOptions, gpus: int, blocks: int, cpu_default: int = 1) -> int:
    if options.device == "cuda" and not gpus:
        raise UserError("--device cuda found no GPU. Check the driver, or use --device cpu.")
    if options.workers is None:
        # A worker that saves no lap of the ring would only add a hop.
        return ceil(blocks / ceil(blocks / (gpus or cpu_default)))
    if gpus and options.workers > gpus:
        raise UserError(
            f"--workers {options.workers} needs a GPU each, and there are {gpus}. Lower it, or "
            "use --device cpu."
        )
    return min(options.workers, blocks)


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
