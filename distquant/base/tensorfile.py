"""A safetensors writer that holds one tensor at a time, where `save_file` holds them all."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distquant.base.files import atomic

# A name that comes several times in a row is one tensor, in chunks of rows.
NamedTensors = Iterable[tuple[str, Tensor]]

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_LENGTH_BYTES = 8  # A file opens with the length of its header, in this many bytes.
_HEADER_ALIGNMENT = 8


def as_bytes(tensor: Tensor) -> np.ndarray:
    """Return a tensor's row-major bytes on the host, without a copy if they are already so."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def whole_shapes(chunks: NamedTensors) -> dict[str, Tensor]:
    """Return a meta tensor for each name, with the shape of all its chunks of rows together."""
    whole: dict[str, Tensor] = {}
    for name, chunk in chunks:
        shape = list(chunk.shape)
        if name in whole:
            shape[0] += len(whole[name])
        whole[name] = torch.empty(shape, dtype=chunk.dtype, device="meta")
    return whole


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors that are all in memory to a safetensors file, atomically."""
    entries = sorted(tensors.items())
    with atomic(path, guarded=True) as temporary:
        write_safetensors(temporary, entries, entries)


def safetensors_bytes(shapes: NamedTensors) -> int:
    """Return the size of the file that `write_safetensors` would write for these shapes."""
    announced = whole_shapes(shapes)
    header, _ = _header_and_offsets(announced)
    return _LENGTH_BYTES + len(header) + sum(tensor.nbytes for tensor in announced.values())


def write_safetensors(path: Path, shapes: NamedTensors, tensors: NamedTensors) -> None:
    """Stream `tensors` into a safetensors file.

    The header comes first in the file, so `shapes` announces the tensors, usually as meta tensors.
    """
    announced = whole_shapes(shapes)
    header, offsets = _header_and_offsets(announced)
    written_bytes = dict.fromkeys(announced, 0)

    with path.open("wb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        data_start = file.tell()
        for name, chunk in tensors:
            whole = announced[name]
            if chunk.dtype != whole.dtype or chunk.shape[1:] != whole.shape[1:]:
                raise ValueError(f"{name} is not of the announced type and shape")
            file.seek(data_start + offsets[name] + written_bytes[name])
            written_bytes[name] += file.write(as_bytes(chunk).data)

    for name, whole in announced.items():
        if written_bytes[name] != whole.nbytes:
            raise ValueError(f"{name} is not of the announced size")


def _header_and_offsets(tensors: dict[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Return a safetensors file's JSON header, and each tensor's offset from the header's end."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets = {}
    end = 0
    # The widest types go first, which keeps every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets[name] = end
        end += tensor.nbytes
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offsets[name], end],
        }

    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(text) % _HEADER_ALIGNMENT
    return text + b" " * padding, offsets
