"""The job that scores quantized models on the ring.

The float model's hidden states travel together with those of every quantized model, so each block
is read once, and the float model is run once for them all. `scoring_stages.py` has the arithmetic.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from distquant.base.paths import CARD, PARTIAL
from distquant.engine.job import EMBEDDING, Context, Stage, read_stage
from distquant.engine.jobs.readers import Checkpoint, Reader, Written
from distquant.engine.jobs.scoring_stages import Blocks, Embeddings, Heads, ScoredModel, StageScores
from distquant.engine.memory import estimate_needs, variants_that_fit
from distquant.engine.pool import Pool, Supervisor
from distquant.engine.ring import run_ring
from distquant.model.deferred import LazyTensors
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.this_node import source_on_this_node
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import TokenScores

_FLOAT_STREAM = 0  # The readers' streams are numbered from 1.


@dataclass
class Measurements:
    """What all the stages measured for one reader. `evaluation/scoring.py` makes scores of it."""

    failure: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    tokens: list[TokenScores] = field(default_factory=list)  # There is one for each micro-batch.
    drifts: list[float] = field(default_factory=list)

    def add(self, report: StageScores, number: int) -> None:
        """Add what the next stage reports for the reader with this number."""
        if self.failure is None:
            self.failure = report.failures.get(number)
        if number in report.sites:
            self.blocks.append(report.sites[number])
        if number in report.drifts:
            self.drifts.append(report.drifts[number])
        if number in report.tokens and self.failure is None:
            self.tokens = report.tokens[number]


def measure(
    readers: list[Reader], batches: list[Batch], source: Source, folder: Path, workers: Supervisor
) -> Iterator[Measurements]:
    """Score each reader's model on the micro-batches, and yield its measurements, in order.

    Each pass takes as many readers as fit a worker's memory, and their measurements are yielded
    as soon as it ends. With no batches, only the errors by site are measured.
    """
    if not readers:
        return
    capacities = workers.attempt(lambda pool: [worker.capacity for worker in pool.workers])
    token_counts = TokenCounts.of(batches)
    readers_per_pass = min(
        variants_that_fit(source, token_counts, capacity.gpus or capacity.host)
        for capacity in capacities
    )
    for start in range(0, len(readers), readers_per_pass):
        pass_readers = readers[start : start + readers_per_pass]
        yield from workers.attempt(partial(_run_pass, pass_readers, batches, source, folder))


def _run_pass(
    readers: list[Reader], batches: list[Batch], source: Source, folder: Path, pool: Pool
) -> list[Measurements]:
    """Take these readers through the model together, and return each one's measurements."""
    if batches:
        label = "Scoring"
        positions = list(range(EMBEDDING, source.arch.blocks + 1))
    else:
        label = "Measuring"
        positions = list(range(source.arch.blocks))
    # Scoring needs none of the memory that GPTQ's Hessians or a size budget's gradients take.
    plans = [replace(reader.plan.to_nearest(), max_size=None) for reader in readers]
    needs = estimate_needs(source, plans, TokenCounts.of(batches)).with_streams(1 + len(readers))

    all_measurements = [Measurements() for _ in readers]
    with ExitStack() as scratch:
        reachable = [_make_reachable(reader, source, folder, pool, scratch) for reader in readers]
        job = ScoringJob(tuple(reachable), batches)
        for stage in run_ring(pool, job, source, folder, positions, label, needs):
            for number, measurements in enumerate(all_measurements):
                measurements.add(stage.report, number)
    return all_measurements


def _make_reachable(
    reader: Reader, source: Source, folder: Path, pool: Pool, scratch: ExitStack
) -> Reader:
    """Return a reader that works on every worker.

    If some worker can't see an export, the driver copies it into a folder that `scratch` removes.
    """
    if not isinstance(reader, Written) or _all_workers_see(pool, reader.folder):
        return reader
    relay = scratch.enter_context(TemporaryDirectory(suffix=PARTIAL, prefix=".spill-", dir=folder))
    return reader.relay_through_run(source, folder, Path(relay).name)


def _all_workers_see(pool: Pool, export: Path) -> bool:
    """Ask every worker whether it sees the same files in an export's folder as the driver."""
    question = pool.share(_SeesFiles.of(export))
    answers = [pool.call(worker, "take_tasks", question) for worker in range(len(pool.workers))]
    return all(pool.get(answer) for answer in answers)


@dataclass(frozen=True)
class _SeesFiles:
    """A check that a worker sees these very files. Its node may have others at the same paths."""

    stamps: dict[Path, tuple[int, int]]

    @classmethod
    def of(cls, folder: Path) -> "_SeesFiles":
        # Another `eval` may be rewriting the card, under a hidden name at first.
        paths = [path for path in folder.glob("[!.]*") if path.name != CARD] or [folder]
        return cls({path: _size_and_time(path) for path in paths})

    def possible_here(self) -> bool:
        """Tell whether this node has each file, with the driver's size and modification time."""
        return all(
            path.exists() and _size_and_time(path) == stamp for path, stamp in self.stamps.items()
        )


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class ScoringJob:
    """The ring's job for one pass: the float model and each reader's model, on the same text."""

    readers: tuple[Reader, ...]
    batches: list[Batch]  # The head needs each to be a `ScoredBatch`.

    def inputs(self, position: int) -> list[str]:
        """List the files of the run folder that the readers need at this stage."""
        names = []
        for reader in self.readers:
            names += reader.inputs(position)
        return names

    def read(self, source: Source, position: int) -> LazyTensors:
        """Read one stage's tensors from the run's source, and from any stream's own source.

        A stream is the hidden states of one model that is scored. The tensors of its own source are
        named `STREAM|NAME`. A third-party checkpoint has such a source, and so has the float model
        if the run's source is rotated.
        """
        tensors = read_stage(source, position, head=True)
        other_sources = dict(self._checkpoint_sources)
        if source.rotated:
            other_sources[_FLOAT_STREAM] = source.original
        for stream, other in other_sources.items():
            other = replace(other, copy_into=source.copy_into, device=source.device)
            for name, tensor in read_stage(other, position, head=True).items():
                tensors[f"{stream}|{name}"] = tensor
        return tensors

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        """Build the stage at this position from the tensors that `read` gave."""
        shared: LazyTensors = {}
        by_stream: dict[int, LazyTensors] = {}
        for key, tensor in tensors.items():
            prefix, _, name = key.rpartition("|")
            if prefix:
                by_stream.setdefault(int(prefix), {})[name] = tensor
            else:
                shared[name] = tensor

        floats = by_stream.get(_FLOAT_STREAM, shared)
        models = []
        for stream, reader in enumerate(self.readers, start=1):
            model_context = self._context_for(stream, reader, context)
            models.append(ScoredModel(reader, model_context, by_stream.get(stream, shared)))

        if position == EMBEDDING:
            return Embeddings(context, floats, models)
        if position < context.source.arch.blocks:
            return Blocks(context, position, floats, models)
        return Heads(context, floats, models)

    def _context_for(self, stream: int, reader: Reader, context: Context) -> Context:
        """Return the context to run a reader's model in.

        A model with another config or dtype than the float one needs a runner of its own.
        """
        key: object
        if stream in self._checkpoint_sources:
            key = stream
            source = self._checkpoint_sources[stream]
        elif reader.dtype is not None:
            key = reader.dtype
            source = replace(context.source, dtype=reader.dtype)
        else:
            return context

        if key not in self._runner_cache:
            self._runner_cache[key] = Runner(source, *context.runner.devices)
        return replace(context, source=source, runner=self._runner_cache[key])

    @cached_property
    def _checkpoint_sources(self) -> dict[int, Source]:
        """The third-party checkpoints by their streams, opened on the worker's own node."""
        return {
            stream: source_on_this_node(reader.checkpoint.source)
            for stream, reader in enumerate(self.readers, start=1)
            if isinstance(reader, Checkpoint)
        }

    @cached_property
    def _runner_cache(self) -> dict[object, Runner]:
        return {}
