"""What a worker does with a block once the text has passed: smooth, check, round and save it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor

from distquant.base.tensorfile import save_tensors
from distquant.engine.job import (
    Context,
    StageProducts,
)
from distquant.engine.jobs.simulation import SimulatedBlock, in_float32
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors, real
from distquant.model.layout import Tensors, numbered
from distquant.model.runner import Runner
from distquant.model.states import HIDDEN
from distquant.model.stepping import token_shape
from distquant.quant.block import quantize_block
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.run import (
    result_file,
)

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
        _check_weights(tensors, index)
        seen, notes = self.gathered(), dict[str, Any]()
        for name, plan in self.plans.items():
            layout, smoothed, notes[name] = source.arch.block(index), Smoothed(tensors), {}
            if seen.statistics and plan.is_smoothed:
                smoothed = smooth_block(tensors, seen.statistics, source.arch, plan, index)
                drift = _drift(self.context.runner, index, tensors, smoothed, seen.statistics)
                notes[name] = {"alphas": smoothed.alphas, "drift": drift}
            if seen.statistics and plan.needs_statistics and layout.experts:
                notes[name]["idle_experts"] = seen.statistics.idle_experts(layout)
            stored = quantize_block(smoothed, seen.statistics, source, plan, index, seen.hessians)
            save_tensors(self.context.folder / result_file(name, index), stored)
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
        peak, name = max((float(absmax(t)), n) for n, t in _floats(tensors))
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
