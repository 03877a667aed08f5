"""The main job: calibrate each block if need be, then smooth, check, round and save it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor

from distquant.base.tensorfile import save_tensors
from distquant.engine.job import (
    EMBEDDING,
    Context,
    EmbeddingStage,
    Stage,
    StageProducts,
    read_stage,
)
from distquant.engine.jobs.calibration import BlockCalibration, HeadCalibration
from distquant.engine.jobs.simulation import SimulatedBlock, in_float32
from distquant.engine.memory import TokenCounts, hidden_bytes, needs_of
from distquant.engine.pool import Supervisor, check_workers
from distquant.engine.ring import run_ring
from distquant.engine.snapshots import RestoreStage, Schedule
from distquant.engine.worker import StageReceipt
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors, real
from distquant.model.layout import Tensors, numbered
from distquant.model.source import Source
from distquant.model.states import HIDDEN, States
from distquant.model.stepping import token_shape
from distquant.quant.batches import Batch
from distquant.quant.block import hessian_sites, quantize_block
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.calibration import Calibration, guard, save_act_scales, save_inputs
from distquant.store.run import (
    ACT_SCALES,
    SNAPSHOTS,
    Run,
    result_file,
    snapshot_file,
    statistics_file,
)
from distquant.store.weights import complete_digests, note_weights

log = logging.getLogger(__name__)

# How far smoothing may move a block's output, as a share of what the block adds to its input.
# Float32 rounding gives about 1e-6, and a wrong fold about 1.
SMOOTHING_TOLERANCE = 1e-3
_HUGE_WEIGHT = 1e6  # trained models' norms reach some hundreds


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
    run.forget_damaged([result_file(name, index) for name in plans for index in blocks])
    if calibration is not None:
        _open_calibration(run, source, calibration, plans)
    run.forget_other_arithmetic(list(plans))
    note_weights(run, source)
    run.commit()
    counts, had_text_to_pass = TokenCounts.of(batches), False
    while (needed := _needing_text(run, source, plans) if batches else set()) or _lacking(
        run, plans
    ):
        job = QuantizationJob(_lacking(run, plans), [])
        positions, label, schedule = list(job.plans), "Quantizing", None
        if needed and calibration:
            job, had_text_to_pass = _with_text(job, run, source, batches, min(needed)), True
            guard(run, SNAPSHOTS, calibration)
            start = EMBEDDING if job.restored is None else job.restored
            positions, label = list(range(start, max(needed) + 1)), "Calibrating"
            size = hidden_bytes(source, counts.tokens)
            schedule = Schedule(workers.options.checkpoint_every, size)
        with workers.surviving() as pool:
            check_workers(pool, needs_of(source, list(plans.values()), counts))
            _note_device(run, pool.workers[0].device)
            for stage in run_ring(pool, job, source, run.folder, positions, label, schedule):
                _record(run, stage)
    complete_digests(run, source)
    run.commit()
    if calibration is not None:
        # A GPTQ pass that was interrupted keeps its snapshot while other recipes are made.
        every_plan = {name: result.plan for name, result in run.results.items()}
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
    streams = 1

    def observes(self, position: int) -> bool:
        return bool(self.batches) and position not in self.stored

    def inputs(self, position: int) -> list[str]:
        if position == self.restored:
            return [snapshot_file(position, number) for number in range(len(self.batches))]
        needed = any(plan.needs_statistics for plan in self.plans.get(position, {}).values())
        return [statistics_file(position)] if needed and not self.observes(position) else []

    def read(self, source: Source, position: int) -> LazyTensors:
        return {} if position == self.restored else read_stage(source, position)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        if position == self.restored:
            return RestoreStage(context, position)
        if position == EMBEDDING:
            return EmbeddingStage(context, tensors, with_probe=True)
        return _QuantizationStage(self, context, position, tensors)


class _QuantizationStage:
    def __init__(
        self, job: QuantizationJob, context: Context, position: int, tensors: LazyTensors
    ) -> None:
        self._job, self._context, self._position, self._tensors = job, context, position, tensors
        self._calibration: BlockCalibration | HeadCalibration | None = None
        if position == context.source.arch.blocks:
            self._calibration = HeadCalibration(context, tensors, job.batches)
        elif job.batches:
            layout, plans = context.source.arch.block(position), job.plans.get(position, {})
            sites = {site for p in plans.values() for site in hessian_sites(layout, p, position)}
            self._calibration = BlockCalibration(
                context, position, tensors, job.batches, job.observes(position), sites
            )

    def step(self, batch: Batch, states: States) -> States | None:
        assert self._calibration is not None
        return self._calibration.step(batch, states)

    def finish(self) -> StageProducts:
        index, source = self._position, self._context.source
        files, statistics, hessians, notes = [], None, {}, dict[str, Any]()
        _check_weights(self._tensors, index)
        # Where the weights are. After the last block there may be none.
        device = next((t.device for t in self._tensors.values()), None)
        if self._calibration is not None and self._job.observes(index):
            observed = self._calibration.statistics().to_tensors()
            files.append(self._save(statistics_file(index), observed))
            statistics = Statistics.from_tensors(observed, device)
        elif self._job.inputs(index):
            statistics = self._context.statistics(index, self._tensors)
        if isinstance(self._calibration, BlockCalibration):
            hessians = {k: h.to(device) for k, h in self._calibration.hessians().items()}
        self._calibration = None  # it may hold a copy of the block
        for name, plan in self._job.plans.get(index, {}).items():
            layout, smoothed, notes[name] = source.arch.block(index), Smoothed(self._tensors), {}
            if statistics and plan.smooth != "none":
                smoothed = smooth_block(self._tensors, statistics, source.arch, plan, index)
                notes[name] = {
                    "alphas": smoothed.alphas,
                    "drift": self._drift(smoothed, statistics),
                }
            if statistics and plan.needs_statistics and layout.experts:
                notes[name]["idle_experts"] = statistics.idle_experts(layout)
            stored = quantize_block(
                smoothed, statistics, layout, plan, index, source.dtype, hessians
            )
            files.append(self._save(result_file(name, index), stored))
            del stored  # before the next plan's codes are made
        return StageProducts(tuple(files), notes)

    def _drift(self, smoothed: Smoothed, statistics: Statistics) -> float:
        """The worst token's change on the probe. In float32, where rounding can't hide a fault."""
        runner, index = self._context.runner, self._position
        layout, probe = runner.arch.block(index), in_float32(statistics.probe, runner.device)
        before, after = (
            SimulatedBlock(runner, index, tensors, None)(probe)[HIDDEN]
            for tensors in (self._tensors, smoothed.tensors)
        )
        # A huge residual brings rounding errors of its own, so it counts a little too.
        size = (before - probe[HIDDEN]).norm(dim=-1) + 0.01 * before.norm(dim=-1)
        drifts = ((after - before).norm(dim=-1) / size.clamp(min=1e-30)).flatten().sort().values
        # Rounding alone can tip a router's near tie, and so change one token outright.
        tipped = bool(layout.experts) * len(drifts) // prod(token_shape(probe))  # its streams
        drift = float(drifts[-1 - tipped if len(drifts) > tipped else -1])
        if not drift <= SMOOTHING_TOLERANCE:
            peak, name = max((float(absmax(t)), n) for n, t in _floats(self._tensors))
            if peak > _HUGE_WEIGHT or not size.isfinite().all():
                raise UserError(
                    f"Block {index} overflows float32, or loses all precision in it. Its largest "
                    f"weight is {peak:.2g}, in {name}. Check the checkpoint."
                )
            raise UserError(
                f"Smoothing changed what block {index} computes, by {drift:.2g} of its output, so "
                f"this model is not a plain `{runner.arch.model_type}`. Use --smooth none."
            )
        return drift

    def _save(self, name: str, tensors: Tensors) -> str:
        save_tensors(self._context.folder / name, tensors)
        return name


def _floats(tensors: LazyTensors) -> Iterator[tuple[str, Tensor]]:
    """Stacked experts come one at a time."""
    for name, tensor in tensors.items():
        for expert, key in enumerate(numbered(name, len(tensor) if "*" in name else 0)):
            made = real(tensor[expert] if "*" in name else tensor)
            if made.is_floating_point() and made.numel():
                yield key, made


def _check_weights(tensors: LazyTensors, index: int) -> None:
    for name, tensor in _floats(tensors):
        if not (tensor.amax().isfinite() and tensor.amin().isfinite()):
            raise UserError(
                f"Block {index} has a non-finite value in {name}. Check the checkpoint, or use a "
                "wider --dtype."
            )


def _open_calibration(
    run: Run, source: Source, calibration: Calibration, plans: dict[str, Plan]
) -> None:
    save_inputs(run, calibration, source)
    run.forget_damaged([*map(statistics_file, range(source.arch.blocks + 1)), ACT_SCALES])
    if not (_needing_text(run, source, {}) or calibration.record.imported):
        again = _needing_text(run, source, plans)
        own_pass = ". GPTQ needs another pass over the run's tokens" if again else ""
        log.info("Reusing the run's statistics%s", own_pass)


def _lacking(run: Run, plans: dict[str, Plan]) -> dict[int, dict[str, Plan]]:
    """Block -> the results that don't have it."""
    assert run.model is not None
    lacking = {
        index: {name: p for name, p in plans.items() if result_file(name, index) not in run.files}
        for index in range(run.model.blocks)
    }
    return {index: results for index, results in lacking.items() if results}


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


def _note_device(run: Run, device: str) -> None:
    if run.device not in (None, device):
        log.warning("This run began on %s. On %s, its last digits may differ.", run.device, device)
    run.device = device


def _record(run: Run, stage: StageReceipt) -> None:
    assert run.weights is not None
    place = str(stage.position)
    if stage.weights and run.weights.digests.setdefault(place, stage.weights) != stage.weights:
        raise UserError(
            f"The model's block {place} has changed since this run first read it. Restore it, or "
            "pass --overwrite to start again."
        )
    run.files |= stage.checksums
    for name, notes in (stage.report or {}).items():
        run.results[name].notes[place] = notes
    # Stages finish in order, so every block before a new snapshot is saved.
    if snapshot_file(stage.position, 0) in stage.checksums:
        run.keep_snapshot(stage.position)
    run.commit()
