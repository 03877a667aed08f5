"""GPTQ (Frantar et al., 2022, arXiv 2210.17323): each column of a matrix is rounded so as to
cancel the output error of the columns that were rounded before it.

Scales are fixed beforehand, so the order of the columns leaves no trace in the result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.model.kernels import linear
from distquant.quant.plan import WeightFormat

# Added to the diagonal of the inputs' correlations. If factorizing fails, the next is tried.
_DAMPINGS = (0.1, 1.0)
_QUIET = 0.01  # of the median channel's power: what a silent channel is taken to carry
_LOUDEST = 4.0  # a token counts as at most this many times the median one in its micro-batch
_STRIPS = 6  # the Hessian is summed in this many bands of rows, each up to its diagonal
_COLUMNS = 64  # columns that are rounded one by one between two matrix products


class Hessian:
    """Accumulates the sum of x x^T over one site's inputs. Only the lower triangle is computed."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self._sum = torch.zeros(channels, channels, device=device)

    def observe(self, inputs: Tensor, padding: Tensor | None) -> None:
        """`inputs` is [sequences, positions, channels]."""
        sizes = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        if padding is not None:
            sizes.masked_fill_(padding[..., None], torch.nan)
        # A few tokens, mostly first ones, are thousands of times the rest in some layers. At full
        # weight, every other token's accuracy would be traded for theirs.
        weights = (_LOUDEST * sizes.nanmedian() / sizes).clamp_(max=1).nan_to_num_(0.0)
        channels = (inputs * weights).flatten(0, 1).t().contiguous()
        height = -(-len(channels) // _STRIPS)
        for start in range(0, len(channels), height):
            end = start + height
            self._sum[start:end, :end] += linear(channels[start:end], channels[:end])

    def result(self) -> Tensor:
        lower = self._sum.tril_()
        return lower.add_(lower.tril(-1).t())


@dataclass(frozen=True)
class Feedback:
    """How a site's columns make up for each other's errors."""

    order: Tensor  # the columns, weakest input first. They are rounded from the last to the first.
    shares: Tensor  # [i, j], for j > i in that order: how much of j's error is added to i

    @classmethod
    def of(cls, hessian: Tensor, smoothing: Tensor | None = None) -> "Feedback":
        """`smoothing` divides the inputs that `hessian` saw.

        With H = R^T R, the output error of a row's errors e is |R e|^2. R is upper triangular, so
        column i can zero term i once all later columns are rounded.
        """
        power = hessian.diagonal()
        typical = torch.where(power > 0, power, torch.nan).nanmedian().nan_to_num(1.0)
        size = (power + _QUIET * typical).sqrt()
        smoothed = size if smoothing is None else size / smoothing
        order = smoothed.argsort(stable=True)
        size, smoothed = size[order], smoothed[order]
        # As correlations, a few huge channels neither set the damping nor exhaust float32. A dead
        # channel correlates with nothing, so it keeps its weights, rounded to nearest.
        correlations = hessian.index_select(0, order).gather(1, order.expand_as(hessian))
        correlations.div_(size).div_(size[:, None])
        for damping in _DAMPINGS:
            correlations.diagonal().fill_(1 + damping)
            factor, failed = torch.linalg.cholesky_ex(correlations, upper=True)
            if not failed and factor.diagonal().isfinite().all():
                factor *= smoothed
                return cls(order, factor.div_(factor.diagonal().clone()[:, None]))
        return cls(order, correlations.zero_())  # the inputs' squares overflowed: nearest rounding


def gptq_codes(
    weights: list[Tensor],
    scale: Tensor,
    zero_point: Tensor | None,
    fmt: WeightFormat,
    feedback: Feedback,
) -> list[Tensor]:
    """The codes of [out, in] matrices. Scales and zero points are [all their rows, groups]."""
    order, width = feedback.order, len(feedback.order)
    groups = (order // (width // scale.shape[1])).tolist()
    steps = scale.t().contiguous().unbind()
    zeros = None if zero_point is None else zero_point.t().contiguous().unbind()
    # [in, out], so that a column is contiguous. Once it is rounded, its error takes its place.
    columns = torch.cat([w.t().contiguous() for w in weights], 1).index_select(0, order).float()
    codes, number, lowest = torch.empty_like(columns, dtype=fmt.codes.dtype), fmt.codes, fmt.lowest
    for end in range(width, 0, -_COLUMNS):
        start = max(end - _COLUMNS, 0)
        shares, errors = feedback.shares[start:end], columns[start:end]
        targets = errors.clone()
        if end < width:
            targets += linear(shares[:, end:].contiguous(), columns[end:].t())
        for i in reversed(range(end - start)):
            target, group = targets[i], groups[start + i]
            target.addmv_(errors[i + 1 :].t(), shares[i, start + i + 1 : end]).div_(steps[group])
            number.nearest(target if zeros is None else target.add_(zeros[group]), lowest)
            errors[i].addcmul_(
                target if zeros is None else target - zeros[group], steps[group], value=-1
            )
        codes[start:end] = targets
    parts = codes.index_select(0, order.argsort()).split([len(weight) for weight in weights], 1)
    return [part.t().contiguous() for part in parts]
