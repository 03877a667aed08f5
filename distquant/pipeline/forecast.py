"""Estimating the workers, memory, disk and time that a job needs, from the model's config alone."""

from dataclasses import dataclass, replace
from math import ceil

from distquant.cluster.allocation import cores
from distquant.config import QuantizeConfig
from distquant.engine.memory import (
    ESTIMATE_MARGIN,
    PROCESS_BYTES,
    Capacity,
    Home,
    Needs,
    assumed_capacity,
    estimate_needs,
)
from distquant.engine.pool import fewest_workers, plan_ring, pool_size
from distquant.engine.timing import H100, Rates, block_time, cpu_rates, job_seconds, ring_seconds
from distquant.model.source import Source
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import Plan
from distquant.store.result import export_bytes, result_bytes
from distquant.writers.request import CheckedRequest

_CPUS_PER_GPU_WORKER = 4  # A worker computes, reads, saves and sends hidden states at once.
_CPUS_WITHOUT_GPUS = 16
_RAY_BYTES = 2 * 10**9  # This covers Ray's daemons and our driver.
_OBJECT_STORE_SHARE = 0.3  # Ray gives its object store this share of a node's memory.
# A time limit is generous, since storage may be far slower than we assume, and a job that ends
# early costs nothing more.
_TIME_LIMIT_FACTOR = 4
_TIME_LIMIT_STEP_MINUTES = 30


@dataclass(frozen=True)
class Resources:
    """What to ask a scheduler for. The workers, CPUs and memory are those of each node."""

    nodes: int
    workers: int
    cpus: int
    memory_parts: dict[str, int]  # This gives the bytes for each purpose.
    minutes: int

    @property
    def memory(self) -> int:
        return sum(self.memory_parts.values())


@dataclass(frozen=True)
class Forecast:
    """The estimates for one job on an assumed cluster. Sizes are in bytes."""

    source: Source
    work: TokenCounts  # These are the calibration's tokens.
    needs: Needs
    capacity: Capacity  # Each worker is assumed to have this memory.
    workers: int
    span: int
    disk: dict[str, int]  # This gives the bytes for each purpose.
    seconds: float

    @property
    def object_store(self) -> int:
        """The room for hidden states in Ray's object store. A lone worker keeps them itself."""
        return 2 * self.needs.hidden if self.workers > 1 else 0

    def gpu_memory(self) -> dict[str, int]:
        """Return what a worker holds on its GPUs, by purpose."""
        parts = self.needs.gpu_parts(self.span, self.capacity.spread)
        return {**parts, "hidden_states": self._hidden_bytes_at("device")}

    def host_memory(self) -> dict[str, int]:
        """Return what a worker holds in its node's memory, by purpose."""
        if self.capacity.gpus:
            parts = self.needs.gpu_worker_host_parts(self.span, self.capacity.spread)
            return {**parts, "hidden_states": self._hidden_bytes_at("host")}
        parts = self.needs.cpu_parts(self.span)
        return {**parts, "hidden_states": self._hidden_bytes_at("device")}

    def request(self, nodes: int) -> Resources:
        """Return what to ask a scheduler for, if the workers are spread over this many nodes."""
        workers = ceil(self.workers / nodes)
        workers_memory = workers * sum(self.host_memory().values())
        memory_parts = {
            "workers": workers_memory,
            "margin": ceil((ESTIMATE_MARGIN - 1) * workers_memory),
            "ray_and_driver": _RAY_BYTES + workers * PROCESS_BYTES,
        }

        # Ray takes its share of the node, whether or not the hidden states need that much.
        outside_store = sum(memory_parts.values())
        node_memory = max(
            outside_store / (1 - _OBJECT_STORE_SHARE),
            self.object_store / nodes / _OBJECT_STORE_SHARE,
        )
        memory_parts["object_store"] = ceil(node_memory - outside_store)

        cpus = (
            _CPUS_PER_GPU_WORKER * workers
            if self.capacity.gpus
            else max(_CPUS_WITHOUT_GPUS, workers)
        )
        steps = ceil(_TIME_LIMIT_FACTOR * self.seconds / (60 * _TIME_LIMIT_STEP_MINUTES))
        minutes = _TIME_LIMIT_STEP_MINUTES * (steps + 1)
        return Resources(nodes, workers, cpus, memory_parts, minutes)

    def _hidden_bytes_at(self, home: Home) -> int:
        """Return the size of the hidden states if a lone worker keeps them at `home`, or else 0."""
        is_kept_here = self.workers == 1 and self.needs.home(self.capacity, self.span) == home
        return self.needs.hidden if is_kept_here else 0


def forecast(
    config: QuantizeConfig,
    source: Source,
    requests: list[CheckedRequest],
    gpus: int,
    always_calibrates: bool = False,
) -> Forecast:
    """Estimate a job on this many GPUs, taken to be H100s, or with none on this machine's cores.

    A sweep `always_calibrates`, whether or not the requests that it stores need statistics.
    """
    blocks = source.arch.blocks
    plans = list(dict.fromkeys(checked.plan for checked in requests))
    measures_costs = any(checked.request.choice for checked in requests)

    tokens = TokenCounts()
    calibrates = always_calibrates or any(checked.needs_statistics for checked in requests)
    if calibrates and not config.act_scales:
        length = min(config.seq_len, source.arch.max_positions)
        tokens = TokenCounts.at_most(config.samples, length, config.batch_size, source.expert_share)
    needs = estimate_needs(source, plans, tokens, measures_costs=measures_costs)

    capacity = assumed_capacity(config.gpus_per_worker if gpus else 0)
    possible_workers = max(1, gpus // config.gpus_per_worker)
    pool = min(config.workers or fewest_workers(possible_workers, blocks), blocks)
    if gpus:
        pool = pool_size(config, pool, needs, blocks)
    workers, span = plan_ring(config, [capacity] * pool, needs, blocks)

    time = block_time(source, plans, tokens, _rates(capacity, pool), measures_costs=measures_costs)
    seconds = job_seconds(time, blocks, workers, span, pool)
    disk = {
        "statistics": needs.statistics,
        "snapshots": 2 * needs.hidden + needs.kept,
        "results": sum(result_bytes(source, plan) for plan in plans),
        "exports": sum(export_bytes(source, checked.plan) for checked in requests),
    }
    return Forecast(source, tokens, needs, capacity, workers, span, disk, seconds)


def scoring_seconds(job: Forecast, plans: list[Plan], text: TokenCounts) -> float:
    """Estimate the time to score these plans beside the float model, on the job's workers."""
    arch = job.source.arch
    rates = _rates(job.capacity, job.workers)
    streams = 1 + len(plans)
    # Scoring rounds each block to nearest or reads a stored one. It saves and measures nothing.
    nearest_plans = [replace(plan.to_nearest(), max_size=None) for plan in plans]
    time = block_time(job.source, nearest_plans, text, rates)
    time = replace(time.with_streams(streams), saving=0.0)
    blocks_seconds = ring_seconds(time, arch.blocks, job.workers, job.span)

    # One worker computes all the logits.
    head_flops = 2 * streams * text.tokens * arch.vocab_size * arch.hidden_size
    return blocks_seconds + head_flops / rates.float32_flops


def duration(seconds: float) -> str:
    """Write a time in the largest unit of which it has at least two: `90 s`, `5 min`, `2.5 h`."""
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _rates(capacity: Capacity, workers: int) -> Rates:
    """Return the speed of one worker: an H100's, or that of its share of this machine's cores."""
    if capacity.gpus:
        return H100
    return cpu_rates(max(1, cores() // workers))
