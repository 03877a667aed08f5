"""Block FP8's scales are powers of two, so that DeepGEMM's second rounding changes nothing."""

import models
import pytest
import torch
from helpers import distquant
from safetensors.torch import load_file, save_file

from distquant.quant.formats import FP8_BLOCK
from distquant.quant.plan import Plan, recipe_plan
from distquant.quant.rounding import round_weight

WEIGHT_FORMAT = recipe_plan("fp8-block").attention.weight


def as_deep_gemm_loads(values):
    """Round a matrix one tile at a time, by the rule of vLLM's `requant_weight_ue8m0_inplace`."""
    loaded = values.clone()
    for rows in loaded.split(128):
        for tile in rows.split(128, 1):
            scale = 2 ** (tile.abs().max().clamp(min=1e-4) / 448).log2().ceil()
            tile.copy_((tile / scale).to(torch.float8_e4m3fn).float() * scale)
    return loaded


@pytest.mark.parametrize("peak", [0, 1e-7, 1e-4, 0.03, 224.1 / 1024, 448 / 1024, 449 / 1024, 3e4])
def test_a_second_rounding_changes_no_value(peak):
    weight = torch.randn(160, 256, generator=torch.Generator().manual_seed(0)) ** 3
    weight *= peak / weight.abs().max()
    rounded = round_weight(weight, WEIGHT_FORMAT)
    assert torch.equal(rounded, as_deep_gemm_loads(weight))
    assert torch.equal(rounded, as_deep_gemm_loads(rounded))


@pytest.mark.parametrize(("target", "rounding"), [("hf", "gptq"), ("modelopt", "nearest")])
def test_exports_hold_powers_of_two_in_float32(target, rounding, tiny, data, tmp_path):
    flags = ("--export", f"{target}:fp8-block", "--rounding", rounding, *data)
    distquant("quantize", tiny("mixtral", **models.TILED), "--out", tmp_path, *flags)
    tensors = load_file(tmp_path / f"exports/{target}-fp8-block/model.safetensors")
    scales = [tensor for name, tensor in tensors.items() if "weight_scale" in name]
    # Each of three blocks has four attention layers, and three layers in each of four experts.
    assert len(scales) == 3 * (4 + 4 * 3)
    for scale in scales:
        assert scale.dtype == torch.float32
        assert (scale.frexp().mantissa == 0.5).all()


def test_a_stored_plan_keeps_its_float_scales():
    stored = recipe_plan("fp8-block").to_json()
    for kind in ("attention", "feed_forward"):
        del stored[kind]["weight"]["scale"]
    plan = Plan.from_json(stored)
    assert plan.formats == [FP8_BLOCK]
    assert plan.to_json() == stored


def test_published_scales_are_kept_though_they_are_no_powers_of_two(tiny, tmp_path):
    distquant("quantize", tiny(**models.TILED), "--out", tmp_path / "a", "--recipe", "fp8-block")
    source = tmp_path / "a/exports/hf-fp8-block"
    (source / "distquant.json").unlink()
    published = {
        name: tensor * 1.1 if name.endswith("weight_scale") else tensor.clone()
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(published, source / "model.safetensors")
    distquant("quantize", source, "--out", tmp_path / "b", "--recipe", "fp8-block")
    export = tmp_path / "b/exports/hf-fp8-block"
    for name, tensor in load_file(export / "model.safetensors").items():
        assert torch.equal(tensor.float(), published[name].float())
    assert "power_of_two" not in (export / "distquant.json").read_text()
