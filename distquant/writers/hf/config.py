"""Builds an export's config.json, in keys that transformers 4 and 5 and the servers read alike."""

from math import log, sqrt
from typing import Any

from distquant.model.source import Source
from distquant.store.result import Result
from distquant.writers.common import portable_config, without_origin

_DTYPE_KEYS = ("dtype", "torch_dtype")


def model_config(result: Result, labels: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the export's config.json, with `labels` as its `quantization_config`.

    It has the source's own keys. A key that transformers 5 renamed is given in both spellings.
    """
    source = result.source
    config = portable_config(source)
    for key in _DTYPE_KEYS:
        config[key] = source.dtype_name
    config["architectures"] = [source.class_name]
    # A quantized head no longer equals the embedding.
    tied = source.tied and not result.plan.head.weight
    config["tie_word_embeddings"] = tied
    _update_sub_configs(config, source)

    language_config = config.setdefault("text_config", {}) if source.has_vision else config
    if isinstance(config.get("text_config"), dict):  # Some loaders look for the key there.
        config["text_config"]["tie_word_embeddings"] = tied
    if _needs_old_rope_keys(language_config, source):
        language_config.update(_old_rope_keys(source.config))
    if source.arch.model_type == "qwen3_moe":
        # transformers 5 saves this as `num_local_experts`, which 4 ignores.
        language_config["num_experts"] = source.config.num_experts

    # compressed-tensors needs the number of KV heads to load KV scales.
    if result.plan.kv_cache and not hasattr(source.config.get_text_config(), "num_key_value_heads"):
        config["num_key_value_heads"] = source.arch.kv_heads
    if labels:
        config["quantization_config"] = labels
    return config


def _update_sub_configs(config: dict[str, Any], source: Source) -> None:
    """Drop the local paths from each nested config, and set any dtype in it to the export's."""
    for name in source.config.sub_configs.keys() | {"text_config", "vision_config"}:
        if not isinstance(config.get(name), dict):
            continue
        sub_config = without_origin(config[name])
        for key in _DTYPE_KEYS:
            if key in sub_config:
                sub_config[key] = source.dtype_name
        config[name] = sub_config


def _needs_old_rope_keys(language_config: dict[str, Any], source: Source) -> bool:
    """Return whether a config states its rope in a way that transformers 4 would misread."""
    parameters = getattr(source.config, "rope_parameters", None)
    if not parameters:
        return False
    # Some families have a set of parameters for each kind of block. Only Gemma 3, which is not
    # traced, has old keys for that.
    if source.arch.family.added and "rope_theta" not in parameters:
        return False
    if language_config.get("rope_parameters"):
        return True

    # In transformers 5, `rope_scaling` is another name for `rope_parameters`.
    scaling = language_config.get("rope_scaling") or {}
    rope_type = scaling.get("rope_type", scaling.get("type"))
    return "rope_theta" in scaling or rope_type == "longrope"


def _old_rope_keys(config: Any) -> dict[str, Any]:
    """Translate a config's `rope_parameters` into the keys of transformers 4.

    That version, which TensorRT-LLM pins, ignores `rope_parameters` and takes a theta of 10000.
    transformers 5 prefers `rope_scaling` where there is one, so these keys must lose nothing.
    """
    parameters = config.rope_parameters
    rope = dict(parameters.get("full_attention", parameters))
    old_keys = {"rope_theta": rope.pop("rope_theta")}
    if "partial_rotary_factor" in rope:
        old_keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if "sliding_attention" in parameters:
        old_keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]

    rope_type = rope["rope_type"]
    if rope_type == "longrope":
        return old_keys | _old_longrope_keys(rope, config)
    if rope_type == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    old_keys["rope_scaling"] = None if rope_type == "default" else rope
    return old_keys


def _old_longrope_keys(rope: dict[str, Any], config: Any) -> dict[str, Any]:
    """Translate LongRoPE's parameters into the keys of transformers 4.

    That version reads the trained context length at the top of the config, and always takes
    `factor` to be the ratio of the full length to the trained one.
    """
    trained_length = rope["original_max_position_embeddings"]
    scaling = {
        "type": "longrope",
        "short_factor": rope["short_factor"],
        "long_factor": rope["long_factor"],
    }

    factor = rope.get("factor")
    if rope.get("attention_factor") is not None:
        scaling["attention_factor"] = rope["attention_factor"]
    elif factor is not None and factor != config.max_position_embeddings / trained_length:
        # `factor` serves only to give the attention factor, so that is stated outright.
        scaling["attention_factor"] = sqrt(1 + log(max(factor, 1)) / log(trained_length))

    # Phi-3 in transformers 4 allows just three keys. With `attention_factor` as a fourth it
    # refuses the config, which is better than getting it wrong.
    if config.model_type != "phi3":
        scaling = rope | scaling
    return {"original_max_position_embeddings": trained_length, "rope_scaling": scaling}
