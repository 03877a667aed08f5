"""Treating a vision-language checkpoint as a plain language model, plus tensors to carry over.

This is for Gemma 3, whose language model has a table. Tracing finds any other family's towers.
"""

import re
from typing import Any

from distquant.model.formats.checkpoint import Checkpoint

# This maps a checkpoint's `model_type` to that of its language model.
LANGUAGE_MODELS = {"gemma3": "gemma3_text"}
# This precedes the language model's own names, in published checkpoints and in our exports.
STORED_PREFIX = "language_model."
# This is transformers' name for the language model's base, which some fine-tuning tools save.
MODULE_PREFIX = "model.language_model."
# transformers 5 leaves out the level `vision_model`, which servers look for.
_TOWER_PREFIX = re.compile(r"^vision_tower\.(vision_model\.)?")


def language_config(config_json: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config in `LANGUAGE_MODELS`, and any other whole."""
    model_type = LANGUAGE_MODELS.get(config_json["model_type"])
    if model_type is None:
        return config_json
    config = dict(config_json.get("text_config") or {})
    # The head belongs to the wrapping model, which has its own setting and never caps logits.
    config["tie_word_embeddings"] = config_json.get("tie_word_embeddings", True)
    config["final_logit_softcapping"] = None
    config["model_type"] = model_type
    return config


def split_checkpoint(checkpoint: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Return the language model's tensors by its own names, and the rest by published names."""
    language: Checkpoint = {}
    tower_tensors: Checkpoint = {}
    for name, stored in checkpoint.items():
        if name.startswith(MODULE_PREFIX):
            language["model." + name.removeprefix(MODULE_PREFIX)] = stored
        elif name.startswith((STORED_PREFIX, "lm_head.")):
            language[name.removeprefix(STORED_PREFIX)] = stored
        else:
            bare_name = name.removeprefix("model.")
            tower_tensors[_TOWER_PREFIX.sub("vision_tower.vision_model.", bare_name)] = stored
    return language, tower_tensors
