"""The bytes of llama.cpp's types, in which a run stores such a matrix and a GGUF file holds it.

A row is cut into *packets* of 32 or 256 weights, which ggml calls blocks. A packet holds its codes
and all their scales, in fields whose bits are interleaved to suit vector instructions. One table
describes those fields, and both packing and unpacking follow it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distquant.model.kernels import constant
from distquant.quant.formats import GGML_TYPES, WeightFormat
from distquant.quant.scales import SuperScales

# A packet's parts are unsigned integers, by these names. The last two are float16's bits.
_CODES = "codes"
_MULTIPLES = "multiples"  # each group's scale and then each one's minimum, in units of the next two
_SCALE = "scale"
_MINIMUM = "minimum"


class _Field(NamedTuple):
    """Some bits of each of a part's values, `bits` of them from bit `shift` upwards.

    A byte holds these bits of values that are `stride` apart, with the first in its lowest bits.
    """

    part: str
    bits: int = 16
    stride: int = 1
    shift: int = 0
    values: tuple[int, ...] | None = None  # The field holds only these values, in this order.


_FIRST_FOUR_OF_EACH = (0, 1, 2, 3, 8, 9, 10, 11)
_LAST_FOUR_OF_EACH = (4, 5, 6, 7, 12, 13, 14, 15)
# Q4_K and Q5_K hold 16 multiples of 6 bits in 12 bytes. The first two fields share their 8 bytes.
_SHARES_BYTES = _Field(_MULTIPLES, 2, shift=4, values=_LAST_FOUR_OF_EACH)
_SCALES_AND_MINIMUMS = (
    _Field(_SCALE),
    _Field(_MINIMUM),
    _Field(_MULTIPLES, 6, values=_FIRST_FOUR_OF_EACH),
    _SHARES_BYTES,
    _Field(_MULTIPLES, 4, 4, values=_LAST_FOUR_OF_EACH),
)
_FIVE_BITS = (_Field(_CODES, 1, shift=4), _Field(_CODES, 4, 16))

_FIELDS = {
    "q8_0": (_Field(_SCALE), _Field(_CODES, 8)),
    "q5_1": (_Field(_SCALE), _Field(_MINIMUM), *_FIVE_BITS),
    "q5_0": (_Field(_SCALE), *_FIVE_BITS),
    "q4_0": (_Field(_SCALE), _Field(_CODES, 4, 16)),
    "iq4_nl": (_Field(_SCALE), _Field(_CODES, 4, 16)),
    "iq4_xs": (
        _Field(_SCALE),
        _Field(_MULTIPLES, 2, shift=4),
        _Field(_MULTIPLES, 4),
        _Field(_CODES, 4, 16),
    ),
    "q6_k": (
        _Field(_CODES, 4, 64),
        _Field(_CODES, 2, 32, shift=4),
        _Field(_MULTIPLES, 8),
        _Field(_SCALE),
    ),
    "q5_k": (*_SCALES_AND_MINIMUMS, _Field(_CODES, 1, 32, shift=4), _Field(_CODES, 4, 32)),
    "q4_k": (*_SCALES_AND_MINIMUMS, _Field(_CODES, 4, 32)),
    "q3_k": (
        _Field(_CODES, 1, 32, shift=2),
        _Field(_CODES, 2, 32),
        _Field(_MULTIPLES, 4, 8),
        _Field(_MULTIPLES, 2, 4, shift=4),
        _Field(_SCALE),
    ),
    "q2_k": (_Field(_MULTIPLES, 4, 16), _Field(_CODES, 2, 32), _Field(_SCALE), _Field(_MINIMUM)),
}


def row_bytes(columns: int, fmt: WeightFormat) -> int:
    """Return the size of a packed row of this many weights."""
    return int(columns * fmt.bits) // 8


def pack(
    fmt: WeightFormat,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    super_scales: SuperScales | None,
) -> Tensor:
    """Pack codes and scales, given as `decode` takes them, into [..., rows, bytes of a row]."""
    *leading, columns = codes.shape
    if codes.is_meta:
        return codes.new_empty(*leading, row_bytes(columns, fmt), dtype=torch.uint8)

    parts = _scale_parts(fmt, scale, zero_point, super_scales)
    parts[_CODES] = _unsigned_codes(codes.reshape(-1, fmt.packet_size), fmt)

    fields: list[Tensor] = []
    for field in _FIELDS[str(fmt.ggml_type)]:
        packed = _pack_field(parts[field.part], field)
        if field is _SHARES_BYTES:
            fields[-1] |= packed << 6
        else:
            fields.append(packed)
    return torch.cat(fields, 1).view(*leading, -1)


def dequantize(packed: Tensor, ggml_type: str) -> Tensor:
    """Return the float32 weights of packed rows, with the same operations as llama.cpp."""
    fmt = GGML_TYPES[ggml_type]
    if packed.is_meta:
        columns = int(packed.shape[-1] * 8 / fmt.bits)
        return packed.new_empty(*packed.shape[:-1], columns, dtype=torch.float32)

    parts = _unpack(packed.reshape(-1, row_bytes(fmt.packet_size, fmt)), fmt)
    scale = parts[_SCALE].float()
    minimum = parts[_MINIMUM].float() if fmt.asymmetric else None
    if fmt.scale_bits and minimum is not None:
        scale_multiples, minimum_multiples = parts[_MULTIPLES].chunk(2, 1)
        scale = scale * scale_multiples
        minimum = -minimum * minimum_multiples
    elif fmt.scale_bits:
        scale = scale * _signed(parts[_MULTIPLES], fmt.scale_bits)

    codes = parts[_CODES]
    if fmt.codes.table:
        codes = constant(fmt.codes.table, codes.device)[codes.long()]
    elif not fmt.asymmetric:
        codes = _signed(codes, fmt.codes.bits)
    values = codes.unflatten(1, (-1, fmt.group_size)) * scale[..., None]
    if minimum is not None:
        values += minimum[..., None]
    return values.view(*packed.shape[:-1], -1)


def _scale_parts(
    fmt: WeightFormat, scale: Tensor, zero_point: Tensor | None, super_scales: SuperScales | None
) -> dict[str, Tensor]:
    """Return the parts that hold the groups' scales and minimums, with a row for each packet."""
    assert fmt.group_size is not None
    by_packet = (-1, fmt.packet_size // fmt.group_size)
    scale = scale.reshape(by_packet)
    # The least code stands for this much below zero.
    depth = None if zero_point is None else (zero_point.reshape(by_packet) - fmt.lowest) * scale
    if super_scales is None:
        parts = {_SCALE: scale.half()}
        if depth is not None:
            parts[_MINIMUM] = -depth.half()
        return parts

    assert fmt.scale_bits is not None
    scale_unit = super_scales.scale.reshape(-1, 1)
    multiples = (scale / scale_unit).round_()
    if depth is None or super_scales.minimum is None:
        return {_SCALE: scale_unit.half(), _MULTIPLES: _unsigned(multiples, fmt.scale_bits)}
    minimum_unit = super_scales.minimum.reshape(-1, 1)
    multiples = torch.cat([multiples, (depth / minimum_unit).round_()], 1)
    return {
        _SCALE: scale_unit.half(),
        _MINIMUM: minimum_unit.half(),
        _MULTIPLES: multiples.to(torch.uint8),
    }


def _unsigned_codes(codes: Tensor, fmt: WeightFormat) -> Tensor:
    """Return the unsigned integers that stand for these codes."""
    if fmt.codes.table:
        table = constant(fmt.codes.table, codes.device, torch.int8)
        return torch.bucketize(codes, table, out_int32=True).to(torch.uint8)
    return _unsigned(codes, fmt.codes.bits)


def _unsigned(integers: Tensor, bits: int) -> Tensor:
    """Return signed integers as ggml stores them: whole bytes as they are, and others offset."""
    offset = 0 if bits == 8 else 2 ** (bits - 1)
    return (integers.to(torch.int8) + offset).view(torch.uint8)


def _signed(stored: Tensor, bits: int) -> Tensor:
    """Undo `_unsigned`."""
    offset = 0 if bits == 8 else 2 ** (bits - 1)
    return stored.view(torch.int8) - offset


def _pack_field(part: Tensor, field: _Field) -> Tensor:
    """Return one field's bytes, from a part of [packets, values]."""
    if field.bits == 16:
        return part.view(torch.uint8)
    if field.values:
        part = part[:, constant(field.values, part.device, torch.int64)]
    bits = (part >> field.shift) & (2**field.bits - 1)

    lanes = bits.unflatten(1, (-1, _values_in_a_byte(field), field.stride)).unbind(2)
    packed = lanes[0].clone()
    for number, lane in enumerate(lanes[1:], start=1):
        packed |= lane << (number * field.bits)
    return packed.flatten(1)


def _unpack(packets: Tensor, fmt: WeightFormat) -> dict[str, Tensor]:
    """Return the parts of some packets, each as [packets, values]."""
    assert fmt.group_size is not None
    multiples = fmt.packet_size // fmt.group_size * (2 if fmt.asymmetric else 1)
    parts = {
        _CODES: packets.new_zeros(len(packets), fmt.packet_size),
        _MULTIPLES: packets.new_zeros(len(packets), multiples),
    }
    end = 0
    for field in _FIELDS[str(fmt.ggml_type)]:
        if field.bits == 16:
            parts[field.part] = packets[:, end : end + 2].contiguous().view(torch.float16)
            end += 2
            continue

        part = parts[field.part]
        size = len(field.values or range(part.shape[1])) // _values_in_a_byte(field)
        if field is _SHARES_BYTES:
            packed = packets[:, end - size : end] >> 6
        else:
            packed = packets[:, end : end + size]
            end += size

        runs = packed.unflatten(1, (-1, field.stride))
        lanes = [runs >> (number * field.bits) for number in range(_values_in_a_byte(field))]
        bits = (torch.stack(lanes, 2).flatten(1) & (2**field.bits - 1)) << field.shift
        if field.values:
            part[:, constant(field.values, part.device, torch.int64)] |= bits
        else:
            part |= bits
    return parts


def _values_in_a_byte(field: _Field) -> int:
    return 1 if field is _SHARES_BYTES else 8 // field.bits
