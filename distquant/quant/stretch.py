"""One step of GPTQ: rounding a stretch of columns one by one, for many rows at once.

This is a CPU's path, and the reference for the kernel in `fused/stretch.py`.

Weights are [columns, tiles, rows], so that a column is contiguous. Each tile of rows may be at
another stretch, or belong to another expert, so each has its own `feedback`, [tiles, n, n]. Above
its diagonal, entry (i, j) is the share of column j's rounding error that column i takes. The
diagonal holds what a unit of each column's error costs, before squaring.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distquant.quant.formats import WeightFormat
from distquant.quant.scales import SuperScales, candidates

_BATCH_COLUMNS = 8  # This many columns take the errors of all later ones in one matrix product.


@dataclass(frozen=True)
class Grid:
    """The values that weights may be rounded to: a format, with its scales if they are known.

    For a matrix, the tensors are as `decode` takes them. For a stretch, they have a value for each
    weight, but `global_scale` has one for each tile, and `super_scales` have one for each row.
    """

    fmt: WeightFormat
    scale: Tensor | None = None  # If this is None, each group's scale is searched as it is rounded.
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    signed: bool = False  # A searched scale may be negative.
    super_scales: SuperScales | None = None


class Rounded(NamedTuple):
    """One stretch after rounding."""

    codes: Tensor  # in float32
    values: Tensor  # what the codes stand for
    # These are [1, tiles, rows], and are given only if they were searched.
    scale: Tensor | None = None
    zero_point: Tensor | None = None


def round_stretch(weights: Tensor, feedback: Tensor, grid: Grid) -> Rounded:
    """Round a stretch's columns from last to first, passing each one's error on to the rest."""
    if grid.scale is None:
        return _with_searched_scales(weights, feedback, grid)
    return _with_given_scales(weights, feedback, grid.fmt, grid.scale, grid.zero_point)


def _with_given_scales(
    weights: Tensor, feedback: Tensor, fmt: WeightFormat, scale: Tensor, zero_point: Tensor | None
) -> Rounded:
    errors = weights.clone()
    codes = torch.empty_like(errors)
    for index, column in _corrected_columns(errors, feedback):
        step = scale[index]
        code = torch.div(column, step, out=codes[index])
        if zero_point is None:
            steps = fmt.codes.nearest(code, fmt.lowest)
        else:
            steps = fmt.codes.nearest(code.add_(zero_point[index]), fmt.lowest) - zero_point[index]
        column.addcmul_(steps, step, value=-1)
    return Rounded(codes, _values(codes, scale, zero_point))


def _with_searched_scales(weights: Tensor, feedback: Tensor, grid: Grid) -> Rounded:
    """Round one group's columns under every candidate scale, and keep each row's cheapest.

    A scale that is chosen beforehand suits weights which the feedback has moved since.
    """
    fmt = grid.fmt
    global_scale = None if grid.global_scale is None else grid.global_scale[:, None]
    least = weights.amin(0)
    greatest = weights.amax(0)
    scales, zero_points = candidates(
        least, greatest, fmt, global_scale, grid.signed, grid.super_scales
    )

    # Candidates become more rows of each tile, and are rounded in units of their own scale.
    scales = scales.transpose(0, 1).contiguous()
    errors = weights[:, :, None] / scales
    if zero_points is not None:
        zero_points = zero_points.transpose(0, 1)
        errors += zero_points
    errors = errors.flatten(2)
    codes = torch.empty_like(errors)
    code_columns = codes.unbind()
    for index, column in _corrected_columns(errors, feedback):
        column.sub_(fmt.codes.nearest(column, fmt.lowest, out=code_columns[index]))

    prices = feedback.diagonal(0, -2, -1).square()[:, None]
    costs = (prices @ errors.square_().transpose(0, 1)).view_as(scales) * scales.square()
    best = costs.min(1, keepdim=True).indices
    codes = codes.unflatten(2, scales.shape[1:]).take_along_dim(best[None], 2)[:, :, 0]
    scale = scales.gather(1, best).transpose(0, 1)
    zero_point = None if zero_points is None else zero_points.gather(1, best).transpose(0, 1)
    return Rounded(codes, _values(codes, scale, zero_point), scale, zero_point)


def _corrected_columns(columns: Tensor, feedback: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each column and its index, last first, once it has taken its share of later errors.

    The caller must overwrite the column with its own rounding error before asking for the next.
    """
    count = len(columns)
    column_views = columns.unbind()
    by_tile = columns.transpose(0, 1)
    shares_from = feedback.permute(2, 1, 0)[..., None].unbind()
    for start in reversed(range(0, count, _BATCH_COLUMNS)):
        end = min(start + _BATCH_COLUMNS, count)
        if end < count:
            by_tile[:, start:end].add_(feedback[:, start:end, end:] @ by_tile[:, end:])
        for index in reversed(range(start, end)):
            yield index, column_views[index]
            if index > start:
                columns[start:index].addcmul_(shares_from[index][start:index], column_views[index])


def _values(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return codes * scale if zero_point is None else (codes - zero_point) * scale
