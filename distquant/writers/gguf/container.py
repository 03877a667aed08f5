"""Writing and opening a GGUF file, through the `gguf` package.

The package's writer wants each tensor whole, and its reader makes arrays for every token. So the
data is streamed here, and the vocabulary is skipped.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
)
from torch import Tensor

from distquant.base.tensorfile import as_bytes
from distquant.errors import UserError, first_line
from distquant.writers.listing import Entry

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as a file's header describes it."""

    name: str
    shape: tuple[int, ...]  # The slowest axis comes first, as in torch.
    ggml_type: GGMLQuantizationType

    @property
    def size(self) -> int:
        """The number of its bytes."""
        packet_size, packet_bytes = GGML_QUANT_SIZES[self.ggml_type]
        return prod(self.shape) // packet_size * packet_bytes


def add_metadata(writer: GGUFWriter, metadata: dict[str, Any]) -> None:
    """Add keys to a file's header, each with the type that llama.cpp reads such a value as."""
    for key, value in metadata.items():
        writer.add_key_value(key.format(arch=writer.arch), value, _VALUE_TYPES[type(value)])


def write_file(
    path: Path, writer: GGUFWriter, infos: list[TensorInfo], chunks: Iterable[Tensor]
) -> None:
    """Write the writer's metadata, and then these tensors, whose rows come in `chunks`."""
    _write_header(path, writer, infos)
    remaining = iter(chunks)
    with path.open("ab") as file:
        for info in infos:
            file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
            end = file.tell() + info.size
            while file.tell() < end:
                file.write(as_bytes(next(remaining)).data)
            assert file.tell() == end, info.name
        file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))


def file_bytes(writer: GGUFWriter, infos: list[TensorInfo]) -> int:
    """Return the size of the file that `write_file` would write."""
    with TemporaryDirectory() as scratch:
        header = Path(scratch, "header")
        _write_header(header, writer, infos)
        sizes = [header.stat().st_size, *(info.size for info in infos)]
    return sum(GGUFWriter.ggml_pad(size, GGUF_DEFAULT_ALIGNMENT) for size in sizes)


def _write_header(path: Path, writer: GGUFWriter, infos: list[TensorInfo]) -> None:
    for info in infos:
        # Given any other numpy type than bytes, the writer takes the shape as one of weights.
        writer.add_tensor_info(
            info.name, info.shape, np.dtype(np.float32), info.size, info.ggml_type
        )
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


class _TensorReader(GGUFReader):
    """A reader that steps over the metadata's arrays, since a vocabulary takes it seconds."""

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("<IQ", data, offset)
        end = offset + struct.calcsize("<IQ")
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        return end - offset, [], [], [GGUFValueType.ARRAY]


def open_file(path: Path) -> GGUFReader:
    """Map a GGUF file, to read its tensors and its scalar metadata. Refuse a damaged one."""
    try:
        return _TensorReader(path)
    except (OSError, ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise UserError(
            f"{path} is not a complete GGUF file, or has a type that the `gguf` package "
            f"doesn't know ({first_line(error)}). Fetch or export it again."
        ) from None


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Return the shape of one of a reader's tensors, with the slowest axis first."""
    return tuple(reversed(tensor.shape.tolist()))


def list_tensors(path: Path) -> Iterator[Entry]:
    """Yield an entry for each tensor in a GGUF file."""
    for tensor in open_file(path).tensors:
        type_name = tensor.tensor_type.name.lower()
        yield Entry(path.name, tensor.name, type_name, shape_of(tensor), int(tensor.n_bytes))
