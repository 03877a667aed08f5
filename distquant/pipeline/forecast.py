"""What a job will need of a cluster, from the model's config: workers, memory, disk and time."""

from dataclasses import dataclass, replace
from math import ceil

from distquant.cluster.allocation import cores
from distquant.config import QuantizeConfig
from distquant.engine.memory import (
    CLEAR_MISS,
    PROCESS_BYTES,
    Capacity,
    Home,
    Needs,
    needs_of,
    usual_gpus,
)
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
    """What to ask a scheduler for. Workers, CPUs and memory are for each node."""

    nodes: int
    workers: int
    cpus: int
    memory_parts: dict[str, int]
    minutes: int

    @property
    def memory(self) -> int:
        return sum(self.memory_parts.values())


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

    @property
    def object_store(self) -> int:
        """Several workers hand the hidden states on through Ray. A lone one keeps them itself."""
        return 2 * self.needs.hidden if self.workers > 1 else 0

    def gpu_memory(self) -> dict[str, int]:
        """Return what a worker holds on its GPUs, by purpose."""
        parts = self.needs.gpu_parts(self.span, self.has.spread)
        return parts | self._states_at("device")

    def host_memory(self) -> dict[str, int]:
        """Return what a worker holds in its node's memory, by purpose."""
        if not self.has.gpus:
            return self.needs.cpu_parts(self.span) | self._states_at("device")
        return self.needs.beside_gpu_parts(self.span, self.has.spread) | self._states_at("host")

    def request(self, nodes: int) -> Request:
        workers = ceil(self.workers / nodes)
        in_workers = workers * sum(self.host_memory().values())
        parts = {
            "workers": in_workers,
            "margin": ceil((CLEAR_MISS - 1) * in_workers),
            "ray_and_driver": _RAY_BYTES + workers * PROCESS_BYTES,
        }
        # Ray takes its share of the node whether or not the hidden states need that much.
        others = sum(parts.values())
        node = max(others / (1 - _STORE_SHARE), self.object_store / nodes / _STORE_SHARE)
        parts["object_store"] = ceil(node - others)
        cpus = _CPUS_FOR_A_GPU * workers if self.has.gpus else max(_CPUS_ALONE, workers)
        # Generous, since storage may be far slower than we assume. A job that ends early is free.
        minutes = 30 * (1 + ceil(4 * self.seconds / 1800))
        return Request(nodes, workers, cpus, parts, minutes)

    def _states_at(self, home: Home) -> dict[str, int]:
        is_here = self.workers == 1 and self.needs.home(self.has, self.span) == home
        return {"hidden_states": self.needs.hidden if is_here else 0}


def forecast(
    config: QuantizeConfig,
    source: Source,
    exports: list[Export],
    gpus: int,
    calibrates: bool = False,
) -> Forecast:
    """For that many GPUs, which are taken to be H100s; or for this machine's cores. A sweep
    `calibrates` whatever it stores."""
    arch = source.arch
    plans = list(dict.fromkeys(export.plan for export in exports))
    each = config.gpus_per_worker
    work = TokenCounts()
    if (calibrates or any(e.needs_statistics for e in exports)) and not config.act_scales:
        length = min(config.seq_len, arch.max_positions)
        work = TokenCounts.at_most(config.samples, length, config.batch_size, source.expert_share)
    needs = needs_of(source, plans, work)
    has = usual_gpus(each * bool(gpus))
    most = min(config.workers or fewest_workers(gpus // each or 1, arch.blocks), arch.blocks)
    most = pool_size(config, most, needs, arch.blocks) if gpus else most
    workers, span = plan_ring(config, [has] * most, needs, arch.blocks)
    time = block_time(source, plans, work, _rates(has, most))
    disk = {
        "statistics": needs.statistics,
        "snapshots": 2 * needs.hidden + needs.kept,
        "results": sum(result_bytes(source, plan) for plan in plans),
        "exports": sum(export_bytes(source, export.plan) for export in exports),
    }
    seconds = job_seconds(time, arch.blocks, workers, span, most)
    return Forecast(source, work, needs, has, workers, span, disk, seconds)


def scoring_seconds(expected: Forecast, plans: list[Plan], work: TokenCounts) -> float:
    """For the float model and each plan, side by side. The head is one worker's."""
    arch = expected.source.arch
    rates = _rates(expected.has, expected.workers)
    streams = 1 + len(plans)
    rounded = [replace(plan.to_nearest(), max_size=None) for plan in plans]
    time = block_time(expected.source, rounded, work, rates)
    time = replace(time.with_streams(streams), saving=0.0)
    head = 2 * streams * work.tokens * arch.vocab_size * arch.hidden_size / rates.float32_flops
    return ring_seconds(time, arch.blocks, expected.workers, expected.span) + head


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _rates(has: Capacity, workers: int) -> Rates:
    return H100 if has.gpus else cpu_rates(max(1, cores() // workers))
