"""Real blocks on the stand-in device: how few launches they take, and what the estimates say."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from functools import cache

import pytest
from helpers import ROOT

from benchmarks.published import METHODS, MODELS, in_float, planned_job
from distquant.engine.memory import CUDA_BYTES
from distquant.engine.timing import H100
from distquant.engine.work import BlockWork, Work

pytestmark = pytest.mark.slow

COUNTED = {"llama-8b": [*METHODS], "llama-70b": ["best"], "deepseek-v3": ["fp8", "best"]}
CASES = [(model, method) for model, methods in COUNTED.items() for method in methods]


@cache
def counts_of(model):
    """Return the stand-in device's counts for a model's block, by method and then by phase.

    Registering that device can't be undone, so the counting runs in a process of its own.
    """
    options = ("--json", "--models", model, "--methods", *COUNTED[model])
    command = [sys.executable, "-m", "benchmarks.counts", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-5000:]
    return {row["method"]: row["phases"] for row in map(json.loads, done.stdout.splitlines())}


def work_in(phases, *names):
    """Return the sum of the named phases' counts, as a `Work`."""
    counts = Counter()
    for name in names:
        counts.update(phases.get(name, {}))
    return Work(*(counts[kind.replace("_", " ")] for kind in asdict(Work())))


@cache
def job_of(model, method):
    return planned_job(in_float(MODELS[model]), METHODS[method], gpus=1)


@pytest.mark.parametrize(("model", "most"), [("llama-70b", 50_000), ("deepseek-v3", 100_000)])
def test_best_rounding_takes_few_launches(model, most):
    rounding = counts_of(model)["best"]["rounding"]
    assert 0 < rounding["launches of _round_stretch"] < rounding["launches"] < most


@pytest.mark.parametrize(("model", "method"), CASES)
def test_the_host_never_waits_inside_a_blocks_rounding(model, method):
    rounding = work_in(counts_of(model)[method], "rounding")
    assert rounding.launches > 0
    assert rounding.syncs == 0


@pytest.mark.parametrize(("model", "method"), CASES)
def test_the_estimate_has_the_stand_ins_counts(model, method):
    job = job_of(model, method)
    source = job.forecast.source
    plan = job.exports[0].plan
    block = BlockWork(source, source.arch.blocks - 1, job.forecast.work, on_gpu=True)
    phases = counts_of(model)[method]
    pairs = {
        "passes": (sum(block.passes([plan]), Work()), work_in(phases, "forward", "backward")),
        "finishing": (block.finishing(plan), work_in(phases, "finishing", "rounding")),
    }
    # An amount that takes an H100 under 10 ms needn't be right.
    negligible = Work(H100.launches, 1e4, H100.flops, H100.float32_flops, H100.traffic).times(0.01)
    for part, (estimated, counted) in pairs.items():
        for kind, amount in asdict(counted).items():
            close = pytest.approx(amount, rel=0.25, abs=getattr(negligible, kind))
            assert getattr(estimated, kind) == close, (part, kind)


@pytest.mark.parametrize(("model", "method"), CASES)
def test_the_memory_estimate_covers_what_the_device_held(model, method):
    peak = max(phase["peak bytes"] for phase in counts_of(model)[method].values())
    parts = job_of(model, method).forecast.needs.gpu_parts()
    estimate = sum(parts.values()) - CUDA_BYTES - parts["embedding"]
    assert peak <= estimate <= 2 * peak


def test_the_slurm_time_limit_grows_with_the_method():
    jobs = [planned_job(MODELS["llama-70b"], METHODS[name], 1) for name in ("fp8", "gptq", "best")]
    fp8_seconds, gptq_seconds, best_seconds = [job.forecast.seconds for job in jobs]
    assert fp8_seconds <= gptq_seconds <= best_seconds
    assert best_seconds > 3 * fp8_seconds
    assert all(60 * job.forecast.request(1).minutes > 4 * job.forecast.seconds for job in jobs)
