"""The matrix product of a linear layer, which is most of a CPU run's time."""

import torch
from torch import Tensor

# torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also
# inside torch, does the same float32 arithmetic there at twice the speed.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)
