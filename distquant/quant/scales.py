"""The search for the scales of groups of 6 bits or fewer, among those that the format can store.

With so few codes, the scale that just fits a group's largest weight is seldom the best one.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from distquant.model.deferred import CPU_VALUES
from distquant.model.kernels import constant, divide
from distquant.quant.formats import WeightFormat
from distquant.quant.rounding import encode, group_scale

# INT4 tries these multiples of the scale that maps a group's extreme to the last code.
_RATIOS = tuple(1.06 - 0.03 * step for step in range(12))
# With zero points, each of these is tried under the two that best centre the group's range.
_ASYMMETRIC_RATIOS = tuple(1.02 - 0.04 * step for step in range(7))
# Both kinds of ratio are raised to these powers, by the codes' bits. With fewer bits the best scale
# clips far more, and with more bits a smaller change of scale moves as many codes.
_RATIO_POWERS = {2: 3, 3: 2, 4: 1, 5: 0.5, 6: 0.25}
# The groups of llama.cpp's types are small, so a scale that leaves some codes unused may happen to
# fit best. Their ratios go down from the first in twelve steps, whose size goes by the codes' bits.
_FIRST_GGML_RATIO = 1.11
_GGML_RATIO_STEPS = {3: 0.03, 4: 0.021, 5: 0.015, 6: 0.013}
# A minimum that is stored as it is may lie anywhere. So each of these ratios is tried with the
# range centred, and shifted by a fraction of a step to either side.
_MINIMUM_RATIOS = tuple(1.05 - 0.03 * step for step in range(5))
_MINIMUM_SHIFTS = (0.0, -0.26, 0.26)
# A table's last steps are its widest, so scales that leave its last code unused often win.
_TABLE_RATIOS = tuple(1.22 - 0.025 * step for step in range(14))
# A super scale leaves room for this multiple of the largest scale that clips nothing, by the
# scales' bits. With only 4 bits, the small scales need the steps more.
_SUPER_SCALE_ROOM = {4: 0.9, 6: 1.1, 8: 1.1}
# NVFP4 tries some E4M3 numbers in a row, starting a little below the scale that just fits.
_E4M3_STEPS = 10
_E4M3_START = 0.85
# Larger scales often win, since FP4's last step is its widest. The global scale leaves them room.
GLOBAL_ROOM = 1.75
# Under MXFP4's two scales, the peak lands between 3 and 6, or is clipped from twice that.
_E8M0_RATIOS = (7 / 6, 7 / 12)
_LARGEST_E4M3_BITS = 0x7E
_TRUST = 0.85  # Sampled correlations count this much, and less where the sampled rows are few.
_GPU_SEARCH_ROWS = 1024


class SuperScales(NamedTuple):
    """The units of the groups' scales and minimums, for a format with two levels of scales.

    For a matrix, each is [..., rows, packets].
    """

    scale: Tensor
    minimum: Tensor | None = None


def super_scales_for(weight: Tensor, fmt: WeightFormat) -> SuperScales | None:
    """Choose a matrix's super scales, if its format has any.

    They are fixed before any search, so that GPTQ may round a packet's groups far apart.
    """
    if fmt.scale_bits is None:
        return None
    groups = weight.unflatten(-1, (-1, fmt.group_size))
    least = groups.amin(-1).float().clamp_(max=0)
    greatest = groups.amax(-1).float()

    def unit_for(by_group: Tensor, divisor: float) -> Tensor:
        peaks = by_group.unflatten(-1, (weight.shape[-1] // fmt.packet_size, -1)).amax(-1)
        room = _SUPER_SCALE_ROOM[fmt.scale_bits or 0]
        return _as_float16(peaks * (room / divisor / largest_multiple(fmt)))

    if fmt.asymmetric:
        steps = fmt.codes.largest - fmt.lowest
        return SuperScales(unit_for(greatest - least, steps), unit_for(-least, 1))
    return SuperScales(unit_for(torch.maximum(greatest, -least), -fmt.lowest))


def largest_multiple(fmt: WeightFormat) -> int:
    """Return the most super scales that a group's scale can be. A symmetric one has a sign too."""
    assert fmt.scale_bits is not None
    return 2 ** (fmt.scale_bits if fmt.asymmetric else fmt.scale_bits - 1) - 1


def candidate_table(fmt: WeightFormat) -> tuple[tuple[float, float], ...]:
    """Describe each candidate scale of a format by a ratio and a number of steps.

    The ratio multiplies the scale that clips nothing. The steps then go up from there: through
    E4M3's numbers for NVFP4, and through the zero points or the minimums of an asymmetric format.
    """
    if fmt.scale == "e8m0":
        return tuple((ratio, 0) for ratio in _E8M0_RATIOS)
    if fmt.scale == "e4m3":
        return tuple((_E4M3_START, step) for step in range(_E4M3_STEPS))
    if fmt.codes.table:
        return tuple((ratio, 0) for ratio in _TABLE_RATIOS)
    power = _RATIO_POWERS[fmt.codes.bits]
    if fmt.asymmetric and fmt.has_ggml_scales:
        ratios = [ratio**power for ratio in _MINIMUM_RATIOS]
        return tuple((ratio, shift) for shift in _MINIMUM_SHIFTS for ratio in ratios)
    if fmt.has_ggml_scales:
        ratio_step = _GGML_RATIO_STEPS[fmt.codes.bits]
        return tuple((_FIRST_GGML_RATIO - ratio_step * step, 0) for step in range(12))
    if fmt.asymmetric:
        return tuple((ratio**power, step) for step in (0, 1) for ratio in _ASYMMETRIC_RATIOS)
    return tuple((ratio**power, 0) for ratio in _RATIOS)


def candidates(
    least: Tensor,
    greatest: Tensor,
    fmt: WeightFormat,
    global_scale: Tensor | None,
    signed: bool = False,
    super_scales: SuperScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the scales to try for groups with these extremes, and any zero points.

    Both have an axis of candidates in front. `signed` lets an integer format's scale be negative.
    Any `super_scales` have a value for each group.
    """
    table = constant(candidate_table(fmt), least.device)
    ones = (1,) * least.dim()
    ratios, steps = table.T.view(2, -1, *ones)
    peaks = torch.maximum(greatest, -least)

    if fmt.scale == "e8m0":
        return group_scale(peaks * ratios, fmt, None), None

    if fmt.scale == "e4m3":
        assert global_scale is not None
        first = (peaks * divide(global_scale * ratios[0], fmt.codes.largest)).clamp_(2**-9, 448)
        # Adding 1 to the bits of a positive float gives the next larger one.
        bits = first.to(torch.float8_e4m3fn).view(torch.uint8) + steps.to(torch.uint8)
        scales = bits.clamp_(max=_LARGEST_E4M3_BITS).view(torch.float8_e4m3fn).float()
        return scales.div_(global_scale), None

    if fmt.has_ggml_scales:
        return _ggml_candidates(least, greatest, fmt, ratios, steps, super_scales)

    if fmt.asymmetric:
        least = least.clamp(max=0)
        greatest = greatest.clamp(min=0)
        unclipped = divide(greatest - least, fmt.codes.largest - fmt.lowest)
        scales = _as_float16(unclipped * ratios).masked_fill_(unclipped == 0, 1.0)
        centred = (-0.5 - (least + greatest) / (2 * scales)).floor_()
        return scales, (centred + steps).clamp_(fmt.lowest, fmt.codes.largest)

    unclipped, negated = _symmetric_scale(
        least, greatest, fmt, signed and fmt.may_have_negative_scales
    )
    scales = _as_float16(unclipped * ratios)
    return torch.where(peaks == 0, 1.0, torch.where(negated, -scales, scales)), None


def _symmetric_scale(
    least: Tensor, greatest: Tensor, fmt: WeightFormat, signed: bool
) -> tuple[Tensor, Tensor]:
    """Return the size of the least scale that clips nothing, and whether it should be negative.

    Integers have one more code below zero than above. A negative scale turns that side to the
    group's extreme, as AutoRound's do (Cheng et al., 2023, arXiv 2309.05516).
    """
    negated = (greatest > -least) & signed
    below = torch.where(negated, -greatest, least)
    above = torch.where(negated, -least, greatest)
    return torch.maximum(divide(above, fmt.codes.largest), divide(below, fmt.lowest)), negated


def _ggml_candidates(
    least: Tensor,
    greatest: Tensor,
    fmt: WeightFormat,
    ratios: Tensor,
    shifts: Tensor,
    super_scales: SuperScales | None,
) -> tuple[Tensor, Tensor | None]:
    """Return `candidates` for one of llama.cpp's types, whose scales may always be negative."""

    def storable(sizes: Tensor, unit: Tensor | None, least_multiple: int) -> Tensor:
        if unit is None:
            return _as_float16(sizes)
        return (sizes / unit).round_().clamp_(least_multiple, largest_multiple(fmt)).mul_(unit)

    scale_unit, minimum_unit = super_scales or (None, None)
    if not fmt.asymmetric:
        unclipped, negated = _symmetric_scale(least, greatest, fmt, signed=True)
        scales = storable(unclipped * ratios, scale_unit, least_multiple=1)
        return torch.where(negated, -scales, scales), None

    # The least code stands for `depth` below zero, and can't stand for more than zero.
    least = least.clamp(max=0)
    steps = fmt.codes.largest - fmt.lowest
    scales = storable(divide(greatest - least, steps) * ratios, scale_unit, least_multiple=1)
    depth = scales * (shifts + steps / 2) - (least + greatest) * 0.5
    depth = storable(depth, minimum_unit, least_multiple=0)
    return scales, depth / scales + fmt.lowest


def _as_float16(scales: Tensor) -> Tensor:
    """Round to the nearest positive and finite float16 numbers, and return them in float32."""
    half = torch.finfo(torch.float16)
    return scales.clamp_(half.tiny * half.eps, half.max).half().float()


def group_costs(power: Tensor, rows: Tensor, fmt: WeightFormat) -> Tensor:
    """Return a matrix F for each group of inputs, such that the weights' errors e cost |F e|^2.

    F^T F is the group's covariance, as in ModelOpt's local Hessian. The sampled `rows` give its
    correlations and `power` the channels' mean squares, so no other statistic has to be stored.
    The result is [..., groups, group size, group size].
    """
    groups = rows.float().unflatten(-1, (-1, fmt.group_size)).movedim(-3, -1)
    groups = normalize(groups.nan_to_num(0.0, 0.0, 0.0), dim=-1)

    # The rows of a stack of experts are padded with zeros, which must not count.
    row_count = rows.any(-1).sum(-1).double()[..., None, None, None]
    trust = _TRUST * row_count / (row_count + groups.shape[-2])
    correlations = (groups @ groups.mT).mul_(trust.float())
    correlations.diagonal(dim1=-2, dim2=-1).fill_(1)

    sizes = (power / power.amax(-1, keepdim=True)).sqrt().unflatten(-1, (-1, 1, fmt.group_size))
    return torch.linalg.cholesky_ex(correlations, upper=True).L * sizes


def searched_codes(
    weight: Tensor,
    fmt: WeightFormat,
    costs: Tensor | None,
    global_scale: Tensor | None = None,
    super_scales: SuperScales | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the nearest codes, scales and zero points, with the best scale for each group.

    The best scale has the least squared error in the layer's output, by the `costs` that
    `group_costs` gives. Without them, all channels count alike.
    """
    chunk_rows = _GPU_SEARCH_ROWS
    if weight.device.type == "cpu":
        chunk_rows = max(1, CPU_VALUES // weight.shape[-1])
    if global_scale is not None:
        global_scale = global_scale[..., None]

    scales = []
    zero_points = []
    for start in range(0, weight.shape[-2], chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = weight[..., rows, :].float()
        units = _for_each_group(super_scales, rows, fmt) if super_scales else None
        chunk_scale, chunk_zero_point = _best_scales(chunk, fmt, costs, global_scale, units)
        scales.append(chunk_scale)
        if chunk_zero_point is not None:
            zero_points.append(chunk_zero_point)

    scale = torch.cat(scales, -2)
    zero_point = torch.cat(zero_points, -2) if zero_points else None
    return encode(weight, scale, fmt, zero_point), scale, zero_point


def _for_each_group(super_scales: SuperScales, rows: slice, fmt: WeightFormat) -> SuperScales:
    """Return some rows' super scales as [..., groups, rows], with a value for each group."""
    assert fmt.group_size is not None
    groups = fmt.packet_size // fmt.group_size
    units = [unit[..., rows, :].mT for unit in super_scales if unit is not None]
    return SuperScales(*(unit.repeat_interleave(groups, -2) for unit in units))


def _best_scales(
    weight: Tensor,
    fmt: WeightFormat,
    costs: Tensor | None,
    global_scale: Tensor | None,
    super_scales: SuperScales | None,
) -> tuple[Tensor, Tensor | None]:
    """Round some rows under every candidate, and return each group's best scale and zero point."""
    # As [..., groups, channels, rows], every operation runs along contiguous rows.
    grouped = weight.mT.contiguous().unflatten(-2, (-1, fmt.group_size))
    scales, zero_points = candidates(
        grouped.amin(-2), grouped.amax(-2), fmt, global_scale, super_scales=super_scales
    )

    errors = []
    for number, scale in enumerate(scales[..., None, :]):
        if zero_points is None:
            steps = fmt.codes.nearest(grouped / scale, fmt.lowest)
        else:
            zeros = zero_points[number, ..., None, :]
            steps = fmt.codes.nearest((grouped / scale).add_(zeros), fmt.lowest).sub_(zeros)
        error = steps.mul_(scale).sub_(grouped)
        if costs is not None:
            error = costs @ error
        errors.append(error.square_().sum(-2))

    best = torch.stack(errors).min(0, keepdim=True).indices
    best_zero_point = None if zero_points is None else zero_points.gather(0, best)[0].mT
    return scales.gather(0, best)[0].mT, best_zero_point
