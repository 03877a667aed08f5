"""Decoding one published matrix: from its codes and scales to its float32 values."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, Stored
from distquant.model.formats.packing import decode_e8m0

# Scales of these types are E8M0: each is the exponent of a power of two.
E8M0_TYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Decoder:
    """The function of a `CodedRead`, whose parts are the codes, the scales and any global scale."""

    number: str  # the codes' type, such as `fp4`
    unpack: Callable[[Tensor], Tensor]
    tile: tuple[int, int]  # the rows and columns that share one scale
    global_scale_multiplies: bool = False  # as in ModelOpt; in compressed-tensors it divides
    rows: range | None = None  # this matrix's rows, if the codes hold several fused matrices

    def __call__(self, *parts_and_rows: Any) -> Tensor:
        """Return some rows of the matrix in float32. The arguments are as in `codes_and_scales`."""
        codes, row_scales = self.codes_and_scales(*parts_and_rows)
        return self._apply_scales(codes, row_scales)

    def codes_and_scales(self, codes: Stored, *scales_and_rows: Any) -> tuple[Tensor, Tensor]:
        """Return some rows' unpacked codes, [rows, in], and their float32 scales, [rows, groups].

        After the codes come the stored scales, any stored global scale, and the slice of rows.
        """
        *stored_scales, rows = scales_and_rows
        stored_rows = self._stored_rows(rows)
        scales = [stored.read(ALL_ROWS) for stored in stored_scales]
        row_scales = self._row_scales((), codes.shape[0], stored_rows, *scales)
        return self.unpack(codes.read(stored_rows)).flatten(1), row_scales

    def decode_stack(
        self, codes: Tensor, scale: Tensor, global_scale: Tensor | None = None
    ) -> Tensor:
        """Return [experts, out, in] in float32, from tensors that each start with `experts`."""
        experts, height = codes.shape[:2]
        stored_rows = self._stored_rows(ALL_ROWS)
        row_scales = self._row_scales((experts,), height, stored_rows, scale, global_scale)
        return self._apply_scales(self.unpack(codes[:, stored_rows]).flatten(2), row_scales)

    def global_scale(self, stored: Stored) -> Tensor:
        """Return a stored global scale as the number that divides the scales, with shape [1]."""
        return self._as_divisor(stored.read(ALL_ROWS)).reshape(1)

    def _as_divisor(self, global_scale: Tensor) -> Tensor:
        return 1 / global_scale.float() if self.global_scale_multiplies else global_scale.float()

    def _stored_rows(self, rows: slice) -> slice:
        """Return where some rows of this matrix lie in the stored codes."""
        if self.rows is None:
            return rows
        selected = self.rows[rows]
        return slice(selected.start, selected.stop, selected.step)

    def _row_scales(
        self,
        stack_shape: tuple[int, ...],
        height: int,
        rows: slice,
        scale: Tensor,
        global_scale: Tensor | None = None,
    ) -> Tensor:
        """Return the float32 scales of some rows of the codes, as [*stack_shape, rows, groups].

        The codes have `height` rows in all. `stack_shape` is (experts,), or () for one matrix.
        """
        tile_height = self.tile[0]
        grid = scale.reshape(*stack_shape, ceil(height / tile_height), -1)
        grid_rows = torch.arange(height, device=grid.device)[rows] // tile_height
        if grid.dtype in E8M0_TYPES:
            return decode_e8m0(grid.view(torch.uint8)[..., grid_rows, :])

        row_scales = grid[..., grid_rows, :].float()
        if global_scale is None:
            return row_scales
        return row_scales / self._as_divisor(global_scale).reshape(*stack_shape, 1, 1)

    def _apply_scales(self, codes: Tensor, row_scales: Tensor) -> Tensor:
        """Return codes [..., rows, in] times scales [..., rows, groups], in float32.

        A row's last group may be shorter than the others.
        """
        values = codes.float()
        group_size = self.tile[1]
        full_groups = values.shape[-1] // group_size
        end = full_groups * group_size

        grouped = values[..., :end].unflatten(-1, (full_groups, group_size))
        grouped.mul_(row_scales[..., :full_groups, None])
        values[..., end:].mul_(row_scales[..., -1:])
        return values
