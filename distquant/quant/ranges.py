"""The range that a static input scale must cover, channel by channel.

Smoothing fits the scale closely to every channel. Text that calibration never saw then
overshoots, and that clipping costs more than all the rounding.
"""

import torch
from torch import Tensor

from distquant.quant.formats import InputFormat
from distquant.quant.statistics import FEW_TOKENS, SiteStatistics

# New text passes a channel's maximum this many times as often as more of the same text would.
_NOVELTY = 4
_LEAST_MARGIN = 1.05
_MOST_MARGIN = 4.0
# First tokens vary little, but only a few are seen, and clipping one ruins its prediction.
_FIRST_TOKEN_MARGIN = 1.25
# A head that attended only to sinks during calibration gave almost nothing, but may give as much
# as any other. So each channel of attention's output gets at least this multiple of the maximum
# that only a tenth of its channels exceed.
_IDLE_HEAD_MARGIN = 2.0
# Under a global scale, a margin only moves the groups' scales down E4M3's wide range.
_GLOBAL_MARGIN = 4.0
# A channel that was always zero is taken to have this share of the median channel's power.
_SILENT_POWER = 0.01


def input_range(
    statistics: SiteStatistics,
    fmt: InputFormat | None,
    searched: bool,
    is_attention_output: bool = False,
) -> Tensor:
    """Return the magnitude that a static scale must cover in each channel.

    If the site's alpha is `searched`, this is a forecast of the range on new text. Otherwise it is
    the range that was seen, times the format's headroom. Few channels of such a site are near the
    limit, so a wider margin would only cost the others precision. `is_attention_output` says that
    the site is the output of attention heads.
    """
    if fmt is None or not fmt.calibrated:
        return statistics.peak
    if fmt.per == "group":
        later_range = statistics.absmax * (_GLOBAL_MARGIN * fmt.headroom)
        return torch.maximum(later_range, statistics.first_absmax * _LEAST_MARGIN)
    if not searched:
        return statistics.peak * fmt.headroom

    # A channel that stayed small may yet become as large as the median one.
    median = statistics.absmax.median(-1, keepdim=True).values
    later_range = torch.maximum(statistics.absmax, median) * _best_margin(statistics)
    if is_attention_output:
        ascending = statistics.absmax.sort().values
        later_range = later_range.maximum(_IDLE_HEAD_MARGIN * ascending[len(ascending) * 9 // 10])
    return torch.maximum(later_range, statistics.first_absmax * _FIRST_TOKEN_MARGIN)


def input_power(statistics: SiteStatistics) -> Tensor:
    """Return each channel's mean square without first tokens, raised a little from zero."""
    return nonzero_power(statistics.mean_square)


def nonzero_power(power: Tensor) -> Tensor:
    """Add a small share of the median to each channel's power, since any may be used later."""
    return power + _SILENT_POWER * live_median(power, power > 0)


def live_median(values: Tensor, alive: Tensor) -> Tensor:
    """Return the median of the channels that are `alive`, or 1 if none is, as [..., 1]."""
    return values.where(alive, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1.0)


def _best_margin(statistics: SiteStatistics) -> Tensor | float:
    """Return the factor over the seen maximum at which clipping plus INT8 rounding cost least.

    With a tail P(x > t) ~ t^-k, a limit of h maxima clips 2 h^(2-k) / ((k-1)(k-2)) squared maxima
    in N tokens, while rounding costs (h / 127)^2 / 12 a token.
    """
    if not statistics.rows.shape[-2]:
        return _MOST_MARGIN
    tokens = statistics.tokens[..., None].double()
    k = _tail_exponent(statistics).double()
    margin = (_NOVELTY * 12 * 127**2 / ((k - 1) * tokens)) ** (1 / k)
    margin = margin.clamp(_LEAST_MARGIN, _MOST_MARGIN)
    return margin.where(tokens >= FEW_TOKENS, _MOST_MARGIN).float()


def _tail_exponent(statistics: SiteStatistics) -> Tensor:
    """Estimate k in the tail P(x > t) ~ t^-k of a site's inputs.

    A maximum grows as the k-th root of the number of tokens. So k follows from two maxima: that of
    all tokens, and that of a sample which is at most an eighth of them.
    """
    tokens = statistics.tokens[..., None].double()
    sampled = statistics.sampled.double()
    stride = (8 * sampled / tokens.clamp(min=1)).ceil()
    skipped = torch.arange(statistics.rows.shape[-2], device=tokens.device) % stride != 0
    sample_peaks = statistics.rows.abs().masked_fill(skipped[..., None], 0).amax(-2)

    log_growth = (statistics.absmax / sample_peaks).log()
    log_growth = log_growth.nanmedian(-1, keepdim=True).values.nan_to_num(0.0)
    log_token_ratio = (tokens / (sampled / stride).ceil()).log().float()
    return (log_growth.reciprocal() * log_token_ratio).clamp(2.5, 20)
