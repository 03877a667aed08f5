"""The ring, run backwards: gradients go from the head to the first block that needs them.

A block's gradients need its input, which a forward lap keeps on disk. Where all of those would be
large, it keeps only some, and the stretches between are run again as their turn comes. The run's
list of files says what is kept, so starting and resuming are one loop.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from distquant.base.paths import BACKWARD, GRADIENTS, KEPT, snapshot_file, statistics_file
from distquant.engine.job import (
    EMBEDDING,
    Context,
    EmbeddingStage,
    Stage,
    StageProducts,
    read_stage,
)
from distquant.engine.memory import Needs
from distquant.engine.pool import Pool, Supervisor, check_workers
from distquant.engine.receipts import note_device, record
from distquant.engine.ring import run_ring
from distquant.engine.snapshots import RestoreStage, Schedule, saved_states
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors
from distquant.model.gradients import Taps, block_gradients, head_gradients
from distquant.model.source import Source
from distquant.model.states import States, without
from distquant.quant.batches import Batch
from distquant.quant.rounding import absmax
from distquant.quant.statistics import PROBE
from distquant.store.calibration import Calibration, guard
from distquant.store.run import Run

log = logging.getLogger(__name__)


class Observer(Protocol):
    """What is done with one block's gradients."""

    def observe(self, taps: Taps, batch: Batch) -> None: ...

    def finish(self) -> StageProducts: ...


# It is sent to the workers, and may read the block's statistics.
Observing = Callable[[Context, int, LazyTensors], Observer]


def run_backwards(
    run: Run,
    source: Source,
    calibration: Calibration,
    workers: Supervisor,
    needs: Needs,
    label: str,
    lacking: Callable[[], dict[int, Observing]],
) -> None:
    """Go on until no block is `lacking` its observer's files."""
    if not lacking():
        return
    run.forget_damaged([name for name in run.files if name.startswith(f"{BACKWARD}/")])
    guard(run, BACKWARD, calibration)
    batches, head = calibration.batches(), source.arch.blocks
    schedule = Schedule(workers.options.checkpoint_every, needs.hidden, GRADIENTS)
    if saved := [p for p in run.saved(GRADIENTS, len(batches)) if p > max(lacking())]:
        log.info("Resuming backwards at block %d", min(saved) - 1)
    while wanted := lacking():
        saved = [p for p in run.saved(GRADIENTS, len(batches)) if p > max(wanted)]
        top, kept = min(saved, default=head + 1) - 1, run.saved(KEPT, len(batches))
        with workers.surviving() as pool:
            check_workers(pool, needs)
            note_device(run, pool.workers[0].device)
            if top - 1 not in kept:
                restored = max((position for position in kept if position < top), default=None)
                positions = list(range(EMBEDDING if restored is None else restored, top))
                saves = kept_outputs(positions[restored is not None :], min(wanted), needs, pool)
                forward = _ForwardJob(batches, restored)
                for stage in run_ring(
                    pool,
                    forward,
                    source,
                    run.folder,
                    positions,
                    "Running forwards",
                    needs,
                    None,
                    saves,
                ):
                    record(run, stage)
                continue
            positions = _reach(top, min(wanted), kept)
            saves = {positions[-1]: GRADIENTS} if positions[-1] > min(wanted) else {}
            job = _BackwardJob(batches, top, head, wanted)
            for stage in run_ring(
                pool, job, source, run.folder, positions, label, needs, schedule, saves
            ):
                record(run, stage)
                if snapshot_file(stage.position, 0, GRADIENTS) in stage.checksums:
                    run.drop_backward(stage.position)
    run.drop_backward(None)


def kept_outputs(positions: list[int], lowest: int, needs: Needs, pool: Pool) -> dict[int, str]:
    """Of these stages, those whose outputs are kept for the blocks from `lowest` on. The last ones
    all are, since the way back starts there. A stretch is long enough to keep every worker busy."""
    useful = [position for position in positions if position >= lowest - 1]
    stride = max(needs.stride, len(pool.workers)) if needs.stride > 1 else 1
    return dict.fromkeys((*useful[::stride], *useful[-stride:]), KEPT)


def _reach(top: int, lowest: int, kept: Collection[int]) -> list[int]:
    """The stages from `top` down, as far as their inputs are kept."""
    end = next((p for p in range(top, lowest - 1, -1) if p - 1 not in kept), lowest - 1)
    return list(range(top, end, -1))


@dataclass(frozen=True)
class _ForwardJob:
    batches: list[Batch]
    restored: int | None  # the stage whose outputs are kept already

    def inputs(self, position: int) -> list[str]:
        numbers = range(len(self.batches) if position == self.restored else 0)
        return [snapshot_file(position, number, KEPT) for number in numbers]

    def read(self, source: Source, position: int) -> LazyTensors:
        return {} if position == self.restored else read_stage(source, position)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.restored:
            return RestoreStage(context, position, KEPT)
        if position == EMBEDDING:
            return EmbeddingStage(context, tensors)
        return _ForwardStage(context, position, tensors)


class _ForwardStage:
    def __init__(self, context: Context, index: int, tensors: LazyTensors) -> None:
        self._runner, self._index, self._dtype = context.runner, index, context.source.dtype
        self._block = context.runner.block(index, tensors, self._dtype)

    def step(self, batch: Batch, states: States) -> States:
        return self._runner.run(self._block, self._index, without(states, PROBE), self._dtype)

    def finish(self) -> StageProducts:
        return StageProducts()


@dataclass(frozen=True)
class _BackwardJob:
    batches: list[Batch]
    first: int  # the head, or the block below the gradients that were saved
    head: int
    observers: dict[int, Observing]

    def inputs(self, position: int) -> list[str]:
        series = [(position - 1, KEPT)]
        series += [(position + 1, GRADIENTS)] * (position == self.first != self.head)
        names = [snapshot_file(p, n, s) for p, s in series for n in range(len(self.batches))]
        return names + [statistics_file(position)] * (position in self.observers)

    def read(self, source: Source, position: int) -> LazyTensors:
        return read_stage(source, position, head=True)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.head:
            return _HeadStage(context, position, tensors)
        observing = self.observers.get(position)
        observer = observing(context, position, tensors) if observing else None
        return _BackwardStage(context, position, tensors, observer, position == self.first)


class _HeadStage:
    def __init__(self, context: Context, position: int, tensors: LazyTensors) -> None:
        self._runner, self._inputs = context.runner, saved_states(context, position - 1, KEPT)
        self._outside, self._number = context.runner.placed(tensors, context.source.dtype), -1

    def step(self, batch: Batch, states: None) -> States:
        inputs, self._number = without(next(self._inputs), PROBE), self._number + 1
        return head_gradients(self._runner, self._outside, inputs, batch.lengths, self._number)

    def finish(self) -> StageProducts:
        return StageProducts()


class _BackwardStage:
    def __init__(
        self,
        context: Context,
        index: int,
        tensors: LazyTensors,
        observer: Observer | None,
        first: bool,
    ) -> None:
        """The `first` stage of a lap is handed no gradients, and reads those that were saved."""
        self._context, self._index, self._observer = context, index, observer
        self._block = context.runner.block(index, tensors, context.source.dtype)
        self._inputs = saved_states(context, index - 1, KEPT)
        self._saved = saved_states(context, index + 1, GRADIENTS) if first else None
        self._sizes: list[Tensor] = []

    def step(self, batch: Batch, states: States) -> States:
        after = next(self._saved) if self._saved else states
        runner, dtype = self._context.runner, self._context.source.dtype
        inputs = without(next(self._inputs), PROBE)
        before, taps = block_gradients(runner, self._block, self._index, inputs, after, dtype)
        self._sizes += [absmax(gradients) for gradients in before.values()]
        if self._observer:
            self._observer.observe(taps, batch)
        return before

    def finish(self) -> StageProducts:
        if self._sizes and not torch.stack(self._sizes).isfinite().all():
            raise UserError(
                f"Block {self._index} has a non-finite gradient. Use a wider --dtype, or "
                "--rounding gptq and no --promote-to, which need none."
            )
        del self._block  # it may hold a copy of the weights
        return self._observer.finish() if self._observer else StageProducts()
