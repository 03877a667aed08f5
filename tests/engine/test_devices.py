"""What a worker does to be right on a GPU, as far as a CPU can show it."""

import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import distquant, refusal
from safetensors.torch import load_file, save_file
from torch._native import registry
from torch.utils._python_dispatch import TorchDispatchMode

from distquant.base.paths import KEPT, snapshot_file
from distquant.engine import devices, snapshots
from distquant.model.runner import assign_devices
from distquant.quant.fused import self_test


def test_cuda_that_cannot_start_is_refused_and_never_replaced_by_the_cpu(tiny, data, tmp_path):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
    with (
        patch.object(torch.cuda, "device_count", lambda: 1),
        patch.object(torch.cuda, "init", side_effect=too_old),
    ):
        err = refusal("quantize", tiny(), "--out", tmp_path, *data, "--device", "cuda")
    assert "12040" in err
    assert f"torch {torch.__version__} was built" in err


def test_a_worker_computes_without_tf32_or_cudnns_attention(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with devices.exact_arithmetic():
        assert matmul.fp32_precision == "ieee"
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert matmul.fp32_precision == "tf32"


def test_a_worker_whose_kernels_fail_says_so_and_finishes(tiny, data, tmp_path):
    problem = "the kernel for Hessians differs from its reference"
    with patch.object(self_test, "choose_kernels", lambda _: problem):
        err = distquant("quantize", tiny(), "--out", tmp_path, *data).err
    assert err.count(f"{problem}. That worker uses torch's own operations") == 1


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_job_never_reaches_torchs_own_triton_kernels(tiny, data, tmp_path, request):
    """torch registers its kernel only for CUDA, so this registers one in that way for the CPU."""

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    def is_outer_product(left, right):
        return left.shape[2] == 1

    request.addfinalizer(partial(torch.backends.python_native.disable_dispatch_keys, "CPU"))
    registry.register_op_override("triton", "aten", "bmm", "CPU", is_outer_product, no_compiler)
    registry._register_all_overrides()
    distquant("quantize", tiny("qwen3_moe"), "--out", tmp_path, *data, "--rounding", "gptq")
    with pytest.raises(RuntimeError, match="C compiler"):  # The caller's setting is back.
        torch.bmm(torch.ones(2, 3, 1), torch.ones(2, 1, 3))


class StrictOperations(TorchDispatchMode):
    """Notes which operations run in torch's strict deterministic mode, and which don't."""

    def __init__(self):
        super().__init__()
        self.strict = set()
        self.relaxed = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = self.strict if torch.get_deterministic_debug_mode() == 2 else self.relaxed
        names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["llama", "falcon-7b"])
def test_only_attentions_backward_pass_is_in_strict_mode(name, tiny, data, tmp_path):
    with StrictOperations() as operations:
        distquant("quantize", tiny(name), "--out", tmp_path, *data, "--rounding", "best")
    backward = "_scaled_dot_product_flash_attention_for_cpu_backward"
    assert operations.strict - {"detach"} == {backward}
    assert backward not in operations.relaxed
    assert torch.get_deterministic_debug_mode() == 0


def test_the_next_saved_states_are_read_while_these_are_in_use(tmp_path):
    paths = [tmp_path / snapshot_file(0, number, KEPT) for number in range(2)]
    paths[0].parent.mkdir(parents=True)
    for number, path in enumerate(paths):
        save_file({"hidden": torch.full((2,), number)}, path)
    was_read = {path: threading.Event() for path in paths}

    def load_and_signal(path):
        tensors = load_file(path)
        was_read[path].set()
        return tensors

    context = SimpleNamespace(folder=tmp_path, runner=SimpleNamespace(device=devices.CPU))
    with patch.object(snapshots, "load_file", load_and_signal):
        states = snapshots.saved_states(context, 0, KEPT)
        assert next(states)["hidden"].tolist() == [0, 0]
        assert was_read[paths[1]].wait(60)
        assert next(states)["hidden"].tolist() == [1, 1]
        with pytest.raises(FileNotFoundError):
            next(states)


def test_layers_are_spread_evenly_with_the_first_device_lightest():
    first = torch.device("cuda:0")
    second = torch.device("cuda:1")
    sizes = {"q": 4, "k": 1, "v": 1, "o": 4, "gate": 14, "up": 14, "down": 14}
    places = assign_devices(sizes, (first, second))
    assert sum(size for name, size in sizes.items() if places[name] == first) == 24
