"""A score, a size and a name are those of the model and of its export."""

import json
import math
import re
from pathlib import Path

import models
import pytest
import torch
from helpers import distquant

import distquant as api
from distquant import InputFormat, WeightFormat
from distquant.base.files import folder_bytes
from distquant.model.families import FAMILIES
from distquant.quant.plan import RECIPES
from distquant.quant.rounding import round_input

SMALL = {"data": models.TEXTS, "samples": 4, "seq_len": 48}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_float_perplexity_has_the_models_own_logit_scale(tiny, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", None)
    api.register_family("granite", like="llama")
    folder = tiny(model_type="granite", logits_scaling=8.0)
    tokens = models.some_tokens()
    api.quantize(folder, out="run", recipe="w8")
    scores = api.evaluate("run", data=tokens.tolist(), samples=1, seq_len=48)
    with pytest.raises(api.UserError, match="can't score windows of 300"):
        api.evaluate("run", data=models.TEXTS, seq_len=300)
    loss = models.load(folder)(tokens, labels=tokens).loss
    assert scores.float_perplexity == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.parametrize("number", ["fp8", "int4"])
def test_one_scale_a_call_rounds_to_the_number_that_was_asked(number):
    inputs = torch.randn(1, 5, 32)
    as_one_token = round_input(inputs.view(1, -1), InputFormat(number, "token"), None)
    assert torch.equal(
        round_input(inputs, InputFormat(number, "call"), None).view(1, -1), as_one_token
    )


def test_a_shared_system_prompt_is_not_the_calibration_text(tiny):
    rows = [
        f"{models.TEXTS[0][:120]} The {text[:150]}" for text in models.TEXTS[1:] if len(text) > 150
    ]
    for name, part in (("seen", rows[:8]), ("new", rows[20:28])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in part))
    distquant("quantize", tiny(), "--out", "run", "--data", "seen.jsonl", "--seq-len", 256)
    command = ("eval", "run", "--samples", 2, "--data")
    assert "calibration text" in distquant(*command, "seen.jsonl").err
    assert "calibration text" not in distquant(*command, "new.jsonl").err


def test_the_size_and_the_name_are_the_exports(tiny):
    output = api.quantize(tiny("llama-biased-tied"), out="run", export="npz", smooth="none")
    scores = api.evaluate("run", recipe="npz:int8-npu", **SMALL)
    size = folder_bytes(output.exports[0].rename("moved"))
    assert scores.size_bytes == size
    estimate = api.evaluate("run", **SMALL).size_bytes
    assert estimate == pytest.approx(size, rel=0.15)
    distquant("report", "run")
    names = re.findall(r"int8-npu-\w{8}", Path("run/report.html").read_text())
    assert set(names) == {scores.result}


def test_the_best_trial_is_one_that_the_target_takes_and_that_fits(tiny, monkeypatch):
    monkeypatch.setitem(RECIPES, "mine", None)
    api.register_recipe("mine", weights=WeightFormat("int8", "group", 16))
    config = SMALL | {"model": tiny(), "grid": {"recipe": ["mine", "w8", "w4"]}, "eval": SMALL}
    mine, w8, _ = api.sweep(config, out="sweep", group_size=32)
    del RECIPES["mine"]
    (best,) = api.export("sweep", trial="best").exports
    assert mine["kl"] < w8["kl"] and w8["trial"] in best.name
    limit = folder_bytes(best) - 1
    assert w8["size_bytes"] <= limit  # The estimate alone would let it through.
    for flags in ({"out": "smaller"}, {}):
        (smaller,) = api.export("sweep", trial="best", max_size=limit, **flags).exports
        assert "w4" in json.loads((smaller / "distquant.json").read_text())["plan"]["recipe"]
        assert folder_bytes(smaller) <= limit
