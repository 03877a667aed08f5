"""distquant on the oldest transformers that it accepts, in one environment with vLLM."""

import json
import os
import re
import subprocess

import models
import pytest
import torch
from helpers import ROOT, distquant, read_statistics
from safetensors.torch import load_file
from vllm_environment import SETTINGS, vllm_python

from distquant.store.run import read_run

pytestmark = [pytest.mark.slow, pytest.mark.needs("vllm")]

TRACED = ("qwen3_5_moe", "deepseek_v4", "gemma4", "gpt_oss")
PROGRAM = """
import json, sys, transformers
from distquant import cli
assert transformers.__version__.startswith(sys.argv[1]), transformers.__version__
sys.exit(max(map(cli.main, json.loads(sys.argv[2]))))
"""


def command(name, model, out, data):
    cache = () if name in ("gpt2", *TRACED) else ("--kv-cache", "fp8")
    flags = ("--recipe", "float", "--smooth", "all", "--alpha", 0.5, *cache, *data)
    return [str(word) for word in ("quantize", model, "--out", out, *flags)]


@pytest.fixture(scope="module")
def old_runs(tiny, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oldest")
    oldest = re.search(r'"transformers>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    commands = [
        command(name, tiny(name), folder / name, data) for name in (*models.CONFIGS, *TRACED)
    ]
    arguments = [vllm_python(), "-c", PROGRAM, f"{oldest}.", json.dumps(commands)]
    subprocess.run(arguments, cwd=ROOT, env=os.environ | SETTINGS, check=True, timeout=900)
    return folder


@pytest.mark.parametrize("name", models.CONFIGS)
@pytest.mark.sampled("llama", "mixtral", "moe", "gemma3", "gpt2", "falcon-7b")
def test_it_finds_the_same_ranges_and_exports_the_same_model(name, old_runs, tiny, data, tmp_path):
    distquant(*command(name, tiny(name), tmp_path, data))
    runs = (old_runs / name, tmp_path)
    for block in range(3):
        old, new = (read_statistics(run, block) for run in runs)
        assert old.k_absmax.min() > 0 and old.v_absmax.min() > 0
        ranges = [
            {"k": each.k_absmax, "v": each.v_absmax} | {n: s.absmax for n, s in each.sites.items()}
            for each in (old, new)
        ]
        torch.testing.assert_close(*ranges, rtol=1e-3, atol=1e-5)
    tensors = [load_file(run / "exports/hf-float/model.safetensors") for run in runs]
    torch.testing.assert_close(*tensors, rtol=1e-3, atol=1e-5)
    configs = [json.loads((run / "exports/hf-float/config.json").read_text()) for run in runs]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("name", TRACED)
def test_it_traces_the_same_layout(name, old_runs, tiny, data, tmp_path):
    distquant(*command(name, tiny(name), tmp_path, data))
    runs = (old_runs / name, tmp_path)
    assert read_run(runs[0]).layout == read_run(runs[1]).layout
    tensors = [load_file(run / "exports/hf-float/model.safetensors") for run in runs]
    torch.testing.assert_close(*tensors, rtol=1e-3, atol=1e-5)
