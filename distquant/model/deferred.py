"""Tensors that are computed each time they are used, and work on a few experts at a time.

Together they ensure that a whole block of experts never exists in float32. A *stack* holds one
layer of every expert, as [experts, out, in], and a *chunk* is some of its experts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

# One operation works on about this many values. On a CPU they should stay in the cache, and on a
# GPU the work on them should take longer than launching it.
CPU_VALUES = 1 << 18
GPU_VALUES = 1 << 27

# This selects experts from a stack, by a slice or by their numbers. `...` selects a dense layer.
ExpertIndex = slice | Tensor | EllipsisType


@dataclass(frozen=True)
class Deferred:
    """A tensor that is computed as `compute(*parts)` on each use.

    Examples are a weight that is still in its stored codes, and one that is yet to be smoothed. In
    a stack of experts every part is stacked too, and `compute` takes any number of experts.
    """

    compute: Callable[..., Tensor]
    parts: tuple["Tensor | Deferred", ...]

    def __getitem__(self, experts: ExpertIndex) -> "Deferred":
        """Select some experts of a stack, still without computing them."""
        return replace(self, parts=tuple(_index_experts(part, experts) for part in self.parts))

    @property
    def device(self) -> Any:
        return self.parts[0].device


Lazy = Tensor | Deferred
LazyTensors = dict[str, Lazy]


def materialize(tensor: Lazy) -> Tensor:
    """Compute a deferred tensor. Return an ordinary tensor as it is."""
    if isinstance(tensor, Tensor):
        return tensor
    return tensor.compute(*(materialize(part) for part in tensor.parts))


def select_experts(tensor: Lazy, experts: ExpertIndex) -> Tensor:
    """Compute and return some experts of a stack. Their numbers may be on any device."""
    if experts is ...:
        return materialize(tensor)
    if isinstance(experts, Tensor):
        experts = experts.to(tensor.device)
    return materialize(tensor[experts])


def stored_parts(tensor: Lazy) -> Iterator[Tensor]:
    """Yield the ordinary tensors that a possibly deferred one keeps in memory."""
    if isinstance(tensor, Tensor):
        yield tensor
    else:
        for part in tensor.parts:
            yield from stored_parts(part)


def move_parts(tensor: Lazy, move: Callable[[Tensor], Tensor]) -> Lazy:
    """Apply `move`, such as a copy to a device, to a tensor or to each part of a deferred one."""
    if isinstance(tensor, Tensor):
        return move(tensor)
    return replace(tensor, parts=tuple(move_parts(part, move) for part in tensor.parts))


def values_at_once(device: torch.device) -> int:
    """Return how many values one operation should work on at once, on this device."""
    return CPU_VALUES if device.type == "cpu" else GPU_VALUES


def expert_chunks(shape: Sequence[int], values: int) -> list[ExpertIndex]:
    """Split a stack of this shape into chunks of experts, each with at most `values` values.

    A chunk has at least one expert. A dense matrix is the single chunk `...`.
    """
    if len(shape) < 3:
        return [...]
    experts = shape[0]
    step = max(1, values // prod(shape[1:]))
    return [slice(start, min(start + step, experts)) for start in range(0, experts, step)]


def stack_by_chunks(
    chunks: list[Any], work: Callable[[ExpertIndex], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Call `work` on each chunk of experts, and return its named results as whole stacks.

    Each result is copied into its stack at once, since joining them later would hold all twice.
    """
    if len(chunks) == 1:
        return work(chunks[0])

    experts = chunks[-1].stop
    stacks: dict[str, Tensor] = {}
    for chunk in chunks:
        for name, part in work(chunk).items():
            if name not in stacks:
                stacks[name] = part.new_empty(experts, *part.shape[1:])
            stacks[name][chunk] = part
    return stacks


def map_by_chunks(
    function: Callable[[Tensor], Tensor], tensor: Lazy, shape: Sequence[int]
) -> Tensor:
    """Apply `function` to a layer's weight of this shape, one chunk of experts at a time."""

    def work(chunk: ExpertIndex) -> dict[str, Tensor]:
        return {"result": function(materialize(tensor[chunk]))}

    return stack_by_chunks(expert_chunks(shape, values_at_once(tensor.device)), work)["result"]


def _index_experts(part: Lazy, experts: ExpertIndex) -> Lazy:
    if isinstance(part, Tensor) and part.itemsize == 1:  # torch can't index every 8-bit float.
        return part.view(torch.uint8)[experts].view(part.dtype)
    return part[experts]
