"""The float model that a job starts from. Tensors are read on demand, by role."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from rich.filesize import decimal
from torch import Tensor
from transformers import AutoTokenizer

from distquant.base.files import read_json
from distquant.base.paths import CARD
from distquant.base.tensorfile import as_bytes
from distquant.errors import UserError, first_line
from distquant.model.adapter_files import trained_files
from distquant.model.architecture import Architecture
from distquant.model.companions import companions
from distquant.model.deferred import Deferred, Lazy, LazyTensors
from distquant.model.formats.adapter import unmerged
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    CodedRead,
    Stored,
    eager,
    files_of,
    read_into,
)
from distquant.model.formats.hub import Location
from distquant.model.formats.meta.tokenizer import companion_folder
from distquant.model.layout import numbered
from distquant.model.names import DiskNames
from distquant.model.rotation import read_rotated
from distquant.model.skeleton import settings_text
from distquant.model.task import class_name
from distquant.model.vision import LANGUAGE_MODELS, STORED_PREFIX

_SAMPLED_VALUES = 4096
_COPIED_VALUES = 1 << 22
# What configs call the number of experts that a token goes to.
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_USUAL_CHOICES = 8


@dataclass(frozen=True)
class Source:
    location: Location
    config_json: dict[str, Any]  # as on disk, less any FP8 labels
    config: Any  # the language model's, as transformers understands it, defaults included
    arch: Architecture
    checkpoint: Checkpoint  # by the model's own names, never rotated; a tied head is listed too
    dtype: torch.dtype  # what float tensors are computed and exported in
    tied: bool
    carried: Checkpoint = field(default_factory=dict)  # the vision tower, by its names on disk
    extras: Checkpoint = field(default_factory=dict)  # no block uses these: a classifier's head
    generates: bool = True  # False for a classifier or an embedding model
    names: DiskNames = field(default_factory=DiskNames)  # where the family's table doesn't say
    float32: frozenset[str] = frozenset()  # the tensors that stay in float32, whatever `dtype` is
    stored_bits: int | None = None  # of a code, if its config says that it is quantized
    adapter_digest: str | None = None  # of a LoRA adapter that is merged in
    checks_values: bool = False  # refuse a tensor that is not finite, as it is read
    shapes_only: bool = False  # read meta tensors, to lay out a file before filling it
    copy_into: Literal["host", "pinned"] | None = None  # read at once; a mapping reads on first use
    device: torch.device | None = None  # decodes and rotates what is read at once
    rotated_from: "Source | None" = None

    @property
    def has_weights(self) -> bool:
        """An outline has only their shapes."""
        return any(files_of(stored) for stored in self.checkpoint.values())

    @property
    def rotated(self) -> bool:
        return self.rotated_from is not None

    @property
    def original(self) -> "Source":
        """The model before rotation, read from the same files in the same way."""
        if (old := self.rotated_from) is None:
            return self
        return replace(
            self, config_json=old.config_json, config=old.config, tied=old.tied, rotated_from=None
        )

    @property
    def unmerged(self) -> "Source":
        """What digests are taken of, besides the adapter's own file."""
        if not self.adapter_digest:
            return self
        return replace(self, checkpoint=unmerged(self.checkpoint), carried=unmerged(self.carried))

    def in_type(self, dtype: str | None) -> "Source":
        """As an export in another type than the run's reads it."""
        return replace(self, dtype=getattr(torch, dtype), checks_values=True) if dtype else self

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        tensor = self._read(name, rows)
        return finite(tensor, name) if self.checks_values else tensor

    def _read(self, name: str, rows: slice) -> Tensor:
        stored = self.checkpoint[name]
        dtype = self._type_of(name, stored)
        if self.shapes_only:
            return Stored.of(torch.empty(stored.shape, dtype=dtype, device="meta")).read(rows)
        at_once = self.copy_into and rows == ALL_ROWS and all(stored.shape or [0])
        if not (at_once or self.rotated):
            return stored.read(rows).to(dtype)
        if not at_once:
            return read_rotated(self.checkpoint.__getitem__, self.arch, name, rows, self.dtype)
        whole = self._empty(stored.shape, dtype)
        if not self.rotated:
            return self._fill(whole, stored)
        rotated = partial(read_rotated, lambda n: eager(self.checkpoint[n], self.device), self.arch)
        # A block's rotation mixes rows, but a table's doesn't.
        pieces = [rows] if name.startswith(f"{self.arch.family.blocks}.") else _pieces(whole)
        for piece in pieces:
            whole[piece] = rotated(name, piece, self.dtype)
        return whole

    def _fill(self, whole: Tensor, stored: Stored) -> Tensor:
        if not read_into(whole, stored):
            read = eager(stored, self.device if isinstance(stored.read, CodedRead) else None).read
            for piece in _pieces(whole):
                whole[piece] = read(piece)
        return whole

    def _type_of(self, name: str, stored: Stored) -> Any:
        if stored.dtype not in (*FLOAT_TYPES, torch.float64) or name in self.float32:
            return stored.dtype
        return self.dtype

    @property
    def expert_share(self) -> float:
        """Of the tokens, that the average expert sees."""
        stated = (getattr(self.config, name, None) for name in _CHOICES)
        choices = next((n for n in stated if isinstance(n, int) and n > 0), _USUAL_CHOICES)
        return min(choices / self.arch.experts, 1.0) if self.arch.experts else 1.0

    @property
    def has_vision(self) -> bool:
        return self.config_json["model_type"] in LANGUAGE_MODELS

    def stored_name(self, name: str) -> str:
        """As published checkpoints spell one of the model's own names."""
        if self.arch.family.added and not self.has_vision:
            return self.names.of(name)
        return STORED_PREFIX * self.has_vision + self.arch.family.stored_name(name)

    def read_carried(self, name: str) -> Tensor:
        stored = self.carried.get(name) or self.extras[name]
        dtype = self._type_of(name, stored)
        if self.shapes_only:
            return torch.empty(stored.shape, dtype=dtype, device="meta")
        tensor = stored.read(ALL_ROWS)
        return tensor if dtype == tensor.dtype else finite(tensor.to(dtype), name)

    def block_names(self, index: int) -> dict[str, str]:
        """Name within the block -> name within the model."""
        prefix, names = f"{self.arch.family.blocks}.{index}.", self.arch.block(index).tensor_names
        return {name: prefix + name for name in names if prefix + name in self.checkpoint}

    def outer(self, name: str, rows: slice = ALL_ROWS) -> Tensor | None:
        """A tensor outside the blocks, such as `final_norm.bias`; None if the model has none."""
        return self.read(self.arch.outer[name], rows) if name in self.arch.outer else None

    def block(self, index: int) -> LazyTensors:
        """A block's tensors by role: `q.weight`, `attn_norm.bias` and so on."""
        layout, names, stacks = self.arch.block(index), self.block_names(index), {}
        for linear in (linear for linear in layout.linears.values() if linear.experts):
            for kind in ("weight", "bias"):
                own = [f"{module}.{kind}" for module in numbered(linear.module, linear.experts)]
                if own[0] in names:
                    parts = [self.checkpoint[names.pop(name)] for name in own]
                    stacks[f"{linear.role}.{kind}"] = self._experts(parts)
        return {**layout.by_role({key: self.read(name) for key, name in names.items()}), **stacks}

    def _experts(self, matrices: list[Stored]) -> Lazy:
        """Those that were published quantized stay so until they are used."""
        reads = [each.read for each in matrices if isinstance(each.read, CodedRead)]
        forms = {tuple((part.shape, part.dtype) for part in read.parts) for read in reads}
        if len(reads) < len(matrices) or len(forms) > 1:
            return self._stack(matrices, self.dtype)
        parts = zip(*(read.parts for read in reads), strict=True)
        stacks = tuple(self._stack(list(each), each[0].dtype) for each in parts)
        return Deferred(partial(_decoded, reads[0].function, self.dtype), stacks)

    def _stack(self, tensors: list[Stored], dtype: Any) -> Tensor:
        stack = self._empty((len(tensors), *tensors[0].shape), dtype)
        for place, stored in zip(stack, tensors, strict=True):
            self._fill(place, stored)
        return stack

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.copy_into == "pinned")

    def block_size(self, index: int) -> int:
        """The number of values in a block."""
        return sum(prod(self.checkpoint[name].shape) for name in self.block_names(index).values())

    @property
    def _small_files(self) -> Path:
        """An adapter may have added tokens, or changed the template."""
        folder = companion_folder(self.location.weights.folder, self.arch.vocab_size)
        return trained_files(self.location.folder, folder) if self.location.base else folder

    def describe(self) -> str:
        size = f"{decimal(self.float_bytes)} in {self.dtype_name}{', rotated' * self.rotated}"
        return f"{self.location.name} ({self.arch.model_type}, {self.arch.blocks} blocks, {size})"

    def companions(self) -> dict[str, Path]:
        """The tokenizer's files, the generation settings and the licence."""
        return companions(self._small_files)

    @property
    def card(self) -> Path | None:
        """The model's own. An adapter's comes before its base's."""
        cards = (each.folder / CARD for each in (self.location, self.location.weights))
        return next((path for path in cards if path.is_file()), None)

    @property
    def class_name(self) -> str:
        return class_name(self.config_json)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def float_bytes(self) -> int:
        """The model's size in `dtype`, counting a tied head once."""
        head = self.arch.family.outer["head"] + ".weight"
        tensors = (self.checkpoint | self.carried | self.extras).items()
        shapes = [stored.shape for name, stored in tensors if not (self.tied and name == head)]
        return sum(map(prod, shapes)) * self.dtype.itemsize

    @cached_property
    def fingerprint(self) -> str:
        """The config and a sample of every tensor: it tells a fine-tune from its base, and
        survives a move or resharding, without reading 800 GB. Rotation doesn't change it."""
        digest = hashlib.sha256(settings_text(self.original.config_json).encode())
        digest.update((self.adapter_digest or "").encode())
        for name, stored in sorted(unmerged(self.checkpoint | self.carried).items()):
            digest.update(f"{name}{stored.shape}{stored.dtype}".encode())
            digest.update(as_bytes(_sample(stored)).data)
        return digest.hexdigest()

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        name = self.location.name
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self._small_files, config=self.config, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # each tokenizer class fails in its own way
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"The tokenizer of {name} is code in its repository. If you trust that code, "
                    "pass --trust-remote-code."
                ) from None
            raise UserError(
                f"Can't load the tokenizer of {name} ({first_line(error)}). Put its tokenizer.json "
                "beside the weights."
            ) from None
        # With no files, transformers may build a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name} has no tokenizer. Put its tokenizer.json beside the weights.")
        self._check_vocabulary(len(tokenizer))
        return tokenizer

    def check_tokenizer_file(self) -> None:
        """For a job that only copies the tokenizer, and so needn't be able to load it."""
        if path := self.companions().get("tokenizer.json"):
            content = read_json(path)
            parts = (content.get("model") or {}).get("vocab"), content.get("added_tokens")
            self._check_vocabulary(sum(len(part or ()) for part in parts))

    def _check_vocabulary(self, tokens: int) -> None:
        # Embeddings are padded for the sake of kernels and shards, by up to a few thousand rows.
        if (rows := self.arch.vocab_size) - tokens > max(1024, rows // 10):
            raise UserError(
                f"The tokenizer of {self.location.name} has {tokens:,} tokens, and its embedding "
                f"{rows:,}. Put the tokenizer that belongs to these weights beside them."
            )


def finite(tensor: Tensor, name: str) -> Tensor:
    if tensor.is_meta or not (tensor.numel() and tensor.is_floating_point()):
        return tensor
    if all(end.isfinite() for end in tensor.aminmax()):
        return tensor
    raise UserError(
        f"The model has a non-finite value in {name}. Check the checkpoint, or use a wider --dtype."
    )


def _pieces(whole: Tensor) -> list[Any]:
    """Of its rows, so that it is never held twice."""
    step = max(1, _COPIED_VALUES // prod(whole.shape[1:]))
    return [slice(n, n + step) for n in range(0, len(whole), step)] if whole.dim() else [...]


def _decoded(decoder: Any, dtype: torch.dtype, *parts: Tensor) -> Tensor:
    return decoder.of_stack(*parts).to(dtype)


def _sample(stored: Stored) -> Tensor:
    """The start of three rows, far apart; all of a vector."""
    if len(stored.shape) < 2:
        return stored.read(ALL_ROWS)
    return stored.read(slice(None, None, max(1, (stored.shape[0] - 1) // 2)))[:, :_SAMPLED_VALUES]
