"""FP4 and block FP8, against compressed-tensors' own arithmetic, and at their edges."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    compute_dynamic_scales_and_zp,
    generate_gparam,
)
from helpers import relative_error
from hypothesis import given
from hypothesis import strategies as st

from distquant.model.formats.packing import pack_fp4, unpack_fp4
from distquant.quant.formats import FP8_BLOCK, MXFP4, NVFP4, W4
from distquant.quant.numbers import NUMBERS
from distquant.quant.rounding import (
    absmax,
    decode,
    encode,
    global_scale_for,
    quantize,
    round_input,
    round_weight,
    static_scale,
)
from distquant.quant.scales import GLOBAL_ROOM, group_costs, searched_codes
from distquant.quant.weight import Weight

PRESETS = {"NVFP4": NVFP4, "MXFP4": MXFP4, "FP8_BLOCK": FP8_BLOCK}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ORDINARY_SIZES = [0, 1e-6, 0.02, 1, 3e3]
EXTREME_SIZES = [0, 1e-44, 1e-38, 1e-25, 1, 1e30, 1e37]


@st.composite
def matrices(draw, sizes=ORDINARY_SIZES, rows=3):
    """Draw a matrix whose groups of columns have very different sizes, and may be zero.

    Half of the matrices hold few distinct values, so that rounding meets ties.
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(rows, 8, 32, generator=generator)
    if draw(st.booleans()):
        values = (values * 8).round().clamp(-24, 24) / 4
    group_sizes = torch.tensor(draw(st.lists(st.sampled_from(sizes), min_size=8, max_size=8)))
    return (values * group_sizes[:, None]).flatten(1)


def store_and_load(weight, fmt, searched):
    """Quantize a matrix, pack it as a run folder does, and return the `Weight` read from that."""
    room = GLOBAL_ROOM if searched else 1.0
    global_scale = global_scale_for(absmax(weight), room) if fmt.has_global_scale else None
    if searched:
        scale = searched_codes(weight, fmt, None, global_scale)[1]
    else:
        _, scale, _ = quantize(weight, fmt)
    codes = encode(weight, scale, fmt)

    tensors = Weight.of(fmt, codes, scale, None, global_scale).to_tensors("q")
    loaded = Weight.taken_from(tensors, "q")
    assert torch.equal(loaded.values.float(), codes.float())
    assert torch.equal(loaded.scale, scale)
    return loaded


def test_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, torch.inf])
    for sign in (1, -1):
        rounded = NUMBERS["fp4"].nearest(sign * ties) * sign
        assert rounded.tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 6]


@given(st.lists(st.floats(-7, 7, width=32), min_size=1))
def test_no_code_is_nearer(values):
    values = torch.tensor(values)
    errors = (values.abs()[:, None] - FP4_VALUES).abs().amin(1)
    assert torch.equal((NUMBERS["fp4"].nearest(values.clone()) - values).abs(), errors)


def test_every_pair_of_codes_packs_as_in_compressed_tensors():
    signed_values = torch.cat([FP4_VALUES, -FP4_VALUES[1:]])
    pairs = torch.cartesian_prod(signed_values, signed_values)
    assert torch.equal(pack_fp4(pairs), pack_fp4_to_uint8(pairs))
    octets = torch.arange(256, dtype=torch.uint8)[None]
    assert torch.equal(pack_fp4(unpack_fp4(octets)), octets)  # This includes negative zero.


@pytest.mark.parametrize("name", PRESETS)
@given(weight=matrices(rows=160))
def test_unsearched_weights_decode_to_compressed_tensors_values(name, weight):
    fmt = PRESETS[name].weight
    args = preset_name_to_scheme(name, ["Linear"]).weights
    global_scale = generate_gparam(weight.min(), weight.max()) if fmt.has_global_scale else None
    peaks = weight.unflatten(1, (-1, fmt.group_size)).abs().amax(2)
    if fmt.per == "block":
        peaks = torch.stack([rows.amax(0) for rows in peaks.split(128)])
    scale, zero = calculate_qparams(-peaks, peaks, args, global_scale)
    theirs = fake_quantize(weight, scale, zero, args, global_scale=global_scale)
    assert torch.equal(store_and_load(weight, fmt, searched=False).floats(), theirs)


@pytest.mark.parametrize("name", PRESETS)
@given(inputs=matrices(), margin=st.sampled_from([0.3, 1, 4]))
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(name, inputs, margin):
    fmt = PRESETS[name].input
    args = preset_name_to_scheme(name, ["Linear"]).input_activations
    static = static_scale(absmax(inputs) * margin, fmt) if fmt.calibrated else None
    global_scale = None if static is None else 1 / static
    scale, zero = compute_dynamic_scales_and_zp(inputs, args, None, global_scale)
    theirs = fake_quantize(inputs, scale, zero, args, global_scale=global_scale)
    assert torch.equal(round_input(inputs, fmt, static), theirs)


@given(st.floats(1e-20, 1e20))
def test_an_input_scale_survives_its_reciprocal(peak):
    scale = static_scale(torch.tensor(peak), NVFP4.input)
    assert torch.equal(1 / (1 / scale), scale)


@pytest.mark.parametrize("searched", [False, True])
@pytest.mark.parametrize("layer", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])
@given(weight=matrices(EXTREME_SIZES))
def test_extreme_weights_get_usable_scales(layer, searched, weight):
    loaded = store_and_load(weight, layer.weight, searched)
    assert loaded.stored.shape == (3, 128)
    assert loaded.stored_scale.itemsize == 1
    assert (loaded.scale > 0).all()
    assert loaded.floats().isfinite().all()
    assert not loaded.floats()[weight == 0].any()
    assert (loaded.floats() - weight).abs().max() <= max(0.5 * weight.abs().max(), 1e-30)
    rounded = round_input(weight, layer.input, static_scale(absmax(weight), layer.input))
    assert rounded.isfinite().all()


@pytest.mark.parametrize("layer", [NVFP4, MXFP4, W4], ids=["nvfp4", "mxfp4", "w4"])
def test_the_search_gains_from_each_thing_that_it_knows_of_the_inputs(layer):
    fmt = layer.weight
    weight = torch.randn(256, 128)
    inputs = torch.randn(1256, 2) @ torch.randn(2, 128) + torch.randn(1256, 128)
    inputs *= torch.randn(128).exp()
    sampled_rows, new_inputs = inputs.split([256, 1000])
    power = inputs.square().mean(0)
    global_scale = global_scale_for(absmax(weight), GLOBAL_ROOM) if fmt.has_global_scale else None

    def error(values):
        return relative_error(new_inputs @ values.T, new_inputs @ weight.T)

    def searched_error(costs):
        scale = searched_codes(weight, fmt, costs, global_scale)[1]
        return error(decode(encode(weight, scale, fmt), scale))

    unsearched = error(round_weight(weight, fmt))
    by_weights_alone = searched_error(None)
    knowing_sizes = searched_error(group_costs(power, sampled_rows[:0], fmt))
    knowing_correlations = searched_error(group_costs(power, sampled_rows, fmt))
    assert knowing_correlations < knowing_sizes < min(unsearched, by_weights_alone)
