"""What only a real GPU can show. `make gpu` runs these; they fail, not skip, without one.

With `TRITON_INTERPRET=1` they are rehearsed instead: the CPU stands for the GPU, and runs the
kernels in Triton's interpreter. Each job has one worker, so that none starts Ray.
"""

import json
import os
from unittest.mock import patch

import models
import pytest
import torch
from helpers import digests, distquant, distquant_process, relative_error

from distquant.quant import fused
from distquant.quant.fused import self_test
from tools.real_blocks import real_blocks

pytestmark = pytest.mark.gpu

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
ON_THE_DEVICE = ("--device", DEVICE.type, "--workers", 1)
BUDGET = ("--recipe", "nvfp4", "--rounding", "nearest", "--promote-to", "fp8", "--max-size")
METHODS = {
    "w4": ("--recipe", "w4", "--rounding", "nearest"),
    "w4-best": ("--recipe", "w4", "--rounding", "best"),
    "w4-gptq": ("--recipe", "w4", "--rounding", "gptq"),
    "nvfp4": ("--recipe", "nvfp4", "--rounding", "nearest"),
    "nvfp4-best": ("--recipe", "nvfp4", "--rounding", "best"),
    "mxfp4": ("--recipe", "mxfp4", "--rounding", "nearest"),
    "fp8-cache": ("--recipe", "fp8", "--kv-cache", "fp8"),
    "int8-gptq": ("--recipe", "int8", "--rounding", "gptq"),
}
# Once a near tie is rounded the other way, GPTQ takes another path, to an error of about the same
# size: the KL of so few blocks then moves with a standard deviation of 5%.
KL_TOLERANCE = 0.25


@pytest.fixture(scope="module", autouse=True)
def kernel_problem():
    """The self-test must come before any test switches the kernels off."""
    with torch.no_grad():
        return self_test.choose_kernels(DEVICE)


@pytest.fixture(scope="module")
def real():
    return real_blocks(1) if REHEARSAL else real_blocks()


@pytest.fixture(scope="module")
def real_text(real):
    return ("--data", real.calibration, "--samples", 2 if REHEARSAL else 16)


@pytest.fixture(scope="module")
def experts(tiny):
    sizes = {"num_experts": 8, "moe_intermediate_size": 64, "num_attention_heads": 4}
    return tiny("qwen3_moe", num_hidden_layers=1 if REHEARSAL else 2, **sizes)


def on_the_device(*command):
    output = distquant(*command, *ON_THE_DEVICE)
    assert f"on {DEVICE.type}" in output.err
    return output


def by_the_reference(*command):
    """Run a command on the CPU, in torch alone."""
    with patch.object(fused, "enabled_on", lambda _: False):
        return distquant(*command, "--device", "cpu", "--workers", 1)


def kl_of_both(model, flags, held_out, folder):
    """Quantize on the device and by the reference, and return both KLs, scored in the same way."""
    kls = []
    for run in (on_the_device, by_the_reference):
        out = folder / run.__name__
        run("quantize", model, "--out", out, *flags)
        kls.append(json.loads(on_the_device("eval", out, *held_out, "--json").out)["kl"])
    distquant("verify", folder / on_the_device.__name__)
    return kls


def test_the_kernels_pass_their_self_test(kernel_problem):
    assert kernel_problem == ""
    assert fused.enabled_on(DEVICE)


@pytest.mark.parametrize("method", METHODS)
def test_real_blocks_lose_what_they_do_by_the_reference(method, real, real_text, tmp_path):
    flags = (*real_text, *METHODS[method], "--dtype", "float32")
    held_out = ("--data", real.held_out, "--samples", 2 if REHEARSAL else 8)
    on_device, reference = kl_of_both(real.model, flags, held_out, tmp_path)
    assert on_device == pytest.approx(reference, rel=KL_TOLERANCE)


@pytest.mark.parametrize("method", ["w4-best", "w4-gptq", "nvfp4", "nvfp4-best", "fp8-cache"])
def test_experts_lose_what_they_do_by_the_reference(method, experts, data, tmp_path):
    on_device, reference = kl_of_both(experts, (*data, *METHODS[method]), data, tmp_path)
    assert on_device == pytest.approx(reference, rel=KL_TOLERANCE)


@pytest.mark.parametrize("flags", [METHODS["w4-best"], (*BUDGET, "20MB")], ids=["best", "budget"])
def test_gradients_give_the_same_bytes_twice(flags, real, real_text, tmp_path):
    """This is in bfloat16 and on long rows, where flash attention would add in any order."""
    for run in "12":
        on_the_device("quantize", real.model, "--out", tmp_path / run, *real_text, *flags)
    assert digests(tmp_path / "1/exports") == digests(tmp_path / "2/exports")
    cost_files = list((tmp_path / "1/calibration").glob("costs-*.json"))
    assert bool(cost_files) == ("--max-size" in flags)
    for costs in cost_files:
        assert costs.read_text() == (tmp_path / "2/calibration" / costs.name).read_text()


def test_experts_give_the_same_bytes_twice(experts, data, tmp_path):
    for run in "12":
        flags = (*data, *METHODS["nvfp4-best"], "--dtype", "bfloat16")
        on_the_device("quantize", experts, "--out", tmp_path / run, *flags)
    assert digests(tmp_path / "1/exports") == digests(tmp_path / "2/exports")


@pytest.mark.skipif(REHEARSAL, reason="the interpreter needs no compiler")
def test_a_node_with_no_compiler_says_so_and_uses_the_reference(experts, data, tmp_path):
    command = ("quantize", experts, "--out", tmp_path / "run", *data, *METHODS["w4-best"])
    no_compiler = {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    assert "won't run" in distquant_process(*command, *ON_THE_DEVICE, **no_compiler).err
    distquant("verify", tmp_path / "run")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_block_spread_over_two_gpus_gives_the_same_statistics(tiny, data, tmp_path):
    for gpus in "12":
        flags = (*data, "--gpus-per-worker", gpus)
        on_the_device("quantize", tiny(), "--out", tmp_path / gpus, *flags)
    torch.testing.assert_close(maxima(tmp_path / "2"), maxima(tmp_path / "1"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_each_family_computes_what_it_does_on_a_cpu(name, tiny, data, tmp_path):
    perplexities = []
    for run in (on_the_device, by_the_reference):
        out = tmp_path / run.__name__
        run("quantize", tiny(name), "--out", out, *data, "--recipe", "float", "--smooth", "all")
        perplexities.append(json.loads(run("eval", out, *data, "--json").out)["perplexity"])
    on_device = maxima(tmp_path / on_the_device.__name__)
    reference = maxima(tmp_path / by_the_reference.__name__)
    assert max(relative_error(on_device[site], reference[site]) for site in reference) < 1e-3
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-3)


def maxima(run):
    """Return the largest magnitudes of a run's activations, by layer."""
    return torch.load(run / "calibration/act_scales.pt")
