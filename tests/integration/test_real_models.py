"""SmolLM2-135M and GPT-2, from the hub."""

import json
import subprocess
import sys
from pydoc_data.topics import topics

import models
import pytest
import torch
from helpers import (
    SHARED,
    SMOL,
    digests,
    distquant,
    distquant_process,
    needs_shared,
    relative_error,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import distquant as api

pytestmark = pytest.mark.slow

CNN = ("--data", SHARED / "data/cnn_dailymail.jsonl", "--samples", 32, "--dtype", "float32")
WIKITEXT = ("--data", SHARED / "data/wikitext2-test.txt", "--samples", 8)
KL_LIMITS = {"int8": 0.013, "int8-static": 0.066, "fp8": 0.029, "nvfp4": 0.21}
DOCS_KL_LIMITS = {"int8": 0.010, "int8-static": 0.045, "fp8": 0.038}  # a third over what they give


@pytest.fixture(scope="module")
def smol_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("smol")
    exports = [flag for recipe in KL_LIMITS for flag in ("--export", f"hf:{recipe}")]
    distquant("quantize", SMOL, "--out", run, *CNN, *exports)
    return run


@needs_shared
@pytest.mark.parametrize("recipe", KL_LIMITS)
def test_accuracy_as_transformers_runs_the_export(recipe, smol_run):
    command = [sys.executable, SHARED / "tools/score.py", SMOL, smol_run / f"exports/hf-{recipe}"]
    outside = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert outside["kl"] <= KL_LIMITS[recipe]
    if recipe in ("int8", "nvfp4"):
        ours = json.loads(distquant("eval", smol_run, "--recipe", recipe, *WIKITEXT, "--json").out)
    if recipe == "nvfp4":
        assert ours["kl"] == pytest.approx(outside["kl"], rel=0.05)
    if recipe == "int8":
        assert ours["float_perplexity"] == pytest.approx(outside["float_perplexity"], rel=1e-4)
        assert ours["perplexity"] == pytest.approx(outside["perplexity"], rel=0.01)


def test_accuracy_on_pythons_own_documentation(tmp_path):
    """Unlike the news text, this is in every clone. Its pages vary with Python's release."""
    pages = [text for _, text in sorted(topics.items()) if len(text) > 3000]
    scored = pages[::6]
    others = [page for page in pages if not any(page[200:400] in text for text in scored)]
    exports = [f"hf:{recipe}" for recipe in DOCS_KL_LIMITS]
    api.quantize(SMOL, out=tmp_path, data=others, samples=8, dtype="float32", export=exports)
    tokens = AutoTokenizer.from_pretrained(SMOL)("\n".join(scored), return_tensors="pt").input_ids
    windows = tokens[0, :1024].view(4, 256)
    want, found = models.load(SMOL)(windows).logits.log_softmax(-1).flatten(0, 1), {}
    for recipe in DOCS_KL_LIMITS:
        got = models.load(tmp_path / f"exports/hf-{recipe}")(windows).logits.flatten(0, 1)
        found[recipe] = float((want.exp() * (want - got.log_softmax(-1))).sum(-1).mean())
    assert all(limit / 4 < found[r] <= limit for r, limit in DOCS_KL_LIMITS.items()), found


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_statistics_equal_hooks_and_smoothing_keeps_the_logits(name, data, tmp_path):
    flags = ("--recipe", "float", "--smooth", "all", "--alpha", 0.8, "--dtype", "float32")
    distquant("quantize", name, "--out", tmp_path, *data, *flags)
    got = torch.load(tmp_path / "calibration/act_scales.pt")
    model, tokenizer, seen = models.load(name), AutoTokenizer.from_pretrained(name), {}
    for module in got:
        rows = seen.setdefault(module, [])
        hook = lambda _, args, rows=rows: rows.append(args[0][0].abs().amax(0))  # noqa: E731
        model.get_submodule(module).register_forward_pre_hook(hook)
    for text in models.TEXTS[:12]:
        tokens = torch.tensor([tokenizer(text)["input_ids"][:64]])
        logits = model(tokens).logits
    assert max(relative_error(got[m], torch.stack(rows).amax(0)) for m, rows in seen.items()) < 1e-3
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
    name, flags = "EleutherAI/pythia-70m", {"data": models.TEXTS, "samples": 16, "seq_len": 128}
    job = api.quantize(name, out=tmp_path, recipe="float", smooth="all", dtype="float32", **flags)
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokens = torch.tensor(
        [AutoTokenizer.from_pretrained(name)(" ".join(models.TEXTS[100:])).input_ids[:256]]
    )
    exact = original(tokens, labels=tokens)

    def kl(export):
        got, want = (
            each.log_softmax(-1)[0] for each in (models.load(export)(tokens).logits, exact.logits)
        )
        return float((want.exp() * (want - got)).sum(-1).mean())

    assert kl(job.exports[0]) < 1e-4
    smoothed = kl(api.export(tmp_path, to="hf:int8").exports[0])
    plain = kl(api.export(tmp_path, to="hf:int8", smooth="none", out=tmp_path / "plain").exports[0])
    assert smoothed < 0.8 * plain
    scores = api.evaluate(tmp_path, recipe="float", data=tokens.tolist(), samples=1, seq_len=256)
    assert scores.float_perplexity == pytest.approx(float(exact.loss.exp()), rel=1e-3)
