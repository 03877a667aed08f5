"""Measuring the KL that each group of layers would cause in either of two plans, for a size budget.

On the way back round the ring, each layer's error is really computed, and multiplied by the
gradient at its output.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from distquant.base.files import atomic, json_text, read_json
from distquant.base.paths import CALIBRATION
from distquant.engine.backward import Observing, run_backwards
from distquant.engine.job import Context, StageProducts
from distquant.engine.memory import needs_of
from distquant.engine.pool import Supervisor
from distquant.model.deferred import Lazy, LazyTensors, Some, picked
from distquant.model.gradients import Tap, Taps
from distquant.model.kernels import add_rows, linear
from distquant.model.layout import Linear
from distquant.model.source import Source
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.block import quantize_block, with_codes
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.calibration import Calibration
from distquant.store.run import Run, content_digest

Costs = dict[str, float]  # KL for each token, by each group's first layer


def measure_costs(
    run: Run, source: Source, calibration: Calibration, plans: list[Plan], workers: Supervisor
) -> list[Costs]:
    """For each plan. One lap serves all those that the run has no costs for."""
    plans, blocks = [_measured(plan) for plan in plans], range(source.arch.blocks)
    run.forget_damaged([_file(plan, index) for plan in plans for index in blocks])

    def lacking() -> dict[int, Observing]:
        own = {i: [p for p in dict.fromkeys(plans) if _file(p, i) not in run.files] for i in blocks}
        return {index: partial(_Costs, each) for index, each in own.items() if each}

    needs = needs_of(source, plans, TokenCounts.of(calibration.batches()))
    run_backwards(run, source, calibration, workers, needs, "Scoring layers", lacking)
    files = ([read_json(run.folder / _file(plan, index)) for index in blocks] for plan in plans)
    return [{name: cost for block in own for name, cost in block.items()} for own in files]


def _measured(plan: Plan) -> Plan:
    """Better rounding shrinks all the costs much alike, so budgets and methods share them."""
    return replace(plan.to_nearest(), max_size=0, kv_cache=None)


def _file(plan: Plan, index: int) -> str:
    """It lies among the statistics, so that it is discarded with them."""
    return f"{CALIBRATION}/costs-{content_digest(plan.to_json())[:8]}-{index:04}.json"


class _Costs:
    def __init__(self, plans: list[Plan], context: Context, index: int, own: LazyTensors) -> None:
        source, statistics = context.source, context.statistics(index, own)
        self._context, self._index, self._tokens = context, index, 0
        self._exact = own
        self._blocks = {plan: _Rounded(source, plan, index, own, statistics) for plan in plans}
        groups = (group for group in all_groups(source.arch) if group.block == index)
        self._groups = {group.names[0]: group.linears for group in groups}
        self._sums = torch.zeros(len(plans), len(self._groups), device=context.runner.device)

    def observe(self, taps: Taps, batch: Batch) -> None:
        self._tokens += int(batch.lengths.sum())
        for column, layers in enumerate(self._groups.values()):
            changes = self._sums.new_zeros(len(self._blocks), batch.tokens.size)
            for layer in layers:
                for tap in taps.get(layer.role, ()):
                    self._add_effects(changes, layer, tap)
            # Attention adds up a sequence's errors, so they are summed before they are squared.
            by_sequence = changes.unflatten(1, batch.tokens.shape).sum(2)
            self._sums[:, column] += by_sequence.square().sum(1) / 2

    def _add_effects(self, changes: Tensor, layer: Linear, tap: Tap) -> None:
        """Add, for each plan and token, the layer's output error times the gradient there.

        The output error is (W' - W) x' + W (x' - x). The two differences are taken in float32, so
        the products can be in the model's own type, and on a GPU's tensor cores.
        """
        input_gradients = None
        for change, block in zip(changes, self._blocks.values(), strict=True):
            inputs = block.inputs(layer, tap)
            effects = _dot(_back_through(block.weight_errors(layer, tap), tap.gradients), inputs)
            if inputs is not tap.inputs:
                if input_gradients is None:
                    weight = picked(self._exact[f"{layer.role}.weight"], tap.some)
                    input_gradients = _back_through(weight, tap.gradients)
                effects += _dot(input_gradients, inputs - tap.inputs)
            if tap.routed:
                add_rows(change, tap.routed.tokens, effects)
            else:  # a model with several streams has several rows a token
                change += effects.view(len(change), -1).sum(1)

    def finish(self) -> StageProducts:
        files = tuple(_file(plan, self._index) for plan in self._blocks)
        for name, costs in zip(files, (self._sums / self._tokens).tolist(), strict=True):
            with atomic(self._context.folder / name, guarded=True) as path:
                path.write_text(json_text(dict(zip(self._groups, costs, strict=True))))
        return StageProducts(files)


class _Rounded:
    """One plan's block, with its smoothing undone, so that it can be set beside the float block."""

    def __init__(
        self, source: Source, plan: Plan, index: int, tensors: LazyTensors, statistics: Statistics
    ) -> None:
        layout, self._plan, self._index = source.arch.block(index), plan, index
        smoothed = smooth_block(tensors, statistics, source.arch, plan, index)
        stored = quantize_block(smoothed, statistics, source, plan, index)
        self._tensors = with_codes(layout, smoothed.tensors, stored)
        self._sites = {role: site for site in layout.sites for role in site.consumers}
        self._scales, self._divisors = smoothed.scales, smoothed.divisors
        self._exact = tensors
        self._dense_errors: dict[Linear, Tensor] = {}

    def inputs(self, layer: Linear, tap: Tap) -> Tensor:
        """Return the layer's inputs once they are rounded, or `tap.inputs` if they are not."""
        fmt = self._plan.layer(self._index, layer).input
        if fmt is None:
            return tap.inputs
        static = self._tensors.get(f"{layer.role}.input_scale")
        static = None if static is None else _part(static, tap.some, tap.inputs)
        scales = self._input_scales(layer, tap)
        if scales is None:
            return round_input(tap.inputs.float(), fmt, static)
        return round_input(tap.inputs / scales, fmt, static) * scales

    def weight_errors(self, layer: Linear, tap: Tap) -> Tensor:
        """Return W' - W. A dense layer's is kept, since making it takes longer than using it."""
        if layer in self._dense_errors:
            return self._dense_errors[layer]
        exact = _part(self._exact[f"{layer.role}.weight"], tap.some, tap.inputs)
        errors = (self._weight(layer, tap) - exact).to(_product_type(tap.gradients))
        if not layer.experts:
            self._dense_errors[layer] = errors
        return errors

    def _weight(self, layer: Linear, tap: Tap) -> Tensor:
        weight = _part(self._tensors[f"{layer.role}.weight"], tap.some, tap.inputs)
        scales = self._input_scales(layer, tap)
        if scales is not None:
            weight = weight / scales
        if layer.role in self._divisors:
            weight = weight * _part(self._divisors[layer.role], tap.some, tap.inputs)[..., None]
        return weight

    def _input_scales(self, layer: Linear, tap: Tap) -> Tensor | None:
        site = self._sites.get(layer.role)
        if site is None or site.name not in self._scales:
            return None
        experts = tap.some if site.per_expert else ...
        return _part(self._scales[site.name], experts, tap.inputs)[..., None, :]


def _part(tensor: Lazy, experts: Some, like: Tensor) -> Tensor:
    return picked(tensor, experts).to(like.device, torch.float32)


def _back_through(weight: Tensor, gradients: Tensor) -> Tensor:
    """Return the gradients at the input of a layer with this weight."""
    dtype = _product_type(gradients)
    return linear(gradients.to(dtype), weight.to(gradients.device, dtype).mT)


def _product_type(gradients: Tensor) -> torch.dtype:
    """The product of a small error and a small gradient would vanish in float16."""
    return torch.float32 if gradients.dtype == torch.float32 else torch.bfloat16


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second.float()).sum(-1)
