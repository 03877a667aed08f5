"""Every family that has a table, against transformers' own pass over the whole model."""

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
IN_16_BITS = ("llama", "gpt2", "gemma3", "mixtral", "qwen3_moe-mixed", "falcon-40b")
QUICK = (
    ("llama", "bfloat16"),
    ("gpt2", "float32"),
    ("llama-biased-tied", "float32"),
    ("qwen3_moe-mixed", "float32"),
)
# Each recipe may move the median token's logits this much. Random models are far touchier than
# trained ones.
ERROR_LIMITS = {
    "fp8": 0.2,
    "fp8-dynamic": 0.2,
    "int8": 0.06,
    "int8-static": 0.14,
    "w8": 0.045,
    "w4": 0.4,
}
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
    run: Path  # It is calibrated, and has a smoothed float export.

    def tolerance(self, float32, bfloat16):
        return float32 if self.dtype == torch.float32 else bfloat16

    @functools.cached_property
    def arch(self):
        return stored_result(self.run, "float").arch


def every_case():
    """Yield each family in float32, and a few of different makes in bfloat16."""
    pairs = [(name, "float32") for name in models.CONFIGS]
    pairs += [(name, "bfloat16") for name in IN_16_BITS]
    for pair in pairs:
        yield pytest.param(pair, marks=() if pair in QUICK else pytest.mark.slow)


@pytest.fixture(scope="module", params=every_case(), ids="-".join)
def case(request, tiny, data, tmp_path_factory):
    name, dtype_name = request.param
    dtype = getattr(torch, dtype_name)
    flags = [*data, "--samples", SAMPLES]
    if dtype == torch.float32:
        model = tiny(name)
    else:
        model = tiny(name, dtype=dtype)
        flags += ["--batch-size", 1]  # Padding changes the rounding enough to tip a router.
    run = smooth_only(model, tmp_path_factory.mktemp(name), *flags)
    return Case(name, dtype, model, run)


def test_statistics_equal_those_of_hooks(case):
    family = case.arch.family
    tolerance = case.tolerance(1e-4, 2e-2)
    inputs, caches = whole_model_pass(case.model, case.dtype, case.arch, SAMPLES)
    assert len({len(later) for _, later in inputs["lm_head"]}) > 1, "the batch must be padded"

    act_scales = torch.load(case.run / "calibration/act_scales.pt", weights_only=True)
    assert act_scales.keys() == set(map(family.stored_name, inputs))
    for module, texts in inputs.items():
        first, later = first_and_later_rows(texts)
        if len(later) >= FEW_TOKENS:
            peak = torch.cat([first, later]).abs().amax(0)
            assert relative_error(act_scales[family.stored_name(module)], peak) < tolerance

    for index, layout in enumerate(case.arch.layouts):
        statistics = read_statistics(case.run, index)
        sites = list(sites_with_a_consumer(layout))
        assert statistics.sites.keys() == {key for _, key, _ in sites}
        for site, key, module in sites:
            first, later = first_and_later_rows(inputs[f"{family.blocks}.{index}.{module}"])
            assert_describes_rows(statistics.sites[key], site, first, later, tolerance)
        for absmax, kind in ((statistics.k_absmax, "keys"), (statistics.v_absmax, "values")):
            cached = torch.cat([getattr(cache.layers[index], kind)[0] for cache in caches], 1)
            assert relative_error(absmax, cached.abs().amax(1)) < tolerance


def first_and_later_rows(texts):
    """Join a module's inputs over all texts, keeping those of first tokens apart."""
    first = torch.cat([first for first, _ in texts])
    later = torch.cat([later for _, later in texts])
    return first.float(), later.float()


def sites_with_a_consumer(layout):
    """Yield each site with the key of its statistics, and a module that takes that input."""
    module_by_key = {}
    for module, keys, _ in layout.stored_modules():
        module_by_key.update(dict.fromkeys(keys, module))
    for site in layout.sites:
        consumer = layout.consumers(site)[-1]
        for expert, key in enumerate(layout.site_keys(site)):
            yield site, key, module_by_key[consumer.keys[expert if site.per_expert else -1]]


def assert_describes_rows(statistics, site, first, later, tolerance):
    assert statistics.tokens == pytest.approx(len(later), rel=tolerance)
    if len(later) < FEW_TOKENS:  # Such an expert is also run on tokens that weren't routed to it.
        return
    assert relative_error(statistics.mean_square, later.square().mean(0)) < tolerance
    assert relative_error(statistics.absmax, later.abs().amax(0)) < tolerance
    if len(first):
        assert relative_error(statistics.first_absmax, first.abs().amax(0)) < tolerance

    distances = torch.cdist(statistics.rows.double(), later.double()).amin(1)
    assert (distances <= 10 * tolerance * statistics.rows.norm(dim=1)).all()
    if not site.per_expert:
        assert len(statistics.rows) == 256
        assert relative_error(statistics.first_rows, first[:8]) < tolerance


def token_errors(logits, exact):
    """Return each token's relative error, the smallest first."""
    return sorted(map(relative_error, logits.flatten(0, 1), exact.flatten(0, 1)))


def test_smoothing_alone_keeps_the_logits(case):
    folder = case.run / "exports/hf-float"
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {case.dtype}
    tokens = models.some_tokens()
    original = models.load(case.model)
    smoothed = models.load(folder)
    exact = original(tokens).logits

    # The median token is judged first, since rounding can tip a router for a few.
    errors = token_errors(smoothed(tokens).logits, exact)
    assert errors[len(errors) // 2] < case.tolerance(1e-5, 0.06)
    if case.dtype == torch.float32:
        assert errors[-1] < 1e-4
    else:
        # No token may be much worse than the worst is when the model merely runs in 16 bits. With
        # experts two may be, where a router tips.
        noise = token_errors(models.load(case.model, case.dtype)(tokens).logits, exact)[-1]
        tipped_tokens = 2 if case.arch.experts else 0
        assert errors[-1 - tipped_tokens] < 2 * noise
        assert errors[-1] < 0.6

    pairs = zip(original.parameters(), smoothed.parameters(), strict=True)
    assert sum(not torch.equal(before, after) for before, after in pairs) >= 6


def test_transformers_computes_what_eval_simulates(case):
    if case.name == "gpt2":
        assert "Conv1D" in distquant("export", case.run, "--to", "hf:fp8", status=2).err
        return
    if case.dtype == torch.float32:
        recipes = EXPERT_RECIPES if case.arch.experts else tuple(ERROR_LIMITS)
    else:
        recipes = ("fp8-dynamic", "w8" if case.arch.experts else "int8")
    ignored = ("experts.", "input_scale") if case.arch.experts else None
    # The errors within one sequence hang together, so it takes several to measure their size.
    tokens = models.some_tokens(6 * 48).view(6, 48)
    exact = models.load(case.model)(tokens).logits

    for recipe in recipes:
        flags = (
            *small_groups(recipe),
            "--smooth",
            BUILT_IN[recipe].smooth,
            "--rounding",
            "nearest",
        )
        distquant("export", case.run, "--to", f"hf:{recipe}", *flags)
        model = models.load(case.run / f"exports/hf-{recipe}", case.dtype, ignored)
        loaded = model(tokens).logits
        result = stored_result(case.run, recipe)
        assert_holds_rounded_weights(model, result, case.tolerance(1e-6, 4e-3))

        simulated = simulated_logits(result, tokens)
        error = relative_error(simulated, exact)
        # Medians are compared, since a touchy model's few worst tokens make up most of its error.
        loaded_median = median(token_errors(loaded, exact))
        simulated_median = median(token_errors(simulated, exact))
        assert 0 < simulated_median < ERROR_LIMITS[recipe], recipe
        assert 0.75 * simulated_median < loaded_median < 1.33 * simulated_median, recipe
        # Rounded inputs flip a code now and then. transformers' INT8 step is a little finer than
        # ours, and in bfloat16 every product rounds too, so there the errors are independent.
        allowed = {"w8": 1e-2, "w4": 1e-2, "int8": 1.5}.get(recipe, 0.7)
        assert relative_error(loaded, simulated) < case.tolerance(allowed, 1.5) * error, recipe


def assert_holds_rounded_weights(model, result, tolerance):
    """Check that the weights which transformers decoded are the run's rounded ones.

    Logits alone can't show that, where the two sides' rounding errors are independent.
    """
    state = {n.replace("model.language_model.", "model."): t for n, t in model.state_dict().items()}
    for index, layout in enumerate(result.arch.layouts):
        block = result.block(index)
        rounded = layout.by_module(block.floats())
        for module, keys, linears in layout.stored_modules():
            codes = block.weights[keys[0]].values
            assert codes.itemsize == 1
            assert len(codes.float().unique()) > 10
            if not linears[0].experts:  # transformers stacks those.
                decoded = state[f"{result.arch.family.blocks}.{index}.{module}.weight"]
                assert relative_error(decoded, rounded[f"{module}.weight"]) < tolerance


@pytest.mark.slow
def test_several_workers_write_the_bytes_of_one(tiny, data, jobs, warm, tmp_path):
    model = tiny("mixtral", dtype=torch.bfloat16)
    flags = ("--recipe", "fp8", "--smooth", "all", "--rounding", "gptq", "--keep-float", "auto:1")
    command = ("quantize", model, *data, "--batch-size", 3, *flags)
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
    smoothed = models.load(folder)(models.some_tokens()).logits
    exact = models.load(model)(models.some_tokens()).logits
    assert 0 < relative_error(smoothed, exact) < 8 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("length", [129, 200, 256])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gptj"])
def test_long_sequences_give_transformers_logits(name, length, tiny, tmp_path, monkeypatch):
    distquant("quantize", tiny(name), "--out", tmp_path, "--recipe", "float")
    tokens = models.some_tokens(length)
    expected = models.load(tiny(name))(tokens).logits
    for slow_mkl in (False, torch.backends.mkldnn.is_available()):  # Intel's route, and AMD's
        monkeypatch.setattr(kernels, "_SLOW_MKL", slow_mkl)
        assert relative_error(simulated_logits(stored_result(tmp_path), tokens), expected) < 1e-5
