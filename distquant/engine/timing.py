"""How long a ring will take, from counted bytes and operations, and which span is quickest.

A GPU's rates are assumptions. docs/scaling.md has the method.
"""

from dataclasses import dataclass, replace
from math import ceil, prod
from statistics import fmean

from distquant.model.layout import BlockLayout
from distquant.model.runner import is_large
from distquant.model.source import Source
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import Plan
from distquant.store.result import block_result_bytes

READING, WRITING, HANDING_ON = 2.4e9, 1.6e9, 1.9e9  # bytes a second, for one worker
_START_SECONDS, _RAY_START_SECONDS = 6, 15
_AS_QUICK = (
    1.03  # a shorter span that is this close wins: it needs less memory, and loses less work
)


@dataclass(frozen=True)
class Rates:
    """For each second."""

    flops: float  # in 16 bits
    float32_flops: float
    traffic: float  # bytes that elementwise operations read and write
    operations: float  # that the host can start


H100 = Rates(400e12, 50e12, 2e12, 1e5)


def cpu_rates(cores: int) -> Rates:
    return Rates(250e9 * cores, 150e9 * cores, 30e9 * cores, 2e5)


@dataclass(frozen=True)
class BlockTime:
    """In seconds, for the average block."""

    running: float  # all micro-batches
    finishing: float
    reading: float
    saving: float
    hand_off: float  # of all the states, which is needed once for a span
    batches: int

    def with_laps(self, plans: list[Plan]) -> "BlockTime":
        """Each way back runs a block forwards, and then backwards at about the same cost."""
        back = sum(plan.method.needs_gradients + (plan.max_size is not None) for plan in plans)
        return replace(self, running=self.running * (1 + 2 * back))

    def with_streams(self, streams: int) -> "BlockTime":
        return replace(self, running=streams * self.running, hand_off=streams * self.hand_off)


def block_time(source: Source, plans: list[Plan], work: TokenCounts, rates: Rates) -> BlockTime:
    arch, size = source.arch, source.dtype.itemsize
    kinds = {id(layout): index for index, layout in enumerate(arch.layouts)}
    times = {key: _seconds(source, index, plans, work, rates) for key, index in kinds.items()}
    each = zip(*(times[id(layout)] for layout in arch.layouts), strict=True)
    running, finishing, reading, saving = map(fmean, each)
    hand_off = work.tokens * arch.state_size * size / HANDING_ON
    return BlockTime(running, finishing, reading, saving, hand_off, work.batches)


def _seconds(
    source: Source, index: int, plans: list[Plan], work: TokenCounts, rates: Rates
) -> tuple[float, ...]:
    layout, size = source.arch.block(index), source.dtype.itemsize
    linears, share = layout.linears.values(), source.expert_share
    weights = sum(prod(each.shape) for each in linears)
    met = sum(prod(each.shape) * (share if each.experts else 1) for each in linears)
    copies = {site: layout.experts * share if site.per_expert else 1 for site in layout.sites}
    channels = sum(layout.channels(site) * n for site, n in copies.items())
    attention = work.length * source.arch.hidden_size
    running = (
        2 * work.tokens * (met + attention) / (rates.flops if size < 4 else rates.float32_flops)
    )
    # Norms, gating and statistics pass over each input about a dozen times.
    running += work.tokens * channels * 12 * size / rates.traffic
    if layout.experts:  # each micro-batch gathers them, and decodes those that stay in codes
        decoded = bool(source.stored_bits) and is_large(source.arch, index)
        running += work.batches * weights * (20 if decoded else 2 * size) / rates.traffic
    running = max(running, work.batches * (1000 if layout.experts else 150) / rates.operations)
    if any(plan.method.needs_hessians for plan in plans):
        squares = sum(layout.channels(site) ** 2 * n for site, n in copies.items())
        running += work.tokens * squares / rates.float32_flops
    finishing = sum(_rounding_seconds(layout, plan, rates) for plan in plans)
    read = weights * (source.stored_bits or 8 * size) / 8
    written = sum(block_result_bytes(source, plan, index) for plan in plans)
    return running, finishing, read / READING, written / WRITING


def _rounding_seconds(layout: BlockLayout, plan: Plan, rates: Rates) -> float:
    linears, candidates = layout.linears.values(), 12 if plan.has_searched_scales else 1
    passes = 8 + 10 * (candidates + plan.is_smoothed)  # over each weight, in float32
    seconds = sum(prod(each.shape) for each in linears) * 4 * passes / rates.traffic
    if plan.method.needs_hessians:
        columns = sum(map(layout.channels, layout.sites)) * (
            8 if plan.method.needs_gradients else 1
        )
        products = sum(prod(e.shape) * (e.shape[-1] + 64 * candidates) for e in linears)
        seconds += 10 * columns / rates.operations + products / rates.float32_flops
    return seconds


def ring_seconds(time: BlockTime, blocks: int, workers: int, span: int) -> float:
    """Reading the next span and saving the last one go on while a span is computed."""
    turns, hand_off = ceil(blocks / span), time.hand_off if workers > 1 else 0.0
    passing, laps = span * time.running + hand_off, ceil(turns / workers)
    busy, hop = passing + span * time.finishing, passing / max(time.batches, 1)
    # A micro-batch must have gone all the way round before its worker can start the next lap.
    lap = max(busy, span * time.reading, span * time.saving, 2 * hop * workers * (workers > 1))
    behind = 2 * hop * ((turns - 1) % workers)
    return span * time.reading + (laps - 1) * lap + behind + busy + span * time.saving


def job_seconds(time: BlockTime, blocks: int, workers: int, span: int, pool: int) -> float:
    """Also starting a `pool` of that size, and its workers' writing an export of the blocks."""
    exporting = blocks * time.saving * (1 + WRITING / READING) / pool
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
