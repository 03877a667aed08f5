"""The memory that a worker has, and where its hidden states fit."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch

from distquant.model.source import Source

REMEDY = "Lower --batch-size or --seq-len, or give a worker more: --gpus-per-worker, or memory."
HIDDEN_SHARE = 0.25  # of a memory, at most, for hidden states

Home = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Capacity:
    host: int
    gpus: int | None  # a worker's GPUs together

    def home_for(self, hidden_bytes: int) -> Home:
        if hidden_bytes <= HIDDEN_SHARE * (self.gpus or self.host):
            return "device"
        return "host" if hidden_bytes <= HIDDEN_SHARE * self.host else "disk"


def capacity(devices: list[torch.device]) -> Capacity:
    gpus = [torch.cuda.get_device_properties(d).total_memory for d in devices if d.type == "cuda"]
    return Capacity(host_memory(), sum(gpus) or None)


def home_for(hidden_bytes: int, devices: list[torch.device]) -> Home:
    return capacity(devices).home_for(hidden_bytes)


def host_memory() -> int:
    """The machine's memory, or less where a container or a Slurm allocation sets a limit."""
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    limits = [int(t) * unit for t, unit in ((limit, 1), (megabytes, 2**20)) if t.isdecimal()]
    return min([psutil.virtual_memory().total, *filter(None, limits)])


def hidden_bytes(source: Source, tokens: int) -> int:
    return tokens * source.arch.width * source.dtype.itemsize


def ran_out(error: Exception) -> bool:
    # torch reports a failed allocation on the host as a plain RuntimeError.
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
