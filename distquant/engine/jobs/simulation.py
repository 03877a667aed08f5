"""A block that computes as a server would, in float arithmetic on rounded values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.runner import Runner
from distquant.quant.block import Block, Weight
from distquant.quant.numbers import NUMBERS
from distquant.quant.plan import InputFormat, Plan
from distquant.quant.rounding import round_input, round_to


class SimulatedBlock:
    """With no `plan`, only the smoothers apply and nothing is rounded."""

    def __init__(
        self, runner: Runner, index: int, block: Block, plan: Plan | None, dtype: torch.dtype
    ) -> None:
        self._runner, self._index = runner, index
        self._module = runner.block(index, block.floats(), dtype)
        self._cache_hook, self._hooks = None, list[_InputHook]()
        for name, (linear, *_) in runner.arch.block(index).modules.items():
            weights = [block.weights[key] for key in linear.keys]
            fmt = plan.layer(index, linear).input if plan else None
            if fmt is not None or weights[0].smoother is not None:
                hook = _InputHook(weights, fmt, runner.device)
                self._hooks += [] if linear.experts else [hook]  # an expert's rows are one call
                self._module.get_submodule(name).register_forward_pre_hook(hook)
        if plan and plan.kv_cache:
            assert block.k_scale is not None and block.v_scale is not None
            round_k, round_v = (
                partial(round_to, scale=scale.to(runner.device), number=NUMBERS[plan.kv_cache])
                for scale in (block.k_scale, block.v_scale)
            )
            self._cache_hook = lambda keys, values: (round_k(keys), round_v(values))

    def __call__(self, hidden: Tensor) -> Tensor:
        for hook in self._hooks:  # some families flatten the sequences
            hook.sequences = len(hidden)
        return self._runner.run(self._module, self._index, hidden, self._cache_hook)


class _InputHook:
    def __init__(
        self, weights: list[Weight], fmt: InputFormat | None, device: torch.device
    ) -> None:
        """`weights` are one matrix, or each expert's."""
        self._fmt, self.sequences = fmt, 1
        self._vectors = [
            [
                None if tensor is None else tensor.to(device)
                for tensor in (w.smoother, w.input_scale)
            ]
            for w in weights
        ]

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *expert = args
        smoother, scale = self._vectors[expert[0] if expert else 0]
        if smoother is not None:
            inputs = (inputs / smoother).to(inputs.dtype)
        if self._fmt is not None:
            calls = inputs.unflatten(0, (self.sequences, -1)) if inputs.dim() == 2 else inputs
            inputs = round_input(calls, self._fmt, scale).view_as(inputs)
        return inputs, *expert
