"""What a checkpoint is for, and which of transformers' classes it is."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

# transformers has no list of the language models behind an audio tower. It counts them among the
# multimodal ones, or else among those from sequence to sequence, beside true encoder-decoders.
_WITH_AUDIO = {
    model_type: name
    for model_type, name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items()
    if model_type.startswith(("audioflamingo", "musicflamingo"))
} | {
    model_type: name
    for model_type, name in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items()
    if model_type not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
}
_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    _WITH_AUDIO,
)
_TASKS = (
    *_GENERATORS,
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
)


def model_type_of(config: dict[str, Any]) -> Any:
    """Kimi K2 has a type of its own, but names the class of DeepSeek V3."""
    stated, named = config.get("model_type"), config.get("architectures") or ()
    if isinstance(stated, str) and stated in CONFIG_MAPPING:
        return stated
    return next((kind for kind, name in _GENERATORS[0].items() if name in named), stated)


def generator_class(config: dict[str, Any]) -> str | None:
    """transformers' class that generates text. It holds any vision or audio tower too."""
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
    return is_generator(config) or (bare and has_head and not embeds)


def is_generator(config: dict[str, Any]) -> bool:
    return _is_among(class_name(config), _classes_of(config["model_type"], _GENERATORS))


def is_transformers_class(name: str, model_type: str) -> bool:
    return _is_among(name, _classes_of(model_type))


def _classes_of(model_type: str, tasks: tuple[Any, ...] = _TASKS) -> list[str]:
    return [task[model_type] for task in tasks if model_type in task]


def _is_among(name: str, classes: Iterable[str]) -> bool:
    """A model's makers and transformers may spell it differently: `KimiK25`, `Kimi_K25`."""
    first, *others = (str(each).lower().replace("_", "") for each in (name, *classes))
    return first in others
