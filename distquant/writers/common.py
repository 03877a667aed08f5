"""Checks and small helpers that several targets share."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import prod
from typing import Any, TypeVar

from distquant.base.tensorfile import NamedTensors
from distquant.errors import UserError
from distquant.model.formats.checkpoint import Checkpoint
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import BUILT_IN, SCHEME_NAMES, Plan
from distquant.store.result import CHUNK_VALUES
from distquant.writers.side_files import without_paths

T = TypeVar("T")

# These keys of a config point to the source's own code, folder or weight file.
_ORIGIN_KEYS = ("auto_map", "_name_or_path", "transformers_weights")


def check_scheme(
    target: str, plan: Plan, schemes: Collection[LayerFormat], advice: str = ""
) -> None:
    """Refuse a plan that has a format outside `schemes`, the ones that the target can label."""
    # A float plan lists no formats, and not every target takes one.
    for layer_format in plan.requested_formats or [plan.attention]:
        if layer_format.scheme in schemes:
            continue
        recipes = [SCHEME_NAMES[scheme] for scheme in schemes if SCHEME_NAMES[scheme] in BUILT_IN]
        choices = f"one of {', '.join(recipes)}" if len(recipes) > 1 else f"{target}:{recipes[0]}"
        refused = SCHEME_NAMES[layer_format.scheme]
        if layer_format.ggml_type:
            advice = f"For llama.cpp, give --export gguf:{refused}."
        message = f"The {target} target has no `{refused}`. Use {choices}. {advice}"
        raise UserError(message.strip())


def refuse_kv_cache(target: str, plan: Plan) -> None:
    """Refuse a plan with a quantized KV cache, for a target that can't store its scales."""
    if plan.kv_cache:
        raise UserError(f"The {target} target has no KV cache scales. Leave out --kv-cache.")


def portable_config(source: Source) -> dict[str, Any]:
    """Return a copy of the source's config.json that names no local path or custom code."""
    return without_origin(copy.deepcopy(source.config_json))


def without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the keys that point to where the model came from."""
    kept = {key: value for key, value in config.items() if key not in _ORIGIN_KEYS}
    return without_paths(kept)


def read_module(file: Checkpoint, module: str, role: str) -> NamedTensors:
    """Yield a float module's weight and any bias in chunks of rows, named as `ROLE.weight`."""
    for kind in ("weight", "bias"):
        stored = file.get(f"{module}.{kind}")
        if stored is None:
            continue
        for rows in row_slices(stored.shape):
            yield f"{role}.{kind}", stored.read(rows)


def by_block(named: dict[str, T], prefix: str) -> dict[int, dict[str, T]]:
    """Group entries by block: `PREFIX.3.NAME` becomes `[3][NAME]`. Other entries are dropped."""
    blocks: dict[int, dict[str, T]] = defaultdict(dict)
    for name, value in named.items():
        if not name.startswith(f"{prefix}."):
            continue
        index, _, name_in_block = name.removeprefix(f"{prefix}.").partition(".")
        if index.isdecimal():
            blocks[int(index)][name_in_block] = value
    return blocks


def vision_dropped_notice(source: Source) -> list[str]:
    """Return a line for the summary if the source has a vision tower, which the target drops."""
    if not source.tower_tensors:
        return []
    return ["This is the language model only, and takes no images. The hf target keeps the rest."]


def row_slices(shape: Sequence[int]) -> Iterator[slice]:
    """Yield slices of rows that cover a tensor, each small enough to hold in float32."""
    total_rows = shape[0]
    chunk_rows = max(1, CHUNK_VALUES // prod(shape[1:]))
    for start in range(0, total_rows, chunk_rows):
        yield slice(start, min(start + chunk_rows, total_rows))
