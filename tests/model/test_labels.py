"""The parser of quantization labels, which serves both decoding a source and scoring it."""

import json

import pytest
from compressed_tensors.quantization import preset_name_to_scheme

from distquant.model.formats.labels import parse_labels
from distquant.model.formats.labels.records import WHOLE, CacheScheme, InputScheme, Labels, Scheme


def preset_labels(preset, **changes):
    """Return the labels that compressed-tensors writes for one of its presets."""
    group = json.loads(preset_name_to_scheme(preset, ["Linear"]).model_dump_json())
    stated = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return stated | changes


def test_no_labels_mean_a_float_model():
    assert parse_labels({}) == Labels()


@pytest.mark.parametrize(
    ("preset", "algorithm", "bits", "scheme"),
    [
        ("FP8", "FP8", 8, Scheme("fp8", (WHOLE, WHOLE), input=InputScheme("fp8", "static"))),
        (
            "FP8_BLOCK",
            "FP8_PB_WO",
            8,
            Scheme("fp8", (128, 128), input=InputScheme("fp8", "group", 128)),
        ),
        (
            "NVFP4",
            "NVFP4",
            4,
            Scheme("fp4", (1, 16), input=InputScheme("fp4", "group", 16, "e4m3")),
        ),
    ],
)
def test_two_tools_labels_for_one_format_give_one_scheme(preset, algorithm, bits, scheme):
    compressed_tensors = parse_labels(preset_labels(preset))
    modelopt = parse_labels({"quant_method": "modelopt", "quant_algo": algorithm})
    assert compressed_tensors.schemes == {"Linear": scheme}
    assert modelopt.default_scheme == scheme
    assert compressed_tensors.bits == modelopt.bits == bits
    assert compressed_tensors.unsupported == modelopt.unsupported == ()


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (preset_labels("FP8", next_years_label=True), "the label `next_years_label`"),
        (preset_labels("FP8", ignore=5), "`ignore` with the malformed value 5"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200}, "labels for fbgemm_fp8"),
        ({"quant_algo": "FP8_NEW"}, "`quant_algo` of FP8_NEW"),
    ],
)
def test_a_label_that_stops_scoring_leaves_the_weights_readable(stated, words):
    labels = parse_labels(stated)
    assert labels.bits == 8
    assert labels.unreadable is None
    assert words in labels.unsupported[0]


def test_an_unknown_tools_weights_are_not_readable():
    labels = parse_labels({"quant_method": "hqq", "bits": 4, "group_size": 128})
    assert labels.is_quantized
    assert labels.bits is None
    assert "labels for hqq" in labels.unsupported[0]


@pytest.mark.parametrize("stated", [preset_labels("FP8"), {"quant_method": "fp8"}])
def test_weights_that_need_a_servers_transforms_are_not_readable(stated):
    labels = parse_labels(stated | {"transform_config": {"config_groups": {"R1": {}}}})
    assert labels.bits is None
    assert "transforms" in labels.unreadable


def test_modelopts_labels_for_only_a_cache_describe_float_weights():
    labels = parse_labels({"quant_algo": None, "kv_cache_quant_algo": "FP8"})
    assert labels.description == "float"
    assert labels.default_scheme is None
    assert labels.cache == CacheScheme("fp8")
