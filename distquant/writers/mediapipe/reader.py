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
from distquant.model.formats.checkpoint import ALL_ROWS
from distquant.model.formats.packing import unpack_int4
from distquant.quant.rounding import decode
from distquant.writers import BlockReader
from distquant.writers.common import by_block, row_slices
from distquant.writers.listing import Entry
from distquant.writers.mediapipe.bundles import graph_offsets
from distquant.writers.mediapipe.weights import SCALES

_TYPE_NAMES = {
    schema.TensorType.FLOAT32: "float32",
    schema.TensorType.FLOAT16: "float16",
    schema.TensorType.INT8: "int8",
    schema.TensorType.INT4: "int4",
}
_DAMAGE_ERRORS = (OSError, ValueError, TypeError, KeyError, struct.error, zipfile.BadZipFile)


@dataclass(frozen=True, kw_only=True)
class _StoredParameter:
    """One parameter's place in a bundle. An INT8 weight also has its scales, from the graph."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    row_scales: Tensor | None

    def read(self, rows: slice = ALL_ROWS) -> Tensor:
        """Return some consecutive rows as they are stored, but with 4-bit codes unpacked."""
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.size // self.shape[0]
        data = np.fromfile(
            self.path,
            np.uint8,
            count=(stop - start) * row_bytes,
            offset=self.offset + start * row_bytes,
        )
        raw = torch.from_numpy(data)
        values = unpack_int4(raw) if self.dtype == "int4" else raw.view(getattr(torch, self.dtype))
        return values.view(stop - start, *self.shape[1:])


_Parameters = dict[str, _StoredParameter]


def list_parameters(path: Path) -> Iterator[Entry]:
    """Yield an entry for each parameter in a bundle, with the range of its scales."""
    for name, stored in _find_parameters(path).items():
        scales = stored.read() if name.endswith(SCALES) else stored.row_scales
        scale_range = None if scales is None else (float(scales.min()), float(scales.max()))
        yield Entry(path.name, name, stored.dtype, stored.shape, stored.size, scale_range)


def block_reader(path: Path) -> BlockReader:
    """Return a function that reads one block of a bundle, or the tensors outside the blocks."""
    parameters = _find_parameters(path)
    blocks = by_block(parameters, "blocks")

    def read(block: int | None) -> NamedTensors:
        if block is None:
            return _read_outer(parameters)
        return _read_block(blocks[block])

    return read


def _read_outer(parameters: _Parameters) -> NamedTensors:
    """Yield the embedding, the final norm and the head, dequantized and in chunks of rows."""
    for name in ("embedding.weight", "final_norm.weight", "head.weight"):
        is_tied_head = name == "head.weight" and name not in parameters
        stored_name = "embedding.weight" if is_tied_head else name
        for rows in row_slices(parameters[stored_name].shape):
            yield name, _dequantize(parameters, stored_name, rows)


def _read_block(parameters: _Parameters) -> NamedTensors:
    """Yield each of one block's parameters, dequantized."""
    for name in parameters:
        if not name.endswith(SCALES):
            yield name, _dequantize(parameters, name, ALL_ROWS)


def _dequantize(parameters: _Parameters, name: str, rows: slice) -> Tensor:
    """Return the real values of some rows of a parameter, which may be INT4, INT8 or float."""
    stored = parameters[name]
    values = stored.read(rows)
    if stored.dtype == "int4":
        group_scales = parameters[name + SCALES].read(rows)
        return decode(values, group_scales.float())
    if stored.row_scales is not None:
        return decode(values, stored.row_scales[rows, None])
    return values


def _find_parameters(path: Path) -> _Parameters:
    """Return where each parameter lies in a bundle, or refuse a bundle that is damaged."""
    try:
        begin, end = graph_offsets(path)
        with path.open("rb") as file:
            # Mapping up to the graph's end fails if the file is cut short.
            mapped = mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ)
        return _decode_graph_parameters(path, schema.Model.GetRootAs(mapped, begin), begin)
    except _DAMAGE_ERRORS as error:
        raise UserError(
            f"{path} is missing, cut short or damaged ({first_line(error)}). Export it again."
        ) from None


def _decode_graph_parameters(path: Path, model: Any, model_offset: int) -> _Parameters:
    """Return the parameters of a TFLite model's last subgraph, `decode`, which uses them all."""
    graph = model.Subgraphs(model.SubgraphsLength() - 1)
    parameters = {}
    for index in range(graph.TensorsLength()):
        tensor = graph.Tensors(index)
        buffer = model.Buffers(tensor.Buffer())
        # Only parameters lie after the flatbuffer, so only their buffers have an offset.
        if not buffer.Offset():
            continue

        dtype = _TYPE_NAMES[tensor.Type()]
        row_scales = None
        if dtype == "int8":
            row_scales = torch.tensor(tensor.Quantization().ScaleAsNumpy())
        parameters[tensor.Name().decode()] = _StoredParameter(
            path=path,
            dtype=dtype,
            shape=tuple(tensor.ShapeAsNumpy().tolist()),
            offset=model_offset + buffer.Offset(),
            size=buffer.Size(),
            row_scales=row_scales,
        )
    return parameters
