"""The config files that tell a loader what the tensors are."""

import re
from math import log, sqrt
from typing import Any

from distquant import __version__
from distquant.model.experts import DOWN
from distquant.model.source import Source
from distquant.model.vision import MODULE_PREFIX, STORED_PREFIX
from distquant.quant.numbers import NUMBERS, Number
from distquant.quant.plan import (
    FLOAT,
    FP8,
    FP8_DYNAMIC,
    INT8,
    INT8_STATIC,
    W4,
    W8,
    LayerFormat,
    WeightFormat,
)
from distquant.store.result import Result
from distquant.writers.common import portable_config, without_origin

_DTYPE_KEYS = ("dtype", "torch_dtype")
# The schemes that this target takes, and TensorRT-LLM's label where it must be given one.
SCHEMES: dict[LayerFormat, str | None] = {FP8: "FP8", FP8_DYNAMIC: "FP8_PER_CHANNEL_PER_TOKEN"}
# It has no kernel for these, and says so. Unlabelled, INT8 would pass for FP8.
SCHEMES |= {INT8: "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", INT8_STATIC: "W8A8_SQ_PER_CHANNEL"}
SCHEMES |= dict.fromkeys((W8, W4, FLOAT))


def model_config(result: Result) -> dict[str, Any]:
    """The source's own keys, and each changed one in both transformers 4's and 5's spelling."""
    source = result.source
    config = portable_config(source)
    config |= dict.fromkeys(_DTYPE_KEYS, source.dtype_name)
    config |= {"architectures": [source.class_name], "tie_word_embeddings": source.tied}
    for name in source.config.sub_configs.keys() | {"text_config", "vision_config"}:
        if isinstance(own := config.get(name), dict):
            config[name] = without_origin(own) | {k: config[k] for k in _DTYPE_KEYS if k in own}
    language = config
    if source.has_vision:
        language = config.setdefault("text_config", {})
    if isinstance(config.get("text_config"), dict):  # some loaders ask this one
        config["text_config"]["tie_word_embeddings"] = source.tied
    if _has_new_rope_keys(language, source):
        language |= _old_rope_keys(source.config)
    if source.arch.model_type == "qwen3_moe":  # 5 saves `num_local_experts`, which 4 ignores
        language["num_experts"] = source.config.num_experts
    if result.plan.kv_cache and not hasattr(source.config.get_text_config(), "num_key_value_heads"):
        config["num_key_value_heads"] = source.arch.kv_heads  # compressed-tensors asks for it
    if result.plan.attention.weight or result.plan.kv_cache:
        config["quantization_config"] = _labels(result)
    return config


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


def _labels(result: Result) -> dict[str, Any]:
    plan = result.plan
    weight, inputs = plan.attention.weight, plan.attention.input
    groups, storage = {}, "dense"
    if weight is not None:
        storage = "pack-quantized" if packs(result) else f"{weight.codes.label}-quantized"
        per_token = inputs is not None and inputs.per == "token"
        groups["group_0"] = {
            "targets": ["Linear"],
            "format": storage,
            "weights": _weight_scheme(weight),
            "input_activations": inputs
            and _scheme(inputs.codes, "token" if per_token else "tensor"),
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": groups,
        "ignore": _ignore(result),
        "kv_cache_scheme": plan.kv_cache and _scheme(NUMBERS[plan.kv_cache], "tensor"),
    }


def _float_modules(result: Result) -> list[str]:
    """By the language model's names on disk. A server looks up a fused module by its parts."""
    arch, source = result.arch, result.source
    matrices = (n for n in arch.outside if len(source.checkpoint[n].shape) == 2)
    names = [arch.family.outer["head"]]
    names += [name.removesuffix(".weight") for name in matrices if name not in arch.tables]
    for block, layout in enumerate(arch.layouts):
        spared = [each for each in layout.stored_modules() if result.plan.spares(block, each[2][0])]
        modules = [*(module for module, *_ in spared), *layout.ignore]
        if layout.form and any(linears[0].experts for *_, linears in spared):
            # TensorRT-LLM asks by their holder. SGLang asks by these names, in any family.
            holder = layout.form.module
            modules += [holder, *(f"{holder}.0.{role}_proj" for role in ("gate", "up", "down"))]
        names += [arch.stored_name(block, module) for module in modules]
    # transformers goes by its own modules' names, and servers by those on disk.
    names += [source.names.of(f"{name}.weight").removesuffix(".weight") for name in names]
    if not source.generates:  # an embedding model's names lack the `model.` before them
        names += [name.partition(".")[2] for name in names if "." in name]
    others = (source.extras if source.has_vision else source.extras | source.carried).items()
    # A tensor that a block has dropped must not speak for the layers that it would be fused with.
    blocks = (source.stored_name(f"{arch.family.blocks}.{index}") for index in range(arch.blocks))
    parts = tuple(f".{part}." for part in (*_float_parts(result), *blocks))
    apart = (n for n, s in others if len(s.shape) == 2 and not any(p in f".{n}" for p in parts))
    return list(dict.fromkeys([*names, *(name.removesuffix(".weight") for name in apart)]))


def _ignore(result: Result) -> list[str]:
    names = _float_modules(result)
    if result.source.has_vision:  # transformers and vLLM go by module, SGLang by the name on disk
        by_module = [name.replace("model.", MODULE_PREFIX, 1) for name in names]
        names = by_module + [STORED_PREFIX + name for name in names]
    # vLLM renames a traced family's plain entries as it does tensors, and leaves patterns alone.
    arch, listed = result.arch, result.arch.family.blocks.rpartition(".")[2]
    experts = [
        f"{listed}.{index}.{layout.form.module}"
        for index, layout in enumerate(arch.layouts)
        if arch.found and layout.form and result.plan.spares(index, layout.linears[DOWN])
    ]
    parts = (*experts, *_float_parts(result))
    return names + [rf"re:(.*\.)?{re.escape(part)}(\..*)?$" for part in parts]


def _float_parts(result: Result) -> list[str]:
    """Whole parts that stay in float, such as `visual` or `layers.61`. Each loader puts names of
    its own before those, and inside them."""
    source, blocks = result.source, result.arch.family.blocks
    others = (*source.carried, *source.extras, *(f"{tower}.*" for tower in result.arch.towers))
    if not others:
        return []
    # No word in any spelling of the language model's names can stand for another part.
    spellings = (*source.checkpoint, *map(source.stored_name, source.checkpoint), MODULE_PREFIX)
    language = {word for name in spellings for word in name.split(".")}
    listed = source.stored_name(f"{blocks}.0").removesuffix("0")  # such as `model.layers.`
    parts = set()
    for name in others:
        first = next((word for word in name.split(".")[:-1] if word not in language), None)
        if name.startswith(listed):
            index = int(name.removeprefix(listed).partition(".")[0])
            parts |= {f"{listed.split('.')[-2]}.{index}"} if index >= result.arch.blocks else set()
        elif first and not first.isdecimal() and (name.count(".") > 1 or name not in source.extras):
            parts.add(first)
    return sorted(parts)


def _weight_scheme(fmt: WeightFormat) -> dict[str, Any]:
    scheme = _scheme(fmt.codes, "tensor" if fmt.per == "fused" else fmt.per)
    return scheme | {"group_size": fmt.group_size} if fmt.group_size else scheme


def _scheme(number: Number, strategy: str) -> dict[str, Any]:
    return {
        "num_bits": number.bits,
        "type": number.label,
        "symmetric": True,
        "strategy": strategy,
        "dynamic": strategy == "token",
    }


def packs(result: Result) -> bool:
    """vLLM and SGLang take weight-only integers only packed; transformers' Falcon, only not."""
    return result.plan.attention.input is None and result.arch.model_type != "falcon"


def tensorrt_labels(result: Result) -> dict[str, Any] | None:
    plan = result.plan
    if (algorithm := SCHEMES[plan.attention.scheme]) is None:
        return None
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if plan.kv_cache == "fp8" else None,
            "exclude_modules": _float_modules(result) + [f"*{p}*" for p in _float_parts(result)],
        },
    }
