"""Lists the tensors in an export's files, for `distquant inspect`."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from distquant.model.formats.checkpoint import ALL_ROWS, Stored, open_file
from distquant.model.formats.codes import E8M0_TYPES
from distquant.model.formats.packing import decode_e8m0


@dataclass(frozen=True)
class Entry:
    """One tensor of a file, as `distquant inspect` shows it."""

    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # It is counted in bytes.
    # These are the least and the greatest scale: the tensor's own values if it holds scales, or
    # else those of the scales that go with it.
    scales: tuple[float, float] | None = None


def list_tensor_files(paths: Iterable[Path]) -> Iterator[Entry]:
    """Yield an entry for each tensor in these safetensors, torch or npz files.

    Only scales are read. Every other tensor is described from the file's header.
    """
    for path in sorted(paths):
        if path.suffix == ".npz":
            yield from _list_npz(path)
        else:
            yield from _list_checkpoint(path)


def _list_checkpoint(path: Path) -> Iterator[Entry]:
    """Yield an entry for each tensor in a safetensors or torch file."""
    for name, stored in open_file(path).items():
        # Targets call them `scale`, `scales` or `scaling_factor`.
        holds_scales = "scal" in name or "scal" in path.name
        scales = _scale_range(stored) if holds_scales else None
        dtype = str(stored.dtype).removeprefix("torch.")
        item_bytes = stored.dtype.itemsize if stored.dtype else 0
        yield Entry(path.name, name, dtype, stored.shape, prod(stored.shape) * item_bytes, scales)


def _scale_range(stored: Stored) -> tuple[float, float]:
    """Return the least and the greatest of some scales, which may be stored as exponents."""
    values = stored.read(ALL_ROWS)
    scales = decode_e8m0(values) if values.dtype in E8M0_TYPES else values.float()
    return float(scales.min()), float(scales.max())


def _list_npz(path: Path) -> Iterator[Entry]:
    """Yield an entry for each array in one layer's npz file."""
    with zipfile.ZipFile(path) as archive:
        scales = None
        if "weight_scale.npy" in archive.namelist():
            scale = np.load(archive.open("weight_scale.npy"))
            scales = float(scale.min()), float(scale.max())

        for member in archive.namelist():
            # Only the header is parsed, since `np.load` would read the whole array.
            with archive.open(member) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            name = member.removesuffix(".npy")
            size = prod(shape) * dtype.itemsize
            array_scales = None if name == "bias" else scales
            yield Entry(path.name, name, dtype.name, shape, size, array_scales)
