"""What the ring runs. A job is a row of stages, and hidden states flow through them in order.

Stage `EMBEDDING` comes first, stage i is block i, and the stage after the last block is the head.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import load_file

from distquant.base.paths import statistics_file
from distquant.engine.saving import Saver
from distquant.model.deferred import LazyTensors
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import States, flat
from distquant.quant.batches import Batch
from distquant.quant.statistics import PROBE, PROBE_TOKENS, Statistics

EMBEDDING = -1


@dataclass(frozen=True)
class Context:
    """What a worker lends to a stage."""

    source: Source
    runner: Runner
    folder: Path  # the run folder, or a local stand-in whose files travel through the driver
    saver: Saver  # into that folder

    def statistics(self, index: int, weights: LazyTensors) -> Statistics:
        """A stage's stored statistics, on the device that holds its `weights`."""
        stored, arch = load_file(self.folder / statistics_file(index)), self.source.arch
        layout = arch.block(index) if index < arch.blocks else None
        return Statistics.from_tensors(stored, layout).to(next(iter(weights.values())).device)


@dataclass(frozen=True)
class StageProducts:
    files: tuple[str, ...] = ()  # written under `Context.folder`
    report: Any = None


class Stage(Protocol):
    def step(self, batch: Batch, states: Any) -> States | None:
        """Take a micro-batch's states from the stage before, and return the next's."""

    def finish(self) -> StageProducts: ...


class Job(Protocol):
    @property
    def batches(self) -> list[Batch]: ...

    def inputs(self, position: int) -> list[str]:
        """The files of the run folder that a stage reads."""

    def read(self, source: Source, position: int) -> LazyTensors:
        """The source's tensors that a stage needs. Called ahead of time, in another thread."""

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage: ...


class Tasks(Protocol):
    """Pieces of work that need no hidden states, and no order."""

    def possible_here(self) -> bool: ...

    def run(self, name: str) -> Any: ...


def read_stage(source: Source, position: int, head: bool = False) -> LazyTensors:
    """What lies outside the blocks is small, but for the tables, which only one stage needs."""
    arch = source.arch
    if 0 <= position < arch.blocks:
        return source.block(position)
    names = [name for name in arch.outer if name != "head.weight" or (head and position > 0)]
    if position != EMBEDDING:
        names = [name for name in names if arch.outer[name] not in arch.tables]
    return {name: source.read(arch.outer[name]) for name in names}


class EmbeddingStage:
    def __init__(self, context: Context, tensors: LazyTensors, with_probe: bool = False) -> None:
        """A tree of tensors can't be cut down to a probe later, so then one travels with it."""
        self._runner = runner = context.runner
        self._outside = runner.placed(tensors, context.source.dtype)
        self._with_probe = with_probe and runner.arch.hands_on_a_tree

    def step(self, batch: Batch, states: None) -> States:
        tokens = batch.tokens_on(self._runner.device)
        embedded = self._runner.embed(self._outside, tokens)
        if self._with_probe:
            embedded |= flat(self._runner.embed(self._outside, tokens[:1, :PROBE_TOKENS]), PROBE)
            self._with_probe = False
        return embedded

    def finish(self) -> StageProducts:
        return StageProducts()
