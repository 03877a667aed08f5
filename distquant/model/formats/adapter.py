"""A PEFT LoRA adapter, merged into each of its base's tensors as that is read.

Every tensor of the adapter goes to exactly one of the base's, or the adapter is refused.
"""

import re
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

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT takes the first
SAVE_AGAIN = "Save it again; under DeepSpeed's ZeRO-3 or FSDP, gather the parameters first."
_HALF = re.compile(r"(?P<module>.*)\.lora_(?P<table>embedding_)?(?P<half>[AB])(\.weight)?")
_PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = ("base_layer", "modules_to_save")
_STILL_WRAPPED = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer|modules_to_save)(\.|$)")
# Each class of a family, and each release of transformers, puts its choice of these in a name.
_CONTAINERS = ("base_model", "model", "language_model", "transformer")


class MergedRead(DerivedRead):
    """Its parts are the base's tensor, A and B."""


@dataclass(frozen=True)
class Pair:
    a: Stored
    b: Stored
    is_table: bool  # it adapts an embedding


@dataclass(frozen=True)
class Adapter:
    """Names are those of the model that was trained, without PEFT's additions."""

    name: str
    settings: AdapterSettings
    pairs: dict[str, Pair]  # by module
    whole: Checkpoint  # tensors that take the place of the base's
    digest: str

    def saved(self, name: str) -> Stored | None:
        """Return what the adapter holds in place of one of the base's tensors."""
        found = (stored for key, stored in self.whole.items() if bare(key) == bare(name))
        return next(found, None)

    def unties(self, embedding: str, head: str) -> bool:
        """Whether it trained one of two tied modules. A grown table alone stays tied."""
        if self.settings.ensure_weight_tying:
            return False
        adapted = {bare(module) for module in self.pairs}
        return any(bare(m) in adapted or self.settings.saves(m) for m in (embedding, head))

    def with_grown_head(self, embedding: str, head: str, old: Stored) -> "Adapter":
        """A tied head grows with its embedding. If PEFT then adapts the embedding alone, it saves
        the grown table under that name alone."""
        table = self.saved(f"{embedding}.weight")
        if table is None or table.shape == old.shape or self.saved(f"{head}.weight"):
            return self
        if self.settings.saves(embedding):  # this table was trained, and the head's wasn't
            return self
        return replace(self, whole=self.whole | {f"{head}.weight": table})


def open_adapter(folder: Path, name: str) -> Adapter | None:
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    settings = read_settings(folder, name)
    file = next((folder / each for each in ADAPTER_FILES if (folder / each).is_file()), None)
    if file is None:
        raise UserError(
            f"{name} has an {ADAPTER_CONFIG}, and no {ADAPTER_FILES[0]}. Restore that; or if the "
            f"weights there hold the adapter already, remove {ADAPTER_CONFIG}."
        )
    pairs, whole = _sort_tensors(open_file(file), name)
    # Stored runs hold this digest, so it takes the values as the file spells them.
    stated = read_json(folder / ADAPTER_CONFIG)
    scaling = [stated.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    return Adapter(name, settings, pairs, whole, f"{checksum(file)}{scaling}")


def check_unwrapped(checkpoint: Checkpoint, name: str) -> None:
    """Refuse a whole model that was saved with PEFT's layers still in it."""
    if wrapped := next(filter(_STILL_WRAPPED.search, checkpoint), None):
        raise UserError(
            f"{name} was saved with its LoRA neither merged nor apart: it holds {wrapped}. "
            f"{MERGE_WITH_PEFT}"
        )


def _sort_tensors(tensors: Checkpoint, name: str) -> tuple[dict[str, Pair], Checkpoint]:
    halves: dict[tuple[str, bool], dict[str, Stored]] = {}
    whole: Checkpoint = {}
    for key, stored in tensors.items():
        if 0 in stored.shape:
            raise UserError(f"The adapter in {name} has no values in {key}. {SAVE_AGAIN}")
        words = key.removeprefix(_PEFT_PREFIX).split(".")
        if "original_module" in words:  # the base's copy of a module that was trained whole
            continue
        plain = ".".join(word for word in words if word not in _PEFT_WRAPPERS)
        if match := _HALF.fullmatch(plain):
            halves.setdefault((match["module"], bool(match["table"])), {})[match["half"]] = stored
        elif plain not in whole or "modules_to_save" not in words:  # PEFT saves some twice
            whole[plain] = stored
    pairs = {}
    for (module, is_table), found in halves.items():
        if module in pairs or [len(stored.shape) for stored in found.values()] != [2, 2]:
            raise UserError(
                f"The adapter in {name} doesn't have one matrix A and one matrix B for {module}. "
                f"{SAVE_AGAIN}"
            )
        pairs[module] = Pair(found["A"], found["B"], is_table)
    if not pairs:
        raise UserError(f"The adapter in {name} has none of its LoRA's tensors. {SAVE_AGAIN}")
    return pairs, whole


def bare(name: str) -> tuple[str, ...]:
    """Reduce a name to what all classes of its family agree on."""
    words = [word for word in name.split(".") if word not in _CONTAINERS]
    # Within a tower, `vision_model` is a level that transformers 5 leaves out. At the top, as in
    # Llama 4, it is all that tells the tower's blocks from the language model's.
    return (*words[:1], *(word for word in words[1:] if word != "vision_model"))


def find_places(adapter: Adapter, base: Checkpoint, spelt: Callable[[str], str]) -> dict[str, str]:
    """Map each tensor that the adapter changes, from the adapter's name for it to the base's.

    `spelt` gives a name as it is on disk, which an adapter from an older transformers has.
    """
    candidates: dict[tuple[str, ...], set[str]] = {}
    for name in base:
        for spelling in (name, spelt(name)):
            candidates.setdefault(bare(spelling), set()).add(name)
    places: dict[str, str] = {}
    for key in dict.fromkeys([*adapter.whole, *(f"{module}.weight" for module in adapter.pairs)]):
        found = sorted(candidates.get(bare(key), ()))
        found = [key] if key in found else found
        if len(found) != 1:
            why = f"could be {' or '.join(found)} of its base" if found else "its base lacks"
            raise UserError(
                f"The adapter in {adapter.name} has {key}, which {why}. {MERGE_WITH_PEFT}"
            )
        places[key] = found[0]
    last_keys = {place: key for key, place in places.items()}
    for key, place in places.items():
        if last_keys[place] != key:
            raise UserError(
                f"The adapter in {adapter.name} has both {key} and {last_keys[place]}, which are "
                f"one tensor of its base. {SAVE_AGAIN}"
            )
    return places


def merged(
    adapter: Adapter, base: Checkpoint, places: dict[str, str], transposed: bool
) -> Checkpoint:
    """Apply the adapter. In a `transposed` model, the blocks' weights are [in, out]."""
    tensors = dict(base)
    for key, stored in adapter.whole.items():
        original = base[places[key]]
        # A grown vocabulary adds rows. The config has grown with it, and is checked later.
        fixed = slice(None) if _in_a_block(key) else slice(1, None)
        if stored.shape[fixed] != original.shape[fixed]:
            raise _misfit(adapter, key)
        # As PEFT does, it is loaded in the base's type.
        read = DerivedRead(partial(_cast, original.dtype), (stored,))
        tensors[places[key]] = Stored(stored.shape, original.dtype, read)
    for module, pair in adapter.pairs.items():
        name = places[f"{module}.weight"]
        weight = tensors[name]
        turned = pair.is_table or (transposed and _in_a_block(name))
        if (pair.b.shape[0], pair.a.shape[1]) != (weight.shape[::-1] if turned else weight.shape):
            raise _misfit(adapter, module)
        rank = adapter.settings.rank(module)
        if (pair.a.shape[0], pair.b.shape[1]) != (rank, rank):
            raise UserError(
                f"The adapter in {adapter.name} has a rank of {pair.a.shape[0]} in {module}, and "
                f"its {ADAPTER_CONFIG} says {rank}. Use the one that belongs to these tensors."
            )
        merge = partial(_merge, adapter.settings.scale(module), turned, weight.dtype)
        tensors[name] = replace(weight, read=MergedRead(merge, (weight, pair.a, pair.b)))
    return tensors


def unmerged(checkpoint: Checkpoint) -> Checkpoint:
    """Digests are of these tensors, since a product's last digits may differ between processors."""
    return {
        name: stored.read.parts[0] if isinstance(stored.read, MergedRead) else stored
        for name, stored in checkpoint.items()
    }


def _in_a_block(name: str) -> bool:
    return any(word.isdecimal() for word in name.split("."))


def _misfit(adapter: Adapter, key: str) -> UserError:
    return UserError(
        f"In {adapter.name}, the adapter's {key} doesn't fit that of its base. Check "
        f"`base_model_name_or_path` in its {ADAPTER_CONFIG}."
    )


def _cast(dtype: Any, stored: Stored, rows: slice) -> Tensor:
    return stored.read(rows).to(dtype)


def _merge(
    scale: float, turned: bool, dtype: Any, weight: Stored, a: Stored, b: Stored, rows: slice
) -> Tensor:
    """Add in float32, and round once to the base's type, as PEFT does."""
    down = a.read(ALL_ROWS).float()
    up = b.read(ALL_ROWS).float()
    delta = (up @ down[:, rows]).t() if turned else up[rows] @ down
    return (weight.read(rows) + delta * scale).to(dtype).contiguous()
