"""A `.pth` writer that holds one tensor at a time, where `torch.save` holds them all."""

import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from distquant.base.tensorfile import NamedTensors, as_bytes, whole_shapes

ALIGNMENT = 64  # As in torch's own files: mapped tensors start where their record does.


class Pickler(pickle.Pickler):
    """Pickles as `torch.save` does: a storage becomes the number of the record with its bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        # By the storage's identity. Holding the storage keeps that identity from being reused.
        self.records: dict[int, tuple[str, UntypedStorage]] = {}

    def persistent_id(self, obj: object) -> tuple | None:
        if isinstance(obj, TypedStorage):
            storage, kind = obj._untyped_storage, getattr(torch, obj._pickle_storage_type())
            size = obj._size()
        elif isinstance(obj, UntypedStorage):
            storage, kind, size = obj, UntypedStorage, obj.nbytes()
        else:
            return None
        key, _ = self.records.setdefault(storage._cdata, (str(len(self.records)), storage))
        return "storage", kind, key, "cpu", size


def write_pth(
    path: Path,
    shapes: NamedTensors,
    tensors: NamedTensors,
    build: Callable[[dict[str, Tensor]], object] = dict,
) -> None:
    """`shapes` announces `tensors`, usually as meta tensors, since the pickle comes first.

    `build` turns a placeholder for each name into the object to save. It may view or wrap
    placeholders, but not compute with them. Other tensors that it adds are saved as they are.
    """
    # The placeholders are never written, so they take addresses but no memory.
    whole = {name: torch.empty_like(t, device="cpu") for name, t in whole_shapes(shapes).items()}
    pickled = io.BytesIO()
    pickler = Pickler(pickled)
    pickler.dump(build(dict(whole)))
    records = pickler.records
    if lost := [name for name, t in whole.items() if t.untyped_storage()._cdata not in records]:
        raise ValueError(f"{lost[0]} was copied or left out of the saved object")
    pending = {name: records.pop(t.untyped_storage()._cdata)[0] for name, t in whole.items()}

    with zipfile.ZipFile(path, "w") as archive:
        add_record(archive, "data.pkl", [pickled.getbuffer()])
        add_record(archive, "byteorder", [sys.byteorder.encode()])
        add_record(archive, "version", [b"3\n"])
        for key, storage in records.values():
            content = torch.empty(0, dtype=torch.uint8).set_(storage.cpu())
            add_record(archive, f"data/{key}", [content.numpy().data])
        for name, chunks in groupby(tensors, key=lambda item: item[0]):
            if name not in pending:
                raise ValueError(f"{name} was not announced, or its chunks are not in a row")
            add_record(archive, f"data/{pending.pop(name)}", checked_bytes(chunks, whole[name]))
    if pending:
        raise ValueError(f"{next(iter(pending))} is not of the announced size")


def checked_bytes(chunks: NamedTensors, announced: Tensor) -> Iterable[memoryview]:
    size = 0
    for name, chunk in chunks:
        if (chunk.dtype, chunk.shape[1:]) != (announced.dtype, announced.shape[1:]):
            raise ValueError(f"{name} is not of the announced type and shape")
        size += chunk.nbytes
        yield as_bytes(chunk).data
    if size != announced.nbytes:
        raise ValueError(f"{name} is not of the announced size")


def add_record(archive: zipfile.ZipFile, name: str, parts: Iterable[bytes | memoryview]) -> None:
    record = zipfile.ZipInfo(f"archive/{name}")  # With a fixed date.
    record.CRC = 0
    assert archive.fp is not None
    padding = -(archive.fp.tell() + len(record.FileHeader(zip64=True)) + 4) % ALIGNMENT
    record.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    # Sizes aren't known when the header is written, and may exceed 4 GB.
    with archive.open(record, "w", force_zip64=True) as file:
        for part in parts:
            file.write(part)
