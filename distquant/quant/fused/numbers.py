"""Number formats and candidate scales, inside a kernel.

A format arrives as data: its limits, its spacing or its table of codes, and its candidates.
So a new number needs no new kernel. Nothing here uses an 8-bit float type, which an A100 lacks.
Divisions are by `div_rn`: a GPU's plain `/` is approximate, and would round ties otherwise.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from distquant.model.kernels import constant
from distquant.quant.formats import WeightFormat
from distquant.quant.numbers import half_step_lookup
from distquant.quant.scales import candidate_table, largest_multiple


def format_arguments(fmt: WeightFormat, device: torch.device) -> dict[str, Any]:
    """Return what a kernel is told of a format."""
    number = fmt.codes
    return {
        "lowest": float(fmt.lowest),
        "largest": float(number.largest),
        "finest": number.finest_step,
        "relative": 0.0 if number.mantissa_bits is None else 2.0**-number.mantissa_bits,
        "lookup_ptr": constant(half_step_lookup(number.table), device) if number.table else None,
        "most_units": float(largest_multiple(fmt)) if fmt.scale_bits else 0.0,
        "SCALE": "super" if fmt.scale_bits else fmt.scale,
        "ASYMMETRIC": fmt.asymmetric,
    }


def table_on(fmt: WeightFormat, device: torch.device) -> torch.Tensor:
    """Return `candidate_table` as float32 [candidates, 2]."""
    return constant(candidate_table(fmt), device)


@triton.jit
def power_of_two_below(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def nearest(
    values: tl.tensor, lowest: tl.tensor, largest: tl.tensor, finest: tl.tensor, relative: tl.tensor
) -> tl.tensor:
    """Round scaled values to the nearest codes from `lowest` to `largest`, with ties to even.

    Codes step by `relative` times the power of two below them, and by `finest` at least. Adding and
    subtracting a number whose last float32 bit is worth that step rounds to it.
    """
    values = tl.minimum(tl.maximum(values, lowest), largest)
    shift = tl.maximum(power_of_two_below(values) * relative, finest) * (1.5 * 2**23)
    return (values + shift) - shift


@triton.jit
def nearest_code(
    values: tl.tensor,
    lowest: tl.tensor,
    largest: tl.tensor,
    finest: tl.tensor,
    relative: tl.tensor,
    lookup_ptr: tl.tensor,
) -> tl.tensor:
    """Round as `nearest` does, or through a number's `half_step_lookup` if it has a table."""
    if lookup_ptr is not None:
        half_steps = (tl.minimum(tl.maximum(values, lowest), largest) - lowest) * 2
        codes = tl.load(lookup_ptr + half_steps.to(tl.int32))
    else:
        codes = nearest(values, lowest, largest, finest, relative)
    return codes


@triton.jit
def ordinal(magnitudes: tl.tensor, finest: tl.tensor, relative: tl.tensor) -> tl.tensor:
    """Count a float format's codes up from zero. The result is a code's bits, without its sign."""
    step = tl.maximum(power_of_two_below(magnitudes) * relative, finest)
    doublings = (step / finest * 1.5).to(tl.int32, bitcast=True) >> 23
    per_doubling = tl.cast(1 / relative + 0.5, tl.int32)
    return (doublings - 127) * per_doubling + tl.div_rn(magnitudes, step).to(tl.int32)


@triton.jit
def candidate(
    least: tl.tensor,
    greatest: tl.tensor,
    ratio: tl.tensor,
    steps: tl.tensor,
    global_scale: tl.tensor,
    scale_unit: tl.tensor,
    minimum_unit: tl.tensor,
    most_units: tl.tensor,
    lowest: tl.tensor,
    largest: tl.tensor,
    SCALE: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    SIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a scale and a zero point, exactly as `scales.candidates` does."""
    peak = tl.maximum(greatest, -least)
    if SCALE == "e8m0":
        peak_bits = (peak * ratio).to(tl.int32, bitcast=True)
        raised = (peak_bits + (1 << 21)).to(tl.float32, bitcast=True)
        scale = tl.minimum(tl.maximum(power_of_two_below(raised) * 0.25, 2.0**-126), 2.0**125)
        zero_point = tl.zeros_like(scale)
    elif SCALE == "e4m3":
        first = nearest(
            peak * tl.div_rn(global_scale * ratio, largest), 2.0**-9, 448.0, 2.0**-9, 0.125
        )
        scale = tl.div_rn(_e4m3_steps_up(first, steps), global_scale)
        zero_point = tl.zeros_like(scale)
    elif SCALE == "float16" or SCALE == "super":
        if ASYMMETRIC:
            least = tl.minimum(least, 0.0)
            unclipped = tl.div_rn(greatest - least, largest - lowest)
            scale = _storable(unclipped * ratio, scale_unit, 1.0, most_units, SCALE)
            depth = scale * (steps + (largest - lowest) * 0.5) - (least + greatest) * 0.5
            depth = _storable(depth, minimum_unit, 0.0, most_units, SCALE)
            zero_point = tl.div_rn(depth, scale) + lowest
        else:
            unclipped, negated = _symmetric_scale(least, greatest, lowest, largest, True)
            scale = _storable(unclipped * ratio, scale_unit, 1.0, most_units, SCALE)
            scale = tl.where(negated, -scale, scale)
            zero_point = tl.zeros_like(scale)
    elif ASYMMETRIC:
        least = tl.minimum(least, 0.0)
        greatest = tl.maximum(greatest, 0.0)
        unclipped = tl.div_rn(greatest - least, largest - lowest)
        scale = tl.where(unclipped == 0, 1.0, _as_float16(unclipped * ratio))
        centred = tl.floor(-0.5 - tl.div_rn(least + greatest, 2 * scale))
        zero_point = tl.minimum(tl.maximum(centred + steps, lowest), largest)
    else:
        unclipped, negated = _symmetric_scale(least, greatest, lowest, largest, SIGNED)
        scale = _as_float16(unclipped * ratio)
        scale = tl.where(peak == 0, 1.0, tl.where(negated, -scale, scale))
        zero_point = tl.zeros_like(scale)
    return scale, zero_point


@triton.jit
def _symmetric_scale(
    least: tl.tensor,
    greatest: tl.tensor,
    lowest: tl.tensor,
    largest: tl.tensor,
    SIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    negated = (greatest > -least) & SIGNED
    below = tl.where(negated, -greatest, least)
    above = tl.where(negated, -least, greatest)
    return tl.maximum(tl.div_rn(above, largest), tl.div_rn(below, lowest)), negated


@triton.jit
def _storable(
    sizes: tl.tensor,
    unit: tl.tensor,
    fewest_units: tl.tensor,
    most_units: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Round scales or minimums to whole multiples of a super scale, or else to float16."""
    if SCALE == "super":
        stored = nearest(tl.div_rn(sizes, unit), fewest_units, most_units, 1.0, 0.0) * unit
    else:
        stored = _as_float16(sizes)
    return stored


@triton.jit
def _as_float16(scales: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(scales, 2.0**-24), 65504.0).to(tl.float16).to(tl.float32)


@triton.jit
def _e4m3_steps_up(first: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Return the E4M3 number that is `steps` above `first`, without using an 8-bit float type.

    E4M3 is evenly spaced below 2**-6, where its bits reach 8. From there on, they are float32's
    exponent less 120, and its first three bits of mantissa.
    """
    normal = (first.to(tl.int32, bitcast=True) >> 20) - (120 << 3)
    bits = tl.where(first < 2.0**-6, (first * 2.0**9).to(tl.int32), normal)
    bits = tl.minimum(bits + steps.to(tl.int32), 0x7E)
    value = ((bits + (120 << 3)) << 20).to(tl.float32, bitcast=True)
    return tl.where(bits < 8, bits.to(tl.float32) * 2.0**-9, value)
