"""Scoring on the ring. The float model's hidden states and every variant's travel together, so
each block is read once, and the reference is run once, however many variants there are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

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
from distquant.model.deferred import Deferred, LazyTensors
from distquant.model.kernels import linear
from distquant.model.opening import source_on_this_node
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import HIDDEN, States, flat, within
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.block import quantize_block, rounded_by_target, stacked, with_codes
from distquant.quant.diagnosis import SiteDiagnosis, diagnose
from distquant.quant.figures import Figures, WindowScore, figures_of
from distquant.quant.formats import LayerFormat
from distquant.quant.head import quantize_head
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.served import Served
from distquant.quant.smoothing import Choices, Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.quant.weight import Weight
from distquant.store.result import Result, export_bytes
from distquant.store.run import result_file, statistics_file

T = TypeVar("T")
LOGIT_ROWS = 128  # logits exist for this many tokens at a time
_STREAMS = "streams"  # the float model's states, then each variant's


@dataclass(frozen=True)
class Variant:
    plan: Plan
    stored_as: str | None = None  # a result's name; None: quantize each block as it comes
    served: Served | None = None  # or it is a checkpoint of its own, with this plan


@dataclass
class StageScores:
    """By the variant's number."""

    failures: dict[int, str] = field(default_factory=dict)
    sites: dict[int, dict[str, SiteDiagnosis]] = field(default_factory=dict)
    windows: dict[int, list[WindowScore]] = field(default_factory=dict)
    drifts: dict[int, float] = field(default_factory=dict)


@dataclass
class Scored:
    figures: Figures | None = None
    failure: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    windows: list[WindowScore] = field(default_factory=list)
    # After each block: a token's squared distance from its float state, over that one's length.
    drifts: list[float] = field(default_factory=list)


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
            if number in stage.report.drifts:
                scored.drifts.append(stage.report.drifts[number])
            if number in stage.report.windows and not scored.failure:
                scored.windows = stage.report.windows[number]
                size = export_bytes(source, job.variants[number].plan)
                scored.figures = figures_of(scored.windows, size)
                if scored.figures is None:
                    scored.failure = (
                        f"The logits are non-finite on this text in {source.dtype_name}. Use a "
                        "wider --dtype."
                    )
    return scores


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
        return self.diagnose or not all(v.stored_as or v.served for v in self.variants)

    def inputs(self, position: int) -> list[str]:
        names = [result_file(v.stored_as, position) for v in self.variants if v.stored_as]
        return names + [statistics_file(position)] * self.reads_statistics

    def read(self, source: Source, position: int) -> LazyTensors:
        """The run's source, and then under `NUMBER|` those of the streams that have their own."""
        tensors, how = read_stage(source, position, head=True), (source.copy_into, source.device)
        for number, other in self._others(source).items():
            own = read_stage(replace(other, copy_into=how[0], device=how[1]), position, head=True)
            tensors |= {f"{number}|{name}": tensor for name, tensor in own.items()}
        return tensors

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        parts: dict[str, LazyTensors] = {}
        for name, tensor in tensors.items():
            parts.setdefault(name.rpartition("|")[0], {})[name.rpartition("|")[2]] = tensor
        models = [
            _Model(context, parts.get(str(n), parts.get("", {}))) for n in range(self.streams)
        ]
        for number, source in self._checkpoints.items():
            if number not in self._runners:
                self._runners[number] = Runner(source, *context.runner.devices)
            own = replace(context, source=source, runner=self._runners[number])
            models[number] = replace(models[number], context=own)
        if position == EMBEDDING:
            return _Embeddings(self, *models)
        if position < context.source.arch.blocks:
            return _Blocks(self, position, *models)
        return _Heads(self, *models)

    def _others(self, source: Source) -> dict[int, Source]:
        """The float model is the original, where the run's source is a rotation of it."""
        return ({0: source.original} if source.rotated else {}) | self._checkpoints

    @cached_property
    def _checkpoints(self) -> dict[int, Source]:
        served = enumerate((variant.served for variant in self.variants), 1)
        return {number: source_on_this_node(each.source) for number, each in served if each}

    @cached_property
    def _runners(self) -> dict[int, Runner]:
        return {}


@dataclass(frozen=True)
class _Model:
    """What one stream goes through in a stage."""

    context: Context
    tensors: LazyTensors

    def with_table(self, role: str, variant: Variant) -> LazyTensors:
        """Outside the blocks, with the embedding or the head as the target holds it."""
        source, plan = self.context.source, variant.plan
        tensors = _as_shipped(self.tensors, source, plan)
        if role == "head" and plan.stored_head:
            if variant.stored_as:
                file = result_file(variant.stored_as, source.arch.blocks)
                stored = load_file(self.context.folder / file)
            else:
                statistics = self.context.statistics(source.arch.blocks, self.tensors)
                stored = quantize_head(self.tensors, statistics, source.arch, plan)
            head = Weight.taken_from(stored, role).floats().to(source.dtype)
            return {**tensors, **stored, "head.weight": head}
        if not (plan.embedding if role == "embedding" else plan.head.weight):
            return tensors
        table = Result(source, plan).table(role)
        return tensors | {f"{role}.weight": torch.cat([c.floats().to(source.dtype) for c in table])}


def _shared(
    job: ScoringJob, models: tuple[_Model, ...], role: str, make: Callable[..., T]
) -> list[T]:
    """For each variant. Those whose tables are alike share one, since a table is large."""
    made: dict[object, T] = {}
    keys = [
        (
            id(m.tensors),
            v.plan.embedding,
            v.plan.head.weight,
            v.plan.dtype,
            v.plan.stored_head and v.plan,
        )
        for m, v in zip(models, job.variants, strict=True)
    ]
    for key, model, variant in zip(keys, models, job.variants, strict=True):
        if key not in made:
            made[key] = make(model.context, model.with_table(role, variant))
    return [made[key] for key in keys]


def _as_shipped(tensors: LazyTensors, source: Source, plan: Plan) -> LazyTensors:
    """Rounded to the export's type for floats, though still computed in the run's."""
    if not plan.dtype:
        return tensors
    cast = methodcaller("to", getattr(torch, plan.dtype))
    floats = (n for n, t in tensors.items() if isinstance(t, Deferred) or t.dtype == source.dtype)
    return tensors | {name: Deferred(cast, (tensors[name],)) for name in floats}


class _Embeddings:
    def __init__(self, job: ScoringJob, exact: _Model, *models: _Model) -> None:
        self._stages = [EmbeddingStage(exact.context, exact.tensors)]
        self._stages += _shared(job, models, "embedding", EmbeddingStage)

    def step(self, batch: Batch, states: None) -> States:
        return flat([stage.step(batch, states) for stage in self._stages], _STREAMS)

    def finish(self) -> StageProducts:
        return StageProducts(report=StageScores())


class _Blocks:
    def __init__(self, job: ScoringJob, index: int, exact: _Model, *models: _Model) -> None:
        self._job, self._index, self._report = job, index, StageScores()
        context = self._context = exact.context
        self._float = context.runner.block(index, exact.tensors, context.source.dtype)
        statistics = context.statistics(index, exact.tensors) if job.reads_statistics else None
        self._variants: dict[int, SimulatedBlock] = {}
        self._drifts: dict[int, list[Tensor]] = {}
        self._known: Choices = {}
        for number, (variant, model) in enumerate(zip(job.variants, models, strict=True)):
            with self._failure_kept(number):
                block = self._block(number, variant, model.tensors, statistics)
                self._variants[number] = SimulatedBlock(
                    model.context.runner, index, block, variant.plan, context.source.dtype
                )

    def step(self, batch: Batch, states: States) -> States:
        context, streams = self._context, _streams(states, self._job)
        exact = context.runner.run(self._float, self._index, streams[0], context.source.dtype)
        output = [exact] * len(streams)  # which a variant that has failed goes on with
        sizes = exact[HIDDEN].float().square().sum(-1)
        for number, block in self._variants.items():
            with self._failure_kept(number):
                output[1 + number] = block(streams[1 + number])
                errors = (output[1 + number][HIDDEN] - exact[HIDDEN]).float().square().sum(-1)
                self._drifts.setdefault(number, []).append((errors / sizes).nanmean())
        return flat(output, _STREAMS)

    def finish(self) -> StageProducts:
        self._report.drifts = {n: float(torch.stack(d).mean()) for n, d in self._drifts.items()}
        return StageProducts(report=self._report)

    def _block(
        self, number: int, variant: Variant, tensors: LazyTensors, statistics: Statistics | None
    ) -> LazyTensors:
        source, plan, index = self._context.source, variant.plan, self._index
        if variant.served:
            return tensors | variant.served.scales[index]
        layout, smoothed = source.arch.block(index), Smoothed(tensors)
        if statistics is not None and (self._job.diagnose or variant.stored_as is None):
            smoothed = smooth_block(tensors, statistics, source.arch, plan, index, self._known)
        if variant.stored_as is None:
            stored = quantize_block(smoothed, statistics, source, plan, index)
        else:
            stored = load_file(self._context.folder / result_file(variant.stored_as, index))
            stored = stacked(layout, stored, tensors)
        block = with_codes(layout, _as_shipped(tensors, source, plan), stored)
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
        outside = runner.placed(tensors, context.source.dtype)
        head = runner.arch.family.outer["head"]
        self.finale = partial(runner.finale, outside)
        self._weight, self._bias = outside[f"{head}.weight"], outside.get(f"{head}.bias")

    def log_probabilities(self, rows: Tensor) -> Tensor:
        scores = linear(rows.to(self._weight.dtype), self._weight, self._bias)
        return self._runner.logits(scores).float().log_softmax(-1)


class _Heads:
    def __init__(self, job: ScoringJob, exact: _Model, *models: _Model) -> None:
        self._job, self._float = job, _Head(exact.context, exact.tensors)
        formats = (variant.plan.head.input for variant in job.variants)
        self._heads = list(zip(_shared(job, models, "head", _Head), formats, strict=True))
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
