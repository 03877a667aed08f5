"""Rounding to nearest. A real value is `code * scale`, less `zero_point * scale` if there is one.

Scales are float32 and form a grid over an [out, in] matrix: [1, 1], [out, 1] or [out, groups].
A tile's scale is repeated for its rows, and a global scale is divided out already.
Zero points form the same grid. They are float32 too, and only some formats' are whole numbers.

A stack of experts has one more axis in front: of its matrices, of their scales and of their peaks.
"""

import torch
from torch import Tensor

from distquant.model.kernels import divide
from distquant.quant.formats import InputFormat, WeightFormat
from distquant.quant.numbers import NUMBERS, Number, power_of_two_below

_E4M3 = NUMBERS["fp8"]
_TINY = torch.finfo(torch.float32).tiny
_NEGLIGIBLE = 1e-30  # under a smaller peak, a global scale would overflow or its quotients vanish
_LEAST_TILE_PEAK = 1e-4  # DeepGEMM scales a tile as if its peak were at least this


def absmax(tensor: Tensor, dim: int | tuple[int, ...] = (), keepdim: bool = False) -> Tensor:
    """In float32. Two reductions are faster than `abs`, which makes a copy. NaN carries over."""
    return torch.maximum(tensor.amax(dim, keepdim), -tensor.amin(dim, keepdim)).float()


def scale_for(peak: Tensor, number: Number) -> Tensor:
    """The scale that maps `peak` to the largest code; 1 where all values are zero."""
    scale = divide(peak, number.largest).clamp(min=_TINY)
    return torch.where(peak == 0, 1.0, scale)


def static_scale(peak: Tensor, fmt: InputFormat) -> Tensor:
    """[..., 1]: the calibrated scale of inputs up to `peak`."""
    # Files hold the global scale, and its reciprocal is the same again when it is read back.
    return 1 / global_scale(peak) if fmt.scale == "e4m3" else scale_for(peak[..., None], fmt.codes)


def as_served(by_expert: Tensor, fmt: InputFormat) -> Tensor:
    """Static ranges or scales. In FP8 and FP4, servers run all experts as one kernel, with one."""
    return by_expert.max().expand_as(by_expert).clone() if fmt.codes.label == "float" else by_expert


def global_scale(peak: Tensor, room: float = 1.0) -> Tensor:
    """What multiplies NVFP4's group scales into E4M3's range, with `room` for larger ones."""
    scale = _E4M3.largest * NUMBERS["fp4"].largest / room / peak
    return torch.where(peak > _NEGLIGIBLE, scale, 1.0)[..., None]


def group_scale(peaks: Tensor, fmt: WeightFormat | InputFormat, outer: Tensor | None) -> Tensor:
    """From the groups' largest magnitudes, by compressed-tensors' rules for FP4. `outer` is the
    global scale, if the format has one."""
    if fmt.scale == "e8m0":  # the peak lands from 3.5 to 7
        raised = (peaks.view(torch.int32) + (1 << 21)).view(torch.float32)
        return (power_of_two_below(raised) / 4).clamp_(_TINY, 2.0**125)
    if fmt.scale == "e4m3":
        assert outer is not None
        scale = _E4M3.nearest(outer * divide(peaks, fmt.codes.largest))
        return scale.masked_fill_(scale == 0, 0.125).div_(outer)
    if fmt.scale == "power_of_two":  # the least one that clips nothing
        scale = scale_for(peaks.clamp(min=_LEAST_TILE_PEAK), fmt.codes)
        below = power_of_two_below(scale)
        return torch.where(below < scale, 2 * below, below)
    return scale_for(peaks, fmt.codes)


def weight_scale(weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None) -> Tensor:
    """`peak` is the largest magnitude under a scale that covers more than `weight` alone."""
    if fmt.per == "channel":
        return scale_for(absmax(weight, -1, keepdim=True), fmt.codes)
    if peak is None and (fmt.has_global_scale or not fmt.group_size):
        peak = absmax(weight, (-2, -1))
    if fmt.group_size:
        peaks = absmax(weight.unflatten(-1, (-1, fmt.group_size)), -1)
        if fmt.per == "block":
            tiles = peaks.split(fmt.group_size, -2)
            peaks = torch.cat([rows.amax(-2, True).expand_as(rows) for rows in tiles], -2)
        scale = group_scale(peaks, fmt, None if peak is None else global_scale(peak)[..., None])
        return _up_to_float16(scale) if fmt.scale_dtype == "float16" else scale
    assert peak is not None
    if fmt.torch_rule:
        return divide(peak[..., None, None], 127.5).clamp(min=torch.finfo(torch.float32).eps)
    return scale_for(peak[..., None, None], fmt.codes)


def encode(
    weight: Tensor, scale: Tensor, fmt: WeightFormat, zero_point: Tensor | None = None
) -> Tensor:
    grouped = weight.unflatten(-1, (scale.shape[-1], -1))
    # torch multiplies by the reciprocal, which rounds some ties apart.
    scaled = grouped * (1 / scale[..., None]) if fmt.torch_rule else grouped / scale[..., None]
    scaled = scaled if zero_point is None else scaled.add_(zero_point[..., None])
    return fmt.codes.saturated(scaled, fmt.lowest).flatten(-2).to(fmt.codes.dtype)


def scales_of(
    weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the scales that clip nothing, and any zero points."""
    if fmt.asymmetric:
        return _asymmetric_scale(weight, fmt)
    return weight_scale(weight, fmt, peak), None


def quantize(
    weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the nearest codes, with their scales and zero points."""
    scale, zero_point = scales_of(weight, fmt, peak)
    return encode(weight, scale, fmt, zero_point), scale, zero_point


def decode(codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    values = codes.float().unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]
    if zero_point is not None:
        values -= (zero_point * scale)[..., None]
    return values.flatten(-2)


def round_weight(weight: Tensor, fmt: WeightFormat, peak: Tensor | None = None) -> Tensor:
    """The float32 values that the codes stand for."""
    return decode(*quantize(weight, fmt, peak))


def round_to(values: Tensor, scale: Tensor, number: Number) -> Tensor:
    """The nearest values that `number` can hold at this scale, in the type of `values`."""
    # Servers saturate an integer at its least code, which only a static scale lets a value reach.
    lowest = -number.largest - (number.label == "int")
    return number.nearest(values.float() / scale, lowest).mul_(scale).to(values.dtype)


def round_input(inputs: Tensor, fmt: InputFormat, static: Tensor | None) -> Tensor:
    """Round [..., tokens, channels] as a server would before the matrix product."""
    if fmt.per == "group":
        groups = inputs.unflatten(-1, (-1, fmt.group_size))
        outer = None if static is None else 1 / static[..., None, None]
        scale = group_scale(absmax(groups, -1, True), fmt, outer)
        return round_to(groups, scale, fmt.codes).flatten(-2)
    if fmt.per == "token":
        peak = absmax(inputs, -1, True).clamp(max=fmt.ceiling or torch.inf)
        return round_to(inputs, scale_for(peak, fmt.codes), fmt.codes)
    if fmt.per == "call":  # one sequence a call
        peak = absmax(inputs, (-2, -1), True)
        if not fmt.codes.torch_rule:
            return round_to(inputs, scale_for(peak, fmt.codes), fmt.codes)
        # AMD's INT8 has 128 steps to the peak.
        step = (peak / 128).clamp(min=_TINY)
        return ((inputs / step).round_().clamp_(-128, 127) * step).to(inputs.dtype)
    assert static is not None
    return round_to(inputs, static[..., None], fmt.codes)


def _asymmetric_scale(weight: Tensor, fmt: WeightFormat) -> tuple[Tensor, Tensor]:
    """With its zero point. The operations and their order are those of MediaPipe's converter."""
    grouped = weight.unflatten(-1, (-1, fmt.group_size or weight.shape[-1]))
    least, greatest = grouped.amin(-1).float(), grouped.amax(-1).float()
    if fmt.whole_zero_points:  # a code must stand for zero
        least, greatest = least.clamp(max=0), greatest.clamp(min=0)
    scale = divide(greatest - least, fmt.codes.largest - fmt.lowest)
    scale = torch.where(scale < _TINY, 1.0, scale)
    if not fmt.whole_zero_points:
        return scale, fmt.lowest - least / scale
    scale = _up_to_float16(scale)
    return scale, (fmt.lowest - least / scale).round_()


def _up_to_float16(scale: Tensor) -> Tensor:
    """Round scales up to float16, since rounding down would clip the largest weight."""
    near = scale.half()
    return torch.where(near < scale, near.nextafter(torch.full_like(near, torch.inf)), near).float()
