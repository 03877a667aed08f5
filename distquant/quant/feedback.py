"""From a Hessian to the order in which GPTQ rounds, and to how errors are passed on.

With H = R^T R, the cost of the errors e is |R e|^2. R is upper triangular, so a stretch of columns
or a chunk of rows can zero its own terms once all later ones are rounded. Rounding therefore goes
from the last to the first, and the strongest channels come last.

A Hessian is [n, n], or has an axis of experts in front. What is made of it always has that axis,
with a length of 1 if all experts share it.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.quant.ranges import typical

# Added to the diagonal of the correlations. The more freedom rounding has, the more it would fit
# the calibration text, so searched groups and gradients get more.
_DAMPING, _SEARCH_DAMPING, _GRADIENT_DAMPING = 0.1, 0.4, 1.0
# What a silent channel is taken to carry, as a share of the median channel's power.
_QUIET, _QUIET_GRADIENT = 0.01, 0.2

STRETCH_COLUMNS = 64  # unless scales are searched, which makes each group a stretch
_CPU_PANEL_COLUMNS, GPU_PANEL_COLUMNS = 64, 128
_ROW_CHUNKS = 8


@dataclass(frozen=True)
class ColumnFeedback:
    """How a matrix's columns make up for each other's errors.

    A *stretch* of columns is rounded one by one. A *panel* is a few stretches, which take the
    errors of all later panels in one matrix product. Columns of zeros fill the first panel.
    """

    order: Tensor  # [experts, columns], the weakest first
    # [experts, padded, padded]: to the right of a stretch, how much of each later error it takes.
    shares: Tensor
    # [experts, stretches, n, n], as `stretch.round_stretch` takes them.
    within: Tensor
    panel: int  # its number of columns

    @classmethod
    def of(
        cls, hessian: Tensor, smoothing: Tensor | None = None, group_size: int | None = None
    ) -> "ColumnFeedback":
        """`smoothing` divides the inputs that `hessian` saw. Give `group_size` if scales are to be
        searched: each group's columns then stay together."""
        hessian = hessian.view(-1, *hessian.shape[-2:])
        size = _sizes(hessian, _QUIET)
        smoothed = size if smoothing is None else size / smoothing
        order = _column_order(smoothed, group_size or hessian.shape[-1])
        scales = smoothed / smoothed.median(-1, True).values
        damping = _SEARCH_DAMPING if group_size else _DAMPING
        stretch = group_size or STRETCH_COLUMNS
        panel = panel_columns(stretch, hessian.device)
        factor = _padded(_factor(hessian, size, scales, order, damping), panel)
        blocks = diagonal_blocks(factor, stretch)
        diagonals = blocks.diagonal(0, -2, -1)
        identity = torch.ones_like(diagonals).diag_embed()
        inverses = torch.linalg.solve_triangular(blocks, identity, upper=True)
        shares = (inverses @ factor.unflatten(1, (-1, stretch))).flatten(1, 2)
        within = (-inverses * diagonals[..., None, :]).triu_(1) + diagonals.diag_embed()
        return cls(order, shares, within.contiguous(), panel)


@dataclass(frozen=True)
class RowFeedback:
    """How a matrix's rows make up for each other's errors.

    The rows of a *chunk* are rounded together. Chunks differ in size, but are all made of *tiles*
    of one size, so that they can share a batched product. Rows of zeros in front fill the tiles.
    """

    order: Tensor  # [experts, rows], the weakest first
    # [experts, padded, padded]: to the right of a chunk, how much of each later error it takes.
    shares: Tensor
    edges: tuple[int, ...]  # of the chunks, in tiles

    @classmethod
    def of(cls, hessian: Tensor, power: Tensor, divisor: Tensor | None = None) -> "RowFeedback":
        """`hessian` is of the gradients at the matrix's output. `power` is each row's mean square,
        which its errors grow with. `divisor` is what smoothing has divided the rows by since."""
        hessian = hessian.view(-1, *hessian.shape[-2:])
        size = _sizes(hessian, _QUIET_GRADIENT)
        order = (size * power.sqrt()).argsort(stable=True)
        scales = size / size.median(-1, True).values
        if divisor is not None:
            scales = scales * divisor
        edges = chunk_edges(hessian.shape[-1])
        factor = _padded(_factor(hessian, size, scales, order, _GRADIENT_DAMPING), edges[-1])
        height = factor.shape[-1] // edges[-1]
        for first, last in pairwise(edges[:-1]):
            chunk = slice(first * height, last * height)
            later = factor[:, chunk, chunk.stop :]
            later.copy_(torch.linalg.solve_triangular(factor[:, chunk, chunk], later, upper=True))
        return cls(order, factor, edges)


def chunk_edges(rows: int) -> tuple[int, ...]:
    """Rows in one chunk can't help each other, so the strongest rows' chunks are the smallest:
    1, 3, 5 and so on of 64 tiles."""
    tiles = min(rows, _ROW_CHUNKS**2)
    edges = {tiles - ceil(tiles * (n / _ROW_CHUNKS) ** 2) for n in range(_ROW_CHUNKS + 1)}
    return tuple(sorted(edges))


def panel_columns(stretch: int, device: torch.device) -> int:
    """Wide panels save launches. Narrow ones let the chunks of rows follow each other sooner."""
    wanted = _CPU_PANEL_COLUMNS if device.type == "cpu" else GPU_PANEL_COLUMNS
    return stretch * max(1, wanted // stretch)


def picked_rows(stack: Tensor, picks: Tensor) -> Tensor:
    """Return some rows of each expert's matrix. `picks` is [experts, n], or [1, n] for all."""
    if len(picks) == 1:
        return stack.index_select(1, picks[0])
    return stack[torch.arange(len(picks), device=picks.device)[:, None], picks]


def diagonal_blocks(stack: Tensor, size: int) -> Tensor:
    """Return a view of [experts, blocks, size, size]."""
    tiled = stack.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return tiled.diagonal(0, 1, 3).movedim(-1, 1)


def _sizes(hessian: Tensor, quiet: float) -> Tensor:
    power = hessian.diagonal(0, -2, -1)
    return (power + quiet * typical(power, power > 0)).sqrt()


def _column_order(sizes: Tensor, group_size: int) -> Tensor:
    """Sort the groups by strength, and the columns within each."""
    groups = sizes.unflatten(-1, (-1, group_size))
    starts = torch.arange(0, sizes.shape[-1], group_size, device=sizes.device)
    order = groups.argsort(stable=True) + starts[:, None]
    return picked_rows(order, groups.square().sum(-1).argsort(stable=True)).flatten(1)


def _factor(hessian: Tensor, size: Tensor, scales: Tensor, order: Tensor, damping: float) -> Tensor:
    """Return R for the channels in `order`, if they had the sizes `scales`."""
    # As correlations, a few huge channels neither set the damping nor exhaust float32. A dead
    # channel correlates with nothing, so it keeps its weights, rounded to nearest.
    size = size.gather(-1, order)
    correlations = picked_rows(hessian, order).gather(-1, order[:, None].expand_as(hessian))
    correlations.div_(size[:, None]).div_(size[..., None])
    correlations.diagonal(0, -2, -1).fill_(1 + damping)
    # LAPACK's lower triangle, transposed, is an upper one whose rows are contiguous.
    lower, failure = torch.linalg.cholesky_ex(correlations.mT)
    factor = lower.mT.mul_(scales.gather(-1, order)[:, None])
    # Damped correlations fail only where the squares overflowed. The identity then gives nearest
    # rounding. It is put in by a mask, since asking whether it is needed would wait for a GPU.
    failed = (failure != 0) | ~factor.sum((-2, -1)).isfinite()
    factor.masked_fill_(failed[:, None, None], 0)
    factor.diagonal(0, -2, -1).add_(failed[:, None])
    return factor


def _padded(factor: Tensor, multiple: int) -> Tensor:
    """Put channels that take no part in front, to make their number a `multiple`."""
    added = -factor.shape[-1] % multiple
    if not added:
        return factor
    factor = pad(factor, (added, 0, added, 0))
    factor.diagonal(0, -2, -1)[:, :added].fill_(1)
    return factor
