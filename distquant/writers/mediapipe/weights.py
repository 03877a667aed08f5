"""The model's parameters as TFLite stores them: float32, INT8 by row, or INT4 in groups.

Names are by role: `embedding.weight`, `blocks.0.q.weight`, `blocks.0.q.bias` and so on.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from ai_edge_litert.schema_py_generated import TensorType
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.model.formats.packing import pack_int4
from distquant.quant.formats import FLOAT, WeightFormat
from distquant.quant.rounding import weight_scale
from distquant.quant.weight import Weight
from distquant.store.result import Result

SCALES = ".scales"  # suffix of the float16 tensor that holds a 4-bit weight's scales
_BITS = {TensorType.FLOAT32: 32, TensorType.FLOAT16: 16, TensorType.INT8: 8, TensorType.INT4: 4}


@dataclass(frozen=True)
class Parameter:
    """All but the values, which lie after the flatbuffer."""

    type: int
    shape: tuple[int, ...]
    row_scales: np.ndarray | None = None
    group_size: int | None = None

    @property
    def size(self) -> int:
        return prod(self.shape) * _BITS[self.type] // 8


def describe_parameters(result: Result) -> dict[str, Parameter]:
    """In the order of `stored_values`."""
    fmt, shape = result.plan.embedding, (result.arch.vocab_size, result.arch.hidden_size)
    unrounded = replace(result, plan=replace(result.plan, embedding=None, head=FLOAT))
    parameters: dict[str, Parameter] = {}
    for role in _tables(result):
        scales = (weight_scale(chunk.values, fmt) for chunk in unrounded.table(role) if fmt)
        parameters |= _described(f"{role}.weight", fmt, shape, scales)
    for name, fmt, weight in _others(result):
        own = [] if weight.scale is None else [weight.scale]
        parameters |= _described(name, fmt, tuple(weight.values.shape), own)
    return parameters


def stored_values(result: Result) -> NamedTensors:
    for role in _tables(result):
        yield from _stored(f"{role}.weight", result.plan.embedding, result.table(role))
    for name, fmt, weight in _others(result):
        yield from _stored(name, fmt, [weight])


def _tables(result: Result) -> tuple[str, ...]:
    """The two always have one format, so a tied head is the embedding itself."""
    return ("embedding",) if result.source.tied else ("embedding", "head")


def _others(result: Result) -> Iterator[tuple[str, WeightFormat | None, Weight]]:
    for index in range(result.arch.blocks):
        block, prefix = result.block(index), f"blocks.{index}"
        for name, norm in sorted(block.others.items()):
            yield f"{prefix}.{name}", None, Weight(norm)
        for role, weight in block.weights.items():
            yield f"{prefix}.{role}.weight", result.format(index, role).weight, weight
            if weight.bias is not None:
                yield f"{prefix}.{role}.bias", None, Weight(weight.bias)
    final_norm = result.outer("final_norm.weight")
    assert final_norm is not None
    yield "final_norm.weight", None, Weight(final_norm)


def _described(
    name: str, fmt: WeightFormat | None, shape: tuple[int, ...], scales: Iterable[Tensor]
) -> dict[str, Parameter]:
    if fmt is None:
        return {name: Parameter(TensorType.FLOAT32, shape)}
    if fmt.group_size is None:
        return {name: Parameter(TensorType.INT8, shape, torch.cat([*scales]).flatten().numpy())}
    return {
        name: Parameter(TensorType.INT4, shape, group_size=fmt.group_size),
        name + SCALES: Parameter(TensorType.FLOAT16, (shape[0], shape[1] // fmt.group_size)),
    }


def _stored(name: str, fmt: WeightFormat | None, chunks: Iterable[Weight]) -> NamedTensors:
    group_scales = []
    for chunk in chunks:
        if fmt is None or chunk.scale is None:
            yield name, chunk.values.float()
        elif fmt.group_size is None:
            yield name, chunk.values
        else:
            yield name, pack_int4(chunk.values)
            group_scales.append(chunk.scale.half())
    yield from ((name + SCALES, scales) for scales in group_scales)
