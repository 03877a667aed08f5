"""--dry-run, and the same checks at the start of a real run."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from helpers import distquant, refusal, stored_result

from distquant.store.result import export_bytes, result_bytes

LLAMA_405B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 126,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}


def test_a_dry_run_needs_only_the_config_of_405b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    command = ("quantize", tmp_path, "--out", tmp_path / "run", "--dry-run", "--workers", 16)
    report = distquant(*command).out
    assert "126 blocks, 811.7 GB in bfloat16" in report and "16, with up to 8 blocks each" in report
    assert re.search(r"Export hf-fp8: +possible, about 410\.1 GB", report)
    assert re.search(r"Object store: +17\.2 GB", report)
    assert 6.4 < float(re.search(r"Device memory: +([\d.]+) GB", report)[1]) < 40

    report = distquant(
        *command, "--export", "hf", "--export", "tensorrt-llm", "--tp", 3, status=2
    ).out
    assert re.search(r"hf-fp8: +possible", report) and re.search(
        r"tensorrt-llm: +impossible", report
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["float", "int8", "fp8"])
def test_disk_estimates_are_close(recipe, tiny, data, tmp_path):
    distquant("quantize", tiny(hidden_size=256), "--out", tmp_path, "--recipe", recipe, *data)
    result = stored_result(tmp_path)
    for estimate, folder in ((result_bytes, "results"), (export_bytes, "exports")):
        size = sum(path.stat().st_size for path in (tmp_path / folder).rglob("*.safetensors"))
        assert estimate(result.source, result.plan) == pytest.approx(size, rel=0.06, abs=1000)


def test_too_little_disk_is_refused_first(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "1.0 kB free" in refusal("quantize", tiny(), "--out", tmp_path, *data)


def test_too_small_an_allocation_is_refused_first(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert "of host memory, and has 104.9 MB" in refusal(
        "quantize", tiny(), "--out", tmp_path, *data
    )
