"""Meta's tensors: their names, the axis along which shards split them, and joining them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import ALL_ROWS, Stored

_NO_ROWS = slice(0)


@dataclass(frozen=True)
class Place:
    """Where Meta's format keeps the weight of one role, and how its shards split that weight."""

    module: str
    axis: int | None  # the axis that shards split; None if each shard holds a full copy

    def name(self, block: int | None = None) -> str:
        """Return the weight's name in this block, or outside the blocks if `block` is None."""
        if block is None:
            return f"{self.module}.weight"
        return f"layers.{block}.{self.module}.weight"


# These tables go by role. Llama 1 and 2 differ in one way: they split the embedding on axis 1.
OUTER = {
    "embedding": Place("tok_embeddings", 0),
    "final_norm": Place("norm", None),
    "head": Place("output", 0),
}
BLOCK = {
    "q": Place("attention.wq", 0),
    "k": Place("attention.wk", 0),
    "v": Place("attention.wv", 0),
    "o": Place("attention.wo", 1),
    "gate": Place("feed_forward.w1", 0),
    "down": Place("feed_forward.w2", 1),
    "up": Place("feed_forward.w3", 0),
    "attn_norm": Place("attention_norm", None),
    "mlp_norm": Place("ffn_norm", None),
}
PLACES = OUTER | BLOCK
ROTATED = ("q", "k")  # the roles whose outputs get rotary position embeddings
KV = ("k", "v")


def to_meta_order(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder the rows of a query or key weight, [heads * head_dim, in], for Meta's rotary code.

    Within a head, transformers rotates rows i and i + head_dim / 2 as a pair. Meta's code rotates
    rows 2i and 2i + 1.
    """
    halves = weight.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def join(
    role: str, parts: Sequence[Stored], hidden_size: int, head_dim: int, copies: int = 1
) -> Stored:
    """Join a weight's parts, one from each shard, into the tensor that transformers expects.

    If the shards repeat each KV head `copies` times in a row, only the first copy is kept. Nothing
    is read until the result is.
    """
    first = parts[0]
    axis = PLACES[role].axis
    if axis is None:
        return first

    rows, columns = first.shape
    if axis == 1 or (role == "embedding" and columns != hidden_size):
        return Stored((rows, columns * len(parts)), first.dtype, partial(_join_columns, parts))

    if role not in KV:
        copies = 1
    shape = (rows * len(parts) // copies, columns)
    if role in ROTATED or copies > 1:
        read = partial(_join_heads, parts, head_dim, copies, role in ROTATED)
        return Stored(shape, first.dtype, read)
    return Stored(shape, first.dtype, partial(_join_rows, parts))


def _join_columns(parts: Sequence[Stored], rows: slice) -> Tensor:
    """Read some rows of a matrix whose columns are split among `parts`."""
    return _concatenate([part.read(rows) for part in parts], 1)


def _join_rows(parts: Sequence[Stored], rows: slice) -> Tensor:
    """Read some rows of a matrix whose rows are split evenly among `parts`."""
    height = parts[0].shape[0]
    start, stop, step = rows.indices(height * len(parts))
    pieces = []
    for rank, part in enumerate(parts):
        local_start = start - rank * height
        if local_start < 0:  # The slice began in an earlier shard, and keeps its stride here.
            local_start %= step
        local_stop = min(stop - rank * height, height)
        if local_start < local_stop:
            pieces.append(part.read(slice(local_start, local_stop, step)))
    return _concatenate(pieces or [parts[0].read(_NO_ROWS)], 0)


def _join_heads(
    parts: Sequence[Stored], head_dim: int, copies: int, rotated: bool, rows: slice
) -> Tensor:
    """Read some rows of a query, key or value weight whose heads are split among `parts`.

    This keeps one of every `copies` heads. If the weight is `rotated`, it undoes `to_meta_order`.
    """
    height = parts[0].shape[0]
    # For each row of the joined weight, find its number among the rows of all the shards.
    row_numbers = torch.arange(height * len(parts)).view(-1, head_dim)[::copies]
    if rotated:
        row_numbers = torch.cat([row_numbers[:, 0::2], row_numbers[:, 1::2]], 1)
    selected = row_numbers.flatten()[rows]

    # No head straddles two shards, so going shard by shard keeps the selected rows in order.
    pieces = []
    for rank, part in enumerate(parts):
        local_rows = selected[selected // height == rank] % height
        if len(local_rows):
            pieces.append(part.read(ALL_ROWS).index_select(0, local_rows))
    return _concatenate(pieces or [parts[0].read(_NO_ROWS)], 0)


def _concatenate(pieces: list[Tensor], axis: int) -> Tensor:
    """Concatenate tensors. If there is only one, return it without a copy."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
