"""compressed-tensors' `pack-quantized`: a row's codes in int32s, the first in the lowest bits.

Codes are made unsigned by adding 128, or 8 in 4 bits.
"""

import torch
from torch import Tensor

from distquant.quant.plan import Number


def pack(codes: Tensor, number: Number) -> Tensor:
    if number == "int4":
        unsigned = (codes + 8).view(torch.uint8)
        unsigned = torch.nn.functional.pad(unsigned, (0, codes.shape[1] % 2))
        packed = unsigned[:, ::2] | unsigned[:, 1::2] << 4
    else:
        packed = codes.view(torch.uint8) ^ 0x80
    padded = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4))
    return padded.contiguous().view(torch.int32)


def unpack(packed: Tensor, number: Number, columns: int) -> Tensor:
    octets = packed.view(torch.uint8)
    if number == "int4":
        nibbles = torch.stack([octets & 0x0F, octets >> 4], -1).flatten(1)
        return nibbles[:, :columns].view(torch.int8) - 8
    return (octets[:, :columns] ^ 0x80).view(torch.int8)
