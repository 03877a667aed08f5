"""What a checkpoint is for, and whether transformers' code for its family is really its own."""

import re
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from distquant.errors import UserError

_TASKS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
)
# Layers for predicting several tokens at once, which only servers use.
_KNOWN_EXTRAS = re.compile(r"(model\.)?mtp[._]")


def classes_of(model_type: str) -> list[str]:
    """transformers' classes for a family. The first generates text."""
    return [task[model_type] for task in _TASKS if model_type in task]


def class_name(config: dict[str, Any]) -> str:
    """The class that the config names, if transformers has it; or else the one that generates."""
    known = classes_of(config["model_type"])
    return next((name for name in config.get("architectures") or () if name in known), known[0])


def generates(config: dict[str, Any], folder: Path, has_head: bool) -> bool:
    """Some text generators are labelled with the bare model's class, as embedding models are."""
    name, model_type = class_name(config), config["model_type"]
    bare = name == modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    embeds = (folder / "modules.json").exists()
    return name == classes_of(model_type)[0] or (bare and has_head and not embeds)


def check_own_code(config: dict[str, Any], extras: list[str], name: str) -> None:
    """Blocks always run transformers' code. A repository's own code is taken to be the same model
    only if its classes have transformers' names, and it has no tensor that those would drop."""
    own = {k: v for k, v in (config.get("auto_map") or {}).items() if k.startswith("AutoModel")}
    if not own:
        return
    model_type, known = config["model_type"], classes_of(config["model_type"])
    classes = [str(value).rpartition(".")[2] for value in own.values()]
    classes += config.get("architectures") or ()
    signs = [f"the class {each}" for each in classes if each not in known]
    if class_name(config) == known[0]:
        signs += [f"the tensor {each}" for each in extras if not _KNOWN_EXTRAS.match(each)]
    if signs:
        raise UserError(
            f"{name} has its own model code, with {signs[0]}, which transformers' `{model_type}` "
            "lacks, and distquant runs only transformers' code. If the two do compute the same, "
            "remove `auto_map` from config.json."
        )
