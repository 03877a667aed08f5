"""Writing the file that `torch.save` makes of a transformers model after `quantize_dynamic`.

The file is written one layer at a time. torch's real quantized layers would repack their weights
in memory, so stand-ins that pickle in the same way take their place.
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
from distquant.writers.npz.layers import all_layers, float_config, float_tensors

_PACKED_CLASS = "__torch__.torch.classes.quantized.LinearPackedParamsBase"


class _PicklesAs:
    """A stand-in that is unpickled as `function(*arguments)`, with any `state` then set on it.

    It is constructed from the tuple that `__reduce__` returns: function, arguments and state.
    """

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _PackedParams(_PicklesAs):
    """A stand-in for the TorchScript object that holds a quantized layer's weight and bias."""

    # pickle checks that an object is of the class that it will be unpickled as.
    __class__ = torch.ScriptObject  # type: ignore[assignment]


def write_model(result: Result, path: Path) -> None:
    """Write the whole model as a pickle, with torch's dynamic INT8 modules as its linear layers."""
    # The scales are part of the pickle, which comes before the tensors.
    scales = {layer.path: layer.read(result).scale for layer in all_layers(result.arch)}
    build = partial(_build_model, result, scales)
    write_pth(path, _model_tensors(result.shapes()), _model_tensors(result), build)


def _model_tensors(result: Result) -> NamedTensors:
    """Yield each linear layer's INT8 codes, and all the model's other tensors in float32.

    AMD's layers pass their inputs to numpy, so nothing may be in bfloat16.
    """
    for name, tensor in float_tensors(result):
        yield name, tensor.float()
    for layer in all_layers(result.arch):
        weight = layer.read(result)
        yield f"{layer.path}.weight", weight.values
        if weight.bias is not None:
            yield f"{layer.path}.bias", weight.bias


def _build_model(result: Result, scales: dict[str, Any], tensors: Tensors) -> nn.Module:
    """Return the model to pickle, made from `tensors` and each linear module's scale."""
    model = _empty_model(result)
    for path, scale in scales.items():
        codes = tensors.pop(f"{path}.weight")
        bias = tensors.pop(f"{path}.bias", None)
        model.set_submodule(path, _dynamic_linear(codes, float(scale), bias))
    for name, tensor in tensors.items():
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, nn.Parameter(tensor))
    model.eval()

    # A set's order varies from process to process, and the file's bytes must not.
    for module in model.modules():
        attributes = vars(module)
        for key, value in list(attributes.items()):
            if isinstance(value, set):
                attributes[key] = _PicklesAs(set, (sorted(value),))
    return model


def _empty_model(result: Result) -> Any:
    """Return transformers' model for the export, with no weights.

    Our own skeleton won't do: its attention function exists only where distquant is imported.
    """
    # A pickle records which equal strings are one object. After a trip through JSON, that no longer
    # depends on where the config came from.
    settings = json.loads(json.dumps(float_config(result)))
    config = AutoConfig.for_model(**settings)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    generation_file = result.source.side_files().get("generation_config.json")
    if generation_file:
        model.generation_config = GenerationConfig.from_dict(read_json(generation_file))
    return model


def _dynamic_linear(codes: Tensor, scale: float, bias: Tensor | None) -> nn.Module:
    """Return a module that is unpickled as torch's dynamic INT8 `Linear` with these values."""
    with warnings.catch_warnings(action="ignore"):  # torch deprecates its quantized types.
        linear = torch.ao.nn.quantized.dynamic.Linear(1, 1)
    linear.out_features, linear.in_features = codes.shape

    bias_parameter = None if bias is None else nn.Parameter(bias)
    state = ((_quantized_tensor(codes, scale), bias_parameter), _PACKED_CLASS)
    linear._packed_params._packed_params = _PackedParams(
        copyreg.__newobj__,  # type: ignore[attr-defined]
        (torch.ScriptObject,),
        state,
    )
    return linear


def _quantized_tensor(codes: Tensor, scale: float) -> _PicklesAs:
    """Return a stand-in that is unpickled as a `qint8` tensor with these codes and one scale."""
    storage = torch.TypedStorage(
        wrap_storage=codes.untyped_storage(), dtype=torch.qint8, _internal=True
    )
    storage_offset = 0
    zero_point = 0
    requires_grad = False
    backward_hooks: OrderedDict[int, Any] = OrderedDict()
    arguments = (
        storage,
        storage_offset,
        tuple(codes.shape),
        codes.stride(),
        (torch.per_tensor_affine, scale, zero_point),
        requires_grad,
        backward_hooks,
    )
    return _PicklesAs(torch._utils._rebuild_qtensor, arguments)
