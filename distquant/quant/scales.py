"""The search for the scales of 4-bit groups, among those that the format can store.

With so few codes, the scale that just fits a group's largest weight is seldom the best one.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from distquant.model.deferred import CPU_VALUES
from distquant.model.kernels import constant, divide
from distquant.quant.formats import WeightFormat
from distquant.quant.rounding import encode, group_scale

# INT4's scales to try, as multiples of the one that maps a group's extreme to the last code.
_RATIOS = tuple(1.06 - 0.03 * step for step in range(12))
# With zero points, each of these is tried under the two that best centre the group's range.
_ASYMMETRIC_RATIOS = tuple(1.02 - 0.04 * step for step in range(7))
# NVFP4's are this many E4M3 numbers in a row, from a little below that one. Larger scales often
# win, since FP4's last step is its widest, so the global scale leaves them room.
_E4M3_STEPS, _E4M3_START, GLOBAL_ROOM = 10, 0.85, 1.75
# Under MXFP4's, the peak lands from 3 to 6, or is clipped from twice that.
_E8M0_RATIOS = (7 / 6, 7 / 12)
_LARGEST_E4M3 = 0x7E
_TRUST = 0.85  # correlations count this much, and less where the sampled rows are few


def candidate_table(fmt: WeightFormat) -> tuple[tuple[float, int], ...]:
    """Return, for each candidate, a ratio to the scale that clips nothing, and a number of steps
    to go up from there: through E4M3's numbers, or else through the zero points."""
    if fmt.scale == "e8m0":
        return tuple((ratio, 0) for ratio in _E8M0_RATIOS)
    if fmt.scale == "e4m3":
        return tuple((_E4M3_START, step) for step in range(_E4M3_STEPS))
    power = 5 - fmt.codes.bits  # with fewer than 4 bits, the best scale clips far more
    if fmt.asymmetric:
        return tuple((ratio**power, step) for step in (0, 1) for ratio in _ASYMMETRIC_RATIOS)
    return tuple((ratio**power, 0) for ratio in _RATIOS)


def candidates(
    least: Tensor, greatest: Tensor, fmt: WeightFormat, outer: Tensor | None, signed: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Scales and any zero points, [candidates, ...], for groups with these extremes. `outer` is
    any global scale."""
    table = constant(candidate_table(fmt), least.device)
    ratios, steps = table.T.view(2, -1, *(1,) * least.dim())
    peaks = torch.maximum(greatest, -least)
    if fmt.scale == "e8m0":
        return group_scale(peaks * ratios, fmt, None), None
    if fmt.scale == "e4m3":
        assert outer is not None
        first = (peaks * divide(outer * ratios[0], fmt.codes.largest)).clamp_(2**-9, 448)
        octets = first.to(torch.float8_e4m3fn).view(torch.uint8) + steps.to(torch.uint8)
        return octets.clamp_(max=_LARGEST_E4M3).view(torch.float8_e4m3fn).float().div_(outer), None
    if fmt.asymmetric:
        least = least.clamp(max=0)
        greatest = greatest.clamp(min=0)
        unclipped = divide(greatest - least, fmt.codes.largest - fmt.lowest)
        scales = _as_float16(unclipped * ratios).masked_fill_(unclipped == 0, 1.0)
        centred = (-0.5 - (least + greatest) / (2 * scales)).floor_()
        return scales, (centred + steps).clamp_(fmt.lowest, fmt.codes.largest)
    # Integers have one more code below zero than above. A `signed` scale turns that side to the
    # group's extreme, as AutoRound's do (Cheng et al., 2023, arXiv 2309.05516).
    turned = (greatest > -least) & signed
    below = torch.where(turned, -greatest, least)
    above = torch.where(turned, -least, greatest)
    unclipped = torch.maximum(divide(above, fmt.codes.largest), divide(below, fmt.lowest))
    scales = _as_float16(unclipped * ratios)
    return torch.where(peaks == 0, 1.0, torch.where(turned, -scales, scales)), None


def _as_float16(scales: Tensor) -> Tensor:
    half = torch.finfo(torch.float16)
    return scales.clamp_(half.tiny * half.eps, half.max).half().float()


def group_costs(power: Tensor, rows: Tensor, fmt: WeightFormat) -> Tensor:
    """For each group of inputs, the matrix F for which weights' errors e cost |F e|^2.

    ModelOpt's local Hessian measures each group's covariance. Here the sampled `rows` give the
    correlations and `power` the channels' mean squares, so no other statistic has to be stored.
    """
    groups = rows.float().unflatten(-1, (-1, fmt.group_size)).movedim(-3, -1)
    groups = normalize(groups.nan_to_num(0.0, 0.0, 0.0), dim=-1)
    count = rows.any(-1).sum(-1).double()[..., None, None, None]  # a stack's are padded with zeros
    correlations = (groups @ groups.mT).mul_((_TRUST * count / (count + groups.shape[-2])).float())
    correlations.diagonal(dim1=-2, dim2=-1).fill_(1)
    sizes = (power / power.amax(-1, True)).sqrt().unflatten(-1, (-1, 1, fmt.group_size))
    return torch.linalg.cholesky_ex(correlations, upper=True).L * sizes


def searched_codes(
    weight: Tensor, fmt: WeightFormat, costs: Tensor | None, outer: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `quantize`, but each group gets the scale with the least squared error in the layer's
    output. Without the `costs` that `group_costs` gives, all channels count alike."""
    rows = max(1, CPU_VALUES // weight.shape[-1]) if weight.device.type == "cpu" else 1024
    outer = None if outer is None else outer[..., None]
    found = [_search(chunk.float(), fmt, costs, outer) for chunk in weight.split(rows, -2)]
    scale, *shifts = (torch.cat(own, -2) for own in zip(*found, strict=True))
    zero_point = shifts[0] if shifts else None
    return encode(weight, scale, fmt, zero_point), scale, zero_point


def _search(
    weight: Tensor, fmt: WeightFormat, costs: Tensor | None, outer: Tensor | None
) -> list[Tensor]:
    """The scales, and then any zero points."""
    # [..., groups, channels, rows], so that every operation runs along the rows.
    grouped = weight.mT.contiguous().unflatten(-2, (-1, fmt.group_size))
    (scales, zero_points), errors = candidates(grouped.amin(-2), grouped.amax(-2), fmt, outer), []
    for number, scale in enumerate(scales[..., None, :]):
        if zero_points is None:
            steps = fmt.codes.nearest(grouped / scale, fmt.lowest)
        else:
            zeros = zero_points[number, ..., None, :]
            steps = fmt.codes.nearest((grouped / scale).add_(zeros), fmt.lowest).sub_(zeros)
        error = steps.mul_(scale).sub_(grouped)
        errors.append((error if costs is None else costs @ error).square_().sum(-2))
    best = torch.stack(errors).min(0, keepdim=True).indices
    return [each.gather(0, best)[0].mT for each in (scales, zero_points) if each is not None]
