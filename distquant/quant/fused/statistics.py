"""A site's statistics in one read of its inputs.

A program owns some channels of one expert, and goes through all their tokens. So it alone writes
their running figures, and sums always come in the same order.
"""

import triton
import triton.language as tl
from torch import Tensor

from distquant.quant.fused import launch


def add_statistics(
    inputs: Tensor,
    kinds: Tensor,
    experts: Tensor | None,
    absmax: Tensor,
    first_absmax: Tensor,
    square_sum: Tensor,
) -> None:
    """Add a micro-batch to the running `absmax`, `first_absmax` and `square_sum`, in place.

    Those three are [channels], or that for each of a block's experts.

    `inputs` are [n, tokens, channels], for the n `experts` with those numbers; a dense site has
    n = 1 and None. `kinds` is [n, tokens, 2]: whether each is a later token, and a first one.
    """
    count, tokens, channels = inputs.shape
    block_channels = launch.block(channels, 32, 512)
    launch.launch(
        _add_statistics,
        (triton.cdiv(channels, block_channels), count),
        inputs,
        *inputs.stride(),
        kinds.contiguous(),
        None if experts is None else experts.contiguous(),
        absmax,
        first_absmax,
        square_sum,
        tokens,
        channels,
        TOKENS=launch.block(tokens, 128, 512),
        CHANNELS=block_channels,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["tokens"])
def _add_statistics(
    inputs_ptr: tl.tensor,
    expert_stride: tl.tensor,
    token_stride: tl.tensor,
    channel_stride: tl.tensor,
    kinds_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    absmax_ptr: tl.tensor,
    first_absmax_ptr: tl.tensor,
    square_sum_ptr: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Go through all the tokens of some channels, and update those channels' running figures."""
    member = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    inputs_ptr += member * expert_stride + channel[None, :] * channel_stride
    kinds_ptr += member * tokens * 2

    later_peak = tl.zeros((TOKENS, CHANNELS), tl.float32)
    first_peak = tl.zeros((TOKENS, CHANNELS), tl.float32)
    squares = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for start in range(0, tokens, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        is_later = tl.load(kinds_ptr + 2 * token, token < tokens, 0) != 0
        is_first = tl.load(kinds_ptr + 2 * token + 1, token < tokens, 0) != 0
        present = (token < tokens) & real[None, :]
        values = tl.load(inputs_ptr + token.to(tl.int64) * token_stride, present, 0.0)
        magnitudes = tl.abs(values.to(tl.float32))
        # A maximum drops NaN, but the job must get to see it.
        magnitudes = tl.where(magnitudes == magnitudes, magnitudes, float("inf"))
        later = tl.where(is_later, magnitudes, 0.0)
        later_peak = tl.maximum(later_peak, later)
        first_peak = tl.maximum(first_peak, tl.where(is_first, magnitudes, 0.0))
        squares += later * later

    slot = channel
    if experts_ptr is not None:
        slot += tl.load(experts_ptr + member).to(tl.int32) * channels
    absmax = tl.maximum(tl.load(absmax_ptr + slot, real), tl.max(later_peak, 0))
    first_absmax = tl.maximum(tl.load(first_absmax_ptr + slot, real), tl.max(first_peak, 0))
    square_sum = tl.load(square_sum_ptr + slot, real) + tl.sum(squares, 0).to(tl.float64)
    tl.store(absmax_ptr + slot, absmax, real)
    tl.store(first_absmax_ptr + slot, first_absmax, real)
    tl.store(square_sum_ptr + slot, square_sum, real)
