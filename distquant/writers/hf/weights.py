"""The safetensors shards, under the model's own names."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors, whole_shapes
from distquant.quant.block import Weight
from distquant.store.result import Result
from distquant.writers import Files
from distquant.writers.hf.labels import packs
from distquant.writers.hf.packing import pack

SHARD_BYTES = 5 * 10**9

Unit = Callable[[Result], NamedTensors]


def weight_files(result: Result) -> Files:
    """Whole units to a shard. One shard is `model.safetensors`; more get an index."""
    units: list[Unit] = [partial(_block, index=index) for index in range(result.arch.blocks)]
    shards: list[list[Unit]] = [[]]
    shard_of: dict[str, int] = {}
    filled = total = 0
    for unit in (_outer, *units, *[_carried] * bool(result.source.carried)):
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


def _write_shard(result: Result, units: list[Unit], path: Path) -> None:
    result.write_safetensors(path, lambda view: (entry for unit in units for entry in unit(view)))


def _outer(result: Result) -> NamedTensors:
    for role, name in result.arch.family.outer.items():
        module = result.source.stored_name(name)
        if role == "embedding" or (role == "head" and not result.source.tied):
            table = result.table("head" if role == "head" else "embedding")
            yield from ((f"{module}.weight", chunk.values) for chunk in table)
        for kind in ("bias",) if role in ("embedding", "head") else ("weight", "bias"):
            if (tensor := result.outer(f"{role}.{kind}")) is not None:
                yield f"{module}.{kind}", tensor


def _carried(result: Result) -> NamedTensors:
    return ((name, result.source.read_carried(name)) for name in result.source.carried)


def _block(result: Result, index: int) -> NamedTensors:
    arch, block = result.arch, result.block(index)
    own = dict(block.norms)
    for role, weight in block.weights.items():
        own |= {} if weight.bias is None else {f"{role}.bias": weight.bias}
        own |= {f"{role}.weight": weight.values} if weight.scale is None else {}
    tensors = arch.by_module(own)
    for module, roles in arch.family.linears.items():
        parts = [block.weights[role] for role in roles]
        if parts[0].scale is not None:
            tensors |= {f"{module}.{k}": t for k, t in _quantized(result, parts).items()}
    if block.k_scale is not None and block.v_scale is not None:
        attention = arch.family.attention
        tensors |= {f"{attention}.k_scale": block.k_scale, f"{attention}.v_scale": block.v_scale}
    prefix, stored_name = f"{arch.family.blocks}.{index}.", result.source.stored_name
    return ((stored_name(prefix + name), tensor) for name, tensor in tensors.items())


def _quantized(result: Result, parts: list[Weight]) -> dict[str, Tensor]:
    """One module's tensors. Fused parts share their input, and any scale for a whole matrix."""
    fmt, fuse = result.plan.attention.weight, result.arch.fuse
    assert fmt is not None
    codes = fuse([part.values for part in parts])
    scales = [part.scale for part in parts if part.scale is not None]
    scale = fuse(scales) if fmt.per in ("channel", "group") else scales[0].view(1)
    tensors = {"weight_scale": scale.half() if fmt.number == "int4" else scale}  # which is exact
    if parts[0].input_scale is not None:
        tensors["input_scale"] = parts[0].input_scale
    if not packs(result):
        return tensors | {"weight": codes}
    packed = pack(codes, fmt.number)
    return tensors | {"weight_packed": packed, "weight_shape": torch.tensor(codes.shape)}
