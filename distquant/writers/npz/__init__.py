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
from distquant.model.formats.checkpoint import Checkpoint, open_file
from distquant.model.layout import unfuse
from distquant.model.source import Source
from distquant.quant.formats import INT8_NPU, LayerFormat, WeightFormat
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import (
    check_scheme,
    language_model_only,
    read_module,
    refuse_kv_cache,
    row_slices,
)
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.npz.layers import Layer, float_config, float_tensors, layers_in, layers_of
from distquant.writers.npz.pickled import write_model
from distquant.writers.side_files import copied_companions

# AMD's reader opens every file in this folder as an npz, so nothing else may lie there.
WEIGHTS = "weights"
# Not `model.safetensors`, which transformers would load with random linear layers.
FLOATS = "floats.safetensors"
PICKLE = "quantized.pth"


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    _check_model(source)
    check_scheme("npz", plan, [INT8_NPU], "For 4 bits and today's Ryzen AI, export to ryzen-ai.")
    refuse_kv_cache("npz", plan)
    if plan.float_layers:
        raise UserError(
            "AMD's flow takes every linear layer in INT8. Leave out --keep-float, or use the hf "
            "target."
        )
    block = source.arch.block(0)

    def by_module(fmt: LayerFormat, role: str) -> LayerFormat:
        """Layers that the model fuses are one file, with one scale."""
        fused = len(block.modules[block.linears[role].module]) > 1
        return replace(fmt, weight=WeightFormat("int8", "fused")) if fused else fmt

    return replace(
        plan,
        attention=by_module(plan.attention, "q"),
        feed_forward=by_module(plan.feed_forward, "up"),
        head=plan.feed_forward,
    )


def _check_model(source: Source) -> None:
    if source.arch.family.router:
        raise UserError(
            "AMD's flow swaps linear layers, and transformers keeps experts in tensors that are "
            "none. Use the hf target."
        )
    if "project_in" in source.arch.family.outer:
        raise UserError(
            "AMD's flow has no OPT that projects its embedding, as OPT-350M does. Use another "
            "size, or the hf target."
        )


def files(result: Result, layout: LayoutOptions) -> Files:
    written: Files = {
        f"{WEIGHTS}/{layer.path}.npz": partial(_write_layer, result, layer)
        for layer in layers_of(result.arch)
    }
    written[FLOATS] = partial(result.write_safetensors, tensors=float_tensors)
    written["config.json"] = partial(write_json, content=float_config(result))
    written |= copied_companions(result.source)
    return written | ({PICKLE: partial(write_model, result)} if layout.pth else {})


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    lines = ["This is the layout of Ryzen AI 1.0 and 1.1. For 1.8, export to ryzen-ai."]
    lines += language_model_only(result.source)
    if result.plan.is_smoothed:
        lines.append(
            f"The weights are smoothed: use them only with the norms in {folder / FLOATS}."
        )
    if not layout.pth:
        return [*lines, "AMD's runtime loads a whole-model pickle; --pth writes that too."]
    return [
        *lines,
        f"Load it with torch.load({str(folder / PICKLE)!r}, weights_only=False), under the "
        "transformers release that wrote it, and swap its linear layers for AMD's QLinear.",
    ]


def contents(folder: Path) -> Iterator[Entry]:
    for path in sorted((folder / WEIGHTS).glob("*.npz")):
        for entry in list_tensor_files([path]):
            yield replace(entry, file=f"{WEIGHTS}/{path.name}", name=f"{path.stem}.{entry.name}")
    yield from list_tensor_files([folder / FLOATS])


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return partial(_read, folder, open_file(folder / FLOATS), shapes)


def _read(folder: Path, floats: Checkpoint, shapes: Result, block: int | None) -> NamedTensors:
    arch = shapes.arch
    modules = arch.family.outer
    if block is not None:
        prefix = f"{arch.family.blocks}.{block}"
        modules = {role: f"{prefix}.{module}" for role, module in arch.family.norms.items()}
    for role, module in modules.items():
        yield from read_module(floats, module, role)
    for layer in layers_in(arch, block):
        yield from _read_layer(folder / WEIGHTS / f"{layer.path}.npz", layer)


def _write_layer(result: Result, layer: Layer, path: Path) -> None:
    weight = layer.read(result)
    assert weight.scale is not None
    # AMD saves the scale as a Python float, which makes it a float64 scalar.
    arrays = {
        "weight_q": weight.values.numpy(),
        "weight_scale": weight.scale.double().numpy().reshape(()),
    }
    if weight.bias is not None:
        arrays["bias"] = weight.bias.numpy()
    np.savez(path, allow_pickle=False, **arrays)


def _read_layer(path: Path, layer: Layer) -> NamedTensors:
    with np.load(path) as stored:
        arrays = {key: torch.from_numpy(array) for key, array in stored.items()}
    scale = arrays["weight_scale"].float()
    roles = [linear.role for linear in layer.linears] or ["head"]
    for role, codes in zip(roles, unfuse(layer.linears, arrays["weight_q"]), strict=True):
        yield from ((f"{role}.weight", codes[rows] * scale) for rows in row_slices(codes.shape))
    if "bias" in arrays:
        biases = unfuse(layer.linears, arrays["bias"])
        yield from zip((f"{role}.bias" for role in roles), biases, strict=True)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("pth",),
)
