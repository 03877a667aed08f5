"""GPTQ (Frantar et al., 2022, arXiv 2210.17323): each column of a matrix is rounded so as to
cancel the output error of the columns that were rounded before it.

Given the gradients at the layer's output, rows make up for earlier rows' errors in the same way,
as in YAQA (Tseng et al., 2025, arXiv 2505.22988). Neither order leaves a trace in the result.

Every tensor may have an axis of experts in front. They then take each step together.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor

from distquant.model.deferred import Some
from distquant.model.kernels import linear
from distquant.quant.formats import WeightFormat
from distquant.quant.ranges import typical
from distquant.quant.rounding import decode
from distquant.quant.scales import candidates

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
    """Weights that hold tokens of these `sizes`, [..., n, 1], to `most` medians. NaN drops one.

    A few tokens, mostly first ones, are thousands of times the rest in some layers. At full
    weight, every other token's accuracy would be traded for theirs.
    """
    return (most * sizes.nanmedian(-2, True).values / sizes).clamp_(max=1).nan_to_num_(0.0)


class Hessian:
    """Accumulates the sum of x x^T over one site's inputs. Only the lower triangle is computed."""

    def __init__(self, channels: int, device: torch.device, experts: int = 0) -> None:
        self._sum = torch.zeros(*[experts] * bool(experts), channels, channels, device=device)

    def observe(self, inputs: Tensor, padding: Tensor | None, experts: Some = ...) -> None:
        """`inputs` is [tokens, channels], or that for each of some `experts`."""
        sizes = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        if padding is not None:
            sizes.masked_fill_(padding.view_as(sizes), torch.nan)
        self.add(inputs * capped(sizes), experts)

    def add(self, rows: Tensor, experts: Some = ...) -> None:
        channels, width = rows.mT.contiguous(), rows.shape[-1]
        height = -(-width // _STRIPS)
        for start in range(0, width, height):
            end = start + height
            strip = linear(channels[..., start:end, :], channels[..., :end, :])
            self._sum[experts, start:end, :end] += strip

    def result(self) -> Tensor:
        lower = self._sum.tril_()
        return lower.add_(lower.tril(-1).mT)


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
        size, width = _sizes(hessian, _QUIET), hessian.shape[-1]
        smoothed = size if smoothing is None else size / smoothing
        groups = smoothed.unflatten(-1, (-1, group_size or width))
        starts = torch.arange(0, width, groups.shape[-1], device=size.device)[:, None]
        order = groups.argsort(stable=True) + starts
        order = _rows(order, groups.square().sum(-1).argsort(stable=True)).flatten(-2)
        edges = [*range(0, width, group_size or _COLUMNS), width]
        damping = _SEARCH_DAMPING if group_size else _DAMPING
        return cls._factorized(hessian, size, smoothed, order, edges, damping)

    @classmethod
    def of_gradients(cls, hessian: Tensor, power: Tensor) -> "Feedback":
        """`power` is each row's mean square, which its errors grow with."""
        size, count = _sizes(hessian, _QUIET_GRADIENT), hessian.shape[-1]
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
        stretches, size = [slice(*pair) for pair in pairwise(edges)], size.gather(-1, order)
        # As correlations, a few huge channels neither set the damping nor exhaust float32. A dead
        # channel correlates with nothing, so it keeps its weights, rounded to nearest.
        correlations = _rows(hessian, order).gather(-1, order[..., None, :].expand_as(hessian))
        correlations.div_(size[..., None, :]).div_(size[..., None])
        scales = smoothed.gather(-1, order) / smoothed.median(-1, True).values
        for added in (damping, _LAST_DAMPING):
            correlations.diagonal(0, -2, -1).fill_(1 + added)
            factor, failed = torch.linalg.cholesky_ex(correlations, upper=True)
            sound = (failed == 0) & factor.mul_(scales[..., None, :]).isfinite().all(-1).all(-1)
            if hessian.dim() == 3 or sound:  # to know whether an expert failed, we would wait
                break
        # Where the squares overflowed, the identity gives nearest rounding.
        factor.masked_fill_(~sound[..., None, None], 0).diagonal(0, -2, -1).add_(~sound[..., None])
        for own in stretches:
            later = factor[..., own, own.stop :]
            later.copy_(torch.linalg.solve_triangular(factor[..., own, own], later, upper=True))
        return cls(order, stretches, factor)

    def correction(self, own: slice, errors: Tensor) -> Tensor | float:
        """What a stretch adds to its weights. `errors` are in `order`, and later ones count."""
        if own.stop == errors.shape[-2] or own.start == own.stop:
            return 0.0
        later = slice(own.stop, None)
        return linear(self.shares[..., own, later].contiguous(), errors[..., later, :].mT)


def _sizes(hessian: Tensor, quiet: float) -> Tensor:
    power = hessian.diagonal(0, -2, -1)
    return (power + quiet * typical(power, power > 0)).sqrt()


def _rows(tensor: Tensor, picks: Tensor) -> Tensor:
    """Some rows of a matrix; or of each expert's, who may have picks of their own."""
    if picks.dim() == 1:
        return tensor.index_select(-2, picks)
    return tensor[torch.arange(len(picks), device=picks.device)[:, None], picks]


@dataclass(frozen=True)
class Grid:
    """What some rows are rounded to. Each tensor has a row for each of them."""

    fmt: WeightFormat
    scale: Tensor | None = None  # None: each group's is searched as its turn comes
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    signed: bool = False

    @classmethod
    def joined(cls, grids: list["Grid"], picks: list[Tensor], axis: int) -> "Grid":
        """For the picked rows of several matrices in one format, all along one `axis`."""

        def join(name: str) -> Tensor | None:
            parts = zip((getattr(grid, name) for grid in grids), picks, strict=True)
            own = [_rows(part, rows).flatten(axis, -2) for part, rows in parts if part is not None]
            return torch.cat(own, axis) if own else None

        tensors = join("scale"), join("zero_point"), join("global_scale")
        return cls(grids[0].fmt, *tensors, grids[0].signed)


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in]
    grid: Grid
    rows: Feedback | None = None
    divisor: Tensor | None = None  # what smoothing divided its rows by, after gradients were seen


def gptq_codes(matrices: list[Matrix], columns: Feedback) -> list[list[Tensor]]:
    """The codes, scales and any zero points of matrices that share an input and a format."""
    turns = [_RowTurns(matrix) for matrix in matrices]
    axis = columns.order.dim() - 1  # to GPTQ, experts that share their input are just more rows
    for turn in reversed(range(len(turns[0].stretches))):
        picks = [each.picks(turn) for each in turns]
        if not any(rows.numel() for rows in picks):
            continue
        grid = Grid.joined([matrix.grid for matrix in matrices], picks, axis)
        targets = [each.targets(turn) for each in turns]
        shapes = [own.shape[axis:-1] for own in targets]
        rows = torch.cat([own.flatten(axis, -2) for own in targets], axis)
        del targets
        sizes = [shape.numel() for shape in shapes]
        rounded = (t.split(sizes, axis) for t in _round_columns(rows, grid, columns))
        for each, shape, *parts in zip(turns, shapes, *rounded, strict=True):
            each.take(turn, [part.unflatten(axis, shape) for part in parts])
    return [each.result() for each in turns]


class _RowTurns:
    """A matrix while its rows are rounded. With no gradients, they all go in one turn."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, weight, rows = matrix, matrix.weight, matrix.rows
        self._order = rows.order if rows else torch.arange(weight.shape[-2], device=weight.device)
        self.stretches = rows.stretches if rows else [slice(0, weight.shape[-2])]
        self._errors = torch.empty_like(weight if rows else weight[:0], dtype=torch.float32)
        self._done: list[list[Tensor]] = []

    def picks(self, turn: int) -> Tensor:
        return self._order[..., self.stretches[turn]]

    def targets(self, turn: int) -> Tensor:
        targets = _rows(self._matrix.weight, self.picks(turn)).float()
        if rows := self._matrix.rows:
            targets += rows.correction(self.stretches[turn], self._errors) / self._divisor(turn)
        return targets

    def take(self, turn: int, rounded: list[Tensor]) -> None:
        self._done.insert(0, rounded)
        if self._matrix.rows and rounded[0].numel():
            errors = _rows(self._matrix.weight, self.picks(turn)) - decode(*rounded)
            self._errors[..., self.stretches[turn], :] = errors * self._divisor(turn)

    def result(self) -> list[Tensor]:
        back = self._order.argsort()
        return [_rows(torch.cat(own, -2), back) for own in zip(*self._done, strict=True)]

    def _divisor(self, turn: int) -> Tensor | float:
        divisor = self._matrix.divisor
        return 1.0 if divisor is None else _rows(divisor[..., None], self.picks(turn))


def _round_columns(targets: Tensor, grid: Grid, feedback: Feedback) -> list[Tensor]:
    # [in, out], so that a column is contiguous. Once it is rounded, its error takes its place.
    columns, fmt, order = _rows(targets.mT.contiguous(), feedback.order), grid.fmt, feedback.order
    codes, found = torch.empty_like(columns, dtype=fmt.codes.dtype), list[list[Tensor]]()
    given = [each for each in (grid.scale, grid.zero_point) if each is not None]
    for own in reversed(feedback.stretches):
        wanted = columns[..., own, :] + feedback.correction(own, columns)
        factor = feedback.shares[..., own, own]
        if given:
            groups = order[..., own] // (order.shape[-1] // given[0].shape[-1])
            steps, *zeros = (_rows(each.mT, groups) for each in given)
            rounded = _in_turn(sum(zeros, wanted / steps), factor, fmt, steps)
        else:
            rounded, steps, *zeros = _round_group(wanted, factor, grid)
            found.insert(0, [steps, *zeros])
        codes[..., own, :] = rounded
        columns[..., own, :] -= (rounded - zeros[0] if zeros else rounded) * steps
    back = order[..., :: fmt.group_size].argsort()
    grids = given or [_rows(torch.cat(own, -2), back).mT for own in zip(*found, strict=True)]
    return [_rows(codes, order.argsort()).mT.contiguous(), *grids]


def _round_group(wanted: Tensor, factor: Tensor, grid: Grid) -> list[Tensor]:
    """Round one group's columns under every candidate scale, and keep each row's cheapest.

    A scale that is chosen beforehand suits weights which the feedback has moved since.
    """
    outer = None if grid.global_scale is None else grid.global_scale[..., 0]
    tried = candidates(wanted.amin(-2), wanted.amax(-2), grid.fmt, outer, grid.signed)
    scales, *zeros = (each.movedim(0, -2) for each in tried if each is not None)
    errors = wanted[..., None, :] / scales[..., None, :, :]
    errors = (errors.add_(zeros[0][..., None, :, :]) if zeros else errors).flatten(-2)
    codes = _in_turn(errors, factor, grid.fmt).unflatten(-1, scales.shape[-2:])
    costs = (factor @ errors).square_().sum(-2).view(scales.shape).mul_(scales.square())
    best = costs.min(-2, keepdim=True).indices
    chosen = codes.gather(-2, best[..., None, :].expand(*codes.shape[:-2], 1, -1))
    return [chosen[..., 0, :], *(each.gather(-2, best) for each in (scales, *zeros))]


def _in_turn(
    scaled: Tensor, factor: Tensor, fmt: WeightFormat, steps: Tensor | None = None
) -> Tensor:
    """The codes of one stretch, [columns, rows]. It is given in codes' units, and left as their
    errors. `steps` are the sizes of those units, where they differ between columns."""
    codes, number, lowest = scaled.clone(), fmt.codes, fmt.lowest
    shares = (factor / factor.diagonal(0, -2, -1)[..., None]).triu_(1)
    for i in reversed(range(codes.shape[-2])):
        code, error = codes.select(-2, i), scaled.select(-2, i)
        later, share = scaled[..., i + 1 :, :], shares[..., i, i + 1 :]
        pushed = later.t() @ share if later.dim() == 2 else (share[:, None] @ later)[:, 0]
        if steps is None:
            error.sub_(number.nearest(code.add_(pushed), lowest))
        else:
            code.addcdiv_(pushed, step := steps.select(-2, i))
            error.sub_(number.nearest(code, lowest)).mul_(step)
    return codes
