"""Where the graph's families differ in what they compute, as transformers has it."""

from dataclasses import dataclass
from typing import Any, Literal

from distquant.model.skeleton import build_skeleton
from distquant.model.source import Source


@dataclass(frozen=True)
class Reads:
    """The config keys that a family's code reads. Configs often hold others, which it ignores."""

    activation: str = "hidden_act"
    window: Literal["never", "always", "by layer type"] = "never"
    rope_by_layer_type: bool = False
    query_scalar: str | None = None  # scores are divided by its root; else by the head size's
    score_cap: str | None = None


_LATER_GEMMA: dict[str, Any] = {
    "activation": "hidden_activation",
    "window": "by layer type",
    "query_scalar": "query_pre_attn_scalar",
}
FAMILIES = {
    "llama": Reads(),
    "mistral": Reads(window="always"),
    "qwen2": Reads(window="by layer type"),
    "qwen3": Reads(window="by layer type"),
    "gemma": Reads(),
    "gemma2": Reads(**_LATER_GEMMA, score_cap="attn_logit_softcapping"),
    "gemma3_text": Reads(**_LATER_GEMMA, rope_by_layer_type=True),
    "phi3": Reads(window="always"),
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of channels that turns
    gain: float  # YaRN and LongRoPE scale the sines and cosines


@dataclass(frozen=True)
class Traits:
    activation: str
    embedding_scale: float
    query_scale: float
    score_cap: float | None
    windows: tuple[int | None, ...]  # for each block: the positions a token sees, itself included
    ropes: tuple[Rope, ...]  # for each block


def activation_of(source: Source) -> str:
    return str(getattr(source.config, FAMILIES[source.arch.model_type].activation))


def rope_settings(source: Source) -> list[dict[str, Any]]:
    config = source.config
    if FAMILIES[source.arch.model_type].rope_by_layer_type:
        return [config.rope_parameters[kind] for kind in sorted(set(config.layer_types))]
    return [config.rope_parameters]


def read_traits(source: Source) -> Traits:
    arch, config, reads = source.arch, source.config, FAMILIES[source.arch.model_type]
    model, blocks = build_skeleton(source.config_json).model, range(arch.blocks)

    def setting(key: str | None) -> Any:
        return key and getattr(config, key)

    def slides(block: int) -> bool:
        if reads.window == "by layer type":
            return bool(config.layer_types[block] == "sliding_attention")
        return reads.window == "always"

    def rope(block: int) -> Rope:
        prefix = f"{config.layer_types[block]}_" if reads.rope_by_layer_type else ""
        frequencies = getattr(model.rotary_emb, f"{prefix}inv_freq").tolist()
        return Rope(tuple(frequencies), getattr(model.rotary_emb, f"{prefix}attention_scaling"))

    return Traits(
        activation=activation_of(source),
        embedding_scale=float(getattr(model.embed_tokens, "embed_scale", 1)),
        query_scale=(setting(reads.query_scalar) or arch.head_dim) ** -0.5,
        score_cap=setting(reads.score_cap),
        windows=tuple(config.sliding_window if slides(block) else None for block in blocks),
        ropes=tuple(map(rope, blocks)),
    )
