"""Copying one tensor's bytes from a file, or mapping them for as long as the tensor lives.

safetensors and torch map a whole file for each tensor, and Python's `mmap` holds a file descriptor
for each mapping. A block of experts has hundreds of tensors, so this calls the C library instead.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (
    ctypes.c_void_p,  # address
    ctypes.c_size_t,  # length
    ctypes.c_int,  # protection
    ctypes.c_int,  # flags
    ctypes.c_int,  # file descriptor
    ctypes.c_int64,  # offset
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = -1


class Mapper:
    """Reads ranges of bytes from files, each of which it opens once, on first use."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new mapper, since another process must open the files for itself."""
        return Mapper, ()

    def fill(self, path: Path, start: int, tensor: Tensor) -> None:
        """Fill a contiguous tensor with the file's bytes from the offset `start` on."""
        unfilled = tensor.view(-1).view(torch.uint8).numpy().data
        while unfilled:  # One call reads 2 GB at most.
            count = os.preadv(self._open(path), [unfilled], start)
            if count == 0:
                raise OSError(f"{path} has been cut short")
            unfilled = unfilled[count:]
            start += count

    def map(self, path: Path, start: int, size: int, dtype: torch.dtype) -> Tensor:
        """Return `size` bytes of the file, from `start` on, as a flat tensor that maps them."""
        if size == 0:
            return torch.empty(0, dtype=dtype)
        descriptor = self._open(path)
        if os.fstat(descriptor).st_size < start + size:  # Reading past the end kills the process.
            raise OSError(f"{path} has been cut short")

        # A mapping must begin on a page boundary, so it takes in some bytes before the tensor.
        lead = start % mmap.ALLOCATIONGRANULARITY
        length = lead + size
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, length, protection, mmap.MAP_PRIVATE, descriptor, start - lead)
        if address == _MAP_FAILED:
            errno = ctypes.get_errno()
            raise OSError(errno, os.strerror(errno), str(path))

        memory = (ctypes.c_char * size).from_address(address + lead)
        unmap = weakref.finalize(memory, _libc.munmap, address, length)
        unmap.atexit = False  # Another thread may still be reading when Python exits.

        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        if start % dtype.itemsize:  # The values are misaligned in the file, and a copy aligns them.
            tensor = tensor.clone()
        return tensor.view(dtype)

    def _open(self, path: Path) -> int:
        """Return the file's descriptor, which stays open for as long as this mapper lives."""
        if path not in self._descriptors:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._descriptors[path] = descriptor
        return self._descriptors[path]
