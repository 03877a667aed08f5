"""The one parser of quantization labels: a config's `quantization_config`, as any tool writes it.

It has two callers. `formats/quantized.py` decodes a quantized source's weights, and needs only to
know how they are stored. Scoring a third-party checkpoint must also follow every label that a
server would. So the parser raises no error for a label that it can't follow. It lists that label in
`Labels.unsupported`, and leaves the refusal to the caller that must follow it.

Each tool's labels have a module here. To read another tool's, add a module with a parser, and list
that in `_PARSERS`. If the tool packs its codes in a new way, add that to `formats/code_layouts.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distquant.model.formats.labels import compressed_tensors, fp8, gptq, modelopt
from distquant.model.formats.labels.records import Labels
from distquant.model.formats.labels.section import Section

Parser = Callable[[Section], Labels]

# The parsers that `quant_method` alone selects.
_PARSERS: dict[str, Parser] = {
    "fp8": fp8.parse_fp8,
    "fbgemm_fp8": fp8.parse_fbgemm_fp8,
    "mxfp4": fp8.parse_mxfp4,
    "gptq": gptq.parse_gptq,
    "awq": gptq.parse_awq,
    "auto-round": gptq.parse_auto_round,
}


def parse_labels(stated: dict[str, Any]) -> Labels:
    """Parse a `quantization_config`. An empty one gives the labels of a float model."""
    if not stated:
        return Labels()

    section = Section(stated)
    labels = _choose_parser(stated)(section)
    section.refuse_unread()

    labels = replace(
        labels,
        is_quantized=True,
        method=stated.get("quant_method"),
        is_modelopt="quant_algo" in stated,
        unsupported=tuple(section.unsupported),
    )
    labels = _with_stated_sizes(labels, stated)

    if stated.get("transform_config"):
        # A transform runs at serving time, so the weights alone are another model.
        reason = "its weights go with transforms that a server applies"
        return replace(labels, bits=None, unreadable=reason)
    if stated.get("weight_scale_encoding"):
        reason = f"its `weight_scale_encoding` is {stated['weight_scale_encoding']}"
        return replace(labels, unreadable=reason)
    return labels


def _choose_parser(stated: dict[str, Any]) -> Parser:
    """Return the parser for these labels. ModelOpt and compressed-tensors may name no method."""
    method = str(stated.get("quant_method"))
    if method in _PARSERS:
        return _PARSERS[method]
    if "quant_algo" in stated:
        return modelopt.parse
    return compressed_tensors.parse


def _with_stated_sizes(labels: Labels, stated: dict[str, Any]) -> Labels:
    """Return the labels with every tile and group size that the config states anywhere.

    Tools borrow each other's keys for these sizes, so this looks under all of them. It uses a
    section of its own, so that looking at a key doesn't count as following it.
    """
    section = Section(stated)
    groups = compressed_tensors.read_groups(section)
    weights = [group.weights for group in groups if group.weights]
    layers = section.take_sections("quantized_layers").values()

    tiles = [section.take_tile("weight_block_size")]
    tiles += [arguments.block_structure for arguments in weights]

    sizes = [*labels.group_sizes, *(arguments.group_size for arguments in weights)]
    sizes += [part.take("group_size", int) for part in (section, *layers)]

    return replace(
        labels,
        block_tiles=tuple(tile for tile in tiles if tile),
        group_sizes=tuple(size for size in sizes if size),
    )
