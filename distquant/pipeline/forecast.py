"""What a job will need of a cluster, from the model's config: workers, memory, disk and time."""

from dataclasses import dataclass, replace
from math import ceil

from distquant.cluster.allocation import cores
from distquant.config import QuantizeConfig
from distquant.engine.memory import CLEAR_MISS, PROCESS_BYTES, Capacity, Needs, needs_of, usual_gpus
from distquant.engine.pool import fewest_workers, plan_ring, pool_size
from distquant.engine.timing import H100, Rates, block_time, cpu_rates, job_seconds, ring_seconds
from distquant.model.source import Source
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import Plan
from distquant.store.result import export_bytes, result_bytes
from distquant.writers.request import Export

_CPUS_FOR_A_GPU = 4  # to compute, read, save and hand on at once
_CPUS_ALONE = 16
_RAY_BYTES = 2 * 10**9  # its daemons, and our driver
_STORE_SHARE = 0.3  # of a node's memory, that Ray gives its object store


@dataclass(frozen=True)
class Request:
    """What to ask a scheduler for. All but the time is for each node."""

    cpus: int
    memory: int
    minutes: int


@dataclass(frozen=True)
class Forecast:
    source: Source
    work: TokenCounts
    needs: Needs
    has: Capacity  # what each worker is taken to have
    workers: int
    span: int
    disk: dict[str, int]
    seconds: float

    def request(self, nodes: int) -> Request:
        each = ceil(self.workers / nodes)
        (host, _) = self.needs.against(self.has, self.span)["host"]
        memory = CLEAR_MISS * each * host + _RAY_BYTES + each * PROCESS_BYTES
        # A lone worker keeps the states itself.
        states = self.needs.hidden * (2 / nodes if self.workers > 1 else 1)
        memory = max(memory / (1 - _STORE_SHARE), states / _STORE_SHARE)
        cpus = _CPUS_FOR_A_GPU * each if self.has.gpus else max(_CPUS_ALONE, each)
        # Generous, since storage may be far slower than we assume. A job that ends early is free.
        return Request(cpus, ceil(memory), 30 * (1 + ceil(4 * self.seconds / 1800)))


def forecast(
    config: QuantizeConfig,
    source: Source,
    exports: list[Export],
    gpus: int,
    calibrates: bool = False,
) -> Forecast:
    """For that many GPUs, which are taken to be H100s; or for this machine's cores. A sweep
    `calibrates` whatever it stores."""
    arch, plans, each = source.arch, [*{e.plan: None for e in exports}], config.gpus_per_worker
    work = TokenCounts()
    if (calibrates or any(e.needs_statistics for e in exports)) and not config.act_scales:
        length = min(config.seq_len, arch.max_positions)
        work = TokenCounts.at_most(config.samples, length, config.batch_size, source.expert_share)
    needs = needs_of(source, plans, work)
    has = usual_gpus(each * bool(gpus))
    most = min(config.workers or fewest_workers(gpus // each or 1, arch.blocks), arch.blocks)
    most = pool_size(config, most, needs, plans, arch.blocks) if gpus else most
    workers, span = plan_ring(config, [has] * most, needs, arch.blocks)
    time = block_time(source, plans, work, _rates(has, most))
    disk = {
        "statistics": needs.statistics,
        "snapshots": 2 * needs.hidden + needs.kept,
        "results": sum(result_bytes(source, plan) for plan in plans),
        "exports": sum(export_bytes(source, export.plan) for export in exports),
    }
    seconds = job_seconds(time.with_laps(plans), arch.blocks, workers, span, most)
    return Forecast(source, work, needs, has, workers, span, disk, seconds)


def scoring_seconds(expected: Forecast, plans: list[Plan], work: TokenCounts) -> float:
    """For the float model and each plan, side by side. The head is one worker's."""
    arch = expected.source.arch
    rates = _rates(expected.has, expected.workers)
    streams = 1 + len(plans)
    time = block_time(expected.source, [plan.to_nearest() for plan in plans], work, rates)
    time = replace(time.with_streams(streams), saving=0.0)
    head = 2 * streams * work.tokens * arch.vocab_size * arch.hidden_size / rates.float32_flops
    return ring_seconds(time, arch.blocks, expected.workers, expected.span) + head


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _rates(has: Capacity, workers: int) -> Rates:
    return H100 if has.gpus else cpu_rates(max(1, cores() // workers))
