"""Checking an export: its checksums, that its reader opens it, and its values against the run."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.store.result import TABLES, Result
from distquant.writers import writer_for

# A target may keep these in a form of its own, and then its reader leaves them out.
_OPTIONAL = ("input_scale", "smoother", "k_scale", "v_scale")


def check_units(
    target: str, result: Result, layout: LayoutOptions, folder: Path, units: Iterable[int | None]
) -> int:
    """Compare blocks, and for None all outside them, with the result. Returns the tensor count."""
    writer, count = writer_for(target), 0
    tolerance = writer.tolerance
    result = writer.as_stored(result)
    read = writer.read_back(folder, result.shapes(), layout)
    for unit in units:
        where = f"{folder}: " + ("" if unit is None else f"block {unit}'s ")
        expected = _outer(result) if unit is None else _block(result, unit)
        for name, chunk in read(unit):
            if name not in expected and name.endswith("smoother") and bool((chunk == 1).all()):
                continue
            if name not in expected or not expected[name].matches(chunk, tolerance):
                raise UserError(f"{where}{name} differs from the run's. Export it again.")
        for name, rows in expected.items():
            if not rows.used_up() and not name.endswith(_OPTIONAL):
                raise UserError(f"{where}{name} is missing or cut short. Export it again.")
        count += len(expected)
    return count


def holds_result(target: str, result: Result, layout: LayoutOptions, folder: Path) -> bool:
    try:
        return bool(check_units(target, result, layout, folder, [None, *range(result.arch.blocks)]))
    except UserError:
        return False


class _Rows:
    """A tensor that is compared in order, in whatever chunks its reader yields."""

    def __init__(self, chunks: Iterable[Tensor]) -> None:
        self._chunks = iter(chunks)
        self._left: Tensor | None = None

    def matches(self, got: Tensor, tolerance: float) -> bool:
        got = torch.atleast_1d(got)
        while len(got):
            if self.used_up():
                return False
            assert self._left is not None
            rows = min(len(got), len(self._left))
            if not _close(got[:rows], self._left[:rows], tolerance):
                return False
            got, self._left = got[rows:], self._left[rows:] if rows < len(self._left) else None
        return True

    def used_up(self) -> bool:
        if self._left is None:
            self._left = next(map(torch.atleast_1d, self._chunks), None)
        return self._left is None


def _close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if got.shape != want.shape:
        return False
    if got.dtype == want.dtype and torch.equal(got, want):
        return True
    # Casting to float16 loses the smallest values outright.
    floor = torch.finfo(torch.float16).tiny * tolerance
    pairs = zip(got.split(256), want.split(256), strict=True)
    return all(torch.allclose(g.float(), w.float(), tolerance, floor) for g, w in pairs)


def _block(result: Result, index: int) -> dict[str, _Rows]:
    block = result.block(index)
    small = {**block.others, "k_scale": block.k_scale, "v_scale": block.v_scale}
    expected = {}
    for role, weight in block.weights.items():
        # Dequantized only when its turn comes, to hold one matrix at a time.
        expected[f"{role}.weight"] = _Rows(w.floats() for w in [weight])
        small |= {f"{role}.{n}": getattr(weight, n) for n in ("bias", "input_scale", "smoother")}
    return expected | {name: _Rows([t]) for name, t in small.items() if t is not None}


def _outer(result: Result) -> dict[str, _Rows]:
    def floats(role: str) -> Iterator[Tensor]:
        return (chunk.floats() for chunk in result.table(role))

    expected = {f"{role}.weight": _Rows(floats(role)) for role in TABLES}
    for name in result.arch.outer.keys() - expected.keys():
        if (tensor := result.outer(name)) is not None:
            expected[name] = _Rows([tensor])
    return expected
