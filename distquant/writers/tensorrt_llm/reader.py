"""The rank files put together again."""

from pathlib import Path

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import Layout
from distquant.model.formats.checkpoint import Checkpoint, open_file
from distquant.model.source import ALL_ROWS
from distquant.quant.rounding import decode
from distquant.store.result import CHUNK_VALUES, Result
from distquant.writers.bits import unpack_int4
from distquant.writers.tensorrt_llm import names


def read_back(folder: Path, shapes: Result, layout: Layout, block: int | None) -> NamedTensors:
    def ranks(stage: int) -> list[Checkpoint]:
        return [open_file(folder / names.rank_file(layout, stage, p)) for p in range(layout.tp)]

    if block is None:
        first, last = ranks(0), ranks(layout.pp - 1)
        for role in ("embedding", "positions"):
            yield from _table(first, shapes, role)
        yield from _norm(first[0], "embedding_norm", names.OUTER["embedding_norm"])
        yield from _norm(last[0], "final_norm", names.OUTER["final_norm"])
        yield from _table(last, shapes, "head")
        return
    arch = shapes.arch
    files = ranks(block * layout.pp // arch.blocks)
    prefix = names.layer_prefix(arch, layout, block)
    for role, module in names.norms(arch.family).items():
        yield from _norm(files[0], role, prefix + module)
    for module, roles in names.linears(arch.family).items():
        parts = [_module(file, prefix + module) for file in files]
        join = _row_layer if roles[0] in names.ROW_ROLES else _column_layer
        experts = names.experts_in(arch.family, module)
        for number, expert in enumerate(experts or [""]):
            own = [_expert(part, number) for part in parts] if experts else parts
            yield from ((expert + name, tensor) for name, tensor in join(own, shapes, roles))
    if stored := files[0].get(prefix + names.KV_SCALE):
        yield from ((name, stored.read(ALL_ROWS)) for name in ("k_scale", "v_scale"))


def _module(file: Checkpoint, module: str) -> dict[str, Tensor]:
    found = {name.rpartition("."): stored for name, stored in file.items()}
    return {kind: s.read(ALL_ROWS) for (owner, _, kind), s in found.items() if owner == module}


def _expert(module: dict[str, Tensor], number: int) -> dict[str, Tensor]:
    return {kind: t if kind in names.OF_THE_INPUT else t[number] for kind, t in module.items()}


def _norm(file: Checkpoint, role: str, module: str) -> NamedTensors:
    for kind in ("weight", "bias"):
        if stored := file.get(f"{module}.{kind}"):
            yield f"{role}.{kind}", stored.read(ALL_ROWS)


def _table(files: list[Checkpoint], shapes: Result, role: str) -> NamedTensors:
    step = max(1, CHUNK_VALUES // shapes.arch.width)
    for kind in ("weight", "bias"):
        for part, file in enumerate(files):
            if stored := file.get(f"{names.OUTER[role]}.{kind}"):
                count = len(names.table_rows(shapes.arch, role, len(files), part)[0])
                for start in range(0, count, step):
                    yield f"{role}.{kind}", stored.read(slice(start, min(start + step, count)))


def _row_layer(
    parts: list[dict[str, Tensor]], shapes: Result, roles: tuple[str, ...]
) -> NamedTensors:
    (role,) = roles
    yield f"{role}.weight", torch.cat([_real(part, shapes) for part in parts], 1)
    if "bias" in parts[0]:
        yield f"{role}.bias", parts[0]["bias"]
    yield from _input_scales(role, parts)


def _column_layer(
    parts: list[dict[str, Tensor]], shapes: Result, roles: tuple[str, ...]
) -> NamedTensors:
    shares = [
        [names.share(shapes.arch, role, len(parts), part) for role in roles]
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
    name = names.ALGORITHMS[shapes.plan.recipe].scale
    if name is None or name not in module:
        return module["weight"]
    if shapes.plan.recipe == "w4":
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
