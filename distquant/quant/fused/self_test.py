"""Trying the kernels against their references, before a worker relies on them.

Triton compiles on the node, with whatever driver and C compiler it finds there. So a kernel that
passed every test elsewhere may fail to build, or be built wrongly.
"""

import os
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from distquant.errors import first_line
from distquant.quant import fused
from distquant.quant.batches import make_batches
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.formats import FP8_DYNAMIC, GGML_TYPES, NVFP4, W4, WeightFormat
from distquant.quant.hessian import Hessian
from distquant.quant.observers import Positions, SiteObserver
from distquant.quant.plan import FLOAT_PLAN
from distquant.quant.rounder import gptq_weight, searched_weight
from distquant.quant.rounding import absmax, global_scale_for
from distquant.quant.scales import GLOBAL_ROOM, group_costs

_ROWS = 96
_COLUMNS = 64
_WIDE_COLUMNS = 256  # Scales of two levels need this many.
_TOKENS = 80
# A near tie may be rounded either way, and GPTQ then takes another path for the rest of that row.
_ROWS_THAT_MAY_DIFFER = 0.05


def choose_kernels(device: torch.device) -> str:
    """Switch the kernels on if `device` runs them correctly. Return why not, or an empty string."""
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not is_interpreted:
        return ""
    problem = _first_problem(device)
    fused.switch(device, not problem)
    return problem


@cache
def _first_problem(device: torch.device) -> str:
    """Run each kernel and its reference on a small matrix, and describe the first failure."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(_COLUMNS, generator=generator).exp()
    common = torch.randn(_TOKENS, 1, generator=generator)
    inputs = (torch.randn(_TOKENS, _COLUMNS, generator=generator) + common) * sizes
    weight = torch.randn(_ROWS, _COLUMNS, generator=generator)
    inputs = inputs.to(device, torch.bfloat16)
    weight = weight.to(device, torch.bfloat16)
    wide = weight.view(-1, _WIDE_COLUMNS)
    wide_inputs = inputs.view(-1, _WIDE_COLUMNS)

    # Each check gives a matrix, whose rows must be this close with and without the kernel.
    checks: dict[str, tuple[Callable[[], Tensor], float]] = {
        "statistics": (partial(_statistics, inputs), 1e-5),
        "Hessians": (partial(_hessian, inputs), 1e-2),
        "4-bit groups": (partial(_nearest, weight, inputs, W4.weight), 1e-5),
        "GPTQ in NVFP4": (partial(_gptq, weight, inputs, NVFP4.weight), 1e-5),
        "llama.cpp's IQ4_XS": (partial(_nearest, wide, wide_inputs, GGML_TYPES["iq4_xs"]), 1e-5),
        "GPTQ in llama.cpp's Q4_K": (partial(_gptq, wide, wide_inputs, GGML_TYPES["q4_k"]), 1e-5),
        "GPTQ in FP8": (partial(_gptq, weight, inputs, FP8_DYNAMIC.weight), 1e-5),
    }
    for name, (compute, tolerance) in checks.items():
        fused.switch(device, False)
        expected = compute()
        fused.switch(device, True)
        try:
            computed = compute()
            agrees = (computed - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)
            share = float(agrees.float().mean())
        except (
            Exception
        ) as error:  # Triton, its compilers and the driver each raise their own kinds.
            return f"the kernel for {name} won't run ({type(error).__name__}: {first_line(error)})"
        if share < 1 - _ROWS_THAT_MAY_DIFFER:
            return f"the kernel for {name} differs from its reference"
    return ""


def _statistics(inputs: Tensor) -> Tensor:
    (batch,) = make_batches([[0] * (_TOKENS // 2), [0] * (_TOKENS // 4)])
    observer = SiteObserver([batch], _COLUMNS, inputs)
    observer.observe(inputs.view(2, -1, _COLUMNS), Positions.of(batch, inputs.device))
    statistics = observer.result()
    return torch.stack([statistics.absmax, statistics.first_absmax, statistics.mean_square])


def _hessian(inputs: Tensor) -> Tensor:
    hessian = Hessian(_COLUMNS, inputs.device)
    hessian.observe(inputs, None)
    return hessian.result()


def _nearest(weight: Tensor, inputs: Tensor, fmt: WeightFormat | None) -> Tensor:
    assert fmt is not None
    costs = group_costs(inputs.float().square().mean(0), inputs, fmt)
    return searched_weight(weight, fmt, costs, None).floats()


def _gptq(weight: Tensor, inputs: Tensor, fmt: WeightFormat | None) -> Tensor:
    assert fmt is not None
    columns = ColumnFeedback.of(inputs.float().T @ inputs.float(), None, fmt.group_size)
    global_scale = global_scale_for(absmax(weight), GLOBAL_ROOM) if fmt.has_global_scale else None
    return gptq_weight(weight, fmt, FLOAT_PLAN, None, global_scale, columns).floats()
