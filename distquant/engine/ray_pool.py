"""Workers as Ray actors. Import this only once Ray is connected: Ray reads settings on import."""

import logging
import os
from typing import Any

import ray

from distquant.config import WorkerOptions
from distquant.engine.pool import worker_count
from distquant.engine.worker import Worker, WorkerInfo
from distquant.errors import UserError, first_line

log = logging.getLogger(__name__)

START_SECONDS = 600


class RayPool:
    def __init__(self, options: WorkerOptions, blocks: int) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = 0 if options.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        usable = [node for node in nodes if node.get("GPU" if gpus else "CPU")]
        self.size = worker_count(options, gpus, blocks, cpu_default=max(1, len(usable)))
        self.window = self.size + 2
        threads = _threads(usable, self.size, gpus > 0)
        # A GPU places its worker. Without one, workers beyond the cores share them.
        cpus = 0 if gpus else min(threads, _cpu_share(usable, self.size))
        # Ray's restarts and retries stay off: they would go on silently with an empty worker.
        actor = ray.remote(Worker).options(
            num_cpus=cpus, num_gpus=1 if gpus else 0, scheduling_strategy="SPREAD"
        )
        self._actors = [actor.remote(gpus > 0, threads, self.size == 1) for _ in range(self.size)]
        self._announce(self._wait_for_workers(), gpus > 0, options.device)

    def call(self, worker: int, method: str, *args: Any) -> Any:
        return getattr(self._actors[worker], method).remote(*args)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def get(self, handle: Any) -> Any:
        try:
            return ray.get(handle)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayActorError as error:
            raise UserError(
                f"A worker died ({first_line(error)}). If its machine ran out of memory, lower "
                "--batch-size or --workers, and run the command again."
            ) from None

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _wait_for_workers(self) -> list[WorkerInfo]:
        handles = [actor.info.remote() for actor in self._actors]
        _, waiting = ray.wait(handles, num_returns=self.size, timeout=START_SECONDS)
        if waiting:
            raise UserError(
                f"{len(waiting)} of {self.size} workers found no room on the cluster in "
                f"{START_SECONDS} s. Lower --workers, or wait for other jobs to end."
            )
        return [self.get(handle) for handle in handles]

    def _announce(self, workers: list[WorkerInfo], gpus: bool, device: str) -> None:
        for number, worker in enumerate(workers):
            gpu = f", GPU {worker.gpu_ids}" if gpus else ""
            place = f"{worker.host}, pid {worker.pid}{gpu}"
            log.info(
                "Worker %d: %s, on %s, threads: %d", number, place, worker.device, worker.threads
            )
        if gpus and (blind := [worker.host for worker in workers if worker.device != "cuda"]):
            problem = f"Ray offers a GPU on {blind[0]}, but torch there can't use it"
            if device == "cuda":
                raise UserError(f"{problem}. Install a CUDA build of torch, or use --device cpu.")
            log.warning("%s, so that worker computes on the CPU.", problem)


def _threads(nodes: list[dict[str, float]], workers: int, gpus: bool) -> int:
    """The same for every worker, since a sum's rounding depends on the number of threads."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    if gpus:
        return max(1, min(int(node.get("CPU", 0) // node["GPU"]) for node in nodes))
    return max(1, _cpu_share(nodes, workers))


def _cpu_share(nodes: list[dict[str, float]], workers: int) -> int:
    """The most whole cores that each worker can have; 0 if there are too few for one each."""
    counts = [int(node["CPU"]) for node in nodes]
    shares = range(1, max(counts, default=0) + 1)
    return max((n for n in shares if sum(count // n for count in counts) >= workers), default=0)
