"""Rotary settings in TensorRT-LLM's keys, and those that it has no keys for."""

from collections.abc import Iterator
from typing import Any

from distquant.model.source import Source

# These tables map a kind of scaling to the settings that TensorRT-LLM reads as transformers does.
_UNSCALED: dict[str, tuple[str, ...]] = {"default": ()}
_USUAL_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow"),
}
_PHI3_SCALINGS = {
    "default": ("partial_rotary_factor",),
    "longrope": ("partial_rotary_factor", "factor", "short_factor", "long_factor"),
}
# TensorRT-LLM's Gemma 3 would scale the sliding layers too, which the model doesn't.
_SCALINGS_BY_FAMILY = {"falcon": _UNSCALED, "gemma3_text": _UNSCALED, "phi3": _PHI3_SCALINGS}

# Every kind of scaling may have these settings.
_COMMON_SETTINGS = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
# TensorRT-LLM behaves as if these settings had these values, so it need not read them.
_ASSUMED_VALUES = {"partial_rotary_factor": 1.0, "truncate": True}
_FAMILIES_WITHOUT_SETTINGS = ("gpt2", "gptj", "opt", "bloom")


def rope_keys(source: Source) -> dict[str, Any]:
    """Return the keys of `config.json` that describe the model's rotary embedding."""
    full_attention, *sliding_attention = _rope_settings(source)
    scaling = {key: value for key, value in full_attention.items() if value is not None}
    base = scaling.pop("rope_theta")
    kind = scaling.pop("rope_type")

    keys = {"position_embedding_type": "rope_gpt_neox", "rotary_base": float(base)}
    if sliding_attention:
        keys["rope_local_base_freq"] = float(sliding_attention[0]["rope_theta"])
    if source.arch.model_type == "phi3":
        keys["rotary_pct"] = scaling.get("partial_rotary_factor", 1.0)

    if kind == "longrope":
        keys["position_embedding_type"] = "long_rope"
        keys["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        keys["longrope_scaling_short_factors"] = scaling["short_factor"]
        keys["longrope_scaling_long_factors"] = scaling["long_factor"]
    elif kind == "default":
        keys["rotary_scaling"] = None
    else:
        keys["rotary_scaling"] = {**scaling, "type": kind}
    return keys


def unsupported_rope_features(source: Source) -> Iterator[str]:
    """Yield each rotary setting that TensorRT-LLM lacks, as a phrase to follow "has no"."""
    family = source.arch.model_type
    scalings = _SCALINGS_BY_FAMILY.get(family, _USUAL_SCALINGS)
    for rope in _rope_settings(source):
        kind = rope["rope_type"]
        if kind not in scalings:
            yield f"rope scaling `{kind}` for `{family}`"
            continue

        for key, value in rope.items():
            is_read = key in _COMMON_SETTINGS or key in scalings[kind]
            if not is_read and value not in (None, _ASSUMED_VALUES.get(key)):
                yield f"rope setting `{key}`"

        if kind == "longrope":
            ratio = source.arch.max_positions / rope["original_max_position_embeddings"]
            if rope.get("factor") not in (None, ratio):
                yield f"`longrope` factor but the ratio of the two context lengths, {ratio:g}"
        elif kind != "default" and rope.get("factor") is None:
            yield f"rope scaling `{kind}` without a `factor`"


def _rope_settings(source: Source) -> list[dict[str, Any]]:
    """Return the rotary settings of full attention, then those of sliding layers if they differ."""
    if source.arch.model_type in _FAMILIES_WITHOUT_SETTINGS:
        return []
    rope = source.config.rope_parameters
    if source.arch.model_type == "gemma3_text":
        return [rope["full_attention"], rope["sliding_attention"]]
    return [rope]
