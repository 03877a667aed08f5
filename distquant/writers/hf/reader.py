"""Reads back a Hugging Face folder that distquant wrote, in any dialect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, open_checkpoint
from distquant.model.formats.packing import pack_int4
from distquant.model.formats.stacks import split_stack, stacked_names
from distquant.model.layout import ExpertsForm, Linear, Tensors, unfuse
from distquant.quant.formats import WeightFormat
from distquant.quant.head import HEAD_INPUT_SCALE
from distquant.quant.weight import Weight
from distquant.store.result import Result
from distquant.writers.common import row_slices
from distquant.writers.hf.weights import Dialect
from distquant.writers.listing import Entry, list_tensor_files

# In one dialect or another, a quantized module has these tensors besides its `weight` and `bias`.
_QUANTIZATION_TENSORS = (
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_global_scale",
    "input_scale",
    "input_global_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_zero_point",
    "pre_quant_scale",
)
# This maps the endings of gpt-oss's stacks to the tensors that they hold for each expert.
_MXFP4_STACKS = {"_blocks": "weight_packed", "_scales": "weight_scale"}


def contents(folder: Path) -> Iterable[Entry]:
    """List the tensors in a folder's safetensors files."""
    return list_tensor_files(folder.glob("*.safetensors"))


def open_folder(dialect: Dialect, folder: Path, shapes: Result) -> "FolderReader":
    """Open an export's shards. `shapes` is the result that it was written from, without values."""
    return FolderReader(dialect, open_checkpoint(folder), shapes)


@dataclass(frozen=True)
class FolderReader:
    """An open export, whose tensors are read one block at a time and named by role."""

    dialect: Dialect
    checkpoint: Checkpoint
    shapes: Result

    def floats(self, index: int | None) -> NamedTensors:
        """Yield a block's tensors dequantized, or for None, the tensors outside the blocks."""
        if index is None:
            yield from self._outer()
            return
        for name, value in self._block(index, torch.device("cpu")):
            if isinstance(value, Weight):
                yield f"{name}.weight", value.floats()
            else:
                yield name, value

    def codes(self, index: int, device: torch.device) -> NamedTensors:
        """Yield a block's tensors with its matrices in codes and scales, as a result holds them."""
        for name, value in self._block(index, device):
            if isinstance(value, Weight):
                yield from value.to_tensors(name).items()
            else:
                yield name, value

    def _block(self, index: int, device: torch.device) -> Iterator[tuple[str, Weight | Tensor]]:
        """Yield each quantized matrix of a block as a `Weight`, and all else as plain tensors."""
        layout = self.shapes.arch.block(index)
        kv_scale_roles = {
            f"{layout.attention}.{self.dialect.k_scale_name}": "k_scale",
            f"{layout.attention}.{self.dialect.v_scale_name}": "v_scale",
        }
        tensors = self._read_block(index, kv_scale_roles)

        for module, keys, linears in layout.stored_modules():
            weight_format = self.shapes.plan.layer(index, linears[0]).weight
            if weight_format is None:
                continue
            weight = self._take_module(tensors, module, linears[0], weight_format, device)
            for key, part in zip(keys, _split_rows(weight, weight_format, linears), strict=True):
                yield key, part
                if weight.input_scale is not None:
                    yield f"{key}.input_scale", weight.input_scale
                if weight.smoother is not None:
                    yield f"{key}.smoother", weight.smoother

        for name, role in kv_scale_roles.items():
            if name in tensors:
                yield role, tensors.pop(name)
        yield from layout.by_role(tensors).items()

    def _take_module(
        self,
        tensors: Tensors,
        module: str,
        linear: Linear,
        weight_format: WeightFormat,
        device: torch.device,
    ) -> Weight:
        """Take a quantized module out of a block's `tensors`, and unpack it.

        A dense layer is unpacked on `device`. Experts are many and small, so they stay on the host
        until they are stacked.
        """
        packed = {}
        for kind in ("weight", *_QUANTIZATION_TENSORS):
            tensor = tensors.pop(f"{module}.{kind}", None)
            if tensor is None:
                continue
            stays_on_host = linear.experts or kind == "weight_shape"
            packed[kind] = tensor if stays_on_host else tensor.to(device)
        weight = self.dialect.unpack(packed, weight_format)

        # A block's INT4 experts would take twice the memory with a byte for each code.
        is_unpacked_int4 = weight_format.number == "int4" and weight.kind == "codes"
        if linear.experts and is_unpacked_int4 and weight.stored.shape[-1] % 2 == 0:
            return replace(weight, stored=pack_int4(weight.stored), kind="int4")
        return weight

    def _read_block(self, index: int, kv_scale_names: Iterable[str]) -> Tensors:
        """Read all that the export holds of a block, named relative to it, with experts apart."""
        layout = self.shapes.arch.block(index)
        names = [*self.shapes.source.block_names(index), *kv_scale_names]
        for module, _, _ in layout.stored_modules():
            names += [f"{module}.{kind}" for kind in _QUANTIZATION_TENSORS]

        present = {}
        for name in names:
            stored = self._find(index, name)
            if stored is not None:
                present[name] = stored
        if layout.form:
            present.update(self._unstacked_experts(index, layout.form))
        return {name: stored.read(ALL_ROWS) for name, stored in present.items()}

    def _unstacked_experts(self, index: int, form: ExpertsForm) -> dict[str, Stored]:
        """Return a view for each expert into those of a block's tensors that are stored stacked."""
        views = {}
        for name, layers, kind in stacked_names(form):
            float_stack = self._find(index, name)
            if float_stack is not None:
                transposed = self.shapes.source.names.is_transposed(form, name)
                views.update(split_stack(float_stack, form, layers, kind, transposed))

            for ending, packed_kind in _MXFP4_STACKS.items():
                mxfp4_stack = self._find(index, name + ending)
                if mxfp4_stack is not None:
                    views.update(split_stack(mxfp4_stack, form, layers, packed_kind, False))
        return views

    def _find(self, index: int, name: str) -> Stored | None:
        """Look up a tensor of block `index`, by the model's name for it relative to the block."""
        full_name = f"{self.shapes.arch.family.blocks}.{index}.{name}"
        return self.checkpoint.get(self.shapes.source.stored_name(full_name))

    def _outer(self) -> NamedTensors:
        """Yield the tensors outside the blocks as floats, in chunks of rows."""
        model_names = dict(self.shapes.arch.outer)
        head_format = self.shapes.plan.head.weight
        if head_format:
            head_name = self.shapes.source.stored_name(model_names.pop("head.weight"))
            head_prefix = head_name.removesuffix("weight")
            yield from self._dequantized_head(head_prefix, head_format)
        elif self.shapes.source.tied:
            model_names["head.weight"] = model_names["embedding.weight"]

        for key, name in model_names.items():
            stored = self.checkpoint.get(self.shapes.source.stored_name(name))
            if stored is None:
                continue
            chunks = row_slices(stored.shape) if stored.shape else [ALL_ROWS]
            for rows in chunks:
                yield key, stored.read(rows)

    def _dequantized_head(self, prefix: str, head_format: WeightFormat) -> NamedTensors:
        """Yield a quantized head as floats, in chunks of rows. Its tensors' names have `prefix`."""
        head = self.dialect.unpack(self._read_under(prefix), head_format)
        for rows in row_slices(head.stored.shape):
            yield "head.weight", head.rows(rows).floats()
        if head.input_scale is not None:
            yield HEAD_INPUT_SCALE, head.input_scale

    def _read_under(self, prefix: str) -> Tensors:
        """Read every tensor whose name starts with `prefix`, and key it by the rest of the name."""
        return {
            name.removeprefix(prefix): stored.read(ALL_ROWS)
            for name, stored in self.checkpoint.items()
            if name.startswith(prefix)
        }


def _split_rows(weight: Weight, weight_format: WeightFormat, linears: list[Linear]) -> list[Weight]:
    """Split one module's matrix among the layers that it holds, such as Q, K and V."""
    parts = [replace(weight, stored=codes) for codes in unfuse(linears, weight.stored)]
    if weight_format.per in ("tensor", "fused"):  # The layers share the whole matrix's one scale.
        return parts

    if weight.stored_scale is not None:
        for number, scale in enumerate(unfuse(linears, weight.stored_scale)):
            parts[number] = replace(parts[number], stored_scale=scale)
    if weight.zero_point is not None:
        for number, zero_point in enumerate(unfuse(linears, weight.zero_point)):
            parts[number] = replace(parts[number], zero_point=zero_point)
    return parts
