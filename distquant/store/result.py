"""A quantized model as writers see it: blocks that are read one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path

import torch
from safetensors.torch import load_file

from distquant.base.paths import block_file
from distquant.base.pthfile import write_pth
from distquant.base.tensorfile import NamedTensors, safetensors_bytes, write_safetensors
from distquant.model.architecture import Architecture
from distquant.model.formats.checkpoint import ALL_ROWS
from distquant.model.layout import Tensors
from distquant.model.source import Source, finite
from distquant.quant.block import Block, planned_shapes
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax, quantize
from distquant.quant.weight import Weight, has_codes

CHUNK_VALUES = 1 << 22
TABLES = ("embedding", "head")


@dataclass(frozen=True)
class Result:
    source: Source
    plan: Plan
    folder: Path | None = None  # the stored blocks; None if the plan changes nothing in them

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", self.source.in_type(self.plan.dtype))

    @property
    def arch(self) -> Architecture:
        return self.source.arch

    def shapes(self) -> "Result":
        """The same result in meta tensors, which cost nothing to read or rearrange."""
        return replace(self, source=replace(self.source, shapes_only=True))

    def format(self, index: int, role: str) -> LayerFormat:
        return self.plan.layer(index, self.arch.block(index).linears[role])

    def block(self, index: int) -> Block:
        stored: Tensors = {}
        if self.folder is not None:
            stored = load_file(self.folder / block_file(index))  # mapped, not read
        elif self.source.shapes_only:
            stored = planned_shapes(self.arch.block(index), self.plan, index)
        if self.source.shapes_only:
            stored = {name: tensor.to("meta") for name, tensor in stored.items()}
        layout, names = self.arch.block(index), self.source.block_names(index)
        for module, keys, _ in layout.stored_modules():
            if all(has_codes(stored, key) or f"{key}.weight" in stored for key in keys):
                del names[f"{module}.weight"]  # it is replaced, so it need not be read
        unchanged = layout.by_role({key: self.source.read(name) for key, name in names.items()})
        return Block.of(layout, unchanged, stored)

    def table(self, role: str, rows: range | None = None) -> Iterator[Weight]:
        """The embedding or the head, in chunks of rows. Unless the run stores the head, rounding
        these needs no statistics, and happens here."""
        fmt = self.plan.embedding if role == "embedding" else self.plan.head.weight
        if role == "head" and (stored := self._stored_head()):
            pieces = (tensor.split(self._chunk_rows) for tensor in stored.values())
            chunks = (dict(zip(stored, own, strict=True)) for own in zip(*pieces, strict=True))
            yield from (Weight.taken_from(chunk, role) for chunk in chunks)
            return
        peak = None
        if fmt is not None and fmt.per in ("tensor", "fused"):
            peak = torch.stack([absmax(chunk.values) for chunk in self._chunks(role, None)]).max()
        for chunk in self._chunks(role, rows):
            if fmt is not None:
                codes, scale, zero_point = quantize(chunk.values, fmt, peak)
                chunk = replace(chunk, stored=codes, stored_scale=scale, zero_point=zero_point)
            yield chunk

    def outer(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor | None:
        """The source's tensor, if it is finite. Blocks are checked as they are quantized."""
        if name == "final_norm.weight" and (smoothed := self._stored_head(name)):
            return smoothed[name][rows]
        tensor = self.source.outer(name, rows)
        return None if tensor is None else finite(tensor, name)

    def outer_module(self, role: str, name: str) -> NamedTensors:
        """The weight and any bias of a module outside the blocks, under the target's `name`."""
        if role in TABLES:
            yield from ((f"{name}.weight", chunk.values) for chunk in self.table(role))
        for kind in ("bias",) if role in TABLES else ("weight", "bias"):
            if (tensor := self.outer(f"{role}.{kind}")) is not None:
                yield f"{name}.{kind}", tensor

    def write_pth(self, path: Path, tensors: Callable[["Result"], NamedTensors]) -> None:
        write_pth(path, tensors(self.shapes()), tensors(self))

    def write_safetensors(self, path: Path, tensors: Callable[["Result"], NamedTensors]) -> int:
        """Stream `tensors(self)` into a file. It is first called on `self.shapes()`. Returns the
        file's size, which is all that a result of shapes alone gives."""
        if self.source.shapes_only:
            return safetensors_bytes(tensors(self))
        write_safetensors(path, tensors(self.shapes()), tensors(self))
        return path.stat().st_size

    def _stored_head(self, prefix: str = "head.") -> Tensors:
        if not (self.plan.stored_head and self.folder):
            return {}
        stored = load_file(self.folder / block_file(self.arch.blocks))
        device = "meta" if self.source.shapes_only else "cpu"
        return {name: t.to(device) for name, t in stored.items() if name.startswith(prefix)}

    @property
    def _chunk_rows(self) -> int:
        return max(1, CHUNK_VALUES // self.arch.hidden_size)

    def _chunks(self, role: str, rows: range | None) -> Iterator[Weight]:
        if rows is None:
            rows = range(self.source.checkpoint[self.arch.outer[f"{role}.weight"]].shape[0])
        for start in range(rows.start, rows.stop, self._chunk_rows):
            chunk = slice(start, min(start + self._chunk_rows, rows.stop))
            values = self.outer(f"{role}.weight", chunk)
            assert values is not None
            yield Weight(values, bias=self.outer(f"{role}.bias", chunk))


def quantized_share(source: Source, plan: Plan) -> float:
    """Of all the export's values."""
    arch = source.arch
    taken = sum(prod(each.shape) for i, each in arch.linears() if plan.layer(i, each).weight)
    table, total = arch.vocab_size * arch.embedding_size, source.float_bytes / source.dtype.itemsize
    taken += table * bool(plan.embedding)
    if not source.tied or plan.head.weight != plan.embedding:  # two formats can't share a table
        taken, total = taken + table * bool(plan.head.weight), total + table * source.tied
    return taken / total


def result_bytes(source: Source, plan: Plan) -> int:
    return sum(block_result_bytes(source, plan, index) for index in range(source.arch.blocks))


def block_result_bytes(source: Source, plan: Plan, index: int) -> int:
    """A stored block holds no float weight that is still the source's."""
    total = 0
    for linear in source.arch.block(index).linears.values():
        if (fmt := plan.layer(index, linear).weight) and not plan.rounded_by_target:
            total += ceil(prod(linear.shape) * fmt.bits / 8)
        elif plan.is_smoothed:
            total += prod(linear.shape) * source.dtype.itemsize
    return total


def export_bytes(source: Source, plan: Plan) -> int:
    """An estimate: the tensors, their scales and the side files, without a format's overhead."""
    return tensor_bytes(source, plan) + sum(p.stat().st_size for p in source.companions().values())


def tensor_bytes(source: Source, plan: Plan) -> int:
    source = source.in_type(plan.dtype)
    arch, size = source.arch, source.dtype.itemsize
    table, total = (arch.vocab_size, arch.embedding_size), float(source.float_bytes)
    rounded: list[tuple[tuple[int, ...], WeightFormat | None]] = [(table, plan.embedding)]
    if not source.tied or plan.head.weight != plan.embedding:  # two formats can't share a table
        rounded.append((table, plan.head.weight))
        total += prod(table) * size * source.tied
    if not plan.rounded_by_target:
        rounded += [(each.shape, plan.layer(i, each).weight) for i, each in arch.linears()]
    for shape, fmt in ((shape, fmt) for shape, fmt in rounded if fmt):
        total -= prod(shape) * (size - fmt.bits / 8 - 4 / shape[-1] * (fmt.per == "channel"))
    return ceil(total)
