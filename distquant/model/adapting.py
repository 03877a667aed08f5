"""From a base and a LoRA adapter to the model that was trained: its config and its tensors."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.formats.adapter import SAVE_AGAIN, Adapter, MergedRead, find_places, merged
from distquant.model.formats.adapter_settings import ADAPTER_CONFIG
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, files_of
from distquant.model.formats.hub import Location, fetch_tensor, locate_base
from distquant.model.own_code import check_own_code
from distquant.model.skeleton import parse_config, read_config

log = logging.getLogger(__name__)

# A trainer sets these without changing what the model computes. The vocabulary's size comes from
# the adapter's embedding, and its end tokens go to the generation settings.
_TRAINERS_KEYS = {
    *("_name_or_path", "transformers_version", "architectures", "auto_map", "dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "vocab_size", "pretraining_tp"),
    *("unsloth_version", "unsloth_fixed", "gradient_checkpointing", "model_name"),
}


def trained_config(
    adapter: Adapter, location: Location, base_config: dict[str, Any]
) -> dict[str, Any]:
    """Return the base's config, with any settings that a config.json beside the adapter changes.

    That is where a trainer records what it changed, such as the rope scaling for a longer context.
    """
    if base_config.get("has_lora_adapter"):  # as Granite Speech
        raise UserError(
            f"{location.name} applies its adapter only to prompts with audio, so it can't be "
            "merged. Quantize the language model that it was made from instead."
        )
    if location.base is None or not (location.folder / "config.json").is_file():
        return base_config
    stated = read_config(location.folder, location.name)[0]
    check_own_code(stated, location.folder, location.name)
    theirs = parse_config(stated)
    ours = parse_config(base_config)
    rows = theirs.get_text_config().vocab_size
    has_table = any(stored.shape[:1] == (rows,) for stored in adapter.whole.values())
    if rows > ours.get_text_config().vocab_size and not has_table:
        raise UserError(
            f"The adapter in {location.name} lacks the embedding of {rows:,} tokens that the "
            "config.json beside it says it was trained with. Save it again, with "
            "`save_embedding_layers=True`."
        )
    same_class = stated["model_type"] == base_config["model_type"]
    if not same_class:  # a trainer may have loaded only the language model of a vision checkpoint
        theirs = theirs.get_text_config()
        ours = ours.get_text_config()
    changed = ", ".join(_differences(theirs.to_dict(), ours.to_dict()))
    if not changed:
        return base_config
    if not same_class:
        raise UserError(
            f"The config.json beside the adapter in {location.name} is of another model than its "
            f"base, {location.base.name}: they differ in {changed}. Remove it, or correct "
            f"`base_model_name_or_path` in {ADAPTER_CONFIG}."
        )
    log.info("Taking the config.json beside the adapter, which changes the base's %s", changed)
    set_vocabulary(stated, ours.get_text_config().vocab_size)
    return stated


def set_vocabulary(config_json: dict[str, Any], size: int) -> None:
    config_json.get("text_config", config_json)["vocab_size"] = size


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    for key in sorted((first.keys() | second.keys()) - _TRAINERS_KEYS):
        values = first.get(key), second.get(key)
        if key.endswith("_config") and isinstance(values[0], dict) and isinstance(values[1], dict):
            yield from _differences(values[0], values[1])
        elif values[0] != values[1] and not key.endswith(("dropout", "pdrop")):
            yield f"`{key}`"


def adapted(
    adapter: Adapter,
    base: Checkpoint,
    spelt: Callable[[str], str],
    skeleton: Any,
    arch: Architecture,
) -> Checkpoint:
    """Merge the adapter, once it is known to hold just what its settings say was trained."""
    places = find_places(adapter, base, spelt)
    _check_selected(adapter, places, arch)
    _check_complete(adapter, places, base, skeleton, arch)
    return merged(adapter, base, places, arch.family.transposed)


def _check_selected(adapter: Adapter, places: dict[str, str], arch: Architecture) -> None:
    """PEFT would pass over a pair that the settings don't select, and vLLM would apply it."""
    tied = arch.family.outer.values() if adapter.settings.ensure_weight_tying else ()
    for module in adapter.pairs:
        follows_its_twin = places[f"{module}.weight"].removesuffix(".weight") in tied
        if adapter.settings.targets(module) is False and not follows_its_twin:
            raise UserError(
                f"The adapter in {adapter.name} has a LoRA on {module}, which its {ADAPTER_CONFIG} "
                "doesn't select. Use the one that belongs to these tensors."
            )


def _check_complete(
    adapter: Adapter, places: dict[str, str], base: Checkpoint, skeleton: Any, arch: Architecture
) -> None:
    """A tower is left out here, since the class that was trained may have had none."""
    settings = adapter.settings
    with_pairs = {places[f"{module}.weight"] for module in adapter.pairs}
    replaced = {places[key] for key in adapter.whole}
    blocks = f"{arch.family.blocks}."
    trained_name = _trained_names(places, blocks)
    tied = skeleton.all_tied_weights_keys
    for name, _ in skeleton.named_parameters(remove_duplicate=False):
        is_ours = name in arch.outside or (name.startswith(blocks) and name in base)
        if not is_ours or (settings.ensure_weight_tying and name in tied):
            continue
        module, _, kind = name.rpartition(".")
        takes_lora = isinstance(skeleton.get_submodule(module), nn.Linear | nn.Embedding | Conv1D)
        selected = takes_lora and settings.targets(trained_name(module))
        trains_bias = settings.bias == "all" or (settings.bias == "lora_only" and selected)
        if kind == "weight" and selected and name not in with_pairs:
            missing = f"the LoRA of {module}"
        elif name in replaced:
            continue
        elif settings.saves(trained_name(module)) or (kind == "bias" and trains_bias):
            missing = name
        else:
            continue
        raise UserError(
            f"The adapter in {adapter.name} lacks {missing}, which its {ADAPTER_CONFIG} says was "
            f"trained. {SAVE_AGAIN}"
        )


def _trained_names(places: dict[str, str], blocks: str) -> Callable[[str], str]:
    """The settings' patterns are for the class that was trained, which may hold the language model
    under another name than ours does. Any tensor in a block shows which."""
    holder = blocks.removesuffix(".").rpartition(".")[0] + "."
    for key, place in places.items():
        inner = place.removeprefix(holder)
        if place.startswith(blocks) and key.endswith(inner):
            theirs = key.removesuffix(inner)
            return lambda name: theirs + name[len(holder) :] if name.startswith(holder) else name
    return lambda name: name


def is_merged_already(location: Location, adapted_tensors: Checkpoint) -> bool:
    """Whether the whole weights beside an adapter are its merged model, and not its base.

    Nothing in the folder says so. One tensor of the base that the adapter names does.
    """
    try:
        base = locate_base(location)
        if Path(base.name) == Path(location.name):
            return False
        for stored in adapted_tensors.values():
            if isinstance(stored.read, MergedRead) and _changes_something(stored.read):
                return _holds_the_lora(stored.read, base)
    except UserError as error:
        raise UserError(
            f"{location.name} has both an adapter and whole weights, and distquant can't tell "
            f"whether those hold the adapter already. {error} If they do, remove {ADAPTER_CONFIG}. "
            "If they are its base, set `base_model_name_or_path` there to this folder's path."
        ) from None
    return False


def _changes_something(read: MergedRead) -> bool:
    """An embedding's LoRA is no evidence, since PEFT saves the embedding itself with it."""
    weight, *halves = read.parts
    from_the_base = files_of(weight)[0].path != files_of(halves[0])[0].path
    return from_the_base and all(half.read(ALL_ROWS).any() for half in halves)


def _holds_the_lora(read: MergedRead, base: Location) -> bool:
    here, a, b = read.parts
    name = files_of(here)[0].key.name
    original = fetch_tensor(base, name)
    if original.shape == here.shape:
        values = here.read(ALL_ROWS).float()
        before = original.read(ALL_ROWS).to(here.dtype)
        if torch.equal(values, before.float()):
            return False
        after = read.function(Stored.of(before), a, b, ALL_ROWS).float()
        # A merge on another device, or in another type, rounds a few values the other way.
        if (values - after).norm() < 0.5 * (before.float() - after).norm():
            return True
    raise UserError(f"Their {name} is neither that of {base.name}, nor that with the LoRA added.")
