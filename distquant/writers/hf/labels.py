"""The labels that tell a loader what the tensors are."""

import re
from typing import Any

from distquant import __version__
from distquant.model.architecture import Architecture
from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.model.vision import MODULE_PREFIX, STORED_PREFIX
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


def quantization_config(result: Result) -> dict[str, Any]:
    plan = result.plan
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
            ends = (name[name.index(f".{index}.") :] for name in _spellings(result, [*own]))
            patterns += [rf"re:.*{re.escape(end)}\..*" for end in ends]
        else:
            names.append(arch.stored_name(index, linear.module))
    # SGLang, and vLLM before 0.35, would take a fused layer for `Linear` unless it is named too.
    parts = (name.rpartition(".") for name in names)
    names += [f"{parent}.{_FUSED[last]}" for parent, _, last in parts if last in _FUSED]
    return list(dict.fromkeys([*_prefixed(result, _spellings(result, names)), *patterns]))


def _spellings(result: Result, names: list[str]) -> list[str]:
    """transformers goes by its own modules' names, and servers by those on disk."""
    source = result.source
    names = names + [source.names.of(f"{name}.weight").removesuffix(".weight") for name in names]
    if not source.generates:  # an embedding model's names lack the `model.` before them
        names += [name.partition(".")[2] for name in names if "." in name]
    return names


def _prefixed(result: Result, names: list[str]) -> list[str]:
    """Beside a vision tower, transformers and vLLM go by module, and SGLang by the name on disk."""
    if not result.source.has_vision:
        return names
    by_module = [name.replace("model.", MODULE_PREFIX, 1) for name in names]
    return by_module + [STORED_PREFIX + name for name in names]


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
    names = _spellings(result, names)
    others = (source.extras if source.has_vision else source.extras | source.carried).items()
    # A tensor that a block has dropped must not speak for the layers that it would be fused with.
    blocks = (source.stored_name(f"{arch.family.blocks}.{index}") for index in range(arch.blocks))
    parts = tuple(f".{part}." for part in (*_float_parts(result), *blocks))
    apart = (n for n, s in others if len(s.shape) == 2 and not any(p in f".{n}" for p in parts))
    return list(dict.fromkeys([*names, *(name.removesuffix(".weight") for name in apart)]))


def _ignore(result: Result) -> list[str]:
    names = _prefixed(result, _float_modules(result))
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
            "exclude_modules": _float_modules(result) + [f"*{p}*" for p in _float_parts(result)],
        },
    }
