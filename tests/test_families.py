"""Every family, against transformers' own pass over the whole model."""

import models
import pytest
import torch
from helpers import distquant, relative_error, simulated_logits, stored_result
from safetensors.torch import load_file
from transformers import AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D

from distquant.quant.statistics import Statistics
from distquant.run import statistics_file

every_family = pytest.mark.parametrize("name", models.CONFIGS)
RECIPES = ("fp8", "fp8-dynamic", "int8", "int8-static", "w8")


def smooth_only(model, out, *flags):
    distquant("quantize", model, "--out", out, "--recipe", "float", "--smooth", "all", *flags)
    return out


def read_statistics(run, position):
    return Statistics.from_tensors(load_file(run / statistics_file(position)))


def whole_model_pass(folder, samples=12, seq_len=64):
    """Each linear module's inputs and each block's keys and values, one unpadded row at a time."""
    model, tokenizer = models.load(folder), AutoTokenizer.from_pretrained(folder)
    inputs, caches = {}, []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            seen = inputs.setdefault(name, [])
            module.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0][0]))
    for text in models.TEXTS[:samples]:
        caches.append(DynamicCache())  # with no config, it keeps what a window slides past
        model(torch.tensor([tokenizer(text)["input_ids"][:seq_len]]), cache=caches[-1])
    return inputs, caches


@every_family
def test_statistics_equal_those_of_hooks(name, tiny, data, tmp_path):
    run = smooth_only(tiny(name), tmp_path, *data)
    inputs, caches = whole_model_pass(tiny(name))
    assert len({len(row) for row in inputs["lm_head"]}) > 1, "the batch must be padded"

    act_scales = torch.load(run / "calibration/act_scales.pt", weights_only=True)
    expected = {module: torch.cat(rows).abs().amax(0) for module, rows in inputs.items()}
    torch.testing.assert_close(act_scales, expected, rtol=1e-3, atol=1e-4)

    family = stored_result(run).arch.family
    for index in range(3):
        statistics = read_statistics(run, index)
        for site in family.sites:
            rows = inputs[f"{family.blocks}.{index}.{family.module_of(site.consumers[-1])}"]
            first, later = torch.stack([r[0] for r in rows]), torch.cat([r[1:] for r in rows])
            got = statistics.sites[site.name]
            assert relative_error(got.mean_square, later.square().mean(0)) < 1e-4
            assert relative_error(got.absmax, later.abs().amax(0)) < 1e-4
            assert relative_error(got.first_absmax, first.abs().amax(0)) < 1e-4
            assert relative_error(got.first_rows, first[:8]) < 1e-4
            distances = torch.cdist(got.rows.double(), later.double()).amin(1)
            assert len(distances) == 256 and (distances < 1e-3 * got.rows.norm(dim=1)).all()
        for got, kind in ((statistics.k_absmax, "keys"), (statistics.v_absmax, "values")):
            states = torch.cat([getattr(cache.layers[index], kind)[0] for cache in caches], 1)
            assert relative_error(got, states.abs().amax(1)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "falcon-rw", "gpt2"])
def test_batch_size_changes_statistics_only_by_rounding(name, tiny, data, tmp_path):
    runs = [smooth_only(tiny(name), tmp_path / f"{n}", *data, "--batch-size", n) for n in (1, 5)]
    for position in range(4):
        unpadded, padded = (load_file(run / statistics_file(position)) for run in runs)
        torch.testing.assert_close(padded, unpadded, rtol=1e-3, atol=1e-4)


@every_family
@pytest.mark.parametrize("alpha", ["auto", "0.8"])
def test_smoothing_alone_keeps_the_logits(name, alpha, tiny, data, tmp_path):
    run = smooth_only(tiny(name), tmp_path, *data, "--alpha", alpha)
    original, smoothed = models.load(tiny(name)), models.load(run / "exports/hf-float")
    tokens = models.some_tokens()
    assert relative_error(smoothed(tokens).logits, original(tokens).logits) < 2e-5
    pairs = zip(original.parameters(), smoothed.parameters(), strict=True)
    assert sum(not torch.equal(before, after) for before, after in pairs) >= 12


@pytest.mark.parametrize("name", [name for name in models.CONFIGS if name != "gpt2"])
def test_transformers_computes_what_eval_simulates(name, tiny, data, tmp_path):
    exports = [flag for recipe in RECIPES for flag in ("--export", f"hf:{recipe}")]
    distquant("quantize", tiny(name), "--out", tmp_path, *data, "--samples", 64, *exports)
    tokens = models.some_tokens()
    exact = models.load(tiny(name))(tokens).logits
    for stored in (tmp_path / "results").iterdir():
        result = stored_result(tmp_path, stored.name)
        loaded = models.load(tmp_path / f"exports/hf-{result.plan.recipe}")(tokens).logits
        simulated = simulated_logits(result, tokens)
        error = relative_error(simulated, exact)
        assert 0 < error < (0.3 if "fp8" in stored.name else 0.1), stored.name
        # Rounded inputs flip a code now and then, and transformers' INT8 step is a little finer.
        allowed = {"w8": 1e-2, "int8": 1.5}.get(result.plan.recipe, 0.7)
        assert relative_error(loaded, simulated) < allowed * error, stored.name


@every_family
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_runs_stay_close(name, dtype, tiny, data, tmp_path):
    model = tiny(name, dtype=getattr(torch, dtype))
    run = smooth_only(model, tmp_path, *data)
    tensors = load_file(run / "exports/hf-float/model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {getattr(torch, dtype)}
    tokens = models.some_tokens()
    logits = [models.load(folder)(tokens).logits for folder in (run / "exports/hf-float", model)]
    assert relative_error(*logits) < 8 * torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.parametrize("length", [129, 200, 256])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gptj"])
def test_long_sequences_give_transformers_logits(name, length, tiny, tmp_path):
    distquant("quantize", tiny(name), "--out", tmp_path, "--recipe", "float")
    tokens = models.some_tokens(length)
    expected = models.load(tiny(name))(tokens).logits
    assert relative_error(simulated_logits(stored_result(tmp_path), tokens), expected) < 1e-5
