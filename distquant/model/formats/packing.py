"""Packing narrow codes several to a byte or a word, and unpacking them again."""

from math import ceil, gcd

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
    """Pack signed codes of up to 8 bits, int8 [out, in], into int32 words along each row.

    This is compressed-tensors' `pack-quantized`. The first code goes in a word's lowest bits, and
    a code may reach into the next word. Codes are made unsigned by adding half their range.
    """
    words = ceil(codes.shape[1] * bits / 32)
    lowest_code = -(1 << (bits - 1))  # It is stored as zero.
    codes_in_whole_words = 32 // gcd(32, bits)
    padded = functional.pad(codes, (0, -codes.shape[1] % codes_in_whole_words), value=lowest_code)
    # Adding half the range flips a code's top bit.
    if bits == 8:
        octets = padded.view(torch.uint8) ^ 0x80
    elif bits == 4:
        octets = pack_int4(padded) ^ 0x88
    else:
        octets = _join_bits(padded - lowest_code, bits)
    return octets[:, : 4 * words].contiguous().view(torch.int32)


def unpack_words(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Unpack int32 words into signed codes, int8 [..., columns]. This undoes `pack_words`."""
    octets = packed.view(torch.uint8)
    if bits == 8:
        codes = (octets ^ 0x80).view(torch.int8)
    elif bits == 4:
        codes = unpack_int4(octets ^ 0x88)
    else:
        codes = _split_bits(octets, bits) - (1 << (bits - 1))
    return codes[..., :columns]


def _join_bits(unsigned: Tensor, bits: int) -> Tensor:
    """Pack each eight unsigned codes of [..., 8n] into `bits` bytes, and return [..., bits * n]."""
    eights = unsigned.unflatten(-1, (-1, 8))
    joined = torch.zeros_like(eights[..., :1], dtype=torch.int64).contiguous()
    for place, code in enumerate(eights.split(1, -1)):
        joined |= code.long() << (place * bits)
    return joined.view(torch.uint8)[..., :bits].flatten(-2)


def _split_bits(octets: Tensor, bits: int) -> Tensor:
    """Unpack bytes into unsigned codes of `bits` each, in int8. This undoes `_join_bits`."""
    by_eight_codes = functional.pad(octets, (0, -octets.shape[-1] % bits)).unflatten(-1, (-1, bits))
    joined = functional.pad(by_eight_codes, (0, 8 - bits)).view(torch.int64)
    mask = (1 << bits) - 1
    codes = [((joined >> (place * bits)) & mask).to(torch.int8) for place in range(8)]
    return torch.cat(codes, -1).flatten(-2)


def pack_zero_points(zero_points: Tensor, bits: int) -> Tensor:
    """Pack whole zero points, [out, groups], into int32 words, [out * bits / 32, groups].

    compressed-tensors packs them down the columns, whereas it packs codes along the rows.
    """
    return _transposed_copy(pack_words(_transposed_copy(zero_points.to(torch.int8)), bits))


def unpack_zero_points(packed: Tensor, bits: int, rows: int) -> Tensor:
    """Unpack zero points into float32 [rows, groups]. This undoes `pack_zero_points`."""
    return _transposed_copy(unpack_words(_transposed_copy(packed), bits, rows)).float()


def _transposed_copy(matrix: Tensor) -> Tensor:
    """Return a transposed copy that can be viewed as another type, even if it has one row."""
    return matrix.T.clone(memory_format=torch.contiguous_format)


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
