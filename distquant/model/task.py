"""What a checkpoint is for, and whether transformers' code for its family is really its own."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from distquant.errors import UserError

_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_TASKS = (
    *_GENERATORS,
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
)
# Layers for predicting several tokens at once, which only servers use.
_KNOWN_EXTRAS = re.compile(r"(.*\.)?(mtp[._]|layers\.\d+\.)")


def model_type_of(config: dict[str, Any]) -> Any:
    """Kimi K2 has a type of its own, but names the class of DeepSeek V3."""
    stated, named = config.get("model_type"), config.get("architectures") or ()
    if isinstance(stated, str) and stated in CONFIG_MAPPING:
        return stated
    return next((kind for kind, name in _GENERATORS[0].items() if name in named), stated)


def generator_class(config: dict[str, Any]) -> str | None:
    """transformers' class that generates text. For a vision checkpoint, it holds the tower too."""
    known = _classes_of(config["model_type"], _GENERATORS)
    named = [name for name in known if _is_among(name, config.get("architectures") or ())]
    return next(iter(named or (known[::-1] if "text_config" in config else known)), None)


def class_name(config: dict[str, Any]) -> str:
    """The class that the config names, if transformers has it; or else the one that generates."""
    known = _classes_of(config["model_type"])
    named = [name for name in config.get("architectures") or () if _is_among(name, known)]
    return str(named[0] if named else generator_class(config))


def generates(config: dict[str, Any], folder: Path, has_head: bool) -> bool:
    """Some text generators are labelled with the bare model's class, as embedding models are."""
    name, model_type = class_name(config), config["model_type"]
    bare = name == modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    embeds = (folder / "modules.json").exists()
    return _is_generator(config) or (bare and has_head and not embeds)


def _is_generator(config: dict[str, Any]) -> bool:
    return _is_among(class_name(config), _classes_of(config["model_type"], _GENERATORS))


def _classes_of(model_type: str, tasks: tuple[Any, ...] = _TASKS) -> list[str]:
    return [task[model_type] for task in tasks if model_type in task]


def _is_among(name: str, classes: Iterable[str]) -> bool:
    """A model's makers and transformers may spell it differently: `KimiK25`, `Kimi_K25`."""
    first, *others = (str(each).lower().replace("_", "") for each in (name, *classes))
    return first in others


def check_own_code(config: dict[str, Any], extras: list[str], name: str) -> None:
    """Blocks always run transformers' code. A repository's own code is taken to be the same model
    only if its classes have transformers' names, and it has no tensor that those would drop."""
    own = {k: v for k, v in (config.get("auto_map") or {}).items() if k.startswith("AutoModel")}
    if not own:
        return
    model_type, known = config["model_type"], _classes_of(config["model_type"])
    classes = [str(value).rpartition(".")[2] for value in own.values()]
    classes += config.get("architectures") or ()
    signs = [f"the class {each}" for each in classes if not _is_among(each, known)]
    if _is_generator(config):
        signs += [f"the tensor {each}" for each in extras if not _KNOWN_EXTRAS.match(each)]
    if signs:
        raise UserError(
            f"{name} has its own model code, with {signs[0]}, which transformers' `{model_type}` "
            "lacks, and distquant runs only transformers' code. If the two do compute the same, "
            "remove `auto_map` from config.json."
        )
