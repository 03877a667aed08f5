"""Tensors that are computed each time they are used, and stacks that are worked on a few experts
at a time, so that no whole block of them ever exists in float32."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

# Values that one operation works on. A CPU's stay in its cache. A GPU's must outlast a launch.
CPU_VALUES, GPU_VALUES = 1 << 18, 1 << 27

Some = slice | Tensor | EllipsisType  # of a stack's experts; or `...`, for a dense layer


@dataclass(frozen=True)
class Deferred:
    """`compute(*parts)`: a matrix that is still in its stored codes, say, or is yet to be smoothed.

    In a stack of experts every part is stacked too, and `compute` takes any number of experts.
    """

    compute: Callable[..., Tensor]
    parts: tuple["Tensor | Deferred", ...]

    def __getitem__(self, experts: Some) -> "Deferred":
        return replace(self, parts=tuple(_indexed(part, experts) for part in self.parts))

    @property
    def device(self) -> Any:
        return self.parts[0].device


Lazy = Tensor | Deferred
LazyTensors = dict[str, Lazy]


def _indexed(part: Lazy, experts: Some) -> Lazy:
    if isinstance(part, Tensor) and part.itemsize == 1:  # torch can't index every 8-bit float
        return part.view(torch.uint8)[experts].view(part.dtype)
    return part[experts]


def real(tensor: Lazy) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor.compute(*map(real, tensor.parts))


def picked(tensor: Lazy, experts: Some) -> Tensor:
    """Some experts of a stack, which may lie on another device than their numbers do."""
    experts = experts.to(tensor.device) if isinstance(experts, Tensor) else experts
    return real(tensor if experts is ... else tensor[experts])


def held(tensor: Lazy) -> Iterator[Tensor]:
    """The tensors that take up memory."""
    if isinstance(tensor, Tensor):
        yield tensor
    else:
        yield from (each for part in tensor.parts for each in held(part))


def moved(tensor: Lazy, move: Callable[[Tensor], Tensor]) -> Lazy:
    if isinstance(tensor, Tensor):
        return move(tensor)
    return replace(tensor, parts=tuple(moved(part, move) for part in tensor.parts))


def at_once(device: torch.device) -> int:
    return CPU_VALUES if device.type == "cpu" else GPU_VALUES


def runs_of(shape: Sequence[int], values: int) -> list[Some]:
    """A stack's experts in runs of about this many values. A dense matrix is one run."""
    if len(shape) < 3:
        return [...]
    step = max(1, values // prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def by_runs(runs: list[Any], work: Callable[[Some], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each run's tensors in its place in a stack. Joining them afterwards would hold all twice."""
    if len(runs) == 1:
        return work(runs[0])
    stacks: dict[str, Tensor] = {}
    for run in runs:
        for name, part in work(run).items():
            if name not in stacks:
                stacks[name] = part.new_empty(runs[-1].stop, *part.shape[1:])
            stacks[name][run] = part
    return stacks


def mapped(function: Callable[[Tensor], Tensor], tensor: Lazy, shape: Sequence[int]) -> Tensor:
    """`function` of a layer's weight, which has this `shape`."""
    runs = runs_of(shape, at_once(tensor.device))
    return by_runs(runs, lambda run: {"": function(real(tensor[run]))})[""]
