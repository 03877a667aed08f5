"""Rounding the head to 4 bits, for a target that must.

No later layer averages its errors away, so it is smoothed through the final norm and rounded by
GPTQ. The stored sample of its inputs stands in for a Hessian, so this needs no pass over the text.
"""

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import LazyTensors, materialize
from distquant.model.layout import Tensors
from distquant.quant.alpha import smoothing_scales
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.gptq import gptq_codes
from distquant.quant.plan import Plan
from distquant.quant.ranges import input_power
from distquant.quant.rounder import searched_weight
from distquant.quant.rounding import quantize
from distquant.quant.smoothing import representable_scales
from distquant.quant.statistics import HEAD_SITE, SiteStatistics, Statistics
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight

_ALPHA = 1 / 3
_SMOOTHING_EXPONENT = 0.75  # Smoothing goes only part of the way, and GPTQ evens out the rest.
_CHUNK_VALUES = 1 << 23


def quantize_head(
    outer: LazyTensors, statistics: Statistics | None, arch: Architecture, plan: Plan
) -> Tensors:
    """Return the tensors to store: the head's codes, and the final norm if smoothing changed it."""
    fmt = plan.head.weight
    assert fmt is not None
    weight = materialize(outer["head.weight"])
    chunks = weight.split(max(1, _CHUNK_VALUES // weight.shape[1]))
    # Maxima that were imported have no site for the head.
    inputs = statistics.sites.get(HEAD_SITE) if statistics and plan.needs_statistics else None
    stored = Tensors()

    scales = None
    if inputs and plan.is_smoothed:
        norm = materialize(outer["final_norm.weight"])
        offset = arch.family.norm_offset
        dtype = getattr(torch, plan.dtype) if plan.dtype else norm.dtype
        scales = representable_scales(norm, _smoothing_scales(chunks, inputs), offset, dtype)
        stored["final_norm.weight"] = ((norm.float() + offset) / scales - offset).to(dtype)

    feedback = None
    if inputs and plan.scales != "max":
        sample = inputs.rows.float()
        feedback = ColumnFeedback.of(sample.T @ sample, scales, fmt.group_size, inputs.sampled)

    parts = []
    for chunk in chunks:
        rows = chunk if scales is None else chunk * scales
        if feedback:
            rounded = Weight.of(fmt, *gptq_codes(rows, Grid(fmt), feedback))
        elif plan.scales == "max":
            rounded = Weight.of(fmt, *quantize(rows, fmt))
        else:
            rounded = searched_weight(rows, fmt, None, None)
        parts.append(rounded.to_tensors("head"))
    for name in parts[0]:
        stored[name] = torch.cat([part[name] for part in parts])
    return stored


def _smoothing_scales(chunks: tuple[Tensor, ...], inputs: SiteStatistics) -> Tensor:
    """Return the scales that divide the head's input, given the head's rows in `chunks`.

    Most tokens are hardly ever likely, so each row counts by its token's effect on the KL.
    """
    logits = torch.cat([inputs.rows.float() @ rows.float().T for rows in chunks], 1)
    probabilities = logits.softmax(-1)
    effects = (probabilities * (1 - probabilities)).sum(0).clamp(min=1e-12)

    column_powers = []
    for chunk_effects, rows in zip(effects.split(len(chunks[0])), chunks, strict=True):
        column_powers.append(chunk_effects @ rows.float().square())
    weight_sizes = torch.stack(column_powers).sum(0).sqrt()

    input_sizes = input_power(inputs).sqrt()
    scales = smoothing_scales(input_sizes, weight_sizes / weight_sizes.mean(), _ALPHA)
    scales = scales**_SMOOTHING_EXPONENT
    return scales / scales.median()
