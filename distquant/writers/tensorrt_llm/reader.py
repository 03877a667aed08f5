"""Reading a TensorRT-LLM checkpoint back, by joining its ranks' parts into whole tensors."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, open_file
from distquant.model.formats.packing import unpack_int4
from distquant.model.layout import Tensors
from distquant.quant.formats import W4
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers import BlockReader
from distquant.writers.common import by_block, read_module, row_slices
from distquant.writers.tensorrt_llm import names


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block of the export, or the tensors outside the blocks."""

    @cache
    def rank_files(stage: int) -> list[Checkpoint]:
        file_names = [names.rank_file(layout, stage, tp_rank) for tp_rank in range(layout.tp)]
        return [open_file(folder / name) for name in file_names]

    @cache
    def blocks_by_rank(stage: int) -> list[dict[int, Checkpoint]]:
        return [by_block(file, names.LAYERS) for file in rank_files(stage)]

    def read(block: int | None) -> NamedTensors:
        if block is None:
            return _read_outer(rank_files(0), rank_files(layout.pp - 1), shapes)
        stage, index_in_stage = divmod(block, shapes.arch.blocks // layout.pp)
        return _read_block([blocks[index_in_stage] for blocks in blocks_by_rank(stage)], shapes)

    return read


def _read_outer(
    first_stage: list[Checkpoint], last_stage: list[Checkpoint], shapes: Result
) -> NamedTensors:
    """Yield the tensors outside the blocks, from the ranks of the first and the last stage."""
    yield from _read_table(first_stage, shapes, "embedding")
    yield from _read_table(first_stage, shapes, "positions")
    yield from read_module(first_stage[0], names.OUTER["embedding_norm"], "embedding_norm")
    yield from read_module(last_stage[0], names.OUTER["final_norm"], "final_norm")
    yield from _read_table(last_stage, shapes, "head")


def _read_table(ranks: list[Checkpoint], shapes: Result, role: str) -> NamedTensors:
    """Yield an embedding or the head, and any bias, in chunks of rows and without the padding."""
    for kind in ("weight", "bias"):
        for tp_rank, file in enumerate(ranks):
            stored = file.get(f"{names.OUTER[role]}.{kind}")
            if stored is None:
                continue
            real_rows, _ = names.table_rows(shapes.arch, role, len(ranks), tp_rank)
            for rows in row_slices((len(real_rows), *stored.shape[1:])):
                yield f"{role}.{kind}", stored.read(rows)


def _read_block(ranks: list[Checkpoint], shapes: Result) -> NamedTensors:
    """Yield one block's whole, dequantized tensors by role, from each rank's part of that block."""
    for role, module in names.norm_modules(shapes.arch).items():
        yield from read_module(ranks[0], module, role)

    for module, linears in names.linear_modules(shapes.arch).items():
        module_parts = [_read_module_tensors(file, module) for file in ranks]
        for expert in range(len(linears[0].keys)):  # A dense module counts as one expert here.
            parts = module_parts
            if linears[0].experts:
                parts = [_select_expert(part, expert) for part in module_parts]
            roles_by_key = {linear.keys[expert]: linear.role for linear in linears}
            if module in names.ROW_PARALLEL:
                yield from _join_row_parallel(parts, shapes, linears[0].keys[expert])
            else:
                yield from _join_column_parallel(parts, shapes, roles_by_key)

    kv_scale = ranks[0].get(names.KV_SCALE)
    if kv_scale is not None:
        yield "k_scale", kv_scale.read(ALL_ROWS)
        yield "v_scale", kv_scale.read(ALL_ROWS)


def _read_module_tensors(file: Checkpoint, module: str) -> Tensors:
    """Return all of a module's tensors, by the last part of their names, such as `weight`."""
    tensors = {}
    for name, stored in file.items():
        owner, _, kind = name.rpartition(".")
        if owner == module:
            tensors[kind] = stored.read(ALL_ROWS)
    return tensors


def _select_expert(stacked: Tensors, expert: int) -> Tensors:
    """Return one expert's tensors from a module's stacked ones. Input scales are shared by all."""
    return {
        kind: tensor if kind in names.INPUT_TENSORS else tensor[expert]
        for kind, tensor in stacked.items()
    }


def _join_row_parallel(parts: list[Tensors], shapes: Result, key: str) -> NamedTensors:
    """Yield the whole tensors of the layer `key`, of which each rank holds some input columns."""
    yield f"{key}.weight", torch.cat([_dequantize(part, shapes) for part in parts], dim=1)
    if "bias" in parts[0]:
        yield f"{key}.bias", parts[0]["bias"]
    yield from _read_input_scales(key, parts)


def _join_column_parallel(
    parts: list[Tensors], shapes: Result, roles_by_key: dict[str, str]
) -> NamedTensors:
    """Yield the whole tensors of each layer in a fused module whose outputs the ranks split.

    Each of the `parts` is one rank's module, with its rows of the fused layers one after another.
    `roles_by_key` lists those layers in that order.
    """
    tp = len(parts)
    fused_by_kind = {"weight": [_dequantize(part, shapes) for part in parts]}
    if "bias" in parts[0]:
        fused_by_kind["bias"] = [part["bias"] for part in parts]

    first_row = 0
    for key, role in roles_by_key.items():
        channels = [names.rank_channels(shapes.arch, role, tp, tp_rank) for tp_rank in range(tp)]
        rows_per_rank = channels[0].stop - channels[0].start
        rows = slice(first_row, first_row + rows_per_rank)
        for kind, fused_by_rank in fused_by_kind.items():
            # Several ranks may hold the same KV head. Keying the pieces by their start keeps one.
            pieces = {}
            for rank_channels, fused in zip(channels, fused_by_rank, strict=True):
                pieces[rank_channels.start] = fused[rows]
            yield f"{key}.{kind}", torch.cat(list(pieces.values()))
        # Every rank has the whole input, so the first rank's input scales are complete.
        yield from _read_input_scales(key, parts[:1])
        first_row = rows.stop


def _dequantize(module: Tensors, shapes: Result) -> Tensor:
    """Return the real [out, in] weight of one rank's module, which may be in float already."""
    scale_name = names.algorithm_for(shapes.plan).scale_name
    if scale_name is None or scale_name not in module:
        return module["weight"]
    if shapes.plan.attention.scheme == W4:
        return decode(unpack_int4(module["weight"].T).T, module[scale_name])
    return module["weight"].float().mul_(module[scale_name].reshape(-1, 1))


def _read_input_scales(key: str, parts: list[Tensors]) -> NamedTensors:
    """Yield a layer's input scale and smoother, from `parts` that together cover its inputs."""
    if names.INPUT_SCALE in parts[0]:
        yield f"{key}.input_scale", parts[0][names.INPUT_SCALE]
    for name in parts[0].keys() & {names.MULTIPLIER, names.DIVISOR}:
        vector = torch.cat([part[name].flatten() for part in parts]).float()
        if (vector == 1).all():  # A vector of ones stands for no smoother.
            continue
        yield f"{key}.smoother", vector if name == names.DIVISOR else vector.reciprocal()
