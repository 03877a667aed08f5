"""The models that Google's library can combine. The files describe no architecture, so it has
each one's settings and sizes compiled in."""

from dataclasses import dataclass
from typing import Any

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.families import FALCON_RW
from distquant.model.source import Source

_SIZES = (
    "blocks",
    "hidden_size",
    "heads",
    "kv_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
)


@dataclass(frozen=True)
class Known:
    settings: dict[str, Any]  # of config.json
    sizes: dict[str, tuple[int, ...]]  # by Google's name for the model, in the order of _SIZES
    vocabulary: str  # what the library takes from the tokenizer's folder; empty for all of it


_GEMMA = {
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
KNOWN = {
    "falcon": Known(
        {
            "alibi": True,
            "bias": True,
            "multi_query": False,
            "new_decoder_architecture": False,
            "activation": "gelu",
            "layer_norm_epsilon": 1e-5,
        },
        {"FALCON_RW_1B": (24, 2048, 32, 32, 64, 8192, 50304)},
        vocabulary="",
    ),
    "gemma": Known(
        _GEMMA | {"hidden_act": "gelu_pytorch_tanh"},
        {
            "GEMMA_2B": (18, 2048, 8, 1, 256, 16384, 256000),
            "GEMMA_7B": (28, 3072, 16, 16, 256, 24576, 256000),
        },
        vocabulary="tokenizer.model",
    ),
    "gemma2": Known(
        _GEMMA
        | {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        {"GEMMA2_2B": (26, 2304, 8, 4, 256, 9216, 256000)},
        vocabulary="tokenizer.model",
    ),
}


def check_model(source: Source) -> None:
    arch = source.arch
    falcon = arch.model_type == "falcon"
    if arch.model_type not in KNOWN or (falcon and arch.family != FALCON_RW):
        raise UserError(
            "The mediapipe-bins target takes only Falcon-RW, Gemma and Gemma 2, which Google's "
            "library can combine. For Gemma 3, Llama, Mistral, Phi-3 and Qwen, use the mediapipe "
            "target."
        )
    remedy = _remedy(arch)
    for key, assumed in KNOWN[arch.model_type].settings.items():
        if (value := getattr(source.config, key)) != assumed:
            raise UserError(
                f"MediaPipe's `{arch.model_type}` has `{key}` {assumed} built in, and this "
                f"model's is {value}. {remedy}"
            )
    if not falcon and not source.tied:
        raise UserError(
            f"MediaPipe's Gemma has one table, and this model's head is not its embedding. {remedy}"
        )


def check_sizes(arch: Architecture) -> None:
    model, differences = nearest_model(arch)
    if differences:
        raise UserError(
            f"These files wouldn't combine: Google's library has the sizes of {model} compiled "
            f"in, and this model has {'; '.join(differences)}. {_remedy(arch)}"
        )


def _remedy(arch: Architecture) -> str:
    return f"Use the {'hf or tensorrt-llm' if arch.model_type == 'falcon' else 'mediapipe'} target."


def nearest_model(arch: Architecture) -> tuple[str, list[str]]:
    """Google's name for it, and the sizes in which this one differs."""

    def differences(sizes: tuple[int, ...]) -> list[str]:
        pairs = ((name, getattr(arch, name), n) for name, n in zip(_SIZES, sizes, strict=True))
        return [f"{name} {own}, not {n}" for name, own, n in pairs if own != n]

    found = ((name, differences(sizes)) for name, sizes in KNOWN[arch.model_type].sizes.items())
    return min(found, key=lambda pair: len(pair[1]))
