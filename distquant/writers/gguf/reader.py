"""Reading a GGUF file's tensors back into a model's own, for `verify` and `eval`.

The file may be anyone's. Its types are decoded by the `gguf` package, so `verify` also checks our
packing against that.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from math import isclose
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import MODEL_ARCH_NAMES, GGUFValueType, Keys, quants
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.errors import UserError
from distquant.model.layout import unfuse
from distquant.model.source import Source
from distquant.quant.formats import GGML_TYPES
from distquant.writers.common import row_slices
from distquant.writers.gguf.container import open_file, shape_of
from distquant.writers.gguf.families import family_of, model_pieces
from distquant.writers.gguf.hyperparameters import rope_tensors
from distquant.writers.gguf.pieces import Piece, join

_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)
_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
# These keys change no logit within a window. The count of blocks may include draft layers.
_FREE_KEYS = (Keys.LLM.CONTEXT_LENGTH, Keys.LLM.BLOCK_COUNT, Keys.LLM.VOCAB_SIZE)


def shard_paths(path: Path) -> list[Path]:
    """Return all the files of a model, given its export's folder or any one of its shards."""
    if path.is_dir():
        paths = sorted(path.glob("*.gguf"))
        if not paths or shard_paths(paths[0]) != paths:
            raise UserError(f"{path} doesn't hold the GGUF files of just one model. Name one file.")
        return paths
    shard = _SHARD_NAME.fullmatch(path.name)
    if shard is None:
        return [path]
    count = int(shard["count"])
    names = [f"{shard['stem']}-{n:05}-of-{count:05}{path.suffix}" for n in range(1, count + 1)]
    return [path.with_name(name) for name in names]


class ModelReader:
    """The tensors of a GGUF model, read as those of `source`, which it was made from."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path = path
        self._source = source
        self._files = [open_file(shard) for shard in shard_paths(path)]
        self._tensors = {tensor.name: tensor for file in self._files for tensor in file.tensors}
        if _EMBEDDING in self._tensors:  # llama.cpp ties the head of a file that has none.
            self._tensors.setdefault(_HEAD, self._tensors[_EMBEDDING])

    def check(self) -> None:
        """Refuse a file of another model, or with anything that scoring would leave out."""
        source = self._source
        self._check_metadata()
        unused = set(self._tensors)
        for block in (None, *range(source.arch.blocks)):
            for piece in model_pieces(source, block):
                unused.discard(self._tensor(piece).name)
        for name, expected in rope_tensors(source).items():
            stored = _floats(self._tensors[name], ...) if name in self._tensors else expected[:0]
            if stored.shape != expected.shape or not torch.allclose(stored, expected, rtol=1e-4):
                raise self._mismatch(f"its {name} doesn't give the config's rotary scaling")
            unused.discard(name)

        for name in sorted(unused - {_HEAD}):
            block_number = re.match(r"blk\.(\d+)\.", name)
            is_draft_layer = block_number and int(block_number[1]) >= source.arch.blocks
            if not (is_draft_layer and self._value(Keys.LLM.NEXTN_PREDICT_LAYERS)):
                raise self._mismatch(f"it has the further tensor {name}")

    def describe_types(self) -> str:
        """Name the types that hold a hundredth of the weights or more, as in `GGUF Q4_K + Q6_K`."""
        weights: Counter[str] = Counter()
        for file in self._files:
            for tensor in file.tensors:
                weights[tensor.tensor_type.name] += tensor.n_elements
        names = [name for name, count in weights.most_common() if count >= weights.total() / 100]
        return f"GGUF {' + '.join(names)}"

    def values(self, block: int | None) -> NamedTensors:
        """Yield a block's real values by role, or those of the tensors outside the blocks."""
        return self._outer() if block is None else self._block(block, packed=False)

    def codes(self, block: int, device: torch.device) -> NamedTensors:
        """Yield a block by role, with each matrix that is in one of our types still packed."""
        return self._block(block, packed=True)

    def _outer(self) -> NamedTensors:
        for piece in model_pieces(self._source, None):
            tensor = self._tensor(piece)
            if len(piece.shape) == 1:
                yield piece.origin, piece.restored(_floats(tensor, ...))
                continue
            for rows in row_slices(shape_of(tensor)):
                yield piece.origin, _floats(tensor, rows)
            # llama.cpp's converter may drop the rows that pad the vocabulary, which no token has.
            stored_rows = shape_of(tensor)[0]
            if stored_rows < piece.shape[0]:
                original = replace(self._source, shapes_only=False)
                padding = original.outer(piece.origin, slice(stored_rows, None))
                assert padding is not None
                yield piece.origin, padding.float()

    def _block(self, index: int, packed: bool) -> NamedTensors:
        small_tensors = {}
        for origin, same_origin in groupby(model_pieces(self._source, index), lambda p: p.origin):
            pieces = list(same_origin)
            if pieces[0].linears:
                yield from self._matrices(pieces, packed)
            else:
                stored = [_floats(self._tensor(piece), ...).view(piece.shape) for piece in pieces]
                small_tensors[origin] = join(pieces, stored)
        yield from self._source.arch.block(index).by_role(small_tensors).items()

    def _matrices(self, pieces: list[Piece], packed: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the layers of one linear module, and those of a stack one expert at a time."""
        tensors = [self._tensor(piece) for piece in pieces]
        linears = list(pieces[0].linears)
        ggml_type = _packed_type(pieces, tensors) if packed else None
        for expert, keys in enumerate(zip(*(linear.keys for linear in linears), strict=True)):
            index = expert if pieces[0].experts else ...
            if ggml_type:
                matrix = join(pieces, [torch.tensor(tensor.data[index]) for tensor in tensors])
            else:
                matrix = join(pieces, [_floats(tensor, index) for tensor in tensors])
                matrix = matrix.to(self._source.dtype) if packed else matrix
            for key, layer in zip(keys, unfuse(linears, matrix), strict=True):
                yield f"{key}.{ggml_type or 'weight'}", layer

    def _tensor(self, piece: Piece) -> Any:
        """Return the file's tensor for a piece, or refuse the file if it has none of that shape."""
        if piece.name not in self._tensors:
            raise self._mismatch(f"it lacks {piece.name}")
        tensor = self._tensors[piece.name]
        shape = shape_of(tensor)
        may_lack_rows = piece.name in (_EMBEDDING, _HEAD) and shape[1:] == piece.shape[1:]
        if may_lack_rows and 0.9 * piece.shape[0] < shape[0] < piece.shape[0]:
            return tensor
        if _without_ones(shape) != _without_ones(piece.shape):
            raise self._mismatch(
                f"its {piece.name} has the shape {list(shape)}, and not {list(piece.shape)}"
            )
        return tensor

    def _check_metadata(self) -> None:
        """Refuse a file whose hyperparameters would make llama.cpp compute another model."""
        family = family_of(self._source)
        expected = {Keys.General.ARCHITECTURE: MODEL_ARCH_NAMES[family.arch]}
        expected |= family.hyperparameters(self._source)
        for key, value in expected.items():
            stored = self._value(key)
            if stored is None or key in _FREE_KEYS:
                continue
            is_close = isinstance(value, float) and isclose(stored, value, rel_tol=1e-4)
            if stored != value and not is_close:
                raise self._mismatch(f"its {self._spelled(key)} is {stored}, and not {value}")

        factor = Keys.Rope.SCALING_FACTOR
        if (self._value(factor) in (None, 0, 1)) != (expected.get(factor) in (None, 1)):
            raise self._mismatch("only one of the two has rotary scaling")

    def _value(self, key: str) -> Any:
        """Return a number or a string of the metadata, or None if it has no such value."""
        field = self._files[0].get_field(self._spelled(key))
        if field is None or field.types[0] == GGUFValueType.ARRAY:
            return None
        return field.contents()

    def _spelled(self, key: str) -> str:
        return key.format(arch=MODEL_ARCH_NAMES[family_of(self._source).arch])

    def _mismatch(self, difference: str) -> UserError:
        return UserError(
            f"{self._path} is not a GGUF of {self._source.location.name}: {difference}. Give the "
            "model that it was made from."
        )


def _packed_type(pieces: list[Piece], tensors: list[Any]) -> str | None:
    """Return the type of a module's pieces, if its rows can be put together while packed."""
    names = {tensor.tensor_type.name.lower() for tensor in tensors}
    name = names.pop()
    if names or name not in GGML_TYPES:
        return None
    keeps_packets = all(p.unbroken_columns % GGML_TYPES[name].packet_size == 0 for p in pieces)
    return name if keeps_packets else None


def _floats(tensor: Any, index: Any) -> Tensor:
    """Decode a tensor of a file, or the part at this index of its first axis, into float32."""
    try:
        values = quants.dequantize(np.asarray(tensor.data[index]), tensor.tensor_type)
    except NotImplementedError:
        raise UserError(
            f"The `gguf` package can't decode {tensor.name}, which is in {tensor.tensor_type.name}."
        ) from None
    return torch.tensor(values)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
