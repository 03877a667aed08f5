"""Scoring plans against the float model, in groups that fit a worker's memory."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

from distquant.engine.estimate import Workload, export_bytes, variants_that_fit
from distquant.engine.job import EMBEDDING
from distquant.engine.jobs.scoring import ScoringJob, Variant, WindowScore
from distquant.engine.pool import Pool, Workers
from distquant.engine.ring import run_ring
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.plan import LayerFormat, Plan


@dataclass(frozen=True, kw_only=True)
class Figures:
    float_perplexity: float
    perplexity: float
    kl: float
    kl_stderr: float | None  # over windows; None with a single one
    top1_agreement: float
    size_bytes: int


@dataclass
class Scored:
    figures: Figures | None = None
    failure: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)


def score(
    variants: list[Variant],
    batches: list[Batch],
    source: Source,
    folder: Path,
    workers: Workers,
    diagnose: bool = False,
) -> Iterator[Scored]:
    """Yields a group's scores as soon as it is done. With no batches, only diagnoses."""
    if not variants:
        return
    capacities = workers.attempt(lambda pool: [worker.capacity for worker in pool.workers])
    work = Workload.of(batches)
    size = min(variants_that_fit(source, work, has.gpus or has.host) for has in capacities)
    for start in range(0, len(variants), size):
        job = ScoringJob(tuple(variants[start : start + size]), batches, diagnose)
        yield from workers.attempt(partial(_score_group, job, source, folder))


def while_decoding(plan: Plan) -> Plan:
    """While a model generates, each call is one token."""

    def per_token(layer: LayerFormat) -> LayerFormat:
        if layer.input is None or layer.input.per != "call":
            return layer
        return replace(layer, input=replace(layer.input, per="token"))

    return replace(
        plan,
        attention=per_token(plan.attention),
        feed_forward=per_token(plan.feed_forward),
        head=per_token(plan.head),
    )


def _score_group(job: ScoringJob, source: Source, folder: Path, pool: Pool) -> list[Scored]:
    blocks, scores = source.arch.blocks, [Scored() for _ in job.variants]
    positions = range(EMBEDDING, blocks + 1) if job.batches else range(blocks)
    label = "Scoring" if job.batches else "Measuring"
    for stage in run_ring(pool, job, source, folder, list(positions), label):
        for number, scored in enumerate(scores):
            scored.failure = scored.failure or stage.report.failures.get(number)
            if number in stage.report.sites:
                scored.blocks.append(stage.report.sites[number])
            if number in stage.report.windows and not scored.failure:
                size = export_bytes(source, job.variants[number].plan)
                scored.figures = _figures(stage.report.windows[number], size)
                if scored.figures is None:
                    scored.failure = (
                        f"The logits are non-finite on this text in {source.dtype_name}. Use a "
                        "wider --dtype."
                    )
    return scores


def _figures(windows: list[WindowScore], size: int) -> Figures | None:
    float_loss, loss, kl, agreement = map(fmean, zip(*map(astuple, windows), strict=True))
    if not (math.isfinite(kl) and loss < 700 and float_loss < 700):  # exp would overflow
        return None
    return Figures(
        float_perplexity=math.exp(float_loss),
        perplexity=math.exp(loss),
        kl=kl,
        kl_stderr=stdev(w.kl for w in windows) / len(windows) ** 0.5 if len(windows) > 1 else None,
        top1_agreement=agreement,
        size_bytes=size,
    )
