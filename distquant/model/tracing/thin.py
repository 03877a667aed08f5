"""A random copy of a model at its real sizes, which takes almost no memory or time.

Shrinking a config breaks in a new way for each architecture, since its sizes depend on each other.
So the config stays as it is and the weights shrink: a linear layer becomes a product of two thin
matrices, and any other large tensor a set of overlapping windows onto one short vector.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model.deferred import Some
from distquant.model.experts import (
    Experts,
    Routed,
    StackedLinear,
    expert_layers,
    forms_in,
    names_apart,
)
from distquant.model.skeleton import build_skeleton

_RANK, _EXPERTS = 8, 3
_POOL = 1 << 16


class _Draws:
    """Random tensors, most of which are views of one pool."""

    def __init__(self) -> None:
        self._generator, self._places = torch.Generator().manual_seed(0), Random(0)
        self._pool = torch.empty(0, dtype=torch.float64)

    def vector(self, size: int) -> Tensor:
        if len(self._pool) < size + _POOL:
            self._pool = torch.randn(2 * size + _POOL, generator=self._generator).double()
        start = self._places.randrange(len(self._pool) - size)
        return self._pool[start : start + size]

    def like(self, tensor: Tensor, kind: str, is_table: bool) -> Tensor:
        values = self.vector(sum(tensor.shape) + 1).float()
        if tensor.dim() > 1:
            values = values if is_table else values * tensor.shape[-1] ** -0.5
        else:  # gains are never near zero, so that every branch counts
            values = 0.1 * values if "bias" in kind else 1 + 0.4 * values.tanh()
        return values.as_strided(tensor.shape, [1] * tensor.dim())

    def product(self, shape: Sequence[int], bias: Tensor | None = None) -> Any:
        rows, columns = shape[-2:]
        down, up = (self.vector(size * _RANK).view(_RANK, size) for size in (columns, rows))

        # In float64, a token's result doesn't depend on how many others come with it. Otherwise
        # rounding could tip a router between two passes that should agree.
        def forward(inputs: Tensor) -> Tensor:
            result = (inputs.double() @ down.T * (_RANK * columns) ** -0.5 @ up).to(inputs.dtype)
            return result if bias is None else result + bias

        return forward


class _FewExperts(Experts):
    """The router chooses among all of them, but every third one is the same."""

    def routes(self, chosen: Tensor, tokens: Tensor) -> Iterator[tuple[Routed, Tensor]]:
        return super().routes(chosen if self._form.repeated else chosen % _EXPERTS, tokens)


def _stack_of(shape: tuple[int, ...], few: list[Any]) -> StackedLinear:
    def product(rows: Tensor, experts: Some) -> Tensor:
        numbers = (torch.arange(shape[0])[experts] % _EXPERTS).tolist()
        return torch.stack([few[n](own) for n, own in zip(numbers, rows, strict=True)])

    return StackedLinear(shape, product)


def thin_copy(config_json: dict[str, Any]) -> Any:
    model, draws = build_skeleton(config_json, torch.float32).requires_grad_(False), _Draws()
    lists = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList))
    # A list of bare layers is no list of blocks.
    lists = ((name, m) for name, m in lists if not all(map(is_plain_linear, m)))
    in_blocks = {n: m for name, blocks in lists for n, m in blocks.named_modules(prefix=name)}
    for name, tensor in model.state_dict().items():
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if path in in_blocks and not tensor.is_meta:
            continue  # a buffer, which may be a mask
        if tensor.is_floating_point():
            tensor = draws.like(tensor, kind, isinstance(module, nn.Embedding))
        elif tensor.is_meta:
            tensor = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        was_parameter = isinstance(getattr(module, kind), nn.Parameter)
        setattr(module, kind, nn.Parameter(tensor, False) if was_parameter else tensor)
    for module in filter(is_plain_linear, (*in_blocks.values(), model.get_output_embeddings())):
        module.forward = draws.product(module.weight.shape, module.bias)
    for module in in_blocks.values():
        # Mamba pads the text to whole chunks, whose cost is their square and whose size is free.
        if hasattr(module, "chunk_size") and hasattr(module, "A_log"):
            module.chunk_size = 4
    for form in forms_in(model, names_apart(model)):
        stacks = [
            _stack_of(layer.shape, [draws.product(layer.shape) for _ in range(_EXPERTS)])
            for layer in expert_layers(model, form).values()
        ]
        model.set_submodule(
            form.module, _FewExperts(model.get_submodule(form.module), form, stacks)
        )
    return model


def is_plain_linear(module: Any) -> bool:
    return getattr(type(module), "forward", None) is nn.Linear.forward
