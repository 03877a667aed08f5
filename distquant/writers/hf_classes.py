"""Which of transformers' classes loads a folder as the kind of model that its source is."""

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
    """A text generator's config may name the bare model, or spell its class in another way."""
    generator = generator_class(source.config_json)
    return generator if generator and source.generates else source.class_name


def loader_name(source: Source) -> str:
    """The Auto class that gives the model's class, or else that class itself."""
    wanted = model_class(source)
    model_type = source.config_json["model_type"]
    for auto_class, classes in _AUTO_CLASSES.items():
        if classes.get(model_type) == wanted:
            return auto_class
    return wanted
