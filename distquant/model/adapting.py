"""Rebuilding the model that was trained, its config and its tensors, from a base and a LoRA."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.formats.adapter import (
    SAVE_AGAIN,
    Adapter,
    MergedRead,
    match_to_base,
    merge_adapter,
)
from distquant.model.formats.adapter_settings import ADAPTER_CONFIG
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, file_reads
from distquant.model.formats.hub import Location, fetch_tensor, locate_base
from distquant.model.own_code import check_own_code
from distquant.model.skeleton import parse_config, read_config

log = logging.getLogger(__name__)

# A trainer sets these keys of a config without changing what the model computes.
_TRAINER_KEYS = {
    "_name_or_path",
    "transformers_version",
    "architectures",
    "auto_map",
    "dtype",
    "use_cache",
    "pretraining_tp",
    "unsloth_version",
    "unsloth_fixed",
    "gradient_checkpointing",
    "model_name",
    "vocab_size",  # The adapter's embedding gives the vocabulary's size.
    "bos_token_id",
    "eos_token_id",  # New end tokens go to the generation settings.
    "pad_token_id",
}


def trained_config(
    adapter: Adapter, location: Location, base_config: dict[str, Any]
) -> dict[str, Any]:
    """Return the config that an adapter was trained under.

    That is the base's, unless a config.json beside the adapter changes what the model computes.
    A trainer records its changes there, such as the rope scaling for a longer context.
    """
    if base_config.get("has_lora_adapter"):  # Granite Speech has this.
        raise UserError(
            f"{location.name} applies its adapter only to prompts with audio, so it can't be "
            "merged. Quantize the language model that it was made from instead."
        )
    if location.base is None or not (location.folder / "config.json").is_file():
        return base_config

    trainer_config, _ = read_config(location.folder, location.name)
    check_own_code(trainer_config, location.folder, location.name)
    trained = parse_config(trainer_config)
    base = parse_config(base_config)
    base_vocab_size = base.get_text_config().vocab_size
    _check_grown_embedding(adapter, trained.get_text_config().vocab_size, base_vocab_size)

    same_class = trainer_config["model_type"] == base_config["model_type"]
    if not same_class:  # A trainer may have loaded only the language model of a vision checkpoint.
        trained = trained.get_text_config()
        base = base.get_text_config()
    changes = ", ".join(f"`{key}`" for key in _differing_keys(trained.to_dict(), base.to_dict()))
    if not changes:
        return base_config
    if not same_class:
        raise UserError(
            f"The config.json beside the adapter in {location.name} is of another model than its "
            f"base, {location.base.name}: they differ in {changes}. Remove it, or correct "
            f"`base_model_name_or_path` in {ADAPTER_CONFIG}."
        )

    log.info("Taking the config.json beside the adapter, which changes the base's %s", changes)
    set_vocab_size(trainer_config, base_vocab_size)
    return trainer_config


def set_vocab_size(config_json: dict[str, Any], size: int) -> None:
    """Set the language model's `vocab_size` in a config, in place."""
    config_json.get("text_config", config_json)["vocab_size"] = size


def apply_adapter(
    adapter: Adapter,
    base: Checkpoint,
    name_on_disk: Callable[[str], str],
    skeleton: Any,
    arch: Architecture,
) -> Checkpoint:
    """Return the base's tensors with an adapter merged in.

    Refuse an adapter that holds more or less than its settings say was trained. `name_on_disk`
    gives a name in `base` as the base's files spell it.
    """
    base_names = match_to_base(adapter, base, name_on_disk)
    _check_selected(adapter, base_names, arch)
    _check_complete(adapter, base_names, base, skeleton, arch)
    return merge_adapter(adapter, base, base_names, arch.family.transposed)


def is_merged_already(location: Location, adapted_tensors: Checkpoint) -> bool:
    """Return whether the full weights beside an adapter are its merged model, and not its base.

    Nothing in the folder says which they are. So this fetches one tensor of the base that the
    adapter names, and compares that with the folder's.
    """
    try:
        base = locate_base(location)
        if Path(base.name) == Path(location.name):
            return False
        for stored in adapted_tensors.values():
            if isinstance(stored.read, MergedRead) and _can_show_a_merge(stored.read):
                return _includes_lora(stored.read, base)
    except UserError as error:
        raise UserError(
            f"{location.name} has both an adapter and whole weights, and distquant can't tell "
            f"whether those hold the adapter already. {error} If they do, remove {ADAPTER_CONFIG}. "
            "If they are its base, set `base_model_name_or_path` there to this folder's path."
        ) from None
    return False


def _check_grown_embedding(adapter: Adapter, vocab_size: int, base_vocab_size: int) -> None:
    """Refuse an adapter that was trained with added tokens, and saved without their embedding."""
    has_table = any(stored.shape[:1] == (vocab_size,) for stored in adapter.replacements.values())
    if vocab_size > base_vocab_size and not has_table:
        raise UserError(
            f"The adapter in {adapter.name} lacks the embedding of {vocab_size:,} tokens that the "
            "config.json beside it says it was trained with. Save it again, with "
            "`save_embedding_layers=True`."
        )


def _differing_keys(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    """Yield the keys in which two configs, or their sub-configs, describe different models."""
    for key in sorted((first.keys() | second.keys()) - _TRAINER_KEYS):
        first_value: Any = first.get(key)
        second_value: Any = second.get(key)
        are_objects = isinstance(first_value, dict) and isinstance(second_value, dict)
        if key.endswith("_config") and are_objects:
            yield from _differing_keys(first_value, second_value)
        elif first_value != second_value and not key.endswith(("dropout", "pdrop")):
            yield key


def _check_selected(adapter: Adapter, base_names: dict[str, str], arch: Architecture) -> None:
    """Refuse a LoRA on a module that the adapter's settings don't select.

    PEFT would ignore that LoRA and vLLM would apply it, so it is unclear which model is meant.
    """
    # With `ensure_weight_tying`, PEFT copies the LoRA of a tied embedding or head to the other.
    tied_modules = arch.family.outer.values() if adapter.settings.ensure_weight_tying else ()
    for module in adapter.pairs:
        is_tied = base_names[f"{module}.weight"].removesuffix(".weight") in tied_modules
        if adapter.settings.targets(module) is False and not is_tied:
            raise UserError(
                f"The adapter in {adapter.name} has a LoRA on {module}, which its {ADAPTER_CONFIG} "
                "doesn't select. Use the one that belongs to these tensors."
            )


def _check_complete(
    adapter: Adapter,
    base_names: dict[str, str],
    base: Checkpoint,
    skeleton: Any,
    arch: Architecture,
) -> None:
    """Refuse an adapter that lacks a LoRA or a full tensor which its settings say was trained.

    Only the language model is checked, since the class that was trained may have had no tower.
    """
    settings = adapter.settings
    with_lora = {base_names[f"{module}.weight"] for module in adapter.pairs}
    replaced = {base_names[name] for name in adapter.replacements}
    blocks_prefix = f"{arch.family.blocks}."
    trained_name = _trained_name_function(base_names, blocks_prefix)

    for name, _ in skeleton.named_parameters(remove_duplicate=False):
        in_blocks = name.startswith(blocks_prefix) and name in base
        if not in_blocks and name not in arch.outside:
            continue
        if settings.ensure_weight_tying and name in skeleton.all_tied_weights_keys:
            continue

        module, _, kind = name.rpartition(".")
        takes_lora = isinstance(skeleton.get_submodule(module), nn.Linear | nn.Embedding | Conv1D)
        is_target = takes_lora and settings.targets(trained_name(module))
        if kind == "weight" and is_target and name not in with_lora:
            raise _incomplete_error(adapter, f"the LoRA of {module}")

        trains_bias = settings.bias == "all" or (settings.bias == "lora_only" and is_target)
        trained_in_full = settings.saves(trained_name(module)) or (kind == "bias" and trains_bias)
        if trained_in_full and name not in replaced:
            raise _incomplete_error(adapter, name)


def _incomplete_error(adapter: Adapter, missing: str) -> UserError:
    return UserError(
        f"The adapter in {adapter.name} lacks {missing}, which its {ADAPTER_CONFIG} says was "
        f"trained. {SAVE_AGAIN}"
    )


def _trained_name_function(base_names: dict[str, str], blocks_prefix: str) -> Callable[[str], str]:
    """Return a function that turns the base's name for a module into the trained model's name.

    The adapter's patterns were written for the class that was trained. That class may hold the
    language model under another prefix, such as `model.language_model.` in place of `model.`. Any
    adapted tensor in a block shows which prefix it has.
    """
    base_prefix = blocks_prefix.removesuffix(".").rpartition(".")[0] + "."
    trained_prefix = base_prefix
    for adapter_name, base_name in base_names.items():
        ending = base_name.removeprefix(base_prefix)
        if base_name.startswith(blocks_prefix) and adapter_name.endswith(ending):
            trained_prefix = adapter_name.removesuffix(ending)
            break

    def trained_name(module: str) -> str:
        if module.startswith(base_prefix):
            return trained_prefix + module.removeprefix(base_prefix)
        return module

    return trained_name


def _can_show_a_merge(read: MergedRead) -> bool:
    """Return whether merging this LoRA would have changed a weight in the folder's full weights.

    A LoRA of zeros would not. Nor would an embedding's, as PEFT saves that weight in the adapter.
    """
    weight, a, b = read.parts
    if file_reads(weight)[0].path == file_reads(a)[0].path:
        return False
    return all(matrix.read(ALL_ROWS).any() for matrix in (a, b))


def _includes_lora(read: MergedRead, base: Location) -> bool:
    """Return True if a weight is the base's plus its LoRA, and False if it is the base's alone.

    Refuse a weight that is neither.
    """
    weight, a, b = read.parts
    name = weight.name_on_disk
    original = fetch_tensor(base, name)
    if original.shape == weight.shape:
        values = weight.read(ALL_ROWS).float()
        without_lora = original.read(ALL_ROWS).to(weight.dtype)
        if torch.equal(values, without_lora.float()):
            return False

        with_lora = read.function(Stored.of(without_lora), a, b, ALL_ROWS).float()
        # A merge on another device, or in another type, rounds a few values the other way.
        lora_size = (without_lora.float() - with_lora).norm()
        if (values - with_lora).norm() < 0.5 * lora_size:
            return True
    raise UserError(f"Their {name} is neither that of {base.name}, nor that with the LoRA added.")
