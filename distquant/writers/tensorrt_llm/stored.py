"""A result in the terms of TensorRT-LLM's model classes, where they differ from transformers'."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.model.formats.checkpoint import ALL_ROWS
from distquant.model.layout import Tensors
from distquant.model.source import Source
from distquant.quant.block import Block
from distquant.store.result import Result

_OPT_PADDING_POSITIONS = 2  # OPT's position table has this many rows before the first token's.
_OPT_PROJECTIONS = ("project_in.weight", "project_out.weight")


def as_stored(result: Result) -> Result:
    """Return a view of a result whose norms, routers and tables are as TensorRT-LLM stores them."""
    return _StoredResult(result.source, result.plan, result.folder)


def as_computed(tensors: Tensors, source: Source) -> Tensors:
    """Undo `as_stored` on some tensors that were read back, for transformers' modules to run."""
    arch = source.arch
    tensors = dict(tensors)

    if arch.family.norm_offset:
        for role in (*arch.family.norms, "final_norm"):
            name = f"{role}.weight"
            if role != "router" and name in tensors:
                tensors[name] = tensors[name] - arch.family.norm_offset

    if arch.model_type == "opt" and "positions.weight" in tensors:
        padding = (0, 0, _OPT_PADDING_POSITIONS, 0)
        tensors["positions.weight"] = pad(tensors["positions.weight"], padding)

    # transformers' OPT needs the projections apart from the tables, and a product can't be taken
    # apart. So these floats are the source's, and `verify` compares their products.
    tables = [name for name in ("embedding.weight", "head.weight") if name in tensors]
    if tables and "project_in.weight" in arch.outer:
        for name in (*tables, *_OPT_PROJECTIONS):
            tensors[name] = source.read(arch.outer[name])
    return tensors


class _StoredResult(Result):
    """A result whose float tensors are converted to TensorRT-LLM's definitions as they are read."""

    def block(self, index: int) -> Block:
        """Return a block with its norms' offset added in, and any router in float32."""
        block = super().block(index)
        others = {
            name: tensor.float() if name == "router.weight" else self._add_norm_offset(tensor)
            for name, tensor in block.others.items()
        }
        return replace(block, others=others)

    def outer(self, name: str, rows: slice = ALL_ROWS) -> Tensor | None:
        """Return rows of a tensor outside the blocks, or None if TensorRT-LLM's model has none."""
        if name in _OPT_PROJECTIONS:
            return None
        tensor = super().outer(name, rows)
        if tensor is None:
            return None

        if name == "final_norm.weight":
            return self._add_norm_offset(tensor)
        if name == "positions.weight" and self.arch.model_type == "opt":
            whole = super().outer(name)
            assert whole is not None
            return whole[_OPT_PADDING_POSITIONS:][rows]
        if name == "embedding.weight":
            projection = super().outer("project_in.weight")
            return tensor if projection is None else _fold_projection(tensor, projection.T)
        if name == "head.weight":
            projection = super().outer("project_out.weight")
            return tensor if projection is None else _fold_projection(tensor, projection)
        return tensor

    def _add_norm_offset(self, weight: Tensor) -> Tensor:
        """Return 1 + w for Gemma's norms, since TensorRT-LLM multiplies by the weight alone."""
        offset = self.arch.family.norm_offset
        return weight + offset if offset else weight


def _fold_projection(table: Tensor, projection: Tensor) -> Tensor:
    """Return a [rows, embedding] table times OPT-350M's [embedding, hidden] projection.

    TensorRT-LLM's OPT has no projections around the blocks, so the tables take them in. The
    product is in float64, so that a row doesn't depend on the chunk that it is read in.
    """
    return (table.to(torch.float64) @ projection.to(torch.float64)).to(table.dtype)
