"""Triton kernels, each of which does in one launch what its reference in torch does in many.

| Kernel | Reference |
|---|---|
| `stretch.py` | `quant/stretch.py` |
| `groups.py` | `searched_codes`, in `quant/scales.py` |
| `statistics.py` | `quant/observers.py` |
| `hessian.py` | `quant/hessian.py` |

A device takes them once it has passed `self_test.py`. Only then are they imported, and Triton with
them. They use no atomics and no autotuning, so each run on one kind of device gives the same bytes.
"""

import torch

# Wider groups would not fit a program's registers, and take the reference.
MOST_STRETCH_COLUMNS = 256
GROUP_SIZES = range(2, 129, 2)  # Two codes share a byte.

_enabled: set[torch.device] = set()


def enabled_on(device: torch.device) -> bool:
    return device in _enabled


def switch(device: torch.device, on: bool) -> None:
    """Choose between the kernels and the reference, for this process's tensors on `device`."""
    if on:
        _enabled.add(device)
    else:
        _enabled.discard(device)
