"""Operations on shapes alone, so that the stand-in device can run a block of any size.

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
_ROWS_OF_AN_EXPERT = 16  # the only integer that the host reads: a count of sampled rows


@dataclass
class Memory:
    """Bytes in the device's tensors. torch's allocator, and its libraries' workspaces, add more."""

    held: int = 0
    peak: int = 0

    def track(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self.held += storage.nbytes()
        self.peak = max(self.peak, self.held)
        weakref.finalize(storage, self._release, storage.nbytes())
        return tensor

    def _release(self, size: int) -> None:
        self.held -= size


MEMORY = Memory()
# torch works out most shapes in Python, slowly, and a block repeats the same few operations.
_KNOWN_RESULTS: dict[Hashable, Any] = {}


def evaluate(op: Any, args: tuple, kwargs: dict) -> Any:
    """Take the place of the stand-in device's `evaluate`."""
    name = op.overloadpacket.__name__
    if op.is_view or name == "_unsafe_view":
        return op(*args, **kwargs)
    has_values = not any(tensor.is_meta for tensor in tensors_in(args, kwargs))
    to_host = kwargs.get("device", DEVICE).type == "cpu"
    if has_values and not name.startswith("empty"):
        on_host = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
        result = op(*args, **on_host)
        if to_host or op._schema.is_mutable:
            return result
        return mapped(_without_float_values, result)
    if to_host:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
    if name == "_local_scalar_dense":
        return _usual_value(args[0].dtype)
    if name == "nonzero":  # it looks for experts that saw too few tokens
        return torch.empty(0, args[0].dim(), dtype=torch.int64)
    result = _result_shapes(op, args, kwargs)
    if name == "topk":
        return result[0], torch.rand(args[0].shape).topk(*args[1:], **kwargs).indices
    return result


def _without_float_values(tensor: Tensor) -> Tensor:
    return MEMORY.track(tensor.to(META)) if tensor.is_floating_point() else tensor


def _usual_value(dtype: torch.dtype) -> bool | float:
    if dtype == torch.bool:
        return True  # every check passes
    return 0.0 if dtype.is_floating_point else _ROWS_OF_AN_EXPERT


def _result_shapes(op: Any, args: tuple, kwargs: dict) -> Any:
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        written = [value for key, value in kwargs.items() if isinstance(value, Tensor)]
        if op.overloadpacket.__name__.endswith("_"):
            return args[0]
        return written[0] if len(written) == 1 else tuple(written)
    if op._schema.is_mutable:
        return op(*args, **kwargs)
    key = op, _described(args), _described(kwargs)
    if key not in _KNOWN_RESULTS:
        args, kwargs = mapped(lambda tensor: tensor.to(META), (args, kwargs))
        on_meta = kwargs | {"device": META} if "device" in kwargs else kwargs
        _KNOWN_RESULTS[key] = op(*args, **on_meta)
    return mapped(_another_like, _KNOWN_RESULTS[key])


def _described(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.stride(), tree.dtype
    if isinstance(tree, list | tuple):
        return tuple(map(_described, tree))
    if isinstance(tree, dict):
        return _described([*tree.items()])
    return type(tree), tree


def _another_like(tensor: Tensor) -> Tensor:
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
    return MEMORY.track(made)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
    """Take the place of a Triton launch. Its outputs have their shapes already."""
    COUNTS.update({"launches": 1, f"launches of {kernel.__name__}": 1})
    if kernel.__name__ != "_add_products":
        COUNTS["traffic"] += bytes_of(args)
        return
    # A Hessian's kernel computes, reads and writes half of each matrix.
    rows = next(tensors_in(args))
    channels = rows.shape[-1]
    COUNTS["flops"] += rows.numel() * channels
    COUNTS["traffic"] += rows.nbytes + 4 * rows.shape[:-2].numel() * channels**2


class _FlashAttention(torch.autograd.Function):
    """On a device that it doesn't know, torch would build the whole matrix of scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.save_for_backward(query, key, value)
        # Half of the scores are masked, and each other one is a sum over keys and over values.
        context.flops = query.numel() // query.shape[-1] * key.shape[-2]
        context.flops *= query.shape[-1] + value.shape[-1]
        COUNTS.update(launches=1, flops=context.flops)
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        COUNTS.update(launches=3, flops=5 * context.flops // 2)
        return tuple(map(torch.empty_like, context.saved_tensors))


def attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
    return _FlashAttention.apply(query, key, value)
