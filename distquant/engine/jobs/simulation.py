"""Running a quantized block as a server would, but in float arithmetic on rounded values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.deferred import LazyTensors, materialize
from distquant.model.runner import Runner
from distquant.model.states import States
from distquant.model.stepping import token_shape
from distquant.quant.formats import InputFormat
from distquant.quant.numbers import NUMBERS, Number
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input, round_to


class SimulatedBlock:
    """A callable block that smooths and rounds its layers' inputs and KV cache, as `plan` says.

    `tensors` holds the block's dequantized weights, with any smoothers and scales. With no `plan`,
    the smoothers apply but nothing is rounded. With no `dtype`, the block is set up for a short
    probe in float32.
    """

    def __init__(
        self,
        runner: Runner,
        index: int,
        tensors: LazyTensors,
        plan: Plan | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout = runner.arch.block(index)
        self._dtype = dtype or torch.float32
        module = runner.block(index, tensors, self._dtype, for_probe=dtype is None)
        self._run = partial(runner.run, module, index)

        def on_device(name: str) -> Tensor:
            return materialize(tensors[name]).to(runner.device)

        self._hooks: list[_InputHook] = []
        for module_name, linears in layout.modules.items():
            # Layers that are fused in one module share their input, so the first stands for all.
            linear = linears[0]
            smoother_name = f"{linear.role}.smoother"
            scale_name = f"{linear.role}.input_scale"
            hook = _InputHook(
                smoother=on_device(smoother_name) if smoother_name in tensors else None,
                scale=on_device(scale_name) if scale_name in tensors else None,
                input_format=plan.layer(index, linear).input if plan else None,
            )
            if hook.input_format is not None or hook.smoother is not None:
                self._hooks.append(hook)
                module.get_submodule(module_name).register_forward_pre_hook(hook)

        if plan and plan.kv_cache and layout.attention:
            number = NUMBERS[plan.kv_cache]
            cache_hook = partial(_round_cache, number, on_device("k_scale"), on_device("v_scale"))
            self._run = partial(self._run, cache_hook=cache_hook)

    def __call__(self, states: States) -> States:
        """Run the block on one micro-batch."""
        for hook in self._hooks:
            hook.sequences = token_shape(states)[0]
        return self._run(states, self._dtype)


def in_float32(probe: States, device: torch.device) -> States:
    """Move states to a device, with their floating-point tensors widened to float32."""
    moved = {}
    for key, tensor in probe.items():
        if tensor.is_floating_point():
            tensor = tensor.float()
        moved[key] = tensor.to(device)
    return moved


def _round_cache(
    number: Number, key_scale: Tensor, value_scale: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Round attention's keys and values as a quantized KV cache would store them."""
    rounded_keys = round_to(keys, scale=key_scale, number=number)
    rounded_values = round_to(values, scale=value_scale, number=number)
    return rounded_keys, rounded_values


@dataclass
class _InputHook:
    """A forward pre-hook that divides a linear module's input by its smoother, and rounds it."""

    smoother: Tensor | None  # It is [in], or [experts, in].
    scale: Tensor | None  # Only inputs with a calibrated scale have one.
    input_format: InputFormat | None
    sequences: int = 1  # The current micro-batch has this many.

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        # A stack of experts gets a second argument, which says whose rows the input holds.
        inputs, *routing = args
        experts = routing[0].stack_index if routing else ...
        if self.smoother is not None:
            inputs = (inputs / self.smoother[experts][..., None, :]).to(inputs.dtype)

        if self.input_format is not None:
            # Each sequence counts as one call, as do each expert's rows. Some families flatten
            # their input to [tokens, in], so the sequences are separated again.
            calls = inputs.unflatten(0, (self.sequences, -1)) if inputs.dim() == 2 else inputs
            scale = None if self.scale is None else self.scale[experts]
            inputs = round_input(calls, self.input_format, scale).view_as(inputs)
        return inputs, *routing
