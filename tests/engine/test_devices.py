"""What a worker does to be right on a GPU, as far as a CPU can show it."""

import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import refusal
from safetensors.torch import load_file, save_file

from distquant.engine import devices, snapshots
from distquant.model.runner import spread
from distquant.store.run import KEPT, snapshot_file


def test_cuda_that_cannot_start_is_refused_and_never_replaced_by_the_cpu(tiny, data, tmp_path):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
    with (
        patch.object(torch.cuda, "device_count", lambda: 1),
        patch.object(torch.cuda, "init", side_effect=too_old),
    ):
        err = refusal("quantize", tiny(), "--out", tmp_path, *data, "--device", "cuda")
    assert "12040" in err and f"torch {torch.__version__} was built" in err


def test_a_worker_computes_without_tf32_or_cudnns_attention(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with devices.exact_arithmetic():
        assert matmul.fp32_precision == "ieee" and not torch.backends.cuda.cudnn_sdp_enabled()
    assert matmul.fp32_precision == "tf32"


def test_the_next_saved_states_are_read_while_these_are_in_use(tmp_path):
    paths = [tmp_path / snapshot_file(0, number, KEPT) for number in range(2)]
    paths[0].parent.mkdir(parents=True)
    for number, path in enumerate(paths):
        save_file({"hidden": torch.full((2,), number)}, path)
    read = {path: threading.Event() for path in paths}

    def noting(path):
        tensors = load_file(path)
        read[path].set()
        return tensors

    context = SimpleNamespace(folder=tmp_path, runner=SimpleNamespace(device=devices.CPU))
    with patch.object(snapshots, "load_file", noting):
        states = snapshots.saved_states(context, 0, KEPT)
        assert next(states)["hidden"].tolist() == [0, 0]
        assert read[paths[1]].wait(60)
        assert next(states)["hidden"].tolist() == [1, 1]
        with pytest.raises(FileNotFoundError):
            next(states)


def test_layers_are_spread_evenly_with_the_first_device_lightest():
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    sizes = {"q": 4, "k": 1, "v": 1, "o": 4, "gate": 14, "up": 14, "down": 14}
    places = spread(sizes, (first, second))
    assert sum(size for name, size in sizes.items() if places[name] == first) == 24
