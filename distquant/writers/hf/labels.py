"""The config files that tell a loader what the tensors are."""

import copy
from typing import Any

from distquant import __version__
from distquant.model.vision import MODULE_PREFIX, STORED_PREFIX
from distquant.quant.plan import WeightFormat
from distquant.store.result import Result

_DTYPE_KEYS = ("dtype", "torch_dtype")
_TENSORRT_ALGORITHMS = {"fp8": "FP8", "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN"}


def model_config(result: Result) -> dict[str, Any]:
    """The source's own keys, and each changed one in both transformers 4's and 5's spelling."""
    source = result.source
    kept = copy.deepcopy(source.config_json).items()
    config = {key: value for key, value in kept if key not in ("auto_map", "_name_or_path")}
    config |= dict.fromkeys(_DTYPE_KEYS, source.dtype_name)
    config |= {"architectures": [source.class_name], "tie_word_embeddings": source.tied}
    language = config
    if source.has_vision:
        language = config.setdefault("text_config", {})
        language["tie_word_embeddings"] = source.tied
        for part in {"text_config", "vision_config"} & config.keys():
            config[part] |= {key: config[key] for key in _DTYPE_KEYS if key in config[part]}
    if language.get("rope_parameters"):
        language |= _old_rope_keys(source.config.rope_parameters)
    if result.plan.kv_cache and not hasattr(source.config, "num_key_value_heads"):
        config["num_key_value_heads"] = source.arch.kv_heads  # compressed-tensors asks for it
    if result.plan.attention.weight or result.plan.kv_cache:
        config["quantization_config"] = _labels(result)
    return config


def _old_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    """transformers 4, which TensorRT-LLM pins, ignores `rope_parameters`: its theta is 10000."""
    rope = dict(parameters.get("full_attention", parameters))
    keys = {"rope_theta": rope.pop("rope_theta")}
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if "sliding_attention" in parameters:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


def _labels(result: Result) -> dict[str, Any]:
    plan = result.plan
    weight, inputs = plan.attention.weight, plan.attention.input
    groups, storage = {}, "dense"
    if weight is not None:
        storage = "pack-quantized" if packs(result) else f"{_type(weight.number)}-quantized"
        per_token = inputs is not None and inputs.per == "token"
        groups["group_0"] = {
            "targets": ["Linear"],
            "format": storage,
            "weights": _weight_scheme(weight),
            "input_activations": inputs
            and _scheme(inputs.number, "token" if per_token else "tensor"),
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": groups,
        "ignore": _ignored(result),
        "kv_cache_scheme": plan.kv_cache and _scheme(plan.kv_cache, "tensor"),
    }


def _float_modules(result: Result) -> list[str]:
    """By the language model's names on disk. A server looks up a fused module by its parts."""
    family, spared = result.arch.family, set(result.plan.float_layers)
    names = [family.outer[r] for r in ("head", "project_in", "project_out") if r in family.outer]
    for block in range(result.arch.blocks):
        modules = [m for m, roles in family.linears.items() if f"{block}.{roles[0]}" in spared]
        modules += [family.norms["router"]] if family.experts else []
        if f"{block}.expert0_down" in spared:
            # TensorRT-LLM asks by their holder. SGLang asks by these names, in any family.
            holder = family.module_of("expert0_down").partition(".0.")[0]
            modules += [holder, *(f"{holder}.0.{role}_proj" for role in ("gate", "up", "down"))]
        names += [family.stored_name(f"{family.blocks}.{block}.{module}") for module in modules]
    return list(dict.fromkeys(names))


def _ignored(result: Result) -> list[str]:
    names = _float_modules(result)
    if result.source.has_vision:  # transformers and vLLM go by module, SGLang by the name on disk
        by_module = [name.replace("model.", MODULE_PREFIX, 1) for name in names]
        names = by_module + [STORED_PREFIX + name for name in names]
    return names + [f"re:.*{part}.*" for part in _vision_parts(result)]


def _vision_parts(result: Result) -> list[str]:
    return sorted({name.partition(".")[0] for name in result.source.carried})


def _weight_scheme(fmt: WeightFormat) -> dict[str, Any]:
    scheme = _scheme(fmt.number, "tensor" if fmt.per == "fused" else fmt.per)
    return scheme | {"group_size": fmt.group_size} if fmt.group_size else scheme


def _scheme(number: str, strategy: str) -> dict[str, Any]:
    return {
        "num_bits": 4 if number == "int4" else 8,
        "type": _type(number),
        "symmetric": True,
        "strategy": strategy,
        "dynamic": strategy == "token",
    }


def _type(number: str) -> str:
    return "float" if number == "fp8" else "int"


def packs(result: Result) -> bool:
    """vLLM and SGLang take weight-only integers only packed; transformers' Falcon, only not."""
    return result.plan.attention.input is None and result.arch.model_type != "falcon"


def tensorrt_labels(result: Result) -> dict[str, Any] | None:
    plan = result.plan
    if (algorithm := _TENSORRT_ALGORITHMS.get(plan.recipe)) is None:
        return None
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if plan.kv_cache == "fp8" else None,
            "exclude_modules": _float_modules(result) + [f"*{p}*" for p in _vision_parts(result)],
        },
    }
