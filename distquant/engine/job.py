"""What the ring runs. A job is a row of stages, and hidden states flow through them in order.

Stage `EMBEDDING` comes first, stage i is block i, and the stage after the last block is the head.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetensors.torch import load_file
from torch import Tensor

from distquant.model.layout import Tensors
from distquant.model.runner import Runner, input_roles
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.statistics import Statistics
from distquant.store.run import statistics_file

EMBEDDING = -1


@dataclass(frozen=True)
class Context:
    """What a worker lends to a stage."""

    source: Source
    runner: Runner
    folder: Path  # the run folder, or a local stand-in whose files travel through the driver

    def statistics(self, index: int, weights: Tensors) -> Statistics:
        """A block's stored statistics, on the device that holds its `weights`."""
        device = next(iter(weights.values())).device
        return Statistics.from_tensors(load_file(self.folder / statistics_file(index)), device)


@dataclass(frozen=True)
class StageProducts:
    files: tuple[str, ...] = ()  # written under `Context.folder`
    report: Any = None


class Stage(Protocol):
    def step(self, batch: Batch, hidden: Any) -> Tensor | None:
        """Take a micro-batch's hidden states from the stage before, and return the next's."""

    def finish(self) -> StageProducts: ...


class Job(Protocol):
    @property
    def streams(self) -> int:
        """How many versions of the hidden states travel together."""

    @property
    def batches(self) -> list[Batch]: ...

    def inputs(self, position: int) -> list[str]:
        """The files of the run folder that a stage reads."""

    def read(self, source: Source, position: int) -> Tensors:
        """The source's tensors that a stage needs. Called ahead of time, in another thread."""

    def stage(self, context: Context, position: int, tensors: Tensors) -> Stage: ...


class Tasks(Protocol):
    """Pieces of work that need no hidden states, and no order."""

    def possible_here(self) -> bool: ...

    def run(self, name: str) -> Any: ...


def read_stage(source: Source, position: int, head_roles: tuple[str, ...]) -> Tensors:
    if 0 <= position < source.arch.blocks:
        return source.block(position)
    roles = input_roles(source.arch) if position == EMBEDDING else head_roles
    names = [f"{role}.{kind}" for role in roles for kind in ("weight", "bias")]
    return {name: tensor for name in names if (tensor := source.outer(name)) is not None}


class EmbeddingStage:
    def __init__(self, context: Context, tensors: Tensors) -> None:
        self._runner = runner = context.runner
        self._modules = {
            role: runner.outer(role, tensors, context.source.dtype)
            for role in input_roles(runner.arch)
        }

    def step(self, batch: Batch, hidden: None) -> Tensor:
        return self._runner.embed(self._modules, batch.tokens_on(self._runner.device))

    def finish(self) -> StageProducts:
        return StageProducts()
