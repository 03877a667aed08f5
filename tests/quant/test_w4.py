"""4-bit weights: the search for each group's scale, and for the scales that fold into the block."""

import dataclasses

import models
import torch
from helpers import digests, distquant, relative_error, simulated_logits, stored_result
from hypothesis import given
from test_numbers import matrices

from distquant.quant.alpha import SiteProblem, choose_scales
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.rounding import decode, encode, round_weight
from distquant.quant.scales import group_costs, searched_codes
from distquant.quant.statistics import SiteStatistics

INT4 = WeightFormat("int4", "group", 32)
W4 = ("--recipe", "w4", "--group-size", 32)


def with_searched_scales(weight, power=None):
    """Return a matrix's values in INT4. `power` is each input channel's mean square, if known."""
    no_sampled_rows = weight[:0]
    costs = None if power is None else group_costs(power, no_sampled_rows, INT4)
    scale = searched_codes(weight, INT4, costs)[1]
    return decode(encode(weight, scale, INT4), scale)


def weighted_error(values, weight, channel_sizes):
    """Return the relative error of `values`, with each column weighted by its inputs' size."""
    return relative_error(values * channel_sizes, weight * channel_sizes)


@given(matrices())
def test_scales_are_positive_float16_numbers(weight):
    scale = searched_codes(weight, INT4, None)[1]
    assert torch.equal(scale, scale.half().float())
    assert scale.isfinite().all()
    assert scale.min() > 0
    assert not with_searched_scales(weight)[weight == 0].any()


def test_the_search_uses_every_code_and_spares_loud_channels():
    weight = torch.randn(64, 128)
    sizes = torch.randn(128).exp()
    scale = searched_codes(weight, INT4, None)[1]
    assert encode(weight, scale, INT4).unique().tolist() == list(range(-8, 8))

    knowing_inputs = weighted_error(with_searched_scales(weight, sizes**2), weight, sizes)
    by_weights_alone = weighted_error(with_searched_scales(weight), weight, sizes)
    unsearched = weighted_error(round_weight(weight, INT4), weight, sizes)
    assert knowing_inputs < 0.9 * by_weights_alone
    assert by_weights_alone < 0.95 * unsearched


def test_one_loud_token_does_not_decide_which_channels_are_spared():
    weight = torch.randn(64, 128)
    sizes = torch.randn(128).exp()
    rows = torch.randn(8, 128) * sizes
    peaks = torch.randn(128).exp() * 100
    statistics = SiteStatistics(peaks, sizes**2, rows, peaks, rows, torch.tensor(10_000))
    problem = SiteProblem(statistics, peaks, [weight], None, LayerFormat(INT4))
    scales, _ = choose_scales(problem, None)
    scales_without_peaks, _ = choose_scales(dataclasses.replace(problem, input_range=sizes), None)
    assert torch.equal(scales, scales_without_peaks)

    smoothed = weighted_error(round_weight(weight * scales, INT4) / scales, weight, sizes)
    unsmoothed = weighted_error(round_weight(weight, INT4), weight, sizes)
    assert smoothed < 0.8 * unsmoothed


def test_each_search_brings_a_model_closer_to_float(tiny, data, tmp_path):
    tokens = models.some_tokens(256)
    float_logits = models.load(tiny())(tokens).logits

    def error_with(smooth, rounding):
        run = tmp_path / f"{smooth}-{rounding}"
        flags = (*W4, "--smooth", smooth, "--rounding", rounding, "--samples", 40)
        distquant("quantize", tiny(), "--out", run, *data, *flags)
        return relative_error(simulated_logits(stored_result(run), tokens), float_logits)

    assert error_with("none", "nearest") > error_with("all", "nearest") > error_with("all", "gptq")


def test_a_site_whose_layers_stay_float_is_not_smoothed(tiny, data, tmp_path):
    flags = (*W4, "--alpha", 0.5, "--keep-float", "*.1.mlp.down_proj")
    distquant("quantize", tiny(), "--out", tmp_path, *data, *flags)
    result = stored_result(tmp_path)
    original = result.source.block(1)["down.weight"]
    assert torch.equal(result.block(1).weights["down"].values, original)


def test_another_recipes_statistics_change_nothing(tiny, data, tmp_path):
    flags = (*W4, "--smooth", "none", "--rounding", "nearest", "--export", "hf", *data)
    distquant("quantize", tiny(), "--out", tmp_path / "alone", *flags)
    distquant("quantize", tiny(), "--out", tmp_path / "both", *flags, "--export", "hf:fp8")
    assert digests(tmp_path / "alone/exports/hf-w4") == digests(tmp_path / "both/exports/hf-w4")
