"""The memory that a worker has, and what a job will need of it, worked out from shapes alone."""

import logging
import os
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Literal

import psutil
import torch
from rich.filesize import decimal

from distquant.config import DataOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.batches import BATCH_TOKENS, SAMPLED_FIRST_TOKENS, SAMPLED_ROWS, Batch
from distquant.quant.plan import FLOAT_PLAN, Plan

log = logging.getLogger(__name__)

REMEDY = "Lower --batch-size or --seq-len, or give a worker more: --gpus-per-worker, or memory."
HIDDEN_SHARE = 0.25  # of a memory, at most, for hidden states
# Estimates are good to about a quarter, so only a need this far over the supply is refused.
CLEAR_MISS = 1.25
# Python, torch and transformers, before any tensor; and CUDA's context on a GPU.
PROCESS_BYTES = 500 * 10**6
CUDA_BYTES = 700 * 10**6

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


def host_memory() -> int:
    """The machine's memory, or less where a container or a Slurm allocation sets a limit."""
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    limits = [int(t) * unit for t, unit in ((limit, 1), (megabytes, 2**20)) if t.isdecimal()]
    return min([psutil.virtual_memory().total, *filter(None, limits)])


def hidden_bytes(source: Source, tokens: int) -> int:
    return tokens * source.arch.hidden_size * source.dtype.itemsize


def ran_out(error: Exception) -> bool:
    # torch reports a failed allocation on the host as a plain RuntimeError.
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


@dataclass(frozen=True)
class TokenCounts:
    """The size of a calibration. Zero where none is needed."""

    tokens: int = 0
    batch_tokens: int = 0

    @classmethod
    def of(cls, batches: list[Batch]) -> "TokenCounts":
        sizes = [batch.tokens.size for batch in batches]
        return cls(sum(sizes), max(sizes, default=0))

    @classmethod
    def at_most(cls, options: DataOptions, max_positions: int) -> "TokenCounts":
        length = min(options.seq_len, max_positions)
        rows = min(options.samples, options.batch_size or max(1, BATCH_TOKENS // length))
        return cls(options.samples * length, rows * length)


@dataclass(frozen=True)
class Needs:
    """In bytes. Memory is for one worker, and leaves out the hidden states, which can spill."""

    on_cpu: int  # host memory, when that is where it computes
    gpu: int
    beside_gpu: int  # host memory, when it computes on a GPU
    hidden: int
    statistics: int


def needs_of(source: Source, plans: list[Plan], work: TokenCounts) -> Needs:
    arch, size = source.arch, source.dtype.itemsize
    block, table = _largest_block(source), arch.vocab_size * arch.hidden_size
    shapes = [linear.shape[-2:] for _, linear in arch.linears()]
    largest, widest = max(map(prod, shapes)), max(columns for _, columns in shapes)
    # The channels of each set of statistics, block by block.
    channels = [[b.channels(s) for s in b.sites for _ in b.site_keys(s)] for b in arch.layouts]
    # The feed-forward's three activations, the observer's float32 copy, and the residual's.
    running = work.batch_tokens * (widest * (3 * size + 4) + 6 * arch.hidden_size * size)
    # Smoothing makes a float32 block, and its check runs another if the original isn't one.
    smoothing = any(plan.smooth != "none" for plan in plans) * block * (4 if size == 4 else 8)
    finishing = smoothing + block + 8 * largest
    if any(plan.method.needs_hessians for plan in plans):  # the Hessians, and factorizing one
        hessians = 4 * max(sum(n**2 for n in sites) for sites in channels)
        running, finishing = running + hessians, finishing + hessians + 12 * widest**2
    busy = max(block * size + max(running, finishing), table * size if work.tokens else 0)
    ahead = block * size  # the next block, read meanwhile
    statistics = sum(map(sum, channels)) * (SAMPLED_ROWS + SAMPLED_FIRST_TOKENS + 6) * size
    return Needs(
        on_cpu=PROCESS_BYTES + busy + ahead,
        gpu=CUDA_BYTES + busy,
        beside_gpu=PROCESS_BYTES + max(block, table) * size + ahead + block,
        hidden=hidden_bytes(source, work.tokens),
        statistics=statistics if work.tokens else 0,
    )


def variants_that_fit(source: Source, work: TokenCounts, memory: int) -> int:
    """How many quantized models can be scored at once: each has a block and hidden states."""
    block = _largest_block(source) * source.dtype.itemsize
    each = block + hidden_bytes(source, work.tokens + 2 * work.batch_tokens)
    fixed = needs_of(source, [replace(FLOAT_PLAN, smooth="all")], work).on_cpu + each
    # Count on half the memory, since workers may share a machine.
    return max(1, (memory // 2 - fixed) // each)


def check_memory(needs: Needs, has: Capacity, node: str) -> None:
    host = needs.beside_gpu if has.gpus else needs.on_cpu
    for kind, need, have in (("GPU", needs.gpu, has.gpus), ("host", host, has.host)):
        if have and need > have:
            problem = (
                f"A worker needs about {decimal(need)} of {kind} memory, and has {decimal(have)} "
                f"on {node}."
            )
            if need > CLEAR_MISS * have:
                raise UserError(f"{problem} {REMEDY}")
            log.warning("%s It may run out.", problem)


def _largest_block(source: Source) -> int:
    layouts = source.arch.layouts
    return max(map(source.block_size, {layouts.index(layout) for layout in layouts}))
