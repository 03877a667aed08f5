"""Finish a block once the text has passed through it: check, smooth, round and save it."""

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
from distquant.model.deferred import LazyTensors, map_by_chunks, materialize
from distquant.model.layout import BlockLayout, Tensors, expert_names
from distquant.model.runner import Runner
from distquant.model.states import HIDDEN
from distquant.model.stepping import token_shape
from distquant.quant.block import quantize_block
from distquant.quant.head import quantize_head
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax
from distquant.quant.smoothing import Smoothed, smooth_block
from distquant.quant.statistics import Statistics

# Smoothing may move a block's output by this share of what the block adds to its input. Float32
# rounding gives about 1e-6, and scales that are folded into the wrong tensor give about 1.
SMOOTHING_TOLERANCE = 1e-3
# A large residual brings rounding errors of its own, so this share of the whole output counts too.
_OUTPUT_SHARE = 0.01
# A weight above this is a sign of damage. Trained models' norms reach some hundreds.
_HUGE_WEIGHT = 1e6


@dataclass(frozen=True)
class Observations:
    """What the calibration text has shown about one block."""

    statistics: Statistics | None
    hessians: Tensors
    files: tuple[str, ...] = ()  # The files in which any of this is being saved.


@dataclass
class FinishingBlock(ABC):
    """The base of the forward and backward stages that end by quantizing their block.

    An `index` past the last block stands for the head.
    """

    context: Context
    index: int
    tensors: LazyTensors
    plans: dict[str, Plan]  # The keys are the names of the results that the plans make.

    @abstractmethod
    def observations(self) -> Observations:
        """Return the block's statistics and Hessians, on the device that holds its weights."""

    def finish(self) -> StageProducts:
        """Quantize the block by each plan, and start saving it. Report each result's notes."""
        arch = self.context.source.arch
        layout = arch.block(self.index) if self.index < arch.blocks else None
        _check_weights_are_finite(self.tensors, layout, self.index)
        observed = self.observations()

        notes = {}
        for name, plan in self.plans.items():
            self.context.saver.make_room()
            if layout is None:
                head = quantize_head(self.tensors, observed.statistics, arch, plan)
                self.context.saver.save(result_file(name, self.index), head)
            else:
                notes[name] = self._quantize_and_save(name, plan, layout, observed)

        result_files = [result_file(name, self.index) for name in self.plans]
        return StageProducts((*observed.files, *result_files), notes)

    def _quantize_and_save(
        self, result_name: str, plan: Plan, layout: BlockLayout, observed: Observations
    ) -> dict[str, Any]:
        """Smooth and round the block by one plan, start saving it, and return notes about it."""
        source = self.context.source
        statistics = observed.statistics
        notes: dict[str, Any] = {}

        smoothed = Smoothed(self.tensors)
        if statistics and plan.is_smoothed:
            smoothed = smooth_block(self.tensors, statistics, source.arch, plan, self.index)
            notes["alphas"] = smoothed.alphas
            notes["drift"] = _check_smoothing(
                self.context.runner, self.index, self.tensors, smoothed, statistics
            )
        if statistics and plan.needs_statistics and layout.experts:
            notes["idle_experts"] = statistics.idle_experts()

        stored = quantize_block(smoothed, statistics, source, plan, self.index, observed.hessians)
        self.context.saver.save(result_file(result_name, self.index), stored, layout.unstacked)
        return notes


def _check_smoothing(
    runner: Runner, index: int, tensors: LazyTensors, smoothed: Smoothed, statistics: Statistics
) -> float:
    """Refuse smoothing that changes what a block computes. Return the drift that was measured.

    The drift is the largest relative change in one token's output, among the few tokens of the
    statistics' probe. It is measured in float32, where rounding can't hide a fault.
    """
    layout = runner.arch.block(index)
    probe = in_float32(statistics.probe, runner.device)
    before = SimulatedBlock(runner, index, tensors, None)(probe)[HIDDEN]
    after = SimulatedBlock(runner, index, smoothed.tensors, None)(probe)[HIDDEN]

    added_by_block = (before - probe[HIDDEN]).norm(dim=-1)
    scale = added_by_block + _OUTPUT_SHARE * before.norm(dim=-1)
    relative_changes = (after - before).norm(dim=-1) / scale.clamp(min=1e-30)
    ascending = relative_changes.flatten().sort().values

    # Rounding alone can tip a router's near tie, and so change one token outright. The worst token
    # is therefore ignored. It has one entry for each of the model's residual streams.
    entries_per_token = len(ascending) // prod(token_shape(probe))
    ignored = entries_per_token if layout.experts and len(ascending) > entries_per_token else 0
    drift = float(ascending[-1 - ignored])
    if drift <= SMOOTHING_TOLERANCE:  # A NaN fails this test too.
        return drift

    peak, name = max((peak, name) for name, peak in _largest_magnitudes(tensors, layout).items())
    if peak > _HUGE_WEIGHT or not scale.isfinite().all():
        raise UserError(
            f"Block {index} overflows float32, or loses all precision in it. Its largest "
            f"weight is {peak:.2g}, in {name}. Check the checkpoint."
        )
    raise UserError(
        f"Smoothing changed what block {index} computes, by {drift:.2g} of its output, so "
        f"this model is not a plain `{runner.arch.model_type}`. Use --smooth none."
    )


def _check_weights_are_finite(tensors: LazyTensors, layout: BlockLayout | None, index: int) -> None:
    """Refuse a block whose weights hold an infinity or a NaN, and name the tensor."""
    for name, peak in _largest_magnitudes(tensors, layout).items():
        if not isfinite(peak):
            raise UserError(
                f"Block {index} has a non-finite value in {name}. Check the checkpoint, or use a "
                "wider --dtype."
            )


def _largest_magnitudes(tensors: LazyTensors, layout: BlockLayout | None) -> dict[str, float]:
    """Return the largest magnitude in each float tensor, by name. Each expert has its own entry."""
    names: list[str] = []
    peaks = []
    for name, lazy_tensor in tensors.items():
        if layout and "*" in name:  # This is a stack of experts' weights or biases.
            role = name.partition(".")[0]
            peak_per_expert = partial(absmax, dim=(1, 2) if name.endswith(".weight") else 1)
            tensor_peaks = map_by_chunks(peak_per_expert, lazy_tensor, layout.linears[role].shape)
        else:
            tensor = materialize(lazy_tensor)
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            tensor_peaks = absmax(tensor)[None]
        names += expert_names(name, len(tensor_peaks))
        peaks.append(tensor_peaks)

    if not names:
        return {}
    # Joining the peaks first makes the host wait for the device only once.
    return dict(zip(names, torch.cat(peaks).tolist(), strict=True))
