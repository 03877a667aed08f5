"""A PEFT LoRA adapter, merged into each of its base's tensors as that is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from pathlib import Path
from typing import Any

from torch import Tensor

from distquant.base.files import checksum, read_json
from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, DerivedRead, Stored, open_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WAY_OUT = "Merge it with PEFT's `merge_and_unload()`, `save_pretrained` that, and pass its folder."
# Settings under which an adapter computes something other than W + scale B A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "lora_bias": "LoRA with a bias of its own",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on parameters, such as stacked experts",
    "trainable_token_indices": "LoRA with trainable tokens",
}
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PAIR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(\.weight)?")
# Each class and each wrapper puts its own choice of these before a module's name.
_WRAPPERS = {"base_model", "model", "language_model", "transformer", "vision_model"}
_WRAPPERS |= {"base_layer", "modules_to_save"}


class MergedRead(DerivedRead):
    """Its first part is the base's tensor."""


@dataclass(frozen=True)
class Adapter:
    name: str
    settings: dict[str, Any]
    tensors: Checkpoint
    digest: str

    def saved(self, name: str) -> Stored | None:
        """What it holds in place of one of the base's tensors."""
        return next((t for own, t in self.tensors.items() if _bare(own) == _bare(name)), None)

    def unties(self, embedding: str, head: str) -> bool:
        """Whether it trained one of two tied modules. A grown table alone stays tied."""
        if self.settings.get("ensure_weight_tying"):
            return False
        trained = [_bare(pair[1]) for pair in map(_PAIR.fullmatch, self.tensors) if pair]
        copied = [_bare(name) for name in self.settings.get("modules_to_save") or ()]
        return any(_bare(m) in trained or _bare(m)[-1:] in copied for m in (embedding, head))


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    settings = read_json(folder / ADAPTER_CONFIG)
    kind, start = str(settings.get("peft_type")), str(settings.get("init_lora_weights"))
    other = [kind] * (kind != "LORA") + [v for key, v in _VARIANTS.items() if settings.get(key)]
    other += [f"LoRA that began from {start}"] * start.lower().startswith(_CHANGE_THE_BASE)
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        other.append(f"LoRA for {task}")
    if other:
        raise UserError(
            f"{name} holds an adapter of another kind than plain LoRA: {other[0]}. {_WAY_OUT}"
        )
    return settings


def open_adapter(folder: Path, name: str) -> Adapter | None:
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    settings = read_settings(folder, name)
    if not (file := next((folder / n for n in ADAPTER_FILES if (folder / n).is_file()), None)):
        raise UserError(
            f"{name} has an {ADAPTER_CONFIG}, and no {ADAPTER_FILES[0]}. Restore that; or if the "
            f"weights there hold the adapter already, remove {ADAPTER_CONFIG}."
        )
    scaling = [settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    return Adapter(name, settings, open_file(file), f"{checksum(file)}{scaling}")


def merged(
    adapter: Adapter, base: Checkpoint, spelt: Callable[[str], str], transposed: bool
) -> Checkpoint:
    """`spelt` gives a name as it is on disk, which an adapter from an older transformers has. In a
    `transposed` model, the blocks' weights are [in, out]."""
    names, base = {_bare(each): name for name in base for each in (spelt(name), name)}, dict(base)
    pairs: dict[str, dict[str, Stored]] = {}

    def find(name: str) -> str:
        if _bare(name) not in names:
            raise UserError(
                f"The adapter in {adapter.name} has {name}, which its base lacks. {_WAY_OUT}"
            )
        return names[_bare(name)]

    for name, stored in adapter.tensors.items():
        if pair := _PAIR.fullmatch(name):
            pairs.setdefault(pair[1], {})[f"{pair[2] or ''}{pair[3]}"] = stored
        elif "original_module" not in name:  # as PEFT does, in the base's own type
            own = base[find(name)]
            read = DerivedRead(partial(_cast, own.dtype), (stored,))
            base[find(name)] = Stored(stored.shape, own.dtype, read)
    for module, halves in pairs.items():
        weight, is_table = base[name := find(f"{module}.weight")], "embedding_A" in halves
        a, b = (halves.get("embedding_" * is_table + half) for half in "AB")
        turned = is_table or (transposed and any(map(str.isdecimal, name.split("."))))
        if not (a and b) or (b.shape[0], a.shape[1])[:: -1 if turned else 1] != weight.shape:
            raise UserError(
                f"The adapter's {module} doesn't fit that of its base. Check {ADAPTER_CONFIG}."
            )
        merge = partial(_merge, _scale(adapter.settings, module, a.shape[0]), turned, weight.dtype)
        base[name] = replace(weight, read=MergedRead(merge, (weight, a, b)))
    return base


def unmerged(checkpoint: Checkpoint) -> Checkpoint:
    """For digests, since a product's last digits may differ between processors."""
    return {
        n: s.read.parts[0] if isinstance(s.read, MergedRead) else s for n, s in checkpoint.items()
    }


def _bare(name: str) -> tuple[str, ...]:
    return tuple(word for word in name.split(".") if word not in _WRAPPERS)


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """Each pair's rank is in its shapes, so `rank_pattern` needn't be read."""
    own, patterns = module.removeprefix("base_model.model."), settings.get("alpha_pattern") or {}
    key = next((key for key in patterns if re.match(rf"(.*\.)?({key})$", own)), None)
    alpha = settings.get("lora_alpha", 8) if key is None else patterns[key]
    return alpha / (sqrt(rank) if settings.get("use_rslora") else rank)


def _cast(dtype: Any, stored: Stored, rows: slice) -> Tensor:
    return stored.read(rows).to(dtype)


def _merge(
    scale: float, turned: bool, dtype: Any, weight: Stored, a: Stored, b: Stored, rows: slice
) -> Tensor:
    """In float32, and rounded once to the base's type, as PEFT does."""
    down, up = a.read(ALL_ROWS).float(), b.read(ALL_ROWS).float()
    delta = (up @ down[:, rows]).t() if turned else up[rows] @ down
    return (weight.read(rows) + delta * scale).to(dtype).contiguous()
