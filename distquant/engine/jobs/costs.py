"""Measuring each fused group's cost: the KL from the float model that quantizing it causes.

This is the one measure of a layer's sensitivity. `--keep-float auto:N`, `--promote-to` and the
gate's advice all go by it.

In a backward pass, each layer's output error is computed and multiplied by the float model's
gradient at that output. The gradients are those of `model/gradients.py`, for which half the square
of that product estimates the KL.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from distquant.base.files import atomic, json_text, read_json
from distquant.base.paths import CALIBRATION, statistics_file
from distquant.engine.backward import ObserverFactory, run_backwards
from distquant.engine.job import Context, StageProducts
from distquant.engine.memory import estimate_needs
from distquant.engine.pool import Supervisor
from distquant.model.deferred import ExpertIndex, Lazy, LazyTensors, select_experts
from distquant.model.gradients import Tap, Taps
from distquant.model.kernels import add_rows, linear
from distquant.model.layout import Linear
from distquant.model.source import Source
from distquant.quant.batches import Batch, TokenCounts
from distquant.quant.block import quantize_block, with_codes
from distquant.quant.layer_groups import costed_groups
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import smooth_block
from distquant.quant.statistics import Statistics
from distquant.store.calibration import Calibration
from distquant.store.run import Run, WeightsRecord, content_digest

Costs = dict[str, float]  # This maps each fused group's `key` to the mean KL for a token.

_ESTIMATE_SAMPLES = 32  # `estimate_costs` reads this many calibration samples, at most.


def measure_costs(
    run: Run, source: Source, calibration: Calibration, plans: list[Plan], workers: Supervisor
) -> list[Costs]:
    """Return the costs under each plan, and store them in the run.

    One backward pass serves all the plans whose costs the run lacks.
    """
    plans = [_as_measured(plan) for plan in plans]
    blocks = range(source.arch.blocks)
    run.forget_damaged([_costs_file(plan, block) for plan in plans for block in blocks])

    def missing_observers() -> dict[int, ObserverFactory]:
        observers: dict[int, ObserverFactory] = {}
        for block in blocks:
            plans_by_file = {_costs_file(plan, block): plan for plan in plans}
            missing = [plan for file, plan in plans_by_file.items() if file not in run.files]
            if missing:
                observers[block] = partial(CostObserver, missing)
        return observers

    needs = estimate_needs(
        source, plans, TokenCounts.of(calibration.batches()), measures_costs=True
    )
    run_backwards(run, source, calibration, workers, needs, "Scoring layers", missing_observers)
    return [_read_costs(run, plan, blocks) for plan in plans]


def estimate_costs(
    run: Run, source: Source, calibration: Calibration, plan: Plan, workers: Supervisor
) -> Costs | None:
    """Return a plan's costs on the first calibration samples, and leave the run as it is.

    The run may be read-only, or shared with other readers, so the pass works in a scratch run that
    links to its statistics. Return None if those are missing or damaged.
    """
    statistics = [statistics_file(block) for block in range(source.arch.blocks)]
    if run.missing_or_damaged(statistics):
        return None

    first_samples = replace(calibration, rows=calibration.rows[:_ESTIMATE_SAMPLES])
    with TemporaryDirectory() as folder:
        scratch = Run(Path(folder), model=run.model, weights=WeightsRecord(stamp=""))
        (scratch.folder / CALIBRATION).mkdir()
        for name in statistics:
            (scratch.folder / name).symlink_to(run.folder / name)
        (costs,) = measure_costs(scratch, source, first_samples, [plan], workers)
    return costs


def _as_measured(plan: Plan) -> Plan:
    """Return the plan whose costs stand for this one's, so that similar plans share them.

    Better rounding shrinks all costs much alike, and the KV cache belongs to no layer. Where the
    target would round the weights by itself, the measurement has to round them instead.
    """
    return replace(plan.to_nearest(), kv_cache=None, rounded_by_target=False)


def _costs_file(plan: Plan, block: int) -> str:
    """Name the file of one block's costs. It is stored and deleted with the statistics."""
    identity = plan.to_json()
    if "max_size" in identity:  # Budgets of every size share their costs.
        identity["max_size"] = 0
    return f"{CALIBRATION}/costs-{content_digest(identity)[:8]}-{block:04}.json"


def _read_costs(run: Run, plan: Plan, blocks: range) -> Costs:
    costs: Costs = {}
    for block in blocks:
        costs.update(read_json(run.folder / _costs_file(plan, block)))
    return costs


class CostObserver:
    """The observer of a backward pass that sums one block's costs, for several plans at once."""

    def __init__(
        self, plans: list[Plan], context: Context, index: int, tensors: LazyTensors
    ) -> None:
        source = context.source
        statistics = context.statistics(index, tensors)
        self._context = context
        self._index = index
        self._plans = plans
        self._float_tensors = tensors
        self._quantized_blocks = [
            _QuantizedBlock(source, plan, index, tensors, statistics) for plan in plans
        ]
        self._layers = list(source.arch.block(index).linears.values())
        self._groups_by_plan = [
            [group for group in costed_groups(plan, source.arch) if group.block == index]
            for plan in plans
        ]
        # This is [plans, groups, layers], with a 1 where a plan's group holds a layer.
        members = torch.zeros(len(plans), len(self._layers), len(self._layers))
        for number, groups in enumerate(self._groups_by_plan):
            for row, group in enumerate(groups):
                members[number, row, [self._layers.index(layer) for layer in group.linears]] = 1
        self._members = members.to(context.runner.device)
        self._sums = torch.zeros_like(self._members[..., 0])
        self._tokens = 0

    def observe(self, taps: Taps, batch: Batch) -> None:
        """Add one micro-batch's share of each group's KL, under each plan."""
        self._tokens += int(batch.lengths.sum())
        effects = self._sums.new_zeros(len(self._layers), len(self._plans), batch.tokens.size)
        for layer, layer_effects in zip(self._layers, effects, strict=True):
            for tap in taps.get(layer.role, ()):
                self._add_effects(layer_effects, layer, tap)
        # Attention adds up a sequence's errors, so they are summed before they are squared.
        by_sequence = effects.unflatten(2, batch.tokens.shape).sum(3).transpose(0, 1)
        self._sums += (self._members @ by_sequence).square().sum(2) / 2

    def _add_effects(self, effects: Tensor, layer: Linear, tap: Tap) -> None:
        """Add to `effects` [plans, tokens] the layer's output error times the gradient there.

        With W' and x' for the rounded weight and input, the output error is (W' - W) x' +
        W (x' - x). The two differences are taken in float32, so the products can be in the model's
        own type, and on a GPU's tensor cores.
        """
        input_gradients = None  # These are the same for every plan, so they are computed once.
        for plan_effects, block in zip(effects, self._quantized_blocks, strict=True):
            inputs = block.rounded_inputs(layer, tap)
            row_effects = _dot_rows(
                _input_gradients(block.weight_errors(layer, tap), tap.gradients), inputs
            )
            if inputs is not tap.inputs:
                if input_gradients is None:
                    weight = select_experts(
                        self._float_tensors[f"{layer.role}.weight"], tap.stack_index
                    )
                    input_gradients = _input_gradients(weight, tap.gradients)
                row_effects += _dot_rows(input_gradients, inputs - tap.inputs)

            if tap.routed:
                add_rows(plan_effects, tap.routed.tokens, row_effects)
            else:  # A model with several residual streams has several rows for each token.
                plan_effects += row_effects.view(len(plan_effects), -1).sum(1)

    def finish(self) -> StageProducts:
        """Write the block's costs, in one file for each plan."""
        files = tuple(_costs_file(plan, self._index) for plan in self._plans)
        means = (self._sums / self._tokens).tolist()
        for name, groups, plan_means in zip(files, self._groups_by_plan, means, strict=True):
            costs = {group.key: plan_means[row] for row, group in enumerate(groups)}
            with atomic(self._context.folder / name, guarded=True) as path:
                path.write_text(json_text(costs))
        return StageProducts(files)


class _QuantizedBlock:
    """A block as one plan quantizes it, with the smoothing undone again, so that its weights and
    inputs can be compared with the float block's."""

    def __init__(
        self, source: Source, plan: Plan, index: int, tensors: LazyTensors, statistics: Statistics
    ) -> None:
        layout = source.arch.block(index)
        smoothed = smooth_block(tensors, statistics, source.arch, plan, index)
        codes = quantize_block(smoothed, statistics, source, plan, index)
        self._plan = plan
        self._index = index
        self._float_tensors = tensors
        self._tensors = with_codes(layout, smoothed.tensors, codes)
        self._site_by_role = {role: site for site in layout.sites for role in site.consumers}
        self._smoothing_scales = smoothed.scales
        self._row_divisors = smoothed.divisors
        self._dense_errors: dict[Linear, Tensor] = {}

    def rounded_inputs(self, layer: Linear, tap: Tap) -> Tensor:
        """Return the layer's inputs once they are rounded, or `tap.inputs` if they are not."""
        input_format = self._plan.layer(self._index, layer).input
        if input_format is None:
            return tap.inputs

        static_scales = self._tensors.get(f"{layer.role}.input_scale")
        static_scale = None
        if static_scales is not None:
            static_scale = _in_float32(static_scales, tap.stack_index, tap.inputs.device)

        smoothing = self._input_smoothing(layer, tap)
        if smoothing is None:
            return round_input(tap.inputs.float(), input_format, static_scale)
        return round_input(tap.inputs / smoothing, input_format, static_scale) * smoothing

    def weight_errors(self, layer: Linear, tap: Tap) -> Tensor:
        """Return the rounded weight minus the float one: [out, in], or [experts, out, in].

        A dense layer's errors are kept, since making them takes longer than using them.
        """
        if layer in self._dense_errors:
            return self._dense_errors[layer]
        weight = self._float_tensors[f"{layer.role}.weight"]
        exact = _in_float32(weight, tap.stack_index, tap.inputs.device)
        errors = (self._unsmoothed_weight(layer, tap) - exact).to(_product_dtype(tap.gradients))
        if not layer.experts:
            self._dense_errors[layer] = errors
        return errors

    def _unsmoothed_weight(self, layer: Linear, tap: Tap) -> Tensor:
        """Return the rounded weight, with the scaling of its columns and of its rows undone."""
        device = tap.inputs.device
        weight = _in_float32(self._tensors[f"{layer.role}.weight"], tap.stack_index, device)
        smoothing = self._input_smoothing(layer, tap)
        if smoothing is not None:
            weight = weight / smoothing
        if layer.role in self._row_divisors:
            divisors = _in_float32(self._row_divisors[layer.role], tap.stack_index, device)
            weight = weight * divisors[..., None]
        return weight

    def _input_smoothing(self, layer: Linear, tap: Tap) -> Tensor | None:
        """Return what smoothing divides the layer's input by, [..., 1, in], if it is smoothed."""
        site = self._site_by_role.get(layer.role)
        if site is None or site.name not in self._smoothing_scales:
            return None
        experts = tap.stack_index if site.per_expert else ...
        scales = _in_float32(self._smoothing_scales[site.name], experts, tap.inputs.device)
        return scales[..., None, :]


def _in_float32(tensor: Lazy, experts: ExpertIndex, device: torch.device) -> Tensor:
    """Return these experts' slices of a stack, or all of a dense tensor, in float32 on `device`."""
    return select_experts(tensor, experts).to(device, torch.float32)


def _input_gradients(weight: Tensor, output_gradients: Tensor) -> Tensor:
    """Return the gradients [..., n, in] at the input of a layer whose weight is [..., out, in]."""
    dtype = _product_dtype(output_gradients)
    return linear(output_gradients.to(dtype), weight.to(output_gradients.device, dtype).mT)


def _product_dtype(gradients: Tensor) -> torch.dtype:
    """Return the type to multiply errors and gradients in. In float16 the product would vanish."""
    return torch.float32 if gradients.dtype == torch.float32 else torch.bfloat16


def _dot_rows(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, in float32."""
    return (first * second.float()).sum(-1)
