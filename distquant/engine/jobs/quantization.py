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
from distquant.engine.backward import Observing, kept_outputs, run_backwards
from distquant.engine.job import EMBEDDING, Context, EmbeddingStage, Stage, read_stage
from distquant.engine.jobs.calibration import BlockCalibration, HeadCalibration
from distquant.engine.jobs.finishing import FinishingBlock, Gathered
from distquant.engine.memory import needs_of
from distquant.engine.pool import Supervisor, check_workers
from distquant.engine.receipts import note_device, record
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


def store_results(
    run: Run,
    source: Source,
    calibration: Calibration | None,
    plans: dict[str, Plan],
    workers: Supervisor,
) -> None:
    """Make whatever the run lacks of the statistics, and of these results' blocks. Starting,
    resuming, going on after a lost worker and rebuilding a damaged file are all this one loop."""
    blocks, batches = range(source.arch.blocks), calibration.batches() if calibration else []
    # From here on, the manifest alone says what is done.
    run.forget_damaged([file for name in plans for file in run.result_files(name)])
    if calibration is not None:
        _open_calibration(run, source, calibration, plans)
    run.forget_other_arithmetic(list(plans))
    note_weights(run, source)
    run.commit()
    backward = {name: plan for name, plan in plans.items() if plan.method.needs_gradients}
    forward = {name: plan for name, plan in plans.items() if name not in backward}
    needs = needs_of(source, list(plans.values()), TokenCounts.of(batches))
    had_text_to_pass = False
    while True:
        job = QuantizationJob(_lacking(run, forward) | _lacking_heads(run, plans), [])
        needed = _needing_text(run, source, forward) if batches else set()
        if not (needed or job.plans):
            break
        positions, label, schedule, kept = list(job.plans), "Quantizing", None, {}
        if needed and calibration:
            job, had_text_to_pass = _with_text(job, run, source, batches, min(needed)), True
            guard(run, SNAPSHOTS, calibration)
            start = EMBEDDING if job.restored is None else job.restored
            positions, label = list(range(start, max(needed) + 1)), "Calibrating"
            schedule = Schedule(workers.options.checkpoint_every, needs.hidden)
        with workers.surviving() as pool:
            check_workers(pool, needs)
            note_device(run, pool.workers[0].device)
            if needed and calibration and (later := _lacking(run, backward)):
                guard(run, BACKWARD, calibration)  # keeping inputs now saves a forward lap
                kept = kept_outputs(
                    [p for p in positions if p < len(blocks)], min(later), needs, pool
                )
            for stage in run_ring(
                pool, job, source, run.folder, positions, label, needs, schedule, kept
            ):
                record(run, stage)

    def observers() -> dict[int, Observing]:
        return {i: partial(_BestRounding, own) for i, own in _lacking(run, backward).items()}

    if calibration is not None:
        run_backwards(run, source, calibration, workers, needs, "Rounding", observers)
    complete_digests(run, source)
    run.commit()
    if calibration is not None:
        # A GPTQ pass that was interrupted keeps its snapshot while other recipes are made.
        every_plan = {name: result.plan for name, result in run.results.items()}
        every_plan = {n: p for n, p in every_plan.items() if not p.method.needs_gradients}
        if had_text_to_pass or not _needing_text(run, source, every_plan):
            run.keep_snapshot(None)
        # A rotated model's maxima would be wrong for anyone who imported them.
        if ACT_SCALES not in run.files and not source.rotated:
            save_act_scales(run, calibration, source)
            run.commit()


@dataclass(frozen=True)
class QuantizationJob:
    plans: dict[int, dict[str, Plan]]  # block -> the results that lack it, by name
    batches: list[Batch]  # empty if neither statistics nor Hessians are to be gathered
    restored: int | None = None  # the stage whose outputs come from the snapshot
    stored: frozenset[int] = frozenset()  # stages whose statistics are read, though text passes

    def observes(self, position: int) -> bool:
        return bool(self.batches) and position not in self.stored

    def inputs(self, position: int) -> list[str]:
        if position == self.restored:
            return [snapshot_file(position, number) for number in range(len(self.batches))]
        needed = any(plan.needs_statistics for plan in self.plans.get(position, {}).values())
        return [statistics_file(position)] if needed and not self.observes(position) else []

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
                context, position, tensors, job.batches, job.observes(position), _sites(self)
            )

    def step(self, batch: Batch, states: States) -> States | None:
        assert self._calibration is not None
        return self._calibration.step(batch, states)

    def gathered(self) -> Gathered:
        calibration, self._calibration = self._calibration, None  # it may hold a copy of the block
        # After the last block there may be no weights.
        device, hessians = next((t.device for t in self.tensors.values()), None), {}
        if isinstance(calibration, BlockCalibration):
            hessians = {key: each.to(device) for key, each in calibration.hessians().items()}
        if calibration is not None and self._job.observes(self.index):
            observed, name = calibration.statistics().to("cpu"), statistics_file(self.index)
            self.context.saver.save(name, observed.to_tensors())
            return Gathered(observed.to(device), hessians, (name,))
        stored = self._job.inputs(self.index)
        return Gathered(
            self.context.statistics(self.index, self.tensors) if stored else None, hessians
        )


class _BestRounding(FinishingBlock):
    """Rounds a block against the gradients that pass through it on the way back."""

    def __init__(
        self, plans: dict[str, Plan], context: Context, index: int, tensors: LazyTensors
    ) -> None:
        super().__init__(context, index, tensors, plans)
        layout = context.source.arch.block(index)
        self._fisher = Fisher(layout, _sites(self), tensors, context.runner.device)

    def observe(self, taps: Taps, batch: Batch) -> None:
        self._fisher.observe(taps, batch.tokens.size)

    def gathered(self) -> Gathered:
        device = next(iter(self.tensors.values())).device
        hessians = {key: each.to(device) for key, each in self._fisher.result().items()}
        return Gathered(self.context.statistics(self.index, self.tensors), hessians)


def _sites(block: FinishingBlock) -> list[Site]:
    """Those whose Hessians any of the block's plans needs."""
    layout = block.context.source.arch.block(block.index)
    needed = {s for plan in block.plans.values() for s in hessian_sites(layout, plan, block.index)}
    return [site for site in layout.sites if site in needed]


def _open_calibration(
    run: Run, source: Source, calibration: Calibration, plans: dict[str, Plan]
) -> None:
    save_inputs(run, calibration, source)
    run.forget_damaged([*map(statistics_file, range(source.arch.blocks + 1)), ACT_SCALES])
    if not (_needing_text(run, source, {}) or calibration.record.imported):
        again = _needing_text(run, source, plans)
        label = next((p.method.label for p in plans.values() if p.method.label), "")
        own_pass = (
            f". {label[:1].upper()}{label[1:]} needs another pass over the run's tokens"
            * bool(again)
        )
        log.info("Reusing the run's statistics%s", own_pass)


def _lacking(run: Run, plans: dict[str, Plan]) -> dict[int, dict[str, Plan]]:
    """Block -> the results that don't have it."""
    assert run.model is not None
    lacking = {
        index: {name: p for name, p in plans.items() if result_file(name, index) not in run.files}
        for index in range(run.model.blocks)
    }
    return {index: results for index, results in lacking.items() if results}


def _lacking_heads(run: Run, plans: dict[str, Plan]) -> dict[int, dict[str, Plan]]:
    """As `_lacking`, for the stage after the last block. No method needs text for it."""
    assert run.model is not None
    heads = {name: plan for name, plan in plans.items() if plan.stored_head}
    lacking = {n: p for n, p in heads.items() if result_file(n, run.model.blocks) not in run.files}
    return {run.model.blocks: lacking} if lacking else {}


def _needing_text(run: Run, source: Source, plans: dict[str, Plan]) -> set[int]:
    """The stages that lack statistics, or that lack a result which takes Hessians."""
    needed = {p for p in range(source.arch.blocks + 1) if statistics_file(p) not in run.files}
    for index, lacking in _lacking(run, plans).items():
        if any(hessian_sites(source.arch.block(index), p, index) for p in lacking.values()):
            needed.add(index)
    return needed


def _with_text(
    job: QuantizationJob, run: Run, source: Source, batches: list[Batch], first_needed: int
) -> QuantizationJob:
    """The job with the text passing through it, from the run's snapshot if that can serve."""
    if run.snapshot is not None:
        if run.lacks([snapshot_file(run.snapshot, number) for number in range(len(batches))]):
            log.warning("The snapshot is damaged, so calibration starts over.")
            run.keep_snapshot(None)
        elif first_needed <= run.snapshot:
            log.info("Block %d is needed, before the snapshot: starting over", first_needed)
            run.keep_snapshot(None)
        else:
            log.info("Resuming at block %d", run.snapshot + 1)
    stored = frozenset(p for p in range(source.arch.blocks + 1) if statistics_file(p) in run.files)
    return QuantizationJob(job.plans, batches, run.snapshot, stored)
