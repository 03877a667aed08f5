"""Ray on real GPUs. A bare node has no Ray, so `make test ARGS='-m gpu'` runs this."""

import pytest
import torch
from helpers import digests, distquant_process


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("rounding", ["nearest", "best"])
def test_the_same_bytes_on_one_and_two_gpus(rounding, tiny, data, tmp_path):
    job = ("quantize", tiny(), *data, "--recipe", "int8-static", "--rounding", rounding)
    for workers in "12":
        flags = ("--device", "cuda", "--workers", workers, "--batch-size", 3)
        distquant_process(*job, "--out", tmp_path / workers, *flags)
    assert digests(tmp_path / "2/exports") == digests(tmp_path / "1/exports")
