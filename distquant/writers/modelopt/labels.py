"""ModelOpt's labels, in both of their forms: `hf_quant_config.json`, and a part of config.json."""

from typing import Any

from distquant import __version__
from distquant.model.layout import Linear
from distquant.model.vision import STORED_PREFIX
from distquant.quant.formats import FLOAT, FP8, FP8_BLOCK, NVFP4, NVFP4_WEIGHTS, W4, LayerFormat
from distquant.store.result import Result
from distquant.writers.hf.modules import excluded_modules

ALGORITHMS = {
    FP8: "FP8",
    FP8_BLOCK: "FP8_PB_WO",
    NVFP4: "NVFP4",
    NVFP4_WEIGHTS: "W4A16_NVFP4",
    W4: "W4A16_AWQ",
}
Labels = dict[str, Any]


def own_labels(result: Result) -> Labels:
    arch, plan, source, layers = result.arch, result.plan, result.source, {}
    by_layer = False
    for index, linear in arch.linears():
        if (fmt := plan.layer(index, linear)) != FLOAT:
            module = f"{arch.family.blocks}.{index}.{linear.module.replace('*', '0')}"
            name = source.stored_name(f"{module}.weight").removesuffix(".weight")
            # A block's experts go by the module that holds them.
            layers[name.rpartition(".0.")[0] if linear.experts else name] = _algorithm(fmt, linear)
            if linear.experts and fmt.scheme == FP8_BLOCK:  # vLLM takes those only in a mix
                by_layer = True
    first, *others = layers.values()
    if by_layer or any(other != first for other in others):
        first = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    tables = (name.removesuffix(".weight") for name in arch.tables)
    prefix = STORED_PREFIX * source.has_vision
    excluded = {
        name if "*" in name else prefix + name for name in (*excluded_modules(result), *tables)
    }
    cache = {"kv_cache_quant_algo": plan.kv_cache and plan.kv_cache.upper()}
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": first | cache | {"exclude_modules": sorted(excluded)},
    }


def _algorithm(fmt: LayerFormat, linear: Linear) -> Labels:
    assert fmt.weight is not None
    labels: Labels = {"quant_algo": ALGORITHMS[fmt.scheme]}
    labels |= {"group_size": fmt.weight.group_size} if fmt.weight.group_size else {}
    if fmt.scheme == W4:
        labels |= {"has_zero_point": False, "pre_quant_scale": not linear.experts}
    return labels


def config_labels(own: Labels) -> Labels:
    """The same, with the config groups that compressed-tensors' readers look for."""
    stated, groups = own["quantization"], dict[str, Labels]()
    for module, labels in stated.get("quantized_layers", {"Linear": stated}).items():
        groups.setdefault(repr(labels), _group(labels))["targets"].append(module)
    named = {
        f"group_{number}": group | {"targets": sorted(group["targets"])}
        for number, group in enumerate(groups.values())
    }
    cache = {"kv_cache_scheme": _scheme(8, "float")} if stated["kv_cache_quant_algo"] else {}
    return {
        **({} if stated["quant_algo"] == ALGORITHMS[W4] else {"config_groups": named}),
        **{
            key: stated[key]
            for key in ("quant_algo", "group_size", "quantized_layers")
            if key in stated
        },
        **cache,
        "ignore": stated["exclude_modules"],
        "producer": own["producer"],
        "quant_method": "modelopt",
    }


def _group(labels: Labels) -> Labels:
    (fmt,) = (fmt for fmt, name in ALGORITHMS.items() if name == labels["quant_algo"])
    assert fmt.weight is not None
    scheme, size = _scheme(fmt.weight.codes.bits, fmt.weight.codes.label), labels.get("group_size")
    if fmt == FP8_BLOCK:
        scheme |= {"strategy": "block", "block_structure": [size, size]}
    elif size:
        scheme["group_size"] = size
    inputs = {"input_activations": scheme} if fmt.input and fmt.input.calibrated else {}
    return inputs | {"weights": scheme, "targets": []}


def _scheme(bits: int, kind: str) -> Labels:
    return {"dynamic": False, "num_bits": bits, "type": kind}
