"""What one block of a real model costs a GPU, counted on the stand-in device from shapes alone.

`python -m benchmarks.counts [--models NAME...] [--methods NAME...] [--json]`. A Triton launch
counts as one, as does each operation of torch's, though a factorization is many kernels.
"""

import argparse
import gc
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    """The counts of each phase. A phase inside another counts only for itself."""

    def __init__(self) -> None:
        self.phases: dict[str, Counter] = defaultdict(Counter)

    @contextmanager
    def phase(self, name: str, times: int = 1) -> Iterator[None]:
        outer_counts = COUNTS.copy()
        COUNTS.clear()
        MEMORY.peak = MEMORY.held
        yield
        counts = self.phases[name]
        counts.update({kind: times * count for kind, count in COUNTS.items()})
        counts["peak bytes"] = max(counts["peak bytes"], MEMORY.peak)
        COUNTS.clear()
        COUNTS.update(outer_counts)

    def every_batch(self, name: str, step: Callable[[Batch], Any], batches: list[Batch]) -> None:
        """The micro-batches cost the same, but for the first, which makes some constants."""
        with self.phase(name):
            step(batches[0])
        with self.phase(name, times=len(batches) - 1):
            step(batches[1])

    def counting(self, name: str, function: Callable) -> Callable:
        def counted(*args: Any, **kwargs: Any) -> Any:
            with self.phase(name):
                return function(*args, **kwargs)

        return counted


class StatisticsSaver(Saver):
    """A backward pass reads the statistics again. Nothing reads a result, which is gigabytes."""

    def save(self, name: str, tensors: dict, arrange: Any = dict) -> None:
        if name.startswith(Path(statistics_file(0)).parent.name):
            super().save(name, tensors, arrange)
            self.checksum(name)
        else:
            COUNTS["bytes out"] += sum(tensor.nbytes for tensor in tensors.values())


def weights_of(source: Source, position: int) -> LazyTensors:
    with torch.device("meta"):
        shapes = read_stage(replace(source, shapes_only=True), position)
    return {name: OnDevice(MEMORY.track(shape.clone())) for name, shape in shapes.items()}


def count_block(source: Source, plan: Plan, folder: Path) -> dict[str, Counter]:
    """Take the last block through all the passes that the plan needs, as a worker would."""
    index = source.arch.blocks - 1
    rows = [[0] * SAMPLE_TOKENS] * SAMPLES
    batches = make_batches(rows, batch_tokens=usual_batch_tokens(source.expert_share))
    saver = StatisticsSaver(folder, Copier(DEVICE))
    context = Context(source, Runner(source, DEVICE), folder, saver)
    has_budget = plan.max_size is not None
    rounds_forwards = not (plan.method.needs_gradients or has_budget)
    job = quantization.QuantizationJob({index: {"it": plan}} if rounds_forwards else {}, batches)
    states = job.stage(context, EMBEDDING, weights_of(source, EMBEDDING)).step(batches[0], None)
    tensors = weights_of(source, index)

    tally = Tally()
    rounding = tally.counting("rounding", finishing.quantize_block)
    with patch.object(finishing, "quantize_block", rounding):
        run_forwards(tally, job.stage(context, index, tensors), states, batches)
        if has_budget:
            every_layer = tuple(
                layer_name(block, linear) for block, linear in source.arch.linears()
            )
            promoted = replace(plan, mix=(replace(plan.mix[-1], layers=every_layer),))
            with tally.phase("finishing"):
                observer = costs._Costs([plan, promoted], context, index, tensors)
            run_backwards(tally, context, tensors, observer, states, batches)
            del observer
            job = quantization.QuantizationJob({index: {"it": plan}}, [])
            with tally.phase("finishing"):
                job.stage(context, index, tensors).finish()
        elif plan.method.needs_gradients:
            observer = quantization._BestRounding({"it": plan}, context, index, tensors)
            run_backwards(tally, context, tensors, observer, states, batches)
    return tally.phases


def run_forwards(tally: Tally, stage: Any, states: States, batches: list[Batch]) -> None:
    tally.every_batch("forward", lambda batch: stage.step(batch, states), batches)
    with tally.phase("finishing"):
        stage.finish()


def run_backwards(
    tally: Tally,
    context: Context,
    tensors: LazyTensors,
    observer: Any,
    states: States,
    batches: list[Batch],
) -> None:
    index = context.source.arch.blocks - 1
    dtype = context.source.dtype
    block = context.runner.block(index, tensors, dtype)

    def step(batch: Batch) -> None:
        _, taps = block_gradients(context.runner, block, index, states, states, dtype)
        observer.observe(taps, batch)

    tally.every_batch("backward", step, batches)
    with tally.phase("finishing"):
        observer.finish()


@contextmanager
def on_shapes_alone() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(stand_in_device, "evaluate", shapes_only.evaluate))
        attention = "torch.nn.functional.scaled_dot_product_attention"
        stack.enter_context(patch(attention, shapes_only.attention))
        stack.enter_context(patch("distquant.quant.fused.enabled_on", lambda _: True))
        stack.enter_context(patch("distquant.quant.fused.launch.launch", shapes_only.launch))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.no_grad())
        yield


def counted(model: str, method: str) -> dict[str, Counter]:
    job = planned_job(in_float(MODELS[model]), METHODS[method], gpus=1)
    torch.manual_seed(0)
    gc.collect()  # the last block's tensors must not count towards this one's memory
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each")
    options = parser.parse_args()
    _kept = stand_in_device.register()
    if not options.json:
        events = ("Launches", "Syncs", "Read and written, GB", "Peak, GB")
        header("A block of", "Method", "Phase", *events, "16-bit TFLOP", "Float32 TFLOP")
    for model in options.models:
        for method in options.methods:
            phases = counted(model, method)
            if options.json:
                print(json.dumps({"model": model, "method": method, "phases": phases}), flush=True)
            else:
                print_rows(model, method, phases)


if __name__ == "__main__":
    main()
