"""Deriving from a Hessian the order in which GPTQ rounds, and how it passes errors on.

With H = R^T R, the cost of the errors e is |R e|^2. R is upper triangular, so a stretch of columns
or a chunk of rows can zero its own terms once all later ones are rounded. Rounding therefore goes
from the last to the first, and the strongest channels come last.

A Hessian is [n, n], or has an axis of experts in front. Every tensor derived from it has that axis,
with a length of 1 if all experts share the Hessian.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.quant.ranges import live_median

# Damping is added to the diagonal of the correlations. The more freedom rounding has, the more it
# would fit the calibration text, so searched groups and gradients get more.
_DAMPING = 0.1
_SEARCH_DAMPING = 0.3
_GRADIENT_DAMPING = 1.0
# Few tokens show correlations that aren't there, so the inputs' damping also grows by this much
# for each channel per token.
_DAMPING_FOR_FEW_TOKENS = 1.0
# A channel that was always zero is taken to have this share of the median channel's power.
_QUIET = 0.01
_QUIET_GRADIENT = 0.2

STRETCH_COLUMNS = 64  # Where scales are searched, each group is a stretch instead.
_CPU_PANEL_COLUMNS = 64
_GPU_PANEL_COLUMNS = 128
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
    within_stretch: Tensor
    panel: int  # the number of columns in a panel

    @classmethod
    def of(
        cls,
        hessian: Tensor,
        smoothing: Tensor | None = None,
        group_size: int | None = None,
        tokens: Tensor | None = None,
    ) -> "ColumnFeedback":
        """Sort a matrix's columns by the size of their inputs, and factorize those inputs' Hessian.

        `smoothing` has since divided the inputs that `hessian` saw. Give `group_size` if scales are
        to be searched: each group's columns then stay together. `tokens` is how many the Hessian
        was summed over, for each expert.
        """
        hessian = hessian.view(-1, *hessian.shape[-2:])
        size = _sizes(hessian, _QUIET)
        smoothed = size if smoothing is None else size / smoothing
        order = _column_order(smoothed, group_size or hessian.shape[-1])
        scales = smoothed / smoothed.median(-1, keepdim=True).values

        damping: Tensor | float = _SEARCH_DAMPING if group_size else _DAMPING
        if tokens is not None:
            channels_per_token = hessian.shape[-1] / tokens.clamp(min=1).view(-1, 1)
            damping = damping + _DAMPING_FOR_FEW_TOKENS * channels_per_token
        stretch = group_size or STRETCH_COLUMNS
        panel = panel_columns(stretch, hessian.device)
        factor = _pad_factor(_factor(hessian, size, scales, order, damping), panel)

        # Dividing each stretch's rows of the factor by their diagonal block gives the share of
        # every later error that the stretch must take.
        blocks = diagonal_blocks(factor, stretch)
        diagonals = blocks.diagonal(0, -2, -1)
        identity = torch.ones_like(diagonals).diag_embed()
        inverses = torch.linalg.solve_triangular(blocks, identity, upper=True)
        shares = (inverses @ factor.unflatten(1, (-1, stretch))).flatten(1, 2)
        within_stretch = (-inverses * diagonals[..., None, :]).triu_(1) + diagonals.diag_embed()
        return cls(order, shares, within_stretch.contiguous(), panel)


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
        """Sort a matrix's rows by their effect on the KL, and factorize its gradients' Hessian.

        `power` is each row's mean square, which its errors grow with. `divisor` is what smoothing
        has divided the rows by since the gradients were taken.
        """
        hessian = hessian.view(-1, *hessian.shape[-2:])
        size = _sizes(hessian, _QUIET_GRADIENT)
        order = (size * power.sqrt()).argsort(stable=True)
        scales = size / size.median(-1, keepdim=True).values
        if divisor is not None:
            scales = scales * divisor

        edges = chunk_edges(hessian.shape[-1])
        factor = _pad_factor(_factor(hessian, size, scales, order, _GRADIENT_DAMPING), edges[-1])
        height = factor.shape[-1] // edges[-1]
        for first, last in pairwise(edges[:-1]):
            chunk = slice(first * height, last * height)
            later = factor[:, chunk, chunk.stop :]
            later.copy_(torch.linalg.solve_triangular(factor[:, chunk, chunk], later, upper=True))
        return cls(order, factor, edges)


def chunk_edges(rows: int) -> tuple[int, ...]:
    """Return where each chunk of a matrix's sorted rows begins and ends, counted in tiles.

    Rows in one chunk can't make up for each other, so the strongest rows get the smallest chunks:
    1, 3, 5 and so on of 64 tiles.
    """
    tiles = min(rows, _ROW_CHUNKS**2)
    edges = {tiles - ceil(tiles * (n / _ROW_CHUNKS) ** 2) for n in range(_ROW_CHUNKS + 1)}
    return tuple(sorted(edges))


def panel_columns(stretch: int, device: torch.device) -> int:
    """Return the width of a panel on this device, as a multiple of `stretch` columns.

    Wide panels save launches. Narrow ones let the chunks of rows follow each other sooner.
    """
    best_width = _CPU_PANEL_COLUMNS if device.type == "cpu" else _GPU_PANEL_COLUMNS
    return stretch * max(1, best_width // stretch)


def picked_rows(stack: Tensor, picks: Tensor) -> Tensor:
    """Return some rows of each expert's matrix. `picks` is [experts, n], or [1, n] for all."""
    if len(picks) == 1:
        return stack.index_select(1, picks[0])
    return stack[torch.arange(len(picks), device=picks.device)[:, None], picks]


def diagonal_blocks(stack: Tensor, size: int) -> Tensor:
    """Return the square blocks along each matrix's diagonal, as [experts, blocks, size, size]."""
    tiled = stack.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return tiled.diagonal(0, 1, 3).movedim(-1, 1)


def _sizes(hessian: Tensor, quiet: float) -> Tensor:
    """Return the root of a Hessian's diagonal, once `quiet` times its median has been added."""
    power = hessian.diagonal(0, -2, -1)
    return (power + quiet * live_median(power, power > 0)).sqrt()


def _column_order(sizes: Tensor, group_size: int) -> Tensor:
    """Return the columns from weakest to strongest, with each group's columns kept together."""
    groups = sizes.unflatten(-1, (-1, group_size))
    starts = torch.arange(0, sizes.shape[-1], group_size, device=sizes.device)
    order_within_groups = groups.argsort(stable=True) + starts[:, None]
    order_of_groups = groups.square().sum(-1).argsort(stable=True)
    return picked_rows(order_within_groups, order_of_groups).flatten(1)


def _factor(
    hessian: Tensor, size: Tensor, scales: Tensor, order: Tensor, damping: Tensor | float
) -> Tensor:
    """Return the upper Cholesky factor R of the damped Hessian, with its channels put in `order`.

    The Hessian's channels have the sizes `size`, and are rescaled to the sizes `scales`.
    """
    # As correlations, a few huge channels neither set the damping nor exhaust float32. A dead
    # channel correlates with nothing, so it keeps its weights, rounded to nearest.
    size = size.gather(-1, order)
    correlations = picked_rows(hessian, order).gather(-1, order[:, None].expand_as(hessian))
    correlations.div_(size[:, None]).div_(size[..., None])
    correlations.diagonal(0, -2, -1).fill_(1).add_(damping)

    # LAPACK's lower triangle, transposed, is an upper one whose rows are contiguous.
    lower, failure = torch.linalg.cholesky_ex(correlations.mT)
    factor = lower.mT.mul_(scales.gather(-1, order)[:, None])

    # Damped correlations fail only where the squares overflowed. The identity then gives nearest
    # rounding. It is put in by a mask, since asking whether it is needed would wait for a GPU.
    failed = (failure != 0) | ~factor.sum((-2, -1)).isfinite()
    factor.masked_fill_(failed[:, None, None], 0)
    factor.diagonal(0, -2, -1).add_(failed[:, None])
    return factor


def _pad_factor(factor: Tensor, multiple: int) -> Tensor:
    """Pad a factor in front with channels that take no part, until `multiple` divides its size."""
    added = -factor.shape[-1] % multiple
    if not added:
        return factor
    factor = pad(factor, (added, 0, added, 0))
    factor.diagonal(0, -2, -1)[:, :added].fill_(1)
    return factor
