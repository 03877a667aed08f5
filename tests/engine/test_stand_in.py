"""The GPU's code path, on a stand-in device that fails on mixed devices and counts the costs."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT, digests, distquant, relative_error
from ring_case import with_one_thread
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

FEW, MANY = 4, 40
ROUNDINGS = {
    "fp8": ("--recipe", "fp8"),
    "search": ("--recipe", "nvfp4"),
    "gptq": ("--recipe", "fp8", "--smooth", "all", "--rounding", "gptq"),
    "best": ("--recipe", "w4", "--group-size", 32, "--rounding", "best"),
}
# These need no sums, so a device has no excuse for another byte.
NO_TEXT = ("hf:w8", "hf:fp8-dynamic", "hf:nvfp4-weights")
SPILLING = {"distquant.engine.memory.HIDDEN_SHARE": 0}  # the states fit on no device


@pytest.fixture(scope="module")
def cases(tiny, data, tmp_path_factory):
    out, small = tmp_path_factory.mktemp("stand-in"), (*data, "--samples", 4, "--batch-size", 2)
    cases = {}

    def add(name, model, *flags, changes=None):
        cases[name] = ["quantize", model, "--out", out / name, *flags], changes or {}

    for experts in (FEW, MANY):
        sizes = {"num_experts": experts, "moe_intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"hidden_size": 32, "head_dim": 8}
        for name, flags in ROUNDINGS.items():
            add(f"{name}-{experts}", tiny("qwen3_moe", **sizes), *small, *flags)
        cases[f"eval-{experts}"] = ["eval", out / f"search-{experts}", *small], {}
    for span in (1, 2, 4):
        long = (*small, "--span", span)
        add(f"span-{span}", tiny(num_hidden_layers=4), *long, changes=SPILLING)
    add(
        "no-text",
        tiny(),
        "--rotate",
        "--smooth",
        "none",
        *(word for to in NO_TEXT for word in ("--export", to)),
    )
    add("chosen", tiny(), *small, "--recipe", "int8", "--keep-float", "auto:1", "--kv-cache", "fp8")
    mixtral = tiny("mixtral", num_hidden_layers=1)
    add("budget", mixtral, *small, "--recipe", "nvfp4", "--promote-to", "w8", "--max-size", "1GB")
    large = {"distquant.model.runner.RESIDENT_VALUES": 0}
    add("published", out / f"search-{FEW}/exports/hf-nvfp4", *small, changes=large)
    cases["report"] = ["report", out / f"gptq-{FEW}"], {}
    return out, {name: (list(map(str, words)), more) for name, (words, more) in cases.items()}


@pytest.fixture(scope="module")
def seen(cases):
    command = [sys.executable, ROOT / "tests/support/stand_in_device.py", json.dumps(cases[1])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


def on_the_cpu(cases, name, tmp_path):
    words = cases[1][name][0]
    with_one_thread(*words, "--out", tmp_path, "--device", "cpu")
    return cases[0] / name, tmp_path


@pytest.mark.parametrize("name", [*ROUNDINGS, "eval"])
def test_ten_times_the_experts_wait_no_more_often(name, seen):
    few, many = seen[f"{name}-{FEW}"], seen[f"{name}-{MANY}"]
    # Only the many have experts that saw too few tokens, and those are topped up all at once.
    assert 0 < many["syncs"] <= few["syncs"] + 2
    assert many["copies"] <= few["copies"] + 2
    assert many["launches"] < 1.5 * few["launches"]


def test_a_longer_span_copies_less_and_changes_no_byte(cases, seen):
    for way in ("bytes in", "bytes out"):
        each, pairs, whole = (seen[f"span-{span}"][way] for span in (1, 2, 4))
        # The states go through the host after the embedding and every block; once; and never.
        assert each - whole == 5 * (pairs - whole) > 0
    assert digests(cases[0] / "span-1/exports") == digests(cases[0] / "span-4/exports")


@pytest.mark.usefixtures("seen")
def test_rounding_and_rotation_give_the_cpus_bytes(cases, tmp_path):
    device, cpu = on_the_cpu(cases, "no-text", tmp_path)
    assert digests(device / "exports") == digests(cpu / "exports")


@pytest.mark.parametrize("name", [f"fp8-{MANY}", "published", "chosen"])
@pytest.mark.usefixtures("seen")
def test_the_statistics_are_the_cpus(name, cases, tmp_path):
    got, want = (
        load_file(run / "calibration/block-0000.safetensors")
        for run in on_the_cpu(cases, name, tmp_path)
    )
    assert got.keys() == want.keys()
    assert max(relative_error(got[n], t) for n, t in want.items() if t.any()) < 1e-4


def test_the_score_is_the_cpus(cases, seen):
    words = cases[1][f"eval-{MANY}"][0]
    assert seen[f"eval-{MANY}"]["out"].split("\n")[1] == distquant(*words).out.split("\n")[1]


@pytest.mark.usefixtures("seen")
def test_resuming_on_another_device_is_named(cases):
    err = distquant("export", cases[0] / "chosen", "--to", "hf:int8-static").err
    assert "This run began on cuda (stand-in). On cpu" in err
