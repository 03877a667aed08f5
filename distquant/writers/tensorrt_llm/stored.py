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

_OPT_PADDING_POSITIONS = 2  # rows before that of the first token


def as_stored(result: Result) -> Result:
    return _Stored(result.source, result.plan, result.folder)


def as_computed(tensors: Tensors, source: Source) -> Tensors:
    """Undo `as_stored` on some tensors that were read back, for transformers' modules to run."""
    arch = source.arch
    tensors = dict(tensors)
    if offset := arch.family.norm_offset:
        for role in (*arch.family.norms, "final_norm"):
            if role != "router" and f"{role}.weight" in tensors:
                tensors[f"{role}.weight"] = tensors[f"{role}.weight"] - offset
    if arch.model_type == "opt" and "positions.weight" in tensors:
        padding = (0, 0, _OPT_PADDING_POSITIONS, 0)
        tensors["positions.weight"] = pad(tensors["positions.weight"], padding)
    if "project_in.weight" in arch.outer and tensors.keys() & {"embedding.weight", "head.weight"}:
        # transformers' OPT needs the projections apart from the tables, and a product can't be
        # taken apart. So these floats are the source's, and `verify` compares their products.
        for role in ("embedding", "project_in", "project_out", "head"):
            name = f"{role}.weight"
            if name in tensors or role.startswith("project"):
                tensors[name] = source.read(arch.outer[name])
    return tensors


class _Stored(Result):
    def block(self, index: int) -> Block:
        block = super().block(index)
        norms = {
            name: tensor.float() if name == "router.weight" else self._gain(tensor)
            for name, tensor in block.others.items()
        }
        return replace(block, others=norms)

    def outer(self, name: str, rows: slice = ALL_ROWS) -> Tensor | None:
        if (
            name in ("project_in.weight", "project_out.weight")
            or (tensor := super().outer(name, rows)) is None
        ):
            return None
        if name == "final_norm.weight":
            return self._gain(tensor)
        if name == "positions.weight" and self.arch.model_type == "opt":
            whole = super().outer(name)
            assert whole is not None
            return whole[_OPT_PADDING_POSITIONS:][rows]
        if name == "embedding.weight" and (into := super().outer("project_in.weight")) is not None:
            return _product(tensor, into.T)
        if name == "head.weight" and (out_of := super().outer("project_out.weight")) is not None:
            return _product(tensor, out_of)
        return tensor

    def _gain(self, norm: Tensor) -> Tensor:
        """TensorRT-LLM's norms multiply by their weight alone, so it takes in any offset."""
        offset = self.arch.family.norm_offset
        return norm + offset if offset else norm


def _product(table: Tensor, projection: Tensor) -> Tensor:
    """TensorRT-LLM's OPT has no projections around the blocks, so the tables take them in. The
    product is in float64, so that a row doesn't depend on the chunk that it is read in."""
    return (table.to(torch.float64) @ projection.to(torch.float64)).to(table.dtype)
