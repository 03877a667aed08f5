"""Count a device's work on one block, in launches, waits, operations and bytes, from its shapes.

The constants here were read off a simulated GPU, by `python -m benchmarks.counts`, and
`tests/engine/test_counts.py` holds these formulas to its counts. A CPU runs plain torch in place of
the fused kernels, and the work that this adds is a rougher guess.
"""

from dataclasses import astuple, dataclass, replace
from math import ceil, prod

import torch

from distquant.model.deferred import CPU_VALUES, GPU_VALUES, expert_chunks
from distquant.model.experts import DOWN, UP
from distquant.model.families import Site
from distquant.model.layout import Linear
from distquant.model.runner import is_large
from distquant.model.source import Source
from distquant.quant.alpha import SAMPLED_WEIGHT_ROWS
from distquant.quant.batches import SAMPLED_ROWS, TokenCounts
from distquant.quant.feedback import STRETCH_COLUMNS, chunk_edges, panel_columns
from distquant.quant.fisher import fisher_values
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import Plan
from distquant.quant.rounder import gptq_chunks
from distquant.quant.smoothing import smooths

# A search tries about this many scales for a group, or alphas for a site.
_CANDIDATES = 12


@dataclass(frozen=True)
class Work:
    """An amount of work for a device, which `timing.Rates` turns into seconds."""

    launches: float = 0  # Kernels, or torch operations, that the host starts.
    syncs: float = 0  # Times that the host waits for the device.
    flops: float = 0  # In 16 bits.
    float32_flops: float = 0
    traffic: float = 0  # Bytes that are read and written, by everything but matrix products.

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def times(self, count: float) -> "Work":
        """Return the work of doing this `count` times."""
        return Work(*(count * amount for amount in astuple(self)))


class BlockWork:
    """Estimates of the work in each step that a job may take with one block, on some text."""

    def __init__(self, source: Source, index: int, text: TokenCounts, on_gpu: bool) -> None:
        self._source = source
        self._index = index
        self._text = text
        self._on_gpu = on_gpu
        self._itemsize = source.dtype.itemsize
        self._layout = source.arch.block(index)
        self._layers = list(self._layout.linears.values())
        self._weight_count = sum(prod(layer.shape) for layer in self._layers)

    def passes(self, plans: list[Plan], measures_costs: bool = False) -> list[Work]:
        """Return the work of each pass of the text through the block, the forward one first.

        One backward pass follows if any plan's rounding needs gradients. Another follows to measure
        the KL that each layer causes, if any plan has a size budget or `measures_costs` is set.
        """
        methods = [plan.method for plan in plans]
        forward = self._forward()
        if any(method.needs_hessians and not method.needs_gradients for method in methods):
            forward += self._input_hessians()
        passes = [forward]

        if any(method.needs_gradients for method in methods):
            passes.append(self._backward() + self._input_hessians() + self._gradient_hessians())
        budgets = sum(plan.max_size is not None for plan in plans)
        if budgets or measures_costs:
            passes.append(self._backward() + self._measuring_costs().times(max(budgets, 1)))
        return passes

    def finishing(self, plan: Plan) -> Work:
        """Return the work of checking, smoothing and rounding the block by a plan."""
        # The host waits for each check, and for each statistic that it saves or loads.
        syncs = 105 if self._layout.experts else 65
        if plan.method.needs_gradients:
            syncs += 30
        work = Work(launches=150, syncs=syncs, traffic=4 * self._weight_count)
        work += self._smoothing(plan) + self._rounding(plan)

        if plan.max_size is not None:
            # To choose its layers, a size budget first rounds the block in both of its recipes.
            nearest = plan.to_nearest()
            work += Work(syncs=60) + self._smoothing(nearest) + self._rounding(nearest).times(2)
        return work

    def _forward(self) -> Work:
        """Return the work of running the text through the block, and observing its statistics."""
        layout = self._layout
        text = self._text
        width = self._source.arch.hidden_size
        # For each token, attention is about as much work as this many more weights would be.
        attention = text.length * width
        work = self._matrix_products(self._weights_per_token() + attention)
        work += self._per_batch(launches=17 * len(layout.sites))
        # Norms, gating and statistics go over each input about a dozen times.
        work += self._per_token(values=12 * self._inputs_per_token())
        if not layout.experts:
            return work

        # Each micro-batch gathers the experts' weights, and decodes those that stay in codes.
        stays_in_codes = self._source.stored_bits and is_large(self._source.arch, self._index)
        bytes_per_weight = 20 if stays_in_codes else 2 * self._itemsize
        work += self._per_batch(
            launches=40 * self._most_chunks(),
            syncs=1,
            traffic=self._weight_count * bytes_per_weight,
        )
        router = Work(float32_flops=2 * text.tokens * layout.experts * width)
        experts_per_token = self._matrices_per_token(layout.linears[UP])
        return work + router + self._per_token(values=13 * experts_per_token * width)

    def _backward(self) -> Work:
        """Return the work of running the block forwards again, and as much again backwards."""
        forward = self._forward()
        return replace(forward.times(2), syncs=forward.syncs, traffic=2.5 * forward.traffic)

    def _input_hessians(self) -> Work:
        """Return the work of summing the Hessian of every site's inputs."""
        work = Work()
        for site in self._layout.sites:
            channels = self._layout.channels(site)
            layer = self._layout.consumers(site)[0]
            rows_per_token = self._matrices_per_token(layer) if site.per_expert else 1
            work += self._hessian(channels, rows_per_token, launches=8 * self._site_chunks(site))
            work += self._per_batch(traffic=4 * len(self._layout.site_keys(site)) * channels**2)
        return work

    def _gradient_hessians(self) -> Work:
        """Return the work of summing the Hessian of every layer's output gradients.

        This includes weighting each token, for these Hessians and for those of the inputs.
        """
        work = self._per_batch(traffic=4 * fisher_values(self._layout))
        for layer in self._layers:
            height, width = layer.shape[-2:]
            rows_per_token = self._matrices_per_token(layer)
            work += self._hessian(height, rows_per_token, launches=30 * self._chunks(layer))
            work += self._per_token(values=4 * rows_per_token * (height + width))
        return work

    def _hessian(self, channels: int, rows_per_token: float, launches: int) -> Work:
        """Return the work of summing one Hessian, with this many `launches` for a micro-batch.

        Only a triangle is computed: on a GPU's tensor cores, or by a CPU in float32.
        """
        flops = self._text.tokens * rows_per_token * channels**2
        products = Work(flops=flops) if self._on_gpu else Work(float32_flops=flops)
        elementwise = self._per_token(values=5 * rows_per_token * channels)
        return products + self._per_batch(launches=launches) + elementwise

    def _measuring_costs(self) -> Work:
        """Return the work of measuring the KL that each layer causes, in each of two recipes."""
        work = self._matrix_products(3 * self._weights_per_token())
        for layer in self._layers:
            # Both recipes round each input.
            input_values = self._text.tokens * self._matrices_per_token(layer) * layer.shape[-1]
            work += self._per_batch(launches=44 * self._chunks(layer))
            work += Work(traffic=225 * input_values)
            # The weights' errors are computed once for a dense layer, and each time for experts.
            weight_errors = Work(launches=19 * self._chunks(layer), traffic=81 * prod(layer.shape))
            work += weight_errors.times(self._text.batches if layer.experts else 1)
        return work

    def _smoothing(self, plan: Plan) -> Work:
        """Return the work of smoothing all the sites that a plan smooths."""
        work = Work()
        for site in self._layout.sites:
            if smooths(site, self._layout, plan, self._index):
                work += self._site_smoothing(site, plan)
        return work

    def _site_smoothing(self, site: Site, plan: Plan) -> Work:
        """Return the work of choosing one site's alpha, and of scaling its layers' weights.

        The search rounds a sample of the weights and of the inputs under each alpha that it tries.
        """
        layers = self._layout.consumers(site)
        input_format = plan.layer(self._index, layers[0]).input
        alphas_tried = _CANDIDATES if plan.alpha is None else 0
        if plan.method.needs_hessians and not input_format:
            alphas_tried = min(alphas_tried, 2)

        work = Work()
        for layer in layers:
            weights = prod(layer.shape)
            sampled_weights = weights * min(1, SAMPLED_WEIGHT_ROWS / layer.shape[-2])
            work += Work(launches=40 * self._chunks(layer), traffic=50 * weights)
            one_trial = Work(launches=55 * self._chunks(layer), traffic=100 * sampled_weights)
            work += one_trial.times(alphas_tried)
        if input_format:
            sampled_inputs = SAMPLED_ROWS * self._layout.channels(site)
            one_trial = Work(launches=35 * self._site_chunks(site), traffic=100 * sampled_inputs)
            work += one_trial.times(alphas_tried)
        return work

    def _rounding(self, plan: Plan) -> Work:
        """Return the work of rounding the block's weights, and of factorizing their Hessians."""
        work = Work()
        for layer in self._layers:
            weight_format = plan.rounds(self._index, layer)
            if weight_format is None:
                continue
            weights = prod(layer.shape)
            work += Work(launches=25 * self._chunks(layer), traffic=27 * weights)
            if plan.method.needs_hessians:
                work += self._gptq(layer, weight_format, plan.method.needs_gradients)
            elif weight_format.searched and not self._on_gpu:
                work += Work(traffic=40 * _CANDIDATES * weights)

        if plan.method.needs_hessians:
            for site in self._layout.sites:
                hessians = len(self._layout.site_keys(site))
                work += _factorization_work(self._layout.channels(site)).times(hessians)
        return work

    def _gptq(self, layer: Linear, weight_format: WeightFormat, with_gradients: bool) -> Work:
        """Return the work of rounding one layer by GPTQ.

        Each step rounds one panel of columns, a stretch at a time. If `with_gradients` is set,
        errors also pass between chunks of rows, and each chunk follows one step behind the one
        before it.
        """
        height, width = layer.shape[-2:]
        weights = prod(layer.shape)
        stretch = STRETCH_COLUMNS
        if weight_format.searched and weight_format.group_size:
            stretch = weight_format.group_size
        panel = panel_columns(stretch, torch.device("cuda" if self._on_gpu else "cpu"))

        steps = ceil(width / panel)
        launches_per_step = 14 + 3 * (panel // stretch)
        work = Work(float32_flops=weights * width, traffic=135 * weights)
        if with_gradients:
            row_chunks = len(chunk_edges(height)) - 1
            steps += row_chunks - 1
            launches_per_step += 16
            row_factors = 1 if layer.role == DOWN else layer.experts or 1
            work += _factorization_work(height).times(row_factors)
            work += Work(float32_flops=weights * height, traffic=60 * weights)
        if not self._on_gpu:
            # Without the fused kernel, each column takes a few operations of its own.
            launches_per_step += 6 * panel
            scales_tried = _CANDIDATES if weight_format.searched else 1
            work += Work(traffic=40 * weights * scales_tried)

        chunk_count = len(gptq_chunks(layer, self._on_gpu))
        return work + Work(launches=chunk_count * (60 + steps * launches_per_step))

    def _matrix_products(self, weights: float) -> Work:
        """Return the work of multiplying every token by this many weights, in the model's type."""
        flops = 2 * self._text.tokens * weights
        return Work(flops=flops) if self._itemsize < 4 else Work(float32_flops=flops)

    def _per_batch(self, launches: float = 0, syncs: int = 0, traffic: float = 0) -> Work:
        """Return the total of doing this much work for every micro-batch."""
        return Work(launches, syncs, traffic=traffic).times(self._text.batches)

    def _per_token(self, values: float) -> Work:
        """Return the total of reading or writing this many values for every token."""
        return Work(traffic=self._text.tokens * values * self._itemsize)

    def _matrices_per_token(self, layer: Linear) -> float:
        """Return the number of a layer's experts that a token is routed to, or 1 if it is dense."""
        return layer.experts * self._source.expert_share or 1

    def _weights_per_token(self) -> float:
        """Return how many of the block's weights one token is multiplied by."""
        return sum(
            self._matrices_per_token(layer) * prod(layer.shape[-2:]) for layer in self._layers
        )

    def _inputs_per_token(self) -> float:
        """Return how many values one token has at all the block's sites."""
        experts_per_token = self._layout.experts * self._source.expert_share
        values = 0.0
        for site in self._layout.sites:
            rows = experts_per_token if site.per_expert else 1
            values += self._layout.channels(site) * rows
        return values

    def _chunks(self, layer: Linear) -> int:
        """Return the number of chunks in which a layer's experts are processed, or 1 if dense."""
        return len(expert_chunks(layer.shape, GPU_VALUES if self._on_gpu else CPU_VALUES))

    def _most_chunks(self) -> int:
        return max(self._chunks(layer) for layer in self._layers)

    def _site_chunks(self, site: Site) -> int:
        return self._most_chunks() if site.per_expert else 1


def _factorization_work(channels: int) -> Work:
    """Return the work of a Cholesky factorization of a [channels, channels] Hessian."""
    return Work(float32_flops=channels**3 / 3, traffic=60 * channels**2)
