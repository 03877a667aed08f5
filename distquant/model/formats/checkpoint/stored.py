"""Tensors that are known by their shapes and types, and whose values are read on demand.

A `Stored` tensor has a *read*: a function from a slice of rows to those rows' values. Reads form a
tree. Its leaves take bytes from files, and the reads above them decode, merge or rearrange those.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
ALL_ROWS = slice(None)
_ROWS_COMPARED_AT_ONCE = 1024

Read = Callable[[slice], Tensor]


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, of which `read(rows)` returns a slice along the first axis.

    Reading maps the file, so memory is in use only while the result lives. Never write into it.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a packed type that torch lacks
    read: Read

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        """Wrap a tensor that is already in memory, or on the meta device."""
        return cls(tuple(tensor.shape), tensor.dtype, DerivedRead(partial(take_rows, tensor), ()))

    def expert(self, number: int) -> "Stored":
        """Return one expert's part of a stack, which is this tensor's `[number]`."""
        read = DerivedRead(partial(_read_expert, number), (self,))
        return Stored(self.shape[1:], self.dtype, read)

    @property
    def name_on_disk(self) -> str:
        """The name that the tensor has in its file. For a quantized weight, that of its codes."""
        return file_reads(self)[0].key.name


Checkpoint = dict[str, Stored]


@dataclass(frozen=True)
class FileRead:
    """A read from one file. Replacing `path` points it at another copy of that file."""

    path: Path
    function: Callable[[Path, Any, slice], Tensor]
    key: Any  # tells `function` where the tensor lies; its `name` is the tensor's in the file

    def __call__(self, rows: slice) -> Tensor:
        return self.function(self.path, self.key, rows)


@dataclass(frozen=True)
class DerivedRead:
    """A read that is computed from other stored tensors, as `function(*parts, rows)`."""

    function: Callable[..., Tensor]
    parts: tuple[Stored, ...]

    def __call__(self, rows: slice) -> Tensor:
        return self.function(*self.parts, rows)


@dataclass(frozen=True)
class CodedRead(DerivedRead):
    """A read that decodes a quantized weight.

    Its parts are the codes, their scales and any global scale. `function` decodes some rows of one
    matrix from those.
    """

    stacked: bool = False  # the parts hold a matrix for each expert
    transposed: bool = False  # the model's stack has each of those matrices transposed

    def __call__(self, rows: slice) -> Tensor:
        if not self.stacked:
            return super().__call__(rows)
        # A stack's first axis counts its experts.
        experts = range(self.parts[0].shape[0])[rows]
        stack = torch.stack([self.expert(number)(ALL_ROWS) for number in experts])
        return stack.mT if self.transposed else stack

    @property
    def has_global_scale(self) -> bool:
        return len(self.parts) == 3

    def expert(self, number: int) -> "CodedRead":
        """Return the read of one expert's matrix in a stack, as its codes have it: [out, in]."""
        return CodedRead(self.function, tuple(part.expert(number) for part in self.parts))


def redirect_reads(stored: Stored, replace_read: Callable[[Any], Read]) -> Stored:
    """Return the tensor with `replace_read` applied to each leaf in its tree of reads."""
    read = stored.read
    if not isinstance(read, DerivedRead):
        return replace(stored, read=replace_read(read))
    parts = tuple(redirect_reads(part, replace_read) for part in read.parts)
    return replace(stored, read=replace(read, parts=parts))


def file_reads(stored: Stored) -> list[FileRead]:
    """List the file reads that a tensor is computed from. A quantized weight's codes come first."""
    read = stored.read
    if isinstance(read, FileRead):
        return [read]
    reads = []
    if isinstance(read, DerivedRead):
        for part in read.parts:
            reads += file_reads(part)
    return reads


def equal(first: Stored, second: Stored) -> bool:
    """Return whether two stored tensors have the same shape and values, whatever their types."""
    if first.shape != second.shape:
        return False
    height = first.shape[0] if first.shape else 1
    for start in range(0, height, _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        if not torch.equal(first.read(rows).float(), second.read(rows).float()):
            return False
    return True


def take_rows(tensor: Tensor, rows: slice) -> Tensor:
    """Return `tensor[rows]`. A scalar has no rows, and is returned as it is."""
    return tensor[rows] if tensor.dim() else tensor


def _read_expert(number: int, stack: Stored, rows: slice) -> Tensor:
    return take_rows(stack.read(slice(number, number + 1))[0], rows)
