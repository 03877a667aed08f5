"""Names the transformers class that loads an export as the same kind of model as its source."""

from transformers.models.auto import modeling_auto

from distquant.model.source import Source
from distquant.model.task import generator_class

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSequenceClassification": (
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    ),
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForQuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}


def model_class(source: Source) -> str:
    """Return the name of the model's class in transformers, such as `LlamaForCausalLM`.

    A text generator's class is looked up by its model type. The name in its config's
    `architectures` may be that of the class with no head, or be spelled in another way.
    """
    looked_up = generator_class(source.config_json)
    return looked_up if looked_up and source.generates else source.class_name


def loader_name(source: Source) -> str:
    """Return the name of the Auto class that loads this model, or else of the model's own class."""
    class_name = model_class(source)
    model_type = source.config_json["model_type"]
    for auto_class, classes in _AUTO_CLASSES.items():
        if classes.get(model_type) == class_name:
            return auto_class
    return class_name
