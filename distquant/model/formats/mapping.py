"""Reading one tensor's bytes of a file, or mapping them for as long as the tensor lives.

safetensors and torch map a whole file for each tensor, and Python's `mmap` holds a file descriptor
for each mapping. A block of experts has hundreds of tensors, so we call the C library.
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
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Mapper:
    """Opens a file once, on first use. Another process that is sent this opens its own."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapper, ()

    def fill(self, path: Path, start: int, tensor: Tensor) -> None:
        """`tensor` is contiguous."""
        rest = tensor.view(-1).view(torch.uint8).numpy().data
        while rest:  # one call gives 2 GB at most
            if not (count := os.preadv(self._open(path), [rest], start)):
                raise OSError(f"{path} has been cut short")
            rest, start = rest[count:], start + count

    def _open(self, path: Path) -> int:
        if path not in self._descriptors:
            self._descriptors[path] = opened = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, opened)
        return self._descriptors[path]

    def map(self, path: Path, start: int, size: int, dtype: torch.dtype) -> Tensor:
        if not size:
            return torch.empty(0, dtype=dtype)
        descriptor, skipped = self._open(path), start % mmap.ALLOCATIONGRANULARITY
        if os.fstat(descriptor).st_size < start + size:  # reading would kill the process
            raise OSError(f"{path} has been cut short")
        access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE
        address = _libc.mmap(None, skipped + size, *access, descriptor, start - skipped)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        memory = (ctypes.c_char * size).from_address(address + skipped)
        weakref.finalize(memory, _libc.munmap, address, skipped + size).atexit = False
        octets = torch.frombuffer(memory, dtype=torch.uint8)
        return (octets.clone() if start % dtype.itemsize else octets).view(dtype)
