"""SmolLM2-135M, GPT-2 and Pythia, from the hub."""

from pydoc_data.topics import topics

import models
import pytest
import torch
from helpers import SMOL, digests, distquant, distquant_process, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer

import distquant as api
from distquant.quant.plan import BUILT_IN

pytestmark = pytest.mark.slow

# Each recipe runs with its default rounding, and its limit is about a third over the KL that it
# gives. The text is Python's own documentation, which every clone has.
KL_LIMITS = {
    "fp8": 0.04,
    "fp8-dynamic": 0.031,
    "mxfp8": 0.04,
    "int8": 0.0105,
    "int8-static": 0.053,
    "w8": 0.01,
    "w6": 0.011,
    "w5": 0.043,
    "w4": 0.054,
    "w3": 0.22,
    "w2": 1.7,
    "nvfp4": 0.16,
    "nvfp4-weights": 0.037,
    "mxfp4": 0.5,
    "mxfp4-weights": 0.09,
}
# Groups of 128 fit only SmolLM2's `down_proj`, so these recipes quantize that layer alone.
DOWN_ONLY_KL_LIMITS = {"fp8-block": 0.0105, "w4a8": 0.031}
# transformers can't load these targets, so `eval` scores their files.
OTHER_TARGETS_KL_LIMITS = {"npz:int8-npu": 0.66, "ryzen-ai:w4": 0.07}
# llama.cpp's types of 256 weights fit only `down_proj` here. Other layers get their fallbacks.
GGUF_KL_LIMITS = {
    "q8_0": 0.004,
    "q6_k": 0.0019,
    "q5_k_m": 0.012,
    "q4_k_m": 0.012,
    "q4_0": 0.039,
    "iq4_nl": 0.031,
    "iq4_xs": 0.031,
    "q3_k_m": 0.03,
    "q2_k": 0.059,
}
WINDOW_TOKENS = 256

PAGES = [text for _, text in sorted(topics.items()) if len(text) > 3000]
TEST_PAGES = PAGES[::6]
# Some pages repeat parts of others.
CALIBRATION_PAGES = [
    page for page in PAGES if not any(page[200:400] in test_page for test_page in TEST_PAGES)
]


@pytest.fixture(scope="module")
def smol_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("smol")
    exports = [f"hf:{recipe}" for recipe in KL_LIMITS] + list(OTHER_TARGETS_KL_LIMITS)
    exports += [f"gguf:{recipe}" for recipe in GGUF_KL_LIMITS]
    text = {"data": CALIBRATION_PAGES, "samples": 8, "seq_len": WINDOW_TOKENS}
    api.quantize(SMOL, out=run, dtype="float32", export=exports, **text)
    return run


@pytest.fixture(scope="module")
def windows():
    tokens = AutoTokenizer.from_pretrained(SMOL)("\n".join(TEST_PAGES)).input_ids
    return torch.tensor(tokens[: 4 * WINDOW_TOKENS]).view(4, WINDOW_TOKENS)


@pytest.fixture(scope="module")
def kl_in_transformers(windows):
    """Return a function that gives an export's KL from the float model, by transformers alone."""
    expected = models.load(SMOL)(windows).logits.log_softmax(-1)

    def kl(export):
        predicted = models.load_in_float32(export)(windows).logits.log_softmax(-1)
        return float((expected.exp() * (expected - predicted)).sum(-1).mean())

    return kl


def kl_by_eval(run, export, windows):
    text = {"data": windows.tolist(), "samples": len(windows), "seq_len": WINDOW_TOKENS}
    return api.evaluate(run, recipe=export, **text).kl


def assert_within(kl, limit):
    """A KL far below its limit would mean that the consumer ran some layers unquantized."""
    assert limit / 3 < kl <= limit


def test_every_recipe_has_a_limit():
    other_targets = {export.partition(":")[2] for export in OTHER_TARGETS_KL_LIMITS}
    limited = {*KL_LIMITS, *DOWN_ONLY_KL_LIMITS, *GGUF_KL_LIMITS, *other_targets}
    assert limited == BUILT_IN.keys() - {"float"}


@pytest.mark.parametrize("recipe", KL_LIMITS)
def test_a_recipes_kl_in_transformers(recipe, smol_run, kl_in_transformers):
    assert_within(kl_in_transformers(smol_run / f"exports/hf-{recipe}"), KL_LIMITS[recipe])


@pytest.mark.parametrize("recipe", DOWN_ONLY_KL_LIMITS)
def test_the_kl_of_a_recipe_with_wide_groups(recipe, smol_run, kl_in_transformers):
    narrow_layers = ["self_attn", "gate_proj"]
    (export,) = api.export(smol_run, to=f"hf:{recipe}", keep_float=narrow_layers).exports
    assert_within(kl_in_transformers(export), DOWN_ONLY_KL_LIMITS[recipe])


@pytest.mark.parametrize("export", OTHER_TARGETS_KL_LIMITS)
def test_another_targets_kl(export, smol_run, windows):
    kl = kl_by_eval(smol_run, export.replace(":", "-"), windows)
    assert_within(kl, OTHER_TARGETS_KL_LIMITS[export])


@pytest.mark.parametrize("recipe", GGUF_KL_LIMITS)
def test_a_gguf_recipes_kl(recipe, smol_run, windows):
    assert_within(kl_by_eval(smol_run, f"gguf-{recipe}", windows), GGUF_KL_LIMITS[recipe])


@pytest.mark.parametrize("recipe", ["w4", "nvfp4-weights", "nvfp4"])
def test_eval_agrees_with_transformers(recipe, smol_run, windows, kl_in_transformers):
    expected = kl_in_transformers(smol_run / f"exports/hf-{recipe}")
    # With 4-bit inputs, a sum in another order tips some codes, and later layers follow. On so few
    # tokens, transformers' own KL then ranges from 0.113 to 0.124 as its input is nudged by 0.01%.
    # It also decodes FP4 weights to bfloat16, which `eval` doesn't.
    tolerance = {"w4": 0.01, "nvfp4-weights": 0.02, "nvfp4": 0.15}[recipe]
    assert kl_by_eval(smol_run, f"hf-{recipe}", windows) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_statistics_equal_hooks_and_smoothing_keeps_the_logits(name, data, tmp_path):
    flags = ("--recipe", "float", "--smooth", "all", "--alpha", 0.8, "--dtype", "float32")
    distquant("quantize", name, "--out", tmp_path, *data, *flags)
    stored_maxima = torch.load(tmp_path / "calibration/act_scales.pt")

    model = models.load(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    maxima_by_text = {module: [] for module in stored_maxima}
    for module, maxima in maxima_by_text.items():
        model.get_submodule(module).register_forward_pre_hook(
            lambda _, args, maxima=maxima: maxima.append(args[0][0].abs().amax(0))
        )
    for text in models.TEXTS[:12]:
        tokens = torch.tensor([tokenizer(text)["input_ids"][:64]])
        logits = model(tokens).logits

    for module, maxima in maxima_by_text.items():
        assert relative_error(stored_maxima[module], torch.stack(maxima).amax(0)) < 1e-3
    smoothed = models.load(tmp_path / "exports/hf-float")
    assert relative_error(smoothed(tokens).logits, logits) < 1e-4


def test_the_same_bytes_for_one_and_three_workers(data, tmp_path):
    flags = ("--recipe", "int8-static", "--kv-cache", "fp8", "--batch-size", 3)
    for workers in (1, 3):
        place = ("--out", tmp_path / str(workers), "--workers", workers)
        distquant_process("quantize", SMOL, *place, *data, *flags, "--dtype", "float32")
    assert digests(tmp_path / "3/exports") == digests(tmp_path / "1/exports")


def test_a_real_traced_family(tmp_path):
    """Pythia's checkpoint has old buffers and another name for its head, and a fused `v`."""
    name = "EleutherAI/pythia-70m"
    text = {"data": models.TEXTS, "samples": 16, "seq_len": 128}
    job = api.quantize(name, out=tmp_path, recipe="float", smooth="all", dtype="float32", **text)

    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    token_ids = AutoTokenizer.from_pretrained(name)(" ".join(models.TEXTS[100:])).input_ids
    tokens = torch.tensor([token_ids[:256]])
    exact = original(tokens, labels=tokens)
    expected = exact.logits.log_softmax(-1)

    def kl(export):
        predicted = models.load(export)(tokens).logits.log_softmax(-1)
        return float((expected.exp() * (expected - predicted)).sum(-1).mean())

    assert kl(job.exports[0]) < 1e-4
    smoothed = api.export(tmp_path, to="hf:int8").exports[0]
    plain = api.export(tmp_path, to="hf:int8", smooth="none", out=tmp_path / "plain").exports[0]
    assert kl(smoothed) < 0.8 * kl(plain)
    scores = api.evaluate(tmp_path, recipe="float", data=tokens.tolist(), samples=1, seq_len=256)
    assert scores.float_perplexity == pytest.approx(float(exact.loss.exp()), rel=1e-3)
