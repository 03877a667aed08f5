"""config.json, in keys that transformers 4 and 5 and the servers all read alike."""

from math import log, sqrt
from typing import Any

from distquant.model.source import Source
from distquant.store.result import Result
from distquant.writers.common import portable_config, without_origin

_DTYPE_KEYS = ("dtype", "torch_dtype")


def model_config(result: Result, labels: dict[str, Any] | None = None) -> dict[str, Any]:
    """The source's own keys, and each changed one in both transformers 4's and 5's spelling."""
    source = result.source
    tied = source.tied and not result.plan.head.weight
    config = portable_config(source)
    config |= dict.fromkeys(_DTYPE_KEYS, source.dtype_name)
    config |= {"architectures": [source.class_name], "tie_word_embeddings": tied}
    for name in source.config.sub_configs.keys() | {"text_config", "vision_config"}:
        if isinstance(own := config.get(name), dict):
            config[name] = without_origin(own) | {k: config[k] for k in _DTYPE_KEYS if k in own}
    language = config
    if source.has_vision:
        language = config.setdefault("text_config", {})
    if isinstance(config.get("text_config"), dict):  # some loaders ask this one
        config["text_config"]["tie_word_embeddings"] = tied
    if _has_new_rope_keys(language, source):
        language |= _old_rope_keys(source.config)
    if source.arch.model_type == "qwen3_moe":  # 5 saves `num_local_experts`, which 4 ignores
        language["num_experts"] = source.config.num_experts
    if result.plan.kv_cache and not hasattr(source.config.get_text_config(), "num_key_value_heads"):
        config["num_key_value_heads"] = source.arch.kv_heads  # compressed-tensors asks for it
    return config | ({"quantization_config": labels} if labels else {})


def _has_new_rope_keys(stated: dict[str, Any], source: Source) -> bool:
    parameters = getattr(source.config, "rope_parameters", None)
    # Gemma 3 has one set for each kind of block. Other families' such sets have no old keys.
    if not parameters or (source.arch.family.added and "rope_theta" not in parameters):
        return False
    scaling = stated.get("rope_scaling") or {}  # in 5, another name for `rope_parameters`
    kind = scaling.get("rope_type", scaling.get("type"))
    return bool(stated.get("rope_parameters")) or "rope_theta" in scaling or kind == "longrope"


def _old_rope_keys(config: Any) -> dict[str, Any]:
    """transformers 4, which TensorRT-LLM pins, ignores `rope_parameters`: its theta is 10000.

    transformers 5 prefers `rope_scaling` where there is one, so these keys must lose nothing.
    """
    parameters = config.rope_parameters
    rope = dict(parameters.get("full_attention", parameters))
    keys = {"rope_theta": rope.pop("rope_theta")}
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if "sliding_attention" in parameters:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        return keys | _old_longrope_keys(rope, config)
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


def _old_longrope_keys(rope: dict[str, Any], config: Any) -> dict[str, Any]:
    """transformers 4 reads the trained length at the top, and takes `factor` to be the ratio of the
    two lengths. Its Phi-3 allows three keys, so it refuses what it would get wrong."""
    trained = rope["original_max_position_embeddings"]
    scaling = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    factor = rope.get("factor")
    if rope.get("attention_factor") is not None:
        scaling["attention_factor"] = rope["attention_factor"]
    elif factor is not None and factor != config.max_position_embeddings / trained:
        scaling["attention_factor"] = sqrt(1 + log(max(factor, 1)) / log(trained))
    if config.model_type != "phi3":
        scaling = rope | scaling
    return {"original_max_position_embeddings": trained, "rope_scaling": scaling}
