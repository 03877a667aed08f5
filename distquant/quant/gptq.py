"""GPTQ (Frantar et al., 2022, arXiv 2210.17323): each column of a matrix is rounded so as to
cancel the output error of the columns that were rounded before it.

Given the gradients at the layer's output, rows make up for earlier rows' errors in the same way,
as in YAQA (Tseng et al., 2025, arXiv 2505.22988). Neither order leaves a trace in the result.

A chunk of rows, at a panel of columns, needs its own errors at the panels that are done, and the
errors of the chunks ahead of it at this panel. So the chunks move as a wavefront: all take each
step together, each one panel behind the one before. Experts take each step together too.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.model.kernels import constant
from distquant.quant import fused, stretch
from distquant.quant.feedback import ColumnFeedback, RowFeedback, diagonal_blocks, picked_rows
from distquant.quant.scales import SuperScales
from distquant.quant.stretch import Grid, Rounded

_CODE_TYPE = torch.bfloat16  # It holds every format's codes exactly, and any device can index it.


def gptq_codes(
    weight: Tensor, grid: Grid, columns: ColumnFeedback, rows: RowFeedback | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Round an [out, in] matrix, or a stack, and return the codes, scales and zero points."""
    wavefront = _Wavefront(weight, grid, columns, rows)
    for step in reversed(range(wavefront.steps)):
        wavefront.take_step(step)
    return wavefront.result()


class _Wavefront:
    """A matrix while it is rounded. Its tensors are [columns, experts, rows], sorted and padded as
    the feedback is. With no feedback between rows, they are all one tile and one chunk.

    At step s, chunk c is at panel s - c. The *front* is those cells, side by side.
    """

    def __init__(
        self, weight: Tensor, grid: Grid, columns: ColumnFeedback, rows: RowFeedback | None
    ) -> None:
        self._shape = weight.shape
        self._grid = grid
        self._columns = columns
        self._rows = rows
        # Once a weight is rounded, its error takes its place here, and weaker rows make up for that
        # error.
        self._weights = self._sort_and_pad(weight, padding=0.0)
        # Weaker columns make up for the error from the target, which the rows' feedback has moved.
        self._target_errors = torch.empty_like(self._weights)
        self._codes = torch.empty_like(self._weights, dtype=_CODE_TYPE)
        width, self._experts, height = self._weights.shape
        self._stretch = columns.within_stretch.shape[-1]
        self._panels = width // columns.panel
        self._edges = rows.edges if rows else (0, 1)
        self._tile_rows = height // self._edges[-1]
        self.steps = self._panels + len(self._edges) - 2

        chunk_of_tile = []
        for chunk, (first, last) in enumerate(pairwise(self._edges)):
            chunk_of_tile += [chunk] * (last - first)
        self._chunk_of_tile = constant(tuple(chunk_of_tile), weight.device, torch.int64)
        chunk_of_row = self._chunk_of_tile[:, None].expand(-1, self._tile_rows).flatten()
        places = torch.arange(columns.panel, device=weight.device)[:, None, None]
        self._columns_at_step_0 = places - chunk_of_row * columns.panel

        # Scales and zero points are either given, and held here for each weight, or are searched,
        # and collected here for each stretch.
        self._given: dict[str, Tensor] = {}
        self._searched: dict[str, Tensor] = {}
        if grid.scale is None:
            shape = (width // self._stretch, self._experts, height)
            self._searched["scale"] = self._weights.new_empty(shape)
            if grid.fmt.asymmetric:
                self._searched["zero_point"] = self._weights.new_empty(shape)
        else:
            self._given["scale"] = self._sort_and_pad(grid.scale, padding=1.0)
            if grid.zero_point is not None:
                self._given["zero_point"] = self._sort_and_pad(grid.zero_point, padding=1.0)
        # Any super scales are held for each stretch, which is one group.
        self._super_scales = [
            self._sort_and_pad(unit, padding=1.0, stride=self._stretch)
            for unit in grid.super_scales or ()
            if unit is not None
        ]

    def take_step(self, step: int) -> None:
        """Round the front of this step, and record its codes and errors."""
        chunks = range(max(0, step - self._panels + 1), min(step + 1, len(self._edges) - 1))
        tiles = slice(self._edges[chunks.start], self._edges[chunks.stop])
        rows = slice(tiles.start * self._tile_rows, tiles.stop * self._tile_rows)
        columns = self._columns_at_step_0[..., rows] + step * self._columns.panel
        front = columns.expand(-1, self._experts, -1)

        weights = self._weights[..., rows].gather(0, front)
        given = {name: tensor[..., rows].gather(0, front) for name, tensor in self._given.items()}
        front_stretches = front[:: self._stretch] // self._stretch if self._searched else front
        super_scales = [unit[..., rows].gather(0, front_stretches) for unit in self._super_scales]
        targets = self._with_row_feedback(weights, step, chunks)
        corrected = self._with_column_feedback(targets, step, chunks)
        panels = step - self._chunk_of_tile[tiles]
        stretches = self._round_panel(corrected, targets, given, super_scales, panels)

        def joined(field: str) -> Tensor:
            parts = [getattr(rounded, field) for rounded in stretches]
            return torch.cat(parts).view(-1, *front.shape[1:])

        values = joined("values")
        # To scatter 16-bit floats, a CPU copies the whole matrix. Their bits go in directly.
        code_bits = joined("codes").to(_CODE_TYPE).view(torch.int16)
        self._codes.view(torch.int16)[..., rows].scatter_(0, front, code_bits)
        self._target_errors[..., rows].scatter_(0, front, targets - values)
        if self._rows:
            self._weights[..., rows].scatter_(0, front, weights - values)
        for name, searched in self._searched.items():
            searched[..., rows].scatter_(0, front_stretches, joined(name))

    def result(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the codes, scales and zero points, back in the matrix's own order."""
        grid = self._grid
        del self._weights, self._target_errors, self._given  # This makes room for the copies below.
        codes = self._restore_order(self._codes, self._columns.order).to(grid.fmt.codes.dtype)
        if grid.scale is not None:
            return codes, grid.scale, grid.zero_point
        groups = self._columns.order[:, :: self._stretch]
        searched = {
            name: self._restore_order(tensor, groups) for name, tensor in self._searched.items()
        }
        return codes, searched["scale"], searched.get("zero_point")

    def _with_row_feedback(self, weights: Tensor, step: int, chunks: range) -> Tensor:
        """Return the front's weights, moved to make up for the errors of the rows that are done."""
        if self._rows is None:
            return weights
        targets = weights.clone()
        for columns, rows, cell in self._cells(targets, step, chunks):
            errors = self._weights[columns, :, rows.stop :].transpose(0, 1)
            if errors.numel():
                shares = self._rows.shares[:, rows, rows.stop :].mT
                cell.baddbmm_(errors, shares.expand(self._experts, -1, -1))
        return targets

    def _with_column_feedback(self, targets: Tensor, step: int, chunks: range) -> Tensor:
        """Return the front's targets, moved to make up for the errors of the finished panels."""
        corrected = targets.clone()
        for columns, rows, cell in self._cells(corrected, step, chunks):
            errors = self._target_errors[columns.stop :, :, rows].transpose(0, 1)
            if errors.numel():
                shares = self._columns.shares[:, columns, columns.stop :]
                cell.baddbmm_(shares.expand(self._experts, -1, -1), errors)
        return corrected

    def _cells(
        self, front: Tensor, step: int, chunks: range
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each chunk's columns and rows, and its part of `front` with the experts first."""
        width = self._columns.panel
        heights = [self._edges[chunk + 1] - self._edges[chunk] for chunk in chunks]
        cells = front.transpose(0, 1).split([tiles * self._tile_rows for tiles in heights], -1)
        for chunk, cell in zip(chunks, cells, strict=True):
            first_column = (step - chunk) * width
            first_row = self._edges[chunk] * self._tile_rows
            columns = slice(first_column, first_column + width)
            yield columns, slice(first_row, first_row + cell.shape[-1]), cell

    def _round_panel(
        self,
        corrected: Tensor,
        targets: Tensor,
        given: dict[str, Tensor],
        super_scales: list[Tensor],
        panels: Tensor,
    ) -> list[Rounded]:
        """Round the front's stretches from last to first, and return them from first to last.

        `panels` says which panel each tile of rows is at.
        """
        width = self._columns.panel
        by_tile = (width, -1, self._tile_rows)
        corrected = corrected.view(by_tile)
        targets = targets.view(by_tile)
        given = {name: tensor.view(by_tile) for name, tensor in given.items()}
        within_stretch = self._by_tile(
            self._columns.within_stretch.unflatten(1, (self._panels, -1)), panels
        )
        if width > self._stretch:
            shares = self._by_tile(diagonal_blocks(self._columns.shares, width), panels)
        grid = self._grid
        global_scale = grid.global_scale
        if global_scale is not None:
            global_scale = global_scale.reshape(-1, 1).expand(self._experts, len(panels)).flatten()

        round_stretch = _stretch_rounder(corrected.device, self._stretch)
        errors = torch.empty_like(corrected)
        stretches: list[Rounded] = []
        for start in reversed(range(0, width, self._stretch)):
            here = slice(start, start + self._stretch)
            if here.stop < width:
                later = errors[here.stop :].transpose(0, 1)
                corrected[here].transpose(0, 1).baddbmm_(shares[:, here, here.stop :], later)
            scale = given["scale"][here] if "scale" in given else None
            zero_point = given["zero_point"][here] if "zero_point" in given else None
            number = start // self._stretch
            units = [unit[number].view(-1, self._tile_rows) for unit in super_scales]
            stretch_grid = Grid(
                grid.fmt,
                scale,
                zero_point,
                global_scale,
                grid.signed,
                SuperScales(*units) if units else None,
            )
            rounded = round_stretch(corrected[here], within_stretch[:, number], stretch_grid)
            if start:
                torch.sub(targets[here], rounded.values, out=errors[here])
            stretches.insert(0, rounded)
        return stretches

    def _by_tile(self, by_panel: Tensor, panels: Tensor) -> Tensor:
        """Pick each tile's panel from [experts, panels, ...], giving [experts * tiles, ...]."""
        picked = by_panel.index_select(1, panels)
        return picked.expand(self._experts, *picked.shape[1:]).flatten(0, 1)

    def _sort_and_pad(self, tensor: Tensor, padding: float, stride: int = 1) -> Tensor:
        """Return a sorted and padded [columns, experts, rows] copy of the weights or their scales.

        A value that stands for a group of columns is repeated for each of them. With a `stride`,
        the copy has only the first of every so many sorted columns.
        """
        *experts, height, width = self._shape
        order = self._columns.order[:, ::stride] // (width // tensor.shape[-1])
        stack = tensor.expand(*experts, height, -1).reshape(-1, height, tensor.shape[-1])
        if self._rows:
            stack = picked_rows(stack, self._rows.order)
        stack = picked_rows(stack.mT.contiguous(), order)
        added_rows = self._rows.shares.shape[-1] - height if self._rows else 0
        added_columns = (self._columns.shares.shape[-1] - width) // stride
        if added_rows or added_columns:
            stack = pad(stack, (added_rows, 0, added_columns, 0), value=padding)
        return stack.transpose(0, 1).float().contiguous()

    def _restore_order(self, arranged: Tensor, order: Tensor) -> Tensor:
        """Undo the padding, sorting and transposing of a tensor whose columns are in `order`."""
        stack = arranged[-order.shape[1] :, :, -self._shape[-2] :].transpose(0, 1)
        stack = picked_rows(stack, order.argsort()).mT.contiguous()
        if self._rows:
            stack = picked_rows(stack, self._rows.order.argsort())
        return stack.view(*self._shape[:-1], -1)


def _stretch_rounder(
    device: torch.device, columns: int
) -> Callable[[Tensor, Tensor, Grid], Rounded]:
    """Return the fused kernel for stretches of this width, or else its reference in torch."""
    if fused.enabled_on(device) and columns <= fused.MOST_STRETCH_COLUMNS:
        from distquant.quant.fused.stretch import round_stretch

        return round_stretch
    return stretch.round_stretch
