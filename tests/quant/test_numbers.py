"""Number formats, smoothing and batching, as pure functions."""

import dataclasses
import json
from math import ceil

import models
import pytest
import torch
from helpers import distquant
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from distquant.base.tensorfile import write_safetensors
from distquant.errors import UserError
from distquant.model import families
from distquant.model.formats.packing import pack_words, unpack_words
from distquant.quant.batches import make_batches
from distquant.quant.formats import InputFormat, WeightFormat
from distquant.quant.numbers import NUMBERS, Number
from distquant.quant.plan import RECIPES, Plan, recipe_plan
from distquant.quant.rounding import decode, encode, quantize, round_input, weight_scale
from distquant.quant.scales import searched_codes
from distquant.quant.smoothing import representable_scales

FORMATS = [
    WeightFormat("int8", "channel"),
    WeightFormat("int8", "tensor"),
    WeightFormat("int6", "group", 16),
    WeightFormat("int5", "group", 16),
    WeightFormat("int4", "group", 16),
    WeightFormat("fp8", "group", 32, scale="e8m0"),
    WeightFormat("fp8", "channel"),
    WeightFormat("fp8", "fused"),
]


@st.composite
def matrices(draw):
    """Draw a matrix whose rows have very different sizes, and may be zero."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    sizes = draw(st.lists(st.sampled_from([0, 1e-38, 1e-6, 0.02, 1, 3e3]), min_size=1, max_size=5))
    return torch.randn(len(sizes), 32, generator=generator) * torch.tensor(sizes)[:, None]


def assert_usable(scales):
    assert scales.isfinite().all()
    assert (scales > 0).all()


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: f"{fmt.number}-{fmt.per}")
@given(weight=matrices())
def test_rounding_errs_by_half_a_step_at_most(fmt, weight):
    scale = weight_scale(weight, fmt)
    codes = encode(weight, scale, fmt)
    assert codes.dtype == fmt.codes.dtype
    assert_usable(scale)

    step = decode(torch.ones_like(weight), scale)
    # E4M3 keeps three bits below the leading one, down to steps of 2^-9.
    bound = torch.maximum(weight.abs() / 16, step / 1024) if fmt.number == "fp8" else step / 2
    restored = decode(codes, scale)
    assert ((restored - weight).abs() <= bound * 1.01).all()
    assert not restored[weight == 0].any()


@pytest.mark.parametrize("number", ["int4", "int8"])
@given(weight=matrices(), shift=st.sampled_from([0, 0.5, -40]))
def test_asymmetric_rounding_errs_by_half_a_step_at_most(number, weight, shift):
    weight = weight + shift * weight.abs().amax(1, keepdim=True)
    codes, scale, zero_point = quantize(weight, WeightFormat(number, "channel", asymmetric=True))
    assert_usable(scale)
    assert zero_point.isfinite().all()
    assert ((decode(codes, scale, zero_point) - weight).abs() <= 0.51 * scale).all()


@given(weight=matrices())
def test_searched_scales_fit_float16(weight):
    fmt = WeightFormat("int4", "group", 16)
    scale = searched_codes(weight, fmt, None)[1]
    assert_usable(scale)
    assert torch.equal(scale.half().float(), scale)


@pytest.mark.parametrize(("number", "per"), [("int8", "token"), ("fp8", "token"), ("int8", "call")])
@given(inputs=matrices())
def test_rounded_inputs_are_finite_and_within_a_step(number, per, inputs):
    rounded = round_input(inputs, InputFormat(number, per), None)
    peak = inputs.abs().max() if per == "call" else inputs.abs().amax(1, keepdim=True)
    largest_step = peak / 16 if number == "fp8" else peak / 127
    assert ((rounded - inputs).abs() <= largest_step + 1e-38).all()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@given(rows=st.integers(1, 5), columns=st.integers(1, 70))
def test_packing_round_trips(bits, rows, columns):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns), dtype=torch.int8)
    packed = pack_words(codes, bits)
    assert packed.shape == (rows, ceil(columns * bits / 32))
    assert torch.equal(unpack_words(packed, bits, columns), codes)


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@given(norm=matrices(), scales=matrices())
def test_a_folded_norm_is_exact_in_its_own_type(dtype, offset, norm, scales):
    norm = norm[0].to(dtype)
    gain = norm.float() + offset
    scales = representable_scales(norm, scales[0].abs().clamp(min=1e-5), offset)
    assert_usable(scales)
    restored = ((gain / scales - offset).to(dtype).float() + offset) * scales
    torch.testing.assert_close(restored, gain, rtol=1e-6, atol=1e-44)


def sampled_tokens(batches):
    """Return the token that these micro-batches keep for each slot of the sample."""
    tokens = {}
    for batch in batches:
        for slot, sequence, position in batch.sampled.T:
            tokens[slot] = int(batch.tokens[sequence, position])
    return tokens


@given(st.lists(st.integers(1, 700), min_size=1, max_size=20), st.sampled_from([None, 1, 3]))
def test_batches_hold_every_row_once_and_sample_by_position(lengths, batch_size):
    rows = [[1000 * row + place for place in range(length)] for row, length in enumerate(lengths)]
    batches = make_batches(rows, batch_size)

    unpadded_rows = []
    for batch in batches:
        for tokens, length in zip(batch.tokens, batch.lengths, strict=True):
            unpadded_rows.append(tokens[:length].tolist())
    assert sorted(unpadded_rows) == rows

    sample = sampled_tokens(batches)
    assert sample == sampled_tokens(make_batches(rows, 1))
    first_tokens = len(rows)
    later_tokens = sum(lengths) - first_tokens
    assert len(set(sample.values())) == min(first_tokens, 8) + min(later_tokens, 256)


def test_the_defaults_make_128_micro_batches():
    assert len(make_batches([[0] * 512] * 512)) == 128


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_plan_survives_json(recipe):
    plan = recipe_plan(recipe, alpha=0.5, kv_cache="fp8")
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    ("key", "value"), [("number", "fp8"), ("per", "static"), ("rounding", "nearest")]
)
def test_an_unknown_format_in_a_stored_plan_is_an_error(key, value):
    stored = json.dumps(recipe_plan("fp8").to_json())
    stored = stored.replace(f'"{key}": "{value}"', f'"{key}": "{value}-next"')
    with pytest.raises(UserError, match=r"must be one of .* not '\w+-next'"):
        Plan.from_json(json.loads(stored))


def test_one_record_adds_a_number_format(monkeypatch):
    monkeypatch.setitem(NUMBERS, "e5m2", Number(8, 57344.0, "float", "float8_e5m2"))
    weight = torch.randn(4, 32)
    codes, scale, _ = quantize(weight, WeightFormat("e5m2", "channel"))
    assert torch.equal(codes, (weight / scale).to(torch.float8_e5m2))
    assert codes.float().abs().amax(1).eq(57344).all()
    rounded_input = round_input(weight, InputFormat("e5m2", "token"), None)
    assert torch.equal(rounded_input, decode(codes, scale))


def test_streamed_chunks_load_as_whole_tensors(tmp_path):
    whole = {
        "odd": torch.arange(3, dtype=torch.int8),
        "table": torch.randn(7, 3),
        "one": torch.tensor(2.0),
    }
    chunks = [
        ("odd", whole["odd"]),
        *(("table", rows) for rows in whole["table"].split(3)),
        ("one", whole["one"]),
    ]
    write_safetensors(tmp_path / "file", chunks, chunks)
    torch.testing.assert_close(load_file(tmp_path / "file"), whole, rtol=0, atol=0)
    with pytest.raises(ValueError, match="announced size"):
        write_safetensors(tmp_path / "file", chunks, chunks[:2])


def test_the_papers_variant_is_its_formula(tiny, data, tmp_path):
    flags = ("--recipe", "float", "--smooth", "norms", "--alpha", 0.85)
    distquant("quantize", tiny(), "--out", tmp_path, *data, *flags)
    maxima = torch.load(tmp_path / "calibration/act_scales.pt")["model.layers.1.self_attn.q_proj"]
    before = models.load(tiny()).model.layers[1]
    after = models.load(tmp_path / "exports/hf-float").model.layers[1]

    stacked = torch.cat([getattr(before.self_attn, f"{role}_proj").weight for role in "qkv"])
    scales = maxima**0.85 / stacked.abs().amax(0) ** 0.15
    torch.testing.assert_close(after.input_layernorm.weight, before.input_layernorm.weight / scales)
    torch.testing.assert_close(
        after.self_attn.v_proj.weight, before.self_attn.v_proj.weight * scales
    )
    assert torch.equal(after.mlp.down_proj.weight, before.mlp.down_proj.weight)


def test_a_fold_that_changes_the_block_stops_the_run(tiny, data, tmp_path, monkeypatch):
    sites = (
        families.Site("attn_in", ("q", "k", "v")),
        families.Site("attn_out", ("o",)),
        families.Site("mlp_in", ("gate", "up")),
        families.Site("mlp_out", ("down",), producer="gate"),  # SiLU is in the way.
    )
    wrong = dataclasses.replace(families.LLAMA, sites=sites)
    monkeypatch.setitem(families.FAMILIES, "llama", wrong)
    flags = ("--recipe", "int8", "--alpha", 0.5)
    output = distquant("quantize", tiny(), "--out", tmp_path, *data, *flags, status=2)
    assert "Smoothing changed what block 0 computes" in output.err
