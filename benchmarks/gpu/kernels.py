"""Each fused kernel against its reference in torch, on the same device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench, by_the_reference
from benchmarks.random_model import SHAPES
from distquant.engine import devices
from distquant.quant.batches import BATCH_TOKENS, make_batches
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.formats import FP8_DYNAMIC, NVFP4, W4, WeightFormat
from distquant.quant.gptq import gptq_codes
from distquant.quant.hessian import Hessian
from distquant.quant.observers import Positions, SiteObserver
from distquant.quant.rounder import searched_weight
from distquant.quant.rounding import absmax, global_scale_for, scales_of
from distquant.quant.scales import GLOBAL_ROOM, group_costs
from distquant.quant.stretch import Grid

Work = Callable[[], object]
_ROUNDS = 3


def kernels(bench: Bench) -> None:
    """Time the work of one micro-batch, or of one matrix, at the feed-forward's `up` layer."""
    shape = SHAPES[bench.sizes.shape]
    like = {"device": bench.device, "dtype": torch.bfloat16}
    weight = torch.randn(shape["intermediate_size"], shape["hidden_size"], **like)
    length = bench.sizes.sample_tokens
    sequences = min(BATCH_TOKENS // length, bench.sizes.samples)
    inputs = torch.randn(sequences, length, shape["hidden_size"], **like)
    rows = inputs.flatten(0, 1)
    cases = {
        "a site's statistics": partial(_statistics, inputs),
        "a Hessian": partial(_hessian, rows),
        "w4 groups": partial(_groups, weight, rows, W4.weight),
        "nvfp4 groups": partial(_groups, weight, rows, NVFP4.weight),
        "GPTQ in w4": partial(_gptq, weight, rows, W4.weight),
        "GPTQ in nvfp4": partial(_gptq, weight, rows, NVFP4.weight),
        "GPTQ in fp8": partial(_gptq, weight, rows, FP8_DYNAMIC.weight),
    }
    with torch.no_grad(), devices.exact_arithmetic():
        for name, prepare in cases.items():
            work = prepare()
            fused = _least_seconds(bench, work)
            with by_the_reference():
                reference = _least_seconds(bench, work)
            times = {"kernel_ms": 1000 * fused, "reference_ms": 1000 * reference}
            bench.record(name, **times, times_as_fast=reference / fused)


def _least_seconds(bench: Bench, work: Work) -> float:
    """The first round may compile, and is then not the quickest. The interpreter gets only one."""
    rounds = _ROUNDS if bench.device.type == "cuda" else 1
    return min(bench.seconds(work) for _ in range(rounds))


def _statistics(inputs: Tensor) -> Work:
    sequences, length, channels = inputs.shape
    (batch,) = make_batches([[0] * length] * sequences)
    observer = SiteObserver([batch], channels, inputs)
    return partial(observer.observe, inputs, Positions.of(batch, inputs.device))


def _hessian(rows: Tensor) -> Work:
    return partial(Hessian(rows.shape[-1], rows.device).observe, rows, None)


def _groups(weight: Tensor, rows: Tensor, fmt: WeightFormat) -> Work:
    costs = group_costs(rows.float().square().mean(0), rows[:256], fmt)
    return partial(searched_weight, weight, fmt, costs, _global_scale(weight, fmt))


def _gptq(weight: Tensor, rows: Tensor, fmt: WeightFormat) -> Work:
    """Both sides include the matrix products between stretches, but no factorization."""
    columns = ColumnFeedback.of(rows.float().T @ rows.float(), None, fmt.group_size)
    if fmt.searched:
        grid = Grid(fmt, global_scale=_global_scale(weight, fmt))
    else:
        grid = Grid(fmt, *scales_of(weight, fmt))
    return partial(gptq_codes, weight, grid, columns)


def _global_scale(weight: Tensor, fmt: WeightFormat) -> Tensor | None:
    return global_scale_for(absmax(weight), GLOBAL_ROOM) if fmt.has_global_scale else None
