"""What several targets check, copy and say alike."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from torch import Tensor

from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.result import CHUNK_VALUES
from distquant.writers import Files


def refuse_kv_cache(target: str, plan: Plan) -> None:
    if plan.kv_cache:
        raise UserError(f"The {target} target has no KV cache scales. Leave out --kv-cache.")


def copied_companions(source: Source, prefix: str = "") -> Files:
    return {prefix + n: partial(shutil.copyfile, path) for n, path in source.companions().items()}


def language_model_only(source: Source) -> list[str]:
    """A line for `next_steps`, if the checkpoint holds more than the target can."""
    if not source.carried:
        return []
    return ["This is the language model only, and takes no images. The hf target keeps the rest."]


def row_slices(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows that cover a tensor, each small enough to hold in float32."""
    step = max(1, CHUNK_VALUES // prod(shape[1:]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[rows] for rows in row_slices(tensor.shape))
