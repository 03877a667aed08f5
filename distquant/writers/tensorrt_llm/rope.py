"""Rotary settings in TensorRT-LLM's keys, and those that it has no keys for."""

from collections.abc import Iterator
from typing import Any

from distquant.model.source import Source

# Kind of scaling -> the settings that TensorRT-LLM reads as transformers does.
_PLAIN: dict[str, tuple[str, ...]] = {"default": ()}
_SCALED = _PLAIN | {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow"),
}
_PHI3 = {
    "default": ("partial_rotary_factor",),
    "longrope": ("partial_rotary_factor", "factor", "short_factor", "long_factor"),
}
# TensorRT-LLM's Gemma 3 would scale the sliding layers too, which the model doesn't.
_KINDS = {"falcon": _PLAIN, "gemma3_text": _PLAIN, "phi3": _PHI3}
_BASICS = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
_DEFAULTS = {"partial_rotary_factor": 1.0, "truncate": True}


def rope_keys(source: Source) -> dict[str, Any]:
    rope, *local = _settings(source)
    scaling = {key: value for key, value in rope.items() if value is not None}
    base, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    keys = {"position_embedding_type": "rope_gpt_neox", "rotary_base": float(base)}
    if local:
        keys["rope_local_base_freq"] = float(local[0]["rope_theta"])
    if source.arch.model_type == "phi3":
        keys["rotary_pct"] = scaling.get("partial_rotary_factor", 1.0)
    if kind == "longrope":
        return keys | {
            "position_embedding_type": "long_rope",
            "original_max_position_embeddings": scaling["original_max_position_embeddings"],
            "longrope_scaling_short_factors": scaling["short_factor"],
            "longrope_scaling_long_factors": scaling["long_factor"],
        }
    return keys | {"rotary_scaling": None if kind == "default" else scaling | {"type": kind}}


def lacking_rope(source: Source) -> Iterator[str]:
    family = source.arch.model_type
    kinds = _KINDS.get(family, _SCALED)
    for rope in _settings(source):
        kind = rope["rope_type"]
        if kind not in kinds:
            yield f"rope scaling `{kind}` for `{family}`"
            continue
        for key, value in rope.items():
            if key not in (*_BASICS, *kinds[kind]) and value not in (None, _DEFAULTS.get(key)):
                yield f"rope setting `{key}`"
        if kind == "longrope":
            ratio = source.arch.max_positions / rope["original_max_position_embeddings"]
            if rope.get("factor") not in (None, ratio):
                yield f"`longrope` factor but the ratio of the two context lengths, {ratio:g}"
        elif kind != "default" and rope.get("factor") is None:
            yield f"rope scaling `{kind}` without a `factor`"


def _settings(source: Source) -> list[dict[str, Any]]:
    """Those of full attention, then those of sliding layers if they have their own."""
    if source.arch.model_type in ("gpt2", "gptj", "opt", "bloom"):  # these read no settings
        return []
    rope = source.config.rope_parameters
    if source.arch.model_type == "gemma3_text":
        return [rope["full_attention"], rope["sliding_attention"]]
    return [rope]
