"""What another tool's `quantization_config` tells a server to do with each layer.

Each label is used, is known not to matter, or is refused by name. One that was passed over would
make the checkpoint look better than it is.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Any

from distquant.model.formats.quantized import Labels, config_groups
from distquant.quant.formats import FP8, FP8_BLOCK, FP8_DYNAMIC, MXFP4, NVFP4, InputFormat

ALL = 1 << 30  # as a side of a tile: the whole matrix's
_MXFP8_INPUTS = InputFormat("fp8", "group", group_size=32, scale="power_of_two")


@dataclass(frozen=True)
class Scheme:
    """How a server runs a quantized layer. A field that the labels leave open is None."""

    number: str | None = None  # of the weight's codes
    tile: tuple[int, int] | None = None  # the rows and columns under one of their scales
    zero_points: bool = False
    input: InputFormat | None = None
    drops_input_scale: bool = False  # the tool writes one all the same, which servers pass over


@dataclass(frozen=True)
class Cache:
    number: str
    per_head: bool = False


@dataclass(frozen=True)
class Labelling:
    scheme: Callable[[tuple[str, ...]], Scheme | None]  # from a module's spellings; None is float
    cache: Cache | None
    description: str  # such as `INT4 W4A16`, or `FP4 W4A4 + FP8 W8A8`


class Unsupported(Exception):
    """Its text names a label or a tensor that `eval` can't use as a server would."""


def read_labels(labels: Labels) -> Labelling:
    method = labels.get("quant_method")
    if not labels:
        return Labelling(lambda _: None, None, "float")
    if "quant_algo" in labels and (method is None or str(method).startswith("modelopt")):
        return _modelopt(labels)
    if method == "compressed-tensors" or (method is None and "config_groups" in labels):
        return _compressed_tensors(labels)
    if method in ("fp8", "mxfp4"):
        return _by_method(labels)
    raise Unsupported(
        f"labels for {method}, where it reads those of compressed-tensors and ModelOpt, and "
        "DeepSeek's FP8"
    )


def _check_keys(labels: dict[str, Any], *known: str) -> None:
    """A label that is null, false or empty asks for nothing."""
    for key, value in labels.items():
        if value and key not in known:
            raise Unsupported(f"the label `{key}`")


def _covered_by(entries: Iterable[str] | None) -> Callable[[tuple[str, ...]], bool]:
    """Outside compressed-tensors, an entry is a glob. It covers the modules below the one that it
    names, and may leave out the start of a name."""
    entries = set(entries or ())
    globs = [translate(entry) for entry in entries if "*" in entry]
    wildcard = re.compile("|".join(globs)) if globs else None

    def covers(names: tuple[str, ...]) -> bool:
        spans = {
            ".".join(words[start:end])
            for words in (name.split(".") for name in names)
            for end in range(len(words) + 1)
            for start in range(end)
        }
        return not entries.isdisjoint(spans) or bool(wildcard and any(map(wildcard.match, spans)))

    return covers


def _by_method(labels: Labels) -> Labelling:
    """transformers' `fp8`, which is DeepSeek's and Mistral's layout, and gpt-oss's `mxfp4`."""
    _check_keys(
        labels,
        *("quant_method", "activation_scheme", "weight_block_size", "scale_fmt"),
        *("modules_to_not_convert", "ignored_layers"),
        *("fmt", "store_dtype", "expert_dtype"),  # the tensors' own types say as much
        "dequantize",  # it tells transformers how to load the model, and servers pass over it
    )
    spared = _covered_by(labels.get("ignored_layers") or labels.get("modules_to_not_convert"))
    method = labels["quant_method"]
    scheme = Scheme("fp4", (1, 32)) if method == "mxfp4" else Scheme(input=_fp8_inputs(labels))
    return Labelling(lambda names: None if spared(names) else scheme, None, method)


def _fp8_inputs(labels: Labels) -> InputFormat | None:
    activations = labels.get("activation_scheme") or "dynamic"
    scales = labels.get("scale_fmt") or "float"
    if activations not in ("static", "dynamic"):
        raise Unsupported(f"an `activation_scheme` of {activations}")
    if scales not in ("float", "ue8m0"):
        raise Unsupported(f"a `scale_fmt` of {scales}")
    if activations == "static":
        return FP8.input
    if not labels.get("weight_block_size"):
        return FP8_DYNAMIC.input
    inputs = InputFormat("fp8", "group", group_size=labels["weight_block_size"][1])
    return replace(inputs, scale="power_of_two") if scales == "ue8m0" else inputs


_WEIGHTS_ONLY = Scheme(drops_input_scale=True)
# What vLLM, or else TensorRT-LLM, does for each of ModelOpt's algorithms.
_MODELOPT = {
    "FP8": Scheme("fp8", (ALL, ALL), input=FP8.input),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", (1, ALL), input=FP8_DYNAMIC.input),
    "FP8_PB_WO": Scheme("fp8", (128, 128), input=FP8_BLOCK.input),
    "FP8_BLOCK_SCALES": Scheme("fp8", (128, 128), input=FP8_BLOCK.input),
    "MXFP8": Scheme("fp8", (1, 32), input=_MXFP8_INPUTS),
    "NVFP4": Scheme("fp4", (1, 16), input=NVFP4.input),
    "MXFP4": Scheme("fp4", (1, 32), input=MXFP4.input),
    "W4A16_NVFP4": replace(_WEIGHTS_ONLY, number="fp4", tile=(1, 16)),
    "W4A16_MXFP4": replace(_WEIGHTS_ONLY, number="fp4", tile=(1, 32)),
    **dict.fromkeys(("W4A16_AWQ", "W8A16", "INT8_PB_WO"), _WEIGHTS_ONLY),
}
# The tensors say what the last two say.
_MODELOPT_LAYER_KEYS = ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale")


def _modelopt(labels: Labels) -> Labelling:
    _check_keys(
        labels,
        *_MODELOPT_LAYER_KEYS,
        *("quantized_layers", "ignore", "exclude_modules", "config_groups"),
        *("kv_cache_quant_algo", "kv_cache_scheme", "quant_method", "producer"),
    )
    spared = _covered_by(labels.get("ignore") or labels.get("exclude_modules"))
    by_layer = labels.get("quantized_layers") or {}
    for stated in by_layer.values():
        _check_keys(stated, *_MODELOPT_LAYER_KEYS)
    schemes = {name: _modelopt_scheme(stated) for name, stated in by_layer.items()}
    usual = None if by_layer else _modelopt_scheme(labels)

    def scheme(names: tuple[str, ...]) -> Scheme | None:
        if spared(names):
            return None
        # In a mix, experts may go by the module that holds them.
        holders = (name.rsplit(".", up)[0] for up in range(3) for name in names)
        return next((schemes[holder] for holder in holders if holder in schemes), usual)

    algorithms = (str(stated.get("quant_algo")) for stated in by_layer.values() or [labels])
    return Labelling(scheme, _cache(labels), " + ".join(dict.fromkeys(algorithms)))


def _modelopt_scheme(labels: Labels) -> Scheme | None:
    if not labels.get("quant_algo"):  # only the KV cache is quantized
        return None
    algorithm = str(labels["quant_algo"]).upper()
    groups = config_groups(labels)
    if algorithm == "NVFP4" and groups and not any(g.get("input_activations") for g in groups):
        algorithm = "W4A16_NVFP4"  # as vLLM reads it
    if algorithm not in _MODELOPT:
        raise Unsupported(f"a `quant_algo` of {algorithm}")
    return replace(_MODELOPT[algorithm], zero_points=bool(labels.get("has_zero_point")))


def _compressed_tensors(labels: Labels) -> Labelling:
    _check_keys(
        labels,
        *("quant_method", "config_groups", "ignore", "kv_cache_scheme", "sparsity_config"),
        *("format", "quantization_status"),  # the tensors' names and types say as much
        *("version", "global_compression_ratio"),
    )
    if (labels.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("the label `sparsity_config`")
    groups = config_groups(labels)
    # Of two groups that list one target, both loaders take the later.
    schemes: dict[str, Scheme] = {}
    for group in groups:
        schemes |= dict.fromkeys(group.get("targets") or (), _group_scheme(group))
    ignored = _Targets(labels.get("ignore") or ())
    targets = _Targets(schemes)

    def scheme(names: tuple[str, ...]) -> Scheme | None:
        if ignored.matching(names):
            return None
        matching = targets.matching(names)
        if not matching:
            return next((schemes[kind] for kind in _classes(names) if kind in schemes), None)
        in_vllm = matching[0]
        in_transformers = min(matching, key=lambda target: (target.startswith("re:"), target))
        if schemes[in_vllm] != schemes[in_transformers]:
            raise Unsupported(
                f"two targets for {names[0]}, of which vLLM takes `{in_vllm}` and transformers "
                f"`{in_transformers}`"
            )
        return schemes[in_vllm]

    description = " + ".join(dict.fromkeys(map(_describe, groups)))
    return Labelling(scheme, _cache(labels), description or "float")


def _classes(names: tuple[str, ...]) -> tuple[str, ...]:
    """A target may name a class. These are transformers' and vLLM's, the narrowest first."""
    if ".experts" in names[0]:
        return ("RoutedExperts", "FusedMoE", "Linear")
    return ("Embedding",) if "embed_tokens" in names[0] else ("Linear",)


class _Targets:
    """compressed-tensors' lists, in which an entry is a name, or a pattern after `re:`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._places = {entry: place for place, entry in enumerate(entries)}
        try:
            self._patterns = {e: re.compile(e[3:]) for e in self._places if e.startswith("re:")}
        except re.error as error:
            raise Unsupported(f"the target {error.pattern!r}, which is no pattern") from None

    def matching(self, names: tuple[str, ...]) -> list[str]:
        """Return the entries that match any of these spellings, in the list's order."""
        found = {name for name in names if name in self._places}
        found |= {e for e, pattern in self._patterns.items() if any(map(pattern.match, names))}
        return sorted(found, key=self._places.__getitem__)


def _group_scheme(group: dict[str, Any]) -> Scheme:
    _check_keys(group, "targets", "weights", "input_activations", "format")
    if not group.get("weights"):  # such as attention's queries
        raise Unsupported(f"a group that rounds only the activations of {group.get('targets')}")
    weights = _arguments(group["weights"])
    tiles = {
        "tensor": (ALL, ALL),
        "channel": (1, ALL),
        "group": (1, weights["group_size"]),
        "tensor_group": (1, weights["group_size"]),
        "block": tuple(weights.get("block_structure") or ()),
    }
    if weights["dynamic"] or weights["strategy"] not in tiles:
        raise Unsupported(f"weights that are `dynamic`, or per {weights['strategy']}")
    inputs = group.get("input_activations")
    return Scheme(
        weights["number"],
        tiles[weights["strategy"]],
        zero_points=not weights["symmetric"],
        input=_input_format(_arguments(inputs)) if inputs else None,
    )


def _arguments(stated: dict[str, Any]) -> dict[str, Any]:
    """Complete a `QuantizationArgs` with its defaults, and with our name for its `number`."""
    _check_keys(
        stated,
        *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"),
        *("dynamic", "scale_dtype", "actorder"),
        *("observer", "observer_kwargs", "zp_dtype"),  # these say how it was made
    )
    if stated.get("actorder") in (True, "group", "dynamic"):  # the others change no layout
        raise Unsupported(f"an `actorder` of {stated['actorder']}")
    size = stated.get("group_size")
    implied = "tensor" if size is None else "group" if size > 0 else "channel"
    defaults = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    defaults |= {"strategy": implied, "group_size": None, "scale_dtype": ""}
    arguments = defaults | {key: value for key, value in stated.items() if value is not None}
    kind = str(arguments["type"]).lower().replace("float", "fp")
    number = f"{kind}{arguments['num_bits']}"
    if number not in ("fp8", "fp4", "int8", "int4"):
        raise Unsupported(f"values in {number}")
    return arguments | {"number": number, "strategy": str(arguments["strategy"]).lower()}


def _input_format(inputs: dict[str, Any]) -> InputFormat:
    number = inputs["number"]
    layout = inputs["strategy"], inputs["dynamic"]
    if not inputs["symmetric"]:
        raise Unsupported("zero points for its inputs")
    if layout == ("tensor", False):
        return InputFormat(number, "static")
    if layout in (("tensor", True), ("token", True)):
        return InputFormat(number, "call" if inputs["strategy"] == "tensor" else "token")
    if inputs["strategy"] == "tensor_group" and inputs["dynamic"] and number == "fp4":
        return InputFormat(number, "group", group_size=inputs["group_size"], scale="e4m3")
    if layout != ("group", True):
        when = "dynamic" if inputs["dynamic"] else "static"
        raise Unsupported(f"{when} scales for its {number} inputs, per {inputs['strategy']}")
    groups = InputFormat(number, "group", group_size=inputs["group_size"])
    if number == "fp4":
        return replace(groups, scale="e8m0")
    return replace(groups, scale="power_of_two") if "uint8" in inputs["scale_dtype"] else groups


def _cache(labels: Labels) -> Cache | None:
    stated = labels.get("kv_cache_scheme") or labels.get("kv_cache_quant_algo") or "none"
    if isinstance(stated, str):
        if stated.lower() not in ("fp8", "int8", "none"):
            raise Unsupported(f"a KV cache in {stated}")
        return None if stated.lower() == "none" else Cache(stated.lower())
    cache = _arguments(stated)
    if cache["dynamic"] or not cache["symmetric"]:
        raise Unsupported("a `kv_cache_scheme` with dynamic scales, or with zero points")
    if cache["strategy"] not in ("tensor", "attn_head"):
        raise Unsupported(f"a `kv_cache_scheme` with scales per {cache['strategy']}")
    return Cache(cache["number"], per_head=cache["strategy"] == "attn_head")


def _describe(group: dict[str, Any]) -> str:
    weights = _arguments(group["weights"])
    input_bits = (group.get("input_activations") or {}).get("num_bits", 16)
    return f"{weights['number'].upper()} W{weights['num_bits']}A{input_bits}"
