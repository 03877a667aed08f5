"""The `--*-bits` options applied to a plan, and 4-bit codes two to a byte."""

from dataclasses import replace

import torch
from torch import Tensor

from distquant.config import Layout
from distquant.quant.plan import INT8_ROWS, LayerFormat, Plan, WeightFormat

BITS_OPTIONS = ("attention_bits", "feed_forward_bits", "embedding_bits")


def with_bits(plan: Plan, layout: Layout, int4: WeightFormat) -> Plan:
    """`int4` is the target's 4-bit format. A kind of layer with no option keeps the plan's
    weights, and every layer keeps its input format."""

    def weight(fmt: WeightFormat | None, bits: int | None) -> WeightFormat | None:
        return fmt if bits is None else {4: int4, 8: INT8_ROWS}[bits]

    def layer(fmt: LayerFormat, bits: int | None) -> LayerFormat:
        return replace(fmt, weight=weight(fmt.weight, bits))

    return replace(
        plan,
        attention=layer(plan.attention, layout.attention_bits),
        feed_forward=layer(plan.feed_forward, layout.feed_forward_bits),
        embedding=weight(plan.embedding, layout.embedding_bits),
        head=layer(plan.head, layout.embedding_bits),
    )


def pack_int4(codes: Tensor) -> Tensor:
    """Two's complement, the first of each pair in the low half of a byte."""
    pairs = codes.contiguous().view(torch.int16)
    return (pairs & 0x0F | pairs >> 4 & 0xF0).to(torch.uint8)


def unpack_int4(packed: Tensor) -> Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)
