"""A folder's tensors, listed from the headers and read only when asked for."""

import json
import logging
import pickle
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distquant.base.files import read_json
from distquant.base.tensorfile import DTYPE_NAMES
from distquant.errors import UserError, first_line
from distquant.model.formats.mapping import Mapper

log = logging.getLogger(__name__)

# In order of preference, as transformers has it. Each may be an index of shards.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DRAFT_FILES = "*mtp*.safetensors"  # as they are usually named
_DRAFT_TENSOR = re.compile(r"(.*\.)?(?P<layer>mtp[._]|layers\.\d+\.)")
# A shard that no index lists is left from an earlier save. The others are another format's.
_OF_A_SET = re.compile(r"model-\d+-of-\d+\.|adapter_model|consolidated")
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
ALL_ROWS = slice(None)
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@dataclass(frozen=True)
class Stored:
    """A tensor on disk. `read(rows)` maps the file, so memory is held only while the tensor is.
    Never write into what it returns."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None: a packed type that torch lacks
    read: Callable[[slice], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.dtype, DerivedRead(partial(_take, tensor), ()))

    def entry(self, number: int) -> "Stored":
        """One expert of a stack."""
        read = DerivedRead(partial(_read_entry, number), (self,))
        return Stored(self.shape[1:], self.dtype, read)


@dataclass(frozen=True)
class FileRead:
    """A `Stored.read` that can be pointed at another copy of its file."""

    path: Path
    function: Callable[[Path, Any, slice], Tensor]
    key: Any

    def __call__(self, rows: slice) -> Tensor:
        return self.function(self.path, self.key, rows)


@dataclass(frozen=True)
class DerivedRead:
    """A `Stored.read` that is computed as `function(*parts, rows)`."""

    function: Callable[..., Tensor]
    parts: tuple[Stored, ...]

    def __call__(self, rows: slice) -> Tensor:
        return self.function(*self.parts, rows)


@dataclass(frozen=True)
class CodedRead(DerivedRead):
    """Its parts are codes and scales, and `function` decodes some rows of one matrix of them."""

    stacked: bool = False  # the parts hold a matrix for each expert
    turned: bool = False  # and the stack has each of those transposed

    def __call__(self, rows: slice) -> Tensor:
        if not self.stacked:
            return super().__call__(rows)
        numbers = range(self.parts[0].shape[0])[rows]
        stack = torch.stack([self.matrix(number)(ALL_ROWS) for number in numbers])
        return stack.mT if self.turned else stack

    def matrix(self, number: int) -> "CodedRead":
        return CodedRead(self.function, tuple(part.entry(number) for part in self.parts))


Checkpoint = dict[str, Stored]


def redirected(stored: Stored, to: Callable[[Any], Callable[[slice], Tensor]]) -> Stored:
    """With each read of a file replaced."""
    if isinstance(read := stored.read, DerivedRead):
        parts = tuple(redirected(part, to) for part in read.parts)
        return replace(stored, read=replace(read, parts=parts))
    return replace(stored, read=to(read))


def files_of(stored: Stored) -> list[FileRead]:
    """The reads that it is made from. Of codes and scales, the codes' comes first."""
    if isinstance(read := stored.read, DerivedRead):
        return [each for part in read.parts for each in files_of(part)]
    return [read] if isinstance(read, FileRead) else []


def eager(stored: Stored, device: torch.device | None = None) -> Stored:
    """For tensors that will be used whole. Its files are read and not mapped, since each page
    fault takes a round trip on NFS. Any decoding is done on `device`."""

    def reading(read: Any) -> Callable[[slice], Tensor]:
        own = replace(read, function=_copy_record) if _is_plain(read) else read
        return lambda rows: own(rows).to(device)

    return redirected(stored, reading)


def read_into(tensor: Tensor, stored: Stored) -> bool:
    """Fill a tensor straight from the file, if that holds its very bytes."""
    read: Any = stored.read
    if possible := _is_plain(read) and stored.dtype == tensor.dtype:
        read.key.mapper.fill(read.path, read.key.start, tensor)
    return possible


def _is_plain(read: object) -> bool:
    return isinstance(read, FileRead) and read.function is _read_record and not read.key.view


def equal(first: Stored, second: Stored) -> bool:
    """Compare their values, some rows at a time."""
    if first.shape != second.shape:
        return False
    chunks = (slice(start, start + 1024) for start in range(0, prod(first.shape[:1]), 1024))
    return all(torch.equal(first.read(rows).float(), second.read(rows).float()) for rows in chunks)


def shard_names(weight_file: Path) -> list[str]:
    if weight_file.suffix != ".json":
        return [weight_file.name]
    names = sorted(set(read_json(weight_file).get("weight_map", {}).values()))
    if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise UserError(f"{weight_file} must map tensors to files in its folder. Copy it again.")
    return names


def open_checkpoint(folder: Path) -> Checkpoint:
    found = _weight_file(folder)
    if found is None:
        raise UserError(f"{folder} has no weights. It needs one of {', '.join(WEIGHT_FILES)}.")
    checkpoint = _open_listed(found)
    _check_not_stale(found, checkpoint)
    for path in _draft_files(folder, checkpoint):
        checkpoint = open_file(path) | checkpoint
    return checkpoint


def weight_paths(folder: Path) -> list[Path]:
    """List the files that `open_checkpoint` may read, without opening any but the indexes."""
    return [*_listed(folder), *_unlisted(folder)]


def is_draft(name: str) -> bool:
    """Whether a tensor that the model doesn't use may be of a layer that predicts further tokens,
    which only servers run."""
    return _DRAFT_TENSOR.match(name) is not None


def check_named_weights(config: dict[str, Any], folder: Path, name: str) -> None:
    """transformers reads the file that config.json names, if it names one, and servers don't."""
    named = config.get("transformers_weights")
    found = _weight_file(folder)
    if named and named not in ([found.name] if found else WEIGHT_FILES):
        raise UserError(
            f"The config.json of {name} says that its weights are in {named}, and servers would "
            "not look there. Give that file the usual name, and remove `transformers_weights`."
        )


def _weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def _open_listed(weight_file: Path) -> Checkpoint:
    """Of a tensor that several shards hold, take the one that the index names."""
    homes = read_json(weight_file)["weight_map"] if weight_file.suffix == ".json" else {}
    checkpoint: Checkpoint = {}
    for shard in shard_names(weight_file):
        for name, stored in open_file(weight_file.parent / shard).items():
            if name not in checkpoint or homes.get(name) == shard:
                checkpoint[name] = stored
    return checkpoint


def _check_not_stale(weight_file: Path, checkpoint: Checkpoint) -> None:
    """Saving shards over one whole file, or the reverse, can leave both. transformers then reads
    the whole file, and vLLM the shards."""
    index = weight_file.with_name(f"{weight_file.name}.index.json")
    shards = shard_names(index) if index.is_file() else [weight_file.name]
    if weight_file.name in shards or not all((index.parent / n).is_file() for n in shards):
        return
    sharded = _open_listed(index)
    for name in sorted(checkpoint.keys() | sharded.keys()):
        if not (name in checkpoint and name in sharded and equal(checkpoint[name], sharded[name])):
            raise UserError(
                f"{index.parent} holds two models, which differ in {name}: {weight_file.name}, and "
                f"the shards of {index.name}. Remove the one that you don't mean."
            )


def _listed(folder: Path) -> list[Path]:
    present = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    names = (name for path in present for name in (path.name, *shard_names(path)))
    return [folder / name for name in dict.fromkeys(names)]


def _unlisted(folder: Path) -> list[Path]:
    listed = _listed(folder)
    paths = sorted(folder.glob("[!.]*.safetensors"))
    return [path for path in paths if path not in listed and not _OF_A_SET.match(path.name)]


def _draft_files(folder: Path, checkpoint: Checkpoint) -> list[Path]:
    """Find the draft layers that were added beside the model's files, and left out of its index.

    Servers read those. No loader reads another unlisted file, such as a trainer's value head.
    """
    found = []
    for path in _unlisted(folder):
        if path.match(DRAFT_FILES):
            found.append(path)
            continue
        with suppress(UserError):  # it needn't even be sound
            names = open_file(path)
            if names and all(_is_new_draft(name, checkpoint) for name in names):
                found.append(path)
    return found


def _is_new_draft(name: str, checkpoint: Checkpoint) -> bool:
    """A draft layer is one that the model lacks altogether. Its blocks' names look alike."""
    layer = _DRAFT_TENSOR.match(name)
    return layer is not None and not any(layer["layer"] in each for each in checkpoint)


def open_file(path: Path) -> Checkpoint:
    """The tensors of a safetensors file, or of a pickle, which is loaded weights-only."""
    try:
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or holds more than tensors; distquant never runs a pickle's code. "
            "Download it again, or save the model as safetensors."
        ) from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        # The hub's cache would link to the same bad copy again.
        first = f"Delete {path.resolve()}, then download" if path.is_symlink() else "Download"
        raise UserError(
            f"{path} is missing, cut short or damaged ({first_line(error)}). {first} it again; "
            "in a git clone, with `git lfs pull`."
        ) from None


def _list_safetensors(path: Path) -> Checkpoint:
    with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base, mapper, checkpoint = file.tell(), Mapper(), {}
    for name in sorted(header.keys() - {"__metadata__"}):
        (start, end), shape = header[name]["data_offsets"], tuple(header[name]["shape"])
        dtype = _DTYPES.get(header[name]["dtype"])
        record = _Record(name, dtype or torch.uint8, base + start, end - start, shape, mapper)
        checkpoint[name] = Stored(shape, dtype, FileRead(path, _read_record, record))
    return checkpoint


def _list_pickle(path: Path) -> Checkpoint:
    if zipfile.is_zipfile(path):
        tensors = torch.load(path, "meta", weights_only=True)
        read = _read_record
    else:
        tensors = _load_old_pickle(path, path.stat().st_mtime_ns)
        read = _read_old_pickle
    checkpoint, mapper = {}, Mapper()
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
            place = storage._checkpoint_offset or 0, storage.nbytes()
            view = tensor.stride(), int(tensor.storage_offset())
            record = _Record(name, tensor.dtype, *place, shape, mapper, view)
            checkpoint[name] = Stored(shape, tensor.dtype, FileRead(path, read, record))
    return checkpoint


@dataclass(frozen=True)
class _Record:
    """Where a tensor lies, so that reading it needn't parse the file again."""

    name: str
    dtype: torch.dtype
    start: int
    size: int
    shape: tuple[int, ...]
    mapper: Mapper
    view: tuple[tuple[int, ...], int] | None = None  # a pickled tensor's strides and offset


def _read_record(path: Path, record: _Record, rows: slice) -> Tensor:
    flat = record.mapper.map(path, record.start, record.size, record.dtype)
    if record.view is None:
        return _take(flat.view(record.shape), rows)
    return _take(flat.as_strided(record.shape, *record.view), rows)


def _copy_record(path: Path, record: _Record, rows: slice) -> Tensor:
    if not (record.shape and record.size and (wanted := range(record.shape[0])[rows])):
        return _read_record(path, record, rows)
    copy = torch.empty(wanted[-1] + 1 - wanted[0], *record.shape[1:], dtype=record.dtype)
    record.mapper.fill(path, record.start + wanted[0] * (record.size // record.shape[0]), copy)
    return copy[:: wanted.step]


def _read_old_pickle(path: Path, record: _Record, rows: slice) -> Tensor:
    return _take(_load_old_pickle(path, path.stat().st_mtime_ns)[record.name].detach(), rows)


def _read_entry(number: int, stack: Stored, rows: slice) -> Tensor:
    return _take(stack.read(slice(number, number + 1))[0], rows)


def _take(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.dim() else tensor


@lru_cache(maxsize=2)  # a block may straddle two shards
def _load_old_pickle(path: Path, modified: int) -> dict[str, Tensor]:
    tensors = torch.load(path, "cpu", weights_only=True)
    log.warning("%s is in the format before torch 1.6, which can only be loaded whole.", path.name)
    return tensors
