"""Decoding GPTQ's and AWQ's own layouts, in which a weight is (code - zero point) * scale.

| Tensor | GPTQ | AWQ's GEMM layout |
|---|---|---|
| `qweight` | int32 [in * bits / 32, out] | int32 [in, out / 8] |
| `qzeros` | int32 [groups, out * bits / 32] | int32 [groups, out / 8] |
| `scales` | [groups, out] | [groups, out] |
| `g_idx` | Each column's group, [in]. It may be absent | Absent |

GPTQ packs its codes as one stream of bits, as `pack_words` does. AWQ interleaves each word's codes.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    CodedRead,
    DerivedRead,
    Stored,
)
from distquant.model.formats.codes import Decoder
from distquant.model.formats.labels.gptq import PACKED_BITS
from distquant.model.formats.labels.records import Labels
from distquant.model.formats.packing import unpack_words
from distquant.model.formats.stacks import transposed_matrix
from distquant.model.kernels import constant

_PARTS = ("qweight", "scales", "qzeros", "g_idx")
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # the bit at which each of a word's eight rows starts
_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqDecoder:
    """The function of a `CodedRead`, whose parts are `qweight`, `scales`, `qzeros` and any `g_idx`.

    It makes codes and zero points signed, so that a symmetric weight's zero points are 0.
    """

    packing: str  # `gptq`, `gptq_v2` or `awq`
    bits: int
    shape: tuple[int, int]  # [out, in]
    group_size: int

    def __call__(self, *parts_and_rows: Any) -> Tensor:
        """Return some rows of the matrix in float32. The slice of rows follows the parts."""
        qweight, scales, qzeros, *g_idx, rows = parts_and_rows
        tensors = [part.read(ALL_ROWS) for part in (qweight, scales, qzeros)]
        tensors += [self._read_groups(part) for part in g_idx]
        return self._decode(rows, *tensors)

    def decode_stack(self, *parts: Tensor) -> Tensor:
        """Return [experts, out, in] in float32, from parts that each start with `experts`."""
        return self._decode(ALL_ROWS, *parts)

    def has_zero_points(self, read: CodedRead) -> bool:
        """Return whether a weight is asymmetric: some zero point is off its range's middle."""
        return bool(self._zero_points(read.parts[2].read(ALL_ROWS), ALL_ROWS).any())

    def is_reordered(self, read: CodedRead) -> bool:
        """Return whether a weight's groups are anything but runs of consecutive columns."""
        if not has_g_idx(read):
            return False
        groups = self._read_groups(read.parts[3])
        return bool((groups != self._consecutive_groups(groups.device)).any())

    def read_codes(self, qweight: Stored, rows: slice) -> Tensor:
        """Return some rows' codes, int8 [rows, in]."""
        return self._codes(qweight.read(ALL_ROWS), rows)

    def _decode(
        self,
        rows: slice,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
    ) -> Tensor:
        values = self._codes(qweight, rows).to(torch.float32, memory_format=torch.contiguous_format)
        if g_idx is None:
            g_idx = self._consecutive_groups(values.device)
        groups = g_idx.long().unsqueeze(-2).expand(values.shape)
        values -= self._zero_points(qzeros, rows).gather(-1, groups)
        values *= scales[..., rows].mT.gather(-1, groups)
        return values

    def _codes(self, qweight: Tensor, rows: slice) -> Tensor:
        """Unpack some rows' codes, int8 [..., rows, in]."""
        if self.packing == "awq":
            return _unpack_awq(qweight, rows)
        words = qweight[..., rows].mT.clone(memory_format=torch.contiguous_format)
        return unpack_words(words, self.bits, self.shape[1])

    def _zero_points(self, qzeros: Tensor, rows: slice) -> Tensor:
        """Unpack some rows' zero points, int8 [..., rows, groups].

        The packing `gptq` stores each of them less one, so a zero point of 0 wraps around. This
        undoes that as GPTQModel does: on whole words, with a carry, unless the codes have 3 bits.
        """
        if self.packing == "awq":
            return _unpack_awq(qzeros, rows)

        is_less_one = self.packing == "gptq"
        if is_less_one and self.bits != 3:
            qzeros = qzeros + _ONE_IN_EACH_CODE[self.bits]
        points = unpack_words(qzeros.contiguous(), self.bits, self.shape[0])
        if is_less_one and self.bits == 3:
            points = torch.where(points == 3, -4, points + 1)
        return points[..., rows].mT

    def _consecutive_groups(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[1], device=device) // self.group_size

    def _read_groups(self, g_idx: Stored) -> Tensor:
        """Read each column's group, and refuse a group that has no scale."""
        groups = g_idx.read(ALL_ROWS)
        count = ceil(self.shape[1] / self.group_size)
        if ((groups < 0) | (groups >= count)).any():
            raise UserError(
                f"A layer's g_idx names a group outside the {count} that it has scales for. The "
                "checkpoint is damaged, so download or export it again."
            )
        return groups


def has_g_idx(read: CodedRead) -> bool:
    """Return whether a weight that a `GptqDecoder` decodes has the tensor `g_idx`."""
    return len(read.parts) == len(_PARTS)


def with_gptq_weights(
    checkpoint: Checkpoint, labels: Labels, dtype: torch.dtype | None
) -> Checkpoint:
    """Return the checkpoint with a float weight in place of each layer's packed tensors.

    A layer that lacks one of those, or has a float weight too, stays for `check_float` to refuse.
    """
    tensors = dict(checkpoint)
    modules = [name.removesuffix(".qweight") for name in checkpoint if name.endswith(".qweight")]
    for module in modules:
        names = [f"{module}.{kind}" for kind in _PARTS]
        if labels.packing == "awq" or names[-1] not in checkpoint:
            names.pop()
        if f"{module}.weight" in checkpoint or not all(name in checkpoint for name in names):
            continue
        parts = tuple(tensors.pop(name) for name in names)
        decoder = _find_decoder(module, parts, labels)
        tensors[f"{module}.weight"] = Stored(decoder.shape, dtype, CodedRead(decoder, parts))
    return tensors


def as_symmetric_read(read: CodedRead) -> CodedRead | None:
    """Return a `GptqDecoder`'s read as a `Decoder`'s, which has only codes and scales.

    Return None if the weight needs its zero points or its `g_idx`.
    """
    decoder = read.function
    assert isinstance(decoder, GptqDecoder)
    if decoder.is_reordered(read) or decoder.has_zero_points(read):
        return None
    qweight, scales = read.parts[:2]
    codes = Stored(decoder.shape, torch.int8, DerivedRead(decoder.read_codes, (qweight,)))
    symmetric = Decoder(f"int{decoder.bits}", Tensor.float, (1, decoder.group_size))
    return CodedRead(symmetric, (codes, transposed_matrix(scales)))


def _find_decoder(module: str, parts: tuple[Stored, ...], labels: Labels) -> GptqDecoder:
    """Return the decoder of a layer's tensors, whose shapes show its bits and its group size."""
    qweight, scales, qzeros, *g_idx = parts
    packing = str(labels.packing)
    has_words = qweight.dtype == qzeros.dtype == torch.int32
    has_matrices = all(len(part.shape) == 2 and 0 not in part.shape for part in (qweight, scales))
    if has_words and has_matrices and scales.dtype in FLOAT_TYPES:
        for bits in PACKED_BITS[packing]:
            columns = qweight.shape[0] if packing == "awq" else qweight.shape[0] * 32 // bits
            if g_idx and g_idx[0].shape:  # A column's last word may be padded.
                columns = g_idx[0].shape[0]
            for size in (*labels.group_sizes, columns):
                decoder = GptqDecoder(packing, bits, (scales.shape[1], columns), min(size, columns))
                if size > 0 and _has_shapes(decoder, parts):
                    return decoder

    shapes = ", ".join(f"{kind} {list(p.shape)}" for kind, p in zip(_PARTS, parts, strict=False))
    raise UserError(
        f"The tensors of {module} ({shapes}) fit no layout that its config.json names. Start from "
        "the float model that it was made from."
    )


def _has_shapes(decoder: GptqDecoder, parts: tuple[Stored, ...]) -> bool:
    """Return whether a layer's tensors have the shapes that this decoder expects."""
    rows, columns = decoder.shape
    if columns == 0 or (decoder.packing == "awq" and rows % 8):
        return False
    groups = ceil(columns / decoder.group_size)
    words_of_rows = ceil(rows * decoder.bits / 32)
    if decoder.packing == "awq":
        packed_shape = (columns, words_of_rows)
    else:
        packed_shape = (ceil(columns * decoder.bits / 32), rows)
    expected = [packed_shape, (groups, rows), (groups, words_of_rows), (columns,)]
    return [part.shape for part in parts] == expected[: len(parts)]


def _unpack_awq(words: Tensor, rows: slice) -> Tensor:
    """Unpack some rows of AWQ's words, [..., n, out / 8], as signed int8 [..., rows, n]."""
    selected = torch.arange(8 * words.shape[-1], device=words.device)[rows]
    shifts = constant(_AWQ_SHIFTS, words.device, torch.int32)[selected % 8]
    unsigned = (words[..., selected // 8] >> shifts) & 0x0F
    return (unsigned.to(torch.int8) - 8).mT
