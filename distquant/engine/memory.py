"""The memory that a worker has, and what a job will need of it, worked out from shapes alone."""

import logging
from dataclasses import dataclass, replace
from math import ceil, prod, sqrt
from typing import Literal

import torch
from rich.filesize import decimal

from distquant.engine.timing import H100, BlockTime, block_time
from distquant.errors import UserError
from distquant.model.deferred import GPU_VALUES
from distquant.model.experts import DOWN
from distquant.model.layout import BlockLayout
from distquant.model.runner import is_large
from distquant.model.source import Source
from distquant.quant.batches import SAMPLED_FIRST_TOKENS, SAMPLED_ROWS, TokenCounts
from distquant.quant.fisher import fisher_values
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.quant.rounder import gptq_runs
from distquant.store.result import block_result_bytes

log = logging.getLogger(__name__)

REMEDY = (
    "Lower --span, --batch-size or --seq-len, or give a worker more: --gpus-per-worker, or memory."
)
HIDDEN_SHARE = 0.25  # of a memory, at most, for hidden states
# Estimates are good to about a quarter, so only a need this far over the supply is refused. Nor
# does a span, or states that stay on a GPU, take more than the supply over this.
CLEAR_MISS = 1.25
# Python, torch and transformers, before any tensor; and CUDA's context on a GPU.
PROCESS_BYTES = 500 * 10**6
CUDA_BYTES = 700 * 10**6
KEPT_BYTES = 4 * 10**9  # of disk, for keeping every block's input for the way back
_GPTQ_BYTES = 26  # for a weight: it, its errors, code and scale, and copies while they are sorted
UNSAVED_BYTES = {"cpu": 64 * 10**6, "gpu": 4 * 10**9}  # that a worker lets wait for the disk

Home = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Capacity:
    host: int  # a worker's share of its node's
    gpus: int = 0  # a worker's GPUs together
    spread: bool = False  # it has several, so it smooths and rounds on the host


def usual_gpus(count: int) -> Capacity:
    """For planning, before any worker has started: H100s, each with an eighth of a usual node."""
    return Capacity(120 * 10**9 * max(count, 1), 80 * 10**9 * count, count > 1)


def hidden_bytes(source: Source, tokens: int) -> int:
    return tokens * source.arch.state_size * source.dtype.itemsize


def ran_out(error: Exception) -> bool:
    # torch reports a failed allocation on the host as a plain RuntimeError.
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


@dataclass(frozen=True)
class Needs:
    """In bytes. Memory is for one worker, and leaves out the hidden states, which can spill."""

    resident: int  # a block with its statistics and Hessians, for as long as its span lasts
    running: int  # for a micro-batch
    finishing: int
    on_gpu: int  # a GPU's larger runs of experts add this
    table: int  # the embedding, or the head
    read_ahead: int  # on a CPU
    pinned: int  # a block on its way to a GPU
    result: int
    hidden: int
    statistics: int  # on disk
    kept: int  # on disk, for a backward lap
    stride: int  # which keeps the input of one in this many blocks
    time: BlockTime  # on a GPU

    def gpu_parts(self, span: int = 1, spread: bool = False) -> dict[str, int]:
        parts = self._busy(span, 0 if spread else self.finishing)
        parts["working_room"] += self.on_gpu
        return {"cuda": CUDA_BYTES, **parts}

    def cpu_parts(self, span: int = 1) -> dict[str, int]:
        parts = self._busy(span, self.finishing)
        return {"python": PROCESS_BYTES, **parts, "next_span": span * self.read_ahead}

    def beside_gpu_parts(self, span: int = 1, spread: bool = False) -> dict[str, int]:
        """This span and the next are pinned, as are the results that wait for the disk."""
        unsaved = min(span * self.result, UNSAVED_BYTES["gpu"] + self.result)
        return {
            "python": PROCESS_BYTES,
            "this_span": max(span * self.pinned, _pinned(self.table)),
            "next_span": span * self.pinned,
            "unsaved_results": ceil(1.5 * unsaved),
            "working_room": self.resident - self.read_ahead + self.finishing if spread else 0,
        }

    def gpu(self, span: int = 1, spread: bool = False) -> int:
        return sum(self.gpu_parts(span, spread).values())

    def on_cpu(self, span: int = 1) -> int:
        return sum(self.cpu_parts(span).values())

    def against(self, has: Capacity, span: int) -> dict[str, tuple[int, int]]:
        """For each kind of memory, the need and the supply."""
        if not has.gpus:
            return {"host": (self.on_cpu(span), has.host)}
        host = sum(self.beside_gpu_parts(span, has.spread).values())
        return {"GPU": (self.gpu(span, has.spread), has.gpus), "host": (host, has.host)}

    def longest_span(self, has: Capacity, blocks: int) -> int:
        def fits(span: int) -> bool:
            return all(CLEAR_MISS * need <= have for need, have in self.against(has, span).values())

        return max(filter(fits, range(1, blocks + 1)), default=1)

    def home(self, has: Capacity, span: int) -> Home:
        """Where a lone worker keeps the states between its spans."""
        for kind, (need, have) in self.against(has, span).items():
            if self.hidden <= min(HIDDEN_SHARE * have, have / CLEAR_MISS - need):
                return "host" if has.gpus and kind == "host" else "device"
        return "disk"

    def with_streams(self, streams: int) -> "Needs":
        """For that many versions of the model side by side."""
        more = {name: streams * getattr(self, name) for name in ("resident", "hidden", "table")}
        return replace(self, **more, time=self.time.with_streams(streams))

    def _busy(self, span: int, finishing: int) -> dict[str, int]:
        parts = {"this_span": span * self.resident, "working_room": max(self.running, finishing)}
        # The embedding joins a longer span. Beside spans of 1 it has a turn of its own.
        table = self.table if span > 1 else max(0, self.table - sum(parts.values()))
        return parts | {"embedding": table}


def reads_ahead(source: Source, on_gpu: bool) -> bool:
    """On a CPU, reading a large block takes far less time than running it, and as much memory."""
    return on_gpu or not any(is_large(source.arch, index) for index in _kinds(source))


def needs_of(source: Source, plans: list[Plan], work: TokenCounts) -> Needs:
    arch, size, hidden = source.arch, source.dtype.itemsize, hidden_bytes(source, work.tokens)
    # The square root takes the least disk, for one more forward lap in all.
    stride = ceil(sqrt(arch.blocks + 1)) if (arch.blocks + 1) * hidden > KEPT_BYTES else 1
    needs = [_block_needs(source, index, plans, work) for index in _kinds(source)]
    most = {name: max(each[name] for each in needs) for name in needs[0]}
    table = sum(prod(source.checkpoint[n].shape) for n in arch.tables if n in source.checkpoint)
    share = source.expert_share
    statistics = sum(_statistics_bytes(layout, size, share) for layout in arch.layouts)
    return Needs(
        **most | {"read_ahead": most["read_ahead"] * reads_ahead(source, on_gpu=False)},
        table=table * size * bool(work.tokens),
        hidden=hidden,
        stride=stride,
        kept=hidden * (arch.blocks // stride + stride + 2) * any(map(_goes_backwards, plans)),
        statistics=statistics * bool(work.tokens),
        time=block_time(source, plans, work, H100),
    )


def _block_needs(
    source: Source, index: int, plans: list[Plan], work: TokenCounts
) -> dict[str, int]:
    """Those fields of `Needs` that depend on the kind of block."""
    layout, size = source.arch.block(index), source.dtype.itemsize
    tensors, linears = _tensor_bytes(source, index), layout.linears.values()
    largest = max((prod(each.shape[-2:]) for each in linears), default=0)
    widest = max((each.shape[-1] for each in linears), default=0)
    # The feed-forward's three activations, the observer's float32 copy, and the residual's.
    running = work.batch_tokens * (widest * (3 * size + 4) + 6 * source.arch.state_size * size)
    # Codes, or else smoothed floats. Matrices are in float32 one at a time.
    result = max((block_result_bytes(source, plan, index) for plan in plans), default=0)
    finishing = result + 12 * largest
    on_gpu = 16 * min(GPU_VALUES, layout.experts * largest)
    resident = sum(tensors) + 2 * _statistics_bytes(layout, size, 1.0) * bool(work.tokens)
    if source.stored_bits and not is_large(source.arch, index):  # few experts are decoded too
        resident += size * sum(prod(each.shape) for each in linears if each.experts)
    if any(map(_goes_backwards, plans)):  # autograd keeps the activations, and we their gradients
        running *= 3
    if any(plan.max_size is not None for plan in plans):
        dense = sum(prod(each.shape) for each in linears if not each.experts)
        resident += 2 * (result + size * dense)  # both recipes' codes, and dense layers' errors
        running += 8 * largest  # a matrix's errors, in float32
    if any(plan.method.needs_hessians for plan in plans):  # the Hessians, and factorizing one
        resident += 4 * sum(
            len(layout.site_keys(s)) * layout.channels(s) ** 2 for s in layout.sites
        )
        with_rows = any(plan.method.needs_gradients for plan in plans)
        resident += 4 * fisher_values(layout) if with_rows else 0
        on_cpu = _gptq_bytes(layout, with_rows, on_gpu=False)
        finishing = result + on_cpu
        on_gpu = max(on_gpu, _gptq_bytes(layout, with_rows, on_gpu=True) - on_cpu)
    return {
        "resident": resident,
        "running": running,
        "finishing": finishing,
        "on_gpu": on_gpu,
        "read_ahead": sum(tensors),
        "pinned": sum(map(_pinned, tensors)),
        "result": result,
    }


def _gptq_bytes(layout: BlockLayout, with_rows: bool, on_gpu: bool) -> int:
    """Return the most that GPTQ holds. It takes one layer at a time, and a run of its experts."""
    most = 0
    for layer in layout.linears.values():
        height, width = layer.shape[-2:]
        experts = ceil((layer.experts or 1) / len(gptq_runs(layer, on_gpu)))
        # Experts share the factor on the residual stream's side. Each has its own on the other.
        columns = 4 * width**2 * (experts if layer.role == DOWN else 1)
        rows = 4 * height**2 * (1 if layer.role == DOWN else experts) if with_rows else 0
        rounding = _GPTQ_BYTES * experts * height * width
        # While a factor is made, there are three matrices of its size.
        most = max(most, 3 * columns, columns + 3 * rows, columns + rows + rounding)
    return ceil(1.1 * most)  # for the sampled rows, and what else is small


def _goes_backwards(plan: Plan) -> bool:
    return plan.method.needs_gradients or plan.max_size is not None


def _tensor_bytes(source: Source, index: int) -> list[int]:
    """A block as it is read: each layer, then all else. Published experts stay in their codes."""
    size, linears = source.dtype.itemsize, source.arch.block(index).linears.values()
    values = [prod(each.shape) for each in linears]
    bits = [
        source.stored_bits if each.experts and source.stored_bits else 8 * size for each in linears
    ]
    rest = (source.block_size(index) - sum(values)) * size
    return [*(count * each // 8 for count, each in zip(values, bits, strict=True)), rest]


def _pinned(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def _statistics_bytes(layout: BlockLayout, size: int, expert_share: float) -> int:
    """A file holds only those of the sampled rows that were routed to each expert."""
    rows, total = SAMPLED_ROWS + SAMPLED_FIRST_TOKENS, 0.0
    for site in layout.sites:
        each = rows * (expert_share if site.per_expert else 1) * size + 12
        total += len(layout.site_keys(site)) * layout.channels(site) * each
    return ceil(total)


def variants_that_fit(source: Source, work: TokenCounts, memory: int) -> int:
    """How many quantized models can be scored at once: each has a block and hidden states."""
    block = max(map(source.block_size, _kinds(source))) * source.dtype.itemsize
    each = block + hidden_bytes(source, work.tokens + 2 * work.batch_tokens)
    fixed = needs_of(source, [replace(FLOAT_PLAN, smooth="all")], work).on_cpu() + each
    # Count on half the memory, since workers may share a machine.
    return max(1, (memory // 2 - fixed) // each)


def check_memory(needs: Needs, has: Capacity, span: int, node: str) -> None:
    for kind, (need, have) in needs.against(has, span).items():
        if need > have:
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
