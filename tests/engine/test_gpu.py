"""What only a real GPU can show. `make gpu` runs these; they fail, not skip, without one."""

import json

import models
import pytest
import torch
from helpers import digests, distquant, distquant_process, relative_error

from distquant.model.runner import spread

gpu = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def quantize(model, out, data, *flags, command=distquant):
    command("quantize", model, "--out", out, *data, "--recipe", "int8-static", *flags)
    return torch.load(out / "calibration/act_scales.pt")


@gpu
@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_gpu_agrees_with_the_cpu(name, tiny, data, tmp_path):
    scores, maxima = {}, {}
    for device in ("cuda", "cpu"):
        flags = ("--device", device, "--export", "hf:float", "--smooth", "all")
        maxima[device] = quantize(tiny(name), tmp_path / device, data, *flags)
        scores[device] = json.loads(
            distquant("eval", tmp_path / device, *data, *flags[:2], "--json").out
        )
    assert max(relative_error(maxima["cuda"][n], want) for n, want in maxima["cpu"].items()) < 1e-3
    assert scores["cuda"]["perplexity"] == pytest.approx(scores["cpu"]["perplexity"], rel=1e-3)


@gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "flags", [("--recipe", "fp8"), ("--kv-cache", "fp8"), ("--rounding", "gptq")]
)
def test_a_gpus_export_runs_in_transformers(flags, dtype, tiny, data, tmp_path):
    quantize(tiny(), tmp_path, data, "--device", "cuda", "--dtype", dtype, *flags)
    (export,), tokens = (tmp_path / "exports").iterdir(), models.some_tokens()
    assert (
        relative_error(models.load(export)(tokens).logits, models.load(tiny())(tokens).logits) < 0.3
    )


@gpu
@two_gpus
def test_the_same_bytes_on_one_and_two_gpus(tiny, data, tmp_path):
    for workers in "12":
        flags = ("--device", "cuda", "--workers", workers, "--batch-size", 3)
        quantize(tiny(), tmp_path / workers, data, *flags, command=distquant_process)
    assert digests(tmp_path / "2/exports") == digests(tmp_path / "1/exports")


@gpu
@two_gpus
def test_a_block_spread_over_two_gpus_gives_the_same_statistics(tiny, data, tmp_path):
    one, two = (
        quantize(tiny(), tmp_path / n, data, "--workers", 1, "--gpus-per-worker", n) for n in "12"
    )
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


def test_layers_are_spread_evenly_with_the_first_device_lightest():
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    sizes = {"q": 4, "k": 1, "v": 1, "o": 4, "gate": 14, "up": 14, "down": 14}
    places = spread(sizes, (first, second))
    assert sum(size for name, size in sizes.items() if places[name] == first) == 24
