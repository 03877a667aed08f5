"""Telling the user, before the long work, which rounding the default chose and what that costs."""

import logging

from distquant.engine.pool import Pool, Supervisor, plan_ring
from distquant.engine.timing import H100, block_time, cpu_rates, job_seconds
from distquant.pipeline.checks import CheckedJob, has_finished_result
from distquant.pipeline.default_rounding import describe_default, is_slow_by_default
from distquant.quant.batches import TokenCounts
from distquant.quant.default_rounding import DEFAULT_ROUNDING, with_default_rounding
from distquant.store.calibration import FEWEST_DISTINCT_TOKENS
from distquant.writers.request import CheckedRequest

log = logging.getLogger(__name__)


def announce_rounding(job: CheckedJob, requests: list[CheckedRequest], workers: Supervisor) -> None:
    """Say how long the default rounding will take, or why it is only `nearest` in this job.

    Nothing is said of a request that names its rounding, or whose result is finished.
    """
    fallen = [checked for checked in requests if _has_fallen_to_nearest(job, checked)]
    if any(not has_finished_result(job, checked) for checked in fallen):
        log.info("Rounding to nearest, since %s", _reason_for_nearest(job))

    slow = [checked for checked in requests if is_slow_by_default(checked)]
    if any(not has_finished_result(job, checked) for checked in slow):
        # On a cluster, only the workers themselves show how many there are and what they have.
        seconds = workers.attempt(lambda pool: _estimate_seconds(job, requests, pool))
        log.info("%s", describe_default(slow[0], seconds))


def _has_fallen_to_nearest(job: CheckedJob, checked: CheckedRequest) -> bool:
    """Tell whether a new run, with enough text, would give this request a better method."""
    if checked.request.rounding is not None:
        return False
    return with_default_rounding(checked.plan, job.source, DEFAULT_ROUNDING) != checked.plan


def _reason_for_nearest(job: CheckedJob) -> str:
    """Say why the default is `nearest` in this job, and how to get a better method."""
    if job.run.default_rounding == "nearest":
        return (
            "that was the default when this run or sweep was begun. --rounding best is more "
            "accurate"
        )
    return (
        "this job has too little text for a better method. That takes --data with at least "
        f"{FEWEST_DISTINCT_TOKENS} distinct tokens"
    )


def _estimate_seconds(job: CheckedJob, requests: list[CheckedRequest], pool: Pool) -> float:
    """Estimate the time that these requests take from the start, on the workers of this pool."""
    assert job.calibration is not None
    blocks = job.source.arch.blocks
    capacities = [worker.capacity for worker in pool.workers]
    ring_size, span = plan_ring(pool.options, capacities, job.needs(requests), blocks)

    if all(capacity.gpus for capacity in capacities):
        rates = H100
    else:
        rates = cpu_rates(min(worker.threads for worker in pool.workers))
    plans = list(dict.fromkeys(checked.plan for checked in requests))
    tokens = TokenCounts.of(job.calibration.batches())
    measures_costs = any(checked.request.choice for checked in requests)
    time = block_time(job.source, plans, tokens, rates, measures_costs)
    return job_seconds(time, blocks, ring_size, span, len(capacities))
