"""Listing and reading the tensors of one safetensors file or torch pickle."""

import json
import logging
import pickle
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TypeGuard

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distquant.base.tensorfile import DTYPE_NAMES
from distquant.errors import UserError, first_line
from distquant.model.formats.checkpoint.mapping import Mapper
from distquant.model.formats.checkpoint.stored import (
    ALL_ROWS,
    Checkpoint,
    FileRead,
    Read,
    Stored,
    redirect_reads,
    take_rows,
)

log = logging.getLogger(__name__)

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_HEADER_LENGTH_BYTES = 8  # A safetensors file opens with the length of its JSON header.


@dataclass(frozen=True)
class _Record:
    """Where a tensor's bytes lie in its file, so that reading it needn't parse the file again."""

    name: str
    dtype: torch.dtype
    start: int  # in bytes, from the start of the file
    size: int  # in bytes
    shape: tuple[int, ...]
    mapper: Mapper
    # A pickled tensor is a view into those bytes, with these strides and this offset.
    view: tuple[tuple[int, ...], int] | None = None


def open_file(path: Path) -> Checkpoint:
    """List the tensors of a safetensors file or a pickle. A pickle's code is never run."""
    try:
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or holds more than tensors; distquant never runs a pickle's code. "
            "Download it again, or save the model as safetensors."
        ) from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        # The hub's cache would link to the same bad copy again, unless that copy is deleted.
        remedy = f"Delete {path.resolve()}, then download" if path.is_symlink() else "Download"
        raise UserError(
            f"{path} is missing, cut short or damaged ({first_line(error)}). {remedy} it again; "
            "in a git clone, with `git lfs pull`."
        ) from None


def with_copying_reads(stored: Stored, device: torch.device | None = None) -> Stored:
    """Return the same stored tensor, but read by copying to `device` instead of mapping files.

    Use this for a tensor that will be needed whole, since on NFS each page fault of a mapping takes
    a round trip. Any decoding then happens on `device`.
    """

    def copying(read: Read) -> Read:
        if _is_contiguous_in_file(read):
            read = replace(read, function=_copy_rows)
        whole_words: list[Tensor] = []

        def copy(rows: slice) -> Tensor:
            # GPTQ's and AWQ's words lie across the rows, so each chunk of rows needs them all.
            # They are kept for as long as the returned tensor is, and so are copied only once.
            if rows == ALL_ROWS and whole_words:
                return whole_words[0]
            tensor = read(rows).to(device)
            if rows == ALL_ROWS and tensor.dtype == torch.int32:
                whole_words.append(tensor)
            return tensor

        return copy

    return redirect_reads(stored, copying)


def read_into(tensor: Tensor, stored: Stored) -> bool:
    """Fill `tensor` straight from a file that holds exactly its bytes. Else return False."""
    read = stored.read
    if not _is_contiguous_in_file(read) or stored.dtype != tensor.dtype:
        return False
    read.key.mapper.fill(read.path, read.key.start, tensor)
    return True


def _is_contiguous_in_file(read: Read) -> TypeGuard[FileRead]:
    """Return whether a read takes its values unchanged from consecutive bytes of one file."""
    return isinstance(read, FileRead) and read.function is _map_rows and read.key.view is None


def _list_safetensors(path: Path) -> Checkpoint:
    # The library checks the header, but doesn't tell where each tensor lies.
    with safe_open(path, "numpy"), path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
        data_start = file.tell()

    mapper = Mapper()
    checkpoint = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        start, end = header[name]["data_offsets"]
        shape = tuple(header[name]["shape"])
        dtype = _DTYPES.get(header[name]["dtype"])
        record = _Record(name, dtype or torch.uint8, data_start + start, end - start, shape, mapper)
        checkpoint[name] = Stored(shape, dtype, FileRead(path, _map_rows, record))
    return checkpoint


def _list_pickle(path: Path) -> Checkpoint:
    """List a pickle's tensors. Since torch 1.6 it is a zip file, which needn't be loaded whole."""
    if zipfile.is_zipfile(path):
        tensors = torch.load(path, "meta", weights_only=True)
        read_rows = _map_rows
    else:
        tensors = _load_old_pickle(path, path.stat().st_mtime_ns)
        read_rows = _read_old_pickle

    mapper = Mapper()
    checkpoint = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            continue
        storage = tensor.untyped_storage()
        record = _Record(
            name,
            tensor.dtype,
            start=storage._checkpoint_offset or 0,
            size=storage.nbytes(),
            shape=tuple(tensor.shape),
            mapper=mapper,
            view=(tensor.stride(), int(tensor.storage_offset())),
        )
        checkpoint[name] = Stored(record.shape, tensor.dtype, FileRead(path, read_rows, record))
    return checkpoint


def _map_rows(path: Path, record: _Record, rows: slice) -> Tensor:
    """Return some rows of a tensor, as a view of its bytes mapped from the file."""
    flat = record.mapper.map(path, record.start, record.size, record.dtype)
    if record.view is None:
        return take_rows(flat.view(record.shape), rows)
    strides, offset = record.view
    return take_rows(flat.as_strided(record.shape, strides, offset), rows)


def _copy_rows(path: Path, record: _Record, rows: slice) -> Tensor:
    """Return some rows of a contiguous tensor, copied from the file in one piece."""
    height = record.shape[0] if record.shape else 0
    selected = range(height)[rows]
    if not selected or not record.size:  # A scalar or an empty selection has no rows to copy.
        return _map_rows(path, record, rows)

    first_row = selected[0]
    copy = torch.empty(selected[-1] + 1 - first_row, *record.shape[1:], dtype=record.dtype)
    row_bytes = record.size // height
    record.mapper.fill(path, record.start + first_row * row_bytes, copy)
    return copy[:: selected.step]


def _read_old_pickle(path: Path, record: _Record, rows: slice) -> Tensor:
    tensors = _load_old_pickle(path, path.stat().st_mtime_ns)
    return take_rows(tensors[record.name].detach(), rows)


@lru_cache(maxsize=2)  # A block may straddle two shards.
def _load_old_pickle(path: Path, modified: int) -> dict[str, Tensor]:
    """Load a whole pickle from before torch 1.6. `modified` keeps the cache from going stale."""
    tensors = torch.load(path, "cpu", weights_only=True)
    log.warning("%s is in the format before torch 1.6, which can only be loaded whole.", path.name)
    return tensors
