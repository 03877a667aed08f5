"""The job that the ring's tests run in every way, and what it must leave each time."""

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
# More stages than two or three workers are sent ahead, so a fault at block 1 meets unsent work.
BLOCKS = 9


def quantize(model, text, out, *more):
    flags = (*DATA, *RECIPE, *TARGETS, "--checkpoint-every", 0)
    return ("quantize", model, "--data", text, "--out", out, *flags, *more)


def evaluate(run, text, *more):
    flags = ("--samples", 8, "--seq-len", 96, "--batch-size", 3, "--json")
    return ("eval", run, "--recipe", "hf:int8-static", "--data", text, *flags, *more)


def with_one_thread(*args, status=0):
    """Run a command in this process, to get the bytes that workers with one thread must give."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return distquant(*args, status=status)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def warned_once_made(ending):
    """The early warning comes as a worker in this process hands over a file for saving."""
    names = []

    def save(saver, name, *args, original=Saver.save):
        names.append(name)
        original(saver, name, *args)

    with (
        patch.object(Saver, "save", save),
        patch.object(
            early_warning.received, "is_set", lambda: any(map(re.compile(ending).search, names))
        ),
    ):
        yield


def snapshot_dropped(position):
    """The driver's operation once it has committed the snapshot after stage `position` + 1."""
    return rf"os\.rmdir .*snapshots/after-{position:04}"


def assert_same_run(folder, reference):
    """The same files and no others, with the same bytes except where they name paths."""
    naming = ("config.yaml", "run.json", ".run.json.spare", ".lock")
    naming += tuple(f"trials/{path.name}" for path in reference.glob("trials/*"))
    found, wanted = (digests(run) | dict.fromkeys(naming) for run in (folder, reference))
    assert found == wanted
    assert not [*folder.rglob("*.partial"), *folder.glob("snapshots")]


def with_overflow(model, folder, block):
    """A copy whose weights are finite, and whose activations in this block are not."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    name = f"model.layers.{block}.post_attention_layernorm.weight"
    tensors[name] = torch.full_like(tensors[name], 1e30)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
