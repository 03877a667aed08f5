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


def as_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's row-major bytes on the host, without a copy where they already are so."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def whole_shapes(chunks: NamedTensors) -> dict[str, Tensor]:
    """Each name's whole tensor, on the meta device."""
    whole: dict[str, Tensor] = {}
    for name, chunk in chunks:
        shape = (len(whole[name]) + len(chunk), *chunk.shape[1:]) if name in whole else chunk.shape
        whole[name] = torch.empty(shape, dtype=chunk.dtype, device="meta")
    return whole


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Tensors that are all in hand, as a file that appears whole or not at all."""
    entries = sorted(tensors.items())
    with atomic(path, guarded=True) as temporary:
        write_safetensors(temporary, entries, entries)


def safetensors_bytes(shapes: NamedTensors) -> int:
    whole = whole_shapes(shapes)
    return 8 + len(_header(whole)[0]) + sum(tensor.nbytes for tensor in whole.values())


def _header(whole: dict[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Its text, and where each tensor starts after it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position, size = {}, 0
    # The widest types go first, which keeps every tensor aligned.
    for name, tensor in sorted(whole.items(), key=lambda item: -item[1].itemsize):
        position[name], size = size, size + tensor.nbytes
        header[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [position[name], size],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8), position


def write_safetensors(path: Path, shapes: NamedTensors, tensors: NamedTensors) -> None:
    """`shapes` announces `tensors`, usually as meta tensors, since the header comes first."""
    text, position = _header(whole := whole_shapes(shapes))
    end = {name: position[name] + tensor.nbytes for name, tensor in whole.items()}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        start = file.tell()
        for name, tensor in tensors:
            if (tensor.dtype, tensor.shape[1:]) != (whole[name].dtype, whole[name].shape[1:]):
                raise ValueError(f"{name} is not of the announced type and shape")
            file.seek(start + position[name])
            position[name] += file.write(as_bytes(tensor).data)
    if wrong := [name for name in whole if position[name] != end[name]]:
        raise ValueError(f"{wrong[0]} is not of the announced size")
