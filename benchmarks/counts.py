"""Count what one block of a real model costs a GPU, on the stand-in device and from shapes alone.

A Triton launch counts as one launch. So does each of torch's operations, even a factorization,
which is many kernels on a real GPU.
"""

import argparse
import gc
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import shapes_only
from benchmarks.harness import header, row
from benchmarks.published import METHODS, MODELS, in_float, planned_job
from benchmarks.shapes_only import MEMORY
from distquant.base.paths import statistics_file
from distquant.engine.devices import Copier
from distquant.engine.job import EMBEDDING, Context, read_stage
from distquant.engine.jobs import costs, finishing, quantization
from distquant.engine.saving import Saver
from distquant.model.deferred import LazyTensors
from distquant.model.gradients import block_gradients
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import States
from distquant.quant.batches import Batch, make_batches, usual_batch_tokens
from distquant.quant.plan import Plan, layer_name
from tests.support import stand_in_device
from tests.support.stand_in_device import COUNTS, DEVICE, OnDevice

SAMPLES = 512
SAMPLE_TOKENS = 512


class Tally:
    """The device's counts for each phase of a block's work, such as "forward" or "rounding"."""

    def __init__(self) -> None:
        self.phases: dict[str, Counter] = defaultdict(Counter)

    @contextmanager
    def phase(self, name: str, times: int = 1) -> Iterator[None]:
        """Add the work done in this context, `times` over, to a phase and to no enclosing one."""
        enclosing_counts = COUNTS.copy()
        COUNTS.clear()
        MEMORY.peak = MEMORY.in_use
        yield
        counts = self.phases[name]
        counts.update({kind: times * count for kind, count in COUNTS.items()})
        counts["peak bytes"] = max(counts["peak bytes"], MEMORY.peak)
        COUNTS.clear()
        COUNTS.update(enclosing_counts)

    def count_batches(self, name: str, step: Callable[[Batch], Any], batches: list[Batch]) -> None:
        """Add the cost of `step` on every micro-batch to a phase, by running only two of them.

        The first micro-batch also makes some constants. All later ones cost the same.
        """
        with self.phase(name):
            step(batches[0])
        with self.phase(name, times=len(batches) - 1):
            step(batches[1])

    def counting(self, name: str, function: Callable) -> Callable:
        """Wrap a function so that the work of each call is added to a phase."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            with self.phase(name):
                return function(*args, **kwargs)

        return counted


class StatisticsSaver(Saver):
    """A saver that writes only statistics, and merely counts the bytes of any other file.

    A backward pass reads the statistics again. Nothing reads a result, which takes gigabytes.
    """

    def save(self, name: str, tensors: dict, arrange: Any = dict) -> None:
        statistics_folder = Path(statistics_file(0)).parent.name
        if name.startswith(statistics_folder):
            super().save(name, tensors, arrange)
            self.checksum(name)  # This waits until the file is written.
        else:
            COUNTS["bytes out"] += sum(tensor.nbytes for tensor in tensors.values())


def weights_on_device(source: Source, position: int) -> LazyTensors:
    """Return a block's or the embedding's tensors on the stand-in device, without values."""
    with torch.device("meta"):
        shapes = read_stage(replace(source, shapes_only=True), position)
    return {name: OnDevice(MEMORY.track(shape.clone())) for name, shape in shapes.items()}


def count_block(source: Source, plan: Plan, folder: Path) -> dict[str, Counter]:
    """Take the last block through every pass that a plan needs, and return each phase's counts."""
    index = source.arch.blocks - 1
    rows = [[0] * SAMPLE_TOKENS] * SAMPLES
    batches = make_batches(rows, batch_tokens=usual_batch_tokens(source.expert_share))
    saver = StatisticsSaver(folder, Copier(DEVICE))
    context = Context(source, Runner(source, DEVICE), folder, saver)

    has_budget = plan.max_size is not None
    plans = {"counted": plan}
    # The forward pass rounds the block, unless the rounding must wait for a backward pass.
    needs_backward_pass = plan.method.needs_gradients or has_budget
    job = quantization.QuantizationJob({} if needs_backward_pass else {index: plans}, batches)
    embedding_stage = job.stage(context, EMBEDDING, weights_on_device(source, EMBEDDING))
    states = embedding_stage.step(batches[0], None)
    del embedding_stage  # Its weights must not count towards the block's memory.
    tensors = weights_on_device(source, index)

    tally = Tally()
    rounding = tally.counting("rounding", finishing.quantize_block)
    with patch.object(finishing, "quantize_block", rounding):
        count_forward_pass(tally, job.stage(context, index, tensors), states, batches)
        if has_budget:
            both_plans = [plan, with_every_layer_promoted(plan, source)]
            with tally.phase("finishing"):
                observer = costs.CostObserver(both_plans, context, index, tensors)
            count_backward_pass(tally, context, tensors, observer, states, batches)
            del observer
            job = quantization.QuantizationJob({index: plans}, [])
            with tally.phase("finishing"):
                job.stage(context, index, tensors).finish()
        elif plan.method.needs_gradients:
            observer = quantization._BestRounding(plans, context, index, tensors)
            count_backward_pass(tally, context, tensors, observer, states, batches)
    return tally.phases


def with_every_layer_promoted(plan: Plan, source: Source) -> Plan:
    """Return a plan with a size budget as it would be if every layer took `--promote-to`."""
    layers = tuple(layer_name(block, linear) for block, linear in source.arch.linears())
    promoted_part = replace(plan.mix[-1], layers=layers)
    return replace(plan, mix=(promoted_part,))


def count_forward_pass(tally: Tally, stage: Any, states: States, batches: list[Batch]) -> None:
    """Count a block's forward pass over all micro-batches, and the work that finishes the block."""
    tally.count_batches("forward", lambda batch: stage.step(batch, states), batches)
    with tally.phase("finishing"):
        stage.finish()


def count_backward_pass(
    tally: Tally,
    context: Context,
    tensors: LazyTensors,
    observer: Any,
    states: States,
    batches: list[Batch],
) -> None:
    """Count the last block's backward pass, and what `observer` makes of its gradients."""
    index = context.source.arch.blocks - 1
    dtype = context.source.dtype
    block = context.runner.block(index, tensors, dtype)

    def step(batch: Batch) -> None:
        # Only shapes matter, so the block's input also serves as the gradient at its output.
        _, taps = block_gradients(context.runner, block, index, states, states, dtype)
        observer.observe(taps, batch)

    tally.count_batches("backward", step, batches)
    with tally.phase("finishing"):
        observer.finish()


@contextmanager
def on_shapes_alone() -> Iterator[None]:
    """Make the stand-in device, attention and the fused kernels compute shapes and no values."""
    with (
        patch.object(stand_in_device, "evaluate", shapes_only.evaluate),
        patch("torch.nn.functional.scaled_dot_product_attention", shapes_only.attention),
        patch("distquant.quant.fused.enabled_on", lambda _: True),
        patch("distquant.quant.fused.launch.launch", shapes_only.launch),
        torch.autograd.set_multithreading_enabled(False),
        torch.no_grad(),
    ):
        yield


def count_method(model: str, method: str) -> dict[str, Counter]:
    """Return each phase's counts for a block of one of `MODELS`, under one of `METHODS`."""
    job = planned_job(in_float(MODELS[model]), METHODS[method], gpus=1)
    torch.manual_seed(0)
    gc.collect()  # The previous block's tensors must not count towards this one's memory.
    with tempfile.TemporaryDirectory() as folder, on_shapes_alone():
        return count_block(job.forecast.source, job.exports[0].plan, Path(folder))


def print_rows(model: str, method: str, phases: dict[str, Counter]) -> None:
    for phase, counts in phases.items():
        events = [f"{counts[kind]:,}" for kind in ("launches", "syncs")]
        gigabytes = [counts[kind] / 1e9 for kind in ("traffic", "peak bytes")]
        teraflops = [counts[kind] / 1e12 for kind in ("flops", "float32 flops")]
        row(model, method, phase, *events, *gigabytes, *teraflops)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--json", action="store_true", help="print JSON lines, and no table")
    options = parser.parse_args()

    _registration = stand_in_device.register()  # The device works only while this is alive.
    if not options.json:
        events = ("Launches", "Syncs", "GPU traffic (GB)", "Peak (GB)")
        header("A block of", "Method", "Phase", *events, "16-bit TFLOP", "Float32 TFLOP")
    for model in options.models:
        for method in options.methods:
            phases = count_method(model, method)
            if options.json:
                print(json.dumps({"model": model, "method": method, "phases": phases}), flush=True)
            else:
                print_rows(model, method, phases)


if __name__ == "__main__":
    main()
