"""What a checkpoint is for, such as generating or classifying, and its class in transformers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

_ClassNames = dict[str, str]  # model type -> the name of its class for one task


def _classes_with_audio() -> _ClassNames:
    """Return the classes that hold a language model behind an audio tower.

    transformers has no list of these. It counts most among the multimodal models, and a few among
    the sequence-to-sequence models, beside true encoder-decoders.
    """
    classes = {}
    for model_type, name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items():
        if model_type.startswith(("audioflamingo", "musicflamingo")):
            classes[model_type] = name
    for model_type, name in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items():
        if model_type not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            classes[model_type] = name
    return classes


_GENERATING_TASKS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    _classes_with_audio(),
)
_ALL_TASKS = (
    *_GENERATING_TASKS,
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
)


def resolve_model_type(config: dict[str, Any]) -> Any:
    """Return a config's `model_type` or, if transformers lacks that, the type of its named class.

    Kimi K2, for one, has a type of its own but names the class of DeepSeek V3.
    """
    stated = config.get("model_type")
    if isinstance(stated, str) and stated in CONFIG_MAPPING:
        return stated
    for model_type, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name in _stated_classes(config):
            return model_type
    return stated


def generator_class(config: dict[str, Any]) -> str | None:
    """Return the name of transformers' class that generates text from this config, if any.

    For a multimodal config, that class holds the vision or audio tower too.
    """
    candidates = _classes_for(config["model_type"], _GENERATING_TASKS)
    if not candidates:
        return None
    for name in candidates:
        if _is_among(name, _stated_classes(config)):
            return name
    # The plain causal class comes first, and a multimodal one last.
    return candidates[-1] if "text_config" in config else candidates[0]


def class_name(config: dict[str, Any]) -> str:
    """Return the class that a config names, if transformers has it, or else its generator class."""
    for name in _stated_classes(config):
        if is_transformers_class(name, config["model_type"]):
            return str(name)
    return str(generator_class(config))


def generates(config: dict[str, Any], folder: Path, has_head: bool) -> bool:
    """Return whether the checkpoint in `folder` generates text.

    Some generators name the bare model's class, as embedding models do. Such a checkpoint counts
    if it has a head, and lacks the `modules.json` of sentence-transformers.
    """
    if is_generator(config):
        return True
    is_bare = class_name(config) == modeling_auto.MODEL_MAPPING_NAMES.get(config["model_type"])
    return is_bare and has_head and not (folder / "modules.json").exists()


def is_generator(config: dict[str, Any]) -> bool:
    """Return whether a config's class is one of those that generate text."""
    return _is_among(class_name(config), _classes_for(config["model_type"], _GENERATING_TASKS))


def is_transformers_class(name: str, model_type: str) -> bool:
    """Return whether transformers has a class of this name for this model type, for any task."""
    return _is_among(name, _classes_for(model_type, _ALL_TASKS))


def _stated_classes(config: dict[str, Any]) -> Any:
    return config.get("architectures") or ()


def _classes_for(model_type: str, tasks: tuple[_ClassNames, ...]) -> list[str]:
    """Return the name of a model type's class for each of these tasks that it has one for."""
    return [classes[model_type] for classes in tasks if model_type in classes]


def _is_among(name: str, classes: Iterable[str]) -> bool:
    """Return whether a class's name is among others, ignoring case and underscores.

    A model's makers and transformers may spell one name differently: `KimiK25` and `Kimi_K25`.
    """

    def normalized(spelling: str) -> str:
        return str(spelling).lower().replace("_", "")

    return normalized(name) in [normalized(other) for other in classes]
