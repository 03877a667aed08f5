"""Tensors that are computed each time they are used, so that no whole block of them ever exists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Deferred:
    """`compute(*parts)`: a matrix that is still in its stored codes, say, or is yet to be smoothed.

    In a stack of experts every part is stacked too, and `compute` takes one expert's.
    """

    compute: Callable[..., Tensor]
    parts: tuple["Tensor | Deferred", ...]

    def __getitem__(self, expert: int) -> "Deferred":
        return replace(self, parts=tuple(part[expert] for part in self.parts))

    def __len__(self) -> int:
        return len(self.parts[0])

    @property
    def device(self) -> Any:
        return self.parts[0].device

    def to(self, device: Any, non_blocking: bool = False) -> "Deferred":
        parts = tuple(part.to(device, non_blocking=non_blocking) for part in self.parts)
        return replace(self, parts=parts)


Lazy = Tensor | Deferred
LazyTensors = dict[str, Lazy]


def real(tensor: Lazy) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor.compute(*map(real, tensor.parts))


def held(tensor: Lazy) -> Iterator[Tensor]:
    """The tensors that take up memory."""
    if isinstance(tensor, Tensor):
        yield tensor
    else:
        yield from (each for part in tensor.parts for each in held(part))
