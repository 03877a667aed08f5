"""From one matrix's published codes and scales to its values."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, Stored
from distquant.model.formats.packing import powers_of

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Decoder:
    """The function of a `CodedRead`, whose parts are codes, scales and any global scale."""

    number: str  # such as `fp4`
    unpack: Callable[[Tensor], Tensor]
    tile: tuple[int, int]  # the rows and columns under one scale
    inverted: bool = False  # the global scale multiplies, as in ModelOpt, and doesn't divide
    rows: range | None = None  # those that are this matrix's, if the codes hold several

    def __call__(self, *arguments: Any) -> Tensor:
        return self._multiplied(*self.apart(*arguments))

    def of_stack(self, codes: Tensor, scale: Tensor, *outer: Tensor) -> Tensor:
        """From tensors that hold a matrix for each of some experts."""
        rows = self._own(ALL_ROWS)
        by_row = self._scales((len(codes),), codes.shape[1], rows, scale, *outer)
        return self._multiplied(self.unpack(codes[:, rows]).flatten(2), by_row)

    def apart(self, codes: Stored, *rest: Any) -> tuple[Tensor, Tensor]:
        """The codes of some rows, which come last in `rest`, and those rows' float32 scales."""
        *scales, rows = rest
        by_row = self._scales(
            (), codes.shape[0], self._own(rows), *(s.read(ALL_ROWS) for s in scales)
        )
        return self.unpack(codes.read(self._own(rows))).flatten(1), by_row

    def global_scale(self, stored: Stored) -> Tensor:
        """[1], as a divisor."""
        return self._divisor(stored.read(ALL_ROWS)).reshape(1)

    def _divisor(self, outer: Tensor) -> Tensor:
        return 1 / outer.float() if self.inverted else outer.float()

    def _own(self, rows: slice) -> slice:
        own = None if self.rows is None else self.rows[rows]
        return rows if own is None else slice(own.start, own.stop, own.step)

    def _scales(
        self, experts: tuple[int, ...], height: int, rows: slice, scale: Tensor, *outer: Tensor
    ) -> Tensor:
        grid = scale.reshape(*experts, ceil(height / self.tile[0]), -1)
        wanted = torch.arange(height, device=grid.device)[rows] // self.tile[0]
        if grid.dtype in EXPONENTS:
            return powers_of(grid.view(torch.uint8)[..., wanted, :])
        by_row = grid[..., wanted, :].float()
        return by_row / self._divisor(*outer).reshape(*experts, 1, 1) if outer else by_row

    def _multiplied(self, codes: Tensor, by_row: Tensor) -> Tensor:
        values, width = codes.float(), self.tile[1]
        whole = values.shape[-1] // width
        values[..., : whole * width].unflatten(-1, (whole, width)).mul_(by_row[..., :whole, None])
        values[..., whole * width :].mul_(by_row[..., -1:])
        return values
