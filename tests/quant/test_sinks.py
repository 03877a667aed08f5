"""The search for alpha must see rare tokens and rare weights, on which a large model depends."""

import pytest
import torch
from helpers import relative_error

from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.formats import INT8, INT8_STATIC
from distquant.quant.ranges import input_range
from distquant.quant.rounding import round_input, static_scale
from distquant.quant.statistics import SiteStatistics

WIDTH = 512
SAMPLED = 256


def statistics_of(tokens, first_tokens):
    """Return a site's statistics, with the first few `tokens` as its sample."""
    return SiteStatistics(
        absmax=tokens.abs().amax(0),
        mean_square=tokens.square().mean(0),
        rows=tokens[:SAMPLED],
        first_absmax=first_tokens.abs().amax(0),
        first_rows=first_tokens,
        tokens=torch.tensor(len(tokens)),
    )


def sinks(count):
    """Return tokens as a norm leaves them when one channel holds nearly all their size."""
    tokens = torch.randn(count, WIDTH) / 20
    tokens[:, 7] = 80
    return tokens


@pytest.mark.parametrize("place", ["first tokens", "sampled", "missed by the sample"])
def test_a_sink_keeps_its_small_channels(place):
    tokens = torch.randn(8000, WIDTH)
    first_tokens = torch.randn(8, WIDTH)
    if place == "first tokens":
        first_tokens = sinks(8)
    else:
        tokens[0 if place == "sampled" else SAMPLED :: 4000] = sinks(2)
    statistics = statistics_of(tokens, first_tokens)
    weight = torch.randn(256, WIDTH)

    problem = SiteProblem(statistics, statistics.peak, [weight], None, INT8, follows_norm=True)
    scales, _ = choose_scales(problem, None)

    new_sinks = sinks(16)
    rounded = round_input(new_sinks / scales, INT8.input, None) * scales
    # Without smoothing, all these channels round to zero, which is an error of 1.
    assert relative_error(rounded[:, 8:], new_sinks[:, 8:]) < 0.6


def test_the_row_of_a_huge_weight_counts_wherever_it_is():
    tokens = torch.randn(8000, WIDTH)
    tokens[::100, 7] = 300
    statistics = statistics_of(tokens, torch.randn(8, WIDTH))
    weight = torch.randn(2048, WIDTH)
    weight[:, 7] /= 100

    def scales_with_huge_weight_in(row):
        changed = weight.clone()
        changed[row, 7] = 60
        problem = SiteProblem(statistics, statistics.peak, [changed], None, INT8)
        return choose_scales(problem, None)[0]

    # An evenly spaced sample of the rows holds row 0, and misses row 1.
    scales_if_sampled = scales_with_huge_weight_in(0)
    scales_if_missed = scales_with_huge_weight_in(1)
    torch.testing.assert_close(scales_if_missed, scales_if_sampled, rtol=0.02, atol=0)


def test_a_static_scale_covers_a_head_that_was_idle_in_calibration():
    head_sizes = torch.tensor([1.0, 1.0, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05]).repeat_interleave(64)
    statistics = statistics_of(torch.randn(8000, WIDTH) * head_sizes, torch.zeros(8, WIDTH))
    ranges = input_range(statistics, INT8_STATIC.input, searched=True, is_attention_output=True)

    # At an alpha of 1, smoothing divides each channel by its range.
    all_heads_active = torch.randn(100, WIDTH)
    scale = static_scale(torch.tensor(1.0), INT8_STATIC.input)
    rounded = round_input(all_heads_active / ranges, INT8_STATIC.input, scale) * ranges
    assert relative_error(rounded, all_heads_active) < 0.03
