"""The main job: calibrate each block if need be, then smooth, check, round and save it."""

import logging
from dataclasses import dataclass
from functools import partial

from distquant.base.paths import (
    ACT_SCALES,
    BACKWARD,
    SNAPSHOTS,
    result_file,
    snapshot_file,
    statistics_file,
)
from distquant.engine.backward import ObserverFactory, outputs_to_keep, run_backwards
from distquant.engine.job import EMBEDDING, Context, EmbeddingStage, Stage, read_stage
from distquant.engine.jobs.calibration import BlockCalibration, HeadCalibration
from distquant.engine.jobs.finishing import FinishingBlock, Observations
from distquant.engine.memory import Needs, estimate_needs
from distquant.engine.pool import Supervisor, check_workers
from distquant.engine.recording import record_device, record_stage
from distquant.engine.ring import run_ring
from distquant.engine.snapshots import RestoreStage, Schedule
from distquant.model.deferred import LazyTensors
from distquant.model.families import Site
from distquant.model.gradients import Taps
from distquant.model.source import Source
from distquant.model.states import States
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.fisher import Fisher
from distquant.quant.plan import Plan
from distquant.quant.rounder import hessian_sites
from distquant.store.calibration import Calibration, guard, save_act_scales, save_inputs
from distquant.store.run import Run
from distquant.store.weights import complete_digests, note_weights

log = logging.getLogger(__name__)

# Plans are keyed by the name of the result that each one makes in the run folder.
Plans = dict[str, Plan]


def store_results(
    run: Run, source: Source, calibration: Calibration | None, plans: Plans, workers: Supervisor
) -> None:
    """Compute and save whatever the run lacks of its statistics, and of these plans' blocks.

    The run's manifest says what is done. So starting, resuming, going on after a lost worker and
    rebuilding a damaged file all take the same path.
    """
    batches = calibration.batches() if calibration else []
    _forget_unusable_files(run, source, calibration, plans)
    needs = estimate_needs(source, list(plans.values()), TokenCounts.of(batches))
    passed_text = _run_forwards(run, source, calibration, batches, plans, workers, needs)

    def lacking_observers() -> dict[int, ObserverFactory]:
        lacking = _missing_blocks(run, _rounded_backwards(plans))
        return {index: partial(_BestRounding, missing) for index, missing in lacking.items()}

    if calibration is not None:
        run_backwards(run, source, calibration, workers, needs, "Rounding", lacking_observers)
    complete_digests(run, source)
    run.commit()
    if calibration is not None:
        _close_calibration(run, source, calibration, passed_text)


@dataclass(frozen=True)
class QuantizationJob:
    """A forward job, whose stages gather statistics and Hessians, quantize blocks, or do both."""

    plans: dict[int, Plans]  # For each stage, the plans by which to quantize it.
    batches: list[Batch]  # Empty if neither statistics nor Hessians are to be gathered.
    restored: int | None = None  # The stage whose outputs come from the run's snapshot.
    stored: frozenset[int] = frozenset()  # The stages whose statistics the run has already.

    def observes(self, position: int) -> bool:
        """Return whether the stage at `position` gathers new statistics."""
        return bool(self.batches) and position not in self.stored

    def inputs(self, position: int) -> list[str]:
        if position == self.restored:
            return [snapshot_file(position, number) for number in range(len(self.batches))]
        plans = self.plans.get(position, {}).values()
        if any(plan.needs_statistics for plan in plans) and not self.observes(position):
            return [statistics_file(position)]
        return []

    def read(self, source: Source, position: int) -> LazyTensors:
        if position == self.restored:
            return {}
        return read_stage(source, position, head=position in self.plans)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.restored:
            return RestoreStage(context, position)
        if position == EMBEDDING:
            return EmbeddingStage(context, tensors, with_probe=True)
        return _QuantizationStage(self, context, position, tensors)


class _QuantizationStage(FinishingBlock):
    """A stage that observes any text that passes through a block or the head, then quantizes it."""

    def __init__(
        self, job: QuantizationJob, context: Context, position: int, tensors: LazyTensors
    ) -> None:
        super().__init__(context, position, tensors, job.plans.get(position, {}))
        self._job = job
        self._calibration: BlockCalibration | HeadCalibration | None = None
        if job.batches and position == context.source.arch.blocks:
            self._calibration = HeadCalibration(context, tensors, job.batches)
        elif job.batches:
            self._calibration = BlockCalibration(
                context,
                position,
                tensors,
                job.batches,
                observing=job.observes(position),
                hessian_sites=_sites_needing_hessians(self),
            )

    def step(self, batch: Batch, states: States) -> States | None:
        assert self._calibration is not None
        return self._calibration.step(batch, states)

    def observations(self) -> Observations:
        """Return the Hessians and the statistics. Save new statistics, or load stored ones."""
        # The calibration may hold a copy of the block, which should be freed before rounding.
        calibration = self._calibration
        self._calibration = None
        # The stage after the last block may have no weights.
        device = next((tensor.device for tensor in self.tensors.values()), None)

        hessians = {}
        if isinstance(calibration, BlockCalibration):
            hessians = {name: sums.to(device) for name, sums in calibration.hessians().items()}

        if calibration is not None and self._job.observes(self.index):
            statistics = calibration.statistics().to("cpu")
            file = statistics_file(self.index)
            self.context.saver.save(file, statistics.to_tensors())
            return Observations(statistics.to(device), hessians, (file,))
        if statistics_file(self.index) in self._job.inputs(self.index):
            return Observations(self.context.statistics(self.index, self.tensors), hessians)
        return Observations(None, hessians)


class _BestRounding(FinishingBlock):
    """The backward pass's observer for `--rounding best`.

    It sums Hessians from a block's inputs and gradients, and then rounds the block against them.
    """

    def __init__(self, plans: Plans, context: Context, index: int, tensors: LazyTensors) -> None:
        super().__init__(context, index, tensors, plans)
        layout = context.source.arch.block(index)
        self._fisher = Fisher(layout, _sites_needing_hessians(self), tensors, context.runner.device)

    def observe(self, taps: Taps, batch: Batch) -> None:
        self._fisher.observe(taps, batch.tokens.size)

    def observations(self) -> Observations:
        device = next(iter(self.tensors.values())).device
        hessians = {name: sums.to(device) for name, sums in self._fisher.result().items()}
        return Observations(self.context.statistics(self.index, self.tensors), hessians)


def _sites_needing_hessians(block: FinishingBlock) -> list[Site]:
    """Return the sites whose Hessians any of a block's plans needs, in the layout's order."""
    layout = block.context.source.arch.block(block.index)
    needed: set[Site] = set()
    for plan in block.plans.values():
        needed.update(hessian_sites(layout, plan, block.index))
    return [site for site in layout.sites if site in needed]


def _forget_unusable_files(
    run: Run, source: Source, calibration: Calibration | None, plans: Plans
) -> None:
    """Drop damaged and outdated files from the manifest, so that it alone says what is done."""
    result_files = []
    for name in plans:
        result_files += run.result_files(name)
    run.forget_damaged(result_files)
    if calibration is not None:
        _open_calibration(run, source, calibration, plans)
    run.forget_other_arithmetic(list(plans))
    note_weights(run, source)
    run.commit()


def _open_calibration(run: Run, source: Source, calibration: Calibration, plans: Plans) -> None:
    """Store the calibration's inputs, check the stored statistics, and log if those are reused."""
    save_inputs(run, calibration, source)
    statistics_files = [statistics_file(position) for position in range(source.arch.blocks + 1)]
    run.forget_damaged([*statistics_files, ACT_SCALES])
    if _stages_without_statistics(run, source) or calibration.record.imported:
        return

    message = "Reusing the run's statistics"
    if _stages_needing_text(run, source, plans):
        method = next((plan.method.label for plan in plans.values() if plan.method.label), "")
        message += f". {method[:1].upper()}{method[1:]} needs another pass over the run's tokens"
    log.info("%s", message)


def _run_forwards(
    run: Run,
    source: Source,
    calibration: Calibration | None,
    batches: list[Batch],
    plans: Plans,
    workers: Supervisor,
    needs: Needs,
) -> bool:
    """Make the missing statistics, heads, and blocks whose rounding needs no gradients.

    Return whether text had to pass through the model for that. The loop repeats only if a worker
    is lost, or if blocks outside the text's range remain to be quantized.
    """
    forward_plans = _rounded_forwards(plans)
    passed_text = False
    while True:
        missing = _missing_blocks(run, forward_plans) | _missing_heads(run, plans)
        needing_text = _stages_needing_text(run, source, forward_plans) if batches else set()
        if calibration and needing_text:
            passed_text = True
            job = _calibrating_job(run, source, missing, batches, min(needing_text))
            guard(run, SNAPSHOTS, calibration)
            start = EMBEDDING if job.restored is None else job.restored
            positions = list(range(start, max(needing_text) + 1))
            label = "Calibrating"
            schedule = Schedule(workers.options.checkpoint_every, needs.hidden)
        elif missing:
            job = QuantizationJob(missing, batches=[])
            positions = list(missing)
            label = "Quantizing"
            schedule = None
        else:
            return passed_text

        with workers.surviving_worker_loss() as pool:
            check_workers(pool, needs)
            record_device(run, pool.workers[0].device)

            saves = {}
            awaiting_gradients = _missing_blocks(run, _rounded_backwards(plans))
            if calibration and needing_text and awaiting_gradients:
                # Keeping the blocks' inputs now spares the backward pass a forward one.
                guard(run, BACKWARD, calibration)
                before_head = [position for position in positions if position < source.arch.blocks]
                saves = outputs_to_keep(before_head, min(awaiting_gradients), needs, pool)

            for stage in run_ring(
                pool, job, source, run.folder, positions, label, needs, schedule, saves
            ):
                record_stage(run, stage)


def _calibrating_job(
    run: Run, source: Source, missing: dict[int, Plans], batches: list[Batch], first_needed: int
) -> QuantizationJob:
    """Return a job that passes the text through the model, and quantizes the `missing` blocks.

    It resumes from the run's snapshot if that is whole, and lies before stage `first_needed`. A
    snapshot that can't be used is deleted.
    """
    if run.snapshot is not None:
        snapshot_files = [snapshot_file(run.snapshot, number) for number in range(len(batches))]
        if run.missing_or_damaged(snapshot_files):
            log.warning("The snapshot is damaged, so calibration starts over.")
            run.keep_snapshot(None)
        elif first_needed <= run.snapshot:
            log.info(
                "Block %d is needed, and lies before the snapshot: starting over", first_needed
            )
            run.keep_snapshot(None)
        else:
            log.info("Resuming at block %d", run.snapshot + 1)

    stored = frozenset(range(source.arch.blocks + 1)) - _stages_without_statistics(run, source)
    return QuantizationJob(missing, batches, run.snapshot, stored)


def _close_calibration(
    run: Run, source: Source, calibration: Calibration, passed_text: bool
) -> None:
    """Delete the snapshot unless a result still needs it, and save the activations' maxima."""
    # A GPTQ pass that was interrupted keeps its snapshot while other recipes are made.
    every_plan = {name: result.plan for name, result in run.results.items()}
    if passed_text or not _stages_needing_text(run, source, _rounded_forwards(every_plan)):
        run.keep_snapshot(None)
    # A rotated model's maxima would be wrong for anyone who imported them.
    if ACT_SCALES not in run.files and not source.rotated:
        save_act_scales(run, calibration, source)
        run.commit()


def _rounded_forwards(plans: Plans) -> Plans:
    """Return the plans whose rounding needs no gradients."""
    return {name: plan for name, plan in plans.items() if not plan.method.needs_gradients}


def _rounded_backwards(plans: Plans) -> Plans:
    """Return the plans whose blocks are rounded during a backward pass."""
    return {name: plan for name, plan in plans.items() if plan.method.needs_gradients}


def _missing_blocks(run: Run, plans: Plans) -> dict[int, Plans]:
    """Return, for each block that the run lacks in some of these plans' results, those plans."""
    assert run.model is not None
    missing = {}
    for index in range(run.model.blocks):
        unfinished = _plans_without_file(run, plans, index)
        if unfinished:
            missing[index] = unfinished
    return missing


def _missing_heads(run: Run, plans: Plans) -> dict[int, Plans]:
    """Return the plans that store a head which the run lacks, keyed by the head's position.

    No rounding method needs Hessians for the head, so it is always made in the forward job.
    """
    assert run.model is not None
    head_position = run.model.blocks
    with_head = {name: plan for name, plan in plans.items() if plan.stored_head}
    unfinished = _plans_without_file(run, with_head, head_position)
    return {head_position: unfinished} if unfinished else {}


def _plans_without_file(run: Run, plans: Plans, position: int) -> Plans:
    """Return the plans whose results have no file for the stage at `position`."""
    return {
        name: plan for name, plan in plans.items() if result_file(name, position) not in run.files
    }


def _stages_without_statistics(run: Run, source: Source) -> set[int]:
    positions = range(source.arch.blocks + 1)
    return {position for position in positions if statistics_file(position) not in run.files}


def _stages_needing_text(run: Run, source: Source, plans: Plans) -> set[int]:
    """Return the stages that lack statistics, or lack a result whose rounding needs Hessians."""
    positions = _stages_without_statistics(run, source)
    for index, unfinished in _missing_blocks(run, plans).items():
        layout = source.arch.block(index)
        if any(hessian_sites(layout, plan, index) for plan in unfinished.values()):
            positions.add(index)
    return positions
