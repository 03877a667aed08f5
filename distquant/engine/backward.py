"""The backward pass on the ring, from the head down to the lowest block that needs gradients.

A block's gradients need its input, which a forward pass keeps on disk. If all the inputs would be
large, only some are kept, and the blocks between them run forwards again when the backward pass
gets there. The run's manifest lists what is kept, so starting and resuming are the same loop.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from distquant.base.paths import BACKWARD, GRADIENTS, KEPT, snapshot_file, statistics_file
from distquant.engine.job import (
    EMBEDDING,
    Context,
    EmbeddingStage,
    Job,
    Stage,
    StageProducts,
    read_stage,
)
from distquant.engine.memory import Needs
from distquant.engine.pool import Pool, Supervisor, check_workers
from distquant.engine.recording import record_device, record_stage
from distquant.engine.ring import run_ring
from distquant.engine.snapshots import RestoreStage, Schedule, saved_states
from distquant.engine.worker import StageReport
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors
from distquant.model.gradients import Taps, block_gradients, head_gradients
from distquant.model.source import Source
from distquant.model.states import States, drop_subtrees
from distquant.quant.batches import Batch
from distquant.quant.rounding import absmax
from distquant.quant.statistics import PROBE
from distquant.store.calibration import Calibration, guard
from distquant.store.run import Run

log = logging.getLogger(__name__)


class Observer(Protocol):
    """A consumer of one block's gradients, which makes Hessians or costs of them."""

    def observe(self, taps: Taps, batch: Batch) -> None:
        """Take in each linear layer's inputs and output gradients, for one micro-batch."""

    def finish(self) -> StageProducts:
        """Save the outcome, once every micro-batch has been observed."""


# A function that builds an observer on a worker, from a block's index and weights. It must be
# picklable, and it may read the block's statistics.
ObserverFactory = Callable[[Context, int, LazyTensors], Observer]


def run_backwards(
    run: Run,
    source: Source,
    calibration: Calibration,
    workers: Supervisor,
    needs: Needs,
    label: str,
    lacking: Callable[[], dict[int, ObserverFactory]],
) -> None:
    """Pass gradients backwards through the model, until every block's observer has saved its files.

    `lacking` returns an observer for each block whose files the run doesn't have yet, keyed by the
    block's index.
    """
    if not lacking():
        return
    run.forget_damaged([name for name in run.files if name.startswith(f"{BACKWARD}/")])
    guard(run, BACKWARD, calibration)
    batches = calibration.batches()
    schedule = Schedule(workers.options.checkpoint_every, needs.hidden, GRADIENTS)
    backward_pass = _BackwardPass(run, source, batches, needs, schedule, label)

    observers = lacking()
    start = backward_pass.first_stage(max(observers))
    if start != source.arch.blocks:
        log.info("Resuming backwards at block %d", start)

    while observers:
        with workers.surviving_worker_loss() as pool:
            check_workers(pool, needs)
            record_device(run, pool.workers[0].device)
            backward_pass.advance(pool, observers)
        observers = lacking()
    run.drop_backward(None)


def outputs_to_keep(
    positions: list[int], lowest_block: int, needs: Needs, pool: Pool
) -> dict[int, str]:
    """Choose the stages whose outputs a forward pass saves, for a backward pass to `lowest_block`.

    Return them as `run_ring` takes its `saves`. One in every `needs.stride` is kept, and so are all
    of the last few, since the backward pass starts there.
    """
    useful = [position for position in positions if position >= lowest_block - 1]
    stride = needs.stride
    if stride > 1:
        # The blocks between two kept outputs must be enough to keep every worker busy.
        stride = max(stride, len(pool.workers))
    return dict.fromkeys(useful[::stride] + useful[-stride:], KEPT)


@dataclass(frozen=True)
class _BackwardPass:
    """The driver's side of a backward pass. Its progress is in the run's manifest, and not here."""

    run: Run
    source: Source
    batches: list[Batch]
    needs: Needs
    schedule: Schedule  # For snapshots of the gradients.
    label: str

    def first_stage(self, highest_block: int) -> int:
        """Return the stage from which to go backwards, so that gradients reach `highest_block`.

        That is the block below the nearest saved gradients, or the head if none are saved.
        """
        saved = self.run.complete_snapshots(GRADIENTS, len(self.batches))
        usable = [position for position in saved if position > highest_block]
        return min(usable) - 1 if usable else self.source.arch.blocks

    def advance(self, pool: Pool, observers: dict[int, ObserverFactory]) -> None:
        """Go backwards as far as inputs are kept. If the next input isn't, compute it instead."""
        first = self.first_stage(max(observers))
        kept = self.run.complete_snapshots(KEPT, len(self.batches))
        if first - 1 in kept:
            self._go_backwards(pool, first, kept, observers)
        else:
            self._recompute_inputs(pool, first, kept, min(observers))

    def _recompute_inputs(
        self, pool: Pool, stop: int, kept: Collection[int], lowest_block: int
    ) -> None:
        """Run forwards up to the input of stage `stop`, from the nearest kept output below it."""
        restored = max((position for position in kept if position < stop), default=None)
        if restored is None:
            positions = list(range(EMBEDDING, stop))
        else:
            positions = list(range(restored, stop))
        computed = [position for position in positions if position != restored]
        saves = outputs_to_keep(computed, lowest_block, self.needs, pool)

        job = _ForwardJob(self.batches, restored)
        for stage in self._run_ring(pool, job, positions, "Running forwards", None, saves):
            record_stage(self.run, stage)

    def _go_backwards(
        self, pool: Pool, first: int, kept: Collection[int], observers: dict[int, ObserverFactory]
    ) -> None:
        """Run backwards from stage `first`, through the stages whose inputs are kept."""
        lowest_block = min(observers)
        positions = []
        for position in range(first, lowest_block - 1, -1):
            if position - 1 not in kept:
                break
            positions.append(position)
        # If blocks are left below these, the pass will go on from the last gradients.
        saves = {positions[-1]: GRADIENTS} if positions[-1] > lowest_block else {}

        job = _BackwardJob(self.batches, first, self.source.arch.blocks, observers)
        for stage in self._run_ring(pool, job, positions, self.label, self.schedule, saves):
            record_stage(self.run, stage)
            if snapshot_file(stage.position, 0, GRADIENTS) in stage.checksums:
                self.run.drop_backward(stage.position)

    def _run_ring(
        self,
        pool: Pool,
        job: Job,
        positions: list[int],
        label: str,
        schedule: Schedule | None,
        saves: dict[int, str],
    ) -> Iterator[StageReport]:
        return run_ring(
            pool, job, self.source, self.run.folder, positions, label, self.needs, schedule, saves
        )


@dataclass(frozen=True)
class _ForwardJob:
    """A job that only runs blocks forwards, to compute the inputs that a backward pass needs."""

    batches: list[Batch]
    restored: int | None  # The stage whose outputs are read from the disk, and not computed.

    def inputs(self, position: int) -> list[str]:
        if position != self.restored:
            return []
        return _snapshot_files(position, KEPT, self.batches)

    def read(self, source: Source, position: int) -> LazyTensors:
        return {} if position == self.restored else read_stage(source, position)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.restored:
            return RestoreStage(context, position, KEPT)
        if position == EMBEDDING:
            return EmbeddingStage(context, tensors)
        return _ForwardStage(context, position, tensors)


class _ForwardStage:
    """A stage that runs one block, and observes nothing."""

    def __init__(self, context: Context, index: int, tensors: LazyTensors) -> None:
        self._runner = context.runner
        self._index = index
        self._dtype = context.source.dtype
        self._block = context.runner.block(index, tensors, self._dtype)

    def step(self, batch: Batch, states: States) -> States:
        return self._runner.run(self._block, self._index, drop_subtrees(states, PROBE), self._dtype)

    def finish(self) -> StageProducts:
        return StageProducts()


@dataclass(frozen=True)
class _BackwardJob:
    """A job whose stages run from the top down, and hand on gradients in place of hidden states."""

    batches: list[Batch]
    first: int  # The position of the head, or of the block below the gradients that were saved.
    head: int  # The position of the head.
    observers: dict[int, ObserverFactory]

    def inputs(self, position: int) -> list[str]:
        names = _snapshot_files(position - 1, KEPT, self.batches)
        if position == self.first and position != self.head:
            names += _snapshot_files(position + 1, GRADIENTS, self.batches)
        if position in self.observers:
            names.append(statistics_file(position))
        return names

    def read(self, source: Source, position: int) -> LazyTensors:
        return read_stage(source, position, head=True)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.head:
            return _HeadStage(context, position, tensors)
        build_observer = self.observers.get(position)
        observer = build_observer(context, position, tensors) if build_observer else None
        return _BackwardStage(context, position, tensors, observer, is_first=position == self.first)


class _HeadStage:
    """The stage that starts a backward pass, with the gradients of the last block's output."""

    def __init__(self, context: Context, position: int, tensors: LazyTensors) -> None:
        self._runner = context.runner
        self._inputs = saved_states(context, position - 1, KEPT)
        self._outer_tensors = context.runner.place_outer(tensors, context.source.dtype)
        self._batches_seen = 0

    def step(self, batch: Batch, states: None) -> States:
        inputs = drop_subtrees(next(self._inputs), PROBE)
        number = self._batches_seen  # The micro-batch's number seeds its random gradients.
        self._batches_seen += 1
        return head_gradients(self._runner, self._outer_tensors, inputs, batch.lengths, number)

    def finish(self) -> StageProducts:
        return StageProducts()


class _BackwardStage:
    """A stage that turns the gradients of a block's output into those of its input."""

    def __init__(
        self,
        context: Context,
        index: int,
        tensors: LazyTensors,
        observer: Observer | None,
        is_first: bool,
    ) -> None:
        """Build the stage. The one that `is_first` in a job reads its gradients from the disk."""
        self._context = context
        self._index = index
        self._observer = observer
        self._block = context.runner.block(index, tensors, context.source.dtype)
        self._inputs = saved_states(context, index - 1, KEPT)
        self._saved_gradients = saved_states(context, index + 1, GRADIENTS) if is_first else None
        # These are checked only at the end, since each check would make the host wait for the GPU.
        self._gradient_peaks: list[Tensor] = []

    def step(self, batch: Batch, states: States) -> States:
        output_gradients = next(self._saved_gradients) if self._saved_gradients else states
        inputs = drop_subtrees(next(self._inputs), PROBE)
        input_gradients, taps = block_gradients(
            self._context.runner,
            self._block,
            self._index,
            inputs,
            output_gradients,
            self._context.source.dtype,
        )
        self._gradient_peaks += [absmax(gradient) for gradient in input_gradients.values()]
        if self._observer:
            self._observer.observe(taps, batch)
        return input_gradients

    def finish(self) -> StageProducts:
        if self._gradient_peaks and not torch.stack(self._gradient_peaks).isfinite().all():
            raise UserError(
                f"Block {self._index} has a non-finite gradient. Use a wider --dtype. Or do "
                "without gradients: give --rounding gptq, and leave out --promote-to and "
                "--keep-float auto:N."
            )
        # The block may hold a copy of the weights, and the observer needs that memory.
        del self._block
        return self._observer.finish() if self._observer else StageProducts()


def _snapshot_files(position: int, series: str, batches: list[Batch]) -> list[str]:
    return [snapshot_file(position, number, series) for number in range(len(batches))]
