"""What `distquant inspect` shows of a tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

from distquant.model.formats.checkpoint import open_file
from distquant.model.source import ALL_ROWS


@dataclass(frozen=True)
class Entry:
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # bytes
    scales: tuple[float, float] | None = None  # least and greatest: its own values, or its scales'


def list_tensor_files(paths: Iterable[Path]) -> Iterator[Entry]:
    """For safetensors and torch files, where a scale is a tensor with `scal` in its name."""
    for path in sorted(paths):
        for name, stored in open_file(path).items():
            scales = None
            if "scal" in name or "scal" in path.name:
                values = stored.read(ALL_ROWS).float()
                scales = float(values.min()), float(values.max())
            dtype = str(stored.dtype).removeprefix("torch.")
            size = prod(stored.shape) * (stored.dtype.itemsize if stored.dtype else 0)
            yield Entry(path.name, name, dtype, stored.shape, size, scales)
