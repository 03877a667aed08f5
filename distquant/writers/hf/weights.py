"""The safetensors shards, under the model's own names."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors, whole_shapes
from distquant.model.experts import DOWN
from distquant.model.formats.packing import pack_words
from distquant.model.formats.stacks import put_together, stacked_names
from distquant.model.layout import ExpertsForm, Linear, Tensors, fuse
from distquant.model.source import finite
from distquant.model.vision import STORED_PREFIX
from distquant.quant.formats import WeightFormat
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import Files
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, mxfp4_stacks
from distquant.writers.hf.labels import storage_of

SHARD_BYTES = 5 * 10**9

Unit = Callable[[Result], NamedTensors]


def weight_files(result: Result) -> Files:
    """Whole units to a shard. One shard is `model.safetensors`; more get an index."""
    units: list[Unit] = [partial(_block, index=index) for index in range(result.arch.blocks)]
    shards: list[list[Unit]] = [[]]
    shard_of: dict[str, int] = {}
    filled = total = 0
    for unit in (_outer, *units, *[_carried] * bool(result.source.carried or result.source.extras)):
        shapes = whole_shapes(unit(result.shapes()))
        size = sum(tensor.nbytes for tensor in shapes.values())
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(unit)
        shard_of |= dict.fromkeys(shapes, len(shards) - 1)
        filled, total = filled + size, total + size
    if len(shards) == 1:
        return {"model.safetensors": partial(_write_shard, result, shards[0])}
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    index = {
        "metadata": {"total_size": total},
        "weight_map": {tensor: names[shard] for tensor, shard in shard_of.items()},
    }
    written: Files = {
        name: partial(_write_shard, result, shard)
        for name, shard in zip(names, shards, strict=True)
    }
    return written | {"model.safetensors.index.json": partial(write_json, content=index)}


def _write_shard(result: Result, units: list[Unit], path: Path) -> int:
    return result.write_safetensors(
        path, lambda view: (entry for unit in units for entry in unit(view))
    )


def _outer(result: Result) -> NamedTensors:
    source = result.source
    for key, own in result.arch.outer.items():
        name, role = source.stored_name(own), key.removesuffix(".weight")
        if role not in TABLES:
            yield name, finite(source.read(own), key)
        elif not (role == "head" and source.tied):
            yield from ((name, chunk.values) for chunk in result.table(role))


def _carried(result: Result) -> NamedTensors:
    """A vision tower, and the tensors that no block uses, under their names in the source."""
    source = result.source
    yield from ((name, source.read_carried(name)) for name in source.carried)
    prefix = STORED_PREFIX * source.has_vision
    yield from ((prefix + name, source.read_carried(name)) for name in source.extras)


def _block(result: Result, index: int) -> NamedTensors:
    arch, block = result.arch, result.block(index)
    layout, own = arch.block(index), dict(block.others)
    for key, weight in block.weights.items():
        own |= {} if weight.bias is None else {f"{key}.bias": weight.bias}
        own |= {f"{key}.weight": weight.values} if weight.stored_scale is None else {}
    tensors = layout.by_module(own)
    for module, keys, linears in layout.stored_modules():
        if (fmt := result.plan.layer(index, linears[0])).weight:
            parts = [block.weights[key] for key in keys]
            quantized = _quantized(parts, fmt.weight, linears, storage_of(fmt, arch))
            tensors |= {f"{module}.{kind}": tensor for kind, tensor in quantized.items()}
    if block.k_scale is not None and block.v_scale is not None:
        attention = layout.attention
        tensors |= {f"{attention}.k_scale": block.k_scale, f"{attention}.v_scale": block.v_scale}
    prefix, stored_name = f"{arch.family.blocks}.{index}.", result.source.stored_name
    form = stacked_form(result, index)
    if layout.form and has_mxfp4_stacks(result.plan, arch):
        form = layout.form  # for the biases
        yield from ((stored_name(prefix + n), chunk) for n, chunk in mxfp4_stacks(tensors, form))
    if form:
        for name, layers, kind in stacked_names(form):
            chunks = put_together(
                tensors, form, layers, kind, result.source.names.is_transposed(form, name)
            )
            yield from ((stored_name(prefix + name), chunk) for chunk in chunks)
    yield from ((stored_name(prefix + name), tensor) for name, tensor in tensors.items())


def stacked_form(result: Result, index: int) -> ExpertsForm | None:
    """Float experts go back into their 3-D tensors, unless transformers also reads them apart."""
    layout = result.arch.block(index)
    apart = layout.form is None or layout.form.loads_apart or result.format(index, DOWN).weight
    return None if apart else layout.form


def _quantized(
    parts: list[Weight], fmt: WeightFormat, linears: list[Linear], storage: str
) -> Tensors:
    """One module's tensors. Fused parts share their input, and any scale for a whole matrix."""
    first, scales = parts[0], [part.stored_scale for part in parts if part.stored_scale is not None]
    scale = scales[0].view(1) if fmt.per in ("tensor", "fused") else fuse(linears, *scales)
    scale = scale[:: fmt.group_size] if fmt.per == "block" else scale
    tensors = {"weight_scale": scale.to(getattr(torch, fmt.scale_dtype))}
    if first.global_scale is not None:
        tensors["weight_global_scale"] = first.global_scale
        tensors |= (
            {} if first.input_scale is None else {"input_global_scale": 1 / first.input_scale}
        )
    elif first.input_scale is not None:
        tensors["input_scale"] = first.input_scale
    if fmt.number == "fp4":  # as the run holds them
        return tensors | {"weight_packed": fuse(linears, *(part.stored for part in parts))}
    codes = fuse(linears, *(part.values for part in parts))
    if storage != "pack-quantized":
        return tensors | {"weight": codes}
    words = pack_words(codes, fmt.codes.bits)
    return tensors | {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}
