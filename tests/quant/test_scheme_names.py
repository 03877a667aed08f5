"""A format's name follows from its bits and scales, also for formats that no recipe has."""

import pytest

from distquant.quant.formats import InputFormat, LayerFormat, WeightFormat
from distquant.quant.plan import BUILT_IN
from distquant.quant.scheme_names import describe_scheme, scheme_title

INT4_GROUPS = WeightFormat("int4", "group", 128)


def test_each_recipe_has_the_fields_name():
    expected = {
        "fp8": "FP8",
        "fp8-dynamic": "FP8-dynamic",
        "fp8-block": "FP8-block",
        "int8": "W8A8",
        "int8-static": "W8A8, static scales",
        "w8": "W8A16",
        "w4": "W4A16, group size 64",
        "w3": "W3A16, group size 64, asymmetric",
        "w6": "W6A16, group size 64",
        "w4a8": "W4A8, group size 128, FP8 activations",
        "nvfp4": "NVFP4",
        "nvfp4-weights": "NVFP4A16",
        "mxfp4": "MXFP4",
        "mxfp4-weights": "MXFP4A16",
    }
    assert {name: scheme_title(BUILT_IN[name].layer) for name in expected} == expected


@pytest.mark.parametrize(
    ("inputs", "title"),
    [
        (InputFormat("int8", "token"), "W4A8, group size 128"),
        (InputFormat("fp8", "token"), "W4A8, group size 128, FP8 activations"),
    ],
)
def test_int4_weights_with_8_bit_activations(inputs, title):
    assert scheme_title(LayerFormat(INT4_GROUPS, inputs)) == title


def test_fp8_with_a_power_of_two_for_each_group_is_mxfp8():
    layer = BUILT_IN["mxfp8"].layer
    assert scheme_title(layer) == "MXFP8"
    assert describe_scheme(layer) == (
        "MXFP8 weights with a scale per group of 32, and MXFP8 activations with a dynamic scale "
        "per group of 32"
    )
