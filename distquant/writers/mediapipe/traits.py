"""Where the graph's families differ in what they compute, as transformers has it."""

from dataclasses import dataclass
from typing import Any, Literal

from distquant.model.skeleton import build_skeleton
from distquant.model.source import Source


@dataclass(frozen=True)
class FamilySettings:
    """The settings that a family's code reads. Its configs often hold others, which it ignores."""

    # This key of the config names the activation.
    activation_key: str = "hidden_act"
    # This says which blocks follow the config's `sliding_window`.
    window: Literal["never", "always", "by layer type"] = "never"
    # Sliding and full attention may each have rotary settings of their own.
    rope_by_layer_type: bool = False
    # Scores are divided by the root of `query_pre_attn_scalar`, in place of the head size's root.
    has_query_scalar: bool = False
    # Scores are soft-capped at `attn_logit_softcapping`.
    caps_scores: bool = False


FAMILIES = {
    "llama": FamilySettings(),
    "mistral": FamilySettings(window="always"),
    "qwen2": FamilySettings(window="by layer type"),
    "qwen3": FamilySettings(window="by layer type"),
    "gemma": FamilySettings(),
    "gemma2": FamilySettings(
        activation_key="hidden_activation",
        window="by layer type",
        has_query_scalar=True,
        caps_scores=True,
    ),
    "gemma3_text": FamilySettings(
        activation_key="hidden_activation",
        window="by layer type",
        rope_by_layer_type=True,
        has_query_scalar=True,
    ),
    "phi3": FamilySettings(window="always"),
}


@dataclass(frozen=True)
class Rope:
    """One block's rotary embedding, after any scaling."""

    frequencies: tuple[float, ...]  # There is one for each pair of channels that is rotated.
    gain: float  # YaRN and LongRoPE multiply the sines and cosines by this.


@dataclass(frozen=True)
class Traits:
    """The numbers and choices that the graph needs of one model, beyond its sizes."""

    activation: str
    embedding_scale: float
    query_scale: float
    score_cap: float | None
    # A block's window is the number of positions that a token sees, its own included.
    windows: tuple[int | None, ...]
    ropes: tuple[Rope, ...]


def activation_name(source: Source) -> str:
    """Return transformers' name for the activation of the model's feed-forward layers."""
    key = FAMILIES[source.arch.model_type].activation_key
    return str(getattr(source.config, key))


def rope_settings(source: Source) -> list[dict[str, Any]]:
    """Return the model's rotary settings: one set, or one for each type of layer that it has."""
    config = source.config
    if FAMILIES[source.arch.model_type].rope_by_layer_type:
        return [config.rope_parameters[kind] for kind in sorted(set(config.layer_types))]
    return [config.rope_parameters]


def read_traits(source: Source) -> Traits:
    """Read a model's traits from its config, and from transformers' modules without weights."""
    config = source.config
    family = FAMILIES[source.arch.model_type]
    model = build_skeleton(source.config_json).model
    blocks = range(source.arch.blocks)

    query_scalar = source.arch.head_dim
    if family.has_query_scalar and config.query_pre_attn_scalar:
        query_scalar = config.query_pre_attn_scalar
    return Traits(
        activation=activation_name(source),
        embedding_scale=float(getattr(model.embed_tokens, "embed_scale", 1)),
        query_scale=query_scalar**-0.5,
        score_cap=config.attn_logit_softcapping if family.caps_scores else None,
        windows=tuple(_block_window(config, family, block) for block in blocks),
        ropes=tuple(_block_rope(model.rotary_emb, config, family, block) for block in blocks),
    )


def _block_window(config: Any, family: FamilySettings, block: int) -> int | None:
    """Return a block's sliding window, or None if it attends to all earlier tokens."""
    if family.window == "by layer type":
        slides = config.layer_types[block] == "sliding_attention"
    else:
        slides = family.window == "always"
    return config.sliding_window if slides else None


def _block_rope(rotary: Any, config: Any, family: FamilySettings, block: int) -> Rope:
    """Return a block's frequencies and gain, as transformers' `rotary` module has computed them."""
    # A module with settings for each type of layer puts the type before its attributes' names.
    prefix = f"{config.layer_types[block]}_" if family.rope_by_layer_type else ""
    frequencies = getattr(rotary, f"{prefix}inv_freq").tolist()
    gain = getattr(rotary, f"{prefix}attention_scaling")
    return Rope(tuple(frequencies), gain)
