"""The tables of docs/support.md that say which consumers load an export, and why the others don't.

They show the verdicts of `distquant.writers.consumers`, as the summary and the model card do.
"""

import re
from collections import defaultdict
from typing import Any

from distquant.config import LayoutOptions, NumberOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import BUILT_IN, FLOAT_PLAN
from distquant.writers.consumers import Support, assess_support
from distquant.writers.request import plan_export

_INITIALS = {"transformers": "T", "vLLM": "V", "SGLang": "S", "TensorRT-LLM": "R"}
# Each column's heading is a recipe with any flags. It maps to the same request as `NumberOptions`.
_REQUESTS: dict[str, dict[str, Any]] = {
    **{recipe: {"recipe": recipe} for recipe in BUILT_IN},
    "fp8 --kv-cache fp8": {"recipe": "fp8", "kv_cache": "fp8"},
    "fp8 --kv-cache int8": {"recipe": "fp8", "kv_cache": "int8"},
    "w4 --layers 0.*=fp8": {"recipe": "w4", "layers": ("0.*=fp8",)},
}
_UNTIED = {"tie_word_embeddings": False}
_WINDOW = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 2}
# These models differ from their family's usual config in a way that some consumer misreads.
UNUSUAL: dict[str, dict[str, dict[str, Any]]] = {
    "llama": {"a stray `sliding_window`": {"sliding_window": 1024}},
    "qwen2": {"a window": _WINDOW},
    "qwen3": {"a window in some layers": _WINDOW, "GELU": {"hidden_act": "gelu"}},
    "qwen3_moe": {"dense blocks": {"mlp_only_layers": [0]}},
    "mixtral": {"a tied head": {"tie_word_embeddings": True}, "a window": {"sliding_window": 1024}},
    "phi3": {"a window": {"sliding_window": 1024}},
    "gemma": {"an untied head": _UNTIED},
    "gemma2": {"an untied head": _UNTIED},
    "gemma3_text": {"an untied head": _UNTIED},
    "bloom": {"an untied head": _UNTIED},
    "gpt2": {
        "an untied head": _UNTIED,
        "attention scaled by layer": {"scale_attn_by_inverse_layer_idx": True},
    },
    "falcon": {"ReLU": {"activation": "relu"}, "a narrow feed-forward": {"ffn_hidden_size": 1024}},
}

_LEGEND = (
    "Each cell names the programs that load the export: T is transformers, V is vLLM, S is SGLang "
    "and R is TensorRT-LLM. What is said of SGLang and TensorRT-LLM was read in their source, and "
    "never run. A dash means that distquant refuses the export."
)

# The verdicts on each export, by row and then by column. A refused export is left out.
_Cells = dict[str, dict[str, Support]]
# Some cells of the table, as the columns of each row.
_Places = dict[str, list[str]]


def consumers_section(target: str, sources: dict[str, Source]) -> str:
    """Return a table of the consumers that load each export, and one of why the others don't."""
    cells: _Cells = {}
    for row, source in sources.items():
        supports = _supports(target, source)
        if supports:
            cells[row] = supports

    columns = [column for column in _REQUESTS if any(column in row for row in cells.values())]
    loaders = [["Family", *(f"`{column}`" for column in columns)]]
    for row, supports in cells.items():
        loaders.append([row, *(_initials(supports.get(column)) for column in columns)])

    reasons = [["Why distquant prints no command for a program", "For"]]
    for reason, places in sorted(_places_by_obstacle(cells).items()):
        reasons.append([reason, _describe_places(places, cells)])

    parts = [f"### Consumers of {target}", _LEGEND, markdown(loaders), markdown(reasons)]
    return "\n\n".join(parts) + "\n"


def unusual_section(unusual: dict[str, Source], usual: dict[str, Source]) -> str:
    """Return a table of the obstacles that an unusual model meets and its usual one doesn't.

    Both dictionaries are keyed by the name of the table's row.
    """
    table = [["Model", "Why distquant prints no command for a program"]]
    for row, source in unusual.items():
        usual_verdicts = assess_support("hf", FLOAT_PLAN, usual[row]).verdicts
        for verdict in assess_support("hf", FLOAT_PLAN, source).verdicts:
            if verdict.obstacle and verdict not in usual_verdicts:
                table.append([row, verdict.obstacle.describe(verdict.consumer)])

    introduction = "Some programs misread these models in every recipe, even in `float`."
    return f"### Unusual configs\n\n{introduction}\n\n{markdown(table)}\n"


def markdown(table: list[list[str]]) -> str:
    """Format rows of cells as a Markdown table. The first row holds the headings."""
    headings, *rows = table
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _supports(target: str, source: Source) -> dict[str, Support]:
    """Return the consumers' verdicts for each column that the target accepts for this model."""
    supports = {}
    for column, options in _REQUESTS.items():
        try:
            export = plan_export(target, NumberOptions(**options), LayoutOptions(), source)
        except UserError:
            continue
        supports[column] = assess_support(target, export.plan, source)
    return supports


def _initials(support: Support | None) -> str:
    """Return a cell such as `TVS`, with a letter for each consumer that gets a command."""
    if support is None:
        return "-"
    return "".join(initial for name, initial in _INITIALS.items() if name in support.usable)


def _places_by_obstacle(cells: _Cells) -> dict[str, _Places]:
    """Map the description of each obstacle to the cells in which a consumer meets it."""
    places: dict[str, _Places] = defaultdict(lambda: defaultdict(list))
    for row, supports in cells.items():
        for column, support in supports.items():
            for verdict in support.verdicts:
                if verdict.obstacle:
                    places[verdict.obstacle.describe(verdict.consumer)][row].append(column)
    return places


def _describe_places(places: _Places, cells: _Cells) -> str:
    """List some cells briefly, as in ``gemma, opt: all; mixtral: `int8` ``."""
    rows_by_columns = defaultdict(list)
    for row, columns in places.items():
        is_whole_row = columns == list(cells[row])
        listed = "all" if is_whole_row else ", ".join(f"`{column}`" for column in columns)
        # Commas separate the rows here, so `mistral, no window` becomes `mistral (no window)`.
        rows_by_columns[listed].append(re.sub(r", (.*)", r" (\1)", row))
    return "; ".join(f"{', '.join(rows)}: {listed}" for listed, rows in rows_by_columns.items())
