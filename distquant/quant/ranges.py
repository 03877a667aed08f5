"""The range that a static input scale must cover, channel by channel.

Smoothing fits the scale closely to every channel. Text that calibration never saw then
overshoots, and that clipping costs more than all the rounding.
"""

import torch
from torch import Tensor

from distquant.quant.formats import InputFormat
from distquant.quant.statistics import FEW_TOKENS, SiteStatistics

# How much more often new text passes a channel's maximum than more of the same text would.
_NOVELTY = 4
_LEAST_MARGIN, _MOST_MARGIN = 1.05, 4.0
# Under a global scale, a margin only moves the groups' scales down E4M3's wide range.
_GLOBAL_MARGIN = 4.0


def input_range(statistics: SiteStatistics, fmt: InputFormat | None, searched: bool) -> Tensor:
    """For a site whose smoothing is `searched`, a forecast of the range on new text. For any other,
    the seen range times the headroom: few of its channels are near the limit, so a wider margin
    would only cost the rest precision."""
    if fmt is None or not fmt.calibrated:
        return statistics.peak
    if fmt.per == "group":
        later = statistics.absmax * (_GLOBAL_MARGIN * fmt.headroom)
        return torch.maximum(later, statistics.first_absmax * _LEAST_MARGIN)
    if not searched:
        return statistics.peak * fmt.headroom
    # A channel that stayed quiet may yet fire as the typical one did.
    later = torch.maximum(statistics.absmax, statistics.absmax.median(-1, True).values)
    return torch.maximum(later * _margin(statistics), statistics.first_absmax * _LEAST_MARGIN)


def input_power(statistics: SiteStatistics) -> Tensor:
    """Each channel's mean square. One that was silent in calibration may speak later."""
    power = statistics.mean_square
    return power + 0.01 * typical(power, power > 0)


def typical(values: Tensor, alive: Tensor) -> Tensor:
    """[..., 1]: the median of the channels that are `alive`, or 1 if none is."""
    return values.where(alive, torch.nan).nanmedian(-1, True).values.nan_to_num(1.0)


def _margin(statistics: SiteStatistics) -> Tensor | float:
    """The factor over the seen maximum at which clipping and INT8 rounding together cost least.

    With a tail P(x > t) ~ t^-k, a limit of h maxima clips 2 h^(2-k) / ((k-1)(k-2)) squared maxima
    in N tokens, while rounding costs (h / 127)^2 / 12 a token.
    """
    if not (length := statistics.rows.shape[-2]):
        return _MOST_MARGIN
    tokens, count = statistics.tokens[..., None].double(), statistics.sampled.double()
    # A maximum grows as the k-th root of the token count, so two maxima give k.
    stride = (8 * count / tokens.clamp(min=1)).ceil()
    skipped = torch.arange(length, device=tokens.device) % stride != 0
    peaks = statistics.rows.abs().masked_fill(skipped[..., None], 0).amax(-2)
    growth = (statistics.absmax / peaks).log().nanmedian(-1, True).values.nan_to_num(0.0)
    k = (growth.reciprocal() * (tokens / (count / stride).ceil()).log().float()).clamp(2.5, 20)
    best = (_NOVELTY * 12 * 127**2 / ((k.double() - 1) * tokens)) ** (1 / k.double())
    return best.clamp(_LEAST_MARGIN, _MOST_MARGIN).where(tokens >= FEW_TOKENS, _MOST_MARGIN).float()
