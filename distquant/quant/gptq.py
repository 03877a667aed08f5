"""GPTQ (Frantar et al., 2022, arXiv 2210.17323): each column of a matrix is rounded so as to
cancel the output error of the columns that were rounded before it.

Given the gradients at the layer's output, rows make up for earlier rows' errors in the same way,
as in YAQA (Tseng et al., 2025, arXiv 2505.22988). Neither order leaves a trace in the result.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor

from distquant.model.kernels import linear
from distquant.quant.formats import WeightFormat
from distquant.quant.rounding import decode
from distquant.quant.scales import candidate_scales

# Added to the diagonal of the correlations. The more freedom rounding has, the more it would fit
# the calibration text, so searched groups and gradients get more.
_DAMPING, _SEARCH_DAMPING, _GRADIENT_DAMPING = 0.1, 0.4, 1.0
_LAST_DAMPING = 4.0  # if factorizing fails
# What a silent channel is taken to carry, as a share of the median channel's power.
_QUIET, _QUIET_GRADIENT = 0.01, 0.2
_LOUDEST = 4.0  # a token counts as at most this many times the median one in its micro-batch
_STRIPS = 6  # the Hessian is summed in this many bands of rows, each up to its diagonal
_COLUMNS = 64  # columns that are rounded one by one between two matrix products
_ROW_TURNS = 8  # rows are rounded in this many chunks


def capped(sizes: Tensor, most: float = _LOUDEST) -> Tensor:
    """Weights that hold tokens of these `sizes` to `most` times the median, and drop those of NaN.

    A few tokens, mostly first ones, are thousands of times the rest in some layers. At full
    weight, every other token's accuracy would be traded for theirs.
    """
    return (most * sizes.nanmedian() / sizes).clamp_(max=1).nan_to_num_(0.0)


class Hessian:
    """Accumulates the sum of x x^T over one site's inputs. Only the lower triangle is computed."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self._sum = torch.zeros(channels, channels, device=device)

    def observe(self, inputs: Tensor, padding: Tensor | None) -> None:
        """`inputs` is [sequences, positions, channels]."""
        sizes = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        if padding is not None:
            sizes.masked_fill_(padding[..., None], torch.nan)
        self.add((inputs * capped(sizes)).flatten(0, 1))

    def add(self, rows: Tensor) -> None:
        channels = rows.t().contiguous()
        height = -(-len(channels) // _STRIPS)
        for start in range(0, len(channels), height):
            end = start + height
            self._sum[start:end, :end] += linear(channels[start:end], channels[:end])

    def result(self) -> Tensor:
        lower = self._sum.tril_()
        return lower.add_(lower.tril(-1).t())


@dataclass(frozen=True)
class Feedback:
    """How a matrix's columns, or its rows, make up for each other's errors.

    With H = R^T R, the cost of the errors e is |R e|^2. R is upper triangular, so a stretch can
    zero its own terms once all later ones are rounded. Rounding goes from the last to the first.
    """

    order: Tensor  # weakest first
    stretches: list[slice]  # of that order
    # Within a stretch, R. To its right, how much of each later error is added to its weights.
    shares: Tensor

    @classmethod
    def of_inputs(
        cls, hessian: Tensor, smoothing: Tensor | None = None, group_size: int | None = None
    ) -> "Feedback":
        """`smoothing` divides the inputs that `hessian` saw. Groups whose scales are to be
        searched are kept together, as a stretch each."""
        size, width = _sizes(hessian, _QUIET), len(hessian)
        smoothed = size if smoothing is None else size / smoothing
        groups = smoothed.view(-1, group_size or width)
        starts = torch.arange(0, width, groups.shape[1], device=size.device)[:, None]
        order = groups.argsort(dim=1, stable=True) + starts
        order = order[groups.square().sum(1).argsort(stable=True)].flatten()
        edges = [*range(0, width, group_size or _COLUMNS), width]
        damping = _SEARCH_DAMPING if group_size else _DAMPING
        return cls._factorized(hessian, size, smoothed, order, edges, damping)

    @classmethod
    def of_gradients(cls, hessian: Tensor, power: Tensor) -> "Feedback":
        """`power` is each row's mean square, which its errors grow with."""
        size, count = _sizes(hessian, _QUIET_GRADIENT), len(hessian)
        # Rows in one chunk can't help each other, so the strongest rows' chunks are the smallest.
        edges = [count - ceil(count * (n / _ROW_TURNS) ** 2) for n in range(_ROW_TURNS, -1, -1)]
        order = (size * power.sqrt()).argsort(stable=True)
        return cls._factorized(hessian, size, size, order, edges, _GRADIENT_DAMPING)

    @classmethod
    def _factorized(
        cls,
        hessian: Tensor,
        size: Tensor,
        smoothed: Tensor,
        order: Tensor,
        edges: list[int],
        damping: float,
    ) -> "Feedback":
        stretches, size = [slice(*pair) for pair in pairwise(edges)], size[order]
        # As correlations, a few huge channels neither set the damping nor exhaust float32. A dead
        # channel correlates with nothing, so it keeps its weights, rounded to nearest.
        correlations = hessian.index_select(0, order).gather(1, order.expand_as(hessian))
        correlations.div_(size).div_(size[:, None])
        for added in (damping, _LAST_DAMPING):
            correlations.diagonal().fill_(1 + added)
            factor, failed = torch.linalg.cholesky_ex(correlations, upper=True)
            if failed or not factor.mul_(smoothed[order] / smoothed.median()).isfinite().all():
                continue
            for own in stretches:
                later = factor[own, own.stop :]
                later.copy_(torch.linalg.solve_triangular(factor[own, own], later, upper=True))
            return cls(order, stretches, factor)
        # The squares overflowed, and this gives nearest rounding.
        return cls(order, stretches, correlations.zero_().fill_diagonal_(1))

    def correction(self, own: slice, errors: Tensor) -> Tensor | float:
        """What a stretch adds to its weights. `errors` are in `order`, and later ones count."""
        if own.stop == len(errors) or own.start == own.stop:
            return 0.0
        return linear(self.shares[own, own.stop :].contiguous(), errors[own.stop :].t())


def _sizes(hessian: Tensor, quiet: float) -> Tensor:
    power = hessian.diagonal()
    typical = torch.where(power > 0, power, torch.nan).nanmedian().nan_to_num(1.0)
    return (power + quiet * typical).sqrt()


@dataclass(frozen=True)
class Grid:
    """What some rows are rounded to. Each tensor has a row for each of them."""

    fmt: WeightFormat
    scale: Tensor | None = None  # None: each group's is searched as its turn comes
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    signed: bool = False

    @classmethod
    def joined(cls, grids: list["Grid"], picks: list[Tensor]) -> "Grid":
        """For the picked rows of several matrices in one format."""

        def join(name: str) -> Tensor | None:
            parts = zip((getattr(grid, name) for grid in grids), picks, strict=True)
            own = [part[rows] for part, rows in parts if part is not None]
            return torch.cat(own) if own else None

        tensors = join("scale"), join("zero_point"), join("global_scale")
        return cls(grids[0].fmt, *tensors, grids[0].signed)


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in]
    grid: Grid
    rows: Feedback | None = None
    divisor: Tensor | None = None  # what smoothing divided its rows by, after gradients were seen


def gptq_codes(matrices: list[Matrix], columns: Feedback) -> list[tuple[Tensor, Tensor]]:
    """The codes and scales of matrices that share an input and a format."""
    turns = [_RowTurns(matrix) for matrix in matrices]
    for turn in reversed(range(len(turns[0].stretches))):
        picks = [each.picks(turn) for each in turns]
        if not any(sizes := [len(rows) for rows in picks]):
            continue
        grid = Grid.joined([matrix.grid for matrix in matrices], picks)
        rounded = _round_columns(torch.cat([each.targets(turn) for each in turns]), grid, columns)
        for each, codes, scale in zip(turns, *(t.split(sizes) for t in rounded), strict=True):
            each.take(turn, codes, scale)
    return [each.result() for each in turns]


class _RowTurns:
    """A matrix while its rows are rounded. With no gradients, they all go in one turn."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, weight, rows = matrix, matrix.weight, matrix.rows
        self._order = rows.order if rows else torch.arange(len(weight), device=weight.device)
        self.stretches = rows.stretches if rows else [slice(0, len(weight))]
        self._errors = torch.empty_like(weight if rows else weight[:0], dtype=torch.float32)
        self._done: list[tuple[Tensor, Tensor]] = []

    def picks(self, turn: int) -> Tensor:
        return self._order[self.stretches[turn]]

    def targets(self, turn: int) -> Tensor:
        targets = self._matrix.weight[self.picks(turn)].float()
        if rows := self._matrix.rows:
            targets += rows.correction(self.stretches[turn], self._errors) / self._divisor(turn)
        return targets

    def take(self, turn: int, codes: Tensor, scale: Tensor) -> None:
        self._done.insert(0, (codes, scale))
        if self._matrix.rows and len(codes):
            picks, zero_point = self.picks(turn), self._matrix.grid.zero_point
            values = decode(codes, scale, None if zero_point is None else zero_point[picks])
            errors = self._matrix.weight[picks] - values
            self._errors[self.stretches[turn]] = errors * self._divisor(turn)

    def result(self) -> tuple[Tensor, Tensor]:
        back = self._order.argsort()
        codes, scale = (torch.cat(parts)[back] for parts in zip(*self._done, strict=True))
        return codes, scale

    def _divisor(self, turn: int) -> Tensor | float:
        divisor = self._matrix.divisor
        return 1.0 if divisor is None else divisor[self.picks(turn), None]


def _round_columns(targets: Tensor, grid: Grid, feedback: Feedback) -> tuple[Tensor, Tensor]:
    # [in, out], so that a column is contiguous. Once it is rounded, its error takes its place.
    columns, fmt = targets.t().contiguous().index_select(0, feedback.order), grid.fmt
    codes, found = torch.empty_like(columns, dtype=fmt.codes.dtype), list[Tensor]()
    for own in reversed(feedback.stretches):
        wanted, factor = columns[own] + feedback.correction(own, columns), feedback.shares[own, own]
        if grid.scale is None:
            rounded, steps = _round_group(wanted, factor, grid)
            found.insert(0, steps)
            values = rounded * steps
        else:
            groups = feedback.order[own] // (len(columns) // grid.scale.shape[1])
            steps, zero_point = grid.scale.t()[groups], grid.zero_point
            zeros = 0.0 if zero_point is None else zero_point.t()[groups]
            rounded = _in_turn((wanted / steps).add_(zeros), factor, fmt, steps)
            values = (rounded - zeros).mul_(steps)
        codes[own] = rounded
        columns[own] -= values
    codes = codes.index_select(0, feedback.order.argsort()).t().contiguous()
    if grid.scale is not None:
        return codes, grid.scale
    return codes, torch.cat(found)[feedback.order[:: fmt.group_size].argsort()].t()


def _round_group(wanted: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Round one group's columns under every candidate scale, and keep each row's cheapest.

    A scale that is chosen beforehand suits weights which the feedback has moved since.
    """
    outer = None if grid.global_scale is None else grid.global_scale[:, 0]
    scales = candidate_scales(wanted.amin(0), wanted.amax(0), grid.fmt, outer, grid.signed)
    errors = (wanted[:, None] / scales).flatten(1)
    codes = _in_turn(errors, factor, grid.fmt).unflatten(1, scales.shape)
    costs = (factor @ errors).square_().sum(0).view_as(scales).mul_(scales.square())
    best = costs.min(0, keepdim=True).indices
    return codes.gather(1, best.expand(len(codes), 1, -1))[:, 0], scales.gather(0, best)


def _in_turn(
    scaled: Tensor, factor: Tensor, fmt: WeightFormat, steps: Tensor | None = None
) -> Tensor:
    """The codes of one stretch, [columns, rows]. It is given in codes' units, and left as their
    errors. `steps` are the sizes of those units, where they differ between columns."""
    codes, number, lowest = scaled.clone(), fmt.codes, fmt.lowest
    shares = (factor / factor.diagonal()[:, None]).triu_(1)
    for i in reversed(range(len(codes))):
        code, error, later = codes[i], scaled[i], scaled[i + 1 :].t()
        if steps is None:
            error.sub_(number.nearest(code.addmv_(later, shares[i, i + 1 :]), lowest))
        else:
            code.addcdiv_(later @ shares[i, i + 1 :], steps[i])
            error.sub_(number.nearest(code, lowest)).mul_(steps[i])
    return codes
