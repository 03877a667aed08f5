"""The sum of x x^T over a layer's inputs or gradients, which weighs its rounding errors."""

import torch
from torch import Tensor

from distquant.model.deferred import Some
from distquant.model.kernels import linear
from distquant.quant import fused

_LOUDEST = 4.0  # a token counts as at most this many times the median one in its micro-batch
_STRIP_ROWS, _MOST_STRIPS = 192, 8  # the sum is made in bands of rows, each up to its diagonal


def capped(sizes: Tensor, most: float = _LOUDEST) -> Tensor:
    """Return weights that hold tokens of these `sizes`, [..., n, 1], to `most` medians. A token
    whose size is NaN gets a weight of zero.

    A few tokens, mostly first ones, are thousands of times the rest in some layers. At full
    weight, every other token's accuracy would be traded for theirs.
    """
    return (most * sizes.nanmedian(-2, True).values / sizes).clamp_(max=1).nan_to_num_(0.0)


class Hessian:
    """Accumulates the sum over micro-batches. Only the lower triangle is computed."""

    def __init__(self, channels: int, device: torch.device, experts: int = 0) -> None:
        shape = (experts, channels, channels) if experts else (channels, channels)
        self._sum = torch.zeros(shape, device=device)

    def observe(self, inputs: Tensor, padding: Tensor | None, experts: Some = ...) -> None:
        """Add `inputs`, which are [tokens, channels], or that for each of some `experts`."""
        sizes = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        if padding is not None:
            sizes.masked_fill_(padding.view_as(sizes), torch.nan)
        self.add(inputs, capped(sizes), experts)

    def add(self, rows: Tensor, weights: Tensor, experts: Some = ...) -> None:
        """Add `rows`, each multiplied by its float32 weight, [..., tokens, 1]."""
        if fused.enabled_on(rows.device):
            from distquant.quant.fused.hessian import add_products

            add_products(self._sum, rows, weights, experts)
            return
        channels = (rows * weights).mT.contiguous()
        width = rows.shape[-1]
        height = max(_STRIP_ROWS, -(-width // _MOST_STRIPS))
        for start in range(0, width, height):
            end = start + height
            strip = linear(channels[..., start:end, :], channels[..., :end, :])
            self._sum[experts, start:end, :end] += strip

    def result(self) -> Tensor:
        lower = self._sum.tril_()
        return lower.add_(lower.tril(-1).mT)
