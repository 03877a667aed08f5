"""`distquant eval RUN` gives the figures that transformers gives, for the result that is named."""

import json

import models
import pytest
import torch
from helpers import distquant, refusal
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "held-out.txt"
    path.write_text("\n".join(models.TEXTS[100:]))
    return ("--data", path, "--samples", 5, "--seq-len", 160)


@pytest.mark.parametrize("name", ["llama-biased-tied", "gptj", "falcon-rw"])
def test_figures_equal_those_from_transformers(name, tiny, held_out, tmp_path):
    distquant("quantize", tiny(name), "--out", tmp_path, "--recipe", "w8")
    scores = json.loads(distquant("eval", tmp_path, *held_out, "--batch-size", 2, "--json").out)
    ids = AutoTokenizer.from_pretrained(tiny(name))(held_out[1].read_text())["input_ids"]
    windows = torch.tensor(ids[: 5 * 160]).view(5, 160)
    want = models.load(tiny(name))(windows, labels=windows)
    got = models.load(tmp_path / "exports/hf-w8")(windows, labels=windows)
    log_p = want.logits.double().log_softmax(-1)
    log_q = got.logits.double().log_softmax(-1)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean()

    assert scores["float_perplexity"] == pytest.approx(float(want.loss.exp()), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(float(got.loss.exp()), rel=1e-5)
    assert scores["kl"] == pytest.approx(float(kl), rel=1e-2)
    agreement = float((log_p.argmax(-1) == log_q.argmax(-1)).double().mean())
    assert scores["top1_agreement"] == pytest.approx(agreement, abs=2e-3)


def test_an_unclear_choice_lists_the_results(tiny, data, held_out, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, *data, "--export", "hf", "--export", "hf:w8")
    message = refusal("eval", tmp_path, *held_out)
    assert "several results" in message and "fp8-" in message and "w8-" in message
    assert "no result `int8`" in refusal("eval", tmp_path, *held_out, "--recipe", "int8")
    assert "w8, on 5 windows" in distquant("eval", tmp_path, *held_out, "--recipe", "w8").out


def test_scoring_on_the_calibration_text_warns(tiny, data, held_out, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, *data)
    assert "calibration text" in distquant("eval", tmp_path, *data).err
    assert "calibration text" not in distquant("eval", tmp_path, *held_out).err


def test_the_npu_is_scored_for_prefill_and_for_decode(tiny, data, held_out, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, *data, "--export", "npz", "--smooth", "none")
    scores = json.loads(distquant("eval", tmp_path, *held_out, "--json").out)
    assert scores["kl"] > 1.5 * scores["decode"]["kl"] > 0
