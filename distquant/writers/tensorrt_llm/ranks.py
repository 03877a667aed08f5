"""The tensors of one rank's file. A layer is rounded whole, then split, so ranks share scales."""

from dataclasses import dataclass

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


def rank_tensors(result: Result, layout: LayoutOptions, stage: int, tp_rank: int) -> NamedTensors:
    """Yield the tensors of one tensor-parallel rank in one pipeline stage."""
    result = as_stored(result)
    if stage == 0:
        yield from _table_tensors(result, "embedding", layout.tp, tp_rank)
        yield from _table_tensors(result, "positions", layout.tp, tp_rank)
        yield from result.outer_module("embedding_norm", names.OUTER["embedding_norm"])

    blocks_per_stage = result.arch.blocks // layout.pp
    for index in range(stage * blocks_per_stage, (stage + 1) * blocks_per_stage):
        prefix = names.layer_prefix(result.arch, layout, index)
        tensors = _block_tensors(result, index, layout.tp, tp_rank)
        yield from ((prefix + name, tensor) for name, tensor in tensors)

    if stage == layout.pp - 1:
        yield from result.outer_module("final_norm", names.OUTER["final_norm"])
        # A tied head is written too: the last stage has no embedding to take it from.
        yield from _table_tensors(result, "head", layout.tp, tp_rank)


def _table_tensors(result: Result, role: str, tp: int, tp_rank: int) -> NamedTensors:
    """Yield a rank's rows of an embedding or the head, and of any bias, padded with zeros."""
    rows, padding = names.table_rows(result.arch, role, tp, tp_rank)
    for kind in ("weight", "bias"):
        name = f"{names.OUTER[role]}.{kind}"
        meta_tensor = result.shapes().outer(f"{role}.{kind}")
        if meta_tensor is None:
            continue

        if kind == "weight" and role in TABLES:
            yield from ((name, chunk.values) for chunk in result.table(role, rows))
        else:
            whole = result.outer(f"{role}.{kind}")
            assert whole is not None
            yield name, whole[rows.start : rows.stop]
        if padding:
            yield name, torch.zeros(padding, *meta_tensor.shape[1:], dtype=meta_tensor.dtype)


def _block_tensors(result: Result, index: int, tp: int, tp_rank: int) -> NamedTensors:
    """Yield a rank's part of one block, named from the block's root."""
    arch = result.arch
    block = result.block(index)

    for role, module in names.norm_modules(arch).items():
        for kind in ("weight", "bias"):
            if f"{role}.{kind}" in block.others:
                yield f"{module}.{kind}", block.others[f"{role}.{kind}"]
        # The INT8 loader requires this tensor, though each token finds a scale of its own.
        if result.plan.attention.scheme == INT8:
            yield f"{module}.scale_to_int", torch.ones(1)

    for module, linears in names.linear_modules(arch).items():
        layer_format = result.plan.layer(index, linears[0])
        split = _Split(
            tp_rank=tp_rank,
            is_row_parallel=module in names.ROW_PARALLEL,
            channels=[names.rank_channels(arch, linear.role, tp, tp_rank) for linear in linears],
        )
        by_expert = []  # A dense module counts as one expert here.
        for expert in range(len(linears[0].keys)):
            weights = [block.weights[linear.keys[expert]] for linear in linears]
            by_expert.append(_module_tensors(result, layer_format, weights, split))
        tensors = _stack_experts(by_expert) if linears[0].experts else by_expert[0]
        yield from ((f"{module}.{kind}", tensor) for kind, tensor in tensors.items())

    if block.k_scale is not None:
        yield names.KV_SCALE, block.k_scale


@dataclass(frozen=True)
class _Split:
    """The part of a linear module that one tensor-parallel rank holds."""

    tp_rank: int
    is_row_parallel: bool  # The rank holds some inputs. Otherwise it holds some outputs.
    channels: list[slice]  # These are the rank's channels of each layer that is fused in it.

    @property
    def columns(self) -> slice:
        """The input channels that the rank holds."""
        return self.channels[0] if self.is_row_parallel else ALL_ROWS

    def fuse_rows(self, tensors: list[Tensor | None]) -> Tensor:
        """Take the rank's rows from one [out, ...] tensor of each fused layer, and join them."""
        pieces = []
        for tensor, channels in zip(tensors, self.channels, strict=True):
            assert tensor is not None
            pieces.append(tensor if self.is_row_parallel else tensor[channels])
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def _module_tensors(
    result: Result, layer_format: LayerFormat, weights: list[Weight], split: _Split
) -> Tensors:
    """Return a rank's weight, bias and scales for the module in which `weights` are fused."""
    first = weights[0]
    tensors = {"weight": split.fuse_rows([weight.values for weight in weights])[:, split.columns]}

    if first.bias is not None:
        # A parallel block runs attention and the MLP side by side, as in GPT-J. There, every rank
        # adds its bias before the ranks' outputs are summed, so only the first rank may hold it.
        if split.is_row_parallel and split.tp_rank > 0 and has_parallel_blocks(result.source):
            tensors["bias"] = torch.zeros_like(first.bias)
        else:
            tensors["bias"] = split.fuse_rows([weight.bias for weight in weights])

    algorithm = names.ALGORITHMS[layer_format.scheme]
    if layer_format.weight is None or first.scale is None or algorithm.scale_name is None:
        return tensors
    if layer_format.weight.group_size:
        # Each byte holds the 4-bit codes of two neighbouring rows: [out / 2, in].
        tensors["weight"] = pack_int4(tensors["weight"].T).T.contiguous().view(torch.int8)
    tensors[algorithm.scale_name] = _weight_scales(layer_format, weights, split)
    # Fused layers have one input, so the first layer's input scales hold for all of them.
    return tensors | _input_tensors(first, algorithm, split, result.source.dtype)


def _weight_scales(layer_format: LayerFormat, weights: list[Weight], split: _Split) -> Tensor:
    """Return a rank's weight scales: [out, groups], [out], [1, out] for INT8, or [1] for FP8."""
    assert layer_format.weight is not None
    group_size = layer_format.weight.group_size
    if layer_format.weight.per == "fused":
        scales = weights[0].scale
        assert scales is not None
    else:
        scales = split.fuse_rows([weight.scale for weight in weights])

    if group_size and split.is_row_parallel:
        return scales[:, split.columns.start // group_size : split.columns.stop // group_size]
    if group_size:
        return scales
    if layer_format.scheme == INT8:
        return scales.reshape(1, -1)
    return scales.flatten()


def _input_tensors(
    weight: Weight, algorithm: names.Algorithm, split: _Split, dtype: torch.dtype
) -> Tensors:
    """Return a rank's tensors that scale a layer's input: its static scale and its smoother."""
    tensors = {}
    if weight.input_scale is not None:
        tensors[names.INPUT_SCALE] = weight.input_scale

    # An algorithm that has a smoother requires it, so a layer without one gets a vector of ones.
    smoother = weight.smoother
    if smoother is None:
        smoother = torch.ones(weight.values.shape[1])
    if algorithm.smoother_name == names.MULTIPLIER:
        tensors[names.MULTIPLIER] = _checked_reciprocal(smoother[split.columns], dtype)
    elif algorithm.smoother_name == names.DIVISOR and split.is_row_parallel:
        tensors[names.DIVISOR] = smoother[None, split.columns]
    return tensors


def _stack_experts(experts: list[Tensors]) -> Tensors:
    """Stack the experts' weights and weight scales. Their input scales are shared, so one stays."""
    stacked = {}
    for kind, first_tensor in experts[0].items():
        if kind in names.INPUT_TENSORS:
            stacked[kind] = first_tensor
        else:
            stacked[kind] = torch.stack([expert[kind] for expert in experts])
    return stacked


def _checked_reciprocal(smoother: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 1 / `smoother` in the model's type, and refuse if that overflows."""
    reciprocal = smoother.reciprocal().to(dtype)
    if not reciprocal.is_meta and not reciprocal.isfinite().all():
        raise UserError(
            "A smoothing scale is too small for float16, in which TensorRT-LLM would keep its "
            "reciprocal. Use a lower --alpha, or --dtype bfloat16."
        )
    return reciprocal
