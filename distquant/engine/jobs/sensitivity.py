"""Scoring how much each fused group's rounding harms its block, for `--keep-float auto:N`.

No text passes round the ring. Each block runs on its own stored probe, once in float and once with
each group rounded alone.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from distquant.base.files import checksum, read_json, write_json
from distquant.engine.job import Context, Outcome, Stage
from distquant.engine.jobs.simulation import SimulatedBlock
from distquant.engine.pool import Pool
from distquant.engine.ring import run_ring
from distquant.model.architecture import Tensors
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.block import Block, quantize_block
from distquant.quant.keep_float import quantized_groups, role_of
from distquant.quant.plan import Plan
from distquant.quant.smoothing import smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.run import CALIBRATION, Run, statistics_file

Harm = dict[str, float]  # by each group's first layer, such as `11.down`


def harm_file(plan: Plan) -> str:
    """Among the statistics, so that it is discarded with them."""
    key = hashlib.sha256(json.dumps(_scored(plan).to_json(), sort_keys=True).encode())
    return f"{CALIBRATION}/harm-{plan.recipe}-{key.hexdigest()[:8]}.json"


def stored_harm(run: Run, plan: Plan) -> Harm:
    return read_json(run.folder / harm_file(plan))


def score_harm(pool: Pool, run: Run, source: Source, plans: list[Plan]) -> None:
    """Read each block once for all the plans, and list their scores in the manifest."""
    job = _SensitivityJob({harm_file(plan): _scored(plan) for plan in plans})
    blocks = list(range(source.arch.blocks))
    stages = list(run_ring(pool, job, source, run.folder, blocks, "Scoring layers"))
    for name in job.plans:
        write_json(run.folder / name, {k: v for s in stages for k, v in s.report[name].items()})
        run.files[name] = checksum(run.folder / name)
    run.commit()


def _scored(plan: Plan) -> Plan:
    """One set of scores serves any count, patterns, rounding and KV cache."""
    return replace(
        plan,
        float_layers=(),
        rounding="nearest",
        rounded_by_target=False,
        kv_cache=None,
        shared_kv_scale=False,
    )


@dataclass(frozen=True)
class _SensitivityJob:
    plans: dict[str, Plan]
    streams = 1

    @property
    def batches(self) -> list[Batch]:
        return []

    def inputs(self, position: int) -> list[str]:
        return [statistics_file(position)]

    def read(self, source: Source, position: int) -> Tensors:
        return source.block(position)

    def stage(self, context: Context, position: int, tensors: Tensors) -> Stage:
        return _SensitivityStage(self.plans, context, position, tensors)


@dataclass(frozen=True)
class _SensitivityStage:
    plans: dict[str, Plan]
    context: Context
    index: int
    tensors: Tensors

    def step(self, batch: Batch, hidden: Any) -> None:
        raise AssertionError("this job has no micro-batches")

    def finish(self) -> Outcome:
        device = next(iter(self.tensors.values())).device
        observed = load_file(self.context.folder / statistics_file(self.index))
        statistics = Statistics.from_tensors({n: t.to(device) for n, t in observed.items()})
        return Outcome(report={n: self._harm(p, statistics) for n, p in self.plans.items()})

    def _harm(self, plan: Plan, statistics: Statistics) -> Harm:
        runner, arch, index = self.context.runner, self.context.source.arch, self.index
        assert statistics.probe is not None
        probe = statistics.probe.to(runner.device).float()
        smoothed = smooth_block(self.tensors, statistics, arch, plan, index)
        stored = quantize_block(smoothed, statistics, arch, plan, index, self.context.source.dtype)
        exact = Block.from_tensors(smoothed.tensors, arch)
        rounded = Block.from_tensors(smoothed.tensors | stored, arch)
        expected, harm = SimulatedBlock(runner, index, exact, None, torch.float32)(probe), {}
        for group in quantized_groups(plan, arch, [index]):
            own = {role: rounded.weights[role] for role in map(role_of, group)}
            others = tuple(f"{index}.{role}" for role in arch.family.roles if role not in own)
            block = replace(exact, weights=exact.weights | own)
            alone = replace(plan, float_layers=others)
            output = SimulatedBlock(runner, index, block, alone, torch.float32)(probe)
            harm[group[0]] = _relative_error(output, expected)
        return harm


def _relative_error(output: Tensor, expected: Tensor) -> float:
    """Token by token, since the next norm divides each by its own length."""
    errors = (output - expected).square().sum(-1) / expected.square().sum(-1).clamp(min=1e-30)
    return float(errors.mean())
