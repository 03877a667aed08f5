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
    flags = ["--recipe", "float", "--smooth", "all", "--alpha", 0.5, *data]
    if name not in ("gpt2", *TRACED):
        flags += ["--kv-cache", "fp8"]
    return [str(word) for word in ("quantize", model, "--out", out, *flags)]


def ranges(run, block):
    statistics = read_statistics(run, block)
    site_ranges = {name: site.absmax for name, site in statistics.sites.items()}
    return {"k": statistics.k_absmax, "v": statistics.v_absmax, **site_ranges}


def assert_same_export(old_run, new_run):
    old, new = (load_file(run / "exports/hf-float/model.safetensors") for run in (old_run, new_run))
    torch.testing.assert_close(old, new, rtol=1e-3, atol=1e-5)


@pytest.fixture(scope="module")
def old_runs(tiny, data, tmp_path_factory):
    """Make a run of each family under the oldest transformers, all in one process."""
    folder = tmp_path_factory.mktemp("oldest")
    oldest = re.search(r'"transformers>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    commands = [
        command(name, tiny(name), folder / name, data) for name in (*models.CONFIGS, *TRACED)
    ]
    arguments = [vllm_python(), "-c", PROGRAM, f"{oldest}.", json.dumps(commands)]
    subprocess.run(arguments, cwd=ROOT, env=os.environ | SETTINGS, check=True, timeout=900)
    return folder


@pytest.mark.parametrize("name", models.CONFIGS)
def test_it_finds_the_same_ranges_and_exports_the_same_model(name, old_runs, tiny, data, tmp_path):
    distquant(*command(name, tiny(name), tmp_path, data))
    old_run = old_runs / name
    for block in range(3):
        old_ranges = ranges(old_run, block)
        assert old_ranges["k"].min() > 0
        assert old_ranges["v"].min() > 0
        torch.testing.assert_close(old_ranges, ranges(tmp_path, block), rtol=1e-3, atol=1e-5)

    assert_same_export(old_run, tmp_path)
    config = "exports/hf-float/config.json"
    assert json.loads((old_run / config).read_text()) == json.loads((tmp_path / config).read_text())


@pytest.mark.parametrize("name", TRACED)
def test_it_traces_the_same_layout(name, old_runs, tiny, data, tmp_path):
    distquant(*command(name, tiny(name), tmp_path, data))
    assert read_run(old_runs / name).layout == read_run(tmp_path).layout
    assert_same_export(old_runs / name, tmp_path)
