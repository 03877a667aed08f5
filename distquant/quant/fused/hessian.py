"""A micro-batch's share of a Hessian on the tensor cores, added in place to its lower triangle.

The weighted rows are rounded to bfloat16, whose products are exact in float32, and are summed in
float32. So the result is the true Hessian of rows that are each off by at most one part in 256.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distquant.model.deferred import ExpertIndex
from distquant.quant.fused import launch


def add_products(total: Tensor, rows: Tensor, weights: Tensor, experts: ExpertIndex) -> None:
    """Add x x^T to `total` for each weighted row x, as `Hessian.add` does.

    Tiles on the diagonal are written whole, and those above it not at all.
    """
    weighted = rows.new_empty(rows.shape, dtype=torch.bfloat16)
    torch.mul(rows, weights, out=weighted)
    tokens, channels = rows.shape[-2:]
    numbers = experts.contiguous() if isinstance(experts, Tensor) else None
    side = launch.block(channels, 128, 512)
    tiles = triton.cdiv(channels, side)
    launch.launch(
        _add_products,
        (tiles, tiles, rows.shape[:-2].numel()),
        weighted,
        total[experts] if numbers is None else total,
        numbers,
        tokens,
        channels,
        SIDE=side,
        TOKENS=launch.block(tokens, 32, 1024),
        WIDEN=launch.INTERPRETED,
        num_warps=8,
        num_stages=4,
    )


@triton.jit(do_not_specialize=["tokens"])
def _add_products(
    rows_ptr: tl.tensor,
    total_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Sum one square tile of the products over all tokens, and add it to the total."""
    if tl.program_id(0) > tl.program_id(1):
        return
    across = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :]
    down = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[:, None]
    member = tl.program_id(2).to(tl.int64)
    rows_ptr += member * tokens * channels

    products = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, tokens, TOKENS):
        token = start + tl.arange(0, TOKENS)
        offset = token.to(tl.int64) * channels
        present = token < tokens
        left = tl.load(rows_ptr + offset[None, :] + down, present[None, :] & (down < channels), 0.0)
        right = tl.load(
            rows_ptr + offset[:, None] + across, present[:, None] & (across < channels), 0.0
        )
        if WIDEN:  # The interpreter would multiply the bits of bfloat16 as integers.
            left = left.to(tl.float32)
            right = right.to(tl.float32)
        products = tl.dot(left, right, products)

    expert = member if experts_ptr is None else tl.load(experts_ptr + member)
    place = total_ptr + (expert * channels + down) * channels + across
    real = (down < channels) & (across < channels)
    tl.store(place, tl.load(place, real) + products, real)
