"""The part of docs/support.md that says which consumers load an export, and why the others don't.

It prints `distquant.writers.consumers`, as the summary, the dry run and the model card do.
"""

import re
from collections import defaultdict
from typing import Any

from distquant.config import LayoutOptions, NumberOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import BUILT_IN, FLOAT_PLAN
from distquant.writers.consumers import Support, support_of
from distquant.writers.request import plan_export

_INITIALS = {"transformers": "T", "vLLM": "V", "SGLang": "S", "TensorRT-LLM": "R"}
# The columns: a recipe with any flags, and the same as options.
_REQUESTS: dict[str, dict[str, Any]] = {
    **{recipe: {"recipe": recipe} for recipe in BUILT_IN},
    "fp8 --kv-cache fp8": {"recipe": "fp8", "kv_cache": "fp8"},
    "fp8 --kv-cache int8": {"recipe": "fp8", "kv_cache": "int8"},
    "w4 --layers 0.*=fp8": {"recipe": "w4", "layers": ("0.*=fp8",)},
}
_UNTIED = {"tie_word_embeddings": False}
_WINDOW = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 2}
# Models that differ from their family's usual config in a way that some consumer misreads.
UNUSUAL: dict[str, dict[str, dict[str, Any]]] = {
    "llama": {"a stray `sliding_window`": {"sliding_window": 1024}},
    "qwen2": {"a window": _WINDOW},
    "qwen3": {"a window in some layers": _WINDOW, "GELU": {"hidden_act": "gelu"}},
    "qwen3_moe": {"dense blocks": {"mlp_only_layers": [0]}},
    "mixtral": {"a tied head": {"tie_word_embeddings": True}, "a window": {"sliding_window": 1024}},
    "phi3": {"a window": {"sliding_window": 1024}},
    **{family: {"an untied head": _UNTIED} for family in ("gemma", "gemma2", "gemma3_text")},
    "bloom": {"an untied head": _UNTIED},
    "gpt2": {
        "an untied head": _UNTIED,
        "attention scaled by layer": {"scale_attn_by_inverse_layer_idx": True},
    },
    "falcon": {"ReLU": {"activation": "relu"}, "a narrow feed-forward": {"ffn_hidden_size": 1024}},
}

_LEGEND = (
    "Who gets a command: T is transformers, V vLLM, S SGLang and R TensorRT-LLM. What is said of "
    "S and R was read in their source. A dash means that the export is refused."
)

Cells = dict[str, dict[str, Support]]  # by row, then by request; a refused request is left out


def consumers_section(target: str, sources: dict[str, Source]) -> str:
    cells: Cells = {row: _supports(target, source) for row, source in sources.items()}
    rows = [row for row in cells if cells[row]]
    requests = [request for request in _REQUESTS if any(request in cells[row] for row in rows)]
    table = [["Family", *(f"`{request}`" for request in requests)]]
    for row in rows:
        table.append([row, *(_initials(cells[row].get(request)) for request in requests)])
    reasons = [["Consumer", "Why it gets no command", "For"]]
    for (consumer, reason), places in sorted(_obstacles(cells).items()):
        reasons.append([consumer, reason, _described(places, cells)])
    parts = [f"### Consumers of {target}", _LEGEND, markdown(table), markdown(reasons)]
    return "\n\n".join(parts) + "\n"


def unusual_section(sources: dict[str, Source], usual: dict[str, Source]) -> str:
    """Both are by the row's name: an unusual model, and its family's usual one."""
    table = [["Model", "Consumer", "Why it gets no command, even in `float`"]]
    for row, source in sources.items():
        known = _float_support(usual[row]).verdicts
        for verdict in _float_support(source).verdicts:
            if verdict.obstacle and verdict not in known:
                table.append([row, verdict.consumer, verdict.obstacle])
    return f"### Unusual configs\n\n{markdown(table)}\n"


def markdown(table: list[list[str]]) -> str:
    head, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _supports(target: str, source: Source) -> dict[str, Support]:
    found = {}
    for request, options in _REQUESTS.items():
        try:
            export = plan_export(target, NumberOptions(**options), LayoutOptions(), source)
        except UserError:
            continue
        found[request] = support_of(target, export.plan, source)
    return found


def _float_support(source: Source) -> Support:
    return support_of("hf", FLOAT_PLAN, source)


def _initials(support: Support | None) -> str:
    if support is None:
        return "-"
    return "".join(initial for name, initial in _INITIALS.items() if name in support.able)


def _obstacles(cells: Cells) -> dict[tuple[str, str], dict[str, list[str]]]:
    """For each consumer and reason, the requests that it stops in each row."""
    found: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row, supports in cells.items():
        for request, support in supports.items():
            for verdict in support.verdicts:
                if verdict.obstacle:
                    found[verdict.consumer, verdict.obstacle][row].append(request)
    return found


def _described(places: dict[str, list[str]], cells: Cells) -> str:
    """Such as ``gemma, opt: all; mixtral: `int8` ``."""
    alike = defaultdict(list)
    for row, requests in places.items():
        listed = ", ".join(f"`{request}`" for request in requests)
        name = re.sub(r", (.*)", r" (\1)", row)  # commas part the rows here
        alike["all" if requests == list(cells[row]) else listed].append(name)
    return "; ".join(f"{', '.join(rows)}: {requests}" for requests, rows in alike.items())
