"""Arithmetic whose best route differs between devices.

On a CPU, each function takes the fastest route. On a GPU, it takes one that gives the same result
each time and doesn't wait for the host.
"""

import ctypes
import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "distquant_sdpa"  # This is the name under which transformers knows `_attention`.
_QUERY_ROWS = 64  # `_attention` takes this many queries at a time.
_TORCH_KEY_TILE = 512  # torch's own attention takes this many keys at a time.
_LARGEST_PACKED_WEIGHT = 1 << 21
_USUAL_INPUT_ROWS = 2048  # oneDNN packs a weight for inputs of about this many rows.

# These are the numbers of two of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# torch gives float32 products, attention's too, to MKL. On Intel's processors nothing here beats
# that, but on AMD's it runs at half speed. oneDNN, which is also inside torch, does not.
_SLOW_MKL = (
    platform.system() == "Linux"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "GenuineIntel" not in Path("/proc/cpuinfo").read_text()
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, for one matrix or for a stack of them.

    A matrix is [out, in], and may be `packed`. A stack is [experts, out, in], with inputs of
    [experts, rows, in] and a bias of [experts, out].
    """
    if weight.dim() == 3:
        if len(weight) == 1 and inputs.dim() == 3:
            return linear(inputs, weight[0], None if bias is None else bias[0])
        if bias is None:
            return inputs @ weight.mT
        return bias[:, None].baddbmm(inputs, weight.mT)

    if _is_faster_in_onednn(inputs):
        # oneDNN takes a matrix with gaps in it through a kernel that is thousands of times slower.
        if not (weight.is_mkldnn or weight.mT.is_contiguous()):
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """Return a matrix in the form that is fastest for many calls of `linear`, its only valid use.

    oneDNN would otherwise rearrange the matrix in each call, which takes a tenth of a small one's
    time. A large matrix is returned as it is, since its copy isn't worth the memory.
    """
    if _is_faster_in_onednn(weight) and weight.numel() <= _LARGEST_PACKED_WEIGHT:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_INPUT_ROWS)
    return weight


def _is_faster_in_onednn(tensor: Tensor) -> bool:
    return _SLOW_MKL and tensor.device.type == "cpu" and tensor.dtype == torch.float32


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`, by an operation whose backward pass sums in a fixed order."""
    if tensor.device.type != "cpu":
        return tensor[rows]
    return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Do `total[rows] += values` in a fixed order, counting a repeated row each time."""
    flat_rows = rows.flatten()
    values = values.flatten(0, rows.dim() - 1).to(total.dtype)
    # Each of these two operations adds in a varying order on the other kind of device.
    if total.device.type == "cpu":
        total.index_add_(0, flat_rows, values)
    else:
        total.index_put_((flat_rows,), values, accumulate=True)


@cache
def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a small tensor that is copied to the device only once. Never write into it."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def divide(tensor: Tensor, number: float) -> Tensor:
    """Return `tensor / number`, rounded alike on every device.

    Given a plain number, CUDA would multiply by its reciprocal, which rounds differently.
    """
    return tensor / constant(number, tensor.device)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute causal attention as transformers' `sdpa` does, but faster on short text on a CPU.

    torch's kernel skips only whole tiles of masked keys, and so nothing in a short sequence. Taking
    the queries in chunks skips nearly all of the masked half. The inputs are [sequences, heads,
    positions, head size], and the output is [sequences, positions, heads, head size].
    """
    length = query.shape[2]
    gains_from_chunks = 2 * _QUERY_ROWS < length <= _TORCH_KEY_TILE
    if not (_SLOW_MKL and query.is_cpu and mask is None and gains_from_chunks):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    causal_mask = query.new_full((length, length), -torch.inf).triu_(1)
    outputs = []
    for start in range(0, length, _QUERY_ROWS):
        end = start + _QUERY_ROWS
        output = functional.scaled_dot_product_attention(
            query[:, :, start:end],
            key[:, :, :end],
            value[:, :, :end],
            causal_mask[start:end, :end],
            scale=kwargs.get("scaling"),
            enable_gqa=True,
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def reuse_freed_memory() -> None:
    """Tell glibc to keep the memory that this process frees, for its next tensors.

    By default it gives each freed activation back to the kernel, which must then zero those pages
    again. That takes a sixth of a small model's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
