"""A random copy of a model at its real sizes, which takes almost no memory or time.

Shrinking a config breaks in a new way for each architecture, since its sizes depend on each other.
So the config stays as it is and the weights shrink: a linear layer becomes a product of two thin
matrices, and any other large tensor a set of overlapping windows onto one short vector.
"""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from distquant.model.deferred import ExpertIndex
from distquant.model.experts import (
    Experts,
    Routed,
    StackedLinear,
    expert_layers,
    expert_matrix_names,
    find_expert_forms,
)

_RANK = 8  # This is the inner size of a linear layer's two thin matrices.
_DISTINCT_EXPERTS = 3
_SPARE_POOL_VALUES = 1 << 16  # The pool is longer than any vector by at least this many values.
# These classes have a forward of their own, which still computes just a product and a bias.
_PLAIN_LINEAR_CLASSES = ("FalconLinear",)

_Layer = Callable[[Tensor], Tensor]


def is_plain_linear(module: Any) -> bool:
    """Return whether a module does nothing but multiply by its weight and add its bias."""
    if is_transposed_linear(module) or type(module).__name__ in _PLAIN_LINEAR_CLASSES:
        return True
    return getattr(type(module), "forward", None) is nn.Linear.forward


def is_transposed_linear(module: Any) -> bool:
    """Return whether a module is GPT-2's kind of linear layer, whose weight is [in, out]."""
    return type(module) is Conv1D


def weight_shape(module: Any) -> tuple[int, ...]:
    """Return the shape of a module's own `weight`, which for any linear layer is [out, in].

    The shape is empty if the module has no such parameter.
    """
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None:
        return ()
    return tuple(weight.t().shape if is_transposed_linear(module) else weight.shape)


def make_thin(skeleton: Any) -> Any:
    """Turn a float32 skeleton into a model that runs, with thin random weights, and return it."""
    model = skeleton.requires_grad_(False)
    random = _RandomTensors()
    block_modules = _modules_in_blocks(model)
    _fill_tensors(model, block_modules, random)

    for module in (*block_modules.values(), model.get_output_embeddings()):
        if is_plain_linear(module):
            module.forward = random.low_rank_layer(weight_shape(module), module.bias)

    for module in block_modules.values():
        # Mamba pads the text to whole chunks. Any size gives the same result, at a squared cost.
        if hasattr(module, "chunk_size") and hasattr(module, "A_log"):
            module.chunk_size = 4

    for form in find_expert_forms(model, expert_matrix_names(model)):
        stacks = [_thin_stack(layer.shape, random) for layer in expert_layers(model, form).values()]
        original = model.get_submodule(form.module)
        model.set_submodule(form.module, _FewExperts(original, form, stacks))
    return model


class _RandomTensors:
    """A seeded source of random tensors, most of which are views of one pool of values."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._offsets = Random(0)
        self._pool = torch.empty(0, dtype=torch.float64)

    def vector(self, size: int) -> Tensor:
        """Return normally distributed values in float64, as a view of the pool."""
        if len(self._pool) < size + _SPARE_POOL_VALUES:
            pool_size = 2 * size + _SPARE_POOL_VALUES
            self._pool = torch.randn(pool_size, generator=self._generator).double()
        start = self._offsets.randrange(len(self._pool) - size)
        return self._pool[start : start + size]

    def like(self, tensor: Tensor, attribute: str, is_embedding: bool) -> Tensor:
        """Return random values of a fitting size for a module's tensor, such as its `bias`.

        Every stride is 1, so a matrix takes only the memory of one row and one column.
        """
        values = self.vector(sum(tensor.shape) + 1).float()
        if tensor.dim() > 1:
            if not is_embedding:
                values = values * tensor.shape[-1] ** -0.5
        elif "bias" in attribute:
            values = 0.1 * values
        else:
            # A gain is never near zero, so that every branch of the model affects its output.
            values = 1 + 0.4 * values.tanh()
        return values.as_strided(tensor.shape, [1] * tensor.dim())

    def low_rank_layer(self, shape: Sequence[int], bias: Tensor | None = None) -> _Layer:
        """Return the forward function of a random low-rank linear layer of [..., out, in]."""
        rows, columns = shape[-2:]
        down = self.vector(columns * _RANK).view(_RANK, columns)
        up = self.vector(rows * _RANK).view(_RANK, rows)
        scale = (_RANK * columns) ** -0.5

        # In float64, a token's result doesn't depend on how many others come with it. Otherwise
        # rounding could tip a router between two passes that should agree.
        def forward(inputs: Tensor) -> Tensor:
            narrow = inputs.double() @ down.T * scale
            outputs = (narrow @ up).to(inputs.dtype)
            return outputs if bias is None else outputs + bias

        return forward


class _FewExperts(Experts):
    """Experts of which only a few differ. The router chooses among all, but only those few run."""

    def routes(self, chosen: Tensor, tokens: Tensor) -> Iterator[tuple[Routed, Tensor]]:
        # Where tokens are repeated for each expert, a choice past the last expert means none.
        if not self._form.repeated:
            chosen = chosen % _DISTINCT_EXPERTS
        return super().routes(chosen, tokens)


def _thin_stack(shape: tuple[int, ...], random: _RandomTensors) -> StackedLinear:
    """Return a stacked layer of [experts, out, in] that cycles through a few low-rank layers."""
    layers = [random.low_rank_layer(shape) for _ in range(_DISTINCT_EXPERTS)]

    def product(rows: Tensor, experts: ExpertIndex) -> Tensor:
        numbers = torch.arange(shape[0])[experts].tolist()
        outputs = [
            layers[number % _DISTINCT_EXPERTS](expert_rows)
            for number, expert_rows in zip(numbers, rows, strict=True)
        ]
        return torch.stack(outputs)

    return StackedLinear(shape, product)


def _modules_in_blocks(model: nn.Module) -> dict[str, Any]:
    """Return, by name, every module that lies in a list of blocks, even in a tower's list."""
    modules: dict[str, Any] = {}
    for name, module in model.named_modules():
        # A list of bare linear layers is no list of blocks.
        if isinstance(module, nn.ModuleList) and not all(map(is_plain_linear, module)):
            modules.update(module.named_modules(prefix=name))
    return modules


def _fill_tensors(model: nn.Module, block_modules: dict[str, Any], random: _RandomTensors) -> None:
    """Give the model's float tensors random values, and its empty integer tensors zeros."""
    for name, tensor in model.state_dict().items():
        path, _, attribute = name.rpartition(".")
        if path in block_modules and not tensor.is_meta:
            continue  # A block's buffer may be a mask, so it keeps its values.

        module = model.get_submodule(path)
        if tensor.is_floating_point():
            tensor = random.like(tensor, attribute, isinstance(module, nn.Embedding))
        elif tensor.is_meta:
            tensor = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)
