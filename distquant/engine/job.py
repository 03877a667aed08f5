"""The interfaces between the ring and the jobs that run on it.

A job is a sequence of stages, and hidden states flow through them in order. A stage is known by its
position: the embedding is at `EMBEDDING`, block i is at i, and the head follows the last block.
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
from distquant.model.states import States, flatten_tree
from distquant.quant.batches import Batch
from distquant.quant.questions import ScoredBatch
from distquant.quant.statistics import PROBE, PROBE_TOKENS, Statistics

EMBEDDING = -1


@dataclass(frozen=True)
class Context:
    """The model, the runner and the files that a worker provides to each of its stages."""

    source: Source
    runner: Runner
    # This is the run folder. On a node that can't see that, it is a temporary folder, whose files
    # are sent to and from the driver.
    folder: Path
    saver: Saver  # Writes into `folder`.

    def statistics(self, index: int, weights: LazyTensors) -> Statistics:
        """Load the stored statistics of stage `index`, onto the device that holds its `weights`."""
        arch = self.source.arch
        stored = load_file(self.folder / statistics_file(index))
        layout = arch.block(index) if index < arch.blocks else None
        device = next(iter(weights.values())).device
        return Statistics.from_tensors(stored, layout).to(device)


@dataclass(frozen=True)
class StageProducts:
    """The files that a finished stage has saved, and any value that it returns to the driver."""

    files: tuple[str, ...] = ()  # Paths relative to `Context.folder`.
    report: Any = None


class Stage(Protocol):
    """A job's work on the embedding, on one block, or on the head."""

    def step(self, batch: Batch, states: Any) -> States | None:
        """Process the previous stage's states for one micro-batch. Return the next stage's."""

    def finish(self) -> StageProducts:
        """Complete the stage, once every micro-batch has passed through it."""


class Job(Protocol):
    """A description of some work on the ring. It is pickled, and sent to every worker."""

    @property
    def batches(self) -> list[Batch]:
        """The micro-batches that pass through every stage, in order."""

    def inputs(self, position: int) -> list[str]:
        """Return the files of the run folder that the stage at `position` reads."""

    def read(self, source: Source, position: int) -> LazyTensors:
        """Read the weights that a stage needs. A worker may call this early, in another thread."""

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        """Build the stage at `position`, from the `tensors` that `read` returned."""


class Tasks(Protocol):
    """Independent pieces of work, such as an export's files, which can be done in any order."""

    def possible_here(self) -> bool:
        """Return whether this process's node can do the tasks."""

    def run(self, name: str) -> Any:
        """Do one task, and return its outcome."""


def read_stage(source: Source, position: int, head: bool = False) -> LazyTensors:
    """Read the model's tensors for the stage at `position`.

    The embedding and the head both get every small tensor outside the blocks. Only the embedding
    gets the embedding tables. The head's matrix is read only after the blocks, and only if `head`.
    """
    arch = source.arch
    if 0 <= position < arch.blocks:
        return source.block(position)

    tensors: LazyTensors = {}
    for name, stored_name in arch.outer.items():
        if name == "head.weight" and not (head and position > 0):
            continue
        if stored_name in arch.tables and position != EMBEDDING:
            continue
        tensors[name] = source.read(stored_name)
    return tensors


class EmbeddingStage:
    """The first stage, which turns a micro-batch's tokens into the first block's input."""

    def __init__(self, context: Context, tensors: LazyTensors, with_probe: bool = False) -> None:
        """Set `with_probe` if the blocks need a probe: a few tokens on which to check smoothing.

        A block can slice its probe from plain hidden states. It can't slice a tree of tensors, so
        for such a model a probe is embedded here, and travels with the first micro-batch.
        """
        self._runner = context.runner
        self._outer_tensors = context.runner.place_outer(tensors, context.source.dtype)
        self._probe_is_due = with_probe and context.runner.arch.hands_on_a_tree

    def step(self, batch: Batch, states: None) -> States:
        tokens = batch.tokens_on(self._runner.device)
        branches = None
        if isinstance(batch, ScoredBatch) and batch.branches is not None:
            branches = tokens.new_tensor(batch.branches)
        embedded = self._runner.embed(self._outer_tensors, tokens, branches)
        if self._probe_is_due:
            probe = self._runner.embed(self._outer_tensors, tokens[:1, :PROBE_TOKENS])
            embedded |= flatten_tree(probe, PROBE)
            self._probe_is_due = False
        return embedded

    def finish(self) -> StageProducts:
        return StageProducts()
