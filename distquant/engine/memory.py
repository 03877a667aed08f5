"""The memory that a worker has, and what a job will need of it, worked out from shapes alone."""

import logging
import os
from dataclasses import dataclass, replace
from math import ceil, prod, sqrt
from pathlib import Path
from typing import Literal

import psutil
import torch
from rich.filesize import decimal

from distquant.config import DataOptions
from distquant.errors import UserError
from distquant.model.layout import BlockLayout
from distquant.model.runner import is_large
from distquant.model.source import Source
from distquant.quant.batches import BATCH_TOKENS, SAMPLED_FIRST_TOKENS, SAMPLED_ROWS, Batch
from distquant.quant.fisher import fisher_values
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.quant.rounder import GPTQ_VALUES
from distquant.store.result import block_result_bytes

log = logging.getLogger(__name__)

REMEDY = "Lower --batch-size or --seq-len, or give a worker more: --gpus-per-worker, or memory."
HIDDEN_SHARE = 0.25  # of a memory, at most, for hidden states
# Estimates are good to about a quarter, so only a need this far over the supply is refused.
CLEAR_MISS = 1.25
# Python, torch and transformers, before any tensor; and CUDA's context on a GPU.
PROCESS_BYTES = 500 * 10**6
CUDA_BYTES = 700 * 10**6
KEPT_BYTES = 4 * 10**9  # of disk, for keeping every block's input for the way back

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
    return tokens * source.arch.state_size * source.dtype.itemsize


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
    kept: int  # on disk, for a backward lap
    stride: int  # which keeps the input of one in this many blocks


def reads_ahead(source: Source, on_gpu: bool) -> bool:
    """On a CPU, reading a large block takes far less time than running it, and as much memory."""
    return on_gpu or not any(is_large(source.arch, index) for index in _kinds(source))


def needs_of(source: Source, plans: list[Plan], work: TokenCounts) -> Needs:
    arch, size, hidden = source.arch, source.dtype.itemsize, hidden_bytes(source, work.tokens)
    # The square root takes the least disk, for one more forward lap in all.
    stride = ceil(sqrt(arch.blocks + 1)) if (arch.blocks + 1) * hidden > KEPT_BYTES else 1
    needs = [_block_needs(source, index, plans, work) for index in _kinds(source)]
    block, busy, codes = map(max, zip(*needs, strict=True))
    table = sum(prod(source.checkpoint[n].shape) for n in arch.tables if n in source.checkpoint)
    busy = max(busy, table * size if work.tokens else 0)
    return Needs(
        on_cpu=PROCESS_BYTES + busy + block * reads_ahead(source, on_gpu=False),
        gpu=CUDA_BYTES + busy,
        beside_gpu=PROCESS_BYTES + max(block, table * size) + block + codes,
        hidden=hidden,
        stride=stride,
        kept=hidden * (arch.blocks // stride + stride + 2) * any(map(_goes_backwards, plans)),
        statistics=sum(_statistics_bytes(layout, size) for layout in arch.layouts)
        * bool(work.tokens),
    )


def _block_needs(
    source: Source, index: int, plans: list[Plan], work: TokenCounts
) -> tuple[int, int, int]:
    """In bytes: a block as it is held, all that working on it takes, and its result."""
    layout, size = source.arch.block(index), source.dtype.itemsize
    block, linears = _block_bytes(source, index), layout.linears.values()
    largest = max((prod(each.shape[-2:]) for each in linears), default=0)
    widest = max((each.shape[-1] for each in linears), default=0)
    # The feed-forward's three activations, the observer's float32 copy, and the residual's.
    running = work.batch_tokens * (widest * (3 * size + 4) + 6 * source.arch.state_size * size)
    # Codes, or else smoothed floats. Matrices are in float32 one at a time.
    result = max((block_result_bytes(source, plan, index) for plan in plans), default=0)
    finishing = result + 12 * largest
    statistics = 2 * _statistics_bytes(layout, size) * bool(work.tokens)
    if any(map(_goes_backwards, plans)):  # autograd keeps the activations, and we their gradients
        running = 3 * running + 2 * result * any(plan.max_size is not None for plan in plans)
    if any(plan.method.needs_hessians for plan in plans):  # the Hessians, and factorizing one
        hessians = 4 * sum(len(layout.site_keys(s)) * layout.channels(s) ** 2 for s in layout.sites)
        hessians += 4 * fisher_values(layout) * any(p.method.needs_gradients for p in plans)
        rounding = 16 * max(widest**2, min(sum(prod(e.shape) for e in linears), GPTQ_VALUES))
        running, finishing = running + hessians, finishing + hessians + rounding
    return block, block + statistics + max(running, finishing), result


def _goes_backwards(plan: Plan) -> bool:
    return plan.method.needs_gradients or plan.max_size is not None


def _block_bytes(source: Source, index: int) -> int:
    """Experts that were published quantized are held so, and decoded too if they are few."""
    size, linears = source.dtype.itemsize, source.arch.block(index).linears.values()
    experts = sum(prod(each.shape) for each in linears if each.experts) * bool(source.stored_bits)
    decoded = source.block_size(index) - experts * is_large(source.arch, index)
    return decoded * size + experts * (source.stored_bits or 0) // 8


def _statistics_bytes(layout: BlockLayout, size: int) -> int:
    channels = sum(len(layout.site_keys(site)) * layout.channels(site) for site in layout.sites)
    return channels * (SAMPLED_ROWS + SAMPLED_FIRST_TOKENS + 6) * size


def variants_that_fit(source: Source, work: TokenCounts, memory: int) -> int:
    """How many quantized models can be scored at once: each has a block and hidden states."""
    block = max(map(source.block_size, _kinds(source))) * source.dtype.itemsize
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


def _kinds(source: Source) -> list[int]:
    """One block of each layout."""
    return list({id(layout): index for index, layout in enumerate(source.arch.layouts)}.values())
