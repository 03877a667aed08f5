"""The least that any tool must do: load the model, and pass the rows through its blocks.

It has distquant's own micro-batches, kernels and allocator settings.
"""

import gc
from functools import partial

gc.set_threshold(200_000)

import torch  # noqa: E402
from common import load, parse_job  # noqa: E402

from distquant.model import kernels  # noqa: E402
from distquant.quant.batches import make_batches  # noqa: E402

kernels.reuse_freed_memory()
model, _, rows = load(parse_job())
model.set_attn_implementation(kernels.ATTENTION)
with torch.no_grad():
    for layer in (each for each in model.model.modules() if isinstance(each, torch.nn.Linear)):
        layer.forward = partial(
            kernels.linear, weight=kernels.packed(layer.weight), bias=layer.bias
        )
    for batch in make_batches(rows):
        model.model(batch.tokens_on(model.device), use_cache=False)
gc.freeze()
