"""The GPU's code path, on a stand-in device that fails on mixed devices and counts the costs."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT, digests, distquant, relative_error
from ring_case import with_one_thread
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

FEW = 4
MANY = 40
ROUNDINGS = {
    "fp8": ("--recipe", "fp8"),
    "search": ("--recipe", "nvfp4", "--rounding", "nearest"),
    "gptq": ("--recipe", "fp8", "--smooth", "all", "--rounding", "gptq"),
    "best": ("--recipe", "w4", "--group-size", 32, "--rounding", "best"),
}
# These need no sums, so a device has no excuse for another byte.
EXPORTS_WITHOUT_TEXT = (
    *("--export", "hf:w8"),
    *("--export", "hf:fp8-dynamic"),
    *("--export", "hf:nvfp4-weights"),
    *("--rounding", "nearest"),
)
STATES_FIT_ON_NO_DEVICE = {"distquant.engine.memory.HIDDEN_SHARE": 0}
EVERY_BLOCK_IS_LARGE = {"distquant.model.runner.RESIDENT_VALUES": 0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder that holds each case's run, under the case's name."""
    return tmp_path_factory.mktemp("stand-in")


@pytest.fixture(scope="module")
def cases(tiny, data, runs):
    """For each case, in the order in which they run: its command, and the constants to patch."""
    text = (*data, "--samples", 4, "--batch-size", 2)
    cases = {}

    def add(name, *words, patches=None):
        cases[name] = ([str(word) for word in words], patches or {})

    def add_quantize(name, model, *flags, patches=None):
        add(name, "quantize", model, "--out", runs / name, *flags, patches=patches)

    for experts in (FEW, MANY):
        model = tiny(
            "qwen3_moe",
            num_experts=experts,
            moe_intermediate_size=32,
            num_hidden_layers=1,
            hidden_size=32,
            head_dim=8,
        )
        for name, flags in ROUNDINGS.items():
            add_quantize(f"{name}-{experts}", model, *text, *flags)
        add(f"eval-{experts}", "eval", runs / f"search-{experts}", *text, "--json")

    four_blocks = tiny(num_hidden_layers=4)
    for span in (1, 2, 4):
        flags = (*text, "--span", span)
        add_quantize(f"span-{span}", four_blocks, *flags, patches=STATES_FIT_ON_NO_DEVICE)

    add_quantize("no-text", tiny(), "--rotate", "--smooth", "none", *EXPORTS_WITHOUT_TEXT)
    keep_one_in_float = ("--recipe", "int8", "--keep-float", "auto:1", "--kv-cache", "fp8")
    add_quantize("chosen", tiny(), *text, *keep_one_in_float)
    budget = (
        "--recipe",
        "nvfp4",
        "--rounding",
        "nearest",
        "--promote-to",
        "w8",
        "--max-size",
        "1GB",
    )
    add_quantize("budget", tiny("mixtral", num_hidden_layers=1), *text, *budget)
    quantized_model = runs / f"search-{FEW}/exports/hf-nvfp4"
    add_quantize("published", quantized_model, *text, patches=EVERY_BLOCK_IS_LARGE)
    add("report", "report", runs / f"gptq-{FEW}")
    return cases


@pytest.fixture(scope="module")
def counts(cases):
    """Run every case on the stand-in device. Each gives its counts, and its output as "out"."""
    command = [sys.executable, ROOT / "tests/support/stand_in_device.py", json.dumps(cases)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-5000:]
    return json.loads(process.stdout)


def quantize_on_the_cpu(case, out):
    command, _ = case
    with_one_thread(*command, "--out", out, "--device", "cpu")


@pytest.mark.parametrize("name", [*ROUNDINGS, "eval"])
def test_ten_times_the_experts_wait_no_more_often(name, counts):
    few = counts[f"{name}-{FEW}"]
    many = counts[f"{name}-{MANY}"]
    # Only the many have experts that saw too few tokens, and those are topped up all at once.
    assert 0 < many["syncs"] <= few["syncs"] + 2
    assert many["copies"] <= few["copies"] + 2
    assert many["launches"] < 1.5 * few["launches"]


def test_a_longer_span_copies_less_and_changes_no_byte(runs, counts):
    for direction in ("bytes in", "bytes out"):
        copied = {span: counts[f"span-{span}"][direction] for span in (1, 2, 4)}
        # With spans of 1, 2 and 4, the states go through the host five times, once, and never.
        assert copied[1] - copied[4] == 5 * (copied[2] - copied[4]) > 0
    assert digests(runs / "span-1/exports") == digests(runs / "span-4/exports")


@pytest.mark.usefixtures("counts")
def test_rounding_and_rotation_give_the_cpus_bytes(cases, runs, tmp_path):
    quantize_on_the_cpu(cases["no-text"], tmp_path)
    assert digests(runs / "no-text/exports") == digests(tmp_path / "exports")


@pytest.mark.parametrize("name", [f"fp8-{MANY}", "published", "chosen"])
@pytest.mark.usefixtures("counts")
def test_the_statistics_are_the_cpus(name, cases, runs, tmp_path):
    quantize_on_the_cpu(cases[name], tmp_path)
    on_device = load_file(runs / name / "calibration/block-0000.safetensors")
    on_cpu = load_file(tmp_path / "calibration/block-0000.safetensors")
    assert on_device.keys() == on_cpu.keys()
    errors = [relative_error(on_device[key], on_cpu[key]) for key in on_cpu if on_cpu[key].any()]
    assert max(errors) < 1e-4


def test_the_score_is_the_cpus(cases, counts):
    command, _ = cases[f"eval-{MANY}"]
    on_device = json.loads(counts[f"eval-{MANY}"]["out"])
    on_cpu = json.loads(distquant(*command).out)
    for score in ("kl", "perplexity"):
        assert on_device[score] == pytest.approx(on_cpu[score], rel=1e-4)
        assert on_cpu[score] > 0


@pytest.mark.usefixtures("counts")
def test_resuming_on_another_device_is_named(runs):
    err = distquant("export", runs / "chosen", "--to", "hf:int8-static").err
    assert "This run began on cuda (stand-in). On cpu" in err
