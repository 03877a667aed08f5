"""Building one block with its weights, from transformers' own modules."""

import copy
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from distquant.model.architecture import Architecture
from distquant.model.deferred import (
    Deferred,
    ExpertIndex,
    Lazy,
    LazyTensors,
    map_by_chunks,
    materialize,
    select_experts,
)
from distquant.model.experts import Experts, Product, StackedLinear
from distquant.model.kernels import linear, packed
from distquant.model.layout import BlockLayout, Linear, fuse
from distquant.model.skeleton import build_skeleton
from distquant.model.source import Source
from distquant.model.stepping import Stepper

# If a block's experts have more weights than this, each is decoded when it is used, and not kept.
RESIDENT_VALUES = 1 << 28


class Runner(Stepper):
    """A `Stepper` for a source model, which also builds the blocks that it runs.

    Hidden states live on `device`. Linear layers are spread over that and `more_devices`.
    """

    def __init__(self, source: Source, device: torch.device, *more_devices: torch.device) -> None:
        super().__init__(build_skeleton(source.config_json, source.dtype), source.arch, device)
        self.devices = (device, *more_devices)

    def block(
        self, index: int, tensors: LazyTensors, dtype: torch.dtype, for_probe: bool = False
    ) -> nn.Module:
        """Build block `index` in `dtype`, from `tensors` that are keyed by role.

        Set `for_probe` if the block will run on only a few tokens. It then keeps no copy of its
        matrices, and makes each one when it is used.
        """
        layout = self.arch.block(index)
        prefix = f"{self.arch.family.blocks}.{index}"
        block = copy.deepcopy(self.skeleton.get_submodule(prefix)).requires_grad_(False)
        del block.__dict__["forward"]  # Remove the skeleton's stub.

        small_tensors = _small_tensors(layout, tensors)
        for name in small_tensors.keys() & block.state_dict().keys():
            tensor_type = self.loaded_dtype(f"{prefix}.{name}", dtype)
            set_module_tensor_to_device(
                block, name, self.device, small_tensors[name], tensor_type, clear_cache=False
            )

        module_devices = assign_devices(_dense_module_sizes(layout), self.devices)
        expert_layers = []
        for name, linears in layout.modules.items():
            if linears[0].experts:
                is_deferred = for_probe or (len(self.devices) == 1 and is_large(self.arch, index))
                expert_layers.append(self._stacked_layer(linears[0], tensors, dtype, is_deferred))
                continue

            device = self.device if for_probe else module_devices[name]
            parts = tuple(tensors[f"{layer.role}.weight"] for layer in linears)
            weight: Lazy = Deferred(partial(fuse, linears), parts)
            if not for_probe:
                weight = materialize(weight).to(device, dtype).contiguous()
            bias = small_tensors.get(f"{name}.bias")
            if bias is not None:
                bias = bias.to(device, dtype)
            self._set_product(block.get_submodule(name), _DenseProduct(weight, bias), dtype)

        if layout.form:
            original = block.get_submodule(layout.form.module)
            block.set_submodule(layout.form.module, Experts(original, layout.form, expert_layers))
        return block

    def _set_product(self, module: Any, product: "_DenseProduct", dtype: torch.dtype) -> None:
        """Make a linear module compute `product`, in place of its own forward."""
        # Models ask a layer's weight for its type and device. NaN exposes any use of its values.
        placeholder = torch.full((), torch.nan, dtype=dtype, device=self.device)
        module.weight = nn.Parameter(placeholder.expand_as(module.weight), requires_grad=False)
        module.forward = product

    def _stacked_layer(
        self, layer: Linear, tensors: LazyTensors, dtype: torch.dtype, is_deferred: bool
    ) -> StackedLinear:
        """Build one layer of the experts. Each device takes some of every expert's rows.

        A deferred layer stays as it is stored, and an expert is cast and moved on each use.
        """
        weight = tensors[f"{layer.role}.weight"]
        bias = tensors.get(f"{layer.role}.bias")
        devices = self.devices[:1] if is_deferred else self.devices

        products: list[Product] = []
        for number, device in enumerate(devices):
            take_shard = partial(_shard, number, len(devices), device, dtype)
            weight_shard: Lazy
            if is_deferred:
                weight_shard = Deferred(materialize, (weight,))
            elif isinstance(weight, Tensor) and weight.dtype == dtype:
                weight_shard = take_shard(weight)
            else:
                weight_shard = map_by_chunks(take_shard, weight, layer.shape)
            bias_shard = None if bias is None else take_shard(materialize(bias))
            products.append(partial(_product, weight_shard, bias_shard))
        if len(products) == 1:
            return StackedLinear(layer.shape, products[0])

        def joined_product(rows: Tensor, experts: ExpertIndex) -> Tensor:
            return torch.cat([product(rows, experts) for product in products], -1)

        return StackedLinear(layer.shape, joined_product)


def is_large(arch: Architecture, index: int) -> bool:
    """Return whether a block's experts have too many weights to be kept decoded."""
    linears = arch.block(index).linears.values()
    return sum(prod(layer.shape) for layer in linears if layer.experts) > RESIDENT_VALUES


def assign_devices(
    sizes: dict[str, int], devices: tuple[torch.device, ...]
) -> dict[str, torch.device]:
    """Choose a device for each layer in `sizes`: the largest first, each on the emptiest device.

    A tie goes to the last device, since the first also holds the activations.
    """
    loads = dict.fromkeys(reversed(devices), 0)
    device_by_layer = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        emptiest = min(loads, key=lambda device: loads[device])
        device_by_layer[name] = emptiest
        loads[emptiest] += sizes[name]
    return device_by_layer


def _small_tensors(layout: BlockLayout, tensors: LazyTensors) -> dict[str, Tensor]:
    """Return a block's tensors, by the model's names, less its layers' weights and its experts."""
    weights = {f"{role}.weight" for role in layout.linears}
    small = {
        key: materialize(tensor)
        for key, tensor in tensors.items()
        if key not in weights and "*" not in key
    }
    return layout.by_module(small)


def _dense_module_sizes(layout: BlockLayout) -> dict[str, int]:
    """Return the number of weights in each linear module outside the experts."""
    sizes = {}
    for name, linears in layout.modules.items():
        if not linears[0].experts:
            sizes[name] = sum(prod(layer.shape) for layer in linears)
    return sizes


def _shard(
    number: int, shards: int, device: torch.device, dtype: torch.dtype, stack: Any
) -> Tensor:
    """Return one device's share of the rows of a stack of [experts, out, ...]."""
    return stack.tensor_split(shards, 1)[number].to(device, dtype).contiguous()


class _DenseProduct:
    """A dense layer's forward, which packs the weight once for each direction it is used in."""

    def __init__(self, weight: Lazy, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._packed = packed(weight) if isinstance(weight, Tensor) else weight

    @cached_property
    def packed_transpose(self) -> Tensor | None:
        """The matrix for the backward pass, or None if the weight is deferred."""
        return packed(self._weight.mT) if isinstance(self._weight, Tensor) else None

    def __call__(self, inputs: Tensor) -> Tensor:
        return _product(self._packed, self._bias, inputs, dense_layer=self)


def _product(
    weight: Lazy,
    bias: Tensor | None,
    inputs: Tensor,
    experts: ExpertIndex = ...,
    dense_layer: _DenseProduct | None = None,
) -> Tensor:
    """Apply a linear layer, or some experts of a stacked one, on the device that has the weight.

    The result is on the inputs' device. If gradients are wanted, a `dense_layer` lends its packed
    transpose for them.
    """
    if inputs.requires_grad and torch.is_grad_enabled():
        transpose = dense_layer.packed_transpose if dense_layer else None
        return _DifferentiableProduct.apply(weight, transpose, bias, inputs, experts)
    weight = _materialize(weight, experts, inputs)
    if bias is not None:
        bias = _materialize(bias, experts, inputs)
    return linear(inputs.to(weight.device), weight, bias).to(inputs.device)


def _materialize(tensor: Lazy, experts: ExpertIndex, inputs: Tensor) -> Tensor:
    """Return some experts' part of a tensor. A deferred one takes the inputs' device and type."""
    part = select_experts(tensor, experts)
    return part.to(inputs.device, inputs.dtype) if isinstance(tensor, Deferred) else part


class _DifferentiableProduct(torch.autograd.Function):
    """A linear layer with a gradient for its inputs alone.

    Autograd would keep every deferred matrix until the backward pass. This class computes the
    matrix again instead, unless it is given the weight's `transpose`.
    """

    @staticmethod
    def forward(
        context: Any,
        weight: Lazy,
        transpose: Tensor | None,
        bias: Tensor | None,
        inputs: Tensor,
        experts: ExpertIndex,
    ) -> Tensor:
        context.layer = weight, transpose, experts
        # Autograd switches gradients off in here, so this doesn't come back to this class.
        return _product(weight, bias, inputs, experts).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, Tensor, None]:
        (output_gradients,) = gradients
        weight, transpose, experts = context.layer
        if transpose is None:
            transpose = _materialize(weight, experts, output_gradients).mT
        input_gradients = _product(transpose, None, output_gradients.contiguous())
        return None, None, None, input_gradients, None
