"""Estimate how long a ring takes, from the work that `work.py` counts, and find its quickest shape.

A GPU's rates are assumptions. docs/scaling.md describes the method.
"""

from dataclasses import dataclass, replace
from math import ceil, prod
from statistics import fmean

from distquant.engine.work import BlockWork, Work
from distquant.model.source import Source
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import Plan
from distquant.store.result import block_result_bytes

# These three rates are in bytes a second, for one worker.
_READ_RATE = 2.4e9
_WRITE_RATE = 1.6e9
_HAND_OFF_RATE = 1.9e9
_START_SECONDS = 6
_RAY_START_SECONDS = 15
_SYNC_SECONDS = 1e-4
# A shorter span wins if its time is within this factor of the best: it needs less memory, and it
# loses less work in a crash.
_SHORTER_SPAN_TOLERANCE = 1.03


@dataclass(frozen=True)
class Rates:
    """The work that a device does in one second."""

    flops: float  # In 16 bits.
    float32_flops: float
    traffic: float  # Bytes that elementwise operations read and write.
    launches: float  # Operations that the host can start.
    on_gpu: bool

    def seconds(self, work: Work) -> float:
        """Return the time that `work` takes on this device."""
        computing = work.flops / self.flops + work.float32_flops / self.float32_flops
        computing += work.traffic / self.traffic
        launching = work.launches / self.launches
        if not self.on_gpu:
            return computing + launching
        # The host launches a GPU's next operations while the GPU runs the current ones.
        return max(computing, launching) + work.syncs * _SYNC_SECONDS


H100 = Rates(flops=400e12, float32_flops=50e12, traffic=2e12, launches=1e5, on_gpu=True)


def cpu_rates(cores: int) -> Rates:
    """Return the rates to assume for a CPU worker with this many cores."""
    return Rates(
        flops=250e9 * cores,
        float32_flops=150e9 * cores,
        traffic=30e9 * cores,
        launches=2e5,
        on_gpu=False,
    )


@dataclass(frozen=True)
class BlockTime:
    """The seconds that a job spends on one block, summed over all its passes."""

    running: float  # Passing all the micro-batches through the block.
    finishing: float  # Checking, smoothing and rounding it.
    reading: float
    saving: float
    hand_off: float  # Sending all the hidden states to the next worker, which a span does once.
    batches: int  # The number of micro-batches in those passes.
    exporting: float = 0.0

    def with_streams(self, streams: int) -> "BlockTime":
        """Return the time for running this many versions of the block side by side."""
        return replace(self, running=streams * self.running, hand_off=streams * self.hand_off)


def block_time(
    source: Source, plans: list[Plan], text: TokenCounts, rates: Rates, measures_costs: bool = False
) -> BlockTime:
    """Estimate the time that the model's average block takes, under all these `plans`.

    Set `measures_costs` if a backward pass measures the layers' costs, even with no size budget.
    """
    layouts = source.arch.layouts
    # Blocks with the same layout take the same time, so only the last of each is estimated.
    index_by_layout = {id(layout): index for index, layout in enumerate(layouts)}
    time_by_layout = {
        layout_id: _time_of_block(source, index, plans, text, rates, measures_costs)
        for layout_id, index in index_by_layout.items()
    }
    times = [time_by_layout[id(layout)] for layout in layouts]
    return replace(
        times[0],
        running=fmean(time.running for time in times),
        finishing=fmean(time.finishing for time in times),
        reading=fmean(time.reading for time in times),
        saving=fmean(time.saving for time in times),
        exporting=fmean(time.exporting for time in times),
    )


def _time_of_block(
    source: Source,
    index: int,
    plans: list[Plan],
    text: TokenCounts,
    rates: Rates,
    measures_costs: bool,
) -> BlockTime:
    """Estimate the time that block `index` takes, under all these `plans`."""
    work = BlockWork(source, index, text, rates.on_gpu)
    passes = work.passes(plans, measures_costs)

    itemsize = source.dtype.itemsize
    weights = sum(prod(layer.shape) for layer in source.arch.block(index).linears.values())
    weight_bytes = weights * (source.stored_bits or 8 * itemsize) / 8
    weight_reads = len(passes)
    if measures_costs or any(plan.max_size is not None for plan in plans):
        # Once the costs have decided each layer's format, the weights are read again to round them.
        weight_reads += 1

    state_bytes = text.tokens * source.arch.state_size * itemsize
    # Each backward pass reads the block's input from the disk, where a forward pass has put it.
    kept_bytes = state_bytes * (len(passes) - 1)
    result_bytes = sum(block_result_bytes(source, plan, index) for plan in plans)
    return BlockTime(
        running=sum(rates.seconds(one_pass) for one_pass in passes),
        finishing=sum(rates.seconds(work.finishing(plan)) for plan in plans),
        reading=(weight_reads * weight_bytes + kept_bytes) / _READ_RATE,
        saving=(result_bytes + kept_bytes) / _WRITE_RATE,
        hand_off=len(passes) * state_bytes / _HAND_OFF_RATE,
        batches=len(passes) * text.batches,
        exporting=result_bytes / _WRITE_RATE + result_bytes / _READ_RATE,
    )


def ring_seconds(time: BlockTime, blocks: int, workers: int, span: int) -> float:
    """Estimate the time in which `workers` get through `blocks`, each holding `span` at a time."""
    spans = ceil(blocks / span)
    spans_per_worker = ceil(spans / workers)

    reading = span * time.reading
    saving = span * time.saving
    passing = span * time.running
    if workers > 1:
        passing += time.hand_off
    computing = passing + span * time.finishing
    # A worker follows two micro-batches behind the one before it, which hands on one step late.
    lag = 2 * passing / max(time.batches, 1)

    # A worker reads its next span and saves its last one while it computes. It can start a span
    # only when the first micro-batch has gone all the way round the ring.
    round_trip = lag * workers if workers > 1 else 0.0
    between_spans = max(computing, reading, saving, round_trip)
    last_worker = (spans - 1) % workers
    last_span_starts = reading + (spans_per_worker - 1) * between_spans + lag * last_worker
    return last_span_starts + computing + saving


def job_seconds(time: BlockTime, blocks: int, workers: int, span: int, pool: int) -> float:
    """Estimate a whole job's time: starting, running the ring, and writing the export.

    The ring has `workers` of the `pool` workers that are started. All of those write the export.
    """
    starting = _START_SECONDS
    if pool > 1:
        starting += _RAY_START_SECONDS
    exporting = blocks * time.exporting / pool
    return starting + ring_seconds(time, blocks, workers, span) + exporting


def quickest_shape(
    time: BlockTime, blocks: int, worker_counts: range, spans: range
) -> tuple[int, int]:
    """Return the number of workers and the span, among those given, with the shortest estimate."""
    seconds_by_shape = {}
    for workers in worker_counts:
        seconds = {span: ring_seconds(time, blocks, workers, span) for span in spans}
        good_enough = _SHORTER_SPAN_TOLERANCE * min(seconds.values())
        shortest_span = min(span for span in spans if seconds[span] <= good_enough)
        seconds_by_shape[workers, shortest_span] = seconds[shortest_span]
    return min(seconds_by_shape, key=lambda shape: seconds_by_shape[shape])
