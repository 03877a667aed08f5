"""A vision-language checkpoint, as a plain language model and the tensors that ride along."""

import re
from typing import Any

from distquant.model.formats.checkpoint import Checkpoint

# The checkpoint's `model_type` -> its language model's.
LANGUAGE_MODELS = {"gemma3": "gemma3_text"}
# Before the language model's own names, in published checkpoints and in ours.
STORED_PREFIX = "language_model."
# transformers' name for its base model, which some fine-tuning tools save.
MODULE_PREFIX = "model.language_model."
# transformers 5 leaves out a level that servers look for.
_TOWER = re.compile(r"^vision_tower\.(vision_model\.)?")


def language_config(config_json: dict[str, Any]) -> dict[str, Any]:
    if (model_type := LANGUAGE_MODELS.get(config_json["model_type"])) is None:
        return config_json
    # The head belongs to the outer model, which has its own setting and never caps logits.
    tied = config_json.get("tie_word_embeddings", True)
    head = {"tie_word_embeddings": tied, "final_logit_softcapping": None}
    return (config_json.get("text_config") or {}) | head | {"model_type": model_type}


def split_checkpoint(checkpoint: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The language model's tensors by its own names, and the rest by their published names."""
    language: Checkpoint = {}
    carried: Checkpoint = {}
    for name, stored in checkpoint.items():
        if name.startswith(MODULE_PREFIX):
            language["model." + name.removeprefix(MODULE_PREFIX)] = stored
        elif name.startswith((STORED_PREFIX, "lm_head.")):
            language[name.removeprefix(STORED_PREFIX)] = stored
        else:
            carried[_TOWER.sub("vision_tower.vision_model.", name.removeprefix("model."))] = stored
    return language, carried
