"""The labels in config.json that tell a loader how an `hf` export's tensors are quantized."""

import re
from typing import Any

from distquant import __version__
from distquant.model.architecture import Architecture
from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.quant.formats import MXFP8, W4A8, InputFormat, LayerFormat, WeightFormat
from distquant.quant.numbers import NUMBERS, Number
from distquant.store.result import Result
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, stack_labels
from distquant.writers.hf.modules import (
    all_spellings,
    excluded_modules,
    float_modules,
    float_parts,
    with_vision_prefixes,
)
from distquant.writers.hf.schemes import SCHEMES

Labels = dict[str, Any]
# Each item is a block's index, and one of that block's layers.
_Layers = list[tuple[int, Linear]]

# Each type of group scale adds these labels.
_SCALE_LABELS: dict[str, dict[str, str]] = {
    "float": {},
    "e4m3_by_row": {},
    "e4m3": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    "e8m0": {"scale_dtype": "torch.uint8"},
}
# This maps the first layer of a fused group to the servers' name for the whole group.
_FUSED_NAMES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
# Servers call the head `lm_head` whatever transformers calls it, under a prefix of their own.
_HEAD_PATTERN = r"re:(.*\.)?lm_head$"


def quantization_config(result: Result) -> Labels | None:
    """Return config.json's `quantization_config`, or None if nothing is quantized."""
    plan = result.plan
    arch = result.arch
    if not plan.attention.weight and not plan.kv_cache:
        return None
    if has_mxfp4_stacks(plan, arch):
        return stack_labels(arch)

    groups = _config_groups(result)
    storages = {group["format"] for group in groups.values()} or {"dense"}
    kv_cache = _number_labels(NUMBERS[plan.kv_cache], "tensor") if plan.kv_cache else None
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _ignored_modules(result),
        "kv_cache_scheme": kv_cache,
    }


def _config_groups(result: Result) -> dict[str, Labels]:
    """Return a config group for each format that some layer has, with the recipe's own first."""
    layers_by_format: dict[LayerFormat, _Layers] = {layer: [] for layer in result.plan.formats}
    for index, linear in result.arch.linears():
        layer_format = result.plan.layer(index, linear)
        if layer_format in layers_by_format:
            layers_by_format[layer_format].append((index, linear))

    groups: dict[str, Labels] = {}
    for layer_format, layers in layers_by_format.items():
        if not layers:
            continue
        # One group takes every layer that no other names. transformers needs that group to come
        # first.
        targets = _group_targets(result, layers) if groups else ["Linear"]
        groups[f"group_{len(groups)}"] = _config_group(targets, layer_format, result.arch)

    # A server's head is no `Linear`, so it is named even if it has the first group's format.
    if result.plan.head.weight:
        targets = [result.arch.family.outer["head"], _HEAD_PATTERN]
        groups[f"group_{len(groups)}"] = _config_group(targets, result.plan.head, result.arch)
    return groups


def _config_group(targets: list[str], layer: LayerFormat, arch: Architecture) -> Labels:
    """Return the config group that gives this format to the modules which `targets` match."""
    assert layer.weight is not None
    return {
        "targets": targets,
        "format": storage_name(layer, arch),
        "weights": _weight_labels(layer.weight),
        "input_activations": _input_labels(layer.input) if layer.input else None,
    }


def storage_name(layer: LayerFormat, arch: Architecture) -> str:
    """Return compressed-tensors' name for the way a layer's codes are stored, its `format`."""
    assert layer.weight is not None
    if layer.weight.number == "fp4":
        return "nvfp4-pack-quantized" if layer.weight.has_global_scale else "mxfp4-pack-quantized"
    if layer == MXFP8:
        return "mxfp8-quantized"
    # vLLM and SGLang take these integers only packed, but transformers can't run a packed Falcon.
    if (layer.input is None or layer == W4A8) and arch.model_type != "falcon":
        return "pack-quantized"
    return f"{layer.weight.codes.label}-quantized"


def _group_targets(result: Result, layers: _Layers) -> list[str]:
    """Return a config group's `targets`: the names of dense layers, and patterns for experts."""
    names = []
    patterns = []
    for index, linear in layers:
        if linear.experts:
            patterns += _expert_patterns(result, index, linear)
        else:
            names.append(result.arch.stored_name(index, linear.module))

    # SGLang, and vLLM before 0.35, would put a fused layer in the first group unless it is named.
    fused_names = []
    for name in names:
        parent, _, last_part = name.rpartition(".")
        if last_part in _FUSED_NAMES:
            fused_names.append(f"{parent}.{_FUSED_NAMES[last_part]}")

    spellings = with_vision_prefixes(result, all_spellings(result, names + fused_names))
    return list(dict.fromkeys(spellings + patterns))


def _expert_patterns(result: Result, index: int, linear: Linear) -> list[str]:
    """Return patterns that match one block's experts, which is how transformers finds them."""
    arch = result.arch
    holder, _, _ = linear.module.partition(".*")
    holder_names = [f"{arch.family.blocks}.{index}.{holder}", arch.stored_name(index, holder)]
    patterns = []
    for name in all_spellings(result, holder_names):
        from_block_index = name[name.index(f".{index}.") :]
        patterns.append(rf"re:.*{re.escape(from_block_index)}\..*")
    return patterns


def _ignored_modules(result: Result) -> list[str]:
    """Return the `ignore` label: the names and patterns of all the modules that stay in float."""
    arch = result.arch
    # vLLM renames a traced family's plain entries as it does tensors, but leaves patterns alone.
    # So float experts get a pattern too.
    float_experts = []
    if arch.has_no_table:
        _, _, block_list = arch.family.blocks.rpartition(".")
        for index, layout in enumerate(arch.layouts):
            if layout.form and result.plan.spares(index, layout.linears[DOWN]):
                float_experts.append(f"{block_list}.{index}.{layout.form.module}")

    parts = float_experts + float_parts(result)
    patterns = [rf"re:(.*\.)?{re.escape(part)}(\..*)?$" for part in parts]
    return with_vision_prefixes(result, float_modules(result)) + patterns


def _weight_labels(weight: WeightFormat) -> Labels:
    """Describe a weight format in compressed-tensors' terms."""
    if weight.per == "block":
        tile_shape = [weight.group_size, weight.group_size]
        return _number_labels(weight.codes, "block") | {"block_structure": tile_shape}
    # With `fused`, the layers of a fused group share one scale. Each layer stores its own copy of
    # that scale, so to a loader it is a scale for the whole tensor.
    strategy = "tensor" if weight.per == "fused" else weight.per
    labels = _number_labels(weight.codes, strategy) | _group_labels(weight)
    labels["symmetric"] = not weight.asymmetric
    return labels


def _input_labels(inputs: InputFormat) -> Labels:
    """Describe the format of a layer's inputs in compressed-tensors' terms."""
    if inputs.per == "static":
        return _number_labels(inputs.codes, "tensor")
    labels = _number_labels(inputs.codes, inputs.per) | _group_labels(inputs)
    # `local` means that groups get their scales at run time, under a calibrated global scale.
    labels["dynamic"] = "local" if inputs.calibrated else True
    return labels


def _group_labels(number_format: WeightFormat | InputFormat) -> Labels:
    """Return the labels for a format's group size and type of scale, if it has groups."""
    if not number_format.group_size:
        return {}
    return {"group_size": number_format.group_size, **_SCALE_LABELS[number_format.scale]}


def _number_labels(number: Number, strategy: str) -> Labels:
    """Return the labels of symmetric codes with stored scales. `strategy` is the granularity."""
    return {
        "num_bits": number.bits,
        "type": number.label,
        "symmetric": True,
        "strategy": strategy,
        "dynamic": False,
    }


def tensorrt_labels(result: Result) -> Labels | None:
    """Return the content of `hf_quant_config.json`, or None if the export needs no such file."""
    plan = result.plan
    if plan.mix or plan.head.weight:
        return None
    algorithm = SCHEMES[plan.attention.scheme].algorithm
    if algorithm is None:
        return None
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if plan.kv_cache == "fp8" else None,
            "exclude_modules": excluded_modules(result),
        },
    }
