"""GPTQ and AWQ folders that real tools wrote get the KL that those tools' own loaders give."""

import json
import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import models
import pytest
import torch
from environments import python_of
from helpers import ROOT, distquant
from safetensors.torch import load_file

from distquant.config import EvalText
from distquant.evaluation.texts import read_text
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source

pytestmark = pytest.mark.slow

ORACLE = ROOT / "tests/support/oracles/gptq_folders.py"
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GPTQMODEL_DISABLE_PACK_EXT": "1",  # That extension takes half a minute to compile.
    "GPTQMODEL_CPU_WORKERS": "2",  # It fails with fewer, and would take only one on two cores.
}
SIZES = {
    "llama": models.TILED,
    "qwen3_moe": {"hidden_size": 128, "moe_intermediate_size": 128},
    "gpt2": {"hidden_size": 128},
}
RULES = {
    r"-:.*\.o_proj": {},
    r"+:.*\.gate_proj": {"bits": 8, "group_size": -1},
    r"+:.*\.up_proj": {"bits": 3, "group_size": 64},
    r".*\.down_proj": {"bits": 2},
}
REORDERED = {"desc_act": True, "sym": False}
LAYERS = {
    "down_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.self_attn.o_proj": {"bits": 16},
}
# Each folder has a tool, a family, and its settings where they differ from 4 bits in groups of 32.
FOLDERS = {
    "gptq": ("GPTQModel", "llama", REORDERED),
    "gptq-mix": ("GPTQModel", "llama", REORDERED | {"dynamic": RULES}),
    "gptq-v2-head": ("GPTQModel", "llama", {"format": "gptq_v2", "sym": False, "lm_head": True}),
    "gptq-experts": ("GPTQModel", "qwen3_moe", REORDERED),
    "gptq-conv1d": ("GPTQModel", "gpt2", {}),
    "awq": ("GPTQModel", "llama", {"method": "awq", "format": "gemm", "sym": False}),
    "auto-gptq": ("AutoRound", "llama", {"format": "auto_gptq"}),
    "auto-awq": ("AutoRound", "llama", {"format": "auto_awq", "sym": False}),
    "auto-round-mix": ("AutoRound", "llama", {"format": "auto_round", "layer_config": LAYERS}),
    "auto-round-2-bits": ("AutoRound", "llama", {"format": "auto_round", "bits": 2, "sym": False}),
}


@pytest.fixture(scope="module")
def float_model(tiny):
    return lambda family: tiny(family, dtype=torch.float16, num_hidden_layers=1, **SIZES[family])


@pytest.fixture(scope="module")
def tokens(float_model, text_file):
    options = EvalText(data=str(text_file), samples=6, seq_len=64)
    return read_text(options, open_source(locate(str(float_model("llama")))), False).windows


@pytest.fixture(scope="module")
def written(float_model, tokens, tmp_path_factory):
    """Return a folder that holds each of `FOLDERS`, and the logits that its own loader gave."""
    out = tmp_path_factory.mktemp("theirs")
    jobs = []
    for name, (tool, family, changes) in FOLDERS.items():
        settings = {"bits": 4, "group_size": 32} | changes
        model = float_model(family)
        jobs.append({"tool": tool, "model": model, "folder": out / name, "settings": settings})
    calibration = models.some_tokens(512).view(8, 64).tolist()
    request = {"calibration": calibration, "tokens": tokens, "folders": jobs}
    (out / "jobs.json").write_text(json.dumps(request, default=str))

    with patch.dict(os.environ, PIP_NO_DEPS="1"):
        python = python_of("gptqmodel")
    command = [python, ORACLE, Path(torch.__file__).parents[1], out / "jobs.json"]
    env = os.environ | VARIABLES
    done = subprocess.run(command, cwd=out, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return out


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_scores_as_in_its_own_loader(name, written, float_model, tokens, text_file):
    reference = float_model(FOLDERS[name][1])
    exact = models.load(reference)(torch.tensor(tokens)).logits.log_softmax(-1)
    quantized = torch.load(written / f"{name}.pt").log_softmax(-1)
    their_kl = float((exact.exp() * (exact - quantized)).sum(-1).mean())

    text = ("--data", text_file, "--samples", 6, "--seq-len", 64)
    output = distquant("eval", written / name, "--reference", reference, *text, "--json")
    (row,) = json.loads(output.out)["folders"]
    assert their_kl > 1e-3
    assert row["kl"] == pytest.approx(their_kl, rel=0.02)


def test_the_tools_wrote_what_these_tests_are_meant_to_cover(written):
    tensors = load_file(written / "gptq-mix/model.safetensors")
    block = "model.layers.0"
    groups = tensors[f"{block}.self_attn.q_proj.g_idx"]
    assert not torch.equal(groups, groups.sort().values)
    assert len(tensors[f"{block}.self_attn.q_proj.qzeros"].unique()) > 1
    assert f"{block}.self_attn.o_proj.weight" in tensors
    words = [len(tensors[f"{block}.mlp.{role}_proj.qweight"]) for role in ("gate", "up", "down")]
    assert words == [128 * 8 // 32, 128 * 3 // 32, 256 * 2 // 32]
    assert "lm_head.qweight" in load_file(written / "gptq-v2-head/model.safetensors")
