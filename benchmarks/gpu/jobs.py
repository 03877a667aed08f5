"""The parts of the GPU benchmark that run whole jobs, and time, score or profile them."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity
from transformers import AutoModelForCausalLM

from benchmarks.gpu.bench import Bench, Stopwatch, without_kernels
from distquant.engine import backward, devices
from distquant.engine.jobs import finishing, quantization
from distquant.engine.jobs.calibration import BlockCalibration
from distquant.quant.batches import BATCH_TOKENS
from distquant.quant.fisher import Fisher
from tools.real_blocks import real_blocks

BEST = ("--recipe", "w4", "--rounding", "best")
_WARM_UP_SAMPLES = 8
_PROFILED_SAMPLES = 32


def _compile_kernels(bench: Bench, *flags: str) -> None:
    """Run a short job on a GPU, so that no timed job waits for Triton to compile."""
    if bench.device.type == "cuda":
        bench.quantize_random(1, _WARM_UP_SAMPLES, *flags)


def rounding(bench: Bench) -> None:
    """Time one block's rounding under `best`, against its forward and backward passes."""
    timed_functions = {
        "forward": (BlockCalibration, "step"),
        "backward": (backward, "block_gradients"),  # This includes a second forward pass.
        "hessians": (Fisher, "observe"),
        "smoothing": (finishing, "smooth_block"),
        "rounding": (finishing, "quantize_block"),
    }
    _compile_kernels(bench, *BEST)

    watches = {step: Stopwatch(bench.device) for step in timed_functions}
    with ExitStack() as stack:
        for step, (owner, name) in timed_functions.items():
            stack.enter_context(watches[step].timing(owner, name))
        bench.quantize_random(1, bench.sizes.samples, *BEST)

    seconds = {f"{step}_seconds": watch.seconds for step, watch in watches.items()}
    passes = seconds["forward_seconds"] + seconds["backward_seconds"]
    ratio = seconds["rounding_seconds"] / passes
    bench.record("rounding against the passes", **seconds, ratio=ratio, goal="at most 1")


def ring(bench: Bench) -> None:
    """Time the `fp8` ring, against stock transformers' pass through the same blocks."""
    blocks = bench.sizes.ring_blocks
    watch = Stopwatch(bench.device)
    run_ring = quantization.run_ring

    def timed_ring(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with watch.running():
            yield from run_ring(*args, **kwargs)

    _compile_kernels(bench, "--recipe", "fp8")
    with patch.object(quantization, "run_ring", timed_ring):
        bench.quantize_random(blocks, bench.sizes.samples, "--recipe", "fp8")

    loading_seconds, pass_seconds = _time_bare_pass(bench, blocks)
    bench.record(
        "the fp8 ring against a bare pass",
        blocks=blocks,
        ring_seconds=watch.seconds,
        bare_loading_seconds=loading_seconds,
        bare_pass_seconds=pass_seconds,
        ratio=watch.seconds / pass_seconds,
        ratio_with_loading=watch.seconds / (loading_seconds + pass_seconds),
        goal="at most 1.1",
    )


def _time_bare_pass(bench: Bench, blocks: int) -> tuple[float, float]:
    """Return stock transformers' seconds to load the random model, and to run a job's tokens."""
    sizes = bench.sizes
    loading = Stopwatch(bench.device)
    with loading.running():
        whole = AutoModelForCausalLM.from_pretrained(bench.random_model(blocks), use_kernels=False)
        model = whole.model.to(bench.device)

    shape = (sizes.samples, sizes.sample_tokens)
    tokens = torch.randint(model.config.vocab_size, shape, device=bench.device)
    batches = tokens.split(BATCH_TOKENS // sizes.sample_tokens)
    passing = Stopwatch(bench.device)
    with torch.no_grad(), devices.exact_arithmetic():
        model(batches[0], use_cache=False)  # This untimed call warms the device up.
        with passing.running():
            for batch in batches:
                model(batch, use_cache=False)
    return loading.seconds, passing.seconds


def kl(bench: Bench) -> None:
    """Compare SmolLM2's KL under `w4 --rounding best`, with and without the fused kernels."""
    smol = real_blocks(bench.sizes.real_blocks)
    if bench.whole_model:
        smol = smol.with_plain_text(bench.work / "plain")
    model = bench.whole_model or smol.model
    text = ("--data", smol.calibration, "--samples", bench.sizes.real_samples, "--dtype", "float32")

    kls = {}
    for name, context in {"kernels": nullcontext(), "reference": without_kernels()}.items():
        run = bench.fresh_run()
        with context:
            bench.distquant("quantize", model, "--out", run, *text, *BEST)
        scores = bench.distquant("eval", run, "--data", smol.held_out, "--json")
        kls[name] = json.loads(scores)["kl"]

    bench.record(
        "the KL of w4 with best rounding",
        model=bench.whole_model or f"SmolLM2's first {bench.sizes.real_blocks} of 30 blocks",
        **kls,
        ratio=kls["kernels"] / kls["reference"],
        goal="0.97 to 1.03",
    )


def profile(bench: Bench) -> None:
    """Profile one block under `fp8` and under `best`, on a few micro-batches."""
    on_gpu = bench.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    for name, flags in {"fp8": ("--recipe", "fp8"), "best": BEST}.items():
        with torch.profiler.profile(activities=activities) as profiler:
            bench.quantize_random(1, min(_PROFILED_SAMPLES, bench.sizes.samples), *flags)

        trace = bench.out / f"profile-{name}.json.gz"
        profiler.export_chrome_trace(str(trace))
        table = bench.out / f"profile-{name}.txt"
        table.write_text(profiler.key_averages().table(sort_by=order, row_limit=40))
        bench.record(f"the profile of {name}", table=table.name, trace=trace.name)
