"""Rounding the head to 4 bits, for a target that must.

No later layer averages its errors away, so it is smoothed through the final norm and rounded by
GPTQ. The stored sample of its inputs stands in for a Hessian, so this needs no pass over the text.
"""

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.deferred import LazyTensors, real
from distquant.model.layout import Tensors
from distquant.quant.alpha import smoothing_scales
from distquant.quant.feedback import ColumnFeedback
from distquant.quant.gptq import gptq_codes
from distquant.quant.plan import Plan
from distquant.quant.ranges import input_power
from distquant.quant.rounding import quantize
from distquant.quant.scales import searched_codes
from distquant.quant.smoothing import representable_scales
from distquant.quant.statistics import HEAD_SITE, SiteStatistics, Statistics
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight

_ALPHA, _EXTENT = 1 / 3, 0.75  # GPTQ evens out the rest
_CHUNK_VALUES = 1 << 23


def quantize_head(
    outside: LazyTensors, statistics: Statistics | None, arch: Architecture, plan: Plan
) -> Tensors:
    """The tensors to store: the head's codes, and the final norm if smoothing changed it."""
    weight, fmt, stored = real(outside["head.weight"]), plan.head.weight, Tensors()
    assert fmt is not None
    # Imported maxima have no such site.
    seen = statistics.sites.get(HEAD_SITE) if statistics and plan.needs_statistics else None
    chunks, scales = weight.split(max(1, _CHUNK_VALUES // weight.shape[1])), None
    if seen and plan.is_smoothed:
        norm, offset = real(outside["final_norm.weight"]), arch.family.norm_offset
        shipped = getattr(torch, plan.dtype) if plan.dtype else norm.dtype
        scales = representable_scales(norm, _scales(chunks, seen), offset, shipped)
        stored["final_norm.weight"] = ((norm.float() + offset) / scales - offset).to(shipped)
    columns, parts = None, []
    if seen and plan.scales != "max":
        columns = ColumnFeedback.of(seen.rows.float().T @ seen.rows.float(), scales, fmt.group_size)
    for rows in (chunk if scales is None else chunk * scales for chunk in chunks):
        if columns:
            rounded = gptq_codes(rows, Grid(fmt), columns)
            parts.append(Weight.of(fmt, *rounded).to_tensors("head"))
        else:
            own = quantize(rows, fmt) if plan.scales == "max" else searched_codes(rows, fmt, None)
            parts.append(Weight.of(fmt, *own).to_tensors("head"))
    return stored | {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _scales(chunks: tuple[Tensor, ...], seen: SiteStatistics) -> Tensor:
    """Most tokens are hardly ever likely, so a row counts by its token's effect on the KL."""
    likely = torch.cat([seen.rows.float() @ rows.float().T for rows in chunks], 1).softmax(-1)
    shares = (likely * (1 - likely)).sum(0).clamp(min=1e-12).split(len(chunks[0]))
    powers = [share @ rows.float().square() for share, rows in zip(shares, chunks, strict=True)]
    weights = torch.stack(powers).sum(0).sqrt()
    scales = smoothing_scales(input_power(seen).sqrt(), weights / weights.mean(), _ALPHA) ** _EXTENT
    return scales / scales.median()
