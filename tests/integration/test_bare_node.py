"""The commands for a GPU node, rehearsed on a CPU in a bare image with no network."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from bare_image import bare_python
from helpers import ROOT
from needs import ONLY_LOOPBACK

pytestmark = [pytest.mark.slow, pytest.mark.needs("loopback", "conda")]

COPIED_PATHS = (
    "benchmarks",
    "distquant",
    "requirements",
    "tests",
    "tools",
    "Makefile",
    "pyproject.toml",
)
PACKAGES_THE_IMAGE_LACKS = ("ray", "datasets", "pyarrow", "transformers", "pytest")
# The interpreter is slow, so these few cases stand for the rest.
REHEARSED_TESTS = (
    "pass_their_self_test",
    "real_blocks_lose and fp8-cache",
    "experts_lose and w4-best",
    "each_family and gpt2",
    "one_stretch and nvfp4",
    "statistics_are_the_references",
)


def run_successfully(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Copy the working tree, and make its pack while there is still a network."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in COPIED_PATHS:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    run_successfully(sys.executable, "-m", "tools.pack", cwd=folder)
    return folder


@pytest.fixture
def make(checkout, tmp_path):
    """`make(target)` runs it on a node with an empty home, and returns the results' folder."""

    def run(target, arguments=""):
        variables = {
            "HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "OMP_NUM_THREADS": "1",
            "TRITON_INTERPRET": "1",
        }
        command = ["make", target, f"PYTHON={bare_python()}", f"ARGS={arguments}"]
        run_successfully(*ONLY_LOOPBACK, *command, cwd=checkout, env=variables)
        return checkout / "runs/gpu"

    return run


def read_jsonl(path):
    """Return the objects in a file of JSON lines."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_pack_is_small_and_neither_it_nor_the_image_has_ray(checkout):
    wheels = list((checkout / ".pack/wheels").iterdir())
    assert sum(wheel.stat().st_size for wheel in wheels) < 25 * 10**6
    packed_names = {wheel.name.split("-")[0] for wheel in wheels}
    assert not packed_names & {"ray", "datasets", "pyarrow"}

    program = (
        "from importlib.util import find_spec\n"
        f"assert not any(map(find_spec, {PACKAGES_THE_IMAGE_LACKS}))"
    )
    run_successfully(bare_python(), "-I", "-c", program)


def test_the_gpus_tests_pass(make):
    selection = " or ".join(REHEARSED_TESTS)
    out = make("gpu-test", f"-k '{selection}'")
    results = read_jsonl(out / "tests.jsonl")
    passed = [row["test"] for row in results if row["outcome"] == "passed"]
    assert len(passed) >= len(REHEARSED_TESTS)
    assert any("test_fused.py" in test for test in passed)


def test_the_benchmark_gives_every_figure_and_a_profile(make):
    out = make("gpu-benchmark")
    rows = {row["what"]: row for row in read_jsonl(out / "benchmark.jsonl")}
    node = rows["the node"]
    assert node["rehearsal"]
    assert node["python"].startswith("3.12")
    assert node["triton"] == "3.6.0"
    assert rows["rounding against the passes"]["ratio"] > 0
    assert rows["the fp8 ring against a bare pass"]["ratio"] > 0
    # One block on two samples is noisy. tests/quant/test_fused.py compares more closely.
    assert 2 / 3 < rows["the KL of w4 with best rounding"]["ratio"] < 3 / 2
    assert sum("times_as_fast" in row for row in rows.values()) == 7
    assert "aten::" in (out / "profile-best.txt").read_text()
    assert (out / "profile-best.json.gz").stat().st_size > 0


def test_results_outlast_a_run_that_is_killed(tmp_path):
    (tmp_path / "test_killed.py").write_text(
        "import os\ndef test_fails(): assert 1 == 2\ndef test_is_killed(): os._exit(9)\n"
    )
    options = ("-p", "tools.result_log", f"--result-log={tmp_path / 'log'}")
    command = [sys.executable, "-m", "pytest", *options, "test_killed.py"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(command, cwd=tmp_path, env=variables).returncode == 9
    (result,) = read_jsonl(tmp_path / "log")
    assert result["outcome"] == "failed"
    assert "assert 1 == 2" in result["details"]
