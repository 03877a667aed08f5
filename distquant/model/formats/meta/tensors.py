"""Meta's tensors: their names, the axis that shards split, and joining them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from distquant.model.formats.checkpoint import Stored


@dataclass(frozen=True)
class Place:
    module: str
    axis: int | None  # that shards split; None: each holds a whole copy

    def name(self, block: int | None = None) -> str:
        return f"{'' if block is None else f'layers.{block}.'}{self.module}.weight"


# By role. Llama 1 and 2 split the embedding on axis 1 instead.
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
ROTATED = ("q", "k")
KV = ("k", "v")


def to_meta_order(weight: Tensor, head_dim: int) -> Tensor:
    """Rotary turns rows i and i + d/2 of a head together in transformers, 2i and 2i + 1 here."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def join(
    role: str, parts: Sequence[Stored], hidden_size: int, head_dim: int, copies: int = 1
) -> Stored:
    """One tensor as transformers has it, from its part in each shard. Of each run of `copies`
    KV heads, the first is kept."""
    first, axis = parts[0], PLACES[role].axis
    if axis is None:
        return first
    rows, columns = first.shape
    if axis == 1 or (role == "embedding" and columns != hidden_size):
        return Stored((rows, columns * len(parts)), first.dtype, partial(_read_columns, parts))
    copies = copies if role in KV else 1
    shape = (rows * len(parts) // copies, columns)
    if role in ROTATED or copies > 1:
        read = partial(_read_heads, parts, head_dim, copies, role in ROTATED)
        return Stored(shape, first.dtype, read)
    return Stored(shape, first.dtype, partial(_read_rows, parts))


def _read_columns(parts: Sequence[Stored], rows: slice) -> Tensor:
    return _concatenate([part.read(rows) for part in parts], 1)


def _read_rows(parts: Sequence[Stored], rows: slice) -> Tensor:
    size = parts[0].shape[0]
    start, stop, step = rows.indices(size * len(parts))
    pieces = []
    for rank, part in enumerate(parts):
        offset = start - rank * size
        own = range(offset if offset >= 0 else offset % step, min(stop - rank * size, size), step)
        if own:
            pieces.append(part.read(slice(own.start, own.stop, step)))
    return _concatenate(pieces or [parts[0].read(slice(0))], 0)


def _read_heads(
    parts: Sequence[Stored], head_dim: int, copies: int, rotated: bool, rows: slice
) -> Tensor:
    """No head straddles two shards, so the wanted rows come shard by shard."""
    size = parts[0].shape[0]
    stored = torch.arange(size * len(parts)).view(-1, head_dim)[::copies]
    if rotated:
        stored = torch.cat([stored[:, 0::2], stored[:, 1::2]], 1)
    wanted = stored.flatten()[rows]
    pieces = [
        part.read(slice(None)).index_select(0, own)
        for rank, part in enumerate(parts)
        if len(own := wanted[wanted // size == rank] % size)
    ]
    return _concatenate(pieces or [parts[0].read(slice(0))], 0)


def _concatenate(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
