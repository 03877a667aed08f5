"""AMD Ryzen AI's layout: one npz for each linear layer, and the float remainder beside them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.formats.checkpoint import Checkpoint, open_file
from distquant.model.layout import unfuse
from distquant.model.source import Source
from distquant.quant.formats import INT8_NPU, LayerFormat, WeightFormat
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import (
    check_scheme,
    read_module,
    refuse_kv_cache,
    row_slices,
    vision_dropped_notice,
)
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.npz.layers import (
    Layer,
    all_layers,
    block_layers,
    float_config,
    float_tensors,
)
from distquant.writers.npz.pickled import write_model
from distquant.writers.side_files import side_file_writers

# AMD's reader opens every file in this folder as an npz, so nothing else may lie there.
WEIGHTS = "weights"
# transformers would load a file called `model.safetensors`, and make the linear layers random.
FLOATS = "floats.safetensors"
PICKLE = "quantized.pth"


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse what AMD's flow can't take, and plan one scale for each module, the head included."""
    _check_model(source)
    check_scheme("npz", plan, [INT8_NPU], "For 4 bits and today's Ryzen AI, export to ryzen-ai.")
    refuse_kv_cache("npz", plan)
    if plan.float_layers:
        raise UserError(
            "AMD's flow takes every linear layer in INT8. Leave out --keep-float, or use the hf "
            "target."
        )

    block = source.arch.block(0)

    def module_format(layer_format: LayerFormat, role: str) -> LayerFormat:
        # Layers that the model fuses into one module are one file, so they need one scale.
        layers_in_module = block.modules[block.linears[role].module]
        if len(layers_in_module) == 1:
            return layer_format
        return replace(layer_format, weight=WeightFormat("int8", "fused"))

    return replace(
        plan,
        attention=module_format(plan.attention, "q"),
        feed_forward=module_format(plan.feed_forward, "up"),
        head=plan.feed_forward,
    )


def _check_model(source: Source) -> None:
    """Refuse a mixture of experts, and OPT-350M."""
    if source.arch.family.router:
        raise UserError(
            "AMD's flow replaces linear modules, and transformers doesn't keep experts in linear "
            "modules. Use the hf target."
        )
    if "project_in" in source.arch.family.outer:
        raise UserError(
            "AMD's flow has no OPT that projects its embedding, as OPT-350M does. Use another "
            "size, or the hf target."
        )


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's files: an npz for each layer, the floats, and any pickled model."""
    file_writers: Files = {}
    for layer in all_layers(result.arch):
        file_writers[_layer_file(layer)] = partial(_write_layer, result, layer)
    file_writers[FLOATS] = partial(result.write_safetensors, tensors=float_tensors)
    file_writers["config.json"] = partial(write_json, content=float_config(result))
    file_writers.update(side_file_writers(result.source))
    if layout.pth:
        file_writers[PICKLE] = partial(write_model, result)
    return file_writers


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return lines for the user on how to load the export in AMD's runtime."""
    lines = ["This is the layout of Ryzen AI 1.0 and 1.1. For 1.8, export to ryzen-ai."]
    lines += vision_dropped_notice(result.source)
    if result.plan.is_smoothed:
        lines.append(
            f"The weights are smoothed: use them only with the norms in {folder / FLOATS}."
        )
    if layout.pth:
        lines.append(
            f"Load it with torch.load({str(folder / PICKLE)!r}, weights_only=False), under the "
            "transformers release that wrote it, and swap its linear layers for AMD's QLinear."
        )
    else:
        lines.append("AMD's runtime loads a whole-model pickle; --pth writes that too.")
    return lines


def contents(folder: Path) -> Iterator[Entry]:
    """List each layer's arrays, under the layer's name, and then the float tensors."""
    for path in sorted((folder / WEIGHTS).glob("*.npz")):
        for entry in list_tensor_files([path]):
            yield replace(entry, file=f"{WEIGHTS}/{path.name}", name=f"{path.stem}.{entry.name}")
    yield from list_tensor_files([folder / FLOATS])


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block of the export, or the tensors outside the blocks."""
    return partial(_read_block, folder, open_file(folder / FLOATS), shapes.arch)


def _read_block(
    folder: Path, floats: Checkpoint, arch: Architecture, block: int | None
) -> NamedTensors:
    """Yield a block's norms and dequantized layers, or for None the tensors outside the blocks."""
    if block is None:
        float_modules = arch.family.outer
    else:
        prefix = f"{arch.family.blocks}.{block}"
        float_modules = {role: f"{prefix}.{module}" for role, module in arch.family.norms.items()}
    for role, module in float_modules.items():
        yield from read_module(floats, module, role)
    for layer in block_layers(arch, block):
        yield from _read_layer(folder / _layer_file(layer), layer)


def _layer_file(layer: Layer) -> str:
    return f"{WEIGHTS}/{layer.path}.npz"


def _write_layer(result: Result, layer: Layer, path: Path) -> None:
    """Write one module's codes, scale and any bias to an npz file, under AMD's keys."""
    weight = layer.read(result)
    assert weight.scale is not None
    arrays = {
        "weight_q": weight.values.numpy(),
        # AMD saves the scale as a Python float, which makes it a float64 scalar.
        "weight_scale": weight.scale.double().numpy().reshape(()),
    }
    if weight.bias is not None:
        arrays["bias"] = weight.bias.numpy()
    np.savez(path, allow_pickle=False, **arrays)


def _read_layer(path: Path, layer: Layer) -> NamedTensors:
    """Yield the dequantized weight and any bias of each role that is fused in one npz file."""
    with np.load(path) as stored:
        arrays = {key: torch.from_numpy(array) for key, array in stored.items()}
    roles = ["head"] if layer.block is None else [linear.role for linear in layer.linears]

    scale = arrays["weight_scale"].float()
    for role, codes in zip(roles, unfuse(layer.linears, arrays["weight_q"]), strict=True):
        for rows in row_slices(codes.shape):
            yield f"{role}.weight", codes[rows] * scale
    if "bias" in arrays:
        for role, bias in zip(roles, unfuse(layer.linears, arrays["bias"]), strict=True):
            yield f"{role}.bias", bias


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("pth",),
)
