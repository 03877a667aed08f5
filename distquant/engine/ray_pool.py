"""A pool whose workers are Ray actors.

Import this module only once Ray is connected, since Ray reads its settings when it is imported.
"""

import logging
import os
import shutil
import time
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from distquant.base import early_warning
from distquant.cluster.capacity import scalable_gpus
from distquant.config import WorkerOptions
from distquant.engine.pool import check_devices, cluster_address, worker_count
from distquant.engine.worker import Worker, WorkerInfo
from distquant.errors import UserError, WorkerLost, first_line

log = logging.getLogger(__name__)

Resources = dict[str, float]  # A node's resources as Ray lists them, such as "CPU" and "GPU".
_SECONDS_BETWEEN_WAITING_MESSAGES = 30


class _RayStore:
    """Ray's object store, as the `ObjectStore` that a worker expects."""

    share = staticmethod(ray.put)
    get = staticmethod(ray.get)


class _Placement(NamedTuple):
    """A worker that has started, and the node on which Ray has placed it."""

    worker: WorkerInfo
    node_id: str
    shared_memory_bytes: int  # The size of the node's /dev/shm.


class _Actor(Worker):
    """A worker that can also tell where Ray has placed it."""

    def placement(self) -> _Placement:
        shared_memory_bytes = shutil.disk_usage("/dev/shm").total
        node_id = ray.get_runtime_context().get_node_id()
        return _Placement(self.info(), node_id, shared_memory_bytes)


class RayPool:
    """A `Pool` of actors on the Ray cluster to which this process is connected."""

    def __init__(
        self, options: WorkerOptions, blocks: int, first_workers: list[WorkerInfo]
    ) -> None:
        """Start the workers and wait for them.

        If this pool replaces another, `first_workers` are those with which the job began. The new
        workers get as many threads as those had, so that they compute the same bytes.
        """
        nodes = _live_nodes()
        size, gpus = _workers_and_gpus(options, blocks, list(nodes.values()), first_workers)
        usable_nodes = [node for node in nodes.values() if node.get("GPU" if gpus else "CPU")]
        if first_workers:
            threads = first_workers[0].threads
        else:
            threads = _threads_per_worker(usable_nodes, size, gpus)
        cpus = _cpus_to_reserve(usable_nodes, size, gpus, threads)

        # Ray's restarts and retries stay off: they would go on silently with an empty worker.
        actor_class = ray.remote(_Actor).options(
            num_cpus=cpus, num_gpus=gpus, scheduling_strategy="SPREAD"
        )
        self._actors = [actor_class.remote(gpus, threads, _RayStore()) for _ in range(size)]
        self.options = options
        self.window = size
        try:
            need = f"{gpus} GPU" if gpus else f"{cpus} CPU"
            placements = self._wait_for_workers(need, options.resource_timeout, set(nodes))
            self._order_by_node(placements)
            self.store_bytes = _object_store_bytes(placements)
            _log_workers(self.workers, on_gpus=gpus > 0)
            check_devices(self.workers, options)
        except BaseException:
            self.close()
            raise

    def call(self, worker: int, method: str, *args: Any) -> Any:
        return getattr(self._actors[worker], method).remote(*args)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def get(self, handle: Any) -> Any:
        """Wait for a result. Raise a worker's expected errors bare, and its death as WorkerLost."""
        errors = ray.exceptions
        deaths = (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError)
        try:
            return ray.get(handle)
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else error
            if isinstance(cause, UserError | OSError | WorkerLost):
                raise cause from None
            # An error in the worker's constructor would only repeat in a new worker.
            if isinstance(cause, deaths) and not getattr(cause, "actor_init_failed", False):
                raise WorkerLost(first_line(cause).rstrip(".")) from None
            raise

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _wait_for_workers(self, need: str, timeout: int, node_ids: set[str]) -> list[_Placement]:
        """Wait up to `timeout` seconds for every actor to start, and return their placements.

        `need` says what one worker needs, for messages. `node_ids` are the nodes that were alive
        when the pool's size was chosen.
        """
        handles = [actor.placement.remote() for actor in self._actors]
        start_time = time.monotonic()
        last_message_time = start_time
        while True:
            _, waiting = ray.wait(handles, num_returns=len(handles), timeout=1)
            if not waiting:
                return [self.get(handle) for handle in handles]

            early_warning.stop_if_received()
            # Ray notices a dead node only after some seconds, and we may have counted on that node.
            if node_ids - _live_nodes().keys():
                raise WorkerLost("its node has gone")

            free = ray.available_resources()
            now = time.monotonic()
            awaited = (
                f"{len(waiting)} of {len(handles)} workers, which need {need} each; the cluster "
                f"has {free.get('GPU', 0):g} GPU and {free.get('CPU', 0):g} CPU free"
            )
            if now - start_time > timeout:
                raise UserError(
                    f"Waited {timeout} s for {awaited}. Lower --workers, add nodes, or raise "
                    "--resource-timeout."
                )
            if now - last_message_time > _SECONDS_BETWEEN_WAITING_MESSAGES:
                log.info("Waiting for %s", awaited)
                last_message_time = now

    def _order_by_node(self, placements: list[_Placement]) -> None:
        """Put each node's workers next to each other, and divide its host memory among them.

        Only one hop of the ring from each node then crosses the network.
        """
        node_ids = [placement.node_id for placement in placements]
        order = sorted(range(len(node_ids)), key=lambda number: node_ids.index(node_ids[number]))
        self._actors = [self._actors[number] for number in order]

        self.workers: list[WorkerInfo] = []
        for number in order:
            worker = placements[number].worker
            host_share = worker.capacity.host // node_ids.count(node_ids[number])
            capacity = replace(worker.capacity, host=host_share)
            self.workers.append(replace(worker, capacity=capacity))


def _live_nodes() -> dict[str, Resources]:
    """Return the resources of each node that is alive, by the node's id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _object_store_bytes(placements: list[_Placement]) -> int:
    """Return how much the object stores on the workers' nodes can hold in memory, together."""
    nodes = _live_nodes()
    in_memory = {}
    for placement in placements:
        store_size = nodes.get(placement.node_id, {}).get("object_store_memory", 0)
        # Where /dev/shm is too small for the store, Ray puts it on disk.
        in_memory[placement.node_id] = min(store_size, placement.shared_memory_bytes)
    return int(sum(in_memory.values()))


def _workers_and_gpus(
    options: WorkerOptions, blocks: int, nodes: list[Resources], first_workers: list[WorkerInfo]
) -> tuple[int, int]:
    """Return the number of workers to start on these nodes, and the number of GPUs for each."""
    per_worker = options.gpus_per_worker
    # A worker's GPUs must all be on one node.
    workers_that_fit = sum(int(node.get("GPU", 0)) // per_worker for node in nodes)

    if not _uses_gpus(options, workers_that_fit, first_workers):
        cpu_nodes = sum(1 for node in nodes if node.get("CPU"))
        on_cpus = replace(options, device="cpu")
        return worker_count(on_cpus, 0, blocks, cpu_default=max(1, cpu_nodes)), 0
    if first_workers:  # Go on with the GPUs that are left.
        return max(1, min(len(first_workers), workers_that_fit)), per_worker
    # GPUs that aren't there yet are asked for, and waited for, since the cluster may grow.
    if options.workers is not None:
        return min(options.workers, blocks), per_worker
    gpus = max(1, workers_that_fit) * per_worker
    return worker_count(options, gpus, blocks), per_worker


def _uses_gpus(
    options: WorkerOptions, workers_that_fit: int, first_workers: list[WorkerInfo]
) -> bool:
    """Return whether workers get GPUs: the job wants them, or the cluster has or can add some."""
    if options.device == "cpu":
        return False
    if options.device == "cuda" or options.gpus_per_worker > 1 or workers_that_fit:
        return True
    if first_workers:
        return any(worker.gpu_ids for worker in first_workers)
    # Only a cluster that was there before this job can have an autoscaler.
    return cluster_address(options) is not None and scalable_gpus() > 0


def _threads_per_worker(nodes: list[Resources], workers: int, gpus: int) -> int:
    """Return the number of threads for every worker, each of which has this many `gpus`.

    All workers get the same number, since the rounding of a sum depends on it.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    if gpus:
        core_shares = [int(node.get("CPU", 0) * gpus // node["GPU"]) for node in nodes]
        return max(1, min(core_shares, default=1))
    return max(1, _cores_per_worker(nodes, workers))


def _cpus_to_reserve(nodes: list[Resources], workers: int, gpus: int, threads: int) -> int:
    """Return how many cores Ray should set aside for each worker.

    A worker with a GPU reserves none. Nor do CPU workers that outnumber the cores.
    """
    if gpus:
        return 0
    if not nodes:
        return 1
    return min(threads, _cores_per_worker(nodes, workers))


def _cores_per_worker(nodes: list[Resources], workers: int) -> int:
    """Return the most whole cores that each worker can have, or 0 if there isn't one for each."""
    node_cores = [int(node["CPU"]) for node in nodes]
    for share in range(max(node_cores, default=0), 0, -1):
        workers_that_fit = sum(cores // share for cores in node_cores)
        if workers_that_fit >= workers:
            return share
    return 0


def _log_workers(workers: list[WorkerInfo], on_gpus: bool) -> None:
    for number, worker in enumerate(workers):
        place = f"{worker.host}, pid {worker.pid}"
        if on_gpus:
            place += f", GPU {worker.gpu_ids}"
        log.info("Worker %d: %s, on %s, threads: %d", number, place, worker.device, worker.threads)
