"""Reading an hf export back."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, open_checkpoint
from distquant.model.formats.packing import powers_of, unpack_fp4, unpack_words
from distquant.model.formats.stacks import stacked_names, taken_apart
from distquant.model.layout import unfuse
from distquant.quant.formats import WeightFormat
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers import BlockReader
from distquant.writers.common import row_slices
from distquant.writers.listing import Entry, list_tensor_files

_QUANTIZED = (
    *("weight_packed", "weight_shape", "weight_scale", "weight_global_scale"),
    *("input_scale", "input_global_scale"),
)
_MXFP4_STACKS = {"_blocks": "weight_packed", "_scales": "weight_scale"}  # gpt-oss's
_CACHE_SCALES = ("k_scale", "v_scale")


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("*.safetensors"))


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    checkpoint = open_checkpoint(folder)
    return lambda i: _outer(checkpoint, shapes) if i is None else _block(checkpoint, shapes, i)


def _block(checkpoint: Checkpoint, shapes: Result, block: int) -> NamedTensors:
    own, state = shapes.arch.block(block), _block_state(checkpoint, shapes, block)
    for module, keys, linears in own.stored_modules():
        if fmt := shapes.plan.layer(block, linears[0]).weight:
            parts = unfuse(linears, _dequantized(state, module, fmt))
            yield from zip((f"{key}.weight" for key in keys), parts, strict=True)
        if (scale := state.pop(f"{module}.input_global_scale", None)) is not None:
            yield from ((f"{key}.input_scale", 1 / scale) for key in keys)
        if (scale := state.pop(f"{module}.input_scale", None)) is not None:
            yield from ((f"{key}.input_scale", scale) for key in keys)
    for name in _CACHE_SCALES:
        if (scale := state.pop(f"{own.attention}.{name}", None)) is not None:
            yield name, scale
    yield from own.by_role(state).items()


def _block_state(checkpoint: Checkpoint, shapes: Result, block: int) -> dict[str, Tensor]:
    """By the model's own names, from the block's root."""
    layout, source = shapes.arch.block(block), shapes.source

    def stored(name: str) -> Stored | None:
        return checkpoint.get(source.stored_name(f"{shapes.arch.family.blocks}.{block}.{name}"))

    names = [*source.block_names(block), *(f"{layout.attention}.{name}" for name in _CACHE_SCALES)]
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


def _dequantized(state: dict[str, Tensor], module: str, fmt: WeightFormat) -> Tensor:
    codes, scale = state.pop(f"{module}.weight", None), state.pop(f"{module}.weight_scale")
    if fmt.number == "fp4":
        codes = unpack_fp4(state.pop(f"{module}.weight_packed").flatten(1))
    elif codes is None:
        columns = int(state.pop(f"{module}.weight_shape")[1])
        codes = unpack_words(state.pop(f"{module}.weight_packed"), fmt.codes.bits, columns)
    scale = powers_of(scale) if fmt.scale == "e8m0" else scale.float().view(len(scale), -1)
    if fmt.per == "block":
        scale = scale.repeat_interleave(fmt.group_size or 1, 0)[: len(codes)]
    return decode(codes, scale / state.pop(f"{module}.weight_global_scale", 1.0))


def _outer(checkpoint: Checkpoint, shapes: Result) -> NamedTensors:
    names = dict(shapes.arch.outer)
    if shapes.source.tied:
        names["head.weight"] = names["embedding.weight"]
    for key, name in names.items():
        if stored := checkpoint.get(shapes.source.stored_name(name)):
            chunks = row_slices(stored.shape) if stored.shape else [ALL_ROWS]
            yield from ((key, stored.read(rows)) for rows in chunks)
