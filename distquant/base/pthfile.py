"""A `.pth` writer that holds one tensor at a time, where `torch.save` holds them all.

A `.pth` file is a zip archive. One record is a pickle of the saved object, in which each tensor's
storage is replaced by a key. The record `data/KEY` holds that storage's bytes.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from distquant.base.tensorfile import NamedTensors, as_bytes, whole_shapes

# Records are aligned as in torch's own files, since a mapped tensor starts where its record does.
_ALIGNMENT = 64
_PADDING_HEADER = struct.Struct("<2sH")  # A zip's extra field opens with its id and its length.
_PADDING_ID = b"FB"


class _Pickler(pickle.Pickler):
    """A pickler that, like `torch.save`, replaces each storage with the key of its record."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        # This maps a storage's identity to its key. Holding the storage as well keeps that
        # identity from being reused.
        self.storages: dict[int, tuple[str, UntypedStorage]] = {}

    def persistent_id(self, obj: object) -> tuple | None:
        """Return torch's reference to a storage, or None for an object to pickle as usual."""
        if isinstance(obj, TypedStorage):
            storage = obj._untyped_storage
            storage_type = getattr(torch, obj._pickle_storage_type())
            size = obj._size()
        elif isinstance(obj, UntypedStorage):
            storage = obj
            storage_type = UntypedStorage
            size = obj.nbytes()
        else:
            return None

        next_key = str(len(self.storages))
        key, _ = self.storages.setdefault(storage._cdata, (next_key, storage))
        return "storage", storage_type, key, "cpu", size


def write_pth(
    path: Path,
    shapes: NamedTensors,
    tensors: NamedTensors,
    build: Callable[[dict[str, Tensor]], object] = dict,
) -> None:
    """Stream `tensors` into a file that `torch.load` reads.

    The pickle comes first in the file, so `shapes` announces the tensors, usually as meta tensors.
    `build` is given a placeholder for each name, and returns the object to save. It may view or
    wrap placeholders, but not compute with them. Other tensors that it adds are saved as they are.
    """
    # The placeholders are never written, so they take addresses but no memory.
    placeholders = {
        name: torch.empty_like(shape, device="cpu") for name, shape in whole_shapes(shapes).items()
    }
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(build(dict(placeholders)))

    # Once the placeholders' storages are taken out, only those that `build` added are left.
    added_storages = pickler.storages
    pending_keys = {}
    for name, placeholder in placeholders.items():
        identity = placeholder.untyped_storage()._cdata
        if identity not in added_storages:
            raise ValueError(f"{name} was copied or left out of the saved object")
        pending_keys[name], _ = added_storages.pop(identity)

    with zipfile.ZipFile(path, "w") as archive:
        _add_record(archive, "data.pkl", [pickled.getbuffer()])
        _add_record(archive, "byteorder", [sys.byteorder.encode()])
        _add_record(archive, "version", [b"3\n"])
        for key, storage in added_storages.values():
            content = torch.empty(0, dtype=torch.uint8).set_(storage.cpu())
            _add_record(archive, f"data/{key}", [content.numpy().data])
        for name, chunks in groupby(tensors, key=lambda item: item[0]):
            if name not in pending_keys:
                raise ValueError(f"{name} was not announced, or its chunks are not in a row")
            key = pending_keys.pop(name)
            _add_record(archive, f"data/{key}", _checked_bytes(chunks, placeholders[name]))
    if pending_keys:
        raise ValueError(f"{next(iter(pending_keys))} is not of the announced size")


def _checked_bytes(chunks: NamedTensors, announced: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of one tensor's chunks, and check that they add up to what was announced."""
    size = 0
    for name, chunk in chunks:
        if chunk.dtype != announced.dtype or chunk.shape[1:] != announced.shape[1:]:
            raise ValueError(f"{name} is not of the announced type and shape")
        size += chunk.nbytes
        yield as_bytes(chunk).data
    if size != announced.nbytes:
        raise ValueError(f"{name} is not of the announced size")


def _add_record(archive: zipfile.ZipFile, name: str, parts: Iterable[bytes | memoryview]) -> None:
    """Append a record to the archive, with its header padded so that its content is aligned."""
    record = zipfile.ZipInfo(f"archive/{name}")  # Its date is fixed, so the bytes never vary.
    record.CRC = 0
    assert archive.fp is not None
    header_end = archive.fp.tell() + len(record.FileHeader(zip64=True)) + _PADDING_HEADER.size
    padding = -header_end % _ALIGNMENT
    record.extra = _PADDING_HEADER.pack(_PADDING_ID, padding) + bytes(padding)

    # Sizes aren't known when the header is written, and may exceed 4 GB.
    with archive.open(record, "w", force_zip64=True) as file:
        for part in parts:
            file.write(part)
