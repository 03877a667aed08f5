"""The scales of 4-bit groups. With so few codes, it pays to clip a group's largest weights."""

import torch
from torch import Tensor

from distquant.quant.plan import WeightFormat

# The scales to try, as multiples of the one that maps a group's extreme to the last code.
_RATIOS = tuple(1.06 - 0.03 * step for step in range(12))
_VALUES = 1 << 18  # weights that a CPU searches together, so that they stay in its cache


def searched_scale(weight: Tensor, fmt: WeightFormat, power: Tensor | None) -> Tensor:
    """For each group, the float16 scale with the least squared error in the layer's output.

    `power` is each input channel's mean square. Without it, all channels count alike.
    """
    rows = max(1, _VALUES // weight.shape[1]) if weight.is_cpu else 1024
    return torch.cat([_search(chunk.float(), fmt, power) for chunk in weight.split(rows)])


def _search(weight: Tensor, fmt: WeightFormat, power: Tensor | None) -> Tensor:
    grouped = weight.unflatten(1, (-1, fmt.group_size))
    unclipped = torch.maximum(grouped.amax(2) / fmt.codes.largest, grouped.amin(2) / fmt.lowest)
    half = torch.finfo(torch.float16)
    scales = unclipped * unclipped.new_tensor(_RATIOS)[:, None, None]
    scales = scales.clamp(half.tiny * half.eps, half.max).half().float()
    errors = []
    for scale in scales[..., None]:
        error = fmt.codes.nearest(grouped / scale, fmt.lowest).mul_(scale).sub_(grouped).square_()
        errors.append((error if power is None else error.mul_(power.view(error.shape[1:]))).sum(2))
    best = scales.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return torch.where(unclipped == 0, 1.0, best)
