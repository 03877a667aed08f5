"""Checks that an export, read back by its target's reader, holds the values of the run's result."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.quant.head import HEAD_INPUT_SCALE
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import Writer, writer_for

# A target may keep these in a form of its own, and then its reader leaves them out.
_OPTIONAL = ("input_scale", "smoother", "k_scale", "v_scale")
# Only this many rows are widened to float32 at once.
_COMPARED_ROWS = 256


def check_units(
    target: str, result: Result, layout: LayoutOptions, folder: Path, units: Iterable[int | None]
) -> int:
    """Compare parts of the export in `folder` with the result, and return the number of tensors.

    Each unit is a block's index, or None for the tensors outside the blocks. The first tensor that
    differs or is missing raises a UserError.
    """
    writer = writer_for(target)
    result = writer.as_stored(result)
    read = writer.read_back(folder, result.shapes(), layout)

    tensor_count = 0
    for unit in units:
        where = f"{folder}: " if unit is None else f"{folder}: block {unit}'s "
        if not writer.holds_weights:
            stored = {} if unit is None else result.stored_block(unit)
            expected = {name: _ExpectedTensor([tensor]) for name, tensor in stored.items()}
        elif unit is None:
            expected = _expected_outer(result)
        else:
            expected = _expected_block(result, unit)

        for name, chunk in read(unit):
            if name not in expected and _is_neutral_smoother(name, chunk):
                continue
            if name not in expected or not expected[name].matches_next(chunk, writer):
                raise UserError(f"{where}{name} differs from the run's. Export it again.")

        for name, tensor in expected.items():
            if not tensor.is_used_up() and not name.endswith(_OPTIONAL):
                raise UserError(f"{where}{name} is missing or cut short. Export it again.")
        tensor_count += len(expected)
    return tensor_count


def export_matches_result(target: str, result: Result, layout: LayoutOptions, folder: Path) -> bool:
    """Return whether the whole export in `folder` has the values of `result`."""
    every_unit = [None, *range(result.arch.blocks)]
    try:
        return check_units(target, result, layout, folder, every_unit) > 0
    except UserError:
        return False


def _is_neutral_smoother(name: str, tensor: Tensor) -> bool:
    """Return whether this is a smoother of ones, which a target adds if its consumer needs one."""
    return name.endswith("smoother") and bool((tensor == 1).all())


class _ExpectedTensor:
    """A result's tensor, which is compared from its first row to its last.

    The result and the export's reader may each cut the rows into chunks of different sizes.
    """

    def __init__(self, chunks: Iterable[Tensor]) -> None:
        self._chunks = iter(chunks)
        self._pending: Tensor | None = None  # These rows of the current chunk are yet to compare.

    def matches_next(self, actual: Tensor, writer: Writer) -> bool:
        """Return whether `actual` equals the next rows of the tensor, and move past those rows."""
        actual = torch.atleast_1d(actual)
        while len(actual):
            if self.is_used_up():
                return False
            assert self._pending is not None
            rows = min(len(actual), len(self._pending))
            if not _is_close(actual[:rows], self._pending[:rows], writer):
                return False
            actual = actual[rows:]
            self._pending = self._pending[rows:] if rows < len(self._pending) else None
        return True

    def is_used_up(self) -> bool:
        """Return whether every row has been compared. This loads the next chunk if one is due."""
        if self._pending is None:
            chunk = next(self._chunks, None)
            if chunk is None:
                return True
            self._pending = torch.atleast_1d(chunk)
        return False


def _is_close(actual: Tensor, expected: Tensor, writer: Writer) -> bool:
    """Return whether two tensors have one shape, and values within the writer's tolerances."""
    if actual.shape != expected.shape:
        return False
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return True

    # Casting to float16 loses the smallest values outright.
    tolerance = writer.tolerance
    absolute_tolerance = torch.finfo(torch.float16).tiny * tolerance + writer.absolute_tolerance
    chunks = zip(actual.split(_COMPARED_ROWS), expected.split(_COMPARED_ROWS), strict=True)
    return all(
        torch.allclose(left.float(), right.float(), rtol=tolerance, atol=absolute_tolerance)
        for left, right in chunks
    )


def _expected_block(result: Result, index: int) -> dict[str, _ExpectedTensor]:
    """Return the tensors of one block of the result, under the names that a reader gives them."""
    block = result.block(index)
    expected = {}
    small_tensors = {**block.others, "k_scale": block.k_scale, "v_scale": block.v_scale}
    for role, weight in block.weights.items():
        expected[f"{role}.weight"] = _ExpectedTensor(_dequantize_lazily([weight]))
        small_tensors[f"{role}.bias"] = weight.bias
        small_tensors[f"{role}.input_scale"] = weight.input_scale
        small_tensors[f"{role}.smoother"] = weight.smoother

    for name, tensor in small_tensors.items():
        if tensor is not None:
            expected[name] = _ExpectedTensor([tensor])
    return expected


def _expected_outer(result: Result) -> dict[str, _ExpectedTensor]:
    """Return the result's tensors outside the blocks, under the names that a reader gives them."""
    expected = {}
    for role in TABLES:
        expected[f"{role}.weight"] = _ExpectedTensor(_dequantize_lazily(result.table(role)))

    for name in result.arch.outer.keys() - expected.keys():
        tensor = result.outer(name)
        if tensor is not None:
            expected[name] = _ExpectedTensor([tensor])

    if result.plan.head_recipe:
        input_scale = next(result.table("head")).input_scale
        if input_scale is not None:
            expected[HEAD_INPUT_SCALE] = _ExpectedTensor([input_scale])
    return expected


def _dequantize_lazily(weights: Iterable[Weight]) -> Iterator[Tensor]:
    """Dequantize each matrix only when it is compared, so that one is held in floats at a time."""
    for weight in weights:
        yield weight.floats()
