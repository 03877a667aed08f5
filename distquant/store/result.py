"""A quantized model as writers see it, one block at a time, and estimates of its size."""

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
from distquant.model.source import Source, check_finite
from distquant.quant.block import Block, planned_shapes
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.head import planned_head
from distquant.quant.plan import Plan
from distquant.quant.rounder import searched_weight
from distquant.quant.rounding import absmax, quantize
from distquant.quant.weight import Weight, empty_weight, has_codes

CHUNK_VALUES = 1 << 22  # A large matrix is read in chunks of rows with about this many values.
TABLES = ("embedding", "head")  # These are the roles of the two [vocabulary, hidden] matrices.
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Result:
    """A model quantized by one plan: the run's stored blocks, laid over the source's tensors."""

    source: Source
    plan: Plan
    folder: Path | None = None  # It holds the blocks. None means that the plan changes no block.

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", self.source.in_type(self.plan.dtype))

    @property
    def arch(self) -> Architecture:
        return self.source.arch

    def shapes(self) -> "Result":
        """Return this result in meta tensors, which cost nothing to read or rearrange."""
        return replace(self, source=replace(self.source, shapes_only=True))

    def format(self, index: int, role: str) -> LayerFormat:
        """Return the format of the linear layer with this role in block `index`."""
        return self.plan.layer(index, self.arch.block(index).linears[role])

    def stored_block(self, index: int) -> Tensors:
        """Return the tensors that the run stores for one block."""
        stored: Tensors = {}
        if self.folder is not None:
            stored = load_file(self.folder / block_file(index))  # This only maps the file.
        elif self.source.shapes_only:
            stored = planned_shapes(self.arch.block(index), self.plan, index)
        if self.source.shapes_only:
            stored = {name: tensor.to("meta") for name, tensor in stored.items()}
        return stored

    def block(self, index: int) -> Block:
        """Return one block: its stored tensors, and the source's for those that are unchanged."""
        layout = self.arch.block(index)
        stored = self.stored_block(index)

        # A source weight that the stored block replaces need not be read.
        source_names = self.source.block_names(index)
        for module, keys, _ in layout.stored_modules():
            if all(has_codes(stored, key) or f"{key}.weight" in stored for key in keys):
                del source_names[f"{module}.weight"]
        unchanged = {key: self.source.read(name) for key, name in source_names.items()}
        return Block.of(layout, layout.by_role(unchanged), stored)

    def table(self, role: str, rows: range | None = None) -> Iterator[Weight]:
        """Yield the `embedding` or the `head` in chunks of rows, quantized if the plan says so.

        A head that was rounded from statistics comes from the run, always whole. Anything else is
        rounded to nearest here.
        """
        stored_head = self._stored_head() if role == "head" else {}
        if stored_head:
            yield from self._stored_head_chunks(stored_head)
            return

        weight_format = self.plan.embedding if role == "embedding" else self.plan.head.weight
        if weight_format is None:
            yield from self._float_chunks(role, rows)
            return

        if weight_format.ggml_type:
            for chunk in self._float_chunks(role, rows):
                yield _in_packets(chunk.values, weight_format)
            return

        # One scale for the whole matrix must be known before the first chunk is rounded.
        peak = None
        if weight_format.per in ("tensor", "fused"):
            chunk_peaks = [absmax(chunk.values) for chunk in self._float_chunks(role, None)]
            peak = torch.stack(chunk_peaks).max()
        for chunk in self._float_chunks(role, rows):
            codes, scale, zero_point = quantize(chunk.values, weight_format, peak)
            chunk = replace(chunk, stored=codes, stored_scale=scale, zero_point=zero_point)
            yield chunk

    def outer(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor | None:
        """Read a float tensor outside the blocks, or return None if the model has no such tensor.

        Non-finite values are refused here, since no worker has checked these tensors.
        """
        if name == "final_norm.weight":
            smoothed = self._stored_head(prefix=name)
            if smoothed:
                return smoothed[name][rows]
        tensor = self.source.outer(name, rows)
        return None if tensor is None else check_finite(tensor, name)

    def outer_module(self, role: str, name: str) -> NamedTensors:
        """Yield the weight and any bias of a module outside the blocks, under a target's `name`."""
        if role in TABLES:
            for chunk in self.table(role):
                yield f"{name}.weight", chunk.values
        remaining = ("bias",) if role in TABLES else ("weight", "bias")
        for kind in remaining:
            tensor = self.outer(f"{role}.{kind}")
            if tensor is not None:
                yield f"{name}.{kind}", tensor

    def write_pth(self, path: Path, tensors: Callable[["Result"], NamedTensors]) -> None:
        """Stream `tensors(self)` into a torch file. A first call, on shapes, lays the file out."""
        write_pth(path, tensors(self.shapes()), tensors(self))

    def write_safetensors(self, path: Path, tensors: Callable[["Result"], NamedTensors]) -> int:
        """Stream `tensors(self)` into a safetensors file, and return the file's size.

        A first call of `tensors`, on shapes, lays the file out. A result that has only shapes
        writes nothing, and still returns the size.
        """
        if self.source.shapes_only:
            return safetensors_bytes(tensors(self))
        write_safetensors(path, tensors(self.shapes()), tensors(self))
        return path.stat().st_size

    def _stored_head(self, prefix: str = "head.") -> Tensors:
        """Return the tensors with this prefix from the run's file for the head, if it has one."""
        if not self.plan.stored_head:
            return {}
        stored: Tensors = {}
        if self.folder is not None:
            stored = load_file(self.folder / block_file(self.arch.blocks))
        elif self.source.shapes_only:
            shape = self.source.checkpoint[self.arch.outer["head.weight"]].shape
            stored = planned_head(shape, self.plan)
        device = "meta" if self.source.shapes_only else "cpu"
        names = [name for name in stored if name.startswith(prefix)]
        return {name: stored[name].to(device) for name in names}

    def _stored_head_chunks(self, stored_head: Tensors) -> Iterator[Weight]:
        """Split the stored head's codes and scales alike, and yield a weight for each chunk."""
        head = Weight.taken_from(stored_head, "head")
        for start in range(0, len(head.stored), self._chunk_rows):
            yield head.rows(slice(start, start + self._chunk_rows))

    def _float_chunks(self, role: str, rows: range | None) -> Iterator[Weight]:
        """Yield these rows of the float embedding or head in chunks. None means all rows."""
        if rows is None:
            matrix = self.source.checkpoint[self.arch.outer[f"{role}.weight"]]
            rows = range(matrix.shape[0])
        for start in range(rows.start, rows.stop, self._chunk_rows):
            chunk = slice(start, min(start + self._chunk_rows, rows.stop))
            values = self.outer(f"{role}.weight", chunk)
            assert values is not None
            yield Weight(values, bias=self.outer(f"{role}.bias", chunk))

    @property
    def _chunk_rows(self) -> int:
        return max(1, CHUNK_VALUES // self.arch.hidden_size)


def _in_packets(rows: torch.Tensor, fmt: WeightFormat) -> Weight:
    """Round some rows of a table to nearest, in one of llama.cpp's types."""
    if rows.is_meta:
        return empty_weight(len(rows), rows.shape[1], fmt)
    if fmt.searched:
        return searched_weight(rows, fmt, costs=None, global_scale=None)
    return Weight.of(fmt, *quantize(rows, fmt))


def _has_separate_head(source: Source, plan: Plan) -> bool:
    """Tell whether the export stores a head of its own. Two formats can't share a tied matrix."""
    return not source.tied or plan.head.weight != plan.embedding


def quantized_share(source: Source, plan: Plan) -> float:
    """Return the fraction of the export's values that the plan quantizes."""
    arch = source.arch
    table_values = arch.vocab_size * arch.embedding_size
    total_values = source.float_bytes / source.dtype.itemsize

    quantized_values = 0
    for index, linear in arch.linears():
        if plan.layer(index, linear).weight:
            quantized_values += prod(linear.shape)
    if plan.embedding:
        quantized_values += table_values
    if _has_separate_head(source, plan):
        if plan.head.weight:
            quantized_values += table_values
        if source.tied:
            total_values += table_values
    return quantized_values / total_values


def result_bytes(source: Source, plan: Plan) -> int:
    """Estimate the disk space that the plan's blocks take in the run folder."""
    return sum(block_result_bytes(source, plan, index) for index in range(source.arch.blocks))


def block_result_bytes(source: Source, plan: Plan, index: int) -> int:
    """Estimate the size of one stored block. It holds a float weight only if that is smoothed."""
    total = 0
    for linear in source.arch.block(index).linears.values():
        weight_format = plan.layer(index, linear).weight
        if weight_format and not plan.rounded_by_target:
            total += ceil(prod(linear.shape) * weight_format.bits / 8)
        elif plan.is_smoothed:
            total += prod(linear.shape) * source.dtype.itemsize
    return total


def export_bytes(source: Source, plan: Plan) -> int:
    """Estimate an export's size: its tensors, scales and side files, without file headers."""
    if plan.stores_importance:
        linears = source.arch.linears()
        return sum(_FLOAT32_BYTES * len(linear.keys) * linear.shape[-1] for _, linear in linears)
    side_file_bytes = sum(path.stat().st_size for path in source.side_files().values())
    return tensor_bytes(source, plan) + side_file_bytes


def expected_bytes(source: Source, plan: Plan) -> int:
    """Estimate an export's size. If a budget is yet to choose its types, it will be near that."""
    if plan.max_size and plan.has_measured_types:
        return min(plan.max_size, source.float_bytes)
    return export_bytes(source, plan)


def tensor_bytes(source: Source, plan: Plan) -> int:
    """Estimate the bytes of an export's tensors: the float size, less what each matrix saves."""
    source = source.in_type(plan.dtype)
    arch = source.arch
    float_bytes = source.dtype.itemsize
    table_shape = (arch.vocab_size, arch.embedding_size)
    total = float(source.float_bytes)

    matrices: list[tuple[tuple[int, ...], WeightFormat | None]] = [(table_shape, plan.embedding)]
    if _has_separate_head(source, plan):
        matrices.append((table_shape, plan.head.weight))
        if source.tied:
            total += prod(table_shape) * float_bytes
    if not plan.rounded_by_target:
        for index, linear in arch.linears():
            matrices.append((linear.shape, plan.layer(index, linear).weight))

    for shape, weight_format in matrices:
        if weight_format is None:
            continue
        # `bits` includes a group's scale, but not a row's.
        saved_per_value = float_bytes - weight_format.bits / 8
        if weight_format.per == "channel":
            saved_per_value -= _FLOAT32_BYTES / shape[-1]
        total -= prod(shape) * saved_per_value
    return ceil(total)
