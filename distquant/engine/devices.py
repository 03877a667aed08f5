"""A worker's devices: finding them, their settings, and copies that don't hold them up."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distquant.errors import first_line
from distquant.model.layout import Tensors

CPU = torch.device("cpu")
# cuDNN's attention, which torch prefers on an H100, takes about 0.4 s to plan each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def find_devices(gpus: int) -> tuple[list[torch.device], str]:
    """That many GPUs; or else the CPU, and why. Counting GPUs works with any driver, but using
    them needs one that is as new as torch's CUDA."""
    if not gpus:
        return [CPU], ""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # torch's message has the driver's version
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return [CPU], f"torch {torch.__version__} was built {built} ({first_line(error)})"
    return [torch.device("cuda", number) for number in range(gpus)], ""


def describe(device: torch.device) -> tuple[str, int]:
    """Its kind and model, and the memory that it has of its own."""
    if device == CPU:
        return "cpu", 0
    properties = torch.cuda.get_device_properties(device)
    return f"cuda ({properties.name})", properties.total_memory


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """NVIDIA's containers turn on TF32, whose 10 bits would fail the check on smoothing. The
    program that called us keeps its own settings."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        stack.enter_context(sdpa_kernel(_ATTENTION))
        yield


def without_torchs_triton() -> AbstractContextManager[object]:
    """Keep torch to its compiled kernels, so that a node needs no C compiler.

    torch 2.13 sends every batched outer product to Triton, the rotary tables' among them, and has
    no fallback where Triton can't build its launcher. Our own kernels have one.
    """
    overrides = getattr(torch.backends, "python_native", None)  # older versions have none
    return overrides.triton.disabled() if overrides else nullcontext()


class Copier:
    """Copies through pinned memory, on a stream for each direction, while the GPU computes. torch
    keeps a pool of pinned buffers, and lends one again once its copy has ended."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pins = device.type == "cuda"
        self._in = torch.cuda.Stream(device) if self.pins else None
        self._out = torch.cuda.Stream(device) if self.pins else None

    def staged(self, tensor: Tensor) -> Tensor:
        """Copy a tensor of the host into memory that `to_device` takes. Any thread may do this."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.pins).copy_(tensor)

    def to_device(self, tensor: Tensor) -> Tensor:
        """`tensor` is pinned, if this `pins`."""
        if self._in is None:
            return tensor.to(self.device, non_blocking=True)
        with torch.cuda.stream(self._in):
            copy = tensor.to(self.device, non_blocking=True)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._in)
        copy.record_stream(computing)
        return copy

    def to_host(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Starts the copies. What it returns waits for them, in any thread."""
        if self._out is None:
            copies = {name: t.to(CPU, non_blocking=True) for name, t in tensors.items()}
            return lambda: copies
        self._out.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._out):
            copies = {name: t.to(CPU, non_blocking=True) for name, t in tensors.items()}
        for tensor in (tensor for tensor in tensors.values() if tensor.device != CPU):
            tensor.record_stream(self._out)
        ended = self._out.record_event()

        def arrived() -> Tensors:
            ended.synchronize()
            return copies

        return arrived
