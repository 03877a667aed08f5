"""From config.json to transformers' own model with no weights, and its tensors' names on disk."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.initialization import no_init_weights

from distquant.base.files import read_json
from distquant.errors import UserError, first_line
from distquant.model.architecture import describe
from distquant.model.experts import one_by_one
from distquant.model.families import FAMILIES, family_of
from distquant.model.formats.checkpoint import Checkpoint, Stored
from distquant.model.formats.fp8 import Labels
from distquant.model.formats.hub import folder_error
from distquant.model.kernels import ATTENTION
from distquant.model.vision import LANGUAGE_MODELS, language_config

# Buffers that older checkpoints store and that transformers now computes.
_OBSOLETE = (".inv_freq", ".attn.bias", ".attn.masked_bias")
_LIMITS = {
    ("num_hidden_layers", "n_layer", "n_layers"): 1000,
    ("num_experts", "num_local_experts"): 4096,
    ("hidden_size", "n_embd", "head_dim"): 1 << 17,
    ("n_positions",): 1 << 17,  # GPT-J keeps a table of this length in every block
}


def read_config(folder: Path, name: str) -> tuple[dict[str, Any], Labels]:
    """config.json without any labels of quantization, and those labels."""
    if not (folder / "config.json").is_file():
        raise folder_error(folder, name, "config.json")
    config = read_json(folder / "config.json")
    found = [config.pop(key, None) for key in ("quantization_config", "compression_config")]
    if (folder / "hf_quant_config.json").exists():
        found.append(read_json(folder / "hf_quant_config.json").get("quantization"))
    if config.get("model_type") not in (known := [*FAMILIES, *LANGUAGE_MODELS]):
        raise UserError(
            f"{name} is of the unknown family `{config.get('model_type')}`. "
            f"Use a model of one of these: {', '.join(known)}."
        )
    if language_config(config).get("use_bidirectional_attention"):
        raise UserError(f"{name} attends both ways, as an encoder does. Use a causal model.")
    return config, next(filter(None, found), {})


def check_sizes(config: dict[str, Any]) -> None:
    """transformers builds lists and tables of these sizes before any weight can contradict them."""
    for keys, limit in _LIMITS.items():
        for key in config.keys() & keys:
            if isinstance(size := config[key], int | float) and not 1 <= size <= limit:
                raise UserError(
                    f"The model's config has `{key}` {size}, and distquant takes from 1 to "
                    f"{limit:,}. Correct it."
                )


def build_skeleton(config_json: dict[str, Any]) -> Any:
    """The model with its parameters on the meta device. Never runs a repository's own code."""
    fields = {k: v for k, v in language_config(config_json).items() if k != "auto_map"}
    check_sizes(fields)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(fields))  # it changes nested settings
        # BLOOM has only eager attention, and torch's kernels can't cap scores as Gemma 2 does.
        eager = config.model_type in ("bloom", "gemma2")
        with init_empty_weights(), no_init_weights():  # drawing meta tensors is slow
            skeleton = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager" if eager else ATTENTION
            )
    except Exception as error:  # each family validates its config with errors of its own
        detail = " ".join(str(error).split()) or first_line(error)
        raise UserError(f"transformers rejects config.json: {detail}. Correct it.") from None
    return skeleton.eval()


def rename_to_model(checkpoint: Checkpoint, skeleton: Any) -> tuple[Checkpoint, Checkpoint]:
    """The model's tensors under its own names, which can differ from those on disk: GPT-2's lack
    `transformer.`, for one. And the extra tensors, which it has no use for, under their own."""
    renamings = [c for c in get_model_conversion_mapping(skeleton) if isinstance(c, WeightRenaming)]
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    family, renamed, extras = family_of(skeleton.config), {}, {}
    for name, stored in checkpoint.items():
        own = rename_source_key(name, renamings, [], prefix, state)[0]
        if name.endswith(_OBSOLETE):
            continue
        if own in state or any(n.startswith(f"{family.blocks}.") for n in (own, f"{prefix}.{own}")):
            renamed[own] = stored
        else:
            extras[name] = stored
    return one_by_one(renamed, family.experts), extras


def expected_tensors(skeleton: Any, dtype: torch.dtype | None = None) -> Checkpoint:
    """A checkpoint of the right names and shapes, which reads as meta tensors."""
    state = skeleton.state_dict()
    expected = {name: Stored(tuple(t.shape), dtype, t.__getitem__) for name, t in state.items()}
    return one_by_one(expected, family_of(skeleton.config).experts)


def check_tensors(checkpoint: Checkpoint, skeleton: Any, name: str) -> Checkpoint:
    """Return just the model's tensors, after checking each one's shape."""
    expected = expected_tensors(skeleton)
    for key, parameter in expected.items():
        stored = checkpoint.get(key)
        if stored is None:
            raise UserError(
                f"{name} lacks the tensor {key}. It must be a whole causal language model that "
                "matches its config.json."
            )
        if stored.shape != parameter.shape:
            raise UserError(
                f"{key} has shape {list(stored.shape)}, but config.json implies "
                f"{list(parameter.shape)}. Use the config.json that belongs to these weights."
            )
    if extra := [key for key in checkpoint if key not in expected]:
        raise UserError(
            f"{name} holds {extra[0]}, though its config.json has {describe(skeleton).blocks} "
            "blocks with no such tensor. Use the config.json that belongs to these weights."
        )
    return {key: checkpoint[key] for key in expected}
