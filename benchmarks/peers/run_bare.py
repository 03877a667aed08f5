"""Do the least that any tool must: load the model, and pass the rows through its blocks.

The micro-batches are distquant's. The recipe `tuned` also takes distquant's matrix library,
attention and allocator settings, and the recipe `stock` keeps torch's.
"""

import gc
from functools import partial

# distquant does this too, so that its imports spend less time in the garbage collector.
gc.set_threshold(200_000)

import torch  # noqa: E402
from common import load, parse_job  # noqa: E402

from distquant.model import kernels  # noqa: E402
from distquant.quant.batches import make_batches  # noqa: E402


def use_distquants_kernels(model: torch.nn.Module) -> None:
    """Make a model's blocks run attention and their linear layers as distquant runs them."""
    model.set_attn_implementation(kernels.ATTENTION)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            weight = kernels.packed(module.weight)
            module.forward = partial(kernels.linear, weight=weight, bias=module.bias)


job = parse_job()
is_tuned = job.recipe == "tuned"
if is_tuned:
    kernels.reuse_freed_memory()
model, _, rows = load(job)
with torch.no_grad():
    if is_tuned:
        use_distquants_kernels(model)
    for batch in make_batches(rows):
        model.model(batch.tokens_on(model.device), use_cache=False)
gc.freeze()  # Python would otherwise scan every object as it exits.
