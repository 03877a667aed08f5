"""xdist's main process loads this file too, and runs no test, so torch is imported on first use."""

import functools
import gc
import json
import os
import signal
from collections import defaultdict
from importlib.util import find_spec

import needs
import pytest
from hypothesis import settings
from jobs import forked_jobs
from warm_workers import warm_workers

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No cloud library asks a metadata server for credentials, nor reaches its real storage.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.update(
    dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), "http://127.0.0.1:1")
)
os.environ["PATH"] = needs.PATH
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are running tests too
    os.environ["OMP_NUM_THREADS"] = "1"

# torch and transformers make millions of lasting objects, which take seconds to scan for garbage.
gc.set_threshold(200_000)

# A run in the background inherits an ignored SIGINT, and would hand that on to the jobs it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

LONGEST_FILES = (
    "test_hf_vllm",  # it builds vLLM on first use
    "test_bare_node",
    "test_slurm_cluster",
    "test_traced_families",
    "test_tensorrt_llm_modelopt",  # this one and the next install an environment on first use
    "test_mediapipe_bins",
    "test_histories",
    "test_counts",
    "test_ray_job",
    "test_cluster",
    "test_ring",
    "test_faults",
    "test_private_ray",
)
QUICK_CASES = 2
LACKS = "this machine lacks "


def pytest_addoption(parser):
    parser.addoption(
        "--require-needs", action="store_true", help="fail a test whose `needs` are not met"
    )


def thin_out(items):
    """A test's cases past the first few count as slow, unless it marks its slow cases itself."""
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    for alike in cases.values():
        if not any(item.get_closest_marker("slow") for item in alike):
            for item in alike[QUICK_CASES:]:
                item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Long files start first and quick ones last, so that the processes end together."""
    with_slow_tests = {item.path for item in items if item.get_closest_marker("slow")}

    def turn(item):
        if item.path.stem in LONGEST_FILES:
            return LONGEST_FILES.index(item.path.stem)
        return len(LONGEST_FILES) + (item.path not in with_slow_tests)

    items.sort(key=turn)
    thin_out(items)
    for item in items:
        sample = item.get_closest_marker("sampled")
        if sample and not any(each in item.callspec.id for each in sample.args):
            item.add_marker("thorough")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python scan every object several times on their way out


def pytest_runtest_setup(item):
    names = [name for mark in item.iter_markers("needs") for name in mark.args]
    if lacks := [lack for name in names for lack in needs.lacking(name)]:
        stop = pytest.fail if item.config.getoption("require_needs") else pytest.skip
        stop(LACKS + ", ".join(lacks))


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    if lists := [reason.partition(LACKS)[2] for reason in reasons if LACKS in reason]:
        lacks = ", ".join(sorted(set(", ".join(lists).split(", "))))
        terminalreporter.write_line(f"Skipped {len(lists)} test(s): {LACKS}{lacks}.", yellow=True)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def charts_only_where_tested(request, monkeypatch):
    """Drawing them takes longer than a tiny model's whole sweep."""
    if request.path.stem != "test_report" and find_spec("matplotlib"):
        monkeypatch.setattr("distquant.evaluation.report.charts.save", lambda *_: b"")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", num_hidden_layers=4)` is the folder of such a model. Don't change it."""
    import models

    @functools.cache
    def folder(name="llama", **overrides):
        return models.save_model(name, tmp_path_factory.mktemp(name), **overrides)

    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    import models

    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in models.TEXTS))
    return path


@pytest.fixture(scope="session")
def data(text_file):
    """Flags for a small calibration, on rows of unequal length."""
    return ("--data", text_file, "--samples", 12, "--seq-len", 64)


@pytest.fixture
def any_text(monkeypatch):
    """For tests that follow a few chosen tokens, which a real job would refuse as too few."""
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
