"""The `Source`: the float model that a job starts from, whose tensors are read on demand."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from rich.filesize import decimal
from torch import Tensor

from distquant.base.paths import CARD
from distquant.base.tensorfile import as_bytes
from distquant.errors import UserError
from distquant.model.adapter_files import trained_files
from distquant.model.architecture import Architecture
from distquant.model.deferred import Deferred, Lazy, LazyTensors
from distquant.model.formats.adapter import unmerged
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    CodedRead,
    Stored,
    file_reads,
    read_into,
    with_copying_reads,
)
from distquant.model.formats.hub import Location
from distquant.model.formats.meta.tokenizer import side_file_folder
from distquant.model.layout import expert_names
from distquant.model.names import DiskNames
from distquant.model.rotation import read_rotated
from distquant.model.side_files import side_files
from distquant.model.skeleton import settings_text
from distquant.model.task import class_name
from distquant.model.tokenizer import check_vocabulary, count_tokens, load_tokenizer
from distquant.model.vision import LANGUAGE_MODELS, STORED_PREFIX

_SAMPLED_VALUES = 4096  # from each sampled row, for a fingerprint
_COPIED_VALUES = 1 << 22  # in one chunk, when a tensor is copied
# Configs have these names for the number of experts that each token goes to.
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_USUAL_TOP_K = 8


@dataclass(frozen=True)
class Source:
    """A model that `open_source` has opened: its config, its layout, and its tensors on disk.

    Whatever the files hold, reading gives the float model. Published codes are decoded, an adapter
    is merged in, and any rotation is applied.
    """

    location: Location
    config_json: dict[str, Any]  # as on disk, less any quantization labels
    config: Any  # the language model's, as transformers understands it, defaults included
    arch: Architecture
    checkpoint: Checkpoint  # by transformers' names, never rotated; a tied head is listed too
    dtype: torch.dtype  # the type in which float tensors are computed and exported
    tied: bool  # whether the head is the embedding
    # The language model uses neither of the next two. They are keyed by their names on disk.
    tower_tensors: Checkpoint = field(default_factory=dict)  # a vision or audio tower's
    unused_tensors: Checkpoint = field(default_factory=dict)  # all others, such as draft layers
    generates: bool = True  # False for a classifier or an embedding model
    names: DiskNames = field(default_factory=DiskNames)  # for a family whose table lacks them
    float32: frozenset[str] = frozenset()  # the tensors that stay in float32, whatever `dtype` is
    stored_bits: int | None = None  # the bits of a code, if the model was published quantized
    adapter_digest: str | None = None  # identifies a LoRA adapter that is merged in

    # These fields say how tensors are read.
    checks_values: bool = False  # refuse a tensor that is not finite
    shapes_only: bool = False  # give meta tensors, to lay out a file before filling it
    copy_into: Literal["host", "pinned"] | None = None  # copy to this memory; None maps the file
    device: torch.device | None = None  # where copied tensors are decoded and rotated
    rotated_from: "Source | None" = None  # the unrotated source, if reads are to be rotated

    @property
    def has_weights(self) -> bool:
        """Whether the tensors' values can be read. A config-only source has just their shapes."""
        return any(file_reads(stored) for stored in self.checkpoint.values())

    @property
    def rotated(self) -> bool:
        return self.rotated_from is not None

    @property
    def original(self) -> "Source":
        """The model before rotation, read from the same files in the same way."""
        unrotated = self.rotated_from
        if unrotated is None:
            return self
        return replace(
            self,
            config_json=unrotated.config_json,
            config=unrotated.config,
            tied=unrotated.tied,
            rotated_from=None,
        )

    @property
    def unmerged(self) -> "Source":
        """The model before any LoRA is added to its weights, which is what digests are taken of."""
        if not self.adapter_digest:
            return self
        return replace(
            self, checkpoint=unmerged(self.checkpoint), tower_tensors=unmerged(self.tower_tensors)
        )

    def in_type(self, dtype: str | None) -> "Source":
        """Return the source in the named type, such as `float16`, or unchanged for None.

        The new type may be narrower, so the result refuses any tensor that overflows it.
        """
        if not dtype:
            return self
        return replace(self, dtype=getattr(torch, dtype), checks_values=True)

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Read some rows of one of the language model's tensors, by transformers' name for it."""
        tensor = self._read(name, rows)
        return check_finite(tensor, name) if self.checks_values else tensor

    def read_unused(self, name: str) -> Tensor:
        """Read one of `tower_tensors` or `unused_tensors`, by its name on disk."""
        stored = self.tower_tensors.get(name) or self.unused_tensors[name]
        dtype = self._read_dtype(name, stored)
        if self.shapes_only:
            return torch.empty(stored.shape, dtype=dtype, device="meta")
        tensor = stored.read(ALL_ROWS)
        return tensor if dtype == tensor.dtype else check_finite(tensor.to(dtype), name)

    def outer(self, name: str, rows: slice = ALL_ROWS) -> Tensor | None:
        """Read a tensor outside the blocks by role, such as `final_norm.bias`, if there is one."""
        return self.read(self.arch.outer[name], rows) if name in self.arch.outer else None

    def block(self, index: int) -> LazyTensors:
        """Read a block's tensors, keyed by role: `q.weight`, `attn_norm.bias` and so on.

        Each layer of the block's experts comes as one stack, [experts, out, in].
        """
        layout = self.arch.block(index)
        unread = self.block_names(index)
        stacks = {}
        for linear in layout.linears.values():
            if not linear.experts:
                continue
            for kind in ("weight", "bias"):
                names = [
                    f"{module}.{kind}" for module in expert_names(linear.module, linear.experts)
                ]
                if names[0] in unread:
                    experts = [self.checkpoint[unread.pop(name)] for name in names]
                    stacks[f"{linear.role}.{kind}"] = self._read_experts(experts)

        dense = {name: self.read(full_name) for name, full_name in unread.items()}
        return {**layout.by_role(dense), **stacks}

    def block_names(self, index: int) -> dict[str, str]:
        """Map the name of each tensor within a block to its full name within the model."""
        prefix = f"{self.arch.family.blocks}.{index}."
        names = self.arch.block(index).tensor_names
        return {name: prefix + name for name in names if prefix + name in self.checkpoint}

    def block_size(self, index: int) -> int:
        """Return the number of values in a block's tensors."""
        return sum(prod(self.checkpoint[name].shape) for name in self.block_names(index).values())

    def stored_name(self, name: str) -> str:
        """Return how published checkpoints spell transformers' name for a tensor or a module."""
        if self.has_vision:
            return STORED_PREFIX + self.arch.family.stored_name(name)
        if self.arch.family.added:
            return self.names.of(name)
        return self.arch.family.stored_name(name)

    @property
    def expert_share(self) -> float:
        """The fraction of the tokens that the average expert sees. It is 1 in a dense model."""
        if not self.arch.experts:
            return 1.0
        stated = (getattr(self.config, key, None) for key in _TOP_K_KEYS)
        top_k = next((k for k in stated if isinstance(k, int) and k > 0), _USUAL_TOP_K)
        return min(top_k / self.arch.experts, 1.0)

    @property
    def has_vision(self) -> bool:
        """Whether the checkpoint is one of those that `vision.py` splits into text and a tower."""
        return self.config_json["model_type"] in LANGUAGE_MODELS

    @property
    def class_name(self) -> str:
        """The name of the transformers class that loads the model."""
        return class_name(self.config_json)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def float_bytes(self) -> int:
        """The model's size in `dtype`, counting a tied head once."""
        tensors = self.checkpoint | self.tower_tensors | self.unused_tensors
        if self.tied:
            tensors.pop(f"{self.arch.family.outer['head']}.weight", None)
        return sum(prod(stored.shape) for stored in tensors.values()) * self.dtype.itemsize

    def describe(self) -> str:
        """Describe the model for people, as in `org/name (llama, 32 blocks, 16 GB in bfloat16)`."""
        size = f"{decimal(self.float_bytes)} in {self.dtype_name}"
        if self.rotated:
            size += ", rotated"
        return f"{self.location.name} ({self.arch.model_type}, {self.arch.blocks} blocks, {size})"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the config and of a sample of every tensor.

        It tells a fine-tune from its base without reading the whole model. Moving, resharding or
        rotating the model doesn't change it.
        """
        digest = hashlib.sha256(settings_text(self.original.config_json).encode())
        digest.update((self.adapter_digest or "").encode())
        for name, stored in sorted(unmerged(self.checkpoint | self.tower_tensors).items()):
            digest.update(f"{name}{stored.shape}{stored.dtype}".encode())
            digest.update(as_bytes(_sample(stored)).data)
        return digest.hexdigest()

    def side_files(self) -> dict[str, Path]:
        """Return the files that exports copy, such as the tokenizer's and the licence, by name."""
        return side_files(self.side_file_folder)

    @property
    def card(self) -> Path | None:
        """The model card that came with the model, if any. An adapter's wins over its base's."""
        for location in (self.location, self.location.weights):
            if (location.folder / CARD).is_file():
                return location.folder / CARD
        return None

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        """Load the model's tokenizer. Refuse one that is missing, broken or another model's."""
        name = self.location.name
        tokenizer = load_tokenizer(self.side_file_folder, self.config, name, trust_remote_code)
        check_vocabulary(len(tokenizer), self.arch.vocab_size, name)
        return tokenizer

    def check_tokenizer_file(self) -> None:
        """Refuse another model's tokenizer.json, for a job that copies it without loading it."""
        path = self.side_files().get("tokenizer.json")
        if path:
            check_vocabulary(count_tokens(path), self.arch.vocab_size, self.location.name)

    @property
    def side_file_folder(self) -> Path:
        """The folder with the model's side files, including any that an adapter has changed."""
        folder = side_file_folder(self.location.weights.folder, self.arch.vocab_size)
        return trained_files(self.location.folder, folder) if self.location.base else folder

    def _read_dtype(self, name: str, stored: Stored) -> Any:
        """Return the type to read a tensor in: `dtype`, unless it is no float or stays float32."""
        if stored.dtype not in (*FLOAT_TYPES, torch.float64) or name in self.float32:
            return stored.dtype
        return self.dtype

    def _read(self, name: str, rows: slice) -> Tensor:
        """Read some rows of a tensor in the way that this source's fields ask for."""
        stored = self.checkpoint[name]
        dtype = self._read_dtype(name, stored)
        if self.shapes_only:
            return Stored.of(torch.empty(stored.shape, dtype=dtype, device="meta")).read(rows)

        has_values_in_rows = bool(stored.shape) and 0 not in stored.shape
        if self.copy_into and rows == ALL_ROWS and has_values_in_rows:
            copy = self._allocate(stored.shape, dtype)
            if self.rotated:
                self._fill_rotated(copy, name)
            else:
                self._fill(copy, stored)
            return copy

        if self.rotated:
            return read_rotated(self.checkpoint.__getitem__, self.arch, name, rows, self.dtype)
        return stored.read(rows).to(dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.copy_into == "pinned")

    def _fill(self, destination: Tensor, stored: Stored) -> None:
        """Copy a stored tensor's values into `destination`, decoding any codes on `device`."""
        if read_into(destination, stored):
            return
        device = self.device if isinstance(stored.read, CodedRead) else None
        read = with_copying_reads(stored, device).read
        for rows in _row_chunks(destination):
            destination[rows] = read(rows)

    def _fill_rotated(self, destination: Tensor, name: str) -> None:
        """Copy a tensor's rotated values into `destination`, rotating them on `device`."""

        def on_device(name: str) -> Stored:
            return with_copying_reads(self.checkpoint[name], self.device)

        # Rotation mixes the rows of a block's weight, but not those of the embedding or the head.
        is_in_block = name.startswith(f"{self.arch.family.blocks}.")
        for rows in [ALL_ROWS] if is_in_block else _row_chunks(destination):
            destination[rows] = read_rotated(on_device, self.arch, name, rows, self.dtype)

    def _read_experts(self, experts: list[Stored]) -> Lazy:
        """Read one layer of every expert as a stack.

        If all were published in the same quantized layout, the stack keeps their codes and scales,
        and decodes them on each use.
        """
        reads = [stored.read for stored in experts if isinstance(stored.read, CodedRead)]
        layouts = {_part_layouts(read) for read in reads}
        if len(reads) < len(experts) or len(layouts) > 1:
            return self._read_stack(experts, self.dtype)

        stacks = []
        # The first round takes every expert's codes, and the next ones take their scales.
        for parts in zip(*(read.parts for read in reads), strict=True):
            stacks.append(self._read_stack(list(parts), parts[0].dtype))
        return Deferred(partial(_decode_experts, reads[0].function, self.dtype), tuple(stacks))

    def _read_stack(self, tensors: list[Stored], dtype: Any) -> Tensor:
        """Read tensors of one shape into a single tensor, [len(tensors), *shape]."""
        stack = self._allocate((len(tensors), *tensors[0].shape), dtype)
        for destination, stored in zip(stack, tensors, strict=True):
            self._fill(destination, stored)
        return stack


def check_finite(tensor: Tensor, name: str) -> Tensor:
    """Return the tensor, or refuse the model if the tensor holds an infinity or a NaN."""
    if tensor.is_meta or tensor.numel() == 0 or not tensor.is_floating_point():
        return tensor
    lowest, highest = tensor.aminmax()
    if lowest.isfinite() and highest.isfinite():
        return tensor
    raise UserError(
        f"The model has a non-finite value in {name}. Check the checkpoint, or use a wider --dtype."
    )


def _row_chunks(tensor: Tensor) -> list[Any]:
    """Return indices that cover a tensor in chunks of rows, so that a copy never holds it twice."""
    if tensor.dim() == 0:
        return [...]
    step = max(1, _COPIED_VALUES // prod(tensor.shape[1:]))
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def _part_layouts(read: CodedRead) -> tuple[Any, ...]:
    """Return the shapes and types of a quantized weight's codes and scales."""
    return tuple((part.shape, part.dtype) for part in read.parts)


def _decode_experts(decoder: Any, dtype: torch.dtype, *parts: Tensor) -> Tensor:
    return decoder.decode_stack(*parts).to(dtype)


def _sample(stored: Stored) -> Tensor:
    """Read a sample for a fingerprint: all of a vector, or the start of three distant rows."""
    if len(stored.shape) < 2:
        return stored.read(ALL_ROWS)
    step = max(1, (stored.shape[0] - 1) // 2)
    return stored.read(slice(None, None, step))[:, :_SAMPLED_VALUES]
