"""Running distquant as a user does, and looking at what it left."""

import contextlib
import hashlib
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from distquant import cli
from distquant.base.paths import result_folder, statistics_file
from distquant.engine.job import EMBEDDING, Context, read_stage
from distquant.engine.jobs.readers import Unwritten
from distquant.engine.jobs.scoring import ScoringJob
from distquant.model.runner import Runner
from distquant.model.states import subtree_tensors
from distquant.quant.batches import make_batches
from distquant.quant.rounding import round_input
from distquant.quant.statistics import Statistics
from distquant.store.claim import open_model_of_run
from distquant.store.result import Result
from distquant.store.run import read_run
from distquant.writers import writer_for

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs real text in ../shared")


@dataclass
class Output:
    status: int
    out: str
    err: str


def distquant(*args, status=0):
    """Run a command in this process, which saves importing torch, and check its exit status."""
    out = io.StringIO()
    err = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        exit_status = cli.main([str(arg) for arg in args])
    output = Output(exit_status, out.getvalue(), err.getvalue())
    assert output.status == status, output.err
    return output


def refusal(*args):
    """Run a command that must be refused before any long work, and return its message."""
    output = distquant(*args, status=2)
    assert "Calibrating" not in output.err and "Quantizing" not in output.err
    return output.err


def distquant_process(*args, status=0, **variables):
    """Run a command in a new process with one thread, so that results compare byte for byte."""
    command = [sys.executable, "-m", "distquant", *map(str, args)]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return Output(done.returncode, done.stdout, done.stderr)


def replace_in_writer(monkeypatch, target, **functions):
    """Replace some of a writer's functions until the test ends."""
    module = f"distquant.writers.{target.replace('-', '_')}"
    monkeypatch.setattr(f"{module}.WRITER", replace(writer_for(target), **functions))


def small_groups(request):
    """Return the flag that `w2` to `w6` need for the tiny models' widths. Others refuse it."""
    has_groups = re.search(r"(?<![.\w])w[2-6]\b|bits 4", request)
    return ("--group-size", 32) if has_groups else ()


def digests(folder):
    """Hash a folder's files, but for cards, which say where the model and the text came from."""
    hashes = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != "README.md":
            hashes[str(path.relative_to(folder))] = hashlib.sha256(path.read_bytes()).hexdigest()
    assert hashes
    return hashes


def stored_result(run_folder, name=None):
    """Open a run's result: the one with this name or recipe, or else its only one."""
    run = read_run(run_folder)
    (name,) = [
        key for key, record in run.results.items() if name in (None, key, record.plan.recipe)
    ]
    return Result(
        open_model_of_run(run, None), run.results[name].plan, run.folder / result_folder(name)
    )


def read_statistics(run_folder, position):
    return Statistics.from_tensors(load_file(run_folder / statistics_file(position)), None)


@torch.no_grad()
def simulated_logits(result, tokens):
    """Compute the quantized model's logits by the stages that `distquant eval` runs."""
    source = result.source
    plan = result.plan
    runner = Runner(source, torch.device("cpu"))
    (batch,) = make_batches(tokens.tolist(), len(tokens))
    job = ScoringJob((Unwritten(plan, result.folder.name),), [batch])
    context = Context(source, runner, result.folder.parent.parent, None)

    states = None
    for position in range(EMBEDDING, source.arch.blocks):
        stage = job.stage(context, position, job.read(source, position))
        states = stage.step(batch, states)

    outside = {name: result.outer(name) for name in read_stage(source, source.arch.blocks)}
    outside = runner.place_outer(outside, source.dtype)
    hidden = runner.head_input(outside, subtree_tensors(states, "streams/#1"))
    head_chunks = list(result.table("head"))
    if plan.head.input:
        hidden = round_input(hidden, plan.head.input, head_chunks[0].input_scale)
    head = torch.cat([chunk.floats() for chunk in head_chunks]).to(hidden.dtype)
    scores = torch.nn.functional.linear(hidden, head, source.outer("head.bias"))
    return runner.logits(scores.flatten(0, 1)).view_as(scores)


def relative_error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())
