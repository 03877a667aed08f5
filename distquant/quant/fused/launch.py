"""Starting a kernel, on a GPU or in Triton's interpreter."""

from typing import Any

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    if INTERPRETED:
        # numpy warns of overflows in lanes that are masked, where a GPU says nothing.
        with np.errstate(all="ignore"):
            kernel[grid](*args, **constants)
        return
    with torch.cuda.device(args[0].device):
        kernel[grid](*args, **constants)


def block(count: int, on_gpu: int, interpreted: int) -> int:
    """Return how many of `count` items one program takes.

    The interpreter runs programs one after another, and its time goes by operations rather than by
    values, so its blocks are larger: up to `interpreted`.
    """
    if INTERPRETED:
        return min(interpreted, max(16, triton.next_power_of_2(count)))
    return on_gpu
