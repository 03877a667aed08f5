"""The labels that transformers defines for FP8 and MXFP4, which have one scheme for all layers."""

from distquant.model.formats.labels.records import InputScheme, Labels, Scheme
from distquant.model.formats.labels.section import Section


def parse_fp8(section: Section) -> Labels:
    """Parse the labels of `quant_method: fp8`, which DeepSeek and Mistral publish."""
    scheme = Scheme(input=_read_input_scheme(section))
    return Labels(description="fp8", bits=8, default_scheme=scheme, ignore=_read_common(section))


def parse_mxfp4(section: Section) -> Labels:
    """Parse the labels of `quant_method: mxfp4`, which gpt-oss has. Its inputs stay in float."""
    section.skip("activation_scheme", "weight_block_size", "scale_fmt")
    scheme = Scheme("fp4", (1, 32))
    return Labels(description="mxfp4", bits=4, default_scheme=scheme, ignore=_read_common(section))


def parse_fbgemm_fp8(section: Section) -> Labels:
    """Parse the labels of Meta's FP8, whose weights distquant can decode but can't score."""
    section.refuse_method()
    return Labels(bits=8)


def _read_common(section: Section) -> tuple[str, ...]:
    """Tick off the labels that both methods have, and return the modules that stay in float."""
    section.skip("quant_method")
    section.skip("fmt", "store_dtype", "expert_dtype")  # The tensors' types say the same.
    section.skip("dequantize")  # It tells transformers how to load the model; servers ignore it.

    ignored = section.take_names("ignored_layers")
    not_converted = section.take_names("modules_to_not_convert")
    return ignored or not_converted


def _read_input_scheme(section: Section) -> InputScheme:
    """Return how a server quantizes the inputs of an FP8 checkpoint's layers."""
    activations = section.take("activation_scheme") or "dynamic"
    if activations not in ("static", "dynamic"):
        section.refuse(f"an `activation_scheme` of {activations}")

    scale_format = section.take("scale_fmt") or "float"
    if scale_format not in ("float", "ue8m0"):
        section.refuse(f"a `scale_fmt` of {scale_format}")

    tile = section.take_tile("weight_block_size")
    if activations == "static":
        return InputScheme("fp8", "static")
    if tile is None:
        return InputScheme("fp8", "token")
    if scale_format == "ue8m0":
        return InputScheme("fp8", "group", group_size=tile[1], scale="power_of_two")
    return InputScheme("fp8", "group", group_size=tile[1])
