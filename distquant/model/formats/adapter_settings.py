"""PEFT's `adapter_config.json`. Each key is used, is known not to matter, or is refused by name."""

import re
from dataclasses import dataclass, field, fields
from math import isfinite, sqrt
from pathlib import Path
from typing import Any

from distquant.base.files import read_json
from distquant.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_WITH_PEFT = (
    "Merge it with PEFT's `merge_and_unload()`, `save_pretrained` that, and pass its folder."
)
# These act only in training, or say who wrote the file. PEFT sets `fan_in_fan_out` by the layer's
# class, whatever the file says. A start's own settings count only if `init_lora_weights` names it.
_IRRELEVANT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "merge_weights"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Any other key is refused too. These are the ones that users know by another name.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "lora_bias": "LoRA with a bias of its own",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on parameters, such as stacked experts",
    "trainable_token_indices": "LoRA with trainable tokens",
}
# The other starts, such as PiSSA, take their first value out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """The keys that say what a plain LoRA computes, with PEFT's names and defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    rank_pattern: dict[str, int] = field(default_factory=dict)
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = field(default_factory=list)
    bias: str = "none"
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """The factor of B A."""
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the module, or one above it, was trained whole."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def targets(self, module: str) -> bool | None:
        """Whether PEFT puts a LoRA on this module. It is None where the file doesn't list them:
        PEFT itself always writes the list out, so such a file is another tool's."""
        if self.target_modules in (None, "all-linear"):
            return None
        if self.saves(module) or _selects(self.exclude_modules, module):
            return False
        if isinstance(self.target_modules, str) or module in (self.target_modules or ()):
            return _selects(self.target_modules, module)
        return _selects(self.target_modules, module) and self._transforms(module)

    def _transforms(self, module: str) -> bool:
        """Whether the module's block is among `layers_to_transform`."""
        blocks = _as_list(self.layers_to_transform)
        if not blocks:
            return True
        for holder in _as_list(self.layers_pattern or r"[^.]*"):
            if match := re.match(rf"(?:^|.*?\.){holder}\.(?P<block>\d+)\.", module):
                return int(match["block"]) in blocks
        return False


def read_settings(folder: Path, name: str) -> AdapterSettings:
    stated = read_json(folder / ADAPTER_CONFIG)
    used = {spec.name for spec in fields(AdapterSettings)}
    if kind := _other_kind(stated, used):
        raise UserError(
            f"{name} holds an adapter of another kind than plain LoRA: {kind}. {MERGE_WITH_PEFT}"
        )
    # A null means the default, but for the two numbers that every LoRA needs.
    values = {
        key: value
        for key, value in stated.items()
        if key in used and (value is not None or key in ("r", "lora_alpha"))
    }
    for key, value in values.items():
        if problem := _problem(key, value):
            raise UserError(
                f"In the {ADAPTER_CONFIG} of {name}, `{key}` is {value!r}: {problem}. Restore the "
                "value that the adapter was trained with."
            )
    return AdapterSettings(**values)


def _other_kind(stated: dict[str, Any], used: set[str]) -> str | None:
    """Say what makes this adapter compute something other than W + scale B A, if anything does."""
    left = dict(stated)
    if (kind := left.pop("peft_type", None)) != "LORA":
        return str(kind)
    if (task := left.pop("task_type", None)) not in (None, "CAUSAL_LM"):
        return f"LoRA for {task}"
    start = left.pop("init_lora_weights", True)
    if start is not None and str(start).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        return f"LoRA that began from {start}"
    for key, value in left.items():
        if value and key not in used | _IRRELEVANT:
            return _VARIANTS.get(key, f"LoRA with `{key}`, which distquant doesn't know")
    return None


def _problem(key: str, value: Any) -> str | None:
    """Say what is wrong with a value, if anything is."""
    if key in ("rank_pattern", "alpha_pattern"):
        if not isinstance(value, dict):
            return "it must map patterns to numbers"
        number = "r" if key == "rank_pattern" else "lora_alpha"
        problems = [*map(_bad_pattern, value), *(_problem(number, n) for n in value.values())]
        return next(filter(None, problems), None)
    if key == "r":
        return None if type(value) is int and value > 0 else "a rank is a positive whole number"
    if key == "lora_alpha":
        return None if type(value) in (int, float) and isfinite(value) else "an alpha is a number"
    if key in ("use_rslora", "ensure_weight_tying"):
        return None if isinstance(value, bool) else "it must be true or false"
    if key == "bias":
        return None if value in ("none", "all", "lora_only") else "PEFT has no such choice"
    if key == "layers_to_transform":
        are_numbers = all(type(block) is int for block in _as_list(value))
        return None if are_numbers else "it must list blocks by their numbers"
    if key in ("base_model_name_or_path", "revision"):
        return None if isinstance(value, str) else "it must be text"
    are_names = all(isinstance(name, str) for name in _as_list(value))
    if not are_names or (key == "modules_to_save" and not isinstance(value, list)):
        return "it must list modules by their names"
    if key == "layers_pattern" or isinstance(value, str):
        return next(filter(None, map(_bad_pattern, _as_list(value))), None)
    return None


def _bad_pattern(pattern: str) -> str | None:
    try:
        re.compile(f"(.*)({pattern})")  # as it is used, within a longer one
    except re.error as error:
        return f"{pattern!r} is no regular expression ({error.msg})"
    return None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _selects(selection: list[str] | str | None, module: str) -> bool:
    """One string is a regular expression for the whole name, and a list holds its endings."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection or ())


def _by_pattern(patterns: dict[str, Any], module: str, default: Any) -> Any:
    matching = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, default)
