"""Reading an hf export back."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import Layout
from distquant.model.formats.checkpoint import Checkpoint, open_checkpoint
from distquant.model.source import ALL_ROWS
from distquant.quant.plan import WeightFormat
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers.common import row_slices
from distquant.writers.hf.packing import unpack
from distquant.writers.listing import Entry, list_tensor_files


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("*.safetensors"))


def read_back(folder: Path, shapes: Result, layout: Layout, block: int | None) -> NamedTensors:
    checkpoint, arch = open_checkpoint(folder), shapes.arch
    if block is None:
        yield from _outer(checkpoint, shapes)
        return
    state = _block_state(checkpoint, shapes, block)
    for module, roles in arch.family.linears.items():
        if fmt := shapes.plan.layer(block, roles[0]).weight:
            yield from arch.by_role({f"{module}.weight": _dequantized(state, module, fmt)}).items()
        if f"{module}.input_scale" in state:
            yield from ((f"{role}.input_scale", state[f"{module}.input_scale"]) for role in roles)
    yield from arch.by_role(state).items()
    for name in ("k_scale", "v_scale"):
        if f"{arch.family.attention}.{name}" in state:
            yield name, state[f"{arch.family.attention}.{name}"]


def _block_state(checkpoint: Checkpoint, shapes: Result, block: int) -> dict[str, Tensor]:
    """By the model's own names, from the block's root."""
    family, state = shapes.arch.family, {}
    prefix = shapes.source.stored_name(f"{family.blocks}.{block}.")
    for name in (name for name in checkpoint if name.startswith(prefix)):
        own = name
        for part, stored in family.stored_as.items():
            own = own.replace(stored, part)
        state[own.removeprefix(prefix)] = checkpoint[name].read(ALL_ROWS)
    return state


def _dequantized(state: dict[str, Tensor], module: str, fmt: WeightFormat) -> Tensor:
    codes = state.pop(f"{module}.weight", None)
    if codes is None:
        columns = int(state[f"{module}.weight_shape"][1])
        codes = unpack(state[f"{module}.weight_packed"], fmt.number, columns)
    scale = state[f"{module}.weight_scale"].float()
    return decode(codes, scale.view(len(scale), -1))


def _outer(checkpoint: Checkpoint, shapes: Result) -> NamedTensors:
    modules = shapes.arch.family.outer
    for role, module in modules.items():
        for kind in ("weight", "bias"):
            tied = shapes.source.tied and (role, kind) == ("head", "weight")
            name = f"{modules['embedding'] if tied else module}.{kind}"
            if stored := checkpoint.get(shapes.source.stored_name(name)):
                for rows in row_slices(stored.shape):
                    yield f"{role}.{kind}", stored.read(rows)
