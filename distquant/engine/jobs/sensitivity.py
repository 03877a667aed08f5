"""Scoring how much each fused group's rounding harms its block, for `--keep-float auto:N`.

No text passes round the ring. Each block runs on its own stored probe, once in float and once with
each group rounded alone.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from distquant.base.files import write_json
from distquant.base.paths import CALIBRATION, statistics_file
from distquant.engine.job import Context, Stage, StageProducts
from distquant.engine.jobs.simulation import SimulatedBlock, in_float32
from distquant.engine.memory import needs_of
from distquant.engine.pool import Supervisor, check_workers
from distquant.engine.ring import run_ring
from distquant.model.deferred import LazyTensors
from distquant.model.layout import keyed
from distquant.model.source import Source
from distquant.model.states import HIDDEN
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.block import quantize_block, with_codes
from distquant.quant.layer_groups import quantized_groups
from distquant.quant.plan import Plan
from distquant.quant.smoothing import smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.run import Run, content_digest

Harm = dict[str, float]  # by each group's first layer, such as `11.down`


def harm_file(plan: Plan) -> str:
    """It lies among the statistics, so that it is discarded with them."""
    return f"{CALIBRATION}/harm-{plan.recipe}-{content_digest(_scored(plan).to_json())[:8]}.json"


def score_harm(run: Run, source: Source, plans: list[Plan], workers: Supervisor) -> None:
    """Score the plans that the run has no scores for, reading each block once for them all."""
    run.forget_damaged([harm_file(plan) for plan in plans])
    job = _SensitivityJob(
        {harm_file(p): _scored(p) for p in plans if harm_file(p) not in run.files}
    )
    blocks = list(range(source.arch.blocks))
    while job.plans.keys() - run.files.keys():
        with workers.surviving() as pool:
            check_workers(pool, needs := needs_of(source, plans, TokenCounts()))
            stages = list(run_ring(pool, job, source, run.folder, blocks, "Scoring layers", needs))
            for name in job.plans:
                harm = {layer: value for s in stages for layer, value in s.report[name].items()}
                write_json(run.folder / name, harm)
                run.list_file(name)
            run.commit()


def _scored(plan: Plan) -> Plan:
    """The plan without what the scores don't depend on, so that similar plans share them."""
    return replace(
        plan.to_nearest(),
        float_layers=(),
        rounded_by_target=False,
        kv_cache=None,
        shared_kv_scale=False,
    )


@dataclass(frozen=True)
class _SensitivityJob:
    plans: dict[str, Plan]

    @property
    def batches(self) -> list[Batch]:
        return []

    def inputs(self, position: int) -> list[str]:
        return [statistics_file(position)]

    def read(self, source: Source, position: int) -> LazyTensors:
        return source.block(position)

    def stage(self, context: Context, position: int, tensors: LazyTensors) -> Stage:
        return _SensitivityStage(self.plans, context, position, tensors)


@dataclass(frozen=True)
class _SensitivityStage:
    plans: dict[str, Plan]
    context: Context
    index: int
    tensors: LazyTensors

    def step(self, batch: Batch, states: Any) -> None:
        raise AssertionError("this job has no micro-batches")

    def finish(self) -> StageProducts:
        statistics = self.context.statistics(self.index, self.tensors)
        return StageProducts(report={n: self._harm(p, statistics) for n, p in self.plans.items()})

    def _harm(self, plan: Plan, statistics: Statistics) -> Harm:
        runner, arch, index = self.context.runner, self.context.source.arch, self.index
        probe = in_float32(statistics.probe, runner.device)
        smoothed = smooth_block(self.tensors, statistics, arch, plan, index)
        layout = arch.block(index)
        stored = quantize_block(smoothed, statistics, self.context.source, plan, index)
        expected, harm = SimulatedBlock(runner, index, smoothed.tensors, None)(probe)[HIDDEN], {}
        for group in (group for group in quantized_groups(plan, arch) if group.block == index):
            keys, roles = keyed(group.linears), {linear.role for linear in group.linears}
            own = {name: t for name, t in stored.items() if name.partition(".")[0] in roles}
            others = (f"{index}.{key}" for key in keyed(layout.linears.values()) if key not in keys)
            alone = replace(plan, float_layers=tuple(others))
            block = SimulatedBlock(runner, index, with_codes(layout, smoothed.tensors, own), alone)
            harm[group.layers[0]] = _relative_error(block(probe)[HIDDEN], expected)
        return harm


def _relative_error(output: Tensor, expected: Tensor) -> float:
    """Relative to each token's own length, since the next norm divides by that length."""
    errors = (output - expected).square().sum(-1) / expected.square().sum(-1).clamp(min=1e-30)
    return float(errors.mean())
