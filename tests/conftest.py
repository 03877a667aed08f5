import functools
import json
import os
import signal

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are running tests too
    os.environ["OMP_NUM_THREADS"] = "1"

import models
import pytest
import torch
from hypothesis import settings

# A run in the background inherits an ignored SIGINT, and would hand that on to the jobs it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", num_hidden_layers=4)` is the folder of such a model. Don't change it."""

    @functools.cache
    def folder(name="llama", **overrides):
        return models.save_model(name, tmp_path_factory.mktemp(name), **overrides)

    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in models.TEXTS))
    return path


@pytest.fixture(scope="session")
def data(text_file):
    """Flags for a small calibration, on rows of unequal length."""
    return ("--data", text_file, "--samples", 12, "--seq-len", 64)
