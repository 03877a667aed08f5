"""Building one block with its weights, from transformers' own modules."""

import copy
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from distquant.model.architecture import Architecture
from distquant.model.deferred import Deferred, Lazy, LazyTensors, Some, mapped, picked, real
from distquant.model.experts import Experts, StackedLinear
from distquant.model.kernels import linear, packed
from distquant.model.layout import Linear, fuse
from distquant.model.skeleton import build_skeleton
from distquant.model.source import Source
from distquant.model.stepping import Stepper

# Experts with more values than this in a block are decoded on each use, and never all at once.
RESIDENT_VALUES = 1 << 28


class Runner(Stepper):
    def __init__(self, source: Source, device: torch.device, *more: torch.device) -> None:
        """Hidden states live on `device`. Linear layers are spread over it and `more`."""
        super().__init__(build_skeleton(source.config_json, source.dtype), source.arch, device)
        self.devices = (device, *more)

    def block(
        self, index: int, tensors: LazyTensors, dtype: torch.dtype, brief: bool = False
    ) -> nn.Module:
        """Block `index`, holding `tensors`, which are named by role. A block that will run only
        on a `brief` probe makes each matrix as it is used."""
        layout, prefix = self.arch.block(index), f"{self.arch.family.blocks}.{index}"
        sizes = {name: sum(prod(e.shape) for e in own) for name, own in layout.modules.items()}
        places = spread({n: size for n, size in sizes.items() if "*" not in n}, self.devices)
        matrices = {f"{role}.weight" for role in layout.linears}
        others = {n: real(t) for n, t in tensors.items() if n not in matrices and "*" not in n}
        state = layout.by_module(others)
        block = copy.deepcopy(self.skeleton.get_submodule(prefix)).requires_grad_(False)
        del block.__dict__["forward"]  # the stub
        for name in state.keys() & block.state_dict().keys():
            own = self.type_of(f"{prefix}.{name}", dtype)
            set_module_tensor_to_device(
                block, name, self.device, state[name], own, clear_cache=False
            )
        stacked = []
        for name, linears in layout.modules.items():
            if linears[0].experts:
                deferred = brief or (len(self.devices) == 1 and is_large(self.arch, index))
                stacked.append(self._stacked(linears[0], tensors, dtype, deferred))
                continue
            parts = tuple(tensors[f"{each.role}.weight"] for each in linears)
            weight: Lazy = Deferred(partial(fuse, linears), parts)
            place, bias = self.device if brief else places[name], state.get(f"{name}.bias")
            weight = weight if brief else real(weight).to(place, dtype).contiguous()
            bias = None if bias is None else bias.to(place, dtype)
            dense: Any = block.get_submodule(name)
            # Models ask a layer's weight for its type and device. None may use its values.
            unusable = torch.full((), torch.nan, dtype=dtype, device=self.device)
            dense.weight = nn.Parameter(unusable.expand_as(dense.weight), requires_grad=False)
            dense.forward = _DenseProduct(weight, bias)
        if form := layout.form:
            block.set_submodule(
                form.module, Experts(block.get_submodule(form.module), form, stacked)
            )
        return block

    def _stacked(
        self, layer: Linear, tensors: LazyTensors, dtype: torch.dtype, deferred: bool
    ) -> StackedLinear:
        """Each of several devices takes some of every expert's rows."""
        weight, bias = tensors[f"{layer.role}.weight"], tensors.get(f"{layer.role}.bias")
        devices, products = self.devices[:1] if deferred else self.devices, []
        for number, device in enumerate(devices):
            share = partial(_share, number, len(devices), device, dtype)
            own: Lazy = Deferred(real, (weight,))  # which is then cast and moved on each use
            if not deferred:
                is_ready = isinstance(weight, Tensor) and weight.dtype == dtype
                own = share(weight) if is_ready else mapped(share, weight, layer.shape)
            products.append(partial(_product, own, None if bias is None else share(real(bias))))

        def joined(rows: Tensor, experts: Some) -> Tensor:
            return torch.cat([product(rows, experts) for product in products], -1)

        return StackedLinear(layer.shape, joined if products[1:] else products[0])


def _share(number: int, of: int, device: torch.device, dtype: torch.dtype, stack: Any) -> Tensor:
    return stack.tensor_split(of, 1)[number].to(device, dtype).contiguous()


def is_large(arch: Architecture, index: int) -> bool:
    linears = arch.block(index).linears.values()
    return sum(prod(each.shape) for each in linears if each.experts) > RESIDENT_VALUES


class _DenseProduct:
    """A dense layer, whose weight is packed once for each direction that it is used in."""

    def __init__(self, weight: Lazy, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._forwards = packed(weight) if isinstance(weight, Tensor) else weight

    @cached_property
    def _backwards(self) -> Tensor | None:
        return packed(self._weight.mT) if isinstance(self._weight, Tensor) else None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(self._forwards, self._backwards, self._bias, inputs, ...)
        return _product(self._forwards, self._bias, inputs)


def _product(weight: Lazy, bias: Tensor | None, inputs: Tensor, experts: Some = ...) -> Tensor:
    if inputs.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(weight, None, bias, inputs, experts)
    weight = _usable(weight, experts, inputs)
    bias = None if bias is None else _usable(bias, experts, inputs)
    return linear(inputs.to(weight.device), weight, bias).to(inputs.device)


def _usable(weight: Lazy, experts: Some, like: Tensor) -> Tensor:
    made = picked(weight, experts)
    return made.to(like.device, like.dtype) if isinstance(weight, Deferred) else made


class _Differentiable(torch.autograd.Function):
    """A product that makes a deferred matrix again on the way back, where autograd would keep
    every one. `turned` is the weight's transpose, if that is at hand."""

    @staticmethod
    def forward(
        context: Any,
        weight: Lazy,
        turned: Tensor | None,
        bias: Tensor | None,
        inputs: Tensor,
        experts: Some,
    ) -> Tensor:
        context.layer = weight, turned, experts
        return _product(weight, bias, inputs, experts).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, Tensor, None]:
        (given,) = gradients
        weight, turned, experts = context.layer
        if turned is None:
            turned = _usable(weight, experts, given).mT
        return None, None, None, _product(turned, None, given.contiguous()), None


def spread(sizes: dict[str, int], devices: tuple[torch.device, ...]) -> dict[str, torch.device]:
    """Place each layer, largest first, on the emptiest device. A tie goes to the last device,
    since the first also holds the activations."""
    loads, places = dict.fromkeys(reversed(devices), 0), {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        places[name] = device = min(loads, key=lambda device: loads[device])
        loads[device] += sizes[name]
    return places
