"""Saving a model that a program has loaded, so that a command can open it like any folder.

Workers read a model's blocks from its files, and later commands on the run need those files again.
So the folder is kept. It is named by its content, which lets the same model resume its run, and
keeps a model that has been trained further from replacing the one that an earlier run was made of.
"""

import copy
import logging
import re
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from distquant.base.files import atomic_folder, checksum, damaged_files, leaf_paths, scratch_folder
from distquant.base.paths import CARD
from distquant.errors import UserError
from distquant.pipeline.preflight import check_disk
from distquant.store.run import content_digest

log = logging.getLogger(__name__)

_SHARD_SIZE = "5GB"  # Saving a model from a GPU takes host memory for one shard at a time.


def save_loaded_model(model: Any, tokenizer: Any, parent: Path, weights: bool = True) -> Path:
    """Save a transformers or PEFT model in a new folder under `parent`, and return that folder.

    Neither object is changed. Without `weights`, the folder serves only a dry run.
    """
    model = getattr(model, "_orig_mod", model)  # `torch.compile` wraps the model.
    is_peft = hasattr(model, "get_base_model") and hasattr(model, "peft_config")
    _check_model(model.get_base_model() if is_peft else model)
    if not hasattr(tokenizer, "save_pretrained"):
        raise UserError("A loaded model needs its tokenizer. Pass that object as `tokenizer`.")
    if not is_peft:
        return _save_model(model, tokenizer, parent, weights)

    _check_adapter(model)
    base = _save_model(_copy_sharing_tensors(model).unload(), tokenizer, parent, weights)
    return _save_adapter(model, base) if weights else base


def _check_model(model: Any) -> None:
    """Refuse a model whose saved files would not be the float model that is in memory."""
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            "A model is a hub id, a folder, a URL, or a loaded model of transformers or PEFT. "
            f"This is a {type(model).__name__}."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise UserError(
            "This model was loaded with a quantization. Load it in float, or pass its folder or "
            "hub id. For an adapter on it, save the adapter and pass that folder."
        )
    if getattr(model, "_hf_peft_config_loaded", False):
        raise UserError(
            "transformers would save only this model's adapter. Load that with "
            "`PeftModel.from_pretrained`, or pass its folder."
        )


def _check_adapter(model: Any) -> None:
    """Refuse a PEFT model that doesn't compute its base with exactly one adapter on top."""
    if model.active_peft_config.is_prompt_learning:
        raise UserError("This adapter learns a prompt, which no export's weights can hold.")
    status = model.get_model_status()
    if status.enabled is not True or status.merged_adapters or len(model.active_adapters) != 1:
        raise UserError(
            "A PEFT model must have one active adapter, which is not merged. Pass what its "
            "`merge_and_unload()` or its `unload()` returns instead."
        )


def _copy_sharing_tensors(model: Any) -> Any:
    """Copy a model's modules and configs, but not the memory of its tensors."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        memo[id(parameter)] = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    return copy.deepcopy(model, memo)


def _save_model(model: Any, tokenizer: Any, parent: Path, weights: bool) -> Path:
    """Save a transformers model and its tokenizer."""
    # `save_pretrained` writes into the model's configs, so it is given copies of them.
    model = copy.copy(model)
    model.config = copy.deepcopy(model.config)
    if model.can_generate():
        model.generation_config = copy.deepcopy(model.generation_config)

    name = re.sub(r"[^\w.-]+", "-", Path(model.name_or_path).name).strip(".-")[:80]
    place = parent / (name or type(model).__name__)
    if weights:
        check_disk(parent, model.get_memory_footprint())
    with scratch_folder(place) as scratch:
        _without_call_settings(tokenizer).save_pretrained(scratch)
        if weights:
            _save_weights(model, scratch)
        else:
            model.config.architectures = [type(model).__name__]
            model.config.dtype = model.dtype
            model.config.save_pretrained(scratch)
        return _move_to_digest_folder(scratch, place)


def _save_weights(model: Any, folder: Path) -> None:
    try:
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"transformers can't save this model. {error}") from error


def _without_call_settings(tokenizer: Any) -> Any:
    """Copy a tokenizer without the truncation and padding that its last call has left switched on.

    They would be saved in tokenizer.json, and so reach the export.
    """
    tokenizer = copy.deepcopy(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        backend.no_truncation()
        backend.no_padding()
    return tokenizer


def _save_adapter(model: Any, base: Path) -> Path:
    """Save a PEFT model's active adapter, which names the folder `base` as its base model."""
    model = _copy_sharing_tensors(model)
    (name,) = model.active_adapters
    settings = model.peft_config[name]
    settings.base_model_name_or_path = str(base)
    settings.revision = None
    for field, value in vars(settings).items():
        if isinstance(value, set):  # A set's order differs between processes.
            setattr(settings, field, sorted(value))

    place = base.with_name(f"{base.name}-adapter")
    with scratch_folder(place) as scratch:
        # The base's folder has the embedding as it is now, even if it was resized.
        model.save_pretrained(str(scratch), selected_adapters=[name], save_embedding_layers=False)
        (scratch / CARD).unlink(missing_ok=True)  # PEFT writes a blank form.
        return _move_to_digest_folder(scratch if name == "default" else scratch / name, place)


def _move_to_digest_folder(saved: Path, place: Path) -> Path:
    """Move saved files to the folder that is named by `place` and their content, and return it."""
    checksums = {name: checksum(saved / name) for name in sorted(leaf_paths(saved))}
    folder = place.resolve().with_name(f"{place.name}-{content_digest(checksums)[:12]}")
    if folder.exists():
        damaged = damaged_files(folder, checksums)
        if damaged:
            raise UserError(f"{folder / damaged[0]} has changed since it was saved. Move {folder}.")
        return folder

    with atomic_folder(folder) as building:
        for path in saved.iterdir():
            path.rename(building / path.name)
    log.info("Saved the loaded model in %s", folder)
    return folder
