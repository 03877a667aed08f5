"""This job's share of its machine. Left alone, Ray and we would count on the whole of it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 2**20


@dataclass(frozen=True)
class Allocation:
    cpus: int
    gpus: int
    memory: int  # bytes


def allocation(variables: Mapping[str, str]) -> Allocation:
    """From Slurm's variables, where there are any."""
    cpus = int(variables.get("SLURM_CPUS_ON_NODE") or cores())
    devices = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("HIP_VISIBLE_DEVICES", "")
    gpus = len(set(devices.split(",")) - {"", "-1", "NoDevFiles"})
    # Ray shows a worker only its own GPUs.
    counts = {"NODE": 1, "GPU": int(variables.get("SLURM_GPUS_ON_NODE") or gpus), "CPU": cpus}
    sizes = (int(variables.get(f"SLURM_MEM_PER_{unit}") or 0) * n for unit, n in counts.items())
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    # Slurm's --mem=0 asks for all of the machine's memory.
    limits = (next(filter(None, sizes), 0) * MIB, int(limit) if limit.isdecimal() else 0)
    return Allocation(cpus, gpus, min([psutil.virtual_memory().total, *filter(None, limits)]))


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
