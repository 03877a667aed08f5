"""How long a ring will take, from the work that `work.py` counts, and which span is quickest.

A GPU's rates are assumptions. docs/scaling.md has the method.
"""

from dataclasses import dataclass, replace
from math import ceil, prod
from statistics import fmean

from distquant.engine.work import BlockWork, Work
from distquant.model.source import Source
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import Plan
from distquant.store.result import block_result_bytes

# Bytes a second, for one worker.
READING = 2.4e9
WRITING = 1.6e9
HANDING_ON = 1.9e9
_START_SECONDS = 6
_RAY_START_SECONDS = 15
_SYNC_SECONDS = 1e-4
# A shorter span that is this close wins: it needs less memory, and loses less work.
_AS_QUICK = 1.03


@dataclass(frozen=True)
class Rates:
    """What a device does in a second."""

    flops: float  # in 16 bits
    float32_flops: float
    traffic: float  # bytes that elementwise operations read and write
    launches: float  # that the host can start
    on_gpu: bool

    def seconds(self, work: Work) -> float:
        """The host starts a GPU's next operations while the GPU runs these. A CPU does both."""
        computing = work.flops / self.flops + work.float32_flops / self.float32_flops
        computing += work.traffic / self.traffic
        launching = work.launches / self.launches
        if not self.on_gpu:
            return computing + launching
        return max(computing, launching) + work.syncs * _SYNC_SECONDS


H100 = Rates(400e12, 50e12, 2e12, 1e5, on_gpu=True)


def cpu_rates(cores: int) -> Rates:
    return Rates(250e9 * cores, 150e9 * cores, 30e9 * cores, 2e5, on_gpu=False)


@dataclass(frozen=True)
class BlockTime:
    """In seconds, for the average block, over all the passes that the job makes."""

    running: float  # all micro-batches
    finishing: float
    reading: float
    saving: float
    hand_off: float  # of all the states, which is needed once for a span
    batches: int
    exporting: float = 0.0

    def with_streams(self, streams: int) -> "BlockTime":
        return replace(self, running=streams * self.running, hand_off=streams * self.hand_off)


def block_time(source: Source, plans: list[Plan], text: TokenCounts, rates: Rates) -> BlockTime:
    layouts = source.arch.layouts
    kinds = {id(layout): index for index, layout in enumerate(layouts)}
    by_kind = {kind: _time_of(source, index, plans, text, rates) for kind, index in kinds.items()}
    times = [by_kind[id(layout)] for layout in layouts]
    return replace(
        times[0],
        running=fmean(time.running for time in times),
        finishing=fmean(time.finishing for time in times),
        reading=fmean(time.reading for time in times),
        saving=fmean(time.saving for time in times),
        exporting=fmean(time.exporting for time in times),
    )


def _time_of(
    source: Source, index: int, plans: list[Plan], text: TokenCounts, rates: Rates
) -> BlockTime:
    work = BlockWork(source, index, text, rates.on_gpu)
    passes = work.passes(plans)
    size = source.dtype.itemsize
    weights = sum(prod(layer.shape) for layer in source.arch.block(index).linears.values())
    weight_bytes = weights * (source.stored_bits or 8 * size) / 8
    states = text.tokens * source.arch.state_size * size
    # Each backward pass reads the block's input from the disk, where a forward pass has put it.
    kept = states * (len(passes) - 1)
    # Once a size budget has chosen the layers, the weights are read again to round them.
    reads = len(passes) + any(plan.max_size is not None for plan in plans)
    results = sum(block_result_bytes(source, plan, index) for plan in plans)
    return BlockTime(
        running=sum(map(rates.seconds, passes)),
        finishing=sum(rates.seconds(work.finishing(plan)) for plan in plans),
        reading=(reads * weight_bytes + kept) / READING,
        saving=(results + kept) / WRITING,
        hand_off=len(passes) * states / HANDING_ON,
        batches=len(passes) * text.batches,
        exporting=results / WRITING + results / READING,
    )


def ring_seconds(time: BlockTime, blocks: int, workers: int, span: int) -> float:
    """Reading the next span and saving the last one go on while a span is computed."""
    turns = ceil(blocks / span)
    laps = ceil(turns / workers)
    passing = span * time.running + (time.hand_off if workers > 1 else 0.0)
    busy = passing + span * time.finishing
    hop = passing / max(time.batches, 1)
    # A micro-batch must have gone all the way round before its worker can start the next lap.
    lap = max(busy, span * time.reading, span * time.saving, 2 * hop * workers * (workers > 1))
    behind = 2 * hop * ((turns - 1) % workers)
    return span * time.reading + (laps - 1) * lap + behind + busy + span * time.saving


def job_seconds(time: BlockTime, blocks: int, workers: int, span: int, pool: int) -> float:
    """Also starting a `pool` of that size, and its workers' writing an export of the blocks."""
    exporting = blocks * time.exporting / pool
    start = _START_SECONDS + _RAY_START_SECONDS * (pool > 1)
    return start + ring_seconds(time, blocks, workers, span) + exporting


def quickest(time: BlockTime, blocks: int, workers: range, spans: range) -> tuple[int, int]:
    """The number of workers and the span. Since it may leave workers idle, one more never makes
    the estimate longer."""
    best = {}
    for count in workers:
        seconds = {span: ring_seconds(time, blocks, count, span) for span in spans}
        limit = _AS_QUICK * min(seconds.values())
        span = min(s for s in spans if seconds[s] <= limit)
        best[count, span] = seconds[span]
    return min(best, key=best.__getitem__)
