"""The rank files put together again."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, open_file
from distquant.model.formats.packing import unpack_int4
from distquant.quant.formats import W4
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers import BlockReader
from distquant.writers.common import by_block, read_module, row_slices
from distquant.writers.tensorrt_llm import names


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    @cache
    def ranks(stage: int) -> list[Checkpoint]:
        return [open_file(folder / names.rank_file(layout, stage, p)) for p in range(layout.tp)]

    @cache
    def blocks(stage: int) -> list[dict[int, Checkpoint]]:
        return [by_block(file, names.LAYERS) for file in ranks(stage)]

    def read(block: int | None) -> NamedTensors:
        if block is None:
            return _outer(ranks(0), ranks(layout.pp - 1), shapes)
        stage, number = divmod(block, shapes.arch.blocks // layout.pp)
        return _block([file[number] for file in blocks(stage)], shapes)

    return read


def _outer(first: list[Checkpoint], last: list[Checkpoint], shapes: Result) -> NamedTensors:
    for role in ("embedding", "positions"):
        yield from _table(first, shapes, role)
    yield from read_module(first[0], names.OUTER["embedding_norm"], "embedding_norm")
    yield from read_module(last[0], names.OUTER["final_norm"], "final_norm")
    yield from _table(last, shapes, "head")


def _block(files: list[Checkpoint], shapes: Result) -> NamedTensors:
    """`files` are each rank's tensors of one block."""
    arch = shapes.arch
    for role, module in names.norms(arch).items():
        yield from read_module(files[0], module, role)
    for module, linears in names.linears(arch).items():
        parts = [_module(file, module) for file in files]
        join = _row_layer if module in names.ROW_MODULES else _column_layer
        for expert in range(len(linears[0].keys)):
            own = [_expert(part, expert) for part in parts] if linears[0].experts else parts
            yield from join(own, shapes, {each.keys[expert]: each.role for each in linears})
    if stored := files[0].get(names.KV_SCALE):
        yield from ((name, stored.read(ALL_ROWS)) for name in ("k_scale", "v_scale"))


def _module(file: Checkpoint, module: str) -> dict[str, Tensor]:
    found = {name.rpartition("."): stored for name, stored in file.items()}
    return {kind: s.read(ALL_ROWS) for (owner, _, kind), s in found.items() if owner == module}


def _expert(module: dict[str, Tensor], number: int) -> dict[str, Tensor]:
    return {kind: t if kind in names.OF_THE_INPUT else t[number] for kind, t in module.items()}


def _table(files: list[Checkpoint], shapes: Result, role: str) -> NamedTensors:
    for kind in ("weight", "bias"):
        for part, file in enumerate(files):
            if stored := file.get(f"{names.OUTER[role]}.{kind}"):
                count = len(names.table_rows(shapes.arch, role, len(files), part)[0])
                chunks = row_slices((count, *stored.shape[1:]))
                yield from ((f"{role}.{kind}", stored.read(rows)) for rows in chunks)


def _row_layer(
    parts: list[dict[str, Tensor]], shapes: Result, roles: dict[str, str]
) -> NamedTensors:
    (role,) = roles
    yield f"{role}.weight", torch.cat([_real(part, shapes) for part in parts], 1)
    if "bias" in parts[0]:
        yield f"{role}.bias", parts[0]["bias"]
    yield from _input_scales(role, parts)


def _column_layer(
    parts: list[dict[str, Tensor]], shapes: Result, roles: dict[str, str]
) -> NamedTensors:
    """`roles` go by the keys of the matrices that are fused in the module."""
    shares = [
        [names.share(shapes.arch, role, len(parts), part) for role in roles.values()]
        for part in range(len(parts))
    ]
    sizes = [share.stop - share.start for share in shares[0]]
    whole = {"weight": [_real(part, shapes) for part in parts]}
    if "bias" in parts[0]:
        whole["bias"] = [part["bias"] for part in parts]
    for position, role in enumerate(roles):
        for kind, tensors in whole.items():
            # Keyed by where they start, since several ranks may hold one KV head.
            pieces = {
                own[position].start: tensor.split(sizes)[position]
                for own, tensor in zip(shares, tensors, strict=True)
            }
            yield f"{role}.{kind}", torch.cat(list(pieces.values()))
        yield from _input_scales(role, parts[:1])


def _real(module: dict[str, Tensor], shapes: Result) -> Tensor:
    name = names.algorithm(shapes.plan).scale
    if name is None or name not in module:
        return module["weight"]
    if shapes.plan.attention.scheme == W4:
        return decode(unpack_int4(module["weight"].T).T, module[name])
    return module["weight"].float().mul_(module[name].reshape(-1, 1))


def _input_scales(role: str, parts: list[dict[str, Tensor]]) -> NamedTensors:
    """`parts` share out the input's channels. A vector of ones stands for no smoother."""
    if names.INPUT_SCALE in parts[0]:
        yield f"{role}.input_scale", parts[0][names.INPUT_SCALE]
    for name in parts[0].keys() & {names.MULTIPLIER, names.DIVISOR}:
        vector = torch.cat([part[name].flatten() for part in parts]).float()
        if (vector != 1).any():
            yield f"{role}.smoother", vector if name == names.DIVISOR else vector.reciprocal()
