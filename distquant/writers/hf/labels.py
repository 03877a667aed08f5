"""The labels that tell a loader what the tensors are."""

import re
from typing import Any

from distquant import __version__
from distquant.model.architecture import Architecture
from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.quant.formats import (
    FLOAT,
    FP8,
    FP8_BLOCK,
    FP8_DYNAMIC,
    INT8,
    INT8_STATIC,
    MXFP4,
    MXFP4_WEIGHTS,
    NVFP4,
    NVFP4_WEIGHTS,
    W4,
    W8,
    InputFormat,
    LayerFormat,
    WeightFormat,
)
from distquant.quant.numbers import NUMBERS, Number
from distquant.store.result import Result
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, stack_labels
from distquant.writers.hf.modules import (
    excluded_modules,
    float_modules,
    float_parts,
    prefixed,
    spellings,
)

# The schemes that this target takes, and TensorRT-LLM's label where it must be given one.
SCHEMES: dict[LayerFormat, str | None] = {FP8: "FP8", FP8_DYNAMIC: "FP8_PER_CHANNEL_PER_TOKEN"}
# It has no kernel for these, and says so. Unlabelled, INT8 would pass for FP8.
SCHEMES |= {INT8: "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", INT8_STATIC: "W8A8_SQ_PER_CHANNEL"}
SCHEMES |= dict.fromkeys((FP8_BLOCK, W8, W4, NVFP4, NVFP4_WEIGHTS, MXFP4, MXFP4_WEIGHTS, FLOAT))
_SCALE_LABELS: dict[str, dict[str, str]] = {
    "float": {},
    "e4m3": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    "e8m0": {"scale_dtype": "torch.uint8"},
}
_FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}


def quantization_config(result: Result) -> dict[str, Any] | None:
    plan = result.plan
    if not (plan.attention.weight or plan.kv_cache):
        return None
    if has_mxfp4_stacks(plan, result.arch):
        return stack_labels(result.arch)
    layers: dict[LayerFormat, list[tuple[int, Linear]]] = {fmt: [] for fmt in plan.formats}
    for index, linear in result.arch.linears():
        layers.get(plan.layer(index, linear), []).append((index, linear))
    # The first group takes every layer that is not named. transformers needs it to be the first.
    used = [(fmt, own) for fmt, own in layers.items() if own]
    groups = {
        f"group_{number}": {
            "targets": _targets(result, own) if number else ["Linear"],
            "format": storage_of(fmt, result.arch),
            "weights": fmt.weight and _weight_scheme(fmt.weight),
            "input_activations": fmt.input and _input_scheme(fmt.input),
        }
        for number, (fmt, own) in enumerate(used)
    }
    storages = {storage_of(fmt, result.arch) for fmt, _ in used} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _ignore(result),
        "kv_cache_scheme": plan.kv_cache and _scheme(NUMBERS[plan.kv_cache], "tensor"),
    }


def storage_of(fmt: LayerFormat, arch: Architecture) -> str:
    """vLLM and SGLang take weight-only integers only packed; transformers' Falcon, only not."""
    assert fmt.weight is not None
    if fmt.weight.number == "fp4":
        return f"{'nv' if fmt.weight.has_global_scale else 'mx'}fp4-pack-quantized"
    packed = fmt.input is None and arch.model_type != "falcon"
    return "pack-quantized" if packed else f"{fmt.weight.codes.label}-quantized"


def _targets(result: Result, layers: list[tuple[int, Linear]]) -> list[str]:
    """Experts go by a pattern, which is how transformers finds their group."""
    arch, names, patterns = result.arch, [], []
    for index, linear in layers:
        if linear.experts:
            holder = linear.module.partition(".*")[0]
            own = (f"{arch.family.blocks}.{index}.{holder}", arch.stored_name(index, holder))
            ends = (name[name.index(f".{index}.") :] for name in spellings(result, [*own]))
            patterns += [rf"re:.*{re.escape(end)}\..*" for end in ends]
        else:
            names.append(arch.stored_name(index, linear.module))
    # SGLang, and vLLM before 0.35, would take a fused layer for `Linear` unless it is named too.
    parts = (name.rpartition(".") for name in names)
    names += [f"{parent}.{_FUSED[last]}" for parent, _, last in parts if last in _FUSED]
    return list(dict.fromkeys([*prefixed(result, spellings(result, names)), *patterns]))


def _ignore(result: Result) -> list[str]:
    names = prefixed(result, float_modules(result))
    # vLLM renames a traced family's plain entries as it does tensors, and leaves patterns alone.
    arch, listed = result.arch, result.arch.family.blocks.rpartition(".")[2]
    experts = [
        f"{listed}.{index}.{layout.form.module}"
        for index, layout in enumerate(arch.layouts)
        if arch.found and layout.form and result.plan.spares(index, layout.linears[DOWN])
    ]
    parts = (*experts, *float_parts(result))
    return names + [rf"re:(.*\.)?{re.escape(part)}(\..*)?$" for part in parts]


def _weight_scheme(fmt: WeightFormat) -> dict[str, Any]:
    if fmt.per == "block":
        return _scheme(fmt.codes, "block") | {"block_structure": [fmt.group_size] * 2}
    return _scheme(fmt.codes, "tensor" if fmt.per == "fused" else fmt.per) | _groups(fmt)


def _input_scheme(fmt: InputFormat) -> dict[str, Any]:
    if fmt.per == "static":
        return _scheme(fmt.codes, "tensor")
    return (
        _scheme(fmt.codes, fmt.per)
        | _groups(fmt)
        | {"dynamic": "local" if fmt.calibrated else True}
    )


def _groups(fmt: WeightFormat | InputFormat) -> dict[str, Any]:
    return {"group_size": fmt.group_size, **_SCALE_LABELS[fmt.scale]} if fmt.group_size else {}


def _scheme(number: Number, strategy: str) -> dict[str, Any]:
    return {
        "num_bits": number.bits,
        "type": number.label,
        "symmetric": True,
        "strategy": strategy,
        "dynamic": False,
    }


def tensorrt_labels(result: Result) -> dict[str, Any] | None:
    plan = result.plan
    if (algorithm := SCHEMES[plan.attention.scheme]) is None or plan.mix:
        return None
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if plan.kv_cache == "fp8" else None,
            "exclude_modules": excluded_modules(result),
        },
    }
