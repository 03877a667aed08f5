"""The least that any tool must do: load the model, and pass the rows through its blocks.

It has distquant's own micro-batches, kernels and allocator settings.
"""

import gc

gc.set_threshold(200_000)

import torch  # noqa: E402
from common import load, parse_job  # noqa: E402

from distquant.model import kernels  # noqa: E402
from distquant.quant.batches import make_batches  # noqa: E402

kernels.reuse_freed_memory()
model, _, rows = load(parse_job())
model.set_attn_implementation(kernels.ATTENTION)
torch.nn.Linear.forward = lambda self, inputs: kernels.linear(inputs, self.weight, self.bias)
with torch.no_grad():
    for batch in make_batches(rows):
        model.model(batch.tokens_on(model.device), use_cache=False)
gc.freeze()
