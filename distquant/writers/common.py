"""What several targets check, read and say alike."""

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
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.store.result import CHUNK_VALUES
from distquant.writers.side_files import without_paths

T = TypeVar("T")


def check_scheme(
    target: str, plan: Plan, schemes: Collection[LayerFormat], advice: str = ""
) -> None:
    """Refuse a plan whose layers the target has no label for."""
    for fmt in plan.formats or [plan.attention]:
        if fmt.scheme not in schemes:
            names = ", ".join(SCHEME_NAMES[scheme] for scheme in schemes)
            names = f"one of {names}" if len(schemes) > 1 else f"{target}:{names}"
            message = f"The {target} target has no `{SCHEME_NAMES[fmt.scheme]}`. Use {names}."
            raise UserError(f"{message} {advice}".strip())


def refuse_kv_cache(target: str, plan: Plan) -> None:
    if plan.kv_cache:
        raise UserError(f"The {target} target has no KV cache scales. Leave out --kv-cache.")


def portable_config(source: Source) -> dict[str, Any]:
    return without_origin(copy.deepcopy(source.config_json))


def without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that point to where the model came from."""
    pointers = ("auto_map", "_name_or_path", "transformers_weights")
    return without_paths({key: value for key, value in config.items() if key not in pointers})


def read_module(file: Checkpoint, module: str, role: str) -> NamedTensors:
    """For `read_back`: a float module's weight and any bias, in chunks of rows."""
    for kind in ("weight", "bias"):
        if stored := file.get(f"{module}.{kind}"):
            yield from ((f"{role}.{kind}", stored.read(rows)) for rows in row_slices(stored.shape))


def by_block(named: dict[str, T], prefix: str) -> dict[int, dict[str, T]]:
    """What is named `PREFIX.3.NAME`, as `[3][NAME]`."""
    blocks: dict[int, dict[str, T]] = defaultdict(dict)
    for name, value in named.items():
        index, _, own = name.removeprefix(f"{prefix}.").partition(".")
        if name.startswith(f"{prefix}.") and index.isdecimal():
            blocks[int(index)][own] = value
    return blocks


def language_model_only(source: Source) -> list[str]:
    """A line for `next_steps`, if the checkpoint holds more than the target can."""
    if not source.carried:
        return []
    return ["This is the language model only, and takes no images. The hf target keeps the rest."]


def row_slices(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows that cover a tensor, each small enough to hold in float32."""
    step = max(1, CHUNK_VALUES // prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
