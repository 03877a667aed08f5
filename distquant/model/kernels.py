"""Faster routes to the same arithmetic on a CPU. On a GPU, torch's own choices stand."""

import ctypes
import platform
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

# torch gives float32 products, attention's too, to MKL. On Intel's processors nothing here beats
# that, but on AMD's it runs at half speed. oneDNN, also inside torch, does not.
_SLOW_MKL = (
    platform.system() == "Linux"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "GenuineIntel" not in Path("/proc/cpuinfo").read_text()
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _SLOW_MKL and inputs.is_cpu and inputs.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return functional.linear(inputs, weight, bias)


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
