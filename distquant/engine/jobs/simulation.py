"""A block that computes as a server would, in float arithmetic on rounded values."""

from functools import partial

import torch
from torch import Tensor, nn

from distquant.model.runner import Runner
from distquant.quant.block import Block, Weight
from distquant.quant.plan import InputFormat, Plan
from distquant.quant.rounding import round_input, round_to


class SimulatedBlock:
    """With no `plan`, only the smoothers apply and nothing is rounded."""

    def __init__(
        self, runner: Runner, index: int, block: Block, plan: Plan | None, dtype: torch.dtype
    ) -> None:
        self._runner, self._index = runner, index
        self._module = runner.block(index, block.floats(), dtype)
        self._cache_hook, self._hooks = None, []
        for name, roles in runner.arch.family.linears.items():
            weight = block.weights[roles[0]]
            fmt = plan.layer(index, roles[0]).input if plan else None
            if fmt is not None or weight.smoother is not None:
                hook = _InputHook(weight, fmt, runner.device)
                self._hooks.append(hook)
                self._module.get_submodule(name).register_forward_pre_hook(hook)
        if plan and plan.kv_cache:
            assert block.k_scale is not None and block.v_scale is not None
            round_k, round_v = (
                partial(round_to, scale=scale.to(runner.device), number=plan.kv_cache)
                for scale in (block.k_scale, block.v_scale)
            )
            self._cache_hook = lambda keys, values: (round_k(keys), round_v(values))

    def __call__(self, hidden: Tensor) -> Tensor:
        # Some families flatten the sequences. What reaches an expert is one call.
        for hook in self._hooks:
            hook.sequences = 1 if self._runner.arch.family.experts else len(hidden)
        return self._runner.run(self._module, self._index, hidden, self._cache_hook)


class _InputHook:
    def __init__(self, weight: Weight, fmt: InputFormat | None, device: torch.device) -> None:
        self._fmt, self.sequences = fmt, 1
        self._smoother, self._scale = (
            None if tensor is None else tensor.to(device)
            for tensor in (weight.smoother, weight.input_scale)
        )

    def __call__(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        (inputs,) = args
        if self._smoother is not None:
            inputs = (inputs / self._smoother).to(inputs.dtype)
        if self._fmt is None:
            return inputs
        calls = inputs.unflatten(0, (self.sequences, -1)) if inputs.dim() == 2 else inputs
        return round_input(calls, self._fmt, self._scale).view_as(inputs)
