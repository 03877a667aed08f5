"""A Hugging Face folder with compressed-tensors labels, for transformers, vLLM and SGLang.

For FP8 it also holds `hf_quant_config.json`, which TensorRT-LLM reads in place of those labels.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distquant import __version__
from distquant.config import Layout
from distquant.errors import UserError
from distquant.files import write_json
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.quant.unit import Weight
from distquant.result import Result
from distquant.tensorfile import NamedTensors, whole_shapes
from distquant.writers import Files
from distquant.writers.hf_servers import describe_servers

LAYOUT: tuple[str, ...] = ()
SHARD_BYTES = 5 * 10**9
_RECIPES = ("fp8", "fp8-dynamic", "int8", "int8-static", "w8", "float")
_TENSORRT_ALGORITHMS = {"fp8": "FP8", "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN"}

Unit = Callable[[Result], NamedTensors]


def resolve(plan: Plan, source: Source, layout: Layout) -> Plan:
    if plan.recipe not in _RECIPES:
        raise UserError(f"The hf target has no `{plan.recipe}`. Use one of {', '.join(_RECIPES)}.")
    if source.arch.family.transposed and (plan.attention.weight or plan.kv_cache):
        raise UserError(
            "A quantized GPT-2 can't be exported as hf: transformers misreads quantized Conv1D "
            "layers. Use --recipe float with no --kv-cache."
        )
    return plan


def files(result: Result, layout: Layout) -> Files:
    written: Files = {"config.json": partial(write_json, content=model_config(result))}
    if algorithm := _TENSORRT_ALGORITHMS.get(result.plan.recipe):
        labels = _tensorrt_labels(result.plan, algorithm)
        written["hf_quant_config.json"] = partial(write_json, content=labels)
    for path in result.source.companions():
        written[path.name] = partial(shutil.copyfile, path)
    return written | _weight_files(result)


def next_steps(result: Result, layout: Layout, folder: Path) -> list[str]:
    return describe_servers(result.plan, result.arch.model_type, result.source.dtype_name, folder)


def model_config(result: Result) -> dict[str, Any]:
    """The source's own keys, and each changed one in both transformers 4's and 5's spelling."""
    source = result.source
    config = {k: v for k, v in source.config_json.items() if k not in ("auto_map", "_name_or_path")}
    config |= {"dtype": source.dtype_name, "torch_dtype": source.dtype_name}
    config |= {"architectures": [source.class_name], "tie_word_embeddings": source.tied}
    # transformers 4, which TensorRT-LLM pins, ignores `rope_parameters` and assumes theta 10000.
    if rope := config.get("rope_parameters"):
        rope = dict(source.config.rope_parameters)
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if result.plan.attention.weight or result.plan.kv_cache:
        config["quantization_config"] = _labels(result.plan, result.arch.family.outer["head"])
    return config


def _labels(plan: Plan, head: str) -> dict[str, Any]:
    weight, inputs = plan.attention.weight, plan.attention.input
    groups, storage = {}, "dense"
    if weight is not None:
        storage = "pack-quantized" if _packs(plan) else f"{_type(weight.number)}-quantized"
        per_token = inputs is not None and inputs.per == "token"
        groups["group_0"] = {
            "targets": ["Linear"],
            "format": storage,
            "weights": _scheme(weight.number, "channel" if weight.per == "channel" else "tensor"),
            "input_activations": inputs
            and _scheme(inputs.number, "token" if per_token else "tensor"),
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": groups,
        "ignore": [head],
        "kv_cache_scheme": plan.kv_cache and _scheme(plan.kv_cache, "tensor"),
    }


def _scheme(number: str, strategy: str) -> dict[str, Any]:
    return {
        "num_bits": 8,
        "type": _type(number),
        "symmetric": True,
        "strategy": strategy,
        "dynamic": strategy == "token",
    }


def _type(number: str) -> str:
    return "float" if number == "fp8" else "int"


def _packs(plan: Plan) -> bool:
    """vLLM and SGLang take weight-only integers only in the packed form."""
    return plan.attention.input is None


def _tensorrt_labels(plan: Plan, algorithm: str) -> dict[str, Any]:
    return {
        "producer": {"name": "distquant", "version": __version__},
        "quantization": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if plan.kv_cache == "fp8" else None,
            "exclude_modules": ["lm_head"],
        },
    }


def _weight_files(result: Result) -> Files:
    """Whole units to a shard. One shard is `model.safetensors`; more get an index."""
    units: list[Unit] = [partial(_block, index=index) for index in range(result.arch.blocks)]
    shards: list[list[Unit]] = [[]]
    shard_of, filled, total = {}, 0, 0
    for unit in (_outer, *units):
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
    for role, module in result.arch.family.outer.items():
        if role == "embedding" or (role == "head" and not result.source.tied):
            table = result.table("head" if role == "head" else "embedding")
            yield from ((f"{module}.weight", chunk.values) for chunk in table)
        for kind in ("bias",) if role in ("embedding", "head") else ("weight", "bias"):
            if (tensor := result.source.outer(f"{role}.{kind}")) is not None:
                yield f"{module}.{kind}", tensor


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
    return ((f"{arch.family.blocks}.{index}.{name}", tensor) for name, tensor in tensors.items())


def _quantized(result: Result, parts: list[Weight]) -> dict[str, Tensor]:
    """One module's tensors. Fused parts share their input, and any scale for a whole matrix."""
    fmt, fuse = result.plan.attention.weight, result.arch.fuse
    codes = fuse([part.values for part in parts])
    scales = [part.scale for part in parts if part.scale is not None]
    tensors = {"weight_scale": fuse(scales) if fmt and fmt.per == "channel" else scales[0].view(1)}
    if parts[0].input_scale is not None:
        tensors["input_scale"] = parts[0].input_scale
    if not _packs(result.plan):
        return tensors | {"weight": codes}
    # Each code plus 128, four to an int32, the first in the lowest byte.
    unsigned = torch.nn.functional.pad(codes.view(torch.uint8) ^ 0x80, (0, -codes.shape[1] % 4))
    packed = unsigned.contiguous().view(torch.int32)
    return tensors | {"weight_packed": packed, "weight_shape": torch.tensor(codes.shape)}
