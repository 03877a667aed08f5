"""Experts that a checkpoint holds in 3-D tensors, as a matrix for each expert, and back."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, CodedRead, DerivedRead, Stored
from distquant.model.formats.codes import Decoder
from distquant.model.layout import ExpertsForm, Tensors


def stacked_names(form: ExpertsForm) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each 3-D parameter or bias, from the block's root; its layers; and `weight` or `bias`."""
    for parameter, layers in form.parameters.items():
        yield f"{form.module}.{parameter}", layers, "weight"
        yield f"{form.module}.{parameter}_bias", layers, "bias"


def taken_apart(
    stack: Stored, form: ExpertsForm, layers: tuple[str, ...], kind: str, transposed: bool
) -> dict[str, Stored]:
    """By their names from the block's root. A `transposed` stack is [experts, in, out]."""
    apart = {}
    for expert in range(stack.shape[0]):
        fused = _entry(stack, expert, transposed and kind == "weight")
        for number, layer in enumerate(layers):
            rows = range(fused.shape[0])[_share(form, number, len(layers), fused.shape[0])]
            apart[f"{form.module}.{expert}.{layer}.{kind}"] = _some_rows(fused, rows)
    return apart


def put_together(
    state: Tensors, form: ExpertsForm, layers: tuple[str, ...], kind: str, transposed: bool
) -> Iterator[Tensor]:
    """The inverse, an expert at a time, as chunks of the stack. It empties `state` of them."""
    expert = 0
    while f"{form.module}.{expert}.{layers[0]}.{kind}" in state:
        parts = [state.pop(f"{form.module}.{expert}.{layer}.{kind}") for layer in layers]
        fused = torch.stack(parts, int(form.alternating)).flatten(0, 1)
        yield (fused.t() if transposed else fused)[None]
        expert += 1


def _share(form: ExpertsForm, number: int, layers: int, rows: int) -> slice:
    size = rows // layers
    return (
        slice(number, None, layers)
        if form.alternating
        else slice(number * size, (number + 1) * size)
    )


def _entry(stack: Stored, expert: int, transposed: bool) -> Stored:
    entry, read = stack.entry(expert), stack.read
    if isinstance(read, CodedRead):  # keep to the codes, of which few rows can be read alone
        shape = entry.shape[::-1] if read.turned else entry.shape
        entry, transposed = (
            Stored(shape, stack.dtype, read.matrix(expert)),
            transposed != read.turned,
        )
    if not transposed:
        return entry
    return Stored(entry.shape[::-1], entry.dtype, DerivedRead(_read_columns, (entry,)))


def _some_rows(whole: Stored, rows: range) -> Stored:
    read = whole.read
    own = DerivedRead(partial(_read_rows, rows), (whole,))
    if isinstance(read, CodedRead) and isinstance(read.function, Decoder):
        own = replace(read, function=replace(read.function, rows=rows))
    return Stored((len(rows), *whole.shape[1:]), whole.dtype, own)


def _read_columns(matrix: Stored, rows: slice) -> Tensor:
    return matrix.read(ALL_ROWS).t()[rows]


def _read_rows(own: range, matrix: Stored, rows: slice) -> Tensor:
    return matrix.read(slice(own[rows].start, own[rows].stop, own[rows].step))
