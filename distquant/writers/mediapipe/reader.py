"""Reading a bundle's parameters back, by what its decode graph says of them."""

import mmap
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.errors import UserError, first_line
from distquant.model.formats.packing import unpack_int4
from distquant.quant.rounding import decode
from distquant.writers import BlockReader
from distquant.writers.common import by_block, row_slices
from distquant.writers.listing import Entry
from distquant.writers.mediapipe.bundles import graph_span
from distquant.writers.mediapipe.weights import SCALES

_TYPES = {
    getattr(schema.TensorType, name.upper()): name
    for name in ("float32", "float16", "int8", "int4")
}


@dataclass(frozen=True)
class _Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    row_scales: Tensor | None

    def rows(self, start: int = 0, stop: int | None = None) -> Tensor:
        row_size, count = self.size // self.shape[0], len(range(self.shape[0])[start:stop])
        data = np.fromfile(
            self.path, np.uint8, count * row_size, "", self.offset + start * row_size
        )
        raw = torch.from_numpy(data)
        values = unpack_int4(raw) if self.dtype == "int4" else raw.view(getattr(torch, self.dtype))
        return values.view(count, *self.shape[1:])


def entries(path: Path) -> Iterator[Entry]:
    parameters = _parameters(path)
    for name, stored in parameters.items():
        scales = stored.rows() if name.endswith(SCALES) else stored.row_scales
        extremes = None if scales is None else (float(scales.min()), float(scales.max()))
        yield Entry(path.name, name, stored.dtype, stored.shape, stored.size, extremes)


def block_reader(path: Path) -> BlockReader:
    parameters = _parameters(path)
    blocks = by_block(parameters, "blocks")
    return lambda block: _outer(parameters) if block is None else _block(blocks[block])


def _outer(parameters: dict[str, _Stored]) -> NamedTensors:
    head = "head.weight" if "head.weight" in parameters else "embedding.weight"
    names = {name: name for name in ("embedding.weight", "final_norm.weight")}
    for role, name in (names | {"head.weight": head}).items():
        for rows in row_slices(parameters[name].shape):
            yield role, _floats(parameters, name, rows.start, rows.stop)


def _block(parameters: dict[str, _Stored]) -> NamedTensors:
    return ((n, _floats(parameters, n, 0, None)) for n in parameters if not n.endswith(SCALES))


def _floats(parameters: dict[str, _Stored], name: str, start: int, stop: int | None) -> Tensor:
    stored = parameters[name]
    values = stored.rows(start, stop)
    if stored.dtype == "int4":
        return decode(values, parameters[name + SCALES].rows(start, stop).float())
    if stored.row_scales is not None:
        return decode(values, stored.row_scales[start:stop, None])
    return values


def _parameters(path: Path) -> dict[str, _Stored]:
    try:
        begin, end = graph_span(path)
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ)
        return dict(_stored_tensors(path, schema.Model.GetRootAs(mapped, begin), begin))
    except (OSError, ValueError, TypeError, KeyError, struct.error, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is missing, cut short or damaged ({first_line(error)}). Export it again."
        ) from None


def _stored_tensors(path: Path, model: Any, begin: int) -> Iterator[tuple[str, _Stored]]:
    graph = model.Subgraphs(model.SubgraphsLength() - 1)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        if tensor.Buffer() and (buffer := model.Buffers(tensor.Buffer())).Offset():
            dtype, shape = _TYPES[tensor.Type()], tuple(tensor.ShapeAsNumpy().tolist())
            scales = torch.tensor(tensor.Quantization().ScaleAsNumpy()) if dtype == "int8" else None
            stored = _Stored(path, dtype, shape, begin + buffer.Offset(), buffer.Size(), scales)
            yield tensor.Name().decode(), stored
