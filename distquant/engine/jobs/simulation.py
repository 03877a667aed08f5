"""A block that computes as a server would, in float arithmetic on rounded values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.deferred import LazyTensors, real
from distquant.model.runner import Runner
from distquant.model.states import States
from distquant.model.stepping import token_shape
from distquant.quant.formats import InputFormat
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input, round_to


class SimulatedBlock:
    """`tensors` may hold smoothers and scales too. With no `plan`, only the smoothers apply and
    nothing is rounded. With no `dtype`, it is for a short probe in float32."""

    def __init__(
        self,
        runner: Runner,
        index: int,
        tensors: LazyTensors,
        plan: Plan | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout, self._dtype = runner.arch.block(index), dtype or torch.float32
        module = runner.block(index, tensors, self._dtype, brief=dtype is None)
        self._run, self._hooks = partial(runner.run, module, index), list[_InputHook]()

        def vector(name: str) -> Tensor | None:
            return real(tensors[name]).to(runner.device) if name in tensors else None

        for name, (linear, *_) in layout.modules.items():
            smoother, scale = (vector(f"{linear.role}.{n}") for n in ("smoother", "input_scale"))
            fmt = plan.layer(index, linear).input if plan else None
            if fmt is not None or smoother is not None:
                self._hooks.append(hook := _InputHook(smoother, scale, fmt))
                module.get_submodule(name).register_forward_pre_hook(hook)
        if plan and plan.kv_cache and layout.attention:
            round_k, round_v = (
                partial(
                    round_to,
                    scale=real(tensors[name]).to(runner.device),
                    number=NUMBERS[plan.kv_cache],
                )
                for name in ("k_scale", "v_scale")
            )
            self._run = partial(self._run, cache_hook=lambda k, v: (round_k(k), round_v(v)))

    def __call__(self, states: States) -> States:
        for hook in self._hooks:  # some families flatten the sequences
            hook.sequences = token_shape(states)[0]
        return self._run(states, self._dtype)


def in_float32(probe: States, device: torch.device) -> States:
    floats = {key: t.float() if t.is_floating_point() else t for key, t in probe.items()}
    return {key: tensor.to(device) for key, tensor in floats.items()}


@dataclass
class _InputHook:
    smoother: Tensor | None
    scale: Tensor | None
    fmt: InputFormat | None
    sequences: int = 1

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *routed = args
        experts = routed[0].some if routed else ...
        if self.smoother is not None:
            inputs = (inputs / self.smoother[experts][..., None, :]).to(inputs.dtype)
        if self.fmt is not None:  # each sequence is one call, as are each expert's rows
            calls = inputs.unflatten(0, (self.sequences, -1)) if inputs.dim() == 2 else inputs
            scale = None if self.scale is None else self.scale[experts]
            inputs = round_input(calls, self.fmt, scale).view_as(inputs)
        return inputs, *routed
