"""Calling a rounding method that a user has registered, and checking what it returns."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import Plan
from distquant.quant.statistics import SiteStatistics


def added_codes(
    plan: Plan, weight: Tensor, seen: SiteStatistics, fmt: WeightFormat
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `quantize` gives them. A stack of experts goes to the method one matrix at a time."""
    if (function := plan.method.function) is None:
        raise UserError(f"`{plan.rounding}` is not loaded, or has changed. Pass its --plugin.")
    if weight.dim() == 3:
        each = [seen] * len(weight) if seen.counts is None else list(seen.apart())
        found = [added_codes(plan, *pair, fmt) for pair in zip(weight, each, strict=True)]
        codes, scale, *zeros = (
            torch.stack(t) for t in zip(*found, strict=True) if t[0] is not None
        )
        return codes, scale, zeros[0] if zeros else None
    try:
        # Copies, since other plans go on to use the same tensors.
        given = function(weight.to(torch.float32, copy=True), seen.map(torch.clone), fmt)
    except Exception as error:
        raise UserError(f"`{plan.rounding}` raised {type(error).__name__}: {error}") from error
    if problem := _problem(given, weight, fmt):
        raise UserError(f"`{plan.rounding}` must return {problem}.")
    codes, scale, *zeros = (each.detach().to(weight.device, torch.float32) for each in given)
    return codes.to(fmt.codes.dtype), scale, zeros[0] if zeros else None


def after_smoothing(
    seen: SiteStatistics, scales: Tensor | None, hessian: Tensor | None
) -> SiteStatistics:
    """In float32, and of the inputs that the smoothed weight will get."""
    scales = torch.ones_like(seen.absmax) if scales is None else scales
    across, down = scales[..., None, :], scales[..., None]
    return replace(
        seen,
        absmax=seen.absmax / scales,
        mean_square=seen.mean_square / scales**2,
        rows=seen.rows / across,
        first_absmax=seen.first_absmax / scales,
        first_rows=seen.first_rows / across,
        hessian=None if hessian is None else hessian / across / down,
    )


def _problem(given: Any, weight: Tensor, fmt: WeightFormat) -> str | None:
    rows, columns = weight.shape
    grid = (1, 1) if fmt.per == "tensor" else (rows, columns // (fmt.group_size or columns))
    shapes = {"codes": (rows, columns), "scale": grid} | (
        {"zero_point": grid} if fmt.asymmetric else {}
    )
    if not isinstance(given, tuple) or [getattr(t, "shape", None) for t in given] != [
        *shapes.values()
    ]:
        return f"a tuple of tensors: {', '.join(f'{n} {list(s)}' for n, s in shapes.items())}"
    codes, scale, *zeros = (each.float() for each in given)
    if not all(each.isfinite().all() for each in (scale, *zeros)) or not (scale > 0).all():
        return "finite, positive scales and finite zero points"
    if scale.max() > (65504 if fmt.scale_dtype == "float16" else torch.inf):
        return "scales that float16 can hold"
    for name, own in [
        ("codes", codes),
        *(("zero points", z) for z in zeros if fmt.whole_zero_points),
    ]:
        if not torch.equal(fmt.codes.nearest(own.clone(), fmt.lowest), own):
            return (
                f"{name} that are {fmt.number} numbers from {fmt.lowest:g} to {fmt.codes.largest:g}"
            )
    return None
