"""The tensors of one rank's file. Layers are rounded whole and then cut, so ranks share scales."""

import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS
from distquant.model.formats.packing import pack_int4
from distquant.model.layout import Tensors
from distquant.quant.formats import INT8, LayerFormat
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers.tensorrt_llm import names
from distquant.writers.tensorrt_llm.model_config import has_parallel_blocks
from distquant.writers.tensorrt_llm.stored import as_stored


def rank_tensors(result: Result, layout: LayoutOptions, stage: int, part: int) -> NamedTensors:
    """`stage` counts along the pipeline, and `part` within a stage."""
    result, depth = as_stored(result), result.arch.blocks // layout.pp
    if stage == 0:
        yield from _table(result, "embedding", layout.tp, part)
        yield from _table(result, "positions", layout.tp, part)
        yield from result.outer_module("embedding_norm", names.OUTER["embedding_norm"])
    for index in range(stage * depth, (stage + 1) * depth):
        prefix = names.layer_prefix(result.arch, layout, index)
        yield from ((prefix + n, t) for n, t in _block(result, index, layout.tp, part))
    if stage == layout.pp - 1:
        yield from result.outer_module("final_norm", names.OUTER["final_norm"])
        # A tied head is written too: the last stage has no embedding to take it from.
        yield from _table(result, "head", layout.tp, part)


def _table(result: Result, role: str, tp: int, part: int) -> NamedTensors:
    rows, padding = names.table_rows(result.arch, role, tp, part)
    for kind in ("weight", "bias"):
        name = f"{names.OUTER[role]}.{kind}"
        if (shape := result.shapes().outer(f"{role}.{kind}")) is None:
            continue
        if kind == "weight" and role in TABLES:
            chunks = result.table(role, rows)
            yield from ((name, chunk.values) for chunk in chunks)
        else:
            whole = result.outer(f"{role}.{kind}")
            assert whole is not None
            yield name, whole[rows.start : rows.stop]
        if padding:
            yield name, torch.zeros(padding, *shape.shape[1:], dtype=shape.dtype)


def _block(result: Result, index: int, tp: int, part: int) -> NamedTensors:
    block, arch = result.block(index), result.arch
    for role, module in names.norms(arch).items():
        for kind in ("weight", "bias"):
            if f"{role}.{kind}" in block.others:
                yield f"{module}.{kind}", block.others[f"{role}.{kind}"]
        if result.plan.attention.scheme == INT8:  # required, though each token finds its scale
            yield f"{module}.scale_to_int", torch.ones(1)
    for module, linears in names.linears(arch).items():
        fmt, row = result.plan.layer(index, linears[0]), module in names.ROW_MODULES
        shares = [names.share(arch, linear.role, tp, part) for linear in linears]
        layers = [
            _linear(result, fmt, [block.weights[key] for key in keys], shares, row, part)
            for keys in zip(*(linear.keys for linear in linears), strict=True)
        ]
        tensors = _stacked(layers) if linears[0].experts else layers[0]
        yield from ((f"{module}.{kind}", tensor) for kind, tensor in tensors.items())
    if block.k_scale is not None:
        yield names.KV_SCALE, block.k_scale


def _stacked(experts: list[Tensors]) -> Tensors:
    """Experts have their own weights and weight scales, and treat their inputs alike."""
    return {
        kind: first if kind in names.OF_THE_INPUT else torch.stack([own[kind] for own in experts])
        for kind, first in experts[0].items()
    }


def _linear(
    result: Result,
    fmt: LayerFormat,
    weights: list[Weight],
    shares: list[slice],
    row: bool,
    part: int,
) -> Tensors:
    """One module from each role's share. Fused roles have one input, and so its scales."""
    first, algorithm = weights[0], names.ALGORITHMS[fmt.scheme]
    columns, cuts = shares[0] if row else ALL_ROWS, list(zip(weights, shares, strict=True))

    def joined(field: str) -> Tensor:
        pieces = [getattr(weight, field)[ALL_ROWS if row else share] for weight, share in cuts]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    tensors = {"weight": joined("values")[:, columns]}
    if first.bias is not None:
        # In a parallel block every rank adds its bias before the ranks' outputs are summed.
        counted = row and part > 0 and has_parallel_blocks(result.source)
        tensors["bias"] = torch.zeros_like(first.bias) if counted else joined("bias")
    if fmt.weight is None or first.scale is None or (name := algorithm.scale) is None:
        return tensors
    if size := fmt.weight.group_size:
        tensors["weight"] = pack_int4(tensors["weight"].T).T.contiguous().view(torch.int8)
        groups = slice(columns.start // size, columns.stop // size) if row else ALL_ROWS
        tensors[name] = joined("scale")[:, groups]
    else:
        scales = (first.scale if fmt.weight.per == "fused" else joined("scale")).flatten()
        tensors[name] = scales[None] if fmt.scheme == INT8 else scales
    if first.input_scale is not None:
        tensors[names.INPUT_SCALE] = first.input_scale
    smoother = torch.ones(first.values.shape[1]) if first.smoother is None else first.smoother
    if algorithm.smoother == names.MULTIPLIER:
        tensors[names.MULTIPLIER] = _reciprocal(smoother[columns], result.source.dtype)
    elif algorithm.smoother == names.DIVISOR and row:
        tensors[names.DIVISOR] = smoother[None, columns]
    return tensors


def _reciprocal(smoother: Tensor, dtype: torch.dtype) -> Tensor:
    reciprocal = smoother.reciprocal().to(dtype)
    if not reciprocal.is_meta and not reciprocal.isfinite().all():
        raise UserError(
            "A smoothing scale is too small for float16, in which TensorRT-LLM would keep its "
            "reciprocal. Use a lower --alpha, or --dtype bfloat16."
        )
    return reciprocal
