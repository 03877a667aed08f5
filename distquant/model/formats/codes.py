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
        values, by_row = self.apart(*arguments)
        values, width = values.float(), self.tile[1]
        whole = values.shape[1] // width
        values[:, : whole * width].unflatten(1, (whole, width)).mul_(by_row[:, :whole, None])
        values[:, whole * width :].mul_(by_row[:, -1:])
        return values

    def apart(self, codes: Stored, scale: Stored, *rest: Any) -> tuple[Tensor, Tensor]:
        """The codes of some rows, which come last in `rest`, and those rows' float32 scales."""
        *outer, rows = rest
        if self.rows is not None:
            rows = slice(self.rows[rows].start, self.rows[rows].stop, self.rows[rows].step)
        grid = scale.read(ALL_ROWS).reshape(ceil(codes.shape[0] / self.tile[0]), -1)
        wanted = torch.arange(codes.shape[0], device=grid.device)[rows] // self.tile[0]
        if grid.dtype in EXPONENTS:
            by_row = powers_of(grid.view(torch.uint8)[wanted])
        else:
            by_row = grid[wanted].float()
        by_row = by_row / self.global_scale(*outer) if outer else by_row
        return self.unpack(codes.read(rows)).flatten(1), by_row

    def global_scale(self, stored: Stored) -> Tensor:
        """[1], as a divisor."""
        scale = stored.read(ALL_ROWS).float().reshape(1)
        return 1 / scale if self.inverted else scale
