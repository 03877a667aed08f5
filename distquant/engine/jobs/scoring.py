"""Scoring on the ring. The float model's hidden states travel together with those of every
quantized model, so each block is read once and the reference is run once for them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
from torch import Tensor

from distquant.base.paths import CARD, PARTIAL
from distquant.engine import memory
from distquant.engine.job import (
    EMBEDDING,
    Context,
    EmbeddingStage,
    Stage,
    StageProducts,
    read_stage,
)
from distquant.engine.jobs.readers import Checkpoint, FloatBlock, Reader, Written
from distquant.engine.jobs.simulation import SimulatedBlock
from distquant.engine.memory import needs_of, variants_that_fit
from distquant.engine.pool import Pool, Supervisor
from distquant.engine.ring import run_ring
from distquant.errors import first_line
from distquant.model.deferred import LazyTensors
from distquant.model.kernels import linear
from distquant.model.opening import source_on_this_node
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import HIDDEN, States, flat, within
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import WindowScore
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Choices

T = TypeVar("T")
LOGIT_ROWS = 128  # logits exist for this many tokens at a time
_STREAMS = "streams"  # the float model's states, then each reader's


@dataclass
class StageScores:
    """What one stage found, by the reader's number."""

    failures: dict[int, str] = field(default_factory=dict)
    sites: dict[int, dict[str, SiteDiagnosis]] = field(default_factory=dict)
    windows: dict[int, list[WindowScore]] = field(default_factory=dict)
    drifts: dict[int, float] = field(default_factory=dict)


@dataclass
class Measurements:
    """What all the stages found for one reader. `evaluation/scoring.py` makes scores of it."""

    failure: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    windows: list[WindowScore] = field(default_factory=list)
    drifts: list[float] = field(default_factory=list)


def measure(
    readers: list[Reader], batches: list[Batch], source: Source, folder: Path, workers: Supervisor
) -> Iterator[Measurements]:
    """Take the readers round the ring in groups that fit a worker's memory, and yield a group's
    measurements as soon as it is done. With no batches, they only diagnose."""
    if not readers:
        return
    capacities = workers.attempt(lambda pool: [worker.capacity for worker in pool.workers])
    work = TokenCounts.of(batches)
    size = min(variants_that_fit(source, work, has.gpus or has.host) for has in capacities)
    for start in range(0, len(readers), size):
        group = readers[start : start + size]
        yield from workers.attempt(partial(_measure_group, group, batches, source, folder))


def _measure_group(
    readers: list[Reader], batches: list[Batch], source: Source, folder: Path, pool: Pool
) -> list[Measurements]:
    blocks = source.arch.blocks
    positions = range(EMBEDDING, blocks + 1) if batches else range(blocks)
    label = "Scoring" if batches else "Measuring"
    plans = [replace(reader.plan.to_nearest(), max_size=None) for reader in readers]
    needs = needs_of(source, plans, TokenCounts.of(batches)).with_streams(1 + len(readers))
    found = [Measurements() for _ in readers]
    with ExitStack() as scratch:
        job = ScoringJob(tuple(_reachable(readers, source, folder, pool, scratch)), batches)
        for stage in run_ring(pool, job, source, folder, list(positions), label, needs):
            for number, measurements in enumerate(found):
                _add(measurements, stage.report, number)
    return found


def _add(measurements: Measurements, report: StageScores, number: int) -> None:
    measurements.failure = measurements.failure or report.failures.get(number)
    if number in report.sites:
        measurements.blocks.append(report.sites[number])
    if number in report.drifts:
        measurements.drifts.append(report.drifts[number])
    if number in report.windows and not measurements.failure:
        measurements.windows = report.windows[number]


@dataclass(frozen=True)
class _SeesFiles:
    """Asks a worker whether it sees these very files. Its node may have others at their paths."""

    stamps: dict[Path, tuple[int, int]]  # sizes, and times of change

    @classmethod
    def of(cls, folder: Path) -> "_SeesFiles":
        # Another `eval` may be rewriting the card, under a hidden name at first.
        paths = (path for path in folder.glob("[!.]*") if path.name != CARD)
        return cls({path: _stamp(path) for path in paths})

    def possible_here(self) -> bool:
        return all(path.exists() and _stamp(path) == stamp for path, stamp in self.stamps.items())


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _reachable(
    readers: list[Reader], source: Source, folder: Path, pool: Pool, scratch: ExitStack
) -> Iterator[Reader]:
    """Yield the readers, with each export that some worker can't see relayed by the driver."""
    for reader in readers:
        if isinstance(reader, Written) and not _all_see(pool, reader.folder):
            relay = scratch.enter_context(TemporaryDirectory(PARTIAL, ".spill-", folder))
            yield reader.relayed(source, folder, Path(relay).name)
        else:
            yield reader


def _all_see(pool: Pool, export: Path) -> bool:
    question = pool.share(_SeesFiles.of(export))
    answers = [pool.call(worker, "take_tasks", question) for worker in range(len(pool.workers))]
    return all(pool.get(answer) for answer in answers)


@dataclass(frozen=True)
class ScoringJob:
    readers: tuple[Reader, ...]
    batches: list[Batch]  # of whole windows, with no padding; none, to diagnose only

    def inputs(self, position: int) -> list[str]:
        return [name for reader in self.readers for name in reader.inputs(position)]

    def read(self, source: Source, position: int) -> LazyTensors:
        """Read the run's source, and under `STREAM|` those of the streams that have another."""
        tensors = read_stage(source, position, head=True)
        others = dict(self._checkpoints)
        if source.rotated:  # the float model is the original
            others[0] = source.original
        for stream, other in others.items():
            other = replace(other, copy_into=source.copy_into, device=source.device)
            for name, tensor in read_stage(other, position, head=True).items():
                tensors[f"{stream}|{name}"] = tensor
        return tensors

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        by_stream: dict[str, LazyTensors] = {"": {}}
        for key, tensor in tensors.items():
            stream, _, name = key.rpartition("|")
            by_stream.setdefault(stream, {})[name] = tensor
        exact = by_stream.get("0", by_stream[""])
        models = [
            _Model(
                reader,
                self._context_of(stream, reader, context),
                by_stream.get(str(stream), by_stream[""]),
            )
            for stream, reader in enumerate(self.readers, 1)
        ]
        if position == EMBEDDING:
            return _Embeddings(context, exact, models)
        if position < context.source.arch.blocks:
            return _Blocks(context, position, exact, models)
        return _Heads(context, exact, models)

    def _context_of(self, stream: int, reader: Reader, context: Context) -> Context:
        """A model with another config or another type than the float one needs its own skeleton."""
        key: object
        if stream in self._checkpoints:
            key = stream
            source = self._checkpoints[stream]
        elif reader.dtype is not None:
            key = reader.dtype
            source = replace(context.source, dtype=reader.dtype)
        else:
            return context
        if key not in self._runners:
            self._runners[key] = Runner(source, *context.runner.devices)
        return replace(context, source=source, runner=self._runners[key])

    @cached_property
    def _checkpoints(self) -> dict[int, Source]:
        return {
            stream: source_on_this_node(reader.served.source)
            for stream, reader in enumerate(self.readers, 1)
            if isinstance(reader, Checkpoint)
        }

    @cached_property
    def _runners(self) -> dict[object, Runner]:
        return {}


@dataclass(frozen=True)
class _Model:
    """One quantized model at one stage."""

    reader: Reader
    context: Context  # to compute in, which has the type that the model is shipped in
    floats: LazyTensors  # what the reader starts from


def _with_tables(
    context: Context, models: list[_Model], table: str, make: Callable[[Context, LazyTensors], T]
) -> list[T]:
    """Make something of each model's tensors outside the blocks, once for all that are alike."""
    made: dict[object, T] = {}
    for model in models:
        key = model.reader.tables_key()
        if key not in made:
            made[key] = make(model.context, model.reader.outer(context, table, model.floats))
    return [made[model.reader.tables_key()] for model in models]


class _Embeddings:
    def __init__(self, context: Context, exact: LazyTensors, models: list[_Model]) -> None:
        self._stages = [EmbeddingStage(context, exact)]
        self._stages += _with_tables(context, models, "embedding", EmbeddingStage)

    def step(self, batch: Batch, states: None) -> States:
        return flat([stage.step(batch, states) for stage in self._stages], _STREAMS)

    def finish(self) -> StageProducts:
        return StageProducts(report=StageScores())


class _Blocks:
    def __init__(
        self, context: Context, index: int, exact: LazyTensors, models: list[_Model]
    ) -> None:
        self._context = context
        self._index = index
        self._dtypes = [model.context.source.dtype for model in models]
        self._report = StageScores()
        self._float = context.runner.block(index, exact, context.source.dtype)
        self._blocks: dict[int, SimulatedBlock] = {}
        self._drifts: dict[int, list[Tensor]] = {}
        statistics = None
        if any(model.reader.reads_statistics for model in models):
            statistics = context.statistics(index, exact)
        choices: Choices = {}
        for number, model in enumerate(models):
            with self._failure_kept(number):
                floats = FloatBlock(index, model.floats, statistics, choices)
                block = model.reader.block(context, floats)
                if block.sites is not None:
                    self._report.sites[number] = block.sites
                plan = model.reader.simulated_plan
                self._blocks[number] = SimulatedBlock(
                    model.context.runner, index, block.tensors, plan, self._dtypes[number]
                )

    def step(self, batch: Batch, states: States) -> States:
        context = self._context
        given, *inputs = _streams(states, 1 + len(self._dtypes))
        exact = context.runner.run(self._float, self._index, given, context.source.dtype)
        sizes = exact[HIDDEN].float().square().sum(-1)
        outputs: dict[int, States] = {}
        for number, block in self._blocks.items():
            with self._failure_kept(number):
                outputs[number] = block(inputs[number])
                errors = (outputs[number][HIDDEN] - exact[HIDDEN]).float().square().sum(-1)
                self._drifts.setdefault(number, []).append((errors / sizes).nanmean())
        for number, dtype in enumerate(self._dtypes):
            if number not in outputs:  # it has failed, and goes on with the float model's states
                outputs[number] = exact | {HIDDEN: exact[HIDDEN].to(dtype)}
        return flat([exact, *(outputs[number] for number in sorted(outputs))], _STREAMS)

    def finish(self) -> StageProducts:
        for number, drifts in self._drifts.items():
            self._report.drifts[number] = float(torch.stack(drifts).mean())
        return StageProducts(report=self._report)

    @contextmanager
    def _failure_kept(self, number: int) -> Iterator[None]:
        """One model's fault must not cost the others their scores."""
        try:
            yield
        except Exception as error:
            if len(self._dtypes) == 1 or memory.ran_out(error):
                raise
            self._report.failures.setdefault(number, f"Block {self._index}: {first_line(error)}")


class _Head:
    def __init__(self, context: Context, tensors: LazyTensors) -> None:
        self._runner = runner = context.runner
        outside = runner.placed(tensors, context.source.dtype)
        head = runner.arch.family.outer["head"]
        self.finale = partial(runner.finale, outside)
        self._weight = outside[f"{head}.weight"]
        self._bias = outside.get(f"{head}.bias")

    def log_probabilities(self, rows: Tensor) -> Tensor:
        scores = linear(rows.to(self._weight.dtype), self._weight, self._bias)
        return self._runner.logits(scores).float().log_softmax(-1)


class _Heads:
    def __init__(self, context: Context, exact: LazyTensors, models: list[_Model]) -> None:
        self._float = _Head(context, exact)
        heads = _with_tables(context, models, "head", _Head)
        formats = [model.reader.simulated_plan.head.input for model in models]
        self._heads = list(zip(heads, formats, strict=True))
        self._windows: list[Tensor] = []

    def step(self, batch: Batch, states: States) -> None:
        exact, *quantized = _streams(states, 1 + len(self._heads))
        streams = [self._float.finale(exact)]
        for (head, fmt), last_states in zip(self._heads, quantized, strict=True):
            inputs = head.finale(last_states)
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
        by_reader = enumerate(torch.stack(self._windows, 1).tolist())
        windows = {number: [WindowScore(*w) for w in scores] for number, scores in by_reader}
        return StageProducts(report=StageScores(windows=windows))

    def _score(self, targets: Tensor, reference: Tensor, *quantized: Tensor) -> Tensor:
        """Return [models, the four figures, tokens]."""
        want = self._float.log_probabilities(reference)
        probabilities = want.exp()
        best = want.argmax(-1)
        figures = []
        for (head, _), rows in zip(self._heads, quantized, strict=True):
            got = head.log_probabilities(rows)
            losses = [-p.gather(1, targets[:, None])[:, 0] for p in (want, got)]
            agreement = (got.argmax(-1) == best).float()
            kl = got.neg_().add_(want).mul_(probabilities).sum(-1)
            figures.append(torch.stack([*losses, kl, agreement]))
        return torch.stack(figures)


def _streams(states: States, count: int) -> list[States]:
    return [within(states, f"{_STREAMS}/#{number}") for number in range(count)]
