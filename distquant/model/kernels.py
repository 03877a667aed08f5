"""Arithmetic whose best route differs between devices: the fastest on a CPU, and on a GPU one that
gives the same result each time and doesn't wait for the host."""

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

ATTENTION = "distquant_sdpa"
_QUERY_ROWS = 64
_TORCH_KEY_TILE = 512
_PACKED_VALUES, _USUAL_ROWS = 1 << 21, 2048

# torch gives float32 products, attention's too, to MKL. On Intel's processors nothing here beats
# that, but on AMD's it runs at half speed. oneDNN, also inside torch, does not.
_SLOW_MKL = (
    platform.system() == "Linux"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "GenuineIntel" not in Path("/proc/cpuinfo").read_text()
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A stack of weights takes inputs of [experts, rows, channels]."""
    if weight.dim() == 3 and len(weight) == 1 and inputs.dim() == 3:
        return linear(inputs, weight[0], None if bias is None else bias[0])
    if weight.dim() == 3:
        return inputs @ weight.mT if bias is None else bias[:, None].baddbmm(inputs, weight.mT)
    if _SLOW_MKL and inputs.device.type == "cpu" and inputs.dtype == torch.float32:
        # oneDNN takes a matrix with gaps in it through a kernel that is thousands of times slower.
        if not (weight.is_mkldnn or weight.mT.is_contiguous()):
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    """For many calls of `linear`, and nothing else. oneDNN would rearrange it in each, which takes
    a tenth of a small matrix's time. A large one's copy isn't worth its memory."""
    takes_it = _SLOW_MKL and weight.device.type == "cpu" and weight.dtype == torch.float32
    if takes_it and weight.numel() <= _PACKED_VALUES:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return weight


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, whose gradient is summed as by `add_rows`."""
    if tensor.device.type != "cpu":
        return tensor[rows]
    return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """`total[rows] += values`, where rows may repeat. On the other kind of device, each of these
    two adds in any order."""
    rows, values = rows.flatten(), values.flatten(0, rows.dim() - 1).to(total.dtype)
    if total.device.type == "cpu":
        total.index_add_(0, rows, values)
    else:
        total.index_put_((rows,), values, accumulate=True)


@cache
def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a small tensor that is copied to the device only once. Never write into it."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def divide(tensor: Tensor, number: float) -> Tensor:
    """Given a plain number, CUDA would multiply by its reciprocal, which rounds differently."""
    return tensor / constant(number, tensor.device)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """torch's causal kernel skips only whole tiles of keys, so nothing in a short sequence.
    Taking the queries in strips skips nearly all of the masked half."""
    length = query.shape[2]
    short = 2 * _QUERY_ROWS < length <= _TORCH_KEY_TILE
    if not (_SLOW_MKL and query.is_cpu and mask is None and short):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    causal = query.new_full((length, length), -torch.inf).triu_(1)
    strips = []
    for start in range(0, length, _QUERY_ROWS):
        end = start + _QUERY_ROWS
        visible = (
            query[:, :, start:end],
            key[:, :, :end],
            value[:, :, :end],
            causal[start:end, :end],
        )
        strip = functional.scaled_dot_product_attention(
            *visible, scale=kwargs.get("scaling"), enable_gqa=True
        )
        strips.append(strip.transpose(1, 2))
    return torch.cat(strips, 1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def reuse_freed_memory() -> None:
    """By default glibc gives each freed activation back to the kernel, which then zeroes its
    pages again for the next: a sixth of a small model's time."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 128 << 20)
