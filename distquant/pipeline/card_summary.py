"""The top of a model card, for a visitor to the Hub: its metadata, its title and its facts."""

import re
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData, metadata_load
from rich.filesize import decimal

from distquant import __version__
from distquant.base.files import read_json
from distquant.base.paths import CARD, SOURCE_CARD
from distquant.model.formats.hub import Location
from distquant.model.source import Source
from distquant.pipeline.card_text import code_span, describe_data, hub_id
from distquant.quant.formats import LayerFormat
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import describe_layers
from distquant.quant.scheme_names import describe_scheme, number_name, scheme_name, scheme_title
from distquant.store.result import Result, quantized_share
from distquant.store.run import Run
from distquant.store.weights import weight_file_bytes
from distquant.writers.consumers import Support

_INHERITED_KEYS = ("license", "license_name", "license_link", "pipeline_tag")
# The test suite runs these consumers. What we know of the others was only read in their source.
_RUN_IN_TESTS = ("transformers", "vLLM", "llama.cpp")

# This matches a card's metadata and its comments, none of which a visitor sees as text.
_INVISIBLE = re.compile(r"\A---\n.*?^---$|<!--.*?-->", re.DOTALL | re.MULTILINE)
# This matches headings, unfilled fields, and what PEFT and transformers add to the Hub's template.
_BOILERPLATE = re.compile(
    r"^#|\[More Information Needed\]$|^- PEFT \S+$|card has been automatically generated\.$"
)


def card_metadata(result: Result, support: Support, folder: Path) -> dict[str, Any]:
    """Return the card's YAML metadata, for the export whose files are in `folder`."""
    source = result.source
    metadata: dict[str, Any] = {}
    base = _base_model(source)
    if base and not result.plan.is_float:
        metadata["base_model"] = base
        metadata["base_model_relation"] = "quantized"

    # An adapter's own licence wins over that of its base.
    metadata.update(_inherited_metadata(source.location.weights))
    metadata.update(_inherited_metadata(source.location))
    if support.library:
        metadata["library_name"] = support.library
    metadata["tags"] = _tags(result, support, folder)
    return metadata


def _base_model(source: Source) -> str | None:
    """Return the Hub's id of the source, or of the base of a local adapter, if there is one."""
    return hub_id(source.location) or hub_id(source.location.weights)


def _inherited_metadata(location: Location) -> dict[str, str]:
    """Read the licence and the task from a source's card. A card that doesn't parse gives none."""
    try:
        stated = metadata_load(location.folder / CARD) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    inherited = {key: stated[key] for key in _INHERITED_KEYS if isinstance(stated.get(key), str)}
    # A link that is no URL would point into the source's folder.
    if not inherited.get("license_link", "").startswith("https://"):
        inherited.pop("license_link", None)
    return inherited


def _tags(result: Result, support: Support, folder: Path) -> list[str]:
    """List the Hub's tags: the schemes, the number formats, the file format and the servers."""
    tags = ["distquant"]
    if support.library == "gguf":  # The Hub reads the types from the files.
        return [*tags, "gguf", "llama.cpp", *([] if result.plan.is_float else ["quantized"])]
    for layer_format in _formats_by_share(result):
        assert layer_format.weight is not None
        tags += ["quantized", scheme_name(layer_format), number_name(layer_format.weight)]
    labels = read_json(folder / "config.json").get("quantization_config", {})
    if "quant_method" in labels:
        tags.append(labels["quant_method"])
    for name, verdict in support.usable.items():
        if verdict.checked and name != "transformers":  # `library_name` stands for transformers.
            tags.append(name)
    return list(dict.fromkeys(tag.lower() for tag in tags))


def summary_part(run: Run, result: Result, support: Support, folder: Path) -> str:
    """Write the card's opening: its title, its origin, a list of facts, and where it runs."""
    facts = _facts(run, result, folder)
    paragraphs = [
        f"# {_model_title(result.source)} in {_schemes_title(result)}",
        _origin_sentence(result.source),
        "\n".join(f"- **{label}:** {text}" for label, text in facts.items()),
        _where_it_runs(support),
    ]
    return "\n\n".join(paragraphs)


def _model_title(source: Source) -> str:
    """Name the model by its id on the Hub, or else by its family and size, never by a path."""
    base = _base_model(source)
    if base:
        title = code_span(base)
    else:
        parameters = source.float_bytes // source.dtype.itemsize
        title = f"{code_span(source.arch.model_type)} ({_short_count(parameters)})"
    if source.adapter_digest and not hub_id(source.location):
        title += " + LoRA"
    return title


def _short_count(count: int) -> str:
    """Format a number of parameters as model names do, such as 135M or 8.0B."""
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    if count >= 1e6:
        return f"{count / 1e6:.0f}M"
    return f"{count / 1e3:.0f}K"


def _schemes_title(result: Result) -> str:
    """Name the export's formats, as in `W4A16, group size 64, with 12 layers in W8A16`."""
    if result.plan.attention.ggml_type:
        return f"GGUF, {result.plan.name.upper()}"
    layers_by_title: Counter[str] = Counter()
    for layer_format, layers in _formats_by_share(result).items():
        layers_by_title[scheme_title(layer_format)] += layers
    main_title, *other_titles = list(layers_by_title) or [result.source.dtype_name]

    additions = []
    for title in other_titles:
        layers = layers_by_title[title]
        noun = "layer" if layers == 1 else "layers"
        additions.append(f"{layers} {noun} in {title}")
    if result.plan.head.weight:
        additions.append(f"the head in {scheme_name(result.plan.head)}")
    if result.plan.kv_cache:
        additions.append(f"an {result.plan.kv_cache.upper()} KV cache")
    if not additions:
        return main_title
    return f"{main_title}, with {' and '.join(additions)}"


def _formats_by_share(result: Result) -> dict[LayerFormat, int]:
    """Count the layers in each quantized format. The format with the most weights comes first."""
    layers: Counter[LayerFormat] = Counter()
    weights: Counter[LayerFormat] = Counter()
    for index, linear in result.arch.linears():
        layer_format = result.plan.layer(index, linear)
        if layer_format.weight is not None:
            layers[layer_format] += len(linear.keys)  # Each expert's matrix counts as a layer.
            weights[layer_format] += prod(linear.shape)
    return {layer_format: layers[layer_format] for layer_format, _ in weights.most_common()}


def _origin_sentence(source: Source) -> str:
    """Say what the export was made from, and link to the source's card if that says anything."""
    base = _base_model(source)
    origin = code_span(base) if base else "a local model"
    if source.adapter_digest:
        origin += ", with a LoRA adapter merged in"
    sentence = f"Quantized by distquant {__version__} from {origin}."
    if source.card and not is_blank_card(source.card):
        sentence += f" The source's own card is [{SOURCE_CARD}]({SOURCE_CARD})."
    return sentence


def is_blank_card(path: Path) -> bool:
    """Tell whether a model card has no text but that of the Hub's template, as PEFT writes it."""
    template = str(ModelCard.from_template(ModelCardData()))
    card = path.read_text("utf-8-sig", errors="replace")
    return _prose_lines(card) <= _prose_lines(template)


def _prose_lines(card: str) -> set[str]:
    """Return a card's visible lines, without its headings and unfilled fields."""
    lines = {line.strip() for line in _INVISIBLE.sub("", card).splitlines()}
    return {line for line in lines if line and not _BOILERPLATE.search(line)}


def _facts(run: Run, result: Result, folder: Path) -> dict[str, str]:
    """Return the card's list of facts, by their labels."""
    source = result.source
    plan = result.plan
    facts = {}
    for layer_format, layers in _formats_by_share(result).items():
        if layer_format.ggml_type:
            description = f"{layers} layers, at {layer_format.bits:.2f} bits a weight"
        else:
            description = describe_scheme(layer_format)
        facts[scheme_title(layer_format)] = description
    if plan.embedding and plan.head.ggml_type:
        facts["Embedding"] = scheme_name(LayerFormat(plan.embedding))
        facts["Head"] = "tied to the embedding" if source.tied else scheme_name(plan.head)
    elif plan.head.weight:
        facts["Head"] = describe_scheme(plan.head)
        if source.tied:
            facts["Head"] += ". It is no longer tied to the embedding"

    original = source.unmerged
    bytes_before = weight_file_bytes(
        original.checkpoint | original.tower_tensors | original.unused_tensors
    )
    weight_files = [*folder.glob("*.safetensors"), *folder.glob("*.gguf")]
    bytes_after = sum(path.stat().st_size for path in weight_files)
    facts["Size"] = f"{decimal(bytes_after)} of weights, from the source's {decimal(bytes_before)}"
    facts["Quantized"] = f"{quantized_share(source, plan):.1%} of the weights"
    float_label = "In float" if plan.embedding else f"In {source.dtype_name}"
    facts[float_label] = code_span(", ".join(_float_parts(result)))

    facts["Recipe"] = code_span(plan.describe())
    for number, part in enumerate(plan.mix, start=2):
        facts[f"Recipe {number}"] = code_span(part.describe())
    facts["Calibration"] = _describe_calibration(run) if plan.needs_statistics else "none"
    return facts


def _float_parts(result: Result) -> list[str]:
    """Name the parts of the model that are not quantized."""
    parts = [] if result.plan.embedding else ["the embedding"]
    if result.plan.head.weight is None:
        parts.append("the head")
    parts.append("norms")
    for layout in result.arch.layouts:
        parts += [name for name in layout.ignore if name not in parts]
    has_other_tensors = result.source.tower_tensors or result.source.unused_tensors
    if has_other_tensors and not result.plan.attention.ggml_type:  # A GGUF file leaves them out.
        parts.append("all outside the language model")

    float_layers: list[str] = []
    for fused_group in all_groups(result.arch):
        if result.plan.layer(fused_group.block, fused_group.linears[0]).weight is None:
            float_layers += fused_group.names
    if float_layers:
        parts.append(describe_layers(float_layers))
    return parts


def _describe_calibration(run: Run) -> str:
    record = run.calibration
    assert record is not None
    if record.imported:
        return "imported maxima"
    return (
        f"{record.samples} samples, {record.tokens:,} tokens, of {describe_data(record.settings)}"
    )


def _where_it_runs(support: Support) -> str:
    """List the programs that load the export, each with its GPUs and with how we know."""
    lines = []
    for name, hardware in support.runs_on().items():
        line = f"- **{name}:** {hardware or 'no known limit on GPUs'}"
        if not support.usable[name].checked:
            line += ". Not checked for this model"
        elif name not in _RUN_IN_TESTS:
            line += ". Its loader was read, not run"
        lines.append(line)
    if support.library != "gguf":
        lines += ["", "The limits on GPUs were read in the servers' source, not tested."]
    return "\n".join(["## Where it runs", "", *lines])
