"""ModelOpt's labels, which name an algorithm for the whole model or for each layer."""

from dataclasses import replace

from distquant.model.formats.labels.compressed_tensors import read_cache, read_groups
from distquant.model.formats.labels.records import WHOLE, InputScheme, Labels, Scheme
from distquant.model.formats.labels.section import Section

_BLOCK_FP8 = Scheme("fp8", (128, 128), input=InputScheme("fp8", "group", 128))
_WEIGHTS_ONLY = Scheme(drops_input_scale=True)

# What vLLM does for each algorithm, or what TensorRT-LLM does if vLLM lacks the algorithm.
_SCHEMES = {
    "FP8": Scheme("fp8", (WHOLE, WHOLE), input=InputScheme("fp8", "static")),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", (1, WHOLE), input=InputScheme("fp8", "token")),
    "FP8_PB_WO": _BLOCK_FP8,
    "FP8_BLOCK_SCALES": _BLOCK_FP8,
    "MXFP8": Scheme("fp8", (1, 32), input=InputScheme("fp8", "group", 32, "power_of_two")),
    "NVFP4": Scheme("fp4", (1, 16), input=InputScheme("fp4", "group", 16, "e4m3")),
    "MXFP4": Scheme("fp4", (1, 32), input=InputScheme("fp4", "group", 32, "e8m0")),
    "W4A16_NVFP4": Scheme("fp4", (1, 16), drops_input_scale=True),
    "W4A16_MXFP4": Scheme("fp4", (1, 32), drops_input_scale=True),
    "W4A16_AWQ": _WEIGHTS_ONLY,
    "W8A16": _WEIGHTS_ONLY,
    "INT8_PB_WO": _WEIGHTS_ONLY,
}

# The algorithms whose weights can be decoded. All the variants of an 8-bit one store codes alike.
_8_BIT_PREFIXES = ("FP8", "MXFP8", "W8A16", "INT8_PB_WO")
_4_BIT_ALGORITHMS = ("NVFP4", "MXFP4", "W4A16_NVFP4", "W4A16_MXFP4", "W4A16_AWQ")

_SHOWN_BY_TENSORS = ("group_size", "pre_quant_scale")


def parse(section: Section) -> Labels:
    """Parse ModelOpt's labels, from config.json or from hf_quant_config.json."""
    method = section.take("quant_method")
    if method == "compressed-tensors":
        section.refuse("the label `quant_algo`, which is ModelOpt's")
    elif method is not None and not str(method).startswith("modelopt"):
        section.refuse_method()
    section.skip("producer", "config_groups", *_SHOWN_BY_TENSORS)

    layers = section.take_sections("quantized_layers")
    schemes = {}
    for name, layer in layers.items():
        schemes[name] = _read_scheme(layer)
        layer.skip(*_SHOWN_BY_TENSORS)
        layer.refuse_unread()

    if layers:
        section.skip("quant_algo", "has_zero_point")  # In a mix, only the layers' labels count.
        default_scheme = None
    else:
        default_scheme = _read_scheme(section)

    labelled = list(layers.values()) or [section]
    algorithms = [str(part.take("quant_algo") or "float") for part in labelled]
    ignored = section.take_names("ignore")
    excluded = section.take_names("exclude_modules")

    section.skip("kv_cache_scheme", "kv_cache_quant_algo")  # The first overrides the second.
    has_cache_scheme = section.stated.get("kv_cache_scheme")
    cache = read_cache(section, "kv_cache_scheme" if has_cache_scheme else "kv_cache_quant_algo")

    return Labels(
        description=" + ".join(dict.fromkeys(algorithms)),
        bits=min(map(_decodable_bits, algorithms)) or None,
        schemes=schemes,
        default_scheme=default_scheme,
        ignore=ignored or excluded,
        cache=cache,
    )


def _read_scheme(section: Section) -> Scheme | None:
    """Return the scheme of the algorithm that a section names, or None if it names none."""
    stated = section.take("quant_algo")
    zero_points = bool(section.take("has_zero_point"))
    if not stated:  # Only the KV cache is quantized.
        return None

    algorithm = str(stated).upper()
    if algorithm == "NVFP4" and _groups_leave_inputs_in_float(section):
        algorithm = "W4A16_NVFP4"
    if algorithm not in _SCHEMES:
        section.refuse(f"a `quant_algo` of {algorithm}")
        return None
    return replace(_SCHEMES[algorithm], zero_points=zero_points)


def _groups_leave_inputs_in_float(section: Section) -> bool:
    """Return whether there are `config_groups`, and none of them quantizes its inputs.

    ModelOpt repeats its labels in that form. vLLM reads just this one fact from them, so they are
    read through a separate section, whose refusals are dropped.
    """
    groups = read_groups(Section(section.stated))
    return bool(groups) and not any(group.inputs for group in groups)


def _decodable_bits(algorithm: str) -> int:
    """Return the bits of an algorithm's codes, or 0 if distquant can't decode them."""
    if algorithm.upper().startswith(_8_BIT_PREFIXES):
        return 8
    return 4 if algorithm in _4_BIT_ALGORITHMS else 0
