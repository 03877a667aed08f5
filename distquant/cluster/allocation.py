"""This job's share of its machine, which under Slurm or in a container is less than the whole."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
# These values of CUDA_VISIBLE_DEVICES name no GPU.
_NO_GPU = {"", "-1", "NoDevFiles"}


@dataclass(frozen=True)
class Allocation:
    """The CPUs, GPUs and bytes of memory that a job may use on one node."""

    cpus: int
    gpus: int
    memory: int


def allocation(variables: Mapping[str, str]) -> Allocation:
    """Return this job's share of the node, from its environment and from any container's limit."""
    cpus = int(variables.get("SLURM_CPUS_ON_NODE") or cores())
    devices = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("HIP_VISIBLE_DEVICES", "")
    gpus = len(set(devices.split(",")) - _NO_GPU)

    machine_memory = psutil.virtual_memory().total
    limits = (machine_memory, _slurm_memory(variables, cpus, gpus), _container_memory())
    return Allocation(cpus, gpus, memory=min(limit for limit in limits if limit))


def cores() -> int:
    """Return how many cores this process may use. Under Slurm, that is fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _slurm_memory(variables: Mapping[str, str], cpus: int, visible_gpus: int) -> int:
    """Return the bytes that Slurm gave the job on this node, or 0 if it set no limit.

    Slurm's own --mem=0 also means all of the machine's memory.
    """
    # Ray shows a worker only its own GPUs, so Slurm's count comes first.
    gpus = int(variables.get("SLURM_GPUS_ON_NODE") or visible_gpus)
    for unit, count in (("NODE", 1), ("GPU", gpus), ("CPU", cpus)):
        mib = count * int(variables.get(f"SLURM_MEM_PER_{unit}") or 0)
        if mib:
            return mib * MIB
    return 0


def _container_memory() -> int:
    """Return the memory limit of this process's container in bytes, or 0 if there is none."""
    if not _CONTAINER_MEMORY_LIMIT.exists():
        return 0
    limit = _CONTAINER_MEMORY_LIMIT.read_text().strip()
    return int(limit) if limit.isdecimal() else 0
