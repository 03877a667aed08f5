"""What `distquant inspect` shows of a tensor."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from distquant.model.formats.checkpoint import ALL_ROWS, open_file
from distquant.model.formats.codes import EXPONENTS
from distquant.model.formats.packing import powers_of


@dataclass(frozen=True)
class Entry:
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # bytes
    scales: tuple[float, float] | None = None  # least and greatest: its own values, or its scales'


def list_tensor_files(paths: Iterable[Path]) -> Iterator[Entry]:
    """In safetensors and torch files, a scale is a tensor with `scal` in its name."""
    for path in sorted(paths):
        if path.suffix == ".npz":
            yield from _list_npz(path)
            continue
        for name, stored in open_file(path).items():
            scales = None
            if "scal" in name or "scal" in path.name:
                values = stored.read(ALL_ROWS)
                values = powers_of(values) if values.dtype in EXPONENTS else values.float()
                scales = float(values.min()), float(values.max())
            dtype = str(stored.dtype).removeprefix("torch.")
            size = prod(stored.shape) * (stored.dtype.itemsize if stored.dtype else 0)
            yield Entry(path.name, name, dtype, stored.shape, size, scales)


def _list_npz(path: Path) -> Iterator[Entry]:
    """From the arrays' headers, since numpy can only load an array whole."""
    with zipfile.ZipFile(path) as archive:
        scales = None
        if "weight_scale.npy" in archive.namelist():
            scale = np.load(archive.open("weight_scale.npy"))
            scales = float(scale.min()), float(scale.max())
        for member in archive.namelist():
            with archive.open(member) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            key, size = member.removesuffix(".npy"), prod(shape) * dtype.itemsize
            yield Entry(path.name, key, dtype.name, shape, size, None if key == "bias" else scales)
