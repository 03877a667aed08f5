"""Packing narrow codes several to a byte or a word, and unpacking them again."""

import torch
from torch import Tensor
from torch.nn import functional

from distquant.model.kernels import constant

# E2M1's values, in the order of their codes. A code's top bit is its sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_VALUES = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))

_E8M0_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23


def pack_int4(codes: Tensor) -> Tensor:
    """Pack 4-bit codes, [..., n] with a byte for each, into uint8 [..., n / 2].

    The codes are in two's complement, and the first of each pair goes in the low half of its byte.
    """
    pairs = codes.contiguous().view(torch.int16)
    return ((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).to(torch.uint8)


def unpack_int4(packed: Tensor) -> Tensor:
    """Unpack bytes [..., n] into signed 4-bit codes, int8 [..., 2n]. This undoes `pack_int4`."""
    signed = packed.view(torch.int8)
    low = (signed << 4) >> 4  # Shifting a signed byte right extends its sign.
    high = signed >> 4
    return torch.stack([low, high], -1).flatten(-2)


def unpack_row_pairs(packed: Tensor) -> Tensor:
    """Unpack ModelOpt's INT4, in which two rows share their bytes: [out / 2, in] to [out, in]."""
    return unpack_int4(packed.T).T


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack signed codes of 4 or 8 bits, int8 [out, in], into int32 words along each row.

    This is compressed-tensors' `pack-quantized`. The first code goes in a word's lowest bits. Codes
    are made unsigned by adding half their range, which flips the top bit of each.
    """
    codes_in_a_word = 32 // bits
    padding = -codes.shape[1] % codes_in_a_word
    lowest_code = -(1 << (bits - 1))  # It is stored as zero.
    padded = functional.pad(codes, (0, padding), value=lowest_code)
    unsigned = pack_int4(padded) ^ 0x88 if bits == 4 else padded.view(torch.uint8) ^ 0x80
    return unsigned.contiguous().view(torch.int32)


def unpack_words(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Unpack int32 words into signed codes, int8 [..., columns]. This undoes `pack_words`."""
    unsigned = packed.view(torch.uint8)
    codes = unpack_int4(unsigned ^ 0x88) if bits == 4 else (unsigned ^ 0x80).view(torch.int8)
    return codes[..., :columns]


def pack_fp4(values: Tensor) -> Tensor:
    """Pack floats [..., n] that E2M1 holds exactly into uint8 [..., n / 2], two codes to a byte."""
    e4m3 = values.to(torch.float8_e4m3fn).view(torch.uint8)
    # In E4M3, bits 2 to 6 read 0 for zero, 12 for 0.5, and 14 to 19 for the values from 1 to 6.
    # E2M1's codes for those are 0, 1, and 2 to 7.
    middle_bits = (e4m3 & 0x7F) >> 2
    codes = middle_bits.clamp(min=12) - 12 + (middle_bits == 12)
    codes |= (e4m3 >> 4) & 8  # The sign moves from bit 7 to bit 3.
    return pack_int4(codes)


def unpack_fp4(packed: Tensor) -> Tensor:
    """Unpack bytes [..., n] into E2M1's float values, [..., 2n]. A byte's low half comes first."""
    unsigned = packed.view(torch.uint8)
    codes = torch.stack([unsigned & 0x0F, unsigned >> 4], -1).flatten(-2).int()
    return constant(_FP4_VALUES, packed.device)[codes]


def decode_e8m0(exponents: Tensor) -> Tensor:
    """Decode E8M0 scales to float32. A byte b stands for 2 ** (b - 127)."""
    return (exponents.view(torch.uint8).float() - _E8M0_BIAS).exp2()


def encode_e8m0(powers: Tensor) -> Tensor:
    """Encode float32 powers of two as E8M0 bytes, which are their exponent fields."""
    return (powers.view(torch.int32) >> _FLOAT32_MANTISSA_BITS).to(torch.uint8)
