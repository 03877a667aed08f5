"""Naming a layer's format as the field does, such as W4A16, FP8 or NVFP4.

Every name follows from the format's bits and scales, so a new format needs no entry here.
"""

from distquant.quant.formats import InputFormat, LayerFormat, WeightFormat

_FLOAT_BITS = 16  # Servers run unquantized activations in 16 bits, whatever the export's dtype.
# A float format with a small scale for each group is known by a prefix for the scale's type.
_SCALE_PREFIXES = {"e4m3": "NV", "e8m0": "MX"}


def scheme_name(layer: LayerFormat) -> str:
    """Return the one word by which people search for a quantized format.

    Integer weights give names like W4A16 and W8A8. Float weights give names like FP8 and NVFP4,
    with a suffix as in NVFP4A16 where the activations have another width.
    """
    weight = layer.weight
    assert weight is not None
    if weight.ggml_type:
        return weight.ggml_type.upper()
    activation_bits = layer.input.codes.bits if layer.input else _FLOAT_BITS
    if weight.codes.label == "int":
        return f"W{weight.codes.bits}A{activation_bits}"

    name = number_name(weight)
    if activation_bits != weight.codes.bits:
        return f"{name}A{activation_bits}"
    if weight.per == "block":
        return f"{name}-block"
    if layer.input and layer.input.per == "token":
        return f"{name}-dynamic"
    return name


def scheme_title(layer: LayerFormat) -> str:
    """Return a format's name with the choices that it leaves open, as in `W4A16, group size 64`."""
    weight = layer.weight
    assert weight is not None
    if weight.ggml_type:
        return scheme_name(layer)
    parts = [scheme_name(layer)]
    if weight.per == "group" and weight.scale not in _SCALE_PREFIXES:
        parts.append(f"group size {weight.group_size}")
    if weight.asymmetric:
        parts.append("asymmetric")
    if layer.input and weight.codes.label == "int":
        # Such a name is taken to mean integer activations with dynamic scales.
        if layer.input.codes.label != "int":
            parts.append(f"{number_name(layer.input)} activations")
        if layer.input.per == "static":
            parts.append("static scales")
    return ", ".join(parts)


def number_name(tensor_format: WeightFormat | InputFormat) -> str:
    """Name the numbers that weights or activations are rounded to, such as INT4, FP8 or MXFP4."""
    return _SCALE_PREFIXES.get(tensor_format.scale, "") + tensor_format.number.upper()


def describe_scheme(layer: LayerFormat) -> str:
    """Spell out a quantized format: what its weights and activations are, and their scales."""
    assert layer.weight is not None
    activations = "float activations" if layer.input is None else _describe_inputs(layer.input)
    return f"{_describe_weights(layer.weight)}, and {activations}"


def _describe_weights(weight: WeightFormat) -> str:
    sharing = {
        "tensor": "matrix",
        "fused": "matrix",
        "channel": "output channel",
        "group": f"group of {weight.group_size}",
        "block": f"block of {weight.group_size} x {weight.group_size}",
    }
    scale = "a scale and a zero point" if weight.asymmetric else "a scale"
    return f"{number_name(weight)} weights with {scale} per {sharing[weight.per]}"


def _describe_inputs(inputs: InputFormat) -> str:
    scales = {
        "static": "one static scale",
        "token": "a dynamic scale per token",
        "call": "a dynamic scale per call",
        "group": f"a dynamic scale per group of {inputs.group_size}",
    }
    return f"{number_name(inputs)} activations with {scales[inputs.per]}"
