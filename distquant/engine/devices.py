"""Find a worker's devices, set torch up for them, and copy tensors without stalling them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distquant.errors import first_line
from distquant.model.layout import Tensors

CPU = torch.device("cpu")
# This leaves out cuDNN's attention, which torch prefers on an H100, because it takes about 0.4 s to
# plan each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def find_devices(gpus: int) -> tuple[list[torch.device], str]:
    """Return the devices of a worker with this many `gpus`, and a problem or an empty string.

    If CUDA can't start, the device is the CPU and the problem says why. Counting GPUs works with
    any driver, but using them needs one that is as new as torch's CUDA.
    """
    if not gpus:
        return [CPU], ""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        # torch's own message gives the driver's version.
        return [CPU], f"torch {torch.__version__} was built {build} ({first_line(error)})"
    return [torch.device("cuda", number) for number in range(gpus)], ""


def describe(device: torch.device) -> tuple[str, int]:
    """Return a device's name, with a GPU's model, and its bytes of GPU memory."""
    if device == CPU:
        return "cpu", 0
    properties = torch.cuda.get_device_properties(device)
    return f"cuda ({properties.name})", properties.total_memory


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Compute in full float32 and without cuDNN's attention, then restore the caller's settings.

    NVIDIA's containers turn on TF32, whose 10 bits would fail the check on smoothing.
    """
    backends: Any = torch.backends
    with ExitStack() as stack:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
        yield


def without_triton_in_torch() -> AbstractContextManager[object]:
    """Keep torch to its compiled kernels, so that a node needs no C compiler.

    torch 2.13 sends every batched outer product to Triton, the rotary tables' among them, and has
    no fallback where Triton can't build its launcher. Our own kernels do have a fallback.
    """
    overrides = getattr(torch.backends, "python_native", None)  # Older versions have none.
    return overrides.triton.disabled() if overrides else nullcontext()


class Copier:
    """Copies tensors between the host and a device, while the device goes on computing.

    For a GPU the copies go through pinned memory, on a CUDA stream for each direction. torch keeps
    a pool of pinned buffers, and reuses one only when its copy has ended.
    """

    def __init__(self, device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self.device = device
        self.uses_pinned_memory = is_cuda
        self._upload_stream = torch.cuda.Stream(device) if is_cuda else None
        self._download_stream = torch.cuda.Stream(device) if is_cuda else None

    def copy_for_upload(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor into the memory that `to_device` expects. Any thread may call this."""
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.uses_pinned_memory)
        return buffer.copy_(tensor)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Start copying a host tensor to the device, and return the copy, which is safe to use.

        For a GPU, `tensor` should be in pinned memory.
        """
        if self._upload_stream is None:
            return tensor.to(self.device, non_blocking=True)

        with torch.cuda.stream(self._upload_stream):
            copy = tensor.to(self.device, non_blocking=True)
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self._upload_stream)
        copy.record_stream(compute_stream)
        return copy

    def to_host(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Start copying tensors to the host.

        Return a function, for any thread, that waits for the copies and returns them.
        """
        if self._download_stream is None:
            copies = _start_copies_to_host(tensors)
            return lambda: copies

        self._download_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._download_stream):
            copies = _start_copies_to_host(tensors)
        # This keeps torch from reusing a tensor's memory before the copy has read it.
        for tensor in tensors.values():
            if tensor.device != CPU:
                tensor.record_stream(self._download_stream)
        copies_done = self._download_stream.record_event()

        def wait_for_copies() -> Tensors:
            copies_done.synchronize()
            return copies

        return wait_for_copies


def _start_copies_to_host(tensors: Tensors) -> Tensors:
    return {name: tensor.to(CPU, non_blocking=True) for name, tensor in tensors.items()}
