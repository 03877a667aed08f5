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


def searched(weight, power=None):
    costs = None if power is None else group_costs(power, weight[:0], INT4)
    scale = searched_codes(weight, INT4, costs)[1]
    return decode(encode(weight, scale, INT4), scale)


@given(matrices())
def test_scales_are_positive_float16_numbers(weight):
    scale = searched_codes(weight, INT4, None)[1]
    assert torch.equal(scale, scale.half().float()) and scale.isfinite().all() and scale.min() > 0
    assert not searched(weight)[weight == 0].any()


def test_the_search_uses_every_code_and_spares_loud_channels():
    torch.manual_seed(0)
    weight, size = torch.randn(64, 128), torch.randn(128).exp()
    codes = encode(weight, searched_codes(weight, INT4, None)[1], INT4)
    assert codes.unique().tolist() == list(range(-8, 8))
    aware, blind, plain = (
        relative_error(values * size, weight * size)
        for values in (searched(weight, size**2), searched(weight), round_weight(weight, INT4))
    )
    assert aware < 0.9 * blind and blind < 0.95 * plain


def test_one_loud_token_does_not_decide_which_channels_are_spared():
    torch.manual_seed(0)
    weight, size = torch.randn(64, 128), torch.randn(128).exp()
    rows, peak = torch.randn(8, 128) * size, torch.randn(128).exp() * 100
    seen = SiteStatistics(peak, size**2, rows, peak, rows, torch.tensor(10_000))
    problem = SiteProblem(seen, peak, [weight], None, LayerFormat(INT4))
    scales, _ = choose_scales(problem, None)
    assert torch.equal(
        scales, choose_scales(dataclasses.replace(problem, input_range=size), None)[0]
    )
    scaled, plain = (
        relative_error(values * size, weight * size)
        for values in (round_weight(weight * scales, INT4) / scales, round_weight(weight, INT4))
    )
    assert scaled < 0.8 * plain


def test_each_search_brings_a_model_closer_to_float(tiny, data, tmp_path):
    tokens, errors = models.some_tokens(256), []
    for number, (smooth, rounding) in enumerate(
        [("none", "nearest"), ("all", "nearest"), ("all", "gptq")]
    ):
        flags = (*W4, "--smooth", smooth, "--rounding", rounding, "--samples", 40)
        distquant("quantize", tiny(), "--out", tmp_path / str(number), *data, *flags)
        logits = simulated_logits(stored_result(tmp_path / str(number)), tokens)
        errors.append(relative_error(logits, models.load(tiny())(tokens).logits))
    assert errors[0] > errors[1] > errors[2], errors


def test_a_site_whose_layers_stay_float_is_not_smoothed(tiny, data, tmp_path):
    flags = (*W4, "--alpha", 0.5, "--keep-float", "*.1.mlp.down_proj")
    distquant("quantize", tiny(), "--out", tmp_path, *data, *flags)
    result = stored_result(tmp_path)
    assert torch.equal(
        result.block(1).weights["down"].values, result.source.block(1)["down.weight"]
    )


def test_another_recipes_statistics_change_nothing(tiny, data, tmp_path):
    flags = (*W4, "--smooth", "none", "--rounding", "nearest", "--export", "hf", *data)
    distquant("quantize", tiny(), "--out", tmp_path / "alone", *flags)
    distquant("quantize", tiny(), "--out", tmp_path / "both", *flags, "--export", "hf:fp8")
    assert digests(tmp_path / "alone/exports/hf-w4") == digests(tmp_path / "both/exports/hf-w4")
