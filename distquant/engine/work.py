"""What one block costs a device, in launches, waits, operations and bytes, from its shapes alone.

The constants were read off the stand-in device, by `python -m benchmarks.counts`, and
`tests/engine/test_counts.py` holds these formulas to its counts. A CPU runs the kernels'
references, and what those add is a rougher guess.
"""

from dataclasses import astuple, dataclass, replace
from math import ceil, prod

from distquant.model.deferred import CPU_VALUES, GPU_VALUES, runs_of
from distquant.model.experts import DOWN, UP
from distquant.model.families import Site
from distquant.model.layout import Linear
from distquant.model.runner import is_large
from distquant.model.source import Source
from distquant.quant.alpha import SAMPLED_WEIGHT_ROWS
from distquant.quant.batches import SAMPLED_ROWS, TokenCounts
from distquant.quant.feedback import GPU_PANEL_COLUMNS, STRETCH_COLUMNS, chunk_edges
from distquant.quant.fisher import fisher_values
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import Plan
from distquant.quant.rounder import gptq_runs
from distquant.quant.smoothing import smooths

_CANDIDATES = 12  # about this many scales are tried for a group, and alphas for a site


@dataclass(frozen=True)
class Work:
    launches: float = 0
    syncs: float = 0  # times that the host waits for the device
    flops: float = 0  # in 16 bits
    float32_flops: float = 0
    traffic: float = 0  # bytes that all but matrix products read and write

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def times(self, count: float) -> "Work":
        return Work(*(count * amount for amount in astuple(self)))


class BlockWork:
    """The work of each thing that a job may do with one block."""

    def __init__(self, source: Source, index: int, text: TokenCounts, on_gpu: bool) -> None:
        self._source = source
        self._index = index
        self._text = text
        self._on_gpu = on_gpu
        self._size = source.dtype.itemsize
        self._layout = source.arch.block(index)
        self._layers = list(self._layout.linears.values())
        self._weights = sum(prod(layer.shape) for layer in self._layers)

    def passes(self, plans: list[Plan]) -> list[Work]:
        """Return the work of each pass of the text through the block, the forward one first."""
        methods = [plan.method for plan in plans]
        forward = self.forward()
        if any(method.needs_hessians and not method.needs_gradients for method in methods):
            forward += self._input_hessians()
        passes = [forward]
        if any(method.needs_gradients for method in methods):
            passes.append(self._backward() + self._input_hessians() + self._gradient_hessians())
        budgets = sum(plan.max_size is not None for plan in plans)
        if budgets:
            passes.append(self._backward() + self._costs().times(budgets))
        return passes

    def finishing(self, plan: Plan) -> Work:
        """Check, smooth and round the block. A size budget first does that in both recipes."""
        # The host waits for each check, and for each statistic that it saves or loads.
        work = Work(launches=150, syncs=105 if self._layout.experts else 65)
        work += Work(syncs=30 if plan.method.needs_gradients else 0, traffic=4 * self._weights)
        work += self._smoothing(plan) + self._rounding(plan)
        if plan.max_size is not None:
            nearest = plan.to_nearest()
            work += Work(syncs=60) + self._smoothing(nearest) + self._rounding(nearest).times(2)
        return work

    def forward(self) -> Work:
        """Norms, gating and statistics pass over each input about a dozen times."""
        layout = self._layout
        text = self._text
        work = self._products(self._met_weights() + text.length * self._source.arch.hidden_size)
        work += self._each_batch(launches=17 * len(layout.sites))
        work += self._each_token(values=12 * self._input_values())
        if not layout.experts:
            return work
        # Each micro-batch gathers the experts' weights, and decodes those that stay in codes.
        decoded = self._source.stored_bits and is_large(self._source.arch, self._index)
        gathered = self._weights * (20 if decoded else 2 * self._size)
        work += self._each_batch(launches=40 * self._expert_runs(), syncs=1, traffic=gathered)
        width = self._source.arch.hidden_size
        work += Work(float32_flops=2 * text.tokens * layout.experts * width)  # the router
        return work + self._each_token(values=13 * self._copies(layout.linears[UP]) * width)

    def _backward(self) -> Work:
        """It runs the block forwards again, and then backwards at about the same cost."""
        forward = self.forward()
        return replace(forward.times(2), syncs=forward.syncs, traffic=2.5 * forward.traffic)

    def _input_hessians(self) -> Work:
        work = Work()
        for site in self._layout.sites:
            channels = self._layout.channels(site)
            layer = self._layout.consumers(site)[0]
            copies = self._copies(layer) if site.per_expert else 1
            work += self._hessian(channels, copies, launches=8 * self._site_runs(site))
            work += self._each_batch(traffic=4 * len(self._layout.site_keys(site)) * channels**2)
        return work

    def _gradient_hessians(self) -> Work:
        """This includes weighing each token, for both kinds of Hessian."""
        work = self._each_batch(traffic=4 * fisher_values(self._layout))
        for layer in self._layers:
            launches = 30 * self._runs(layer)
            work += self._hessian(layer.shape[-2], self._copies(layer), launches)
            work += self._each_token(values=4 * self._copies(layer) * sum(layer.shape[-2:]))
        return work

    def _hessian(self, channels: int, copies: float, launches: int) -> Work:
        """Only a triangle is computed: on a GPU's tensor cores, or by a CPU in float32."""
        flops = self._text.tokens * copies * channels**2
        work = Work(flops=flops) if self._on_gpu else Work(float32_flops=flops)
        return work + self._each_batch(launches) + self._each_token(values=5 * copies * channels)

    def _costs(self) -> Work:
        """Two recipes round each input. Their weights' errors are worked out once for a dense
        layer, and in each micro-batch for experts."""
        work = self._products(3 * self._met_weights())
        for layer in self._layers:
            inputs = self._text.tokens * self._copies(layer) * layer.shape[-1]
            work += self._each_batch(launches=44 * self._runs(layer)) + Work(traffic=225 * inputs)
            errors = Work(launches=19 * self._runs(layer), traffic=81 * prod(layer.shape))
            work += errors.times(self._text.batches if layer.experts else 1)
        return work

    def _smoothing(self, plan: Plan) -> Work:
        """The search for alpha rounds a sample of the weights and of the inputs under each one."""
        work = Work()
        for site in self._layout.sites:
            if not smooths(site, self._layout, plan, self._index):
                continue
            layers = self._layout.consumers(site)
            fmt = plan.layer(self._index, layers[0])
            tried = _CANDIDATES if plan.alpha is None else 0
            if plan.method.needs_hessians and not fmt.input:
                tried = min(tried, 2)
            for layer in layers:
                sampled = prod(layer.shape) * min(1, SAMPLED_WEIGHT_ROWS / layer.shape[-2])
                work += Work(launches=40 * self._runs(layer), traffic=50 * prod(layer.shape))
                work += Work(launches=55 * self._runs(layer), traffic=100 * sampled).times(tried)
            if fmt.input:
                sampled = SAMPLED_ROWS * self._layout.channels(site)
                work += Work(launches=35 * self._site_runs(site), traffic=100 * sampled).times(
                    tried
                )
        return work

    def _rounding(self, plan: Plan) -> Work:
        work = Work()
        for layer in self._layers:
            fmt = plan.rounds(self._index, layer)
            if fmt is None:
                continue
            weights = prod(layer.shape)
            work += Work(launches=25 * self._runs(layer), traffic=27 * weights)
            if plan.method.needs_hessians:
                work += self._gptq(layer, fmt, plan.method.needs_gradients)
            elif fmt.searched and not self._on_gpu:
                work += Work(traffic=40 * _CANDIDATES * weights)
        if plan.method.needs_hessians:
            for site in self._layout.sites:
                count = len(self._layout.site_keys(site))
                work += _factorizing(self._layout.channels(site)).times(count)
        return work

    def _gptq(self, layer: Linear, fmt: WeightFormat, with_rows: bool) -> Work:
        """A step of the wavefront rounds one panel of columns, a stretch at a time."""
        height, width = layer.shape[-2:]
        weights = prod(layer.shape)
        runs = len(gptq_runs(layer, self._on_gpu))
        steps = ceil(width / GPU_PANEL_COLUMNS)
        stretch = fmt.group_size if fmt.searched and fmt.group_size else STRETCH_COLUMNS
        launches = 14 + 3 * ceil(GPU_PANEL_COLUMNS / stretch)
        work = Work(float32_flops=weights * width, traffic=135 * weights)
        if with_rows:
            steps += len(chunk_edges(height)) - 2
            launches += 16
            factors = 1 if layer.role == DOWN else layer.experts or 1
            work += _factorizing(height).times(factors)
            work += Work(float32_flops=weights * height, traffic=60 * weights)
        if not self._on_gpu:  # the reference takes a few operations for each column
            launches += 6 * GPU_PANEL_COLUMNS
            work += Work(traffic=40 * weights * (_CANDIDATES if fmt.searched else 1))
        return work + Work(launches=runs * (60 + steps * launches))

    def _products(self, weights: float) -> Work:
        """Multiply every token by this many weights, in the model's own type."""
        flops = 2 * self._text.tokens * weights
        return Work(flops=flops) if self._size < 4 else Work(float32_flops=flops)

    def _each_batch(self, launches: float = 0, syncs: int = 0, traffic: float = 0) -> Work:
        return Work(launches, syncs, traffic=traffic).times(self._text.batches)

    def _each_token(self, values: float) -> Work:
        return Work(traffic=self._text.tokens * values * self._size)

    def _copies(self, layer: Linear) -> float:
        """Return how many of a layer's matrices one token meets."""
        return layer.experts * self._source.expert_share or 1

    def _met_weights(self) -> float:
        return sum(self._copies(layer) * prod(layer.shape[-2:]) for layer in self._layers)

    def _input_values(self) -> float:
        """Return how many values one token has at all the block's sites."""
        layout = self._layout
        copies = layout.experts * self._source.expert_share
        return sum(layout.channels(s) * (copies if s.per_expert else 1) for s in layout.sites)

    def _runs(self, layer: Linear) -> int:
        return len(runs_of(layer.shape, GPU_VALUES if self._on_gpu else CPU_VALUES))

    def _expert_runs(self) -> int:
        return max(map(self._runs, self._layers))

    def _site_runs(self, site: Site) -> int:
        return self._expert_runs() if site.per_expert else 1


def _factorizing(channels: int) -> Work:
    return Work(float32_flops=channels**3 / 3, traffic=60 * channels**2)
