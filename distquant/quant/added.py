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
    plan: Plan, weight: Tensor, inputs: SiteStatistics, fmt: WeightFormat
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Round `weight` by the user's function, and return its codes, scales and any zero points."""
    function = plan.method.function
    if function is None:
        raise UserError(f"`{plan.rounding}` is not loaded, or has changed. Pass its --plugin.")
    if weight.dim() == 3:
        return _round_each_expert(plan, weight, inputs, fmt)

    try:
        # The function gets copies, since other plans go on to use the same tensors.
        returned = function(weight.to(torch.float32, copy=True), inputs.map(torch.clone), fmt)
    except Exception as error:
        raise UserError(f"`{plan.rounding}` raised {type(error).__name__}: {error}") from error
    requirement = _unmet_requirement(returned, weight, fmt)
    if requirement:
        raise UserError(f"`{plan.rounding}` must return {requirement}.")

    tensors = [tensor.detach().to(weight.device, torch.float32) for tensor in returned]
    zero_point = tensors[2] if fmt.asymmetric else None
    return tensors[0].to(fmt.codes.dtype), tensors[1], zero_point


def _round_each_expert(
    plan: Plan, stack: Tensor, inputs: SiteStatistics, fmt: WeightFormat
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give a stack of experts to the user's function one matrix at a time."""
    inputs_by_expert = [inputs] * len(stack) if inputs.counts is None else inputs.unstacked()
    rounded = []
    for weight, expert_inputs in zip(stack, inputs_by_expert, strict=True):
        rounded.append(added_codes(plan, weight, expert_inputs, fmt))
    codes, scales, zero_points = zip(*rounded, strict=True)
    zero_point = torch.stack(zero_points) if fmt.asymmetric else None
    return torch.stack(codes), torch.stack(scales), zero_point


def after_smoothing(
    inputs: SiteStatistics, scales: Tensor | None, hessian: Tensor | None
) -> SiteStatistics:
    """Return a site's statistics and Hessian, in float32, as they are once `scales` divide it."""
    if scales is None:
        scales = torch.ones_like(inputs.absmax)
    by_column = scales[..., None, :]
    by_row = scales[..., None]
    return replace(
        inputs,
        absmax=inputs.absmax / scales,
        mean_square=inputs.mean_square / scales**2,
        rows=inputs.rows / by_column,
        first_absmax=inputs.first_absmax / scales,
        first_rows=inputs.first_rows / by_column,
        hessian=None if hessian is None else hessian / by_column / by_row,
    )


def _unmet_requirement(returned: Any, weight: Tensor, fmt: WeightFormat) -> str | None:
    """Check what a user's function returned. If it is wrong, say what it should have been."""
    rows, columns = weight.shape
    grid = (1, 1) if fmt.per == "tensor" else (rows, columns // (fmt.group_size or columns))
    shapes = {"codes": (rows, columns), "scale": grid}
    if fmt.asymmetric:
        shapes["zero_point"] = grid
    is_tensors = isinstance(returned, tuple) and all(isinstance(item, Tensor) for item in returned)
    if not is_tensors or [tensor.shape for tensor in returned] != list(shapes.values()):
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        return f"a tuple of tensors: {listed}"

    codes, scale, *zero_points = (tensor.float() for tensor in returned)
    are_finite = all(tensor.isfinite().all() for tensor in (scale, *zero_points))
    if not are_finite or not (scale > 0).all():
        return "finite, positive scales and finite zero points"
    if fmt.scale_dtype == "float16" and scale.max() > torch.finfo(torch.float16).max:
        return "scales that float16 can hold"

    must_be_codes = {"codes": codes}
    if fmt.whole_zero_points:
        must_be_codes["zero points"] = zero_points[0]
    limits = f"from {fmt.lowest:g} to {fmt.codes.largest:g}"
    for name, values in must_be_codes.items():
        if not torch.equal(fmt.codes.nearest(values.clone(), fmt.lowest), values):
            return f"{name} that are {fmt.number} numbers {limits}"
    return None
