"""What a worker does with a block once the text has passed: smooth, check, round and save it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from math import isfinite, prod
from typing import Any

import torch

from distquant.base.paths import result_file
from distquant.engine.job import Context, StageProducts
from distquant.engine.jobs.simulation import SimulatedBlock, in_float32
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors, mapped, real
from distquant.model.layout import BlockLayout, Tensors, numbered
from distquant.model.runner import Runner
from distquant.model.states import HIDDEN
from distquant.model.stepping import token_shape
from distquant.quant.block import quantize_block
from distquant.quant.head import quantize_head
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics

# How far smoothing may move a block's output, as a share of what the block adds to its input.
# Float32 rounding gives about 1e-6, and a wrong fold about 1.
SMOOTHING_TOLERANCE = 1e-3
_HUGE_WEIGHT = 1e6  # trained models' norms reach some hundreds


@dataclass(frozen=True)
class Gathered:
    statistics: Statistics | None
    hessians: Tensors
    files: tuple[str, ...] = ()  # that were saved on the way


@dataclass
class FinishingBlock(ABC):
    """The end that the forward and the backward lap share."""

    context: Context
    index: int
    tensors: LazyTensors
    plans: dict[str, Plan]  # by their results' names

    @abstractmethod
    def gathered(self) -> Gathered:
        """What the text has shown, on the device that holds the weights."""

    def finish(self) -> StageProducts:
        source, index, tensors = self.context.source, self.index, self.tensors
        layout = source.arch.block(index) if index < source.arch.blocks else None
        _check_weights(tensors, layout, index)
        seen, notes = self.gathered(), dict[str, Any]()
        for name, plan in self.plans.items():
            self.context.saver.make_room()
            if layout is None:
                head = quantize_head(tensors, seen.statistics, source.arch, plan)
                self.context.saver.save(result_file(name, index), head)
                continue
            smoothed, notes[name] = Smoothed(tensors), {}
            if seen.statistics and plan.is_smoothed:
                smoothed = smooth_block(tensors, seen.statistics, source.arch, plan, index)
                drift = _drift(self.context.runner, index, tensors, smoothed, seen.statistics)
                notes[name] = {"alphas": smoothed.alphas, "drift": drift}
            if seen.statistics and plan.needs_statistics and layout.experts:
                notes[name]["idle_experts"] = seen.statistics.idle_experts()
            stored = quantize_block(smoothed, seen.statistics, source, plan, index, seen.hessians)
            self.context.saver.save(result_file(name, index), stored, layout.unstacked)
            del stored  # before the next plan's codes are made
        return StageProducts((*seen.files, *(result_file(n, index) for n in self.plans)), notes)


def _drift(
    runner: Runner, index: int, tensors: LazyTensors, smoothed: Smoothed, statistics: Statistics
) -> float:
    """The worst token's change on the probe. In float32, where rounding can't hide a fault."""
    layout, probe = runner.arch.block(index), in_float32(statistics.probe, runner.device)
    before, after = (
        SimulatedBlock(runner, index, own, None)(probe)[HIDDEN]
        for own in (tensors, smoothed.tensors)
    )
    # A huge residual brings rounding errors of its own, so it counts a little too.
    size = (before - probe[HIDDEN]).norm(dim=-1) + 0.01 * before.norm(dim=-1)
    drifts = ((after - before).norm(dim=-1) / size.clamp(min=1e-30)).flatten().sort().values
    # Rounding alone can tip a router's near tie, and so change one token outright.
    tipped = bool(layout.experts) * len(drifts) // prod(token_shape(probe))  # its streams
    drift = float(drifts[-1 - tipped if len(drifts) > tipped else -1])
    if not drift <= SMOOTHING_TOLERANCE:
        peak, name = max((peak, name) for name, peak in _peaks(tensors, layout).items())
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


def _peaks(tensors: LazyTensors, layout: BlockLayout | None) -> dict[str, float]:
    """Each float tensor's largest magnitude, and each expert's."""
    peaks = {}
    for name, tensor in tensors.items():
        if layout and "*" in name:
            shape = layout.linears[name.partition(".")[0]].shape
            peak = partial(absmax, dim=(1, 2) if name.endswith(".weight") else 1)
            peaks[name] = mapped(peak, tensor, shape)
        elif (made := real(tensor)).is_floating_point() and made.numel():
            peaks[name] = absmax(made)[None]
    keys = [key for name, own in peaks.items() for key in numbered(name, len(own))]
    return dict(zip(keys, torch.cat([*peaks.values()]).tolist(), strict=True)) if keys else {}


def _check_weights(tensors: LazyTensors, layout: BlockLayout | None, index: int) -> None:
    for name, peak in _peaks(tensors, layout).items():
        if not isfinite(peak):
            raise UserError(
                f"Block {index} has a non-finite value in {name}. Check the checkpoint, or use a "
                "wider --dtype."
            )
