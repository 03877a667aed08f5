"""The `--*-bits` options applied to a plan, and codes packed several to a byte or a word."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from distquant.config import LayoutOptions
from distquant.quant.plan import INT8_ROWS, LayerFormat, Plan, WeightFormat

BITS_OPTIONS = ("attention_bits", "feed_forward_bits", "embedding_bits")


def with_bits(plan: Plan, layout: LayoutOptions, int4: WeightFormat) -> Plan:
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


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """compressed-tensors' `pack-quantized`: a row's codes in int32s, the first in the lowest
    bits. It makes them unsigned by adding half their range, which flips each one's top bit."""
    padded = functional.pad(codes, (0, -codes.shape[1] % (32 // bits)), value=-(1 << bits - 1))
    octets = pack_int4(padded) ^ 0x88 if bits == 4 else padded.view(torch.uint8) ^ 0x80
    return octets.contiguous().view(torch.int32)


def unpack_words(packed: Tensor, bits: int, columns: int) -> Tensor:
    octets = packed.view(torch.uint8)
    return (unpack_int4(octets ^ 0x88) if bits == 4 else (octets ^ 0x80).view(torch.int8))[
        :, :columns
    ]
