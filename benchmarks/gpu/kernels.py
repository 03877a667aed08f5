"""Time each fused kernel against its reference in torch, on the same device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench, without_kernels
from benchmarks.random_model import SHAPES
from distquant.engine import devices
from distquant.quant.batches import BATCH_TOKENS, SAMPLED_ROWS, make_batches
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.formats import FP8_DYNAMIC, NVFP4, W4, WeightFormat
from distquant.quant.gptq import gptq_codes
from distquant.quant.hessian import Hessian
from distquant.quant.observers import Positions, SiteObserver
from distquant.quant.rounder import searched_weight
from distquant.quant.rounding import absmax, global_scale_for, unclipped_scales
from distquant.quant.scales import GLOBAL_ROOM, group_costs
from distquant.quant.stretch import Grid

Work = Callable[[], object]
_ROUNDS = 3


def kernels(bench: Bench) -> None:
    """Time each kernel on one micro-batch or one matrix, at the size of an `up_proj` layer."""
    shape = SHAPES[bench.sizes.shape]
    placement = {"device": bench.device, "dtype": torch.bfloat16}
    weight = torch.randn(shape["intermediate_size"], shape["hidden_size"], **placement)
    length = bench.sizes.sample_tokens
    sequences = min(BATCH_TOKENS // length, bench.sizes.samples)
    inputs = torch.randn(sequences, length, shape["hidden_size"], **placement)
    rows = inputs.flatten(0, 1)

    cases = {
        "a site's statistics": partial(_prepare_statistics, inputs),
        "a Hessian": partial(_prepare_hessian, rows),
        "w4 groups": partial(_prepare_scale_search, weight, rows, W4.weight),
        "nvfp4 groups": partial(_prepare_scale_search, weight, rows, NVFP4.weight),
        "GPTQ in w4": partial(_prepare_gptq, weight, rows, W4.weight),
        "GPTQ in nvfp4": partial(_prepare_gptq, weight, rows, NVFP4.weight),
        "GPTQ in fp8": partial(_prepare_gptq, weight, rows, FP8_DYNAMIC.weight),
    }
    with torch.no_grad(), devices.exact_arithmetic():
        for name, prepare in cases.items():
            work = prepare()
            kernel_seconds = _best_seconds(bench, work)
            with without_kernels():
                reference_seconds = _best_seconds(bench, work)
            bench.record(
                name,
                kernel_ms=1000 * kernel_seconds,
                reference_ms=1000 * reference_seconds,
                times_as_fast=reference_seconds / kernel_seconds,
            )


def _best_seconds(bench: Bench, work: Work) -> float:
    """Return the shortest time of a few calls of `work`, since the first may compile a kernel.

    Triton's interpreter is slow, and gets only one call.
    """
    rounds = _ROUNDS if bench.device.type == "cuda" else 1
    return min(bench.seconds(work) for _ in range(rounds))


def _prepare_statistics(inputs: Tensor) -> Work:
    """Return a call that adds [sequences, positions, channels] inputs to a site's statistics."""
    sequences, length, channels = inputs.shape
    (batch,) = make_batches([[0] * length] * sequences)
    observer = SiteObserver([batch], channels, inputs)
    return partial(observer.observe, inputs, Positions.of(batch, inputs.device))


def _prepare_hessian(rows: Tensor) -> Work:
    """Return a call that adds [tokens, channels] inputs to a Hessian."""
    return partial(Hessian(rows.shape[-1], rows.device).observe, rows, None)


def _prepare_scale_search(weight: Tensor, rows: Tensor, weight_format: WeightFormat) -> Work:
    """Return a call that searches each group's scale, and rounds a matrix to nearest."""
    costs = group_costs(rows.float().square().mean(0), rows[:SAMPLED_ROWS], weight_format)
    return partial(
        searched_weight, weight, weight_format, costs, _global_scale(weight, weight_format)
    )


def _prepare_gptq(weight: Tensor, rows: Tensor, weight_format: WeightFormat) -> Work:
    """Return a call that rounds a matrix by GPTQ.

    The call includes the matrix products between stretches, but not the Hessian's factorization.
    """
    columns = ColumnFeedback.of(rows.float().T @ rows.float(), None, weight_format.group_size)
    if weight_format.searched:
        grid = Grid(weight_format, global_scale=_global_scale(weight, weight_format))
    else:
        grid = Grid(weight_format, *unclipped_scales(weight, weight_format))
    return partial(gptq_codes, weight, grid, columns)


def _global_scale(weight: Tensor, weight_format: WeightFormat) -> Tensor | None:
    return global_scale_for(absmax(weight), GLOBAL_ROOM) if weight_format.has_global_scale else None
