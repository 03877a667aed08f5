"""SmoothQuant's scales for one site, and the choice of alpha by estimated output error.

The paper is Xiao et al., 2022, arXiv 2211.10438.
"""

from dataclasses import dataclass, replace
from math import ceil, nan

import torch
from torch import Tensor

from distquant.model.deferred import Lazy, materialize
from distquant.model.kernels import constant
from distquant.quant.formats import FLOAT, INT8, InputFormat, LayerFormat, WeightFormat
from distquant.quant.ranges import input_power, typical
from distquant.quant.rounding import absmax, round_input, round_weight, static_scale
from distquant.quant.statistics import SiteStatistics

ALPHAS = tuple(step / 20 for step in range(4, 21))
# GPTQ already protects the large channels. The estimate can't see that, and would choose too
# large an alpha. The few channels that first tokens drive still need the usual one.
_ALPHA_WITH_FEEDBACK = 0.15
_FIRST_TOKEN_ALPHA = 0.4
SAMPLED_WEIGHT_ROWS = 128  # The estimate rounds this many rows of each matrix.
_FIRST_TOKEN_SHARE = 1 / 32  # This is for 8-bit inputs with a scale for each token.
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
    feedback: bool = False  # The weights will be rounded by GPTQ.

    def shared(self, ranges: Tensor) -> Tensor:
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

    input_peaks = problem.shared(problem.input_range)
    weight_peaks = problem.shared(problem.by_matrix(column_peaks).amax(0))
    if alpha is not None:
        alphas = input_peaks.new_full((*input_peaks.shape[:-1], 1), alpha, dtype=torch.float64)
        return smoothing_scales(input_peaks, weight_peaks, alpha), alphas

    later_power = input_power(problem.statistics)
    problem = _with_first_tokens(problem)
    gain = problem.by_matrix(column_squares).sum(0)
    peak_alphas, rms_alphas = _alphas_to_try(problem.fmt)
    tried = [smoothing_scales(input_peaks, weight_peaks, value) for value in peak_alphas]
    if rms_alphas:
        power = input_power(problem.statistics)
        if problem.feedback and _has_searched_scales(problem.fmt) and not problem.fmt.input:
            rms_alphas = (_ALPHA_WITH_FEEDBACK,)
            exponent = _FIRST_TOKEN_ALPHA / _ALPHA_WITH_FEEDBACK
            power = later_power * (power / later_power).clamp(max=1e8) ** exponent
        input_rms = problem.shared(power).sqrt()
        weight_rms = problem.shared(gain / total_rows).sqrt()
        tried += [smoothing_scales(input_rms, weight_rms, value) for value in rms_alphas]

    # A common factor changes no error. Dividing it out keeps 16-bit norms and inputs in range.
    candidates = [torch.ones_like(input_peaks)]
    candidates += [scales / scales.median(-1, keepdim=True).values for scales in tried]
    best = _estimated_errors(problem, column_peaks, gain, candidates).argmin(0)[..., None]
    alphas = constant((nan, *peak_alphas, *rms_alphas), best.device, torch.float64)
    return torch.stack(candidates).take_along_dim(best[None], 0)[0], alphas[best]


def _has_searched_scales(fmt: LayerFormat) -> bool:
    return fmt.weight is not None and fmt.weight.searched


def _with_first_tokens(problem: SiteProblem) -> SiteProblem:
    """Add sequences' first tokens to the mean squares, for the formats that can lose them."""
    if _has_searched_scales(problem.fmt):
        return replace(problem, statistics=problem.statistics.with_first_tokens())
    if problem.fmt.input and problem.fmt.input.per == "token":
        return replace(problem, statistics=problem.statistics.with_first_tokens(_FIRST_TOKEN_SHARE))
    return problem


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
    return torch.where(alive, scales, typical(scales, alive)).clamp(min=_FLOOR)


def _estimated_errors(
    problem: SiteProblem, column_peaks: list[Tensor], gain: Tensor, candidates: list[Tensor]
) -> Tensor:
    """Estimate the consumers' mean squared output error for a token, under each candidate.

    Samples of the inputs and of the weights' rows are really rounded. Errors in different channels
    are taken as independent, which avoids every matrix product. `gain` is the sum of the squared
    weights that each channel meets.
    """
    statistics = problem.statistics
    # A model that is exported in float is smoothed so that it can be quantized to INT8 later.
    fmt = INT8 if problem.fmt == FLOAT else problem.fmt
    rows = statistics.rows.float()
    errors = [torch.zeros_like(scales) for scales in candidates]

    if fmt.input is not None and rows.shape[-2]:
        for scales, error in zip(candidates, errors, strict=True):
            noise = _input_noise(rows, problem.input_range, scales, fmt.input)
            error += gain * (noise / statistics.sampled * scales.square())

    if fmt.weight is not None:
        # A site may feed hundreds of experts, so only a few matrices are held at a time.
        for weight, peaks in zip(map(materialize, problem.consumers), column_peaks, strict=True):
            height = weight.shape[-2]
            sample = weight[..., :: ceil(height / SAMPLED_WEIGHT_ROWS), :].clone().float()
            for scales, error in zip(candidates, errors, strict=True):
                smoothed = sample * scales[..., None, :]
                rounded = round_weight(smoothed, fmt.weight, (peaks * scales).amax(-1))
                noise = rounded.sub_(smoothed).square_().mean(-2) * height
                noise = problem.by_matrix([noise]).sum(0)
                error += noise * statistics.mean_square / scales.square()
        for scales, error in zip(candidates, errors, strict=True):
            error += gain * statistics.mean_square * _producer_noise(problem, scales, fmt.weight)

    return torch.stack([error.sum(-1) for error in errors]).nan_to_num(torch.inf)


def _input_noise(rows: Tensor, input_range: Tensor, scales: Tensor, fmt: InputFormat) -> Tensor:
    """Smooth and round the sampled rows, and return each channel's sum of squared errors."""
    smoothed = rows / scales[..., None, :]
    if fmt.per == "call":
        # Every prompt has a first token, so a call's scale is close to a static one.
        fmt = InputFormat(fmt.number, "static")
    rounded = round_input(smoothed, fmt, static_scale((input_range / scales).amax(-1), fmt))
    return rounded.sub_(smoothed).square_().sum(-2)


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
