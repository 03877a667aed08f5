"""The sum of x x^T over a layer's inputs or gradients, which weighs its rounding errors."""

from math import ceil

import torch
from torch import Tensor

from distquant.model.deferred import ExpertIndex
from distquant.model.kernels import linear
from distquant.quant import fused

_CAP = 4.0  # A token counts as at most this many times the median one in its micro-batch.
# The sum is made in strips of rows, each only as far as its diagonal.
_STRIP_ROWS = 192
_MOST_STRIPS = 8


def capping_weights(sizes: Tensor, cap: float = _CAP) -> Tensor:
    """Return a weight for each token that limits its size to `cap` times the median size.

    `sizes` are [..., tokens, 1]. A token whose size is NaN gets a weight of zero.

    A few tokens, mostly first ones, are thousands of times the rest in some layers. At full
    weight, every other token's accuracy would be given up for the accuracy of those few.
    """
    median = sizes.nanmedian(-2, keepdim=True).values
    return (cap * median / sizes).clamp_(max=1).nan_to_num_(0.0)


class Hessian:
    """Accumulates the sum of x x^T over micro-batches. Only the lower triangle is computed."""

    def __init__(self, channels: int, device: torch.device, experts: int = 0) -> None:
        shape = (experts, channels, channels) if experts else (channels, channels)
        self._sum = torch.zeros(shape, device=device)

    def observe(self, inputs: Tensor, padding: Tensor | None, experts: ExpertIndex = ...) -> None:
        """Add a micro-batch's inputs, leaving out padding and capping the largest tokens.

        `inputs` are [tokens, channels], or that for each of some `experts`.
        """
        sizes = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        if padding is not None:
            sizes.masked_fill_(padding.view_as(sizes), torch.nan)
        self.add(inputs, capping_weights(sizes), experts)

    def add(self, rows: Tensor, weights: Tensor, experts: ExpertIndex = ...) -> None:
        """Add `rows`, each multiplied by its float32 weight, [..., tokens, 1]."""
        if fused.enabled_on(rows.device):
            from distquant.quant.fused.hessian import add_products

            add_products(self._sum, rows, weights, experts)
            return

        channels = (rows * weights).mT.contiguous()
        width = rows.shape[-1]
        height = max(_STRIP_ROWS, ceil(width / _MOST_STRIPS))
        for start in range(0, width, height):
            end = start + height
            strip = linear(channels[..., start:end, :], channels[..., :end, :])
            self._sum[experts, start:end, :end] += strip

    def result(self) -> Tensor:
        """Mirror the lower triangle in place, and return the whole symmetric matrix."""
        lower = self._sum.tril_()
        return lower.add_(lower.tril(-1).mT)
