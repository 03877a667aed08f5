"""ModelOpt's labels, which an export holds twice: in `hf_quant_config.json` and in config.json."""

from typing import Any

from distquant import __version__
from distquant.model.layout import Linear
from distquant.model.vision import STORED_PREFIX
from distquant.quant.formats import FLOAT, FP8_BLOCK, W4, LayerFormat
from distquant.store.result import Result
from distquant.writers.hf.modules import excluded_modules, name_in_vllm
from distquant.writers.modelopt.schemes import SCHEMES

Labels = dict[str, Any]


def hf_quant_config(result: Result) -> Labels:
    """Return the content of `hf_quant_config.json`."""
    kv_cache = result.plan.kv_cache
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            **_algorithm_labels(result),
            "kv_cache_quant_algo": kv_cache.upper() if kv_cache else None,
            "exclude_modules": _float_module_names(result),
        },
    }


def _algorithm_labels(result: Result) -> Labels:
    """Return the one algorithm of all quantized layers, or for a mix, each module's algorithm."""
    by_module = {}
    has_block_fp8_experts = False
    for index, linear in result.arch.linears():
        layer = result.plan.layer(index, linear)
        if layer == FLOAT:
            continue
        name = _module_name(result, index, linear)
        for spelling in (name, name_in_vllm(result, name)):
            by_module[spelling] = _layer_labels(layer, linear)
        if linear.experts and layer.scheme == FP8_BLOCK:
            has_block_fp8_experts = True

    first, *others = by_module.values()
    is_mix = any(labels != first for labels in others)
    # vLLM takes experts in block FP8 only under the labels of a mix.
    if is_mix or has_block_fp8_experts:
        return {"quant_algo": "MIXED_PRECISION", "quantized_layers": by_module}
    return first


def _module_name(result: Result, index: int, linear: Linear) -> str:
    """Return a layer's name on disk. All of a block's experts go by the module that holds them."""
    module = f"{result.arch.family.blocks}.{index}.{linear.module.replace('*', '0')}"
    name = result.source.stored_name(f"{module}.weight").removesuffix(".weight")
    if linear.experts:
        holder, _, _ = name.rpartition(".0.")
        return holder
    return name


def _layer_labels(layer: LayerFormat, linear: Linear) -> Labels:
    """Return one quantized layer's algorithm, with the settings that ModelOpt states beside it."""
    assert layer.weight is not None
    labels: Labels = {"quant_algo": SCHEMES[layer.scheme].algorithm}
    if layer.weight.group_size:
        labels["group_size"] = layer.weight.group_size
    if layer.scheme == W4:
        labels["has_zero_point"] = False
        labels["pre_quant_scale"] = not linear.experts
    return labels


def _float_module_names(result: Result) -> list[str]:
    """Return the sorted names and wildcards of all that stays in float, embeddings included."""
    embeddings = [name.removesuffix(".weight") for name in result.arch.tables]
    names = set()
    for name in excluded_modules(result) + embeddings:
        needs_prefix = result.source.has_vision and "*" not in name
        names.add(STORED_PREFIX + name if needs_prefix else name)
    return sorted(names)


def quantization_config(file_labels: Labels) -> Labels:
    """Convert the content of `hf_quant_config.json` to config.json's `quantization_config`."""
    quantization = file_labels["quantization"]
    config: Labels = {}
    # ModelOpt's own export gives plain INT4 no config groups.
    if quantization["quant_algo"] != SCHEMES[W4].algorithm:
        config["config_groups"] = _config_groups(quantization)
    for key in ("quant_algo", "group_size", "quantized_layers"):
        if key in quantization:
            config[key] = quantization[key]
    if quantization["kv_cache_quant_algo"]:
        config["kv_cache_scheme"] = _static_number(8, "float")
    config["ignore"] = quantization["exclude_modules"]
    config["producer"] = file_labels["producer"]
    config["quant_method"] = "modelopt"
    return config


def _config_groups(quantization: Labels) -> Labels:
    """Return the config groups that compressed-tensors' readers look for, one for each format."""
    by_module = quantization.get("quantized_layers", {"Linear": quantization})
    distinct_labels = []
    for labels in by_module.values():
        if labels not in distinct_labels:
            distinct_labels.append(labels)

    groups = {}
    for number, labels in enumerate(distinct_labels):
        targets = sorted(module for module in by_module if by_module[module] == labels)
        groups[f"group_{number}"] = _config_group(labels, targets)
    return groups


def _config_group(labels: Labels, targets: list[str]) -> Labels:
    """Describe the modules in `targets`, which share these labels, as one config group."""
    schemes = {entry.algorithm: scheme for scheme, entry in SCHEMES.items()}
    scheme = schemes[labels["quant_algo"]]
    assert scheme.weight is not None

    number = _static_number(scheme.weight.codes.bits, scheme.weight.codes.label)
    group_size = labels.get("group_size")
    if scheme.weight.per == "block":
        number["strategy"] = "block"
        number["block_structure"] = [group_size, group_size]
    elif group_size:
        number["group_size"] = group_size

    # Only inputs with a calibrated scale are stated, and those have the weights' number format.
    if scheme.input and scheme.input.calibrated:
        return {"input_activations": number, "weights": number, "targets": targets}
    return {"weights": number, "targets": targets}


def _static_number(bits: int, kind: str) -> Labels:
    """Return the labels of a number format, `int` or `float`, whose scales are stored."""
    return {"dynamic": False, "num_bits": bits, "type": kind}
