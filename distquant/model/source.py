"""The float model that a job starts from. Tensors are read on demand, by role."""

import copy
import hashlib
import json
import logging
import socket
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import torch
from rich.filesize import decimal
from torch import Tensor
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from distquant.base.tensorfile import as_bytes
from distquant.errors import UserError, first_line
from distquant.model.architecture import Architecture, describe
from distquant.model.companions import companions
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    WEIGHT_FILES,
    Checkpoint,
    FileRead,
    Stored,
    open_checkpoint,
    redirected,
)
from distquant.model.formats.fp8 import Labels, dequantized
from distquant.model.formats.hub import (
    ADAPTER_CONFIG,
    Location,
    fetch_weights,
    folder_error,
    has_weights,
    locate,
    read_downloading,
)
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.formats.meta.source import open_meta_folder
from distquant.model.formats.meta.tokenizer import companion_folder
from distquant.model.layout import Tensors, numbered
from distquant.model.rotation import check_rotatable, read_rotated
from distquant.model.skeleton import (
    build_skeleton,
    check_tensors,
    expected_tensors,
    read_config,
    rename_to_model,
)
from distquant.model.vision import LANGUAGE_MODELS, STORED_PREFIX, split_checkpoint

log = logging.getLogger(__name__)

_SAMPLED_VALUES = 4096
_COPIED_VALUES = 1 << 24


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
    shapes_only: bool = False  # read meta tensors, to lay out a file before filling it
    copy_into: Literal["host", "pinned"] | None = None  # read at once; a mapping reads on first use
    rotated_from: "Source | None" = None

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

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        stored = self.checkpoint[name]
        if self.shapes_only:
            return torch.empty(stored.shape, dtype=self.dtype, device="meta")[rows]
        read, pinned = stored.read, self.copy_into == "pinned"
        if self.rotated:
            read = partial(read_rotated, self.checkpoint, self.arch, name, dtype=self.dtype)
        if self.copy_into is None or rows != ALL_ROWS:
            return read(rows).to(self.dtype)
        if self.rotated and name.startswith(f"{self.arch.family.blocks}."):  # rotation mixes rows
            return read(rows).pin_memory() if pinned else read(rows)
        whole = self._empty(stored.shape)
        # In pieces, since mapped pages count as memory until their tensor is dropped.
        step = max(1, _COPIED_VALUES // whole[0].numel())
        for start in range(0, len(whole), step):
            whole[start : start + step] = read(slice(start, start + step))
        return whole

    @property
    def has_vision(self) -> bool:
        return self.config_json["model_type"] in LANGUAGE_MODELS

    def stored_name(self, name: str) -> str:
        """As published checkpoints spell one of the model's own names."""
        return STORED_PREFIX * self.has_vision + self.arch.family.stored_name(name)

    def read_carried(self, name: str) -> Tensor:
        stored = self.carried[name]
        dtype = self.dtype if stored.dtype in FLOAT_TYPES else stored.dtype
        if self.shapes_only:
            return torch.empty(stored.shape, dtype=dtype, device="meta")
        return stored.read(ALL_ROWS).to(dtype)

    def block_names(self, index: int) -> dict[str, str]:
        """Name within the block -> name within the model."""
        prefix = f"{self.arch.family.blocks}.{index}."
        return {n.removeprefix(prefix): n for n in self.checkpoint if n.startswith(prefix)}

    def outer(self, name: str, rows: slice = ALL_ROWS) -> Tensor | None:
        """A tensor outside the blocks, such as `final_norm.bias`; None if the model has none."""
        role, kind = name.split(".")
        own_name = f"{self.arch.family.outer.get(role)}.{kind}"
        return self.read(own_name, rows) if own_name in self.checkpoint else None

    def block(self, index: int) -> Tensors:
        """A block's tensors by role: `q.weight`, `attn_norm.bias` and so on."""
        layout, names, stacks = self.arch.block(index), self.block_names(index), {}
        for linear in (linear for linear in layout.linears.values() if linear.experts):
            stacks[f"{linear.role}.weight"] = stack = self._empty(linear.shape)
            for matrix, module in zip(stack, numbered(linear.module, linear.experts), strict=True):
                matrix.copy_(self.checkpoint[names.pop(f"{module}.weight")].read(ALL_ROWS))
        return layout.by_role({key: self.read(name) for key, name in names.items()}) | stacks

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, pin_memory=self.copy_into == "pinned")

    def block_size(self, index: int) -> int:
        """The number of values in a block."""
        return sum(prod(self.checkpoint[name].shape) for name in self.block_names(index).values())

    @property
    def _small_files(self) -> Path:
        return companion_folder(self.location.folder, self.arch.vocab_size)

    def describe(self) -> str:
        size = f"{decimal(self.float_bytes)} in {self.dtype_name}{', rotated' * self.rotated}"
        return f"{self.location.name} ({self.arch.model_type}, {self.arch.blocks} blocks, {size})"

    def companions(self) -> dict[str, Path]:
        """The tokenizer's files, the generation settings and the licence."""
        return companions(self._small_files)

    @property
    def class_name(self) -> str:
        return str(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.config_json["model_type"]])

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def float_bytes(self) -> int:
        """The model's size in `dtype`, counting a tied head once."""
        head = self.arch.family.outer["head"] + ".weight"
        tensors = (self.checkpoint | self.carried).items()
        shapes = [stored.shape for name, stored in tensors if not (self.tied and name == head)]
        return sum(map(prod, shapes)) * self.dtype.itemsize

    @cached_property
    def fingerprint(self) -> str:
        """The config and a sample of every tensor: it tells a fine-tune from its base, and
        survives a move or resharding, without reading 800 GB. Rotation doesn't change it."""
        config = {k: v for k, v in self.original.config_json.items() if k not in _INCIDENTAL_KEYS}
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for name, stored in sorted((self.checkpoint | self.carried).items()):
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
        return tokenizer


_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


def open_source(
    location: Location, dtype: str = "auto", weights: bool = True, rotate: bool = False
) -> Source:
    """Without `weights` none are fetched, and absent ones are taken to match the config."""
    carried: Checkpoint = {}
    if is_meta_folder(location.folder):
        config_json, checkpoint = open_meta_folder(location.folder)
        skeleton = build_skeleton(config_json)
        arch = describe(skeleton)
    else:
        config_json, labels = read_config(location.folder, location.name)
        skeleton = build_skeleton(config_json)
        arch = describe(skeleton)
        if rotate:  # refuse before any download. A Meta folder holds a Llama, which rotates
            check_rotatable(skeleton, arch)
        if weights or has_weights(location):
            checkpoint = _float_checkpoint(location, labels)
            if config_json["model_type"] in LANGUAGE_MODELS:
                checkpoint, carried = split_checkpoint(checkpoint)
            checkpoint = rename_to_model(checkpoint, skeleton)
        else:
            stated = config_json.get("dtype") or config_json.get("torch_dtype") or "float32"
            checkpoint = expected_tensors(skeleton, getattr(torch, stated))
            if skeleton.config.tie_word_embeddings:
                del checkpoint[f"{arch.family.outer['head']}.weight"]
    tied = bool(skeleton.config.tie_word_embeddings) and _tie(checkpoint, arch)
    checkpoint = check_tensors(checkpoint, skeleton, location.name)
    # The checkpoint's type is that of a linear layer, since norms are sometimes kept in float32.
    own = checkpoint[f"{arch.family.blocks}.0.{arch.family.module_of('o')}.weight"].dtype
    own = own if own in FLOAT_TYPES else torch.float32
    resolved = own if dtype == "auto" else getattr(torch, dtype)
    source = Source(
        location, config_json, skeleton.config, arch, checkpoint, resolved, tied, carried
    )
    return _rotated(source) if rotate else source


def source_on_this_node(source: Source) -> Source:
    """A worker uses the driver's files where it sees them, and else fetches the shards it reads."""
    location = source.location
    if has_weights(location) or is_meta_folder(location.folder):
        return source
    if location.revision is None:
        raise UserError(
            f"The node {socket.gethostname()} can't see the model in {location.folder}. Put it on "
            "a disk that all nodes share, or pass a hub id."
        )
    here = locate(location.name, revision=location.revision)

    def fetching(read: FileRead) -> partial[Tensor]:
        return partial(read_downloading, here, str(read.path.relative_to(location.folder)), read)

    checkpoint = {name: redirected(stored, fetching) for name, stored in source.checkpoint.items()}
    return replace(source, location=here, checkpoint=checkpoint)


def _float_checkpoint(location: Location, labels: Labels) -> Checkpoint:
    fetch_weights(location)
    if not any((location.folder / name).exists() for name in WEIGHT_FILES):
        raise folder_error(location.folder, location.name, "weights")
    if (location.folder / ADAPTER_CONFIG).exists():
        log.warning(
            "%s holds an adapter too, which is left out unless it was merged.", location.name
        )
    if labels:
        log.warning(
            "%s is in FP8, so its weights are dequantized and rounded a second time. The float "
            "original would give a better result.",
            location.name,
        )
    return dequantized(open_checkpoint(location.folder), labels)


def _rotated(source: Source) -> Source:
    """Rotation unties the head, since it takes in the final norm's weight and the embedding
    doesn't."""
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    config_json = source.config_json | {"tie_word_embeddings": False}
    return replace(source, config_json=config_json, config=config, tied=False, rotated_from=source)


def _tie(checkpoint: Checkpoint, arch: Architecture) -> bool:
    """List one tensor under both names. Like transformers, keep two that differ apart."""
    names = [f"{arch.family.outer[role]}.weight" for role in ("embedding", "head")]
    found = [checkpoint[name] for name in names if name in checkpoint]
    if len(found) == 2 and not _equal(*found):
        return False
    checkpoint.update({name: found[0] for name in names if found})
    return True


def _equal(first: Stored, second: Stored) -> bool:
    chunks = (slice(start, start + 1024) for start in range(0, first.shape[0], 1024))
    return all(torch.equal(first.read(rows), second.read(rows)) for rows in chunks)


def _sample(stored: Stored) -> Tensor:
    """The start of three rows, far apart; all of a vector."""
    if len(stored.shape) < 2:
        return stored.read(ALL_ROWS)
    return stored.read(slice(None, None, max(1, (stored.shape[0] - 1) // 2)))[:, :_SAMPLED_VALUES]
