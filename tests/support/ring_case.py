"""The job that the ring's tests run in every way, and the checks of what it leaves."""

import re
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import torch
from helpers import digests, distquant
from safetensors.torch import load_file, save_file

from distquant.base import early_warning
from distquant.engine.saving import Saver

# Some micro-batches pass 100 kB, from which size Ray sends them through its object store.
DATA = ("--samples", 20, "--seq-len", 96, "--batch-size", 6)
RECIPE = ("--recipe", "int8-static", "--kv-cache", "int8")
TARGETS = ("--export", "hf", "--export", "tensorrt-llm", "--tp", 2)
# This is more stages than the driver sends ahead to two or three workers, so a fault at block 1
# leaves some work unsent.
BLOCKS = 9


def quantize(model, text, out, *more_flags):
    """Return the arguments of the job, which takes a snapshot after every span."""
    flags = (*DATA, *RECIPE, *TARGETS, "--checkpoint-every", 0)
    return ("quantize", model, "--data", text, "--out", out, *flags, *more_flags)


def evaluate(run, text, *more_flags):
    """Return the arguments that score the job's `hf` export."""
    flags = ("--samples", 8, "--seq-len", 96, "--batch-size", 3, "--json")
    return ("eval", run, "--recipe", "hf:int8-static", "--data", text, *flags, *more_flags)


@contextmanager
def one_thread():
    """Compute with one thread, to get the bytes that workers with one thread must give."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def with_one_thread(*args, status=0):
    """Run a command in this process, with one thread."""
    with one_thread():
        return distquant(*args, status=status)


@contextmanager
def warned_once_made(pattern):
    """Give the early warning once this process starts to save a file that matches `pattern`."""
    saved_names = []

    def save(saver, name, *args, original=Saver.save):
        saved_names.append(name)
        original(saver, name, *args)

    def is_warned():
        return any(re.search(pattern, name) for name in saved_names)

    with (
        patch.object(Saver, "save", save),
        patch.object(early_warning.received, "is_set", is_warned),
    ):
        yield


def snapshot_dropped(position):
    """Return a pattern for the driver's removal of the snapshot after stage `position`.

    The driver does that as soon as it has committed the next snapshot.
    """
    return rf"os\.rmdir .*snapshots/after-{position:04}"


def assert_same_run(folder, reference):
    """Assert that two runs have the same files, with the same bytes unless they hold paths."""
    holding_paths = ["config.yaml", "run.json", ".run.json.spare", ".lock"]
    holding_paths += [f"trials/{path.name}" for path in reference.glob("trials/*")]
    blanked = dict.fromkeys(holding_paths)
    assert digests(folder) | blanked == digests(reference) | blanked
    assert not list(folder.rglob("*.partial"))
    assert not (folder / "snapshots").exists()


def with_overflow(model, folder, block):
    """Copy a model to `folder`, with finite weights that make one block's activations overflow."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    name = f"model.layers.{block}.post_attention_layernorm.weight"
    tensors[name] = torch.full_like(tensors[name], 1e30)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
