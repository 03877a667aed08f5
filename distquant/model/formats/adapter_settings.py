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

_IRRELEVANT_KEYS = {
    # These say who wrote the file, or act only in training.
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "merge_weights",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    # PEFT sets this by the layer's class, whatever the file says.
    "fan_in_fan_out",
    # Each of these tunes an initialization, and counts only if `init_lora_weights` names that.
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
}
# Any unknown key is refused. For these keys, the refusal gives the name that users know.
_VARIANT_NAMES = {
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
# Other initializations, such as PiSSA, subtract the adapter's first value from the base's weights.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# A null stands for a key's default, except in these two, which every LoRA needs.
_NEVER_NULL = ("r", "lora_alpha")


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
        """Return the rank of a module's LoRA."""
        return _value_for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """Return the factor by which a module's `B @ A` is multiplied before it is added."""
        rank = self.rank(module)
        alpha = _value_for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Return whether a module, or one that contains it, was trained and saved in full."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def targets(self, module: str) -> bool | None:
        """Return whether PEFT puts a LoRA on a module, or None if the file doesn't list targets.

        PEFT itself always writes the list out, so a file without one comes from another tool.
        """
        if self.target_modules in (None, "all-linear"):
            return None
        if self.saves(module) or _selects(self.exclude_modules, module):
            return False
        if not _selects(self.target_modules, module):
            return False
        # `layers_to_transform` doesn't limit a regular expression, or a module's full name.
        if isinstance(self.target_modules, str) or module in (self.target_modules or ()):
            return True
        return self._is_in_transformed_block(module)

    def _is_in_transformed_block(self, module: str) -> bool:
        """Return whether `layers_to_transform` is empty, or includes the module's block."""
        blocks = _as_list(self.layers_to_transform)
        if not blocks:
            return True
        for block_list in _as_list(self.layers_pattern or r"[^.]*"):
            match = re.match(rf"(?:^|.*?\.){block_list}\.(?P<block>\d+)\.", module)
            if match:
                return int(match["block"]) in blocks
        return False


_USED_KEYS = {setting.name for setting in fields(AdapterSettings)}


def read_settings(folder: Path, name: str) -> AdapterSettings:
    """Read an adapter's settings. Refuse anything but a plain LoRA, and any malformed value."""
    stated = read_json(folder / ADAPTER_CONFIG)
    kind = _unsupported_kind(stated)
    if kind:
        raise UserError(
            f"{name} holds an adapter of another kind than plain LoRA: {kind}. {MERGE_WITH_PEFT}"
        )

    values = {}
    for key, value in stated.items():
        if key not in _USED_KEYS or (value is None and key not in _NEVER_NULL):
            continue
        problem = _value_problem(key, value)
        if problem:
            raise UserError(
                f"In the {ADAPTER_CONFIG} of {name}, `{key}` is {value!r}: {problem}. Restore the "
                "value that the adapter was trained with."
            )
        values[key] = value
    return AdapterSettings(**values)


def _unsupported_kind(stated: dict[str, Any]) -> str | None:
    """Name the adapter's kind if it computes anything but `W + scale * B @ A`, or return None."""
    unchecked = dict(stated)
    peft_type = unchecked.pop("peft_type", None)
    if peft_type != "LORA":
        return str(peft_type)

    task = unchecked.pop("task_type", None)
    if task not in (None, "CAUSAL_LM"):
        return f"LoRA for {task}"

    init = unchecked.pop("init_lora_weights", True)
    if init is not None and str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
        return f"LoRA that began from {init}"

    for key, value in unchecked.items():
        if value and key not in _USED_KEYS and key not in _IRRELEVANT_KEYS:
            return _VARIANT_NAMES.get(key, f"LoRA with `{key}`, which distquant doesn't know")
    return None


def _value_problem(key: str, value: Any) -> str | None:
    """Say what is wrong with the value of a setting, or return None if nothing is."""
    match key:
        case "r":
            is_valid = type(value) is int and value > 0
            return None if is_valid else "a rank is a positive whole number"
        case "lora_alpha":
            is_valid = type(value) in (int, float) and isfinite(value)
            return None if is_valid else "an alpha is a number"
        case "rank_pattern":
            return _overrides_problem("r", value)
        case "alpha_pattern":
            return _overrides_problem("lora_alpha", value)
        case "use_rslora" | "ensure_weight_tying":
            return None if isinstance(value, bool) else "it must be true or false"
        case "bias":
            return None if value in ("none", "all", "lora_only") else "PEFT has no such choice"
        case "layers_to_transform":
            is_valid = all(type(block) is int for block in _as_list(value))
            return None if is_valid else "it must list blocks by their numbers"
        case "base_model_name_or_path" | "revision":
            return None if isinstance(value, str) else "it must be text"
    return _selection_problem(key, value)


def _overrides_problem(number_key: str, overrides: Any) -> str | None:
    """Say what is wrong with a map from patterns to values of the setting `number_key`."""
    if not isinstance(overrides, dict):
        return "it must map patterns to numbers"
    problems = [_patterns_problem(list(overrides))]
    problems += [_value_problem(number_key, number) for number in overrides.values()]
    return next((problem for problem in problems if problem), None)


def _selection_problem(key: str, value: Any) -> str | None:
    """Say what is wrong with a setting that selects modules by their names or by a pattern."""
    entries = _as_list(value)
    are_names = all(isinstance(entry, str) for entry in entries)
    if not are_names or (key == "modules_to_save" and not isinstance(value, list)):
        return "it must list modules by their names"
    if key == "layers_pattern" or isinstance(value, str):
        return _patterns_problem(entries)
    return None


def _patterns_problem(patterns: list[str]) -> str | None:
    """Describe the first pattern that is no valid regular expression, if there is one."""
    for pattern in patterns:
        try:
            re.compile(f"(.*)({pattern})")  # It must be valid inside a longer one, as it is used.
        except re.error as error:
            return f"{pattern!r} is no regular expression ({error.msg})"
    return None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _selects(selection: list[str] | str | None, module: str) -> bool:
    """Return whether a PEFT selection includes a module.

    A string is a regular expression for the whole name. A list holds endings of names.
    """
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection or ())


def _value_for_module(overrides: dict[str, Any], module: str, default: Any) -> Any:
    """Return the value of the first pattern that matches the end of a module's name, if any."""
    for pattern, value in overrides.items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default
