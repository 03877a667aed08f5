"""Workers as Ray actors. Import this only once Ray is connected: Ray reads settings on import."""

import logging
import os
import shutil
import time
from dataclasses import replace
from typing import Any

import ray

from distquant.base import early_warning
from distquant.cluster.capacity import scalable_gpus
from distquant.config import WorkerOptions
from distquant.engine.pool import check_devices, cluster_address, worker_count
from distquant.engine.worker import Worker, WorkerInfo
from distquant.errors import UserError, WorkerLost, first_line

log = logging.getLogger(__name__)

Resources = dict[str, float]
_REPORT_SECONDS = 30


class _Store:
    share, get = staticmethod(ray.put), staticmethod(ray.get)


class _Actor(Worker):
    def place(self) -> tuple[WorkerInfo, str, int]:
        """With its node, and the size of that one's /dev/shm."""
        shared = shutil.disk_usage("/dev/shm").total
        return self.info(), ray.get_runtime_context().get_node_id(), shared


class RayPool:
    def __init__(self, options: WorkerOptions, blocks: int, earlier: list[WorkerInfo]) -> None:
        """`earlier` are the job's first workers, if this pool replaces them."""
        nodes = _live_nodes()
        size, gpus = _size(options, blocks, list(nodes.values()), earlier)
        usable = [node for node in nodes.values() if node.get("GPU" if gpus else "CPU")]
        threads = earlier[0].threads if earlier else _threads(usable, size, gpus)
        # A worker with a GPU reserves no core. Nor do CPU workers that outnumber the cores.
        cpus = 0 if gpus else min(threads, _cpu_share(usable, size)) if usable else 1
        # Ray's restarts and retries stay off: they would go on silently with an empty worker.
        actor = ray.remote(_Actor).options(
            num_cpus=cpus, num_gpus=gpus, scheduling_strategy="SPREAD"
        )
        self._actors = [actor.remote(gpus, threads, _Store()) for _ in range(size)]
        self.options, self.window = options, size
        try:
            need = f"{gpus} GPU" if gpus else f"{cpus} CPU"
            self._arrange(self._wait_for_workers(need, options.resource_timeout, set(nodes)))
            _announce(self.workers, gpus > 0)
            check_devices(self.workers, options)
        except BaseException:
            self.close()
            raise

    def call(self, worker: int, method: str, *args: Any) -> Any:
        return getattr(self._actors[worker], method).remote(*args)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def get(self, handle: Any) -> Any:
        errors = ray.exceptions
        deaths = (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError)
        try:
            return ray.get(handle)
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else error
            if isinstance(cause, UserError | OSError | WorkerLost):
                raise cause from None
            if isinstance(cause, deaths) and not getattr(cause, "actor_init_failed", False):
                raise WorkerLost(first_line(cause).rstrip(".")) from None
            raise

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _arrange(self, places: list[tuple[WorkerInfo, str, int]]) -> None:
        """Order the ring by node, so that only one hop from each crosses the network."""
        infos, nodes, shared = zip(*places, strict=True)
        order, self.workers = sorted(range(len(nodes)), key=lambda n: nodes.index(nodes[n])), []
        self._actors = [self._actors[number] for number in order]
        for info, node in ((infos[number], nodes[number]) for number in order):
            share = replace(info.capacity, host=info.capacity.host // nodes.count(node))
            self.workers.append(replace(info, capacity=share))
        # Where /dev/shm is too small for the store, Ray puts it on disk.
        stores = {n: own.get("object_store_memory", 0) for n, own in _live_nodes().items()}
        limits = dict(zip(nodes, shared, strict=True)).items()
        self.store_bytes = int(sum(min(stores.get(node, 0), limit) for node, limit in limits))

    def _wait_for_workers(self, need: str, timeout: int, nodes: set[str]) -> list[Any]:
        handles = [actor.place.remote() for actor in self._actors]
        started = reported = time.monotonic()
        while waiting := ray.wait(handles, num_returns=len(handles), timeout=1)[1]:
            early_warning.stop_if_received()
            # Ray notices a dead node only after some seconds, and we may have counted on it.
            if nodes - _live_nodes().keys():
                raise WorkerLost("its node has gone")
            free, now = ray.available_resources(), time.monotonic()
            state = (
                f"{len(waiting)} of {len(handles)} workers, which need {need} each; the cluster "
                f"has {free.get('GPU', 0):g} GPU and {free.get('CPU', 0):g} CPU free"
            )
            if now - started > timeout:
                raise UserError(
                    f"Waited {timeout} s for {state}. Lower --workers, add nodes, or raise "
                    "--resource-timeout."
                )
            if now - reported > _REPORT_SECONDS:
                log.info("Waiting for %s", state)
                reported = now
        return [self.get(handle) for handle in handles]


def _live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _size(
    options: WorkerOptions, blocks: int, nodes: list[Resources], earlier: list[WorkerInfo]
) -> tuple[int, int]:
    """The number of workers, and the GPUs of each."""
    each = options.gpus_per_worker
    present = sum(int(node.get("GPU", 0)) // each * each for node in nodes)
    on_gpus = options.device == "cuda" or each > 1 or any(worker.gpu_ids for worker in earlier)
    # Only a cluster that was there before this job can have an autoscaler.
    could_grow = not earlier and cluster_address(options) is not None
    if options.device == "cpu" or not (on_gpus or present or (could_grow and scalable_gpus())):
        cpu_nodes = sum(1 for node in nodes if node.get("CPU"))
        return worker_count(replace(options, device="cpu"), 0, blocks, max(1, cpu_nodes)), 0
    if earlier:
        return max(1, min(len(earlier), present // each)), each
    # GPUs that aren't there yet are asked for, and waited for: the cluster may grow.
    if options.workers is not None:
        return min(options.workers, blocks), each
    return worker_count(options, present or each, blocks), each


def _announce(workers: list[WorkerInfo], gpus: bool) -> None:
    for number, worker in enumerate(workers):
        place = f"{worker.host}, pid {worker.pid}" + (f", GPU {worker.gpu_ids}" if gpus else "")
        log.info("Worker %d: %s, on %s, threads: %d", number, place, worker.device, worker.threads)


def _threads(nodes: list[Resources], workers: int, gpus: int) -> int:
    """Every worker gets this many threads, since a sum's rounding depends on their number."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    if gpus:
        return max(1, min((int(n.get("CPU", 0) * gpus // n["GPU"]) for n in nodes), default=1))
    return max(1, _cpu_share(nodes, workers))


def _cpu_share(nodes: list[Resources], workers: int) -> int:
    """The most whole cores that each worker can have; 0 if there are too few for one each."""
    counts = [int(node["CPU"]) for node in nodes]
    shares = range(1, max(counts, default=0) + 1)
    return max((n for n in shares if sum(count // n for count in counts) >= workers), default=0)
