"""The main job: calibrate each block if need be, then smooth, check, round and save it."""

from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from distquant.base.tensorfile import save_tensors
from distquant.engine.job import EMBEDDING, Context, EmbeddingStage, Outcome, Stage, read_stage
from distquant.engine.jobs.calibration import BlockCalibration, HeadCalibration
from distquant.engine.jobs.simulation import SimulatedBlock
from distquant.engine.snapshots import RestoreStage
from distquant.errors import UserError
from distquant.model.architecture import Tensors
from distquant.model.runner import FINALE
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.block import Block, gptq_sites, quantize_block
from distquant.quant.plan import Plan
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.run import result_file, snapshot_file, statistics_file

# Of what a block adds to its input. Float32 rounding gives about 1e-6, a wrong fold about 1.
SMOOTHING_TOLERANCE = 1e-3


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

    def read(self, source: Source, position: int) -> Tensors:
        return {} if position == self.restored else read_stage(source, position, FINALE)

    def stage(self, context: Context, position: int, tensors: Tensors) -> Stage:
        if position == self.restored:
            return RestoreStage(context, position)
        if position == EMBEDDING:
            return EmbeddingStage(context, tensors)
        return _QuantizationStage(self, context, position, tensors)


class _QuantizationStage:
    def __init__(
        self, job: QuantizationJob, context: Context, position: int, tensors: Tensors
    ) -> None:
        self._job, self._context, self._position, self._tensors = job, context, position, tensors
        self._calibration: BlockCalibration | HeadCalibration | None = None
        if position == context.source.arch.blocks:
            self._calibration = HeadCalibration(context, tensors, job.batches)
        elif job.batches:
            sites = {
                site.name
                for plan in job.plans.get(position, {}).values()
                for site in gptq_sites(context.source.arch, plan, position)
            }
            self._calibration = BlockCalibration(
                context, position, tensors, job.batches, job.observes(position), sites
            )

    def step(self, batch: Batch, hidden: Tensor) -> Tensor | None:
        assert self._calibration is not None
        return self._calibration.step(batch, hidden)

    def finish(self) -> Outcome:
        index, source = self._position, self._context.source
        files, notes, observed, statistics = [], {}, {}, None
        _check_weights(self._tensors, index)
        if self._calibration is not None and self._job.observes(index):
            observed = self._calibration.statistics().to_tensors()
            files.append(self._save(statistics_file(index), observed))
        elif self._job.inputs(index):
            observed = load_file(self._context.folder / statistics_file(index))
        # Where the weights are. After the last block there may be none.
        device, hessians = next((t.device for t in self._tensors.values()), None), {}
        if isinstance(self._calibration, BlockCalibration):
            hessians = {site: h.to(device) for site, h in self._calibration.hessians().items()}
        self._calibration = None  # it may hold a copy of the block
        if observed:
            statistics = Statistics.from_tensors({n: t.to(device) for n, t in observed.items()})
        for name, plan in self._job.plans.get(index, {}).items():
            smoothed, notes[name] = self._smooth(plan, statistics)
            if statistics and plan.needs_statistics and source.arch.family.experts:
                notes[name]["idle_experts"] = statistics.idle_experts(source.arch.family.sites)
            stored = quantize_block(
                smoothed, statistics, source.arch, plan, index, source.dtype, hessians
            )
            files.append(self._save(result_file(name, index), stored))
        return Outcome(tuple(files), notes)

    def _smooth(self, plan: Plan, statistics: Statistics | None) -> tuple[Smoothed, dict[str, Any]]:
        if plan.smooth == "none":
            return Smoothed(self._tensors), {}
        assert statistics is not None and statistics.probe is not None
        arch = self._context.source.arch
        smoothed = smooth_block(self._tensors, statistics, arch, plan, self._position)
        drift = self._drift(smoothed, statistics.probe.to(self._context.runner.device).float())
        if not drift <= SMOOTHING_TOLERANCE:
            raise UserError(
                f"Smoothing changed what block {self._position} computes, by {drift:.2g} of its "
                f"output, so this model is not a plain `{arch.model_type}`. Use --smooth none."
            )
        return smoothed, {"alphas": smoothed.alphas, "drift": drift}

    def _drift(self, smoothed: Smoothed, probe: Tensor) -> float:
        """The worst token's change on the probe. In float32, where rounding can't hide a fault."""
        runner = self._context.runner
        before, after = (
            SimulatedBlock(
                runner,
                self._position,
                Block.from_tensors(tensors, runner.arch),
                None,
                torch.float32,
            )(probe)
            for tensors in (self._tensors, smoothed.tensors)
        )
        # A huge residual brings rounding errors of its own, so it counts a little too.
        size = (before - probe).norm(dim=-1) + 0.01 * before.norm(dim=-1)
        drifts = ((after - before).norm(dim=-1) / size.clamp(min=1e-30)).flatten().sort().values
        # Rounding alone can tip a router's near tie, and so change one token outright.
        tipped = runner.arch.family.experts and len(drifts) > 1
        return float(drifts[-2 if tipped else -1])

    def _save(self, name: str, tensors: Tensors) -> str:
        save_tensors(self._context.folder / name, tensors)
        return name


def _check_weights(tensors: Tensors, index: int) -> None:
    for name, tensor in tensors.items():
        if not (tensor.amax().isfinite() and tensor.amin().isfinite()):
            raise UserError(
                f"Block {index} has a non-finite value in {name}. Check the checkpoint, or use a "
                "wider --dtype."
            )
