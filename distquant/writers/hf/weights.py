"""The safetensors shards of a Hugging Face folder, under the model's own names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors, whole_shapes
from distquant.model.experts import DOWN
from distquant.model.formats.stacks import put_together, stacked_names
from distquant.model.layout import ExpertsForm, Linear, Tensors, fuse
from distquant.model.source import Source
from distquant.model.vision import STORED_PREFIX
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import Files
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, mxfp4_stacks

SHARD_BYTES = 5 * 10**9

Unit = Callable[[Result], NamedTensors]


@dataclass(frozen=True)
class Dialect:
    """How one tool's folders hold a quantized module. Its tensors go by their names' last part."""

    pack: Callable[[Weight, LayerFormat, Linear, Source], Tensors]
    unpack: Callable[[Tensors, WeightFormat], Weight]  # the inverse
    cache_scale: str = "{0}_scale"  # the name of K's or V's, from the attention module
    scalar: tuple[int, ...] = (1,)  # the shape of such a scale


def weight_files(result: Result, dialect: Dialect) -> Files:
    """Whole units to a shard. One shard is `model.safetensors`; more get an index."""
    units: list[Unit] = [partial(_outer, dialect)]
    units += [partial(_block, dialect, index) for index in range(result.arch.blocks)]
    units += [_carried] * bool(result.source.carried or result.source.extras)
    shards: list[list[Unit]] = [[]]
    shard_of: dict[str, int] = {}
    filled = total = 0
    for unit in units:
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


def _outer(dialect: Dialect, result: Result) -> NamedTensors:
    source = result.source
    for key, own in result.arch.outer.items():
        name, role = source.stored_name(own), key.removesuffix(".weight")
        if role == "head" and result.plan.head.weight:
            shape, module = source.checkpoint[own].shape, name.removesuffix(".weight")
            head = Linear(role, module, shape, "feed_forward", (role,))
            whole = _fused(list(result.table(role)), result.plan.head.weight, [head])
            packed = dialect.pack(whole, result.plan.head, head, source)
            yield from ((f"{module}.{kind}", tensor) for kind, tensor in packed.items())
        elif role in TABLES and not (role == "head" and source.tied):
            yield from ((name, chunk.values) for chunk in result.table(role))
        elif role not in TABLES and (tensor := result.outer(key)) is not None:
            yield name, tensor


def _carried(result: Result) -> NamedTensors:
    """A vision tower, and the tensors that no block uses, under their names in the source."""
    source = result.source
    yield from ((name, source.read_carried(name)) for name in source.carried)
    prefix = STORED_PREFIX * source.has_vision
    yield from ((prefix + name, source.read_carried(name)) for name in source.extras)


def _block(dialect: Dialect, index: int, result: Result) -> NamedTensors:
    arch, block = result.arch, result.block(index)
    layout, own = arch.block(index), dict(block.others)
    for key, weight in block.weights.items():
        own |= {} if weight.bias is None else {f"{key}.bias": weight.bias}
        own |= {f"{key}.weight": weight.values} if weight.stored_scale is None else {}
    tensors = layout.by_module(own)
    for module, keys, linears in layout.stored_modules():
        if (fmt := result.plan.layer(index, linears[0])).weight:
            fused = _fused([block.weights[key] for key in keys], fmt.weight, linears)
            packed = dialect.pack(fused, fmt, linears[0], result.source)
            tensors |= {f"{module}.{kind}": tensor for kind, tensor in packed.items()}
    for letter, scale in (("k", block.k_scale), ("v", block.v_scale)):
        if scale is not None:
            name = f"{layout.attention}.{dialect.cache_scale.format(letter)}"
            tensors[name] = scale.view(dialect.scalar)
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


def _fused(parts: list[Weight], fmt: WeightFormat, linears: list[Linear]) -> Weight:
    """One module's layers. They share their input, and any scale for a whole matrix."""
    by_row = ("stored",) if fmt.per in ("tensor", "fused") else ("stored", "stored_scale")
    names = (*by_row, *["zero_point"] * fmt.asymmetric)
    joined: Any = {name: fuse(linears, *(getattr(part, name) for part in parts)) for name in names}
    return replace(parts[0], **joined)
