"""One stretch of GPTQ in one launch: all rows, tiles and experts, with the search over scales.

A program keeps a few rows in registers, once for each candidate scale, and takes them through all
the stretch's columns. It writes only each row's cheapest candidate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distquant.quant.fused import launch
from distquant.quant.fused.numbers import candidate, format_arguments, nearest_code, table_on
from distquant.quant.stretch import Grid, Rounded

_PROGRAM_VALUES = 4096  # 128 threads hold these, 32 each


def round_stretch(weights: Tensor, feedback: Tensor, grid: Grid) -> Rounded:
    """Round one stretch of columns with error feedback, as `quant.stretch.round_stretch` does.

    The tensors of [columns, tiles, rows] must be contiguous.
    """
    columns, tiles, tile_rows = weights.shape
    rows = tiles * tile_rows
    codes = torch.empty_like(weights)
    values = torch.empty_like(weights)
    searched = grid.scale is None
    scale = grid.scale
    zero_point = grid.zero_point
    table = None
    if searched:
        table = table_on(grid.fmt, weights.device)
        scale = weights.new_empty(1, tiles, tile_rows)
        zero_point = torch.empty_like(scale) if grid.fmt.asymmetric else None

    global_scale = grid.global_scale
    scale_unit, minimum_unit = grid.super_scales or (None, None)
    tried = 1 if table is None else len(table)
    lanes = triton.next_power_of_2(columns) * triton.next_power_of_2(tried)
    block_rows = launch.block(rows, _PROGRAM_VALUES // lanes, (1 << 20) // lanes)
    launch.launch(
        _round_stretch,
        (triton.cdiv(rows, block_rows),),
        weights,
        codes,
        values,
        scale,
        zero_point,
        None if global_scale is None else global_scale.contiguous(),
        scale_unit,
        minimum_unit,
        table,
        feedback,
        *feedback.stride(),
        columns,
        rows,
        tile_rows,
        tried,
        **format_arguments(grid.fmt, weights.device),
        SEARCHED=searched,
        SIGNED=grid.signed and grid.fmt.may_have_negative_scales,
        COLUMNS=triton.next_power_of_2(columns),
        CANDIDATES=triton.next_power_of_2(tried),
        ROWS=block_rows,
    )
    return Rounded(codes, values, scale, zero_point) if searched else Rounded(codes, values)


# The number of rows changes from step to step, and must not cause a new compilation.
@triton.jit(do_not_specialize=["rows", "tile_rows"])
def _round_stretch(
    weights_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    zero_point_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    scale_unit_ptr: tl.tensor,
    minimum_unit_ptr: tl.tensor,
    table_ptr: tl.tensor,
    feedback_ptr: tl.tensor,
    tile_stride: tl.tensor,
    taker_stride: tl.tensor,
    giver_stride: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    tile_rows: tl.tensor,
    candidates: tl.tensor,
    lowest: tl.tensor,
    largest: tl.tensor,
    finest: tl.tensor,
    relative: tl.tensor,
    lookup_ptr: tl.tensor,
    most_units: tl.tensor,
    SCALE: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    SEARCHED: tl.constexpr,
    SIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Round a few rows through all the stretch's columns, under every candidate scale at once."""
    # The three axes are columns, candidates and rows. Spare lanes repeat the last real one.
    column = tl.arange(0, COLUMNS)[:, None, None]
    number = tl.arange(0, CANDIDATES)[None, :, None]
    lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, None, :]
    row = tl.minimum(lane, rows - 1)
    tile = row // tile_rows
    place = tl.minimum(column, columns - 1) * rows + row
    feedback_ptr += tile.to(tl.int64) * tile_stride
    weights = tl.load(weights_ptr + place)

    if SEARCHED:
        entry = table_ptr + 2 * tl.minimum(number, candidates - 1)
        global_scale = tl.load(global_scale_ptr + tile) if SCALE == "e4m3" else 1.0
        scale_unit = 1.0 if scale_unit_ptr is None else tl.load(scale_unit_ptr + row)
        minimum_unit = 1.0 if minimum_unit_ptr is None else tl.load(minimum_unit_ptr + row)
        scale, zero_point = candidate(
            tl.min(weights, 0, keep_dims=True),
            tl.max(weights, 0, keep_dims=True),
            tl.load(entry),
            tl.load(entry + 1),
            global_scale,
            scale_unit,
            minimum_unit,
            most_units,
            lowest,
            largest,
            SCALE,
            ASYMMETRIC,
            SIGNED,
        )

    # A column takes no more errors once it is rounded, and so keeps the value that it had then.
    corrected = tl.broadcast_to(weights, (COLUMNS, CANDIDATES, ROWS))
    cost = tl.zeros((1, CANDIDATES, ROWS), tl.float32)
    for done in range(columns):
        index = columns - 1 - done
        if not SEARCHED:
            scale = tl.load(scale_ptr + index * rows + row)
            zero_point = tl.load(zero_point_ptr + index * rows + row) if ASYMMETRIC else 0.0
        value = tl.sum(tl.where(column == index, corrected, 0.0), 0, keep_dims=True)
        scaled = tl.div_rn(value, scale) + zero_point
        code = nearest_code(scaled, lowest, largest, finest, relative, lookup_ptr)
        error = value - (code - zero_point) * scale
        given = feedback_ptr + index * giver_stride
        corrected += error * tl.load(given + column * taker_stride, column < index, 0.0)
        priced = error * tl.load(given + index * taker_stride)
        cost += priced * priced

    if SEARCHED:
        cheapest = cost == tl.min(cost, 1, keep_dims=True)
        best = number == tl.min(tl.where(cheapest, number, CANDIDATES - 1), 1, keep_dims=True)
        corrected = tl.sum(tl.where(best, corrected, 0.0), 1, keep_dims=True)
        final_scale = tl.sum(tl.where(best, scale, 0.0), 1, keep_dims=True)
        final_zero = tl.sum(tl.where(best, zero_point, 0.0), 1, keep_dims=True)
        tl.store(scale_ptr + row, final_scale, lane < rows)
        if ASYMMETRIC:
            tl.store(zero_point_ptr + row, final_zero, lane < rows)
    else:
        final_scale = tl.load(scale_ptr + place)
        final_zero = tl.load(zero_point_ptr + place) if ASYMMETRIC else 0.0
    final_scaled = tl.div_rn(corrected, final_scale) + final_zero
    codes = nearest_code(final_scaled, lowest, largest, finest, relative, lookup_ptr)
    real = (column < columns) & (lane < rows)
    tl.store(codes_ptr + place, codes, real)
    tl.store(values_ptr + place, (codes - final_zero) * final_scale, real)
