"""Reading an hf export back."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, open_checkpoint
from distquant.quant.plan import WeightFormat
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers import BlockReader
from distquant.writers.bits import unpack_words
from distquant.writers.common import by_block, read_module
from distquant.writers.listing import Entry, list_tensor_files


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("*.safetensors"))


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    checkpoint = open_checkpoint(folder)
    blocks = by_block(checkpoint, shapes.source.stored_name(shapes.arch.family.blocks))
    return lambda i: _outer(checkpoint, shapes) if i is None else _block(blocks[i], shapes, i)


def _block(tensors: Checkpoint, shapes: Result, block: int) -> NamedTensors:
    arch, state = shapes.arch, _block_state(tensors, shapes)
    own = arch.block(block)
    for module, keys, linears in own.stored_modules():
        if fmt := shapes.plan.layer(block, linears[0]).weight:
            parts = own.unfuse(_dequantized(state, module, fmt), linears)
            yield from zip((f"{key}.weight" for key in keys), parts, strict=True)
        if (scale := state.pop(f"{module}.input_scale", None)) is not None:
            yield from ((f"{key}.input_scale", scale) for key in keys)
    for name in ("k_scale", "v_scale"):
        if (scale := state.pop(f"{arch.family.attention}.{name}", None)) is not None:
            yield name, scale
    yield from own.by_role(state).items()


def _block_state(tensors: Checkpoint, shapes: Result) -> dict[str, Tensor]:
    """By the model's own names."""
    state = {}
    for name, stored in tensors.items():
        for part, on_disk in shapes.arch.family.stored_as.items():
            name = f".{name}".replace(on_disk, part)[1:]
        state[name] = stored.read(ALL_ROWS)
    return state


def _dequantized(state: dict[str, Tensor], module: str, fmt: WeightFormat) -> Tensor:
    codes = state.pop(f"{module}.weight", None)
    if codes is None:
        columns = int(state.pop(f"{module}.weight_shape")[1])
        codes = unpack_words(state.pop(f"{module}.weight_packed"), fmt.codes.bits, columns)
    scale = state.pop(f"{module}.weight_scale").float()
    return decode(codes, scale.view(len(scale), -1))


def _outer(checkpoint: Checkpoint, shapes: Result) -> NamedTensors:
    modules = {role: shapes.source.stored_name(m) for role, m in shapes.arch.family.outer.items()}
    for role, module in modules.items():
        yield from read_module(checkpoint, module, role)
    if shapes.source.tied:
        yield from read_module(checkpoint, modules["embedding"], "head")
