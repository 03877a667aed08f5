"""The memory that a worker has, and the memory that a job needs, estimated from shapes alone."""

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
from distquant.quant.rounder import gptq_chunks
from distquant.store.result import block_result_bytes

log = logging.getLogger(__name__)

REMEDY = (
    "Lower --span, --batch-size or --seq-len, or give each worker more memory, as with "
    "--gpus-per-worker. With 4 bits or fewer, --rounding nearest needs less too."
)
# The hidden states may take at most this share of a GPU's or a host's memory.
HIDDEN_SHARE = 0.25
# Estimates are good to about a quarter. So a job is refused only if it needs this many times the
# memory that there is, and our own choices use at most the memory divided by this.
ESTIMATE_MARGIN = 1.25
PROCESS_BYTES = 500 * 10**6  # Python, torch and transformers, before any tensor.
CUDA_BYTES = 700 * 10**6  # CUDA's context on a GPU.
# A backward pass keeps every block's input only if they all fit in this much disk.
KEPT_BYTES = 4 * 10**9
# A worker lets this many bytes of tensors wait for the disk.
UNSAVED_BYTES = {"cpu": 64 * 10**6, "gpu": 4 * 10**9}

_FLOAT32_BYTES = 4
# GPTQ holds a weight, its errors, its code and scale, and copies of these while they are sorted.
_GPTQ_BYTES_PER_WEIGHT = 26
_GPTQ_MARGIN = 1.1  # For the sampled rows, and other small tensors.
_USUAL_GPU_BYTES = 80 * 10**9
_USUAL_HOST_BYTES_PER_GPU = 120 * 10**9

# The place where a worker that is alone in the ring keeps the hidden states between its spans.
Home = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Capacity:
    """The memory that one worker has, in bytes."""

    host: int  # The worker's share of its node's memory.
    gpus: int = 0  # The memory of all its GPUs together.
    spread: bool = False  # Whether it has several GPUs, and so smooths and rounds on the host.


def assumed_capacity(count: int) -> Capacity:
    """Return the capacity to assume for a worker with `count` GPUs, before any worker has started.

    The GPUs are taken to be H100s, each with an eighth of a usual node's host memory.
    """
    return Capacity(
        host=_USUAL_HOST_BYTES_PER_GPU * max(count, 1),
        gpus=_USUAL_GPU_BYTES * count,
        spread=count > 1,
    )


@dataclass(frozen=True)
class Needs:
    """The memory and disk that a job needs, in bytes, and the time that its average block takes.

    Memory is for one worker. The methods' totals leave out the hidden states, which can spill. In
    the methods, `span` is the number of blocks that a worker holds, and `spread` is `Capacity`'s.
    """

    resident: int  # A block with its statistics and Hessians, for as long as its span lasts.
    running: int  # Working room for passing one micro-batch through a block.
    finishing: int  # Working room for smoothing and rounding a block.
    gpu_extra: int  # Further working room on a GPU, which takes more experts at a time.
    table: int  # The embedding table, or the head.
    read_ahead: int  # A block that a CPU worker reads before its span starts.
    pinned: int  # A block in pinned host memory, on its way to a GPU.
    result: int  # A quantized block.
    hidden: int  # The hidden states of all the micro-batches.
    statistics: int  # Disk for all the blocks' statistics.
    kept: int  # Disk for the inputs that a backward pass needs.
    stride: int  # The input of one in this many blocks is kept for a backward pass.
    time: BlockTime  # On an H100.

    def gpu_parts(self, span: int = 1, spread: bool = False) -> dict[str, int]:
        """Return a GPU worker's need of GPU memory, by purpose."""
        parts = self._computing_parts(span, finishing=0 if spread else self.finishing)
        parts["working_room"] += self.gpu_extra
        return {"cuda": CUDA_BYTES, **parts}

    def cpu_parts(self, span: int = 1) -> dict[str, int]:
        """Return a CPU worker's need of memory, by purpose."""
        parts = self._computing_parts(span, self.finishing)
        return {"python": PROCESS_BYTES, **parts, "next_span": span * self.read_ahead}

    def gpu_worker_host_parts(self, span: int = 1, spread: bool = False) -> dict[str, int]:
        """Return a GPU worker's need of host memory, by purpose.

        This span and the next are pinned, and so are the results that wait for the disk.
        """
        unsaved = min(span * self.result, UNSAVED_BYTES["gpu"] + self.result)
        working_room = 0
        if spread:
            working_room = self.resident - self.read_ahead + self.finishing
        return {
            "python": PROCESS_BYTES,
            "this_span": max(span * self.pinned, _pinned_bytes(self.table)),
            "next_span": span * self.pinned,
            "unsaved_results": ceil(1.5 * unsaved),  # Pinning adds about half, on average.
            "working_room": working_room,
        }

    def gpu_bytes(self, span: int = 1, spread: bool = False) -> int:
        """Return a GPU worker's whole need of GPU memory."""
        return sum(self.gpu_parts(span, spread).values())

    def cpu_bytes(self, span: int = 1) -> int:
        """Return a CPU worker's whole need of memory."""
        return sum(self.cpu_parts(span).values())

    def needed_and_available(self, capacity: Capacity, span: int) -> dict[str, tuple[int, int]]:
        """Return the bytes needed and available, for a worker's "GPU" memory and then "host"."""
        if not capacity.gpus:
            return {"host": (self.cpu_bytes(span), capacity.host)}
        host_bytes = sum(self.gpu_worker_host_parts(span, capacity.spread).values())
        return {
            "GPU": (self.gpu_bytes(span, capacity.spread), capacity.gpus),
            "host": (host_bytes, capacity.host),
        }

    def longest_span(self, capacity: Capacity, blocks: int) -> int:
        """Return the longest span that fits in a worker's memory with a margin, or 1 if none."""

        def fits(span: int) -> bool:
            memories = self.needed_and_available(capacity, span).values()
            return all(ESTIMATE_MARGIN * needed <= available for needed, available in memories)

        return max(filter(fits, range(1, blocks + 1)), default=1)

    def home(self, capacity: Capacity, span: int) -> Home:
        """Return the fastest place with room for a lone worker's hidden states between spans."""
        for kind, (needed, available) in self.needed_and_available(capacity, span).items():
            room = min(HIDDEN_SHARE * available, available / ESTIMATE_MARGIN - needed)
            if self.hidden <= room:
                # For a CPU worker, the host is the device.
                return "host" if capacity.gpus and kind == "host" else "device"
        return "disk"

    def with_streams(self, streams: int) -> "Needs":
        """Return the needs of running this many versions of the model side by side."""
        return replace(
            self,
            resident=streams * self.resident,
            hidden=streams * self.hidden,
            table=streams * self.table,
            time=self.time.with_streams(streams),
        )

    def _computing_parts(self, span: int, finishing: int) -> dict[str, int]:
        """Return the need of memory on the device that computes, by purpose."""
        blocks = span * self.resident
        working_room = max(self.running, finishing)
        embedding = self.table
        if span == 1:
            # The embedding is then a span of its own, and counts only where it outweighs a block.
            embedding = max(0, self.table - blocks - working_room)
        return {"this_span": blocks, "working_room": working_room, "embedding": embedding}


def estimate_needs(
    source: Source, plans: list[Plan], work: TokenCounts, measures_costs: bool = False
) -> Needs:
    """Estimate what it takes to quantize a model by all these `plans`, with this much text.

    Set `measures_costs` if a backward pass measures the layers' costs, even with no size budget.
    """
    measures_costs = measures_costs or any(plan.max_size is not None for plan in plans)
    arch = source.arch
    itemsize = source.dtype.itemsize
    hidden = hidden_bytes(source, work.tokens)

    stride = 1
    if (arch.blocks + 1) * hidden > KEPT_BYTES:
        # This stride takes the least disk, and costs one more forward pass in all.
        stride = ceil(sqrt(arch.blocks + 1))
    kept = 0
    if _has_backward_pass(plans, measures_costs):
        # These are the strided inputs, all those between two of them, and two sets of gradients.
        kept = hidden * (arch.blocks // stride + stride + 2)

    table = 0
    statistics = 0
    if work.tokens:
        tables = [source.checkpoint[name] for name in arch.tables if name in source.checkpoint]
        table = itemsize * sum(prod(tensor.shape) for tensor in tables)
        for layout in arch.layouts:
            statistics += _statistics_bytes(layout, itemsize, source.expert_share)

    blocks = [
        _block_needs(source, index, plans, work, measures_costs)
        for index in _distinct_blocks(source)
    ]
    largest = {name: max(block[name] for block in blocks) for name in blocks[0]}
    if not reads_ahead(source, on_gpu=False):
        largest["read_ahead"] = 0
    return Needs(
        **largest,
        table=table,
        hidden=hidden,
        stride=stride,
        kept=kept,
        statistics=statistics,
        time=block_time(source, plans, work, H100, measures_costs),
    )


def check_memory(needs: Needs, capacity: Capacity, span: int, node: str) -> None:
    """Refuse a job that clearly needs more memory than a worker has. Warn if it is a near miss."""
    for kind, (needed, available) in needs.needed_and_available(capacity, span).items():
        if needed <= available:
            continue
        problem = (
            f"A worker needs about {decimal(needed)} of {kind} memory, and has "
            f"{decimal(available)} on {node}."
        )
        if needed > ESTIMATE_MARGIN * available:
            raise UserError(f"{problem} {REMEDY}")
        log.warning("%s It may run out.", problem)


def variants_that_fit(source: Source, work: TokenCounts, memory: int) -> int:
    """Return how many quantized versions of a model can be scored at once in `memory` bytes.

    Each version holds a block and hidden states, and so does the float model.
    """
    largest_block = max(source.block_size(index) for index in _distinct_blocks(source))
    states = hidden_bytes(source, work.tokens + 2 * work.batch_tokens)
    per_variant = largest_block * source.dtype.itemsize + states

    smoothing_plan = replace(FLOAT_PLAN, smooth="all")
    fixed = estimate_needs(source, [smoothing_plan], work).cpu_bytes() + per_variant
    # Count on only half the memory, since workers may share a machine.
    return max(1, (memory // 2 - fixed) // per_variant)


def hidden_bytes(source: Source, tokens: int) -> int:
    """Return the size of the states that pass between two blocks, for this many tokens."""
    return tokens * source.arch.state_size * source.dtype.itemsize


def reads_ahead(source: Source, on_gpu: bool) -> bool:
    """Return whether a worker reads its next span's weights while it computes the current span.

    A CPU worker doesn't read large blocks ahead, since that would save little time, and double the
    memory.
    """
    return on_gpu or not any(is_large(source.arch, index) for index in _distinct_blocks(source))


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error means that the host or a GPU ran out of memory."""
    # torch reports a failed allocation on the host as a plain RuntimeError.
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _block_needs(
    source: Source, index: int, plans: list[Plan], text: TokenCounts, measures_costs: bool
) -> dict[str, int]:
    """Return the fields of `Needs` that depend on a block's layout, for block `index`."""
    layout = source.arch.block(index)
    linears = layout.linears.values()
    itemsize = source.dtype.itemsize
    tensor_sizes = _tensor_bytes(source, index)
    largest_matrix = max((prod(linear.shape[-2:]) for linear in linears), default=0)

    resident = sum(tensor_sizes)
    if text.tokens:
        resident += 2 * _statistics_bytes(layout, itemsize, expert_share=1.0)
    if source.stored_bits and not is_large(source.arch, index):
        # A small block holds its published experts in decoded form too.
        resident += itemsize * sum(prod(linear.shape) for linear in linears if linear.experts)

    running = _activation_bytes(source, layout, text.batch_tokens)
    if _has_backward_pass(plans, measures_costs):
        running *= 3  # Autograd keeps the activations, and we keep their gradients.

    # Nearest rounding holds the result, and a few float32 copies of the matrices that it works on.
    result = max((block_result_bytes(source, plan, index) for plan in plans), default=0)
    finishing = result + 3 * _FLOAT32_BYTES * largest_matrix
    gpu_extra = 4 * _FLOAT32_BYTES * min(GPU_VALUES, layout.experts * largest_matrix)

    if measures_costs:
        # Measuring holds two recipes' codes and errors: all the dense layers', and one more
        # matrix's in float32.
        dense_weights = sum(prod(linear.shape) for linear in linears if not linear.experts)
        resident += 2 * (result + itemsize * dense_weights)
        running += 2 * _FLOAT32_BYTES * largest_matrix

    if any(plan.method.needs_hessians for plan in plans):
        with_gradients = any(plan.method.needs_gradients for plan in plans)
        resident += _hessian_bytes(layout, with_gradients)
        gptq_on_cpu = _gptq_bytes(layout, with_gradients, on_gpu=False)
        gptq_on_gpu = _gptq_bytes(layout, with_gradients, on_gpu=True)
        finishing = result + gptq_on_cpu
        gpu_extra = max(gpu_extra, gptq_on_gpu - gptq_on_cpu)

    return {
        "resident": resident,
        "running": running,
        "finishing": finishing,
        "gpu_extra": gpu_extra,
        "read_ahead": sum(tensor_sizes),
        "pinned": sum(_pinned_bytes(size) for size in tensor_sizes),
        "result": result,
    }


def _activation_bytes(source: Source, layout: BlockLayout, tokens: int) -> int:
    """Return the most that a block's activations take while this many tokens pass through it."""
    itemsize = source.dtype.itemsize
    widest_input = max((linear.shape[-1] for linear in layout.linears.values()), default=0)
    # The feed-forward network has three activations, and the observer makes a float32 copy of one.
    feed_forward = widest_input * (3 * itemsize + _FLOAT32_BYTES)
    residual_copies = 6 * source.arch.state_size * itemsize
    return tokens * (feed_forward + residual_copies)


def _hessian_bytes(layout: BlockLayout, with_gradients: bool) -> int:
    """Return the size of the Hessians of a block's inputs and, if asked, of its gradients."""
    values = sum(len(layout.site_keys(site)) * layout.channels(site) ** 2 for site in layout.sites)
    if with_gradients:
        values += fisher_values(layout)
    return _FLOAT32_BYTES * values


def _gptq_bytes(layout: BlockLayout, with_gradients: bool, on_gpu: bool) -> int:
    """Return the peak memory of GPTQ, which takes one layer, or one chunk of experts, at a time.

    GPTQ holds a Cholesky factor for the columns, and another for the rows if `with_gradients` is
    set.
    """
    peak = 0
    for layer in layout.linears.values():
        height, width = layer.shape[-2:]
        experts = ceil((layer.experts or 1) / len(gptq_chunks(layer, on_gpu)))
        # Experts share the factor on the residual stream's side. On the other side, each expert has
        # a factor of its own.
        column_factors = _FLOAT32_BYTES * width**2 * (experts if layer.role == DOWN else 1)
        row_factors = 0
        if with_gradients:
            row_factors = _FLOAT32_BYTES * height**2 * (1 if layer.role == DOWN else experts)
        rounding = _GPTQ_BYTES_PER_WEIGHT * experts * height * width

        # While a factor is made, there are three matrices of its size.
        factorizing_columns = 3 * column_factors
        factorizing_rows = column_factors + 3 * row_factors
        while_rounding = column_factors + row_factors + rounding
        peak = max(peak, factorizing_columns, factorizing_rows, while_rounding)
    return ceil(_GPTQ_MARGIN * peak)


def _has_backward_pass(plans: list[Plan], measures_costs: bool) -> bool:
    return measures_costs or any(plan.method.needs_gradients for plan in plans)


def _tensor_bytes(source: Source, index: int) -> list[int]:
    """Return the sizes in which a block is read: each linear layer's, and then all the rest's.

    The experts of a checkpoint that was published in a quantized form stay in their codes.
    """
    itemsize = source.dtype.itemsize
    sizes = []
    other_values = source.block_size(index)
    for linear in source.arch.block(index).linears.values():
        bits = source.stored_bits if linear.experts and source.stored_bits else 8 * itemsize
        sizes.append(prod(linear.shape) * bits // 8)
        other_values -= prod(linear.shape)
    return [*sizes, other_values * itemsize]


def _pinned_bytes(size: int) -> int:
    """Return the memory that pinning `size` bytes takes: torch rounds up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def _statistics_bytes(layout: BlockLayout, itemsize: int, expert_share: float) -> int:
    """Return the size of a block's statistics, if each expert keeps this share of sampled rows.

    A file holds only the rows that were routed to each expert. In memory, each has room for all.
    """
    sampled_rows = SAMPLED_ROWS + SAMPLED_FIRST_TOKENS
    total = 0.0
    for site in layout.sites:
        rows = sampled_rows * expert_share if site.per_expert else sampled_rows
        per_channel = rows * itemsize + 3 * _FLOAT32_BYTES  # The rows, and three summary figures.
        total += len(layout.site_keys(site)) * layout.channels(site) * per_channel
    return ceil(total)


def _distinct_blocks(source: Source) -> list[int]:
    """Return the index of one block for each distinct layout in the model."""
    by_layout = {id(layout): index for index, layout in enumerate(source.arch.layouts)}
    return list(by_layout.values())
