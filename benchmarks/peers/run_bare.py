"""The least that any tool must do: load the model, and pass the rows through its blocks.

It has distquant's micro-batches. The recipe `tuned` also has its matrix library, attention and
allocator settings, and `stock` has torch's.
"""

import gc
from functools import partial

gc.set_threshold(200_000)

import torch  # noqa: E402
from common import load, parse_job  # noqa: E402

from distquant.model import kernels  # noqa: E402
from distquant.quant.batches import make_batches  # noqa: E402

job = parse_job()
if job.recipe == "tuned":
    kernels.reuse_freed_memory()
model, _, rows = load(job)
with torch.no_grad():
    if job.recipe == "tuned":
        model.set_attn_implementation(kernels.ATTENTION)
        for layer in (each for each in model.model.modules() if isinstance(each, torch.nn.Linear)):
            weight = kernels.packed(layer.weight)
            layer.forward = partial(kernels.linear, weight=weight, bias=layer.bias)
    for batch in make_batches(rows):
        model.model(batch.tokens_on(model.device), use_cache=False)
gc.freeze()
