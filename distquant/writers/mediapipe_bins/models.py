"""The models whose weight files Google's library can combine.

The files describe no architecture, so the library has each model's settings and sizes compiled in.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.families import FALCON_RW
from distquant.model.source import Source


class Sizes(NamedTuple):
    """The sizes of a model that the library has compiled in."""

    blocks: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int


@dataclass(frozen=True)
class KnownFamily:
    """What the library assumes of the models of one `model_type`."""

    # The model's `config.json` must have these values.
    settings: dict[str, Any]
    # The model must have one of these sizes, which go by Google's name for each.
    models: dict[str, Sizes]
    # The library takes this file from the tokenizer's folder, or the whole folder if it is empty.
    vocabulary: str


_GEMMA_SETTINGS = {
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
KNOWN_FAMILIES = {
    "falcon": KnownFamily(
        settings={
            "alibi": True,
            "bias": True,
            "multi_query": False,
            "new_decoder_architecture": False,
            "activation": "gelu",
            "layer_norm_epsilon": 1e-5,
        },
        models={"FALCON_RW_1B": Sizes(24, 2048, 32, 32, 64, 8192, 50304)},
        vocabulary="",
    ),
    "gemma": KnownFamily(
        settings={**_GEMMA_SETTINGS, "hidden_act": "gelu_pytorch_tanh"},
        models={
            "GEMMA_2B": Sizes(18, 2048, 8, 1, 256, 16384, 256000),
            "GEMMA_7B": Sizes(28, 3072, 16, 16, 256, 24576, 256000),
        },
        vocabulary="tokenizer.model",
    ),
    "gemma2": KnownFamily(
        settings={
            **_GEMMA_SETTINGS,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        models={"GEMMA2_2B": Sizes(26, 2304, 8, 4, 256, 9216, 256000)},
        vocabulary="tokenizer.model",
    ),
}


def check_model(source: Source) -> None:
    """Refuse a model whose family or settings are not those that Google's library assumes."""
    arch = source.arch
    is_falcon = arch.model_type == "falcon"
    if arch.model_type not in KNOWN_FAMILIES or (is_falcon and arch.family != FALCON_RW):
        raise UserError(
            "The mediapipe-bins target takes only Falcon-RW, Gemma and Gemma 2, which Google's "
            "library can combine. For Gemma 3, Llama, Mistral, Phi-3 and Qwen, use the mediapipe "
            "target."
        )

    remedy = _other_target_advice(arch)
    for key, assumed in KNOWN_FAMILIES[arch.model_type].settings.items():
        value = getattr(source.config, key)
        if value != assumed:
            raise UserError(
                f"MediaPipe's `{arch.model_type}` has `{key}` {assumed} built in, and this "
                f"model's is {value}. {remedy}"
            )
    if not is_falcon and not source.tied:
        raise UserError(
            f"MediaPipe's Gemma has one table, and this model's head is not its embedding. {remedy}"
        )


def check_sizes(arch: Architecture) -> None:
    """Refuse a model whose sizes are not those of any model that Google's library knows."""
    model, differences = nearest_model(arch)
    if differences:
        raise UserError(
            f"These files wouldn't combine: Google's library has the sizes of {model} compiled "
            f"in, and this model has {'; '.join(differences)}. {_other_target_advice(arch)}"
        )


def nearest_model(arch: Architecture) -> tuple[str, list[str]]:
    """Return Google's name for the known model nearest in size, and how this one differs."""
    known_models = KNOWN_FAMILIES[arch.model_type].models
    differences = {name: _size_differences(arch, sizes) for name, sizes in known_models.items()}
    nearest = min(differences, key=lambda name: len(differences[name]))
    return nearest, differences[nearest]


def _size_differences(arch: Architecture, known: Sizes) -> list[str]:
    """Return a phrase such as "blocks 3, not 26" for each size in which a model differs."""
    actual = Sizes(
        blocks=arch.blocks,
        hidden_size=arch.hidden_size,
        heads=arch.heads,
        kv_heads=arch.kv_heads,
        head_dim=arch.head_dim,
        intermediate_size=arch.intermediate_size,
        vocab_size=arch.vocab_size,
    )
    return [
        f"{name} {size}, not {known_size}"
        for name, size, known_size in zip(Sizes._fields, actual, known, strict=True)
        if size != known_size
    ]


def _other_target_advice(arch: Architecture) -> str:
    if arch.model_type == "falcon":
        return "Use the hf or tensorrt-llm target."
    return "Use the mediapipe target."
