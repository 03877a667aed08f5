"""From config.json to transformers' own model with no weights, and its tensors' names on disk."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from distquant.errors import UserError, first_line
from distquant.files import read_json
from distquant.model.architecture import describe
from distquant.model.checkpoint import Checkpoint
from distquant.model.families import FAMILIES
from distquant.model.kernels import ATTENTION

log = logging.getLogger(__name__)

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Buffers that older checkpoints store and that transformers now computes.
_OBSOLETE = (".inv_freq", ".attn.bias", ".attn.masked_bias")
_USE_FLOAT = "Start from the float model that it was made from."


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """config.json as it stands, if it describes a model that we can quantize."""
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} has no config.json. Pass a Hugging Face model's folder or hub id.")
    config = read_json(folder / "config.json")
    labelled = config.get("quantization_config") or config.get("compression_config")
    if labelled or (folder / "hf_quant_config.json").exists():
        raise UserError(f"{name} is already quantized. {_USE_FLOAT}")
    if config.get("model_type") not in FAMILIES:
        raise UserError(
            f"{name} is of the unknown family `{config.get('model_type')}`. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    if "AutoModelForCausalLM" in config.get("auto_map", ()):
        log.warning(
            "%s has its own model code, but is read as a plain `%s`.", name, config["model_type"]
        )
    return config


def build_skeleton(config_json: dict[str, Any]) -> Any:
    """The model with its parameters on the meta device. Never runs a repository's own code."""
    fields = {key: value for key, value in config_json.items() if key != "auto_map"}
    try:
        config = AutoConfig.for_model(**fields)
        with init_empty_weights():
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=ATTENTION
            ).eval()
    except Exception as error:  # each family validates its config with errors of its own
        detail = " ".join(str(error).split()) or first_line(error)
        raise UserError(f"transformers rejects config.json: {detail}. Correct it.") from None


def rename_to_model(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    """Names on disk can differ from the model's: GPT-2's lack `transformer.`, for one."""
    renamings = [c for c in get_model_conversion_mapping(skeleton) if isinstance(c, WeightRenaming)]
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    return {
        rename_source_key(name, renamings, [], prefix, state)[0]: stored
        for name, stored in checkpoint.items()
    }


def check_tensors(checkpoint: Checkpoint, skeleton: Any, name: str) -> Checkpoint:
    """Exactly the model's tensors, each a float of the right shape."""
    expected = skeleton.state_dict()
    for key, parameter in expected.items():
        stored = checkpoint.get(key)
        if stored is None:
            raise UserError(
                f"{name} lacks the tensor {key}. It must be a whole causal language model that "
                "matches its config.json."
            )
        if stored.dtype not in (*FLOAT_TYPES, torch.float64):
            raise UserError(f"{name} is already quantized: {key} is {stored.dtype}. {_USE_FLOAT}")
        if stored.shape != parameter.shape:
            raise UserError(
                f"{key} has shape {list(stored.shape)}, but config.json implies "
                f"{list(parameter.shape)}. Use the config.json that belongs to these weights."
            )
    if extra := [key for key in checkpoint if key not in expected and not key.endswith(_OBSOLETE)]:
        arch = describe(skeleton)
        if any(key.startswith(f"{arch.family.blocks}.") for key in extra):
            raise UserError(
                f"{name} holds {extra[0]}, though its config.json has {arch.blocks} blocks with no "
                "such tensor. Use the config.json that belongs to these weights."
            )
        log.warning(
            "Leaving out %d tensors that the model has no use for: %s", len(extra), extra[0]
        )
    return {key: checkpoint[key] for key in expected}
