"""Building one block with its weights, from transformers' own modules."""

import copy
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from distquant.model.architecture import Architecture
from distquant.model.deferred import Deferred, Lazy, LazyTensors, real
from distquant.model.experts import Experts, StackedLinear
from distquant.model.kernels import linear
from distquant.model.layout import fuse, numbered
from distquant.model.skeleton import build_skeleton
from distquant.model.source import Source
from distquant.model.stepping import Stepper

# Experts with more values than this in a block are decoded on each use, and never all at once.
RESIDENT_VALUES = 1 << 28


class Runner(Stepper):
    def __init__(self, source: Source, device: torch.device, *more: torch.device) -> None:
        """Hidden states live on `device`. Linear layers are spread over it and `more`."""
        super().__init__(build_skeleton(source.config_json, source.dtype), source.arch, device)
        self._devices = (device, *more)

    def block(
        self, index: int, tensors: LazyTensors, dtype: torch.dtype, brief: bool = False
    ) -> nn.Module:
        """Block `index`, holding `tensors`, which are named by role. A block that will run only
        on a `brief` probe makes each matrix as it is used."""
        layout, prefix = self.arch.block(index), f"{self.arch.family.blocks}.{index}"
        tensors, weights = layout.unstacked(tensors), dict[str, Lazy]()
        stored = list(layout.stored_modules())
        sizes = {name: sum(prod(e.shape[-2:]) for e in linears) for name, _, linears in stored}
        places = spread(sizes, self._devices)
        crowded = len(self._devices) == 1 and is_large(self.arch, index)
        for name, keys, linears in stored:
            parts = tuple(tensors.pop(f"{key}.weight") for key in keys)
            weights[name] = Deferred(partial(fuse, linears), parts)
            if not (brief or (crowded and linears[0].experts)):
                weights[name] = real(weights[name]).to(places[name], dtype).contiguous()
        state = layout.by_module({name: real(tensor) for name, tensor in tensors.items()})

        def product(name: str) -> Callable[[Tensor], Tensor]:
            place = self.device if isinstance(weights[name], Deferred) else places[name]
            bias = state[f"{name}.bias"].to(place, dtype) if f"{name}.bias" in state else None
            return partial(_product, weights[name], bias)

        block = copy.deepcopy(self.skeleton.get_submodule(prefix)).requires_grad_(False)
        del block.__dict__["forward"]  # the stub
        for name in state.keys() & block.state_dict().keys():
            own = self.type_of(f"{prefix}.{name}", dtype)
            set_module_tensor_to_device(
                block, name, self.device, state[name], own, clear_cache=False
            )
        stacked = []
        for name, (layer, *_) in layout.modules.items():
            if layer.experts:
                stacked.append(StackedLinear([*map(product, numbered(name, layer.experts))]))
                continue
            dense: Any = block.get_submodule(name)
            # Models ask a layer's weight for its type and device. None may use its values.
            unusable = torch.full((), torch.nan, dtype=dtype, device=self.device)
            dense.weight = nn.Parameter(unusable.expand_as(dense.weight), requires_grad=False)
            dense.forward = product(name)
        if form := layout.form:
            block.set_submodule(
                form.module, Experts(block.get_submodule(form.module), form, stacked)
            )
        return block


def is_large(arch: Architecture, index: int) -> bool:
    linears = arch.block(index).linears.values()
    return sum(prod(each.shape) for each in linears if each.experts) > RESIDENT_VALUES


def _product(weight: Lazy, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(weight, bias, inputs)
    weight = _usable(weight, inputs)
    return linear(inputs.to(weight.device), weight, bias).to(inputs.device)


def _usable(weight: Lazy, like: Tensor) -> Tensor:
    return real(weight).to(like.device, like.dtype) if isinstance(weight, Deferred) else weight


class _Differentiable(torch.autograd.Function):
    """It makes a deferred matrix again on the way back, where autograd would keep every one."""

    @staticmethod
    def forward(context: Any, weight: Lazy, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.weight = weight
        return _product(weight, bias, inputs).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        (given,) = gradients
        return None, None, _product(_usable(context.weight, given).t(), None, given.contiguous())


def spread(sizes: dict[str, int], devices: tuple[torch.device, ...]) -> dict[str, torch.device]:
    """Place each layer, largest first, on the emptiest device. A tie goes to the last device,
    since the first also holds the activations."""
    loads, places = dict.fromkeys(reversed(devices), 0), {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        places[name] = device = min(loads, key=lambda device: loads[device])
        loads[device] += sizes[name]
    return places
