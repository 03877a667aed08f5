"""A PEFT LoRA adapter, which is merged into each tensor of its base model as that is read.

Every tensor of the adapter must belong to exactly one of the base's, or the adapter is refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from distquant.base.files import checksum, read_json
from distquant.errors import UserError
from distquant.model.formats.adapter_settings import (
    ADAPTER_CONFIG,
    MERGE_WITH_PEFT,
    AdapterSettings,
    read_settings,
)
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, DerivedRead, Stored, open_file

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT prefers the first.
SAVE_AGAIN = "Save it again; under DeepSpeed's ZeRO-3 or FSDP, gather the parameters first."

_LORA_MATRIX = re.compile(
    r"(?P<module>.*)\.lora_(?P<embedding>embedding_)?(?P<letter>[AB])(\.weight)?"
)
_PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = ("base_layer", "modules_to_save")
_STILL_WRAPPED = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)(\.|$)")
# Each class of a family, and each release of transformers, puts its own choice of these in a name.
_CONTAINERS = ("base_model", "model", "language_model", "transformer")


class MergedRead(DerivedRead):
    """A read that adds a LoRA to a weight. Its parts are the base's weight, A and B."""


@dataclass(frozen=True)
class Pair:
    """The two matrices of one module's LoRA."""

    a: Stored  # [rank, in]
    b: Stored  # [out, rank]
    adapts_embedding: bool


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's settings and tensors.

    Modules and tensors are named as in the model that was trained, without PEFT's additions.
    """

    name: str
    settings: AdapterSettings
    pairs: dict[str, Pair]  # by module
    replacements: Checkpoint  # the tensors that were saved in full, and replace the base's
    digest: str

    def replacement(self, name: str) -> Stored | None:
        """Return the tensor that the adapter holds in place of one of the base's, if it has one."""
        for adapter_name, stored in self.replacements.items():
            if _canonical_name(adapter_name) == _canonical_name(name):
                return stored
        return None

    def unties(self, embedding: str, head: str) -> bool:
        """Return whether training has made a tied embedding and head differ.

        An embedding that only gained rows for new tokens stays tied.
        """
        if self.settings.ensure_weight_tying:
            return False
        with_lora = {_canonical_name(module) for module in self.pairs}
        return any(
            _canonical_name(module) in with_lora or self.settings.saves(module)
            for module in (embedding, head)
        )

    def with_grown_head(self, embedding: str, head: str, base_head: Stored) -> "Adapter":
        """Return the adapter with a replacement for a tied head that grew with the vocabulary.

        If PEFT puts a LoRA on the grown embedding only, it saves the grown table under the
        embedding's name only, though the head was trained with that table too.
        """
        table = self.replacement(f"{embedding}.weight")
        if table is None or table.shape == base_head.shape or self.replacement(f"{head}.weight"):
            return self
        if self.settings.saves(embedding):  # The saved table was trained, and the head's wasn't.
            return self
        return replace(self, replacements=self.replacements | {f"{head}.weight": table})


def open_adapter(folder: Path, name: str) -> Adapter | None:
    """Open the LoRA adapter in a folder, or return None if the folder has none."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    settings = read_settings(folder, name)
    files = [folder / file for file in ADAPTER_FILES if (folder / file).is_file()]
    if not files:
        raise UserError(
            f"{name} has an {ADAPTER_CONFIG}, and no {ADAPTER_FILES[0]}. Restore that; or if the "
            f"weights there hold the adapter already, remove {ADAPTER_CONFIG}."
        )
    pairs, replacements = _sort_tensors(open_file(files[0]), name)

    # Stored runs hold this digest, so it must take the values exactly as the file spells them.
    stated = read_json(folder / ADAPTER_CONFIG)
    scaling = [stated.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    return Adapter(name, settings, pairs, replacements, f"{checksum(files[0])}{scaling}")


def check_unwrapped(checkpoint: Checkpoint, model_name: str) -> None:
    """Refuse a full model that was saved with PEFT's wrapper layers still in it."""
    for name in checkpoint:
        if _STILL_WRAPPED.search(name):
            raise UserError(
                f"{model_name} was saved with its LoRA neither merged nor apart: it holds {name}. "
                f"{MERGE_WITH_PEFT}"
            )


def match_to_base(
    adapter: Adapter, base: Checkpoint, name_on_disk: Callable[[str], str]
) -> dict[str, str]:
    """Map the adapter's name for each tensor that it changes to that tensor's name in `base`.

    An adapter from an older transformers spells names as the base's files do, so `name_on_disk`
    must give that spelling for a name in `base`.
    """
    candidates = defaultdict(set)
    for name in base:
        for spelling in (name, name_on_disk(name)):
            candidates[_canonical_name(spelling)].add(name)

    base_names = {}
    for name in [*adapter.replacements, *(f"{module}.weight" for module in adapter.pairs)]:
        matches = sorted(candidates[_canonical_name(name)])
        if name in matches:
            matches = [name]
        if len(matches) != 1:
            why = f"could be {' or '.join(matches)} of its base" if matches else "its base lacks"
            raise UserError(
                f"The adapter in {adapter.name} has {name}, which {why}. {MERGE_WITH_PEFT}"
            )
        base_names[name] = matches[0]

    adapter_names = {base_name: name for name, base_name in base_names.items()}
    for name, base_name in base_names.items():
        if adapter_names[base_name] != name:
            raise UserError(
                f"The adapter in {adapter.name} has both {name} and {adapter_names[base_name]}, "
                f"which are one tensor of its base. {SAVE_AGAIN}"
            )
    return base_names


def merge_adapter(
    adapter: Adapter, base: Checkpoint, base_names: dict[str, str], transposed: bool
) -> Checkpoint:
    """Return the base's tensors with the adapter applied. Each is merged only when it is read.

    `base_names` comes from `match_to_base`. In a `transposed` model, blocks' weights are [in, out].
    """
    tensors = dict(base)
    for name, replacement in adapter.replacements.items():
        base_name = base_names[name]
        tensors[base_name] = _replaced_tensor(adapter, name, replacement, base[base_name])

    for module, pair in adapter.pairs.items():
        base_name = base_names[f"{module}.weight"]
        is_transposed = pair.adapts_embedding or (transposed and _is_in_block(base_name))
        tensors[base_name] = _merged_weight(adapter, module, tensors[base_name], is_transposed)
    return tensors


def unmerged(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with each weight as it was before a LoRA was added to it.

    Digests are taken of these tensors, since a product's last digits may differ between processors.
    """
    return {
        name: stored.read.parts[0] if isinstance(stored.read, MergedRead) else stored
        for name, stored in checkpoint.items()
    }


def _sort_tensors(tensors: Checkpoint, adapter_name: str) -> tuple[dict[str, Pair], Checkpoint]:
    """Sort an adapter file's tensors into LoRA pairs, by module, and tensors saved in full."""
    lora_matrices: dict[tuple[str, bool], dict[str, Stored]] = defaultdict(dict)
    replacements: Checkpoint = {}
    for saved_name, stored in tensors.items():
        if 0 in stored.shape:
            raise UserError(
                f"The adapter in {adapter_name} has no values in {saved_name}. {SAVE_AGAIN}"
            )
        parts = saved_name.removeprefix(_PEFT_PREFIX).split(".")
        if "original_module" in parts:  # This is the base's copy of a module trained in full.
            continue

        name = ".".join(part for part in parts if part not in _PEFT_WRAPPERS)
        match = _LORA_MATRIX.fullmatch(name)
        if match:
            adapts_embedding = match["embedding"] is not None
            lora_matrices[match["module"], adapts_embedding][match["letter"]] = stored
        elif name not in replacements or "modules_to_save" not in parts:  # PEFT saves some twice.
            replacements[name] = stored

    pairs = {}
    for (module, adapts_embedding), matrices in lora_matrices.items():
        dimensions = {letter: len(stored.shape) for letter, stored in matrices.items()}
        if module in pairs or dimensions != {"A": 2, "B": 2}:
            raise UserError(
                f"The adapter in {adapter_name} doesn't have one matrix A and one matrix B for "
                f"{module}. {SAVE_AGAIN}"
            )
        pairs[module] = Pair(matrices["A"], matrices["B"], adapts_embedding)
    if not pairs:
        raise UserError(
            f"The adapter in {adapter_name} has none of its LoRA's tensors. {SAVE_AGAIN}"
        )
    return pairs, replacements


def _canonical_name(name: str) -> tuple[str, ...]:
    """Reduce a module's or tensor's name to the parts that all classes of its family agree on."""
    parts = [part for part in name.split(".") if part not in _CONTAINERS]
    # Within a tower, `vision_model` is a level that transformers 5 leaves out. At the top, as in
    # Llama 4, it is all that tells the tower's blocks from the language model's.
    inner_parts = [part for part in parts[1:] if part != "vision_model"]
    return (*parts[:1], *inner_parts)


def _replaced_tensor(adapter: Adapter, name: str, replacement: Stored, original: Stored) -> Stored:
    """Return an adapter's replacement for a tensor, in the original's type, as PEFT loads it."""
    # Outside the blocks, new tokens may add rows. Those are checked later, against the config.
    first_fixed_axis = 0 if _is_in_block(name) else 1
    if replacement.shape[first_fixed_axis:] != original.shape[first_fixed_axis:]:
        raise _shape_error(adapter, name)
    read = DerivedRead(partial(_read_as, original.dtype), (replacement,))
    return Stored(replacement.shape, original.dtype, read)


def _merged_weight(adapter: Adapter, module: str, weight: Stored, transposed: bool) -> Stored:
    """Return a module's weight with its LoRA added. A `transposed` weight is [in, out]."""
    pair = adapter.pairs[module]
    out_features, b_rank = pair.b.shape
    a_rank, in_features = pair.a.shape
    shape = (in_features, out_features) if transposed else (out_features, in_features)
    if weight.shape != shape:
        raise _shape_error(adapter, module)

    rank = adapter.settings.rank(module)
    if a_rank != rank or b_rank != rank:
        raise UserError(
            f"The adapter in {adapter.name} has a rank of {a_rank} in {module}, and "
            f"its {ADAPTER_CONFIG} says {rank}. Use the one that belongs to these tensors."
        )

    add_lora = partial(_add_lora, adapter.settings.scale(module), transposed, weight.dtype)
    return replace(weight, read=MergedRead(add_lora, (weight, pair.a, pair.b)))


def _is_in_block(name: str) -> bool:
    """Return whether a tensor's name has a block's number in it."""
    return any(part.isdecimal() for part in name.split("."))


def _shape_error(adapter: Adapter, name: str) -> UserError:
    return UserError(
        f"In {adapter.name}, the adapter's {name} doesn't fit that of its base. Check "
        f"`base_model_name_or_path` in its {ADAPTER_CONFIG}."
    )


def _read_as(dtype: Any, stored: Stored, rows: slice) -> Tensor:
    return stored.read(rows).to(dtype)


def _add_lora(
    scale: float, transposed: bool, dtype: Any, weight: Stored, a: Stored, b: Stored, rows: slice
) -> Tensor:
    """Return some rows of `weight + scale * B @ A`, summed in float32 and rounded once, as by PEFT.

    A `transposed` weight gets the transpose of that product.
    """
    lora_a = a.read(ALL_ROWS).float()
    lora_b = b.read(ALL_ROWS).float()
    delta = (lora_b @ lora_a[:, rows]).t() if transposed else lora_b[rows] @ lora_a
    return (weight.read(rows) + delta * scale).to(dtype).contiguous()
