"""How far a quantized model is from the float one, from its scores on windows of text."""

import math
from dataclasses import astuple, dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class WindowScore:
    """Means over one window's tokens."""

    float_loss: float
    loss: float
    kl: float
    agreement: float


@dataclass(frozen=True, kw_only=True)
class Figures:
    float_perplexity: float
    perplexity: float
    kl: float
    kl_stderr: float | None  # over windows; None with a single one
    top1_agreement: float
    size_bytes: int


def figures_of(windows: list[WindowScore], size: int) -> Figures | None:
    float_loss, loss, kl, agreement = map(fmean, zip(*map(astuple, windows), strict=True))
    if not (math.isfinite(kl) and loss < 700 and float_loss < 700):  # exp would overflow
        return None
    return Figures(
        float_perplexity=math.exp(float_loss),
        perplexity=math.exp(loss),
        kl=kl,
        kl_stderr=mean_and_error([window.kl for window in windows])[1],
        top1_agreement=agreement,
        size_bytes=size,
    )


def perplexity_error(windows: list[WindowScore]) -> float | None:
    """Its standard error, given the float model's. Windows differ far more than the two models do,
    so each is paired with the float model's on the same window."""
    if len(windows) < 2:
        return None
    error = mean_and_error([window.loss - window.float_loss for window in windows])[1]
    return math.exp(fmean(window.loss for window in windows)) * (error or 0.0)


def mean_and_error(values: list[float]) -> tuple[float, float | None]:
    return fmean(values), stdev(values) / len(values) ** 0.5 if values[1:] else None
