"""Rounding to nearest. A real value is `code * scale`, less `zero_point * scale` if there is one.

Scales are float32 and form a grid over an [out, in] matrix: [1, 1], [out, 1] or [out, groups].
A tile's scale is repeated for its rows, and a global scale is divided out already.
Zero points form the same grid. They are float32 too, and only some formats' are whole numbers.

A stack of experts has one more axis in front: of its matrices, of their scales and of their peaks.
A *peak* is a largest magnitude.
"""

from math import floor, log2

import torch
from torch import Tensor

from distquant.model.kernels import divide
from distquant.quant.formats import InputFormat, WeightFormat
from distquant.quant.numbers import NUMBERS, Number, power_of_two_below

_E4M3 = NUMBERS["fp8"]
_TINY = torch.finfo(torch.float32).tiny
_NEGLIGIBLE = 1e-30  # Under a smaller peak, a global scale would overflow or its quotients vanish.
_LEAST_TILE_PEAK = 1e-4  # DeepGEMM scales a tile as if its peak were at least this.
_LEAST_ROW_FACTOR = 8 / (448 * 512)  # vLLM takes no smaller factor for a row of W4A8's scales.


def absmax(tensor: Tensor, dim: int | tuple[int, ...] = (), keepdim: bool = False) -> Tensor:
    """Return the largest magnitude along `dim`, in float32. A NaN carries over."""
    # Two reductions are faster than `abs`, which makes a copy.
    return torch.maximum(tensor.amax(dim, keepdim), -tensor.amin(dim, keepdim)).float()


def scale_for(peak: Tensor, number: Number) -> Tensor:
    """Return the scale that maps `peak` to the number's largest code, or 1 where it is zero."""
    scale = divide(peak, number.largest).clamp(min=_TINY)
    return torch.where(peak == 0, 1.0, scale)


def static_scale(peak: Tensor, fmt: InputFormat) -> Tensor:
    """Return the calibrated scale for inputs up to `peak`, with the shape [..., 1]."""
    if fmt.scale == "e4m3":
        # Files hold the global scale, so this reciprocal is the same again when it is read back.
        return 1 / global_scale_for(peak)
    return scale_for(peak[..., None], fmt.codes)


def as_server_runs(by_expert: Tensor, fmt: InputFormat) -> Tensor:
    """Return the static input range or scale that a server would really use for each expert.

    In FP8 and FP4, a server runs all of a block's experts as one kernel, with their largest scale.
    """
    if fmt.codes.label == "float":
        return by_expert.max().expand_as(by_expert).clone()
    return by_expert


def global_scale_for(peak: Tensor, room: float = 1.0) -> Tensor:
    """Return NVFP4's global scale, [..., 1], which multiplies the groups' scales into E4M3's range.

    It leaves room for group scales that are `room` times the one that just fits `peak`.
    """
    scale = _E4M3.largest * NUMBERS["fp4"].largest / room / peak
    return torch.where(peak > _NEGLIGIBLE, scale, 1.0)[..., None]


def group_scale(
    peaks: Tensor, fmt: WeightFormat | InputFormat, global_scale: Tensor | None
) -> Tensor:
    """Return the scales of groups with these peaks, rounded to the format's type of scale.

    The rules for FP4 and MXFP8 are those of compressed-tensors.
    """
    if fmt.scale == "e8m0":
        # Adding a quarter to the mantissa before dropping it puts the peak between 3.5 and 7 for
        # FP4, and between 224 and 448 for FP8.
        raised = (peaks.view(torch.int32) + (1 << 21)).view(torch.float32)
        largest_power = 2 ** floor(log2(fmt.codes.largest))
        return (power_of_two_below(raised) / largest_power).clamp_(_TINY, 2.0**125)
    if fmt.scale == "e4m3":
        assert global_scale is not None
        scale = _E4M3.nearest(global_scale * divide(peaks, fmt.codes.largest))
        return scale.masked_fill_(scale == 0, 0.125).div_(global_scale)
    if fmt.scale == "power_of_two":
        # This takes the least power of two that clips nothing.
        scale = scale_for(peaks.clamp(min=_LEAST_TILE_PEAK), fmt.codes)
        below = power_of_two_below(scale)
        return torch.where(below < scale, 2 * below, below)
    return scale_for(peaks, fmt.codes)


def e4m3_by_row(scale: Tensor) -> Tensor:
    """Round the groups' scales, [..., rows, groups], to E4M3 numbers times a factor for each row.

    vLLM rounds them in this way as it loads W4A8. Its factor takes a row's largest scale to 56,
    since its kernel needs room for eight times that. Scales that are rounded here come through that
    step unchanged.
    """
    largest = _E4M3.largest / 8
    mantissa, exponent = divide(scale.amax(-1, keepdim=True), largest).frexp()
    # A factor of 7 bits times E4M3's 4 fits float16's 11.
    factor = torch.ldexp((mantissa * 2**7).round_(), exponent - 7).clamp_(min=_LEAST_ROW_FACTOR)
    return _E4M3.nearest((scale / factor).clamp_(_E4M3.finest_step, largest)).mul_(factor)


def weight_scale(weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None) -> Tensor:
    """Return the grid of symmetric scales that clip nothing of `weight`.

    Give `peak` if a scale for the whole matrix must cover other matrices too.
    """
    if fmt.per == "channel":
        return scale_for(absmax(weight, -1, keepdim=True), fmt.codes)
    if peak is None and (fmt.has_global_scale or not fmt.group_size):
        peak = absmax(weight, (-2, -1))

    if fmt.group_size:
        peaks = absmax(weight.unflatten(-1, (-1, fmt.group_size)), -1)
        if fmt.per == "block":
            bands = peaks.split(fmt.group_size, -2)
            peaks = torch.cat([band.amax(-2, keepdim=True).expand_as(band) for band in bands], -2)
        global_scale = None if peak is None else global_scale_for(peak)[..., None]
        scale = group_scale(peaks, fmt, global_scale)
        return _up_to_float16(scale) if fmt.scale_dtype == "float16" else scale

    assert peak is not None
    if fmt.torch_rule:
        return divide(peak[..., None, None], 127.5).clamp(min=torch.finfo(torch.float32).eps)
    return scale_for(peak[..., None, None], fmt.codes)


def encode(
    weight: Tensor, scale: Tensor, fmt: WeightFormat, zero_point: Tensor | None = None
) -> Tensor:
    """Return the code nearest to each weight, under the given scales and zero points."""
    grouped = weight.unflatten(-1, (scale.shape[-1], -1))
    # torch's own rule multiplies by the reciprocal, which rounds some ties the other way.
    scaled = grouped * (1 / scale[..., None]) if fmt.torch_rule else grouped / scale[..., None]
    if zero_point is not None:
        scaled.add_(zero_point[..., None])
    return fmt.codes.saturated(scaled, fmt.lowest).flatten(-2).to(fmt.codes.dtype)


def decode(codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Return the float32 values that the codes stand for."""
    values = codes.float().unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]
    if zero_point is not None:
        values -= (zero_point * scale)[..., None]
    return values.flatten(-2)


def unclipped_scales(
    weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the scales that clip nothing of `weight`, and any zero points."""
    if fmt.asymmetric:
        return _asymmetric_scales(weight, fmt)
    return weight_scale(weight, fmt, peak), None


def quantize(
    weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the nearest codes, with their scales and zero points."""
    scale, zero_point = unclipped_scales(weight, fmt, peak)
    return encode(weight, scale, fmt, zero_point), scale, zero_point


def round_weight(weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None) -> Tensor:
    """Quantize `weight` to nearest, and return the float32 values that its codes stand for."""
    return decode(*quantize(weight, fmt, peak))


def round_to(values: Tensor, scale: Tensor, number: Number) -> Tensor:
    """Return the nearest values that `number` can hold at this scale, in the type of `values`."""
    # Servers saturate an integer at its least code, which only a static scale lets a value reach.
    lowest = -number.largest - 1 if number.label == "int" else -number.largest
    return number.nearest(values.float() / scale, lowest).mul_(scale).to(values.dtype)


def round_input(inputs: Tensor, fmt: InputFormat, static: Tensor | None) -> Tensor:
    """Round `inputs`, [..., tokens, channels], as a server would before the matrix product.

    `static` is the calibrated scale, for a format that has one.
    """
    if fmt.per == "group":
        groups = inputs.unflatten(-1, (-1, fmt.group_size))
        global_scale = None if static is None else 1 / static[..., None, None]
        scale = group_scale(absmax(groups, -1, keepdim=True), fmt, global_scale)
        return round_to(groups, scale, fmt.codes).flatten(-2)

    if fmt.per == "token":
        peak = absmax(inputs, -1, keepdim=True).clamp(max=fmt.ceiling or torch.inf)
        return round_to(inputs, scale_for(peak, fmt.codes), fmt.codes)

    if fmt.per == "call":
        # Each sequence is one call.
        peak = absmax(inputs, (-2, -1), keepdim=True)
        if not fmt.codes.torch_rule:
            return round_to(inputs, scale_for(peak, fmt.codes), fmt.codes)
        # AMD's INT8 has 128 steps to the peak.
        step = (peak / 128).clamp(min=_TINY)
        return ((inputs / step).round_().clamp_(-128, 127) * step).to(inputs.dtype)

    assert static is not None
    return round_to(inputs, static[..., None], fmt.codes)


def _asymmetric_scales(weight: Tensor, fmt: WeightFormat) -> tuple[Tensor, Tensor]:
    """Return scales and zero points that spread the codes from each group's least to its greatest.

    The operations and their order are those of MediaPipe's converter, whose bytes must be matched.
    """
    grouped = weight.unflatten(-1, (-1, fmt.group_size or weight.shape[-1]))
    least = grouped.amin(-1).float()
    greatest = grouped.amax(-1).float()
    if fmt.whole_zero_points:
        # Some code must stand for zero, so the range must include it.
        least = least.clamp(max=0)
        greatest = greatest.clamp(min=0)
    scale = divide(greatest - least, fmt.codes.largest - fmt.lowest)
    scale = torch.where(scale < _TINY, 1.0, scale)
    if not fmt.whole_zero_points:
        return scale, fmt.lowest - least / scale
    if fmt.scale_dtype == "float16":
        scale = _up_to_float16(scale)
    return scale, (fmt.lowest - least / scale).round_()


def _up_to_float16(scale: Tensor) -> Tensor:
    """Round scales up to float16, since rounding down would clip the largest weight."""
    nearest = scale.half()
    next_up = nearest.nextafter(torch.full_like(nearest, torch.inf))
    return torch.where(nearest < scale, next_up, nearest).float()
