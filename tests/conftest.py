"""The settings, hooks and fixtures that all tests share.

xdist's main process loads this file too, and runs no test, so torch is imported only on first use.
"""

import functools
import gc
import json
import os
import signal
from importlib.util import find_spec

import needs
import pytest
from hypothesis import settings
from jobs import forked_jobs
from warm_workers import warm_workers

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", ORT_DISABLE_TELEMETRY="1")
# No cloud library asks a metadata server for credentials, nor reaches its real storage.
CLOSED_PORT = "http://127.0.0.1:1"
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    AWS_ENDPOINT_URL=CLOSED_PORT,
    STORAGE_EMULATOR_HOST=CLOSED_PORT,
)
os.environ["PATH"] = needs.PATH
if "PYTEST_XDIST_WORKER" in os.environ:  # The other cores are running tests too.
    os.environ["OMP_NUM_THREADS"] = "1"

# torch and transformers make millions of lasting objects, which take seconds to scan for garbage.
gc.set_threshold(200_000)

# A run in the background inherits an ignored SIGINT, and would hand that on to the jobs it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# These files start first, in this order.
LONGEST_FILES = (
    "test_hf_vllm",  # It builds vLLM on first use.
    "test_real_models",
    "test_bare_node",
    "test_slurm_cluster",
    "test_traced_families",
    "test_tensorrt_llm_modelopt",  # This one and the next install an environment on first use.
    "test_mediapipe_bins",
    "test_histories",
    "test_counts",
    "test_gguf_llama_cpp",
    "test_ray_job",
    "test_cluster",
    "test_ring",
    "test_faults",
    "test_private_ray",
)
LACKS = "this machine lacks "


def pytest_addoption(parser):
    parser.addoption(
        "--require-needs", action="store_true", help="fail a test whose `needs` are not met"
    )


@pytest.hookimpl(tryfirst=True)  # This must see the slow tests before `-m` drops any.
def pytest_collection_modifyitems(items):
    """Start the long files first and the quick ones last, so that the processes end together."""
    files_with_slow_tests = {item.path for item in items if item.get_closest_marker("slow")}

    def start_order(item):
        if item.path.stem in LONGEST_FILES:
            return LONGEST_FILES.index(item.path.stem)
        if item.path in files_with_slow_tests:
            return len(LONGEST_FILES)
        return len(LONGEST_FILES) + 1

    items.sort(key=start_order)


def pytest_collection_finish():
    gc.freeze()  # The garbage collector need never scan what the imports have made.


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python would otherwise scan every object several times as they exit.


def pytest_runtest_setup(item):
    """Skip a test whose `needs` this machine doesn't meet, or fail it under `--require-needs`."""
    missing = []
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            missing += needs.lacking(name)
    if not missing:
        return

    reason = LACKS + ", ".join(missing)
    if item.config.getoption("require_needs"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    """Print how many tests were skipped for their `needs`, and what the machine lacks for them."""
    skipped = 0
    missing = set()
    for report in terminalreporter.stats.get("skipped", []):
        _file, _line, reason = report.longrepr
        if LACKS in reason:
            skipped += 1
            missing.update(reason.partition(LACKS)[2].split(", "))
    if skipped:
        listed = ", ".join(sorted(missing))
        terminalreporter.write_line(f"Skipped {skipped} test(s): {LACKS}{listed}.", yellow=True)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def charts_only_where_tested(request, monkeypatch):
    """Draw no charts outside test_report.py. They take longer than a tiny model's whole sweep."""
    if request.path.stem != "test_report" and find_spec("matplotlib"):
        monkeypatch.setattr("distquant.evaluation.report.charts.save", lambda *_: b"")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", num_hidden_layers=4)` returns a random model's folder, which tests share."""
    import models

    @functools.cache
    def folder(name="llama", **overrides):
        return models.save_model(name, tmp_path_factory.mktemp(name), **overrides)

    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """Return a small jsonl file of texts."""
    import models

    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in models.TEXTS))
    return path


@pytest.fixture(scope="session")
def data(text_file):
    """Return the flags for a small calibration, on rows of unequal length."""
    return ("--data", text_file, "--samples", 12, "--seq-len", 64)


@pytest.fixture
def any_text(monkeypatch):
    """Let a job calibrate on a few chosen tokens, which it would otherwise refuse as too few."""
    monkeypatch.setattr("distquant.store.calibration.FEWEST_DISTINCT_TOKENS", 1)


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """`jobs.run("quantize", ...)` runs a command in a process of its own, which starts at once."""
    with forked_jobs(tmp_path_factory.mktemp("jobs")) as server:
        yield server


@pytest.fixture(scope="session")
def warm():
    """With `jobs.run(..., **warm)`, the job's Ray workers start at once too."""
    with warm_workers() as variables:
        yield variables
