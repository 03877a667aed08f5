"""Every family, in float32 and bfloat16, against transformers' own pass over the whole model."""

import functools
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import models
import pytest
import torch
from helpers import (
    distquant,
    read_statistics,
    relative_error,
    simulated_logits,
    small_groups,
    stored_result,
)
from ring_case import assert_same_run
from safetensors.torch import load_file
from whole_model import whole_model_pass

from distquant.base.paths import statistics_file
from distquant.model import kernels
from distquant.quant.plan import BUILT_IN
from distquant.quant.statistics import FEW_TOKENS

SAMPLES = 24
QUICK = (("llama", "bfloat16"), ("gpt2", "float32"), ("llama-biased-tied", "float32"))
QUICK += (("qwen3_moe-mixed", "float32"),)
IN_16_BITS = ("llama", "gpt2", "gemma3", "mixtral", "qwen3_moe-mixed", "falcon-40b")
# The most that each may move the logits. Random models are far touchier than trained ones.
RECIPES = {"fp8": 0.5, "fp8-dynamic": 0.5, "int8": 0.25, "int8-static": 0.25, "w8": 0.1, "w4": 0.7}
# transformers ignores the input scales of experts, and can't load unpacked integer ones.
EXPERT_RECIPES = ("fp8", "fp8-dynamic", "w8", "w4")


def smooth_only(model, out, *flags):
    distquant("quantize", model, "--out", out, "--recipe", "float", "--smooth", "all", *flags)
    return out


@dataclass
class Case:
    name: str
    dtype: torch.dtype
    model: Path
    run: Path  # calibrated, with a smoothed float export

    def tolerance(self, float32, bfloat16):
        return float32 if self.dtype == torch.float32 else bfloat16

    @functools.cached_property
    def exact(self):
        return models.load(self.model)(models.some_tokens()).logits


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (name, dtype),
            marks=[pytest.mark.slow] * ((name, dtype) not in QUICK)
            + [pytest.mark.thorough] * (dtype == "bfloat16" and name not in IN_16_BITS),
        )
        for name in models.CONFIGS
        for dtype in ("float32", "bfloat16")
    ],
    ids="-".join,
)
def case(request, tiny, data, tmp_path_factory):
    name, dtype = request.param[0], getattr(torch, request.param[1])
    model = tiny(name) if dtype == torch.float32 else tiny(name, dtype=dtype)
    # In 16 bits, padding changes the rounding enough to tip a router.
    flags = ("--samples", SAMPLES, *["--batch-size", 1] * (dtype == torch.bfloat16))
    return Case(
        name, dtype, model, smooth_only(model, tmp_path_factory.mktemp(name), *data, *flags)
    )


def test_statistics_equal_those_of_hooks(case):
    arch = stored_result(case.run, "float").arch
    family, close = arch.family, case.tolerance(1e-4, 2e-2)
    inputs, caches = whole_model_pass(case.model, case.dtype, arch, SAMPLES)
    assert len({len(later) for _, later in inputs["lm_head"]}) > 1, "the batch must be padded"

    act_scales = torch.load(case.run / "calibration/act_scales.pt", weights_only=True)
    assert act_scales.keys() == set(map(family.stored_name, inputs))
    for module, seen in inputs.items():
        peak = torch.cat([rows for pair in seen for rows in pair]).abs().amax(0)
        if sum(len(later) for _, later in seen) >= FEW_TOKENS:
            assert relative_error(act_scales[family.stored_name(module)], peak) < close

    for index in range(3):
        statistics = read_statistics(case.run, index)
        layout = arch.block(index)
        modules = {key: module for module, keys, _ in layout.stored_modules() for key in keys}
        sites = [
            (site, key, layout.consumers(site)[-1].keys[expert if site.per_expert else -1])
            for site in layout.sites
            for expert, key in enumerate(layout.site_keys(site))
        ]
        assert statistics.sites.keys() == {key for _, key, _ in sites}
        for site, key, consumer in sites:
            seen = inputs[f"{family.blocks}.{index}.{modules[consumer]}"]
            first, later = (torch.cat(rows).float() for rows in zip(*seen, strict=True))
            got = statistics.sites[key]
            assert got.tokens == pytest.approx(len(later), rel=close)
            if len(later) < FEW_TOKENS:  # such an expert is topped up
                continue
            assert relative_error(got.mean_square, later.square().mean(0)) < close
            assert relative_error(got.absmax, later.abs().amax(0)) < close
            if len(first):
                assert relative_error(got.first_absmax, first.abs().amax(0)) < close
            distances = torch.cdist(got.rows.double(), later.double()).amin(1)
            assert (distances <= 10 * close * got.rows.norm(dim=1)).all()
            if not site.per_expert:
                assert len(got.rows) == 256 and relative_error(got.first_rows, first[:8]) < close
        for got, kind in ((statistics.k_absmax, "keys"), (statistics.v_absmax, "values")):
            states = torch.cat([getattr(cache.layers[index], kind)[0] for cache in caches], 1)
            assert relative_error(got, states.abs().amax(1)) < close


def test_smoothing_alone_keeps_the_logits(case):
    folder = case.run / "exports/hf-float"
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {case.dtype}
    original, smoothed = models.load(case.model), models.load(folder)
    # By the median token, since rounding can tip a router for a few.
    errors = sorted(map(relative_error, smoothed(models.some_tokens()).logits[0], case.exact[0]))
    assert errors[len(errors) // 2] < case.tolerance(1e-5, 0.06)
    # No token may be much worse than the worst is when the model merely runs in its own type.
    # With experts, two more may be, where a router tips.
    own_type = models.load(case.model, case.dtype)(models.some_tokens()).logits
    noise = max(map(relative_error, own_type[0], case.exact[0]))
    tipped = 2 * bool(stored_result(case.run, "float").arch.experts)
    assert errors[case.tolerance(-1, -1 - tipped)] < case.tolerance(1e-4, 2 * noise)
    assert errors[-1] < 0.6
    pairs = zip(original.parameters(), smoothed.parameters(), strict=True)
    assert sum(not torch.equal(before, after) for before, after in pairs) >= 6


@pytest.mark.sampled("llama", "mixtral", "moe", "gemma3-", "phi3", "falcon-7b", "bloom", "gpt2")
def test_transformers_computes_what_eval_simulates(case):
    if case.name == "gpt2":
        assert "Conv1D" in distquant("export", case.run, "--to", "hf:fp8", status=2).err
        return
    # The errors within one sequence hang together, so it takes several to measure their size.
    tokens = models.some_tokens(6 * 48).view(6, 48)
    experts, exact = (
        stored_result(case.run, "float").arch.experts,
        models.load(case.model)(tokens).logits,
    )
    recipes = EXPERT_RECIPES if experts else RECIPES
    for recipe in case.tolerance(recipes, ("fp8-dynamic", "w8" if experts else "int8")):
        distquant(
            "export",
            case.run,
            "--to",
            f"hf:{recipe}",
            *small_groups(recipe),
            "--smooth",
            BUILT_IN[recipe].smooth,
        )
        ignored = ("experts.", "input_scale") if experts else None
        model = models.load(case.run / f"exports/hf-{recipe}", case.dtype, ignored)
        loaded = model(tokens).logits
        result = stored_result(case.run, recipe)
        assert_holds_rounded_weights(model, result, case)
        simulated = simulated_logits(result, tokens)
        error = relative_error(simulated, exact)
        assert 0 < error < RECIPES[recipe], recipe
        # By the median token, since a touchy model's few worst ones make up most of the error.
        theirs, ours = (
            median(map(relative_error, x.flatten(0, 1), exact.flatten(0, 1)))
            for x in (loaded, simulated)
        )
        assert 0.75 * ours < theirs < 1.33 * ours, recipe
        # Rounded inputs flip a code now and then. transformers' INT8 step is a little finer than
        # ours, and in bfloat16 every product rounds too, so there the errors are independent.
        allowed = {"w8": 1e-2, "w4": 1e-2, "int8": 1.5}.get(recipe, 0.7)
        assert relative_error(loaded, simulated) < case.tolerance(allowed, 1.5) * error, recipe


def assert_holds_rounded_weights(model, result, case):
    """What transformers decoded is the run's codes. Logits alone can't show that where the two
    sides' rounding errors are independent."""
    state = {n.replace("model.language_model.", "model."): t for n, t in model.state_dict().items()}
    for index, layout in enumerate(result.arch.layouts):
        block, prefix = result.block(index), f"{result.arch.family.blocks}.{index}."
        ours = layout.by_module(block.floats())
        for module, keys, linears in layout.stored_modules():
            codes = block.weights[keys[0]].values
            assert codes.itemsize == 1 and len(codes.float().unique()) > 10
            if not linears[0].experts:  # transformers stacks those
                theirs = state[f"{prefix}{module}.weight"]
                assert relative_error(theirs, ours[f"{module}.weight"]) < case.tolerance(1e-6, 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (
            "mixtral",
            ("--recipe", "fp8", "--smooth", "all", "--rounding", "gptq", "--keep-float", "auto:1"),
        ),
        ("qwen3_moe-mixed", ("--recipe", "w4", "--group-size", 32, "--keep-float", "auto:2")),
        ("gemma3", ("--recipe", "int8", "--kv-cache", "fp8")),
    ],
)
@pytest.mark.sampled("mixtral")
def test_several_workers_write_the_bytes_of_one(name, flags, tiny, data, jobs, warm, tmp_path):
    command = ("quantize", tiny(name, dtype=torch.bfloat16), *data, "--batch-size", 3, *flags)
    for workers in (1, 2):
        jobs.run(*command, "--workers", workers, "--out", tmp_path / f"run{workers}", **warm)
    assert_same_run(tmp_path / "run2", tmp_path / "run1")


@pytest.mark.parametrize("name", ["llama", "falcon-rw", "gpt2", "bloom", "mixtral"])
@pytest.mark.slow
def test_batch_size_changes_statistics_only_by_rounding(name, tiny, data, tmp_path):
    runs = [smooth_only(tiny(name), tmp_path / f"{n}", *data, "--batch-size", n) for n in (1, 5)]
    for position in range(4):
        unpadded, padded = (load_file(run / statistics_file(position)) for run in runs)
        torch.testing.assert_close(padded, unpadded, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["llama-biased-tied", "gemma2", "opt", "falcon-7b"])
def test_float16_with_a_fixed_alpha_stays_close(name, tiny, data, tmp_path):
    model = tiny(name, dtype=torch.float16)
    folder = smooth_only(model, tmp_path, *data, "--alpha", 0.8) / "exports/hf-float"
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {torch.float16}
    logits = [models.load(source)(models.some_tokens()).logits for source in (folder, model)]
    assert 0 < relative_error(*logits) < 8 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("length", [129, 200, 256])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gptj"])
def test_long_sequences_give_transformers_logits(name, length, tiny, tmp_path, monkeypatch):
    distquant("quantize", tiny(name), "--out", tmp_path, "--recipe", "float")
    tokens = models.some_tokens(length)
    expected = models.load(tiny(name))(tokens).logits
    for slow_mkl in (False, torch.backends.mkldnn.is_available()):  # Intel's kernels, and AMD's
        monkeypatch.setattr(kernels, "_SLOW_MKL", slow_mkl)
        assert relative_error(simulated_logits(stored_result(tmp_path), tokens), expected) < 1e-5
