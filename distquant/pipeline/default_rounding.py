"""A job's side of the default rounding: doing without text, and telling the user what it costs.

`quant/default_rounding.py` chooses the method, from the plan and the model alone.
"""

from dataclasses import replace

from distquant.model.source import Source
from distquant.pipeline.forecast import duration
from distquant.quant.default_rounding import FEW_BITS, takes_default_rounding
from distquant.store.calibration import Calibration
from distquant.writers.request import CheckedRequest, check_request

# A forecast is a lower bound. On a CPU, a job with `best` has taken a little over twice as long.
_SLOWEST_FACTOR = 3


def is_slow_by_default(checked: CheckedRequest) -> bool:
    """Tell whether the default, and not the user, gave this request a method that needs text."""
    plan = checked.plan
    is_unnamed = checked.request.rounding is None
    return is_unnamed and plan.method.needs_text and takes_default_rounding(plan)


def needs_text_only_by_default(checked: CheckedRequest) -> bool:
    """Tell whether this request would need no calibration with `--rounding nearest`."""
    with_nearest = replace(checked, plan=checked.plan.to_nearest())
    return is_slow_by_default(checked) and not with_nearest.needs_statistics


def with_nearest_if_little_text(
    checked: CheckedRequest, calibration: Calibration | None, source: Source
) -> CheckedRequest:
    """Return the request, with `nearest` as its default if there is too little text for more."""
    has_enough_text = calibration is not None and calibration.has_variety
    if has_enough_text or not is_slow_by_default(checked):
        return checked
    return check_request(replace(checked.request, default_rounding="nearest"), source)


def describe_default(checked: CheckedRequest, seconds: float) -> str:
    """Say which method the default chose, how long the job takes with it, and what is quicker.

    `seconds` is the forecast's lower bound.
    """
    return (
        f"Layers of {FEW_BITS} bits or fewer get --rounding {checked.plan.rounding} by default. "
        f"The whole job then takes an estimated {duration(seconds)} to "
        f"{duration(_SLOWEST_FACTOR * seconds)}. --rounding nearest is quicker, and less accurate"
    )
