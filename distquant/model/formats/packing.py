"""Codes that are packed several to a byte or a word."""

import torch
from torch import Tensor
from torch.nn import functional

from distquant.model.kernels import constant

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack_int4(codes: Tensor) -> Tensor:
    """Two's complement, the first of each pair in the low half of a byte."""
    pairs = codes.contiguous().view(torch.int16)
    return (pairs & 0x0F | pairs >> 4 & 0xF0).to(torch.uint8)


def unpack_int4(packed: Tensor) -> Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)


def unpack_row_pairs(packed: Tensor) -> Tensor:
    """ModelOpt's INT4, where two rows share their bytes."""
    return unpack_int4(packed.T).T


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """compressed-tensors' `pack-quantized`: a row's codes in int32s, the first in the lowest
    bits. It makes them unsigned by adding half their range, which flips each one's top bit."""
    padded = functional.pad(codes, (0, -codes.shape[1] % (32 // bits)), value=-(1 << bits - 1))
    octets = pack_int4(padded) ^ 0x88 if bits == 4 else padded.view(torch.uint8) ^ 0x80
    return octets.contiguous().view(torch.int32)


def unpack_words(packed: Tensor, bits: int, columns: int) -> Tensor:
    octets = packed.view(torch.uint8)
    codes = unpack_int4(octets ^ 0x88) if bits == 4 else (octets ^ 0x80).view(torch.int8)
    return codes[..., :columns]


def pack_fp4(values: Tensor) -> Tensor:
    """The inverse of `unpack_fp4`, for values that E2M1 holds, in any float type."""
    octets = values.to(torch.float8_e4m3fn).view(torch.uint8)
    # In E4M3, bits 2 to 6 read 0 for zero, 12 for 0.5, and 14 to 19 for 1 to 6.
    step = (octets & 0x7F) >> 2
    nibbles = step.clamp(min=12) - 12 + (step == 12) | octets >> 4 & 8
    return pack_int4(nibbles)


def unpack_fp4(packed: Tensor) -> Tensor:
    """E2M1, the first of each pair in the low half of a byte. A code's top bit is its sign."""
    octets = packed.view(torch.uint8)
    values = constant((*_FP4, *(-value for value in _FP4)), packed.device)
    return values[torch.stack([octets & 0x0F, octets >> 4], -1).flatten(-2).int()]


def powers_of(exponents: Tensor) -> Tensor:
    """E8M0, in which a byte b stands for 2 ** (b - 127)."""
    return (exponents.view(torch.uint8).float() - 127).exp2()


def exponents_of(powers: Tensor) -> Tensor:
    return (powers.view(torch.int32) >> 23).to(torch.uint8)
