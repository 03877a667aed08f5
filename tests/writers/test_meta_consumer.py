"""The meta target in Meta's own llama-models, against transformers."""

import json
import os
import subprocess
import sys

import models
import pytest
import torch
from helpers import ROOT, SMOL, distquant, relative_error
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 128, "num_attention_heads": 32, "num_key_value_heads": 8}
SCALED = {
    "hidden_size": 256,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "rope_theta": 500000.0,
}
THIRDS = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 150, "vocab_size": 321}
FP8 = ("--recipe", "fp8-dynamic")
LLAMA2 = ("--meta-layout", "llama2")

# Each case is the model's settings, the numbers of shards and of processes, and further flags. A
# model has 8 heads and 2 KV heads unless its settings say otherwise.
CASES = {
    "whole": ({}, 1, 1, ()),
    "two": ({}, 2, 2, ()),
    "above-kv-heads": ({}, 4, 4, ()),
    "across-kv-heads": (THIRDS, 3, 3, ()),
    "32-8": (WIDE, 4, 4, ()),
    "32-8-merged-by-meta": (WIDE, 8, 1, ()),
    "tied": ({"tie_word_embeddings": True}, 2, 2, ()),
    "scaled-rope": (SCALED, 1, 1, ()),
    "llama2": ({"num_key_value_heads": 8}, 2, 2, LLAMA2),
    "llama2-above-kv-heads": ({}, 4, 4, LLAMA2),
    "smoothed": ({}, 2, 2, ("--smooth", "all")),
    "smoothed-bf16": ({}, 2, 2, ("--smooth", "all", "--dtype", "bfloat16")),
    "fp8": ({"num_hidden_layers": 4}, 1, 1, FP8),
    "fp8-sharded": ({"num_hidden_layers": 4}, 4, 4, FP8),
}
TOKENS = models.some_tokens(128)


@pytest.fixture(scope="module")
def work(tmp_path_factory, data):
    """A folder with each case's model, its export, and the logits that Meta's code gives."""
    work = tmp_path_factory.mktemp("llama")
    cases = {}
    for name, (settings, shards, processes, flags) in CASES.items():
        model = models.save_model("llama", work / name / "model", **settings)
        run = work / name / "run"
        export = ("--export", "meta", "--shards", shards)
        distquant("quantize", model, "--out", run, *export, *data, *flags)
        (folder,) = (run / "exports").iterdir()
        cases[name] = {
            "folder": str(folder),
            "processes": processes,
            "llama2": flags == LLAMA2,
            "fp8": flags == FP8,
        }
    distquant("convert", SMOL, "--to", "meta", "--shards", 3, "--out", work / "smol")
    cases["smol"] = {"folder": str(work / "smol"), "processes": 3, "llama2": False, "fp8": False}

    (work / "cases.json").write_text(json.dumps(cases))
    torch.save(TOKENS, work / "tokens.pt")
    command = [sys.executable, ROOT / "tests/support/oracles/llama_logits.py", work]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return work


def round_middle_feed_forward(model):
    """Round the weights that Meta's FP8 layout quantizes, with one scale for each row."""
    for block in model.model.layers[1:-1]:
        for weight in block.mlp.parameters():
            scale = weight.abs().amax(1, keepdim=True) / 448
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize("name", CASES)
def test_llama_models_gives_transformers_logits(name, work):
    model = models.load(work / name / "model")
    got = torch.load(work / f"{name}.pt")
    if "fp8" in name:
        assert relative_error(got, model(TOKENS).logits) > 5e-3
        round_middle_feed_forward(model)
    assert relative_error(got, model(TOKENS).logits) < (3e-2 if "bf16" in name else 2e-5)


def test_the_scaled_case_depends_on_its_scaling(work):
    unscaled = models.random_model("llama", **SCALED | {"rope_scaling": None})
    assert relative_error(torch.load(work / "scaled-rope.pt"), unscaled(TOKENS).logits) > 1e-3


@torch.no_grad()
def test_a_real_model_in_three_processes(work):
    expected = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(TOKENS).logits
    assert relative_error(torch.load(work / "smol.pt"), expected) < 1e-4
