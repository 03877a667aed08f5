"""What `torch.save` makes of a transformers model after `quantize_dynamic`, one layer at a time.

The real layers repack their weights in memory, so stand-ins pickle as they would.
"""

import copyreg
import json
import warnings
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from distquant.base.files import read_json
from distquant.base.pthfile import write_pth
from distquant.base.tensorfile import NamedTensors
from distquant.model.layout import Tensors
from distquant.store.result import Result
from distquant.writers.npz.layers import float_config, float_tensors, layers_of

_PACKED_CLASS = "__torch__.torch.classes.quantized.LinearPackedParamsBase"


class _PicklesAs:
    """Loads as the object that this result of `__reduce__` describes."""

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def write_model(result: Result, path: Path) -> None:
    # The scales are part of the pickle, which comes before the tensors.
    scales = {layer.path: layer.read(result).scale for layer in layers_of(result.arch)}
    write_pth(path, _tensors(result.shapes()), _tensors(result), partial(_model, result, scales))


def _tensors(result: Result) -> NamedTensors:
    """AMD's layers pass their inputs to numpy, so all that isn't INT8 is float32."""
    yield from ((name, tensor.float()) for name, tensor in float_tensors(result))
    for layer in layers_of(result.arch):
        weight = layer.read(result)
        yield f"{layer.path}.weight", weight.values
        if weight.bias is not None:
            yield f"{layer.path}.bias", weight.bias


def _model(result: Result, scales: dict[str, Any], tensors: Tensors) -> nn.Module:
    model = _empty_model(result)
    for path, scale in scales.items():
        codes, bias = tensors.pop(f"{path}.weight"), tensors.pop(f"{path}.bias", None)
        model.set_submodule(path, _dynamic_linear(codes, float(scale), bias))
    for name, tensor in tensors.items():
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, nn.Parameter(tensor))
    for module in model.eval().modules():
        # A set's order varies from process to process, and the file's bytes must not.
        sets = {key: value for key, value in vars(module).items() if isinstance(value, set)}
        vars(module).update({key: _PicklesAs(set, (sorted(value),)) for key, value in sets.items()})
    return model


def _empty_model(result: Result) -> Any:
    """Our own skeleton won't do: its attention function exists only where distquant is imported."""
    # A pickle records which equal strings are one object; through JSON, that is always the same.
    config = AutoConfig.for_model(**json.loads(json.dumps(float_config(result))))
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if settings := result.source.companions().get("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(read_json(settings))
    return model


def _dynamic_linear(codes: Tensor, scale: float, bias: Tensor | None) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # torch deprecates its quantized types
        linear = torch.ao.nn.quantized.dynamic.Linear(1, 1)
    linear.out_features, linear.in_features = codes.shape
    storage = torch.TypedStorage(
        wrap_storage=codes.untyped_storage(), dtype=torch.qint8, _internal=True
    )
    view, rounding = (0, tuple(codes.shape), codes.stride()), (torch.per_tensor_affine, scale, 0)
    weight = _PicklesAs(
        torch._utils._rebuild_qtensor, (storage, *view, rounding, False, OrderedDict())
    )
    state = (weight, None if bias is None else nn.Parameter(bias)), _PACKED_CLASS
    linear._packed_params._packed_params = _PackedParams(
        copyreg.__newobj__,  # type: ignore[attr-defined]
        (torch.ScriptObject,),
        state,
    )
    return linear


class _PackedParams(_PicklesAs):
    # pickle checks that an object is of the class that its recipe creates.
    __class__ = torch.ScriptObject  # type: ignore[assignment]
