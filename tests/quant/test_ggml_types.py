"""llama.cpp's types as our own formats: their bytes, their scales, and the error of rounding."""

import gguf
import pytest
import torch
from helpers import relative_error

from distquant.errors import UserError
from distquant.pipeline.type_budget import ERRORS
from distquant.quant.feedback import ColumnFeedback, RowFeedback
from distquant.quant.formats import GGML_TYPES, LayerFormat, WeightFormat
from distquant.quant.gptq import gptq_codes
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import FLOAT_PLAN, Recipe
from distquant.quant.rounder import gptq_weight, searched_weight
from distquant.quant.rounding import decode, quantize
from distquant.quant.scales import super_scales_for
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight, empty_weight

SEARCHED = [name for name, fmt in GGML_TYPES.items() if fmt.searched]


def nearest(weight, fmt):
    if fmt.searched:
        return searched_weight(weight, fmt, None, None)
    return Weight.of(fmt, *quantize(weight, fmt))


def by_the_gguf_package(packed, name):
    ggml_type = gguf.GGMLQuantizationType[name.upper()]
    return torch.from_numpy(gguf.quants.dequantize(packed.numpy(), ggml_type))


def awkward_weights():
    """Return two experts' matrices, with rows that are zero, tiny, one-sided or have an outlier."""
    weight = torch.randn(2, 12, 512) * 0.02
    weight[:, 0] = 0
    weight[:, 1] *= 1e-5
    weight[:, 2] = weight[:, 2].abs() + 0.01
    weight[:, 3] = -weight[:, 3].abs() - 0.01
    weight[:, 4, 7] = 30
    weight[:, 5, :64] = 0
    return weight


@pytest.mark.parametrize("name", GGML_TYPES)
def test_the_gguf_package_decodes_our_bytes_as_we_do(name):
    fmt = GGML_TYPES[name]
    weight = awkward_weights()
    rounded = nearest(weight, fmt)
    assert torch.equal(rounded.floats(), by_the_gguf_package(rounded.stored, name))
    assert rounded.floats()[:, 0].abs().max() < 1e-6
    assert relative_error(rounded.floats(), weight) < ERRORS[name] ** 0.5 * 1.5
    assert rounded.stored.shape[1:] == empty_weight(12, 512, fmt).stored.shape


@pytest.mark.parametrize("name", GGML_TYPES)
def test_we_decode_any_bytes_as_the_gguf_package_does(name):
    """Another tool's file may use scales and signs that our rounding never gives."""
    packet_size, packet_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    assert GGML_TYPES[name].bits * packet_size == 8 * packet_bytes
    packed = torch.randint(256, (64, 2 * packet_bytes), dtype=torch.uint8)
    expected = by_the_gguf_package(packed, name)
    torch.testing.assert_close(
        Weight(packed, kind=name).floats(), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", GGML_TYPES)
def test_the_budgets_table_of_errors_is_true(name):
    weight = torch.randn(64, 1024) * 0.02
    error = relative_error(nearest(weight, GGML_TYPES[name]).floats(), weight) ** 2
    assert error == pytest.approx(ERRORS[name], rel=0.06)


def feedback_for(fmt, inputs, rows):
    gradients = torch.randn(64, rows)
    columns = ColumnFeedback.of(inputs.T @ inputs, None, fmt.group_size)
    return columns, RowFeedback.of(gradients.T @ gradients, torch.ones(rows))


@pytest.mark.parametrize("name", SEARCHED)
def test_packing_keeps_the_values_that_gptq_fed_back(name):
    fmt = GGML_TYPES[name]
    weight = awkward_weights()
    inputs = torch.randn(600, 512) * torch.randn(512).exp()  # This sorts a packet's groups apart.
    columns, rows = feedback_for(fmt, inputs, 12)
    grid = Grid(fmt, super_scales=super_scales_for(weight, fmt))
    expected = decode(*gptq_codes(weight, grid, columns, rows))
    packed = gptq_weight(weight, fmt, FLOAT_PLAN, None, None, columns, rows)
    torch.testing.assert_close(packed.floats(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", SEARCHED)
def test_gptq_lowers_the_error_on_correlated_inputs(name):
    fmt = GGML_TYPES[name]
    weight = torch.randn(16, 256) * 0.02
    inputs = torch.randn(2048, 24) @ torch.randn(24, 256) + torch.randn(2048, 256)
    columns, _ = feedback_for(fmt, inputs, 16)
    with_feedback = gptq_weight(weight, fmt, FLOAT_PLAN, None, None, columns).floats()
    exact = inputs @ weight.T
    error_of_nearest = relative_error(inputs @ nearest(weight, fmt).floats().T, exact)
    assert relative_error(inputs @ with_feedback.T, exact) < 0.6 * error_of_nearest


def test_a_value_gets_the_nearest_code_of_a_table():
    number = NUMBERS["iq4"]
    values = torch.linspace(-140, 140, 5003)
    distances = (values[:, None] - torch.tensor(number.table)).abs().amin(1)
    assert torch.equal((number.nearest(values.clone()) - values).abs(), distances)


def test_a_recipe_with_scales_that_no_file_could_hold_is_refused():
    with pytest.raises(UserError, match=r"types that llama\.cpp has"):
        Recipe(LayerFormat(WeightFormat("int4", "group", 64, scale="int6")))
