"""Writes the safetensors shards of a Hugging Face folder, under the model's own tensor names."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors, whole_shapes
from distquant.model.experts import DOWN
from distquant.model.formats.stacks import join_stack, stacked_names
from distquant.model.layout import ExpertsForm, Linear, Tensors, fuse
from distquant.model.source import Source
from distquant.model.vision import STORED_PREFIX
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import Files
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, mxfp4_stacks

SHARD_BYTES = 5 * 10**9

# A unit yields tensors that always share a shard: a block's, those outside the blocks, or those
# that are carried over from the source.
Unit = Callable[[Result], NamedTensors]


@dataclass(frozen=True)
class Dialect:
    """The way in which one tool's folders, such as ModelOpt's, store quantized modules."""

    # Converts a matrix to the module's tensors. They go by the last part of their names, such as
    # `weight_scale`.
    pack: Callable[[Weight, LayerFormat, Linear, Source], Tensors]
    # Converts a module's tensors back to a matrix.
    unpack: Callable[[Tensors, WeightFormat], Weight]
    # The KV cache's scales have these names, relative to the attention module, and this shape.
    k_scale_name: str = "k_scale"
    v_scale_name: str = "v_scale"
    kv_scale_shape: tuple[int, ...] = (1,)


def scales_by_tile(row_scales: Tensor, weight_format: WeightFormat) -> Tensor:
    """Reduce block FP8's scales from [out, in / 128], as a run holds them, to one for each tile."""
    return row_scales[:: weight_format.group_size]


def scales_by_row(tile_scales: Tensor, weight_format: WeightFormat, rows: int) -> Tensor:
    """Repeat block FP8's scales from [out / 128, in / 128] to [out, in / 128]."""
    assert weight_format.group_size is not None
    return tile_scales.repeat_interleave(weight_format.group_size, dim=0)[:rows]


@dataclass
class _Shard:
    """The contents of one safetensors file."""

    units: list[Unit] = field(default_factory=list)
    tensor_names: list[str] = field(default_factory=list)
    size: int = 0  # It is counted in bytes.


def weight_files(result: Result, dialect: Dialect) -> Files:
    """List the weight files: `model.safetensors`, or for a large model, shards and their index."""
    units: list[Unit] = [partial(_outer_tensors, dialect)]
    units += [partial(_block_tensors, dialect, index) for index in range(result.arch.blocks)]
    if result.source.tower_tensors or result.source.unused_tensors:
        units.append(_tower_and_unused_tensors)

    shards = _fill_shards(result, units)
    if len(shards) == 1:
        return {"model.safetensors": partial(_write_shard, result, shards[0].units)}

    files: Files = {}
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        files[file_name] = partial(_write_shard, result, shard.units)
        for tensor_name in shard.tensor_names:
            weight_map[tensor_name] = file_name

    total_size = sum(shard.size for shard in shards)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    files["model.safetensors.index.json"] = partial(write_json, content=index)
    return files


def _fill_shards(result: Result, units: list[Unit]) -> list[_Shard]:
    """Deal the units into shards in order, starting a new shard when one would pass SHARD_BYTES.

    The sizes come from meta tensors, so no weight is read.
    """
    shards = [_Shard()]
    for unit in units:
        tensors = whole_shapes(unit(result.shapes()))
        size = sum(tensor.nbytes for tensor in tensors.values())
        if shards[-1].size and shards[-1].size + size > SHARD_BYTES:
            shards.append(_Shard())

        shard = shards[-1]
        shard.units.append(unit)
        shard.tensor_names.extend(tensors)
        shard.size += size
    return shards


def _write_shard(result: Result, units: list[Unit], path: Path) -> int:
    """Stream the tensors of these units into one safetensors file."""

    def shard_tensors(result_or_shapes: Result) -> NamedTensors:
        for unit in units:
            yield from unit(result_or_shapes)

    return result.write_safetensors(path, shard_tensors)


def _outer_tensors(dialect: Dialect, result: Result) -> NamedTensors:
    """Yield the embedding, the head and all else outside the blocks, by their names on disk."""
    source = result.source
    for key, model_name in result.arch.outer.items():
        name = source.stored_name(model_name)
        role = key.removesuffix(".weight")
        if role == "head" and result.plan.head.weight:
            yield from _quantized_head(dialect, result, model_name)
        elif role == "head" and source.tied:
            continue  # Loaders take a tied head from the embedding.
        elif role in TABLES:
            for chunk in result.table(role):
                yield name, chunk.values
        else:
            tensor = result.outer(key)
            if tensor is not None:
                yield name, tensor


def _quantized_head(dialect: Dialect, result: Result, weight_name: str) -> NamedTensors:
    """Yield the packed tensors of a quantized head, whose weight the model calls `weight_name`."""
    source = result.source
    head_format = result.plan.head
    assert head_format.weight is not None
    module = source.stored_name(weight_name).removesuffix(".weight")
    linear = Linear("head", module, source.checkpoint[weight_name].shape, "feed_forward", ("head",))

    head = _join_rows(list(result.table("head")), head_format.weight, [linear])
    for kind, tensor in dialect.pack(head, head_format, linear, source).items():
        yield f"{module}.{kind}", tensor


def _tower_and_unused_tensors(result: Result) -> NamedTensors:
    """Yield any vision tower, and the tensors that no block uses, as the source has them."""
    source = result.source
    for name in source.tower_tensors:
        yield name, source.read_unused(name)

    prefix = STORED_PREFIX if source.has_vision else ""
    for name in source.unused_tensors:
        yield prefix + name, source.read_unused(name)


def _block_tensors(dialect: Dialect, index: int, result: Result) -> NamedTensors:
    """Yield one block's tensors, by their names on disk."""
    prefix = f"{result.arch.family.blocks}.{index}."
    tensors = _packed_block(dialect, index, result)
    for name, chunk in _take_expert_stacks(tensors, index, result):
        yield result.source.stored_name(prefix + name), chunk
    for name, tensor in tensors.items():
        yield result.source.stored_name(prefix + name), tensor


def _packed_block(dialect: Dialect, index: int, result: Result) -> Tensors:
    """Return one block's tensors in a dialect, named relative to the block, with experts apart."""
    block = result.block(index)
    layout = result.arch.block(index)

    float_tensors = dict(block.others)
    for key, weight in block.weights.items():
        if weight.bias is not None:
            float_tensors[f"{key}.bias"] = weight.bias
        if weight.stored_scale is None:
            float_tensors[f"{key}.weight"] = weight.values
    tensors = layout.by_module(float_tensors)

    for module, keys, linears in layout.stored_modules():
        layer_format = result.plan.layer(index, linears[0])
        if layer_format.weight is None:
            continue
        joined = _join_rows([block.weights[key] for key in keys], layer_format.weight, linears)
        for kind, tensor in dialect.pack(joined, layer_format, linears[0], result.source).items():
            tensors[f"{module}.{kind}"] = tensor

    kv_scales = {dialect.k_scale_name: block.k_scale, dialect.v_scale_name: block.v_scale}
    for name, scale in kv_scales.items():
        if scale is not None:
            tensors[f"{layout.attention}.{name}"] = scale.view(dialect.kv_scale_shape)
    return tensors


def _take_expert_stacks(tensors: Tensors, index: int, result: Result) -> NamedTensors:
    """Take a block's experts out of `tensors` if loaders need them stacked, and yield the stacks.

    Each stack is yielded in chunks of one expert.
    """
    form = result.arch.block(index).form
    if form is None:
        return
    if has_mxfp4_stacks(result.plan, result.arch):
        # This takes only the codes and scales. The biases are stacked below.
        yield from mxfp4_stacks(tensors, form)
    elif _experts_stay_apart(result, index, form):
        return

    for name, layers, kind in stacked_names(form):
        transposed = result.source.names.is_transposed(form, name)
        for chunk in join_stack(tensors, form, layers, kind, transposed):
            yield name, chunk


def _experts_stay_apart(result: Result, index: int, form: ExpertsForm) -> bool:
    """Return whether a block's experts are written as a matrix each, and not as 3-D tensors."""
    is_quantized = result.format(index, DOWN).weight is not None
    return is_quantized or form.loads_apart


def _join_rows(parts: list[Weight], weight_format: WeightFormat, linears: list[Linear]) -> Weight:
    """Join the rows of the layers that one module holds, such as Q, K and V, into one matrix.

    The layers share their input scale, and any scale for a whole matrix, so those of the first
    layer are kept.
    """
    joined = replace(parts[0], stored=fuse(linears, *(part.stored for part in parts)))
    if weight_format.per not in ("tensor", "fused"):
        scales = [part.stored_scale for part in parts if part.stored_scale is not None]
        joined = replace(joined, stored_scale=fuse(linears, *scales))
    if weight_format.asymmetric:
        zero_points = [part.zero_point for part in parts if part.zero_point is not None]
        joined = replace(joined, zero_point=fuse(linears, *zero_points))
    return joined
