"""Reading a Hugging Face folder of ours back, in any dialect."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, open_checkpoint
from distquant.model.formats.stacks import stacked_names, taken_apart
from distquant.model.layout import unfuse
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
    opened = dialect, open_checkpoint(folder), shapes
    return lambda index: _outer(*opened) if index is None else _block(*opened, index)


def _block(dialect: Dialect, checkpoint: Checkpoint, shapes: Result, block: int) -> NamedTensors:
    own = shapes.arch.block(block)
    caches = {f"{own.attention}.{dialect.cache_scale.format(c)}": f"{c}_scale" for c in "kv"}
    state = _block_state(checkpoint, shapes, block, caches)
    for module, keys, linears in own.stored_modules():
        if fmt := shapes.plan.layer(block, linears[0]).weight:
            names = {kind: f"{module}.{kind}" for kind in ("weight", *_QUANTIZED)}
            weight = dialect.unpack({k: state.pop(n) for k, n in names.items() if n in state}, fmt)
            for key, part in zip(keys, unfuse(linears, weight.floats()), strict=True):
                small = {
                    "weight": part,
                    "input_scale": weight.input_scale,
                    "smoother": weight.smoother,
                }
                yield from ((f"{key}.{kind}", t) for kind, t in small.items() if t is not None)
    yield from ((key, state.pop(name)) for name, key in caches.items() if name in state)
    yield from own.by_role(state).items()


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
