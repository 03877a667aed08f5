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
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
COUNTS = Counter()
# The host has to wait for these, since their result or its size depends on the values.
_WAITS = {"_local_scalar_dense", "nonzero", "bincount", "equal", "masked_select", "_unique2"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnDevice(torch.Tensor):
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


def _run(op, args, kwargs):
    name, to = op.overloadpacket.__name__, kwargs.get("device")
    if name in ("copy_", "_to_copy"):
        is_here = isinstance(args[-1 if name == "_to_copy" else 1], OnDevice)
        goes_here = isinstance(args[0], OnDevice) if to is None else to.type == DEVICE.type
        if is_here != goes_here:
            source = args[name == "copy_"]
            _count_copy(source, goes_here, kwargs.get("non_blocking") or args[2:] == (True,))
    else:
        _check_devices(name, args, kwargs)
    masks = name in _INDEXING and any(t is not None and t.dtype == torch.bool for t in args[1])
    COUNTS["syncs"] += name in _WAITS or masks
    COUNTS["launches"] += not (op.is_view or "empty" in name)
    if name in ("div", "div_") and "rounding_mode" not in kwargs and _is_number(args[1]):
        reciprocal = float(1 / torch.tensor(float(args[1]), dtype=torch.float32))
        op, args = aten.mul_ if name == "div_" else aten.mul, (args[0], reciprocal)
    given = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, OnDevice)}
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = op(*args, **kwargs | ({} if to is None else {"device": torch.device("cpu")}))
    if (to is not None and to.type != DEVICE.type) or (name == "copy_" and id(result) not in given):
        return result
    return tree_map_only(torch.Tensor, lambda t: _wrapped(t, given.get(id(t)), op), result)


def _wrapped(values, argument, op):
    if argument is None or getattr(op, "is_view", False):
        return OnDevice(values)
    if (argument.shape, argument.stride()) != (values.shape, values.stride()):  # as by `unsqueeze_`
        with (
            torch._C._DisableTorchDispatch(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, True),
        ):
            argument.data = OnDevice(values)
    return argument


def _is_number(value):
    return not isinstance(value, OnDevice)


def _count_copy(source, to_device, non_blocking):
    COUNTS["copies"] += 1
    COUNTS["bytes in" if to_device else "bytes out"] += source.numel() * source.itemsize
    COUNTS["syncs"] += not non_blocking


def _check_devices(name, args, kwargs):
    """A lone number may stay on the host, and so may the indices into a tensor on the device."""
    if name in _INDEXING and isinstance(args[0], OnDevice):
        args = (args[0], args[2:])
    tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
    if any(t.dim() and not isinstance(t, OnDevice) for t in tensors):
        raise RuntimeError(f"{name} was given tensors of the host and of the device")


def _register():
    """What no tensor of ours takes part in."""
    kernels = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_out):
        kernels.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        kernels.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")

    def copy(source, target, non_blocking=False):
        return _run(aten.copy_.default, (target, source, non_blocking), {})

    kernels.impl("_copy_from", copy, "PrivateUse1")
    return kernels


def _observe(command, changes):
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
        for name, value in changes.items():
            stack.enter_context(patch(name, value))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        assert cli.main(command) == 0
    return {**COUNTS, "out": out.getvalue()}


if __name__ == "__main__":
    _kept = _register()
    gc.set_threshold(200_000)
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    print(json.dumps({name: _observe(*case) for name, case in json.loads(sys.argv[1]).items()}))
