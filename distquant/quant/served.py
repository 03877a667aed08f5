"""Anyone's quantized checkpoint, as a server would run it.

Its weights are read as any published ones are. This adds what is left for run time: the formats
and scales of the layers' inputs, and of the KV cache.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from distquant.errors import UserError
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    Checkpoint,
    Stored,
    files_of,
    open_checkpoint,
)
from distquant.model.formats.quantized import Labels
from distquant.model.layout import Linear, Tensors, numbered
from distquant.model.skeleton import read_config
from distquant.model.source import Source
from distquant.quant.formats import (
    FLOAT,
    FP8,
    FP8_BLOCK,
    FP8_DYNAMIC,
    MXFP4,
    NVFP4,
    InputFormat,
    LayerFormat,
)
from distquant.quant.plan import FLOAT_PLAN, Part, Plan, layer_name
from distquant.quant.rounding import as_served

_METHODS = (None, "compressed-tensors", "fp8", "mxfp4", "modelopt")
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale")
# ModelOpt's algorithms whose inputs a server rounds.
_MODELOPT = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8_DYNAMIC, "NVFP4": NVFP4, "MXFP4": MXFP4}
_MODELOPT |= dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), FP8_BLOCK)


@dataclass(frozen=True)
class Served:
    source: Source
    plan: Plan  # with no format for any weight, since those are rounded already
    scales: tuple[Tensors, ...]  # each block's, as a result would hold them
    formats: str  # in words


def served(source: Source) -> Served:
    folder, name = source.location.weights.folder, source.location.name
    labels, files = read_config(folder, name)[1], open_checkpoint(folder)
    if labels.get("quant_method") not in _METHODS:
        raise UserError(
            f"{name} is labelled for {labels['quant_method']}. `eval` reads the layouts of "
            "compressed-tensors and ModelOpt, and DeepSeek's FP8."
        )
    layers: dict[InputFormat, list[str]] = {}
    scales, arch = tuple(Tensors() for _ in source.arch.layouts), source.arch
    for index, linear in arch.linears():
        modules = modules_on_disk(source, index, linear)
        if any(f"{modules[0]}.{kind}" in files for kind in WEIGHT_SCALES):
            own = f"{arch.family.blocks}.{index}.{linear.module.replace('*', '0')}"
            if fmt := _input_format(labels, (modules[0], own), name):
                layers.setdefault(fmt, []).append(layer_name(index, linear))
                kind = "input_global_scale" if fmt.per == "group" else "input_scale"
                kind = "input_scale" if "quant_algo" in labels else kind
                scales[index].update(_input_scales(files, modules, kind, linear, fmt, name))
    cache = _cache_number(labels, name)
    for index in range(arch.blocks) if cache else ():
        scales[index].update(_cache_scales(files, source, index))
    mix = tuple(
        Part("inputs", LayerFormat(None, f), "none", tuple(own)) for f, own in layers.items()
    )
    formats = _describe(labels) + ", KV cache" * bool(cache)
    return Served(source, replace(FLOAT_PLAN, mix=mix, kv_cache=cache), scales, formats)


def modelopt_algorithm(labels: Labels, module: str) -> str:
    """In a mix, experts may go by the module that holds them. Empty where the labels name none."""
    layers, holders = labels.get("quantized_layers"), (module.rsplit(".", n)[0] for n in range(3))
    own = next((layers[name] for name in holders if name in layers), {}) if layers else labels
    return str(own.get("quant_algo") or "").upper()


def modules_on_disk(source: Source, index: int, linear: Linear) -> list[str]:
    names = numbered(f"{source.arch.family.blocks}.{index}.{linear.module}.weight", linear.experts)
    return [files_of(source.checkpoint[name])[0].key.name.rpartition(".")[0] for name in names]


def _input_format(labels: Labels, names: tuple[str, ...], model: str) -> InputFormat | None:
    if "quant_algo" in labels:
        return _MODELOPT.get(modelopt_algorithm(labels, names[0]), FLOAT).input
    if labels.get("quant_method") == "fp8":
        if labels.get("activation_scheme") == "static":
            return InputFormat("fp8", "static")
        tile = labels.get("weight_block_size")
        return (
            InputFormat("fp8", "group", group_size=tile[1]) if tile else InputFormat("fp8", "token")
        )
    if not (scheme := _group_of(labels, names).get("input_activations")):
        return None
    number, strategy = _number(scheme, model), scheme.get("strategy") or "tensor"
    if not scheme.get("symmetric", True):
        raise UserError(f"{model} has zero points for its inputs, which `eval` can't simulate.")
    if strategy in ("group", "tensor_group"):
        scale: Any = (
            "e4m3" if strategy == "tensor_group" else "e8m0" if number == "fp4" else "float"
        )
        return InputFormat(number, "group", group_size=scheme["group_size"], scale=scale)
    if not scheme.get("dynamic"):
        return InputFormat(number, "static")
    return InputFormat(number, "token" if strategy == "token" else "call")


def _group_of(labels: Labels, names: tuple[str, ...]) -> dict[str, Any]:
    """As in compressed-tensors, a layer's name wins over a pattern, and that over its class."""
    found = []
    for group in (labels.get("config_groups") or {}).values():
        for target in group.get("targets", ()):
            matches = target.startswith("re:") and any(re.match(target[3:], n) for n in names)
            ranks = (target in names, matches, target == "Linear")
            found += [(ranks, group)] * any(ranks)
    return max(found, key=lambda each: each[0])[1] if found else {}


def _number(scheme: dict[str, Any], model: str) -> str:
    number = f"{'int' if scheme.get('type', 'int') == 'int' else 'fp'}{scheme.get('num_bits')}"
    if number not in ("fp8", "fp4", "int8", "int4"):
        raise UserError(f"{model} rounds values to {number}, which `eval` can't simulate.")
    return number


def _input_scales(
    files: Checkpoint, modules: list[str], kind: str, linear: Linear, fmt: InputFormat, model: str
) -> Tensors:
    if not fmt.calibrated:
        return {}
    if lacking := [module for module in modules if f"{module}.{kind}" not in files]:
        raise UserError(f"{model} lacks {lacking[0]}.{kind}, which its labels call for.")
    scales = torch.stack([_scalar(files[f"{module}.{kind}"]) for module in modules])
    scales = as_served(1 / scales if kind == "input_global_scale" else scales, fmt)
    return {f"{linear.role}.input_scale": scales if linear.experts else scales[0]}


def _cache_number(labels: Labels, model: str) -> str | None:
    cache = labels.get("kv_cache_scheme") or labels.get("kv_cache_quant_algo")
    if isinstance(cache, str) and cache.lower() not in ("fp8", "int8", "none"):
        raise UserError(f"{model} has a KV cache in {cache}, which `eval` can't simulate.")
    if isinstance(cache, str):
        return None if cache.lower() == "none" else cache.lower()
    return _number(cache, model) if cache else None


def _cache_scales(files: Checkpoint, source: Source, index: int) -> Tensors:
    """A server takes a scale that is missing to be 1."""
    module = f"{source.arch.family.blocks}.{index}.{source.arch.block(index).attention}"
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones(1))
    for name in scales:
        for place in (module, f"{module}.{name[0]}_proj"):  # the second is ModelOpt's
            if stored := files.get(source.stored_name(f"{place}.{name}")):
                scales[name] = _scalar(stored)
    return scales


def _scalar(stored: Stored) -> torch.Tensor:
    return stored.read(ALL_ROWS).float().max().reshape(1)


def _describe(labels: Labels) -> str:
    """Such as `W4A16`, or `FP4 W4A4 + FP8 W8A8`."""
    if "quant_algo" in labels:
        layers = (labels.get("quantized_layers") or {"": labels}).values()
        return " + ".join(dict.fromkeys(str(layer.get("quant_algo")) for layer in layers))
    if not (groups := labels.get("config_groups")):
        return str(labels.get("quant_method") or "float")
    words = []
    for group in groups.values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        kind = "FP" if weights.get("type") == "float" else "INT"
        bits = weights.get("num_bits", 16)
        words.append(f"{kind}{bits} W{bits}A{inputs.get('num_bits', 16)}")
    return " + ".join(dict.fromkeys(words))
