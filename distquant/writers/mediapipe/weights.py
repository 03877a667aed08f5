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

SCALES = ".scales"  # This ends the name of the float16 tensor that holds a 4-bit weight's scales.
_BITS = {TensorType.FLOAT32: 32, TensorType.FLOAT16: 16, TensorType.INT8: 8, TensorType.INT4: 4}


@dataclass(frozen=True)
class Parameter:
    """What the flatbuffer says of a parameter. Its values lie after the flatbuffer."""

    type: int
    shape: tuple[int, ...]
    row_scales: np.ndarray | None = None  # Only an INT8 weight has these.
    group_size: int | None = None  # Only an INT4 weight has this.

    @property
    def size(self) -> int:
        """The number of bytes that the values take."""
        return prod(self.shape) * _BITS[self.type] // 8


def describe_parameters(result: Result) -> dict[str, Parameter]:
    """Describe every parameter, in the order in which `stored_values` yields their values."""
    parameters: dict[str, Parameter] = {}

    # Only the tables' scales are needed here, so the tables are read in float, and not rounded.
    table_format = result.plan.embedding
    table_shape = (result.arch.vocab_size, result.arch.hidden_size)
    unrounded = replace(result, plan=replace(result.plan, embedding=None, head=FLOAT))
    for role in _table_roles(result):
        scales: Iterable[Tensor] = ()
        if table_format is not None:
            scales = (weight_scale(chunk.values, table_format) for chunk in unrounded.table(role))
        parameters.update(_describe_weight(f"{role}.weight", table_format, table_shape, scales))

    for name, weight_format, weight in _all_but_tables(result):
        scales = () if weight.scale is None else (weight.scale,)
        parameters.update(_describe_weight(name, weight_format, tuple(weight.values.shape), scales))
    return parameters


def stored_values(result: Result) -> NamedTensors:
    """Yield every parameter's values as the file holds them. A table comes in chunks of rows."""
    for role in _table_roles(result):
        yield from _stored_chunks(f"{role}.weight", result.plan.embedding, result.table(role))
    for name, weight_format, weight in _all_but_tables(result):
        yield from _stored_chunks(name, weight_format, [weight])


def _table_roles(result: Result) -> tuple[str, ...]:
    """Return the tables to store. Both have one format, so a tied head needs no copy of its own."""
    return ("embedding",) if result.source.tied else ("embedding", "head")


def _all_but_tables(result: Result) -> Iterator[tuple[str, WeightFormat | None, Weight]]:
    """Yield the name, format and weight of each block's parameters, and then the final norm's."""
    for index in range(result.arch.blocks):
        block = result.block(index)
        prefix = f"blocks.{index}"
        for name, norm in sorted(block.others.items()):
            yield f"{prefix}.{name}", None, Weight(norm)
        for role, weight in block.weights.items():
            yield f"{prefix}.{role}.weight", result.format(index, role).weight, weight
            if weight.bias is not None:
                yield f"{prefix}.{role}.bias", None, Weight(weight.bias)

    final_norm = result.outer("final_norm.weight")
    assert final_norm is not None
    yield "final_norm.weight", None, Weight(final_norm)


def _describe_weight(
    name: str, weight_format: WeightFormat | None, shape: tuple[int, ...], scales: Iterable[Tensor]
) -> dict[str, Parameter]:
    """Return the parameters that hold one weight: itself, and for INT4 a second one of its scales.

    `scales` gives the [rows, 1] scales of each chunk of rows, and is read only for INT8.
    """
    if weight_format is None:
        return {name: Parameter(TensorType.FLOAT32, shape)}
    group_size = weight_format.group_size
    if group_size is None:
        row_scales = torch.cat(list(scales)).flatten().numpy()
        return {name: Parameter(TensorType.INT8, shape, row_scales)}

    rows, columns = shape
    return {
        name: Parameter(TensorType.INT4, shape, group_size=group_size),
        name + SCALES: Parameter(TensorType.FLOAT16, (rows, columns // group_size)),
    }


def _stored_chunks(
    name: str, weight_format: WeightFormat | None, chunks: Iterable[Weight]
) -> NamedTensors:
    """Yield a weight's chunks as float32, INT8 or packed INT4, and then INT4's float16 scales."""
    group_scales = []
    for chunk in chunks:
        if weight_format is None or chunk.scale is None:
            yield name, chunk.values.float()
        elif weight_format.group_size is None:
            yield name, chunk.values
        else:
            yield name, pack_int4(chunk.values)
            group_scales.append(chunk.scale.half())
    for scales in group_scales:
        yield name + SCALES, scales
