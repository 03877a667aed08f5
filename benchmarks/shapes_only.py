"""Evaluate operations on shapes alone, so that the stand-in device can run a block of any size.

Floats are meta tensors. Integers that no float decides keep their values, since they route tokens
to experts. A router's choices are random, as a well balanced router's are. Where the host reads
any other value, it gets one that an ordinary model would give.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tests.support.stand_in_device import COUNTS, DEVICE, bytes_of, mapped, tensors_in

META = torch.device("meta")
# The only integer that the host reads is the number of an expert's sampled rows.
_ROWS_OF_AN_EXPERT = 16


@dataclass
class Memory:
    """The bytes in the device's tensors. On a real GPU, the allocator and workspaces add more."""

    in_use: int = 0
    peak: int = 0

    def track(self, tensor: Tensor) -> Tensor:
        """Count a tensor's storage as in use until it is freed, and return the tensor."""
        storage = tensor.untyped_storage()
        self.in_use += storage.nbytes()
        self.peak = max(self.peak, self.in_use)
        weakref.finalize(storage, self._release, storage.nbytes())
        return tensor

    def _release(self, size: int) -> None:
        self.in_use -= size


MEMORY = Memory()
# torch works out most shapes in Python, slowly, and a block repeats the same few operations.
_CACHED_RESULTS: dict[Hashable, Any] = {}


def evaluate(op: Any, args: tuple, kwargs: dict) -> Any:
    """Return a torch operation's result, with meta tensors in place of its float tensors.

    This replaces the stand-in device's `evaluate`, which computes real values.
    """
    name = op.overloadpacket.__name__
    if op.is_view or name == "_unsafe_view":
        return op(*args, **kwargs)

    has_values = not any(tensor.is_meta for tensor in tensors_in(args, kwargs))
    copies_to_host = kwargs.get("device", DEVICE).type == "cpu"
    if has_values and not name.startswith("empty"):
        result = op(*args, **_with_device(kwargs, torch.device("cpu")))
        if copies_to_host or op._schema.is_mutable:
            return result
        return mapped(_drop_float_values, result)

    # The host reads these results, so they need values, which must be made up.
    if copies_to_host:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
    if name == "_local_scalar_dense":
        return _usual_scalar(args[0].dtype)
    if name == "nonzero":  # The caller looks for experts that saw too few tokens, and finds none.
        return torch.empty(0, args[0].dim(), dtype=torch.int64)

    result = _meta_result(op, args, kwargs)
    if name == "topk":  # A router chooses its experts.
        random_choices = torch.rand(args[0].shape).topk(*args[1:], **kwargs).indices
        return result[0], random_choices
    return result


def _with_device(kwargs: dict, device: torch.device) -> dict:
    """Return an operation's keyword arguments, with `device` in place of any that they name."""
    return kwargs | {"device": device} if "device" in kwargs else kwargs


def _drop_float_values(tensor: Tensor) -> Tensor:
    return MEMORY.track(tensor.to(META)) if tensor.is_floating_point() else tensor


def _usual_scalar(dtype: torch.dtype) -> bool | float:
    """Return what an ordinary model would give where the host reads one value of this type."""
    if dtype == torch.bool:
        return True  # Every check passes.
    return 0.0 if dtype.is_floating_point else _ROWS_OF_AN_EXPERT


def _meta_result(op: Any, args: tuple, kwargs: dict) -> Any:
    """Return tensors in the shapes of an operation's result, without computing any value."""
    if op._schema.is_mutable:
        if torch.Tag.inplace_view in op.tags:  # It changes its argument's shape.
            return op(*args, **kwargs)
        if op.overloadpacket.__name__.endswith("_"):
            return args[0]
        outputs = [value for value in kwargs.values() if isinstance(value, Tensor)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    key = (op, _cache_key(args), _cache_key(kwargs))
    if key not in _CACHED_RESULTS:
        args, kwargs = mapped(lambda tensor: tensor.to(META), (args, kwargs))
        _CACHED_RESULTS[key] = op(*args, **_with_device(kwargs, META))
    return mapped(_allocate_like, _CACHED_RESULTS[key])


def _cache_key(argument: Any) -> Hashable:
    """Return everything about a nested argument that the shape of a result may depend on."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, list | tuple):
        return tuple(_cache_key(item) for item in argument)
    if isinstance(argument, dict):
        return _cache_key(list(argument.items()))
    return type(argument), argument


def _allocate_like(tensor: Tensor) -> Tensor:
    """Return a new meta tensor with the same shape, strides and type, and count its memory."""
    new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
    return MEMORY.track(new)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
    """Count a Triton launch without running it. Its outputs are allocated already."""
    COUNTS.update({"launches": 1, f"launches of {kernel.__name__}": 1})
    if kernel.__name__ != "_add_products":
        COUNTS["traffic"] += bytes_of(args)
        return

    # A Hessian's kernel computes, reads and writes half of each float32 matrix.
    rows = next(tensors_in(args))
    matrices = rows.shape[:-2].numel()
    channels = rows.shape[-1]
    COUNTS["flops"] += rows.numel() * channels
    COUNTS["traffic"] += rows.nbytes + matrices * channels**2 * torch.float32.itemsize


class _FlashAttention(torch.autograd.Function):
    """Causal attention that has FlashAttention's launches, operations and memory, and no values.

    On a device that it doesn't know, torch would build the whole matrix of scores.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value)
        # Half of the scores are masked. Each other one takes two operations for every channel of
        # a key and of a value.
        scores = query.shape[:-1].numel() * key.shape[-2]
        context.flops = scores * (query.shape[-1] + value.shape[-1])
        COUNTS.update(launches=1, flops=context.flops)
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        # The backward pass has five matrix products where the forward pass has two.
        COUNTS.update(launches=3, flops=5 * context.flops // 2)
        return tuple(torch.empty_like(tensor) for tensor in context.saved_tensors)


def attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
    """Count a call of `scaled_dot_product_attention`, and return a result without values."""
    return _FlashAttention.apply(query, key, value)
