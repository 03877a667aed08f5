"""Splitting a checkpoint's stacks of experts into a matrix for each expert, and joining them again.

A stack is one tensor that holds a layer of every expert, such as [experts, out, in]. It may also
fuse several layers in its rows, as `gate_up_proj` does.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, CodedRead, DerivedRead, Stored
from distquant.model.formats.codes import Decoder
from distquant.model.layout import ExpertsForm, Tensors


def stacked_names(form: ExpertsForm) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Yield each stack that a block of experts may hold.

    An item is the stack's name within the block, the layers fused in it, and `weight` or `bias`.
    """
    for parameter, layers in form.parameters.items():
        yield f"{form.module}.{parameter}", layers, "weight"
        yield f"{form.module}.{parameter}_bias", layers, "bias"


def split_stack(
    stack: Stored, form: ExpertsForm, layers: tuple[str, ...], kind: str, transposed: bool
) -> dict[str, Stored]:
    """Split a stack into a tensor for each layer of each expert, by their names within the block.

    `kind` is `weight` or `bias`. A `transposed` stack of weights is [experts, in, out], and its
    matrices still come out as [out, in]. Nothing is read until the results are.
    """
    tensors = {}
    for expert in range(stack.shape[0]):
        fused = _expert_tensor(stack, expert, transposed and kind == "weight")
        for position, layer in enumerate(layers):
            rows = _layer_rows(form, position, len(layers), fused.shape[0])
            tensors[f"{form.module}.{expert}.{layer}.{kind}"] = _select_rows(fused, rows)
    return tensors


def join_stack(
    state: Tensors, form: ExpertsForm, layers: tuple[str, ...], kind: str, transposed: bool
) -> Iterator[Tensor]:
    """Yield a stack in chunks of one expert, each of shape [1, ...]. This undoes `split_stack`.

    The experts' separate tensors are removed from `state` as they are used.
    """
    # Stacking on axis 1 makes the layers' rows alternate, and on axis 0 they follow each other.
    axis = 1 if form.alternating else 0
    expert = 0
    while f"{form.module}.{expert}.{layers[0]}.{kind}" in state:
        parts = [state.pop(f"{form.module}.{expert}.{layer}.{kind}") for layer in layers]
        fused = torch.stack(parts, axis).flatten(0, 1)
        if transposed:
            fused = fused.t()
        yield fused.unsqueeze(0)
        expert += 1


def transposed_matrix(matrix: Stored) -> Stored:
    """Return the transpose of a stored matrix. Reading any of its rows reads the whole matrix."""
    return Stored(matrix.shape[::-1], matrix.dtype, DerivedRead(_read_transposed, (matrix,)))


def _layer_rows(form: ExpertsForm, position: int, layer_count: int, height: int) -> range:
    """Return which of a fused matrix's `height` rows belong to the layer at `position` in it."""
    if form.alternating:
        return range(position, height, layer_count)
    layer_height = height // layer_count
    return range(position * layer_height, (position + 1) * layer_height)


def _expert_tensor(stack: Stored, expert: int, transposed: bool) -> Stored:
    """Return one expert's part of a stack, with its axes swapped if the stack is `transposed`."""
    tensor = stack.expert(expert)
    read = stack.read
    if isinstance(read, CodedRead):
        # Go straight to the expert's codes, so that a few rows can be decoded alone. The codes may
        # themselves be the stack's transpose, and two transposes cancel.
        shape = tensor.shape[::-1] if read.transposed else tensor.shape
        tensor = Stored(shape, stack.dtype, read.expert(expert))
        transposed = transposed != read.transposed

    return transposed_matrix(tensor) if transposed else tensor


def _select_rows(whole: Stored, rows: range) -> Stored:
    """Return some rows of a stored tensor. Those of a quantized weight keep a `CodedRead`."""
    shape = (len(rows), *whole.shape[1:])
    read = whole.read
    if isinstance(read, CodedRead) and isinstance(read.function, Decoder):
        decoder = replace(read.function, rows=rows)
        return Stored(shape, whole.dtype, replace(read, function=decoder))
    return Stored(shape, whole.dtype, DerivedRead(partial(_read_selected, rows), (whole,)))


def _read_transposed(matrix: Stored, rows: slice) -> Tensor:
    return matrix.read(ALL_ROWS).t()[rows]


def _read_selected(selection: range, whole: Stored, rows: slice) -> Tensor:
    """Return `whole[selection][rows]`, reading only those rows."""
    selected = selection[rows]
    return whole.read(slice(selected.start, selected.stop, selected.step))
