"""A sample of a site's tokens, weighted so that the rare ones which matter most are not missed.

Trained models park attention on a few tokens, called *sinks*: the first of each sequence, and in
some models about one in a hundred of the others. A sink has a huge value in one or two channels of
the residual stream. After a norm, all its other channels are therefore tiny, and an integer scale
that fits the huge one rounds them to zero. That error is small in absolute terms, but it changes
what every later token attends to.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.quant.statistics import FIRST_TOKEN_SHARE, SiteStatistics

# Where no norm comes before a site, first tokens get this share in place of a higher weight.
_FIRST_TOKEN_SHARE_WITHOUT_NORM = 1 / 32
_MOST_WEIGHT = 4096  # This is the weight of a token whose usual channels are 64 times too small.
_IMAGINED_SINKS = 4


@dataclass(frozen=True)
class TokenSample:
    """Rows of a site's input, with how much an error in each one counts."""

    rows: Tensor  # [..., n, channels] float32
    weights: Tensor  # [..., n]. For ordinary later tokens, these add up to 1.
    mean_square: Tensor  # [..., channels], over all tokens, weighted in the same way


def plain_sample(statistics: SiteStatistics) -> TokenSample:
    """Return the sampled later tokens, all with the same weight."""
    rows = statistics.rows.float()
    weights = statistics.sampled.reciprocal().expand(rows.shape[:-1])
    return TokenSample(rows, weights, statistics.mean_square)


def sample_with_sinks(statistics: SiteStatistics, follows_norm: bool) -> TokenSample:
    """Return the sampled later and first tokens, with more weight on any that are sinks."""
    later = plain_sample(statistics)
    first_rows = statistics.first_rows.float()
    first_weights = statistics.first_sampled.reciprocal().expand(first_rows.shape[:-1])
    if not follows_norm or later.rows.shape[-2] < _IMAGINED_SINKS:
        share = _FIRST_TOKEN_SHARE_WITHOUT_NORM
        return TokenSample(
            rows=torch.cat([later.rows, first_rows], -2),
            weights=torch.cat([later.weights, share * first_weights], -1),
            mean_square=statistics.with_first_tokens(share).mean_square,
        )

    # Each imagined sink counts as if it had been drawn for the sample once.
    rows = torch.cat([later.rows, first_rows, _imagined_sinks(statistics.absmax, later.rows)])
    imagined_weights = later.weights[:_IMAGINED_SINKS]
    weights = torch.cat([later.weights, FIRST_TOKEN_SHARE * first_weights, imagined_weights])
    weights *= _sink_weights(rows, later.rows)

    # The statistics' mean square already counts every later token once.
    added_weights = weights.clone()
    added_weights[: len(later.rows)] -= later.weights
    return TokenSample(rows, weights, statistics.mean_square + added_weights @ rows.square())


def _imagined_sinks(channel_peaks: Tensor, sampled_rows: Tensor) -> Tensor:
    """Make up a token for each of the channels with the largest peaks, since a sample may miss it.

    Each is a sampled token with that peak put in. Its other channels shrink by the factor by which
    the peak exceeds a usual token's, as they would under a norm.
    """
    peaks, channels = channel_peaks.topk(_IMAGINED_SINKS)
    usual_peak = sampled_rows.abs().amax(-1).median()
    shrinking = (usual_peak / peaks).nan_to_num(1.0).clamp(max=1)
    rows = sampled_rows[:_IMAGINED_SINKS] * shrinking[:, None]
    is_peak = torch.arange(rows.shape[-1], device=rows.device) == channels[:, None]
    return torch.where(is_peak, peaks[:, None], rows)


def _sink_weights(rows: Tensor, sampled_rows: Tensor) -> Tensor:
    """Return a weight of at least 1 for each row, which makes its squared error a relative one.

    A token's size is taken as that of its median channel, which a few huge channels don't move.
    """
    channel_sizes = sampled_rows.abs().median(0).values
    sizes = (rows.abs() / channel_sizes).nanmedian(-1).values
    usual_size = sizes[: len(sampled_rows)].median()
    return (usual_size / sizes).square().nan_to_num(1.0).clamp(1, _MOST_WEIGHT)
