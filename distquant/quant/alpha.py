"""SmoothQuant's scales for one site, and the choice of alpha by estimated output error.

The paper is Xiao et al., 2022, arXiv 2211.10438.
"""

from dataclasses import dataclass, replace
from math import nan

import torch
from torch import Tensor

from distquant.model.deferred import Lazy, real
from distquant.model.kernels import constant
from distquant.quant.formats import FLOAT, INT8, InputFormat, LayerFormat, WeightFormat
from distquant.quant.ranges import input_power, typical
from distquant.quant.rounding import absmax, round_input, round_weight, static_scale
from distquant.quant.statistics import SiteStatistics

ALPHAS = tuple(step / 20 for step in range(4, 21))
# Feedback already spares the loud channels, which the estimate can't see, so it would overdo that.
# The few that first tokens drive still need a full alpha.
_ALPHA_WITH_FEEDBACK, _FIRST_TOKEN_ALPHA = 0.15, 0.4
SAMPLED_WEIGHT_ROWS = 128  # rows of each matrix that the estimate samples
_FIRST_TOKEN_SHARE = 1 / 32  # for 8-bit inputs with a scale for each token
_FLOOR = 1e-5  # the paper's least value for a weight's range and for a scale


@dataclass(frozen=True)
class SiteProblem:
    """Of one site, or of the same site in some experts, which then have an axis in front."""

    statistics: SiteStatistics
    input_range: Tensor  # per channel
    consumers: list[Lazy]  # each [out, channels], or a stack of a few such
    producer: Lazy | None  # the matrix whose rows the scales will divide
    fmt: LayerFormat
    # Channels viewed as [KV heads, queries per KV head, head size] share scales along the middle.
    sharing: tuple[int, int, int] | None = None
    feedback: bool = False  # GPTQ's columns will make up for each other

    def shared(self, ranges: Tensor) -> Tensor:
        if self.sharing is None:
            return ranges
        return ranges.view(self.sharing).amax(1, keepdim=True).expand(self.sharing).flatten()

    def by_matrix(self, vectors: list[Tensor]) -> Tensor:
        """From vectors for the `consumers`, one for each matrix that takes the same input."""
        return torch.cat([each.reshape(-1, *self.input_range.shape) for each in vectors])


def choose_scales(problem: SiteProblem, alpha: float | None) -> tuple[Tensor, Tensor]:
    """Return the vector that divides the input, and its alpha: NaN if no smoothing is best."""
    inputs, columns, gains, height = problem.shared(problem.input_range), [], [], 0
    for weight in map(real, problem.consumers):
        columns.append(absmax(weight, -2))
        gains += [weight.float().square().sum(-2)] if alpha is None else []
        height += weight.numel() // inputs.numel()
    weights = problem.shared(problem.by_matrix(columns).amax(0))
    if alpha is not None:
        alphas = inputs.new_full((*inputs.shape[:-1], 1), alpha, dtype=torch.float64)
        return smoothing_scales(inputs, weights, alpha), alphas
    later, fmt = input_power(problem.statistics), problem.fmt
    if fmt.weight and fmt.weight.searched:
        problem = replace(problem, statistics=problem.statistics.with_first_tokens())
    elif fmt.input and fmt.input.per == "token":
        problem = replace(
            problem, statistics=problem.statistics.with_first_tokens(_FIRST_TOKEN_SHARE)
        )
    gain = problem.by_matrix(gains).sum(0)
    on_peaks, on_rms = _alphas_for(fmt)
    tried = [(smoothing_scales(inputs, weights, value), value) for value in on_peaks]
    if on_rms:
        power = input_power(problem.statistics)
        if problem.feedback and fmt.weight and fmt.weight.searched and not fmt.input:
            on_rms = (_ALPHA_WITH_FEEDBACK,)
            boost = (power / later).clamp(max=1e8) ** (_FIRST_TOKEN_ALPHA / _ALPHA_WITH_FEEDBACK)
            power = later * boost
        inputs = problem.shared(power).sqrt()
        weights = problem.shared(gain / height).sqrt()
        tried += [(smoothing_scales(inputs, weights, value), value) for value in on_rms]
    # A common factor changes no error. Dividing it out keeps 16-bit norms and inputs in range.
    candidates = [torch.ones_like(inputs), *(s / s.median(-1, True).values for s, _ in tried)]
    best = _estimated_errors(problem, columns, gain, candidates).argmin(0)[..., None]
    alphas = constant((nan, *(value for _, value in tried)), best.device, torch.float64)
    return torch.stack(candidates).take_along_dim(best[None], 0)[0], alphas[best]


def _alphas_for(fmt: LayerFormat) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The alphas to try on the channels' maxima, as in the paper, and on their root mean squares.

    Maxima set a scale that serves all tokens. A token's own scale, and the harm that a weight's
    error does, depend more on what is typical.
    """
    if fmt.weight and (not fmt.input or fmt.input.per == "group"):
        return (), ALPHAS[:11]
    if fmt.input and fmt.input.per == "token":
        return ALPHAS[4::2], ALPHAS[2:11]
    return ALPHAS, ()


def smoothing_scales(input_range: Tensor, weight_range: Tensor, alpha: float) -> Tensor:
    scales = input_range.pow(alpha) / weight_range.clamp(min=_FLOOR).pow(1 - alpha)
    # A channel that was silent in calibration may speak later, so it gets an ordinary scale.
    alive = input_range > 0
    return torch.where(alive, scales, typical(scales, alive)).clamp(min=_FLOOR)


def _estimated_errors(
    problem: SiteProblem, columns: list[Tensor], gain: Tensor, candidates: list[Tensor]
) -> Tensor:
    """The mean squared output error per token under each candidate. `gain` is the sum of the
    squared weights that each channel meets.

    Samples of the inputs and of the weights' rows are really rounded. Errors in different
    channels are taken as independent, which spares every matrix product.
    """
    statistics = problem.statistics
    fmt = INT8 if problem.fmt == FLOAT else problem.fmt  # a float model is smoothed for INT8 later
    rows, peak = statistics.rows.float(), problem.input_range
    errors = [torch.zeros_like(scales) for scales in candidates]
    tried = list(zip(candidates, errors, strict=True))
    for scales, error in tried if fmt.input is not None and rows.shape[-2] else ():
        assert fmt.input is not None
        error += gain * (
            _input_noise(rows, peak, scales, fmt.input) / statistics.sampled * scales.square()
        )
    if fmt.weight is not None:
        # A few matrices at a time, since a site may feed hundreds of experts.
        for weight, column in zip(map(real, problem.consumers), columns, strict=True):
            height = weight.shape[-2]
            sample = weight[..., :: -(-height // SAMPLED_WEIGHT_ROWS), :].clone().float()
            for scales, error in tried:
                smoothed = sample * scales[..., None, :]
                rounded = round_weight(smoothed, fmt.weight, (column * scales).amax(-1))
                noise = rounded.sub_(smoothed).square_().mean(-2) * height
                noise = problem.by_matrix([noise]).sum(0)
                error += noise * statistics.mean_square / scales.square()
        for scales, error in tried:
            error += gain * statistics.mean_square * _producer_noise(problem, scales, fmt.weight)
    return torch.stack([error.sum(-1) for error in errors]).nan_to_num(torch.inf)


def _input_noise(rows: Tensor, peak: Tensor, scales: Tensor, fmt: InputFormat) -> Tensor:
    """The sum of each smoothed channel's squared rounding errors."""
    smoothed = rows / scales[..., None, :]
    if fmt.per == "call":  # every prompt has a first token, so its scale is close to a static one
        fmt = InputFormat(fmt.number, "static")
    rounded = round_input(smoothed, fmt, static_scale((peak / scales).amax(-1), fmt))
    return rounded.sub_(smoothed).square_().sum(-2)


def _producer_noise(problem: SiteProblem, scales: Tensor, fmt: WeightFormat) -> Tensor | float:
    """Noise over signal in each channel, from rounding the producer once its rows are divided.

    Only an integer scale for the whole matrix feels that: it starves the rows that shrink.
    """
    if problem.producer is None or not fmt.torch_rule:
        return 0.0
    producer = real(problem.producer)
    peaks, power = absmax(producer, -1), producer.float().square().mean(-1)
    if problem.sharing is not None:
        heads, queries, size = problem.sharing
        peaks, power = (
            v.view(heads, 1, size).expand(-1, queries, -1).flatten() for v in (peaks, power)
        )
    step = (peaks / scales).amax(-1, True) / 127.5
    return ((step * scales).square() / 12 / power).nan_to_num(0.0).clamp(max=1.0)
