"""A GPU made in Python: `stand_in_device.py JSON` runs commands on it, and prints what it counted.

Its tensors keep their values on the CPU. As CUDA does, it refuses to mix them with the host's, has
no numpy view of them, and divides by a plain number through the reciprocal. Registering a device
can't be undone, so this has a process of its own.
"""

import contextlib
import gc
import io
import json
import sys
from collections import Counter
from unittest.mock import patch

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
COUNTS = Counter()
# The host has to wait for these, since their result or its size depends on the values.
_WAITS = {"_local_scalar_dense", "nonzero", "bincount", "equal", "masked_select", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PICKING = {"index", "index_select", "gather", "embedding"}  # They read only what they return.
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
_FREE = {"_unsafe_view", "unsqueeze_", "squeeze_", "detach_"}  # These are views too.


class OnDevice(torch.Tensor):
    """A tensor that claims to be on the stand-in device. Its values are in `held`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, **layout, dtype=values.dtype, device=DEVICE
        )
        self.held = values
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, dict(kwargs or {}))


def evaluate(op, args, kwargs):
    """Run an operation on what the tensors hold. `benchmarks/counts.py` puts another here."""
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    return op(*args, **kwargs)


def _run(op, args, kwargs):
    """Check, count and compute one operation, and put its results on the right device."""
    name = op.overloadpacket.__name__
    if kwargs.get("device") is None:
        kwargs.pop("device", None)
    if name in ("copy_", "_to_copy"):
        result_is_on_device = _count_copy(name, args, kwargs)
    else:
        result_is_on_device = kwargs.get("device", DEVICE).type == DEVICE.type
        _check_devices(name, args, kwargs)

    by_mask = name in _INDEXING and any(t is not None and t.dtype == torch.bool for t in args[1])
    COUNTS["syncs"] += int(name in _WAITS or by_mask)
    if name in ("div", "div_") and "rounding_mode" not in kwargs and _is_number(args[1]):
        reciprocal = float(1 / torch.tensor(float(args[1]), dtype=torch.float32))
        op = aten.mul_.Tensor if name == "div_" else aten.mul.Tensor
        args = (args[0], reciprocal)

    wrappers = {id(t.held): t for t in tensors_in(args, kwargs) if isinstance(t, OnDevice)}
    args, kwargs = mapped(lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs))
    result = evaluate(op, args, kwargs)
    if not (op.is_view or "empty" in name or name in _FREE):
        _count_launch(name, args, kwargs, result)
    if not result_is_on_device:
        return result
    return mapped(lambda t: _wrapped(t, wrappers.get(id(t)), op), result)


def tensors_in(*trees):
    """Yield the tensors in nested lists and dicts. torch's pytrees are several times slower."""
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            yield tree
        elif isinstance(tree, list | tuple):
            yield from tensors_in(*tree)
        elif isinstance(tree, dict):
            yield from tensors_in(*tree.values())


def mapped(function, tree):
    """Apply `function` to each tensor in nested lists and dicts."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        return type(tree)([mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return tree


def _count_launch(name, args, kwargs, result):
    """Count the operations of a product or a factorization, and the bytes of anything else."""
    COUNTS["launches"] += 1
    if name in _PRODUCTS:
        left = [*tensors_in(args)][-2]
        kind = "float32 flops" if left.dtype == torch.float32 else "flops"
        COUNTS[kind] += 2 * result.numel() * left.shape[-1]
    elif name == "linalg_cholesky_ex":
        COUNTS["float32 flops"] += args[0].numel() * args[0].shape[-1] // 3
    elif name == "linalg_solve_triangular":
        COUNTS["float32 flops"] += result.numel() * args[0].shape[-1]
    elif name in _PICKING:
        COUNTS["traffic"] += 2 * bytes_of(result)
    elif name in _INDEXING or name == "scatter_":
        COUNTS["traffic"] += 2 * bytes_of(args[2:])
    elif name == "copy_" or name.endswith(("_like", "zeros", "full", "fill_", "zero_")):
        COUNTS["traffic"] += bytes_of(args[1:], result)
    else:
        COUNTS["traffic"] += bytes_of(args, kwargs, result)


def bytes_of(*trees):
    """Return the size of the tensors in `trees`. An expanded tensor counts its values only once."""
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors_in(*trees))


def _wrapped(values, argument, op):
    """Return a result on the device. An operation in place returns its own `argument`."""
    if argument is None or getattr(op, "is_view", False):
        return OnDevice(values)
    if (argument.shape, argument.stride()) != (values.shape, values.stride()):
        # An operation such as `unsqueeze_` has changed the shape in place.
        with (
            torch._C._DisableTorchDispatch(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, True),
        ):
            argument.data = OnDevice(values)
    return argument


def _is_number(value):
    return not isinstance(value, OnDevice)


def _count_copy(name, args, kwargs):
    """Count a copy between the host and the device. Return whether the result is on the device."""
    source = args[1] if name == "copy_" else args[0]
    to_device = kwargs.get("device", args[0].device).type == DEVICE.type
    if to_device != isinstance(source, OnDevice):
        COUNTS["copies"] += 1
        COUNTS["bytes in" if to_device else "bytes out"] += source.nbytes
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        COUNTS["syncs"] += 0 if non_blocking else 1
    return to_device


def _check_devices(name, args, kwargs):
    """Refuse an operation that mixes the host's tensors with the device's.

    A lone number may stay on the host, and so may the indices into a tensor on the device.
    """
    if name in _INDEXING and isinstance(args[0], OnDevice):
        args = (args[0], args[2:])
    if any(t.dim() and not isinstance(t, OnDevice) for t in tensors_in(args, kwargs)):
        raise RuntimeError(f"{name} was given tensors of the host and of the device")


def register():
    """Register the device's operations that take no tensor of ours, such as `empty`.

    They stay registered only while the caller keeps the library that this returns.
    """
    kernels = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_out):
        kernels.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        kernels.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")

    def copy(source, target, non_blocking=False):
        return _run(aten.copy_.default, (target, source, non_blocking), {})

    kernels.impl("_copy_from", copy, "PrivateUse1")
    return kernels


def _observe(command, patches):
    """Run a command on the device, with some constants patched. Return the counts and output."""
    from distquant import cli
    from distquant.engine import devices

    gc.collect()
    COUNTS.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(torch.cuda, "device_count", lambda: 1))
        stack.enter_context(patch.object(devices, "find_devices", lambda _: ([DEVICE], "")))
        stack.enter_context(
            patch.object(devices, "describe", lambda _: ("cuda (stand-in)", 10**11))
        )
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        assert cli.main(command) == 0
    return {**COUNTS, "out": out.getvalue()}


if __name__ == "__main__":
    _kept = register()
    gc.set_threshold(200_000)
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    print(json.dumps({name: _observe(*case) for name, case in json.loads(sys.argv[1]).items()}))
