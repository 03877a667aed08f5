"""Scoring on the ring. The float model's hidden states and every variant's travel together, so
each block is read once, and the reference is run once, however many variants there are."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import torch
from safetensors.torch import load_file
from torch import Tensor

from distquant.engine import memory
from distquant.engine.job import (
    EMBEDDING,
    Context,
    EmbeddingStage,
    Stage,
    StageProducts,
    read_stage,
)
from distquant.engine.jobs.simulation import SimulatedBlock
from distquant.engine.memory import needs_of, variants_that_fit
from distquant.engine.pool import Pool, Supervisor
from distquant.engine.ring import run_ring
from distquant.errors import first_line
from distquant.model.deferred import LazyTensors
from distquant.model.kernels import linear
from distquant.model.source import Source
from distquant.model.states import States, flat, within
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.block import quantize_block, rounded_by_target, stacked, with_codes
from distquant.quant.diagnosis import SiteDiagnosis, diagnose
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.result import Result, export_bytes
from distquant.store.run import result_file, statistics_file

LOGIT_ROWS = 128  # logits exist for this many tokens at a time
_STREAMS = "streams"  # the float model's states, then each variant's
_ORIGINAL = "original/"  # marks the float model's tensors, where the source is a rotation of it


@dataclass(frozen=True)
class Variant:
    plan: Plan
    stored_as: str | None = None  # a result's name; None: quantize each block as it comes


@dataclass(frozen=True)
class WindowScore:
    """Means over one window's tokens."""

    float_loss: float
    loss: float
    kl: float
    agreement: float


@dataclass
class StageScores:
    """By the variant's number."""

    failures: dict[int, str] = field(default_factory=dict)
    sites: dict[int, dict[str, SiteDiagnosis]] = field(default_factory=dict)
    windows: dict[int, list[WindowScore]] = field(default_factory=dict)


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
    workers: Supervisor,
    diagnose: bool = False,
) -> Iterator[Scored]:
    """Yields a group's scores as soon as it is done. With no batches, only diagnoses."""
    if not variants:
        return
    capacities = workers.attempt(lambda pool: [worker.capacity for worker in pool.workers])
    work = TokenCounts.of(batches)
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

    return plan.with_formats(per_token)


def _score_group(job: "ScoringJob", source: Source, folder: Path, pool: Pool) -> list[Scored]:
    blocks, scores = source.arch.blocks, [Scored() for _ in job.variants]
    positions = range(EMBEDDING, blocks + 1) if job.batches else range(blocks)
    label = "Scoring" if job.batches else "Measuring"
    plans = [replace(variant.plan.to_nearest(), max_size=None) for variant in job.variants]
    needs = needs_of(source, plans, TokenCounts.of(job.batches)).with_streams(job.streams)
    for stage in run_ring(pool, job, source, folder, list(positions), label, needs):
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


@dataclass(frozen=True)
class ScoringJob:
    variants: tuple[Variant, ...]
    batches: list[Batch]  # of whole windows, with no padding; none, to diagnose only
    diagnose: bool = False

    @property
    def streams(self) -> int:
        """How many versions of the states travel together."""
        return 1 + len(self.variants)

    @property
    def reads_statistics(self) -> bool:
        return self.diagnose or any(variant.stored_as is None for variant in self.variants)

    def inputs(self, position: int) -> list[str]:
        names = [result_file(v.stored_as, position) for v in self.variants if v.stored_as]
        return names + [statistics_file(position)] * self.reads_statistics

    def read(self, source: Source, position: int) -> LazyTensors:
        tensors = read_stage(source, position, head=True)
        if source.original is not source:
            own = read_stage(source.original, position, head=True)
            tensors |= {_ORIGINAL + name: tensor for name, tensor in own.items()}
        return tensors

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        original = {n.removeprefix(_ORIGINAL): t for n, t in tensors.items() if _ORIGINAL in n}
        tensors = {name: tensor for name, tensor in tensors.items() if _ORIGINAL not in name}
        if position == EMBEDDING:
            return _Embeddings(self, context, original or tensors, tensors)
        if position < context.source.arch.blocks:
            return _Blocks(self, context, position, original or tensors, tensors)
        return _Heads(self, context, original or tensors, tensors)


class _Embeddings:
    def __init__(
        self, job: ScoringJob, context: Context, original: LazyTensors, own: LazyTensors
    ) -> None:
        plans = {variant.plan.embedding: variant.plan for variant in job.variants}
        stages = {
            fmt: EmbeddingStage(
                context, _with_table(own, "embedding", context, plan) if fmt else own
            )
            for fmt, plan in plans.items()
        }
        self._stages = [EmbeddingStage(context, original)]
        self._stages += [stages[variant.plan.embedding] for variant in job.variants]

    def step(self, batch: Batch, states: None) -> States:
        return flat([stage.step(batch, states) for stage in self._stages], _STREAMS)

    def finish(self) -> StageProducts:
        return StageProducts(report=StageScores())


class _Blocks:
    def __init__(
        self, job: ScoringJob, context: Context, index: int, original: LazyTensors, own: LazyTensors
    ) -> None:
        self._job, self._context, self._index, self._report = job, context, index, StageScores()
        self._float = context.runner.block(index, original, context.source.dtype)
        statistics = context.statistics(index, own) if job.reads_statistics else None
        self._variants: dict[int, SimulatedBlock] = {}
        for number, variant in enumerate(job.variants):
            with self._failure_kept(number):
                block = self._block(number, variant, own, statistics)
                self._variants[number] = SimulatedBlock(
                    context.runner, index, block, variant.plan, context.source.dtype
                )

    def step(self, batch: Batch, states: States) -> States:
        context, streams = self._context, _streams(states, self._job)
        exact = context.runner.run(self._float, self._index, streams[0], context.source.dtype)
        output = [exact] * len(streams)  # which a variant that has failed goes on with
        for number, block in self._variants.items():
            with self._failure_kept(number):
                output[1 + number] = block(streams[1 + number])
        return flat(output, _STREAMS)

    def finish(self) -> StageProducts:
        return StageProducts(report=self._report)

    def _block(
        self, number: int, variant: Variant, tensors: LazyTensors, statistics: Statistics | None
    ) -> LazyTensors:
        source, plan, index = self._context.source, variant.plan, self._index
        layout, smoothed = source.arch.block(index), Smoothed(tensors)
        if statistics is not None and (self._job.diagnose or variant.stored_as is None):
            smoothed = smooth_block(tensors, statistics, source.arch, plan, index)
        if variant.stored_as is None:
            stored = quantize_block(smoothed, statistics, source, plan, index)
        else:
            stored = load_file(self._context.folder / result_file(variant.stored_as, index))
            stored = stacked(layout, stored, tensors)
        block = with_codes(layout, tensors, stored)
        if plan.rounded_by_target:
            block = with_codes(layout, block, rounded_by_target(block, layout, plan, index))
        if statistics is not None and self._job.diagnose:
            self._report.sites[number] = diagnose(block, smoothed, statistics, layout, plan, index)
        return block

    @contextmanager
    def _failure_kept(self, number: int) -> Iterator[None]:
        """One variant's fault must not cost the others their scores."""
        try:
            yield
        except Exception as error:
            if len(self._job.variants) == 1 or memory.ran_out(error):
                raise
            self._report.failures.setdefault(number, f"Block {self._index}: {first_line(error)}")


class _Head:
    def __init__(self, context: Context, tensors: LazyTensors) -> None:
        self._runner = runner = context.runner
        outside, head = (
            runner.placed(tensors, context.source.dtype),
            runner.arch.family.outer["head"],
        )
        self.finale = partial(runner.finale, outside)
        self._weight, self._bias = outside[f"{head}.weight"], outside.get(f"{head}.bias")

    def log_probabilities(self, rows: Tensor) -> Tensor:
        scores = linear(rows.to(self._weight.dtype), self._weight, self._bias)
        return self._runner.logits(scores).float().log_softmax(-1)


class _Heads:
    def __init__(
        self, job: ScoringJob, context: Context, original: LazyTensors, own: LazyTensors
    ) -> None:
        plans = {variant.plan.head.weight: variant.plan for variant in job.variants}
        heads = {
            fmt: _Head(context, _with_table(own, "head", context, plan) if fmt else own)
            for fmt, plan in plans.items()
        }
        self._job, self._float = job, _Head(context, original)
        self._heads = [(heads[v.plan.head.weight], v.plan.head.input) for v in job.variants]
        self._windows: list[Tensor] = []

    def step(self, batch: Batch, states: States) -> None:
        exact, *variants = _streams(states, self._job)
        streams = [self._float.finale(exact)]
        for (head, fmt), own in zip(self._heads, variants, strict=True):
            inputs = head.finale(own)
            streams.append(round_input(inputs, fmt, None) if fmt else inputs)
        for window, tokens in enumerate(batch.tokens_on(streams[0].device)):
            chunks = (
                part.split(LOGIT_ROWS) for part in (tokens.roll(-1), *(s[window] for s in streams))
            )
            per_token = torch.cat(
                [self._score(*chunk) for chunk in zip(*chunks, strict=True)], 2
            ).double()
            # The last token has nothing to predict.
            self._windows.append(
                torch.cat([per_token[:, :2, :-1].mean(2), per_token[:, 2:].mean(2)], 1)
            )

    def finish(self) -> StageProducts:
        by_variant = enumerate(torch.stack(self._windows, 1).tolist())
        windows = {number: [WindowScore(*w) for w in scores] for number, scores in by_variant}
        return StageProducts(report=StageScores(windows=windows))

    def _score(self, targets: Tensor, reference: Tensor, *variants: Tensor) -> Tensor:
        """[variants, the four figures, tokens]"""
        want = self._float.log_probabilities(reference)
        probabilities, best, figures = want.exp(), want.argmax(-1), []
        for (head, _), rows in zip(self._heads, variants, strict=True):
            got = head.log_probabilities(rows)
            losses = [-p.gather(1, targets[:, None])[:, 0] for p in (want, got)]
            agreement = (got.argmax(-1) == best).float()
            kl = got.neg_().add_(want).mul_(probabilities).sum(-1)
            figures.append(torch.stack([*losses, kl, agreement]))
        return torch.stack(figures)


def _streams(states: States, job: ScoringJob) -> list[States]:
    return [within(states, f"{_STREAMS}/#{number}") for number in range(job.streams)]


def _with_table(tensors: LazyTensors, role: str, context: Context, plan: Plan) -> LazyTensors:
    table = Result(context.source, plan).table(role)
    rounded = torch.cat([chunk.floats().to(context.source.dtype) for chunk in table])
    return tensors | {f"{role}.weight": rounded}
