"""The search, rounding and packing of groups of 6 bits or fewer, in one read of the weights.

A program takes one group of columns for a block of rows, and tries every candidate scale on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distquant.quant.formats import WeightFormat
from distquant.quant.fused import launch
from distquant.quant.fused.numbers import (
    candidate,
    format_arguments,
    nearest_code,
    ordinal,
    table_on,
)
from distquant.quant.scales import SuperScales
from distquant.quant.weight import Weight

_LEAST_DOT_SIDE = 16


def round_groups(
    weight: Tensor,
    fmt: WeightFormat,
    costs: Tensor | None,
    global_scale: Tensor | None,
    super_scales: SuperScales | None = None,
) -> Weight:
    """Search each group's scale, round to nearest and pack, as `scales.searched_codes` would."""
    assert fmt.group_size
    height, width = weight.shape[-2:]
    stack = weight.reshape(-1, height, width)
    experts = len(stack)
    groups = width // fmt.group_size

    packed = fmt.codes.bits == 4 and not fmt.ggml_type  # llama.cpp pairs other codes in a byte.
    if packed:
        codes = weight.new_empty(*weight.shape[:-1], width // 2, dtype=torch.uint8)
    else:
        codes = weight.new_empty(weight.shape, dtype=fmt.codes.dtype)
    scale = weight.new_empty(*weight.shape[:-1], groups, dtype=torch.float32)
    zero_point = torch.empty_like(scale) if fmt.asymmetric else None

    if costs is not None:
        costs = costs.expand(experts, -1, -1, -1)
    scale_unit, minimum_unit = super_scales or (None, None)
    table = table_on(fmt, weight.device)
    columns = max(_LEAST_DOT_SIDE, triton.next_power_of_2(fmt.group_size))
    block_rows = launch.block(height, 64, 4096)
    launch.launch(
        _round_groups,
        (groups * triton.cdiv(height, block_rows), experts),
        stack,
        *stack.stride(),
        costs,
        *(costs.stride() if costs is not None else (0, 0, 0, 0)),
        None if global_scale is None else global_scale.expand(experts, 1).contiguous(),
        None if scale_unit is None else scale_unit.contiguous(),
        None if minimum_unit is None else minimum_unit.contiguous(),
        table,
        codes,
        scale,
        zero_point,
        height,
        groups,
        len(table),
        **format_arguments(fmt, weight.device),
        PACKED=packed,
        FLOAT=fmt.codes.label == "float",
        SIZE=fmt.group_size,
        PACKET_GROUPS=fmt.packet_size // fmt.group_size,
        COLUMNS=columns,
        ROWS=block_rows,
        # Three passes through the tensor cores keep 16 bits. The interpreter has only float32.
        PRECISION="ieee" if launch.INTERPRETED else "bf16x3",
        num_warps=4 if columns <= 32 else 8,
    )
    return Weight.of(fmt, codes, scale, zero_point, global_scale, packed, super_scales)


@triton.jit(do_not_specialize=["height", "groups"])
def _round_groups(
    weight_ptr: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    costs_ptr: tl.tensor,
    costs_expert_stride: tl.tensor,
    costs_group_stride: tl.tensor,
    costs_output_stride: tl.tensor,
    costs_input_stride: tl.tensor,
    global_scale_ptr: tl.tensor,
    scale_unit_ptr: tl.tensor,
    minimum_unit_ptr: tl.tensor,
    table_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    zero_point_ptr: tl.tensor,
    height: tl.tensor,
    groups: tl.tensor,
    candidates: tl.tensor,
    lowest: tl.tensor,
    largest: tl.tensor,
    finest: tl.tensor,
    relative: tl.tensor,
    lookup_ptr: tl.tensor,
    most_units: tl.tensor,
    SCALE: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    PACKED: tl.constexpr,
    FLOAT: tl.constexpr,
    SIZE: tl.constexpr,
    PACKET_GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Try every candidate scale on one group of some rows, and store the best with its codes."""
    expert = tl.program_id(1).to(tl.int64)
    group = tl.program_id(0) % groups
    row = (tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    real = (row < height) & (column < SIZE)
    place = expert * expert_stride + row * row_stride + (group * SIZE + column) * column_stride
    weights = tl.load(weight_ptr + place, real, 0.0).to(tl.float32)
    least = tl.min(tl.where(column < SIZE, weights, float("inf")), 1, keep_dims=True)
    greatest = tl.max(tl.where(column < SIZE, weights, -float("inf")), 1, keep_dims=True)
    global_scale = tl.load(global_scale_ptr + expert) if SCALE == "e4m3" else 1.0
    slot = (expert * height + row) * groups + group
    scale_unit = 1.0
    minimum_unit = 1.0
    if scale_unit_ptr is not None:
        scale_unit = tl.load(scale_unit_ptr + slot // PACKET_GROUPS, row < height, 1.0)
    if minimum_unit_ptr is not None:
        minimum_unit = tl.load(minimum_unit_ptr + slot // PACKET_GROUPS, row < height, 1.0)
    if costs_ptr is not None:
        channel = tl.arange(0, COLUMNS)[:, None]
        costs_ptr += expert * costs_expert_stride + group * costs_group_stride
        costs_ptr += channel * costs_input_stride + column * costs_output_stride
        costs = tl.load(costs_ptr, (channel < SIZE) & (column < SIZE), 0.0)

    best_cost = tl.zeros((ROWS, 1), tl.float32)
    best_scale = tl.zeros((ROWS, 1), tl.float32)
    best_zero = tl.zeros((ROWS, 1), tl.float32)
    for number in range(candidates):
        ratio = tl.load(table_ptr + 2 * number)
        steps = tl.load(table_ptr + 2 * number + 1)
        scale, zero_point = candidate(
            least,
            greatest,
            ratio,
            steps,
            global_scale,
            scale_unit,
            minimum_unit,
            most_units,
            lowest,
            largest,
            SCALE,
            ASYMMETRIC,
            False,
        )
        scaled = tl.div_rn(weights, scale) + zero_point
        tried = nearest_code(scaled, lowest, largest, finest, relative, lookup_ptr)
        errors = (tried - zero_point) * scale - weights
        if costs_ptr is not None:
            errors = tl.dot(errors, costs, input_precision=PRECISION)
        cost = tl.sum(errors * errors, 1, keep_dims=True)
        better = (cost < best_cost) | (number == 0)
        best_cost = tl.where(better, cost, best_cost)
        best_scale = tl.where(better, scale, best_scale)
        best_zero = tl.where(better, zero_point, best_zero)

    tl.store(scale_ptr + slot, best_scale, row < height)
    if ASYMMETRIC:
        tl.store(zero_point_ptr + slot, best_zero, row < height)
    best_scaled = tl.div_rn(weights, best_scale) + best_zero
    codes = nearest_code(best_scaled, lowest, largest, finest, relative, lookup_ptr)
    if PACKED:
        if FLOAT:
            nibbles = ordinal(tl.abs(codes), finest, relative) | tl.where(codes < 0, 8, 0)
        else:
            nibbles = codes.to(tl.int32) & 15
        low, high = tl.split(tl.reshape(nibbles, (ROWS, COLUMNS // 2, 2)))
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        octets = (low | (high << 4)).to(tl.uint8)
        tl.store(codes_ptr + slot * (SIZE // 2) + pair, octets, (row < height) & (pair < SIZE // 2))
    else:
        tl.store(codes_ptr + slot * SIZE + column, codes.to(tl.int8), real)
