"""SmoothQuant's scales for one site, and the choice of alpha by estimated output error.

The paper is Xiao et al., 2022, arXiv 2211.10438.
"""

from dataclasses import dataclass
from math import ceil, nan

import torch
from torch import Tensor

from distquant.model.deferred import Lazy, materialize
from distquant.model.kernels import constant
from distquant.quant.formats import FLOAT, INT8, InputFormat, LayerFormat, WeightFormat
from distquant.quant.ranges import input_power, live_median, nonzero_power
from distquant.quant.rounding import absmax, round_input, round_weight, static_scale
from distquant.quant.sinks import TokenSample, plain_sample, sample_with_sinks
from distquant.quant.statistics import SiteStatistics

ALPHAS = tuple(step / 20 for step in range(4, 21))
# GPTQ already protects the large channels. The estimate can't see that, and would choose too
# large an alpha. The few channels that first tokens drive still need the usual one.
_ALPHA_WITH_GPTQ = 0.15
_FIRST_TOKEN_ALPHA = 0.4
# The estimate rounds this many evenly spaced rows of each matrix, and this many of its largest.
SAMPLED_WEIGHT_ROWS = 128
_LARGEST_WEIGHT_ROWS = 16
# A weight's error is the same for every token, so it adds up through attention where the inputs'
# errors average out. Beside INT8 inputs, and without GPTQ, it counts this many times.
_WEIGHT_ERROR_FACTOR = 3.0
_FLOOR = 1e-5  # This is the paper's least value for a weight's range and for a scale.


@dataclass(frozen=True)
class SiteProblem:
    """All that the choice of one site's smoothing scales depends on.

    For a site inside the experts, every tensor has an axis of experts in front.
    """

    statistics: SiteStatistics
    input_range: Tensor  # [channels]
    consumers: list[Lazy]  # Each is a matrix [out, channels], or a stack of a few.
    producer: Lazy | None  # The scales will divide this matrix's rows.
    fmt: LayerFormat
    # If the channels are viewed as [KV heads, queries per KV head, head size], they must share
    # their scales along the middle axis.
    sharing: tuple[int, int, int] | None = None
    uses_gptq: bool = False
    follows_norm: bool = False

    def max_over_shared(self, ranges: Tensor) -> Tensor:
        """Give each channel the largest range among the channels that share its scale."""
        if self.sharing is None:
            return ranges
        return ranges.view(self.sharing).amax(1, keepdim=True).expand(self.sharing).flatten()

    def by_matrix(self, vectors: list[Tensor]) -> Tensor:
        """Stack one vector for each consumer, so that axis 0 runs over matrices with one input."""
        return torch.cat([vector.reshape(-1, *self.input_range.shape) for vector in vectors])


def choose_scales(problem: SiteProblem, alpha: float | None) -> tuple[Tensor, Tensor]:
    """Return the vector that divides the site's input, and the alpha that gave it.

    If `alpha` is None it is searched, and comes back as NaN where no smoothing is best.
    """
    column_peaks = []
    column_squares = []
    total_rows = 0
    for weight in map(materialize, problem.consumers):
        column_peaks.append(absmax(weight, -2))
        if alpha is None:
            column_squares.append(weight.float().square().sum(-2))
        total_rows += weight.numel() // problem.input_range.numel()

    input_peaks = problem.max_over_shared(problem.input_range)
    weight_peaks = problem.max_over_shared(problem.by_matrix(column_peaks).amax(0))
    if alpha is not None:
        alphas = input_peaks.new_full((*input_peaks.shape[:-1], 1), alpha, dtype=torch.float64)
        return smoothing_scales(input_peaks, weight_peaks, alpha), alphas

    tokens = _token_sample(problem)
    gain = problem.by_matrix(column_squares).sum(0)
    peak_alphas, rms_alphas = _alphas_to_try(problem.fmt)
    tried = [smoothing_scales(input_peaks, weight_peaks, value) for value in peak_alphas]
    if rms_alphas:
        power = nonzero_power(tokens.mean_square)
        if problem.uses_gptq and _has_searched_scales(problem.fmt) and not problem.fmt.input:
            rms_alphas = (_ALPHA_WITH_GPTQ,)
            power = _with_first_tokens_stressed(power, problem.statistics)
        input_rms = problem.max_over_shared(power).sqrt()
        weight_rms = problem.max_over_shared(gain / total_rows).sqrt()
        tried += [smoothing_scales(input_rms, weight_rms, value) for value in rms_alphas]

    # A common factor changes no error. Dividing it out keeps 16-bit norms and inputs in range.
    candidates = [torch.ones_like(input_peaks)]
    candidates += [scales / scales.median(-1, keepdim=True).values for scales in tried]
    errors = _estimated_errors(problem, tokens, column_peaks, gain, candidates)
    best = errors.argmin(0)[..., None]
    alphas = constant((nan, *peak_alphas, *rms_alphas), best.device, torch.float64)
    return torch.stack(candidates).take_along_dim(best[None], 0)[0], alphas[best]


def _with_first_tokens_stressed(power: Tensor, statistics: SiteStatistics) -> Tensor:
    """Raise the share of each channel's power that comes from the sequences' first tokens.

    Smoothing by GPTQ's small alpha then acts on that share as `_FIRST_TOKEN_ALPHA` would.
    """
    power_without_first_tokens = input_power(statistics)
    first_tokens_factor = (power / power_without_first_tokens).clamp(max=1e8)
    exponent = _FIRST_TOKEN_ALPHA / _ALPHA_WITH_GPTQ
    return power_without_first_tokens * first_tokens_factor**exponent


def _has_searched_scales(fmt: LayerFormat) -> bool:
    return fmt.weight is not None and fmt.weight.searched


def _has_integer_inputs(fmt: LayerFormat) -> bool:
    return fmt.input is not None and fmt.input.codes.label == "int"


def _format_to_estimate(problem: SiteProblem) -> LayerFormat:
    """Return the site's format. A float export is smoothed so that it can take INT8 later."""
    return INT8 if problem.fmt == FLOAT else problem.fmt


def _token_sample(problem: SiteProblem) -> TokenSample:
    """Return the tokens to estimate errors on, with the rare ones that this format could lose."""
    fmt = _format_to_estimate(problem)
    if _has_integer_inputs(fmt):
        return sample_with_sinks(problem.statistics, problem.follows_norm)
    if _has_searched_scales(fmt):
        return plain_sample(problem.statistics.with_first_tokens())
    return plain_sample(problem.statistics)


def _alphas_to_try(fmt: LayerFormat) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the alphas to try on the channels' maxima, and those for their root mean squares.

    Maxima, which the paper uses, set a scale that serves all tokens. A token's own scale, and the
    harm that a weight's error does, depend more on what is typical.
    """
    if fmt.weight and (not fmt.input or fmt.input.per == "group"):
        return (), ALPHAS[:11]
    if fmt.input and fmt.input.per == "token":
        return ALPHAS[4::2], ALPHAS[2:11]
    return ALPHAS, ()


def smoothing_scales(input_range: Tensor, weight_range: Tensor, alpha: float) -> Tensor:
    """Return SmoothQuant's scale for each channel: input^alpha / weight^(1 - alpha)."""
    scales = input_range.pow(alpha) / weight_range.clamp(min=_FLOOR).pow(1 - alpha)
    # A channel that was zero throughout calibration may be used later, so it gets a usual scale.
    alive = input_range > 0
    return torch.where(alive, scales, live_median(scales, alive)).clamp(min=_FLOOR)


def _estimated_errors(
    problem: SiteProblem,
    tokens: TokenSample,
    column_peaks: list[Tensor],
    gain: Tensor,
    candidates: list[Tensor],
) -> Tensor:
    """Estimate the consumers' mean squared output error for a token, under each candidate.

    Samples of the inputs and of the weights' rows are really rounded. Errors in different channels
    are taken as independent, which avoids every matrix product. `gain` is the sum of the squared
    weights that each channel meets.
    """
    fmt = _format_to_estimate(problem)
    errors = [torch.zeros_like(scales) for scales in candidates]

    if fmt.input is not None:
        for scales, error in zip(candidates, errors, strict=True):
            noise = _input_noise(tokens, problem.input_range, scales, fmt.input)
            error += gain * noise * scales.square()

    if fmt.weight is not None:
        power = tokens.mean_square
        if _has_integer_inputs(fmt) and not problem.uses_gptq:
            power = _WEIGHT_ERROR_FACTOR * power
        # A site may feed hundreds of experts, so only a few matrices are held at a time.
        for weight, peaks in zip(map(materialize, problem.consumers), column_peaks, strict=True):
            sample, row_counts = _sample_weight_rows(weight, problem.input_range)
            for scales, error in zip(candidates, errors, strict=True):
                smoothed = sample * scales[..., None, :]
                rounded = round_weight(smoothed, fmt.weight, (peaks * scales).amax(-1))
                noise = _weighted_sum(rounded.sub_(smoothed).square_(), row_counts)
                error += problem.by_matrix([noise]).sum(0) * power / scales.square()
        for scales, error in zip(candidates, errors, strict=True):
            error += gain * power * _producer_noise(problem, scales, fmt.weight)

    return torch.stack([error.sum(-1) for error in errors]).nan_to_num(torch.inf)


def _sample_weight_rows(weight: Tensor, input_range: Tensor) -> tuple[Tensor, Tensor]:
    """Return some of a matrix's rows in float32, and how many rows each one stands for.

    A model's largest input often meets its largest weight. Smoothing multiplies that weight, which
    leaves the rest of its row with no codes. Evenly spaced rows would miss that one, so the rows
    with the largest products of weight and input are taken too, and stand for themselves alone.
    """
    height = weight.shape[-2]
    row_peaks = absmax(weight * input_range[..., None, :], -1)
    largest = row_peaks.topk(min(_LARGEST_WEIGHT_ROWS, height)).indices

    spaced = torch.arange(0, height, ceil(height / SAMPLED_WEIGHT_ROWS), device=weight.device)
    is_among_largest = (spaced[:, None] == largest[..., None, :]).any(-1)
    spaced_counts = torch.where(is_among_largest, 0.0, height / len(spaced))

    numbers = torch.cat([spaced.expand_as(spaced_counts), largest], -1)
    counts = torch.cat([spaced_counts, torch.ones_like(largest, dtype=torch.float32)], -1)
    return weight.take_along_dim(numbers[..., None], -2).float(), counts


def _input_noise(
    tokens: TokenSample, input_range: Tensor, scales: Tensor, fmt: InputFormat
) -> Tensor:
    """Smooth and round the sampled tokens, and return each channel's mean squared error."""
    smoothed = tokens.rows / scales[..., None, :]
    if fmt.per == "call":
        # Every prompt has a first token, so a call's scale is close to a static one.
        fmt = InputFormat(fmt.number, "static")
    rounded = round_input(smoothed, fmt, static_scale((input_range / scales).amax(-1), fmt))
    return _weighted_sum(rounded.sub_(smoothed).square_(), tokens.weights)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Sum `rows`, [..., n, channels], each multiplied by its weight, [..., n]."""
    return (weights[..., None, :] @ rows).squeeze(-2)


def _producer_noise(problem: SiteProblem, scales: Tensor, fmt: WeightFormat) -> Tensor | float:
    """Return each channel's noise-to-signal ratio from rounding the producer's divided rows.

    This matters only where one integer scale covers the whole matrix. The rows that shrink are
    then left with few codes.
    """
    if problem.producer is None or not fmt.torch_rule:
        return 0.0
    producer = materialize(problem.producer)
    row_peaks = _for_each_channel(absmax(producer, -1), problem.sharing)
    row_power = _for_each_channel(producer.float().square().mean(-1), problem.sharing)
    step = (row_peaks / scales).amax(-1, keepdim=True) / 127.5
    return ((step * scales).square() / 12 / row_power).nan_to_num(0.0).clamp(max=1.0)


def _for_each_channel(by_row: Tensor, sharing: tuple[int, int, int] | None) -> Tensor:
    """Repeat a figure of each of V's rows for all the query heads that read that row."""
    if sharing is None:
        return by_row
    kv_heads, queries, head_size = sharing
    return by_row.view(kv_heads, 1, head_size).expand(-1, queries, -1).flatten()
