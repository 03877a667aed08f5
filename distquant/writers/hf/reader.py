"""Reading a Hugging Face folder of ours back, in any dialect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, open_checkpoint
from distquant.model.formats.packing import pack_int4
from distquant.model.formats.stacks import stacked_names, taken_apart
from distquant.model.layout import Linear, unfuse
from distquant.quant.formats import WeightFormat
from distquant.quant.weight import Weight
from distquant.store.result import Result
from distquant.writers import BlockReader
from distquant.writers.common import row_slices
from distquant.writers.hf.weights import Dialect
from distquant.writers.listing import Entry, list_tensor_files

_QUANTIZED = (
    *("weight_packed", "weight_shape", "weight_scale", "weight_global_scale"),
    *("input_scale", "input_global_scale", "weight_scale_2", "weight_scale_inv"),
    *("weight_zero_point", "pre_quant_scale"),
)
_MXFP4_STACKS = {"_blocks": "weight_packed", "_scales": "weight_scale"}  # gpt-oss's


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("*.safetensors"))


def block_reader(dialect: Dialect, folder: Path, shapes: Result) -> BlockReader:
    return _Reader(dialect, open_checkpoint(folder), shapes)


@dataclass(frozen=True)
class _Reader:
    dialect: Dialect
    checkpoint: Checkpoint
    shapes: Result

    def __call__(self, index: int | None) -> NamedTensors:
        if index is None:
            yield from _outer(self.dialect, self.checkpoint, self.shapes)
            return
        for name, found in self._block(index, torch.device("cpu")):
            if isinstance(found, Weight):
                yield f"{name}.weight", found.floats()
            else:
                yield name, found

    def codes(self, index: int, device: torch.device) -> NamedTensors:
        """Read a block with its matrices still in codes and scales, as a result holds them."""
        for name, found in self._block(index, device):
            if isinstance(found, Weight):
                yield from found.to_tensors(name).items()
            else:
                yield name, found

    def _block(self, index: int, device: torch.device) -> Iterator[tuple[str, Weight | Tensor]]:
        """Dense layers are unpacked on `device`. Experts are many and small, so they stay on the
        host until they are stacked."""
        layout = self.shapes.arch.block(index)
        caches = {
            f"{layout.attention}.{self.dialect.cache_scale.format(letter)}": f"{letter}_scale"
            for letter in "kv"
        }
        state = _block_state(self.checkpoint, self.shapes, index, caches)
        for module, keys, linears in layout.stored_modules():
            fmt = self.shapes.plan.layer(index, linears[0]).weight
            if fmt is None:
                continue
            packed = {}
            for kind in ("weight", *_QUANTIZED):
                if (tensor := state.pop(f"{module}.{kind}", None)) is not None:
                    stays = linears[0].experts or kind == "weight_shape"
                    packed[kind] = tensor if stays else tensor.to(device)
            weight = self.dialect.unpack(packed, fmt)
            if linears[0].experts and fmt.number == "int4" and weight.kind == "codes":
                weight = _two_to_a_byte(weight)
            for key, part in zip(keys, _unfused(weight, fmt, linears), strict=True):
                yield key, part
                if weight.input_scale is not None:
                    yield f"{key}.input_scale", weight.input_scale
                if weight.smoother is not None:
                    yield f"{key}.smoother", weight.smoother
        yield from ((key, state.pop(name)) for name, key in caches.items() if name in state)
        yield from layout.by_role(state).items()


def _two_to_a_byte(weight: Weight) -> Weight:
    if weight.stored.shape[-1] % 2:
        return weight
    return replace(weight, stored=pack_int4(weight.stored), kind="int4")


def _unfused(weight: Weight, fmt: WeightFormat, linears: list[Linear]) -> list[Weight]:
    """Split one module's rows among its layers. They share any scale for a whole matrix."""
    by_row = {"stored": unfuse(linears, weight.stored)}
    for name in ("stored_scale", "zero_point"):
        tensor = getattr(weight, name)
        if tensor is not None and fmt.per not in ("tensor", "fused"):
            by_row[name] = unfuse(linears, tensor)
    return [
        replace(weight, **{name: parts[number] for name, parts in by_row.items()})  # type: ignore[arg-type]
        for number in range(len(linears))
    ]


def _block_state(
    checkpoint: Checkpoint, shapes: Result, block: int, more: Iterable[str]
) -> dict[str, Tensor]:
    """By the model's own names, from the block's root."""
    layout, source = shapes.arch.block(block), shapes.source

    def stored(name: str) -> Stored | None:
        return checkpoint.get(source.stored_name(f"{shapes.arch.family.blocks}.{block}.{name}"))

    names = [*source.block_names(block), *more]
    names += [f"{module}.{kind}" for module, *_ in layout.stored_modules() for kind in _QUANTIZED]
    found = {name: tensor for name in names if (tensor := stored(name))}
    if form := layout.form:
        for name, layers, kind in stacked_names(form):
            if stack := stored(name):
                found |= taken_apart(
                    stack, form, layers, kind, source.names.is_transposed(form, name)
                )
            for ending, own in _MXFP4_STACKS.items():
                if stack := stored(name + ending):
                    found |= taken_apart(stack, form, layers, own, transposed=False)
    return {name: tensor.read(ALL_ROWS) for name, tensor in found.items()}


def _outer(dialect: Dialect, checkpoint: Checkpoint, shapes: Result) -> NamedTensors:
    names = dict(shapes.arch.outer)
    if fmt := shapes.plan.head.weight:
        module = names.pop("head.weight").removesuffix("weight")
        own = {n.removeprefix(module): s for n, s in checkpoint.items() if n.startswith(module)}
        head = dialect.unpack({kind: stored.read(ALL_ROWS) for kind, stored in own.items()}, fmt)
        for rows in row_slices(head.stored.shape):
            parts = {name: tensor[rows] for name, tensor in head.to_tensors("head").items()}
            yield "head.weight", Weight.taken_from(parts, "head").floats()
    elif shapes.source.tied:
        names["head.weight"] = names["embedding.weight"]
    for key, name in names.items():
        if stored := checkpoint.get(shapes.source.stored_name(name)):
            chunks = row_slices(stored.shape) if stored.shape else [ALL_ROWS]
            yield from ((key, stored.read(rows)) for rows in chunks)
