"""The figures that say how far a quantized model is from the float one.

A test text is cut into windows of equal length. Each window is scored alone, and the figures are
means over the windows.
"""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

_LARGEST_LOSS = 700  # `exp` overflows just above this.


@dataclass(frozen=True)
class WindowScore:
    """One window's means over its tokens."""

    float_loss: float  # This is the float model's cross-entropy, and `loss` the quantized model's.
    loss: float
    kl: float  # This is KL(float || quantized) of the next token's distribution.
    agreement: float  # For this share of the tokens, both models rank the same next token first.


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A quantized model's accuracy on a whole text, and its size."""

    float_perplexity: float
    perplexity: float
    kl: float
    kl_stderr: float | None  # It is taken over the windows, so a single window gives None.
    top1_agreement: float
    size_bytes: int


def average_windows(windows: list[WindowScore], size: int) -> Figures | None:
    """Average the windows' scores. Return None if either model's logits have overflowed."""
    float_loss = fmean(window.float_loss for window in windows)
    loss = fmean(window.loss for window in windows)
    kl = fmean(window.kl for window in windows)
    is_finite = math.isfinite(kl) and loss < _LARGEST_LOSS and float_loss < _LARGEST_LOSS
    if not is_finite:
        return None

    return Figures(
        float_perplexity=math.exp(float_loss),
        perplexity=math.exp(loss),
        kl=kl,
        kl_stderr=standard_error([window.kl for window in windows]),
        top1_agreement=fmean(window.agreement for window in windows),
        size_bytes=size,
    )


def perplexity_error(windows: list[WindowScore]) -> float | None:
    """Return the standard error of the quantized model's perplexity, given the float model's.

    Windows differ far more than the two models do, so the error is that of the difference between
    the two losses on each window.
    """
    loss_error = standard_error([window.loss - window.float_loss for window in windows])
    if loss_error is None:
        return None
    perplexity = math.exp(fmean(window.loss for window in windows))
    return perplexity * loss_error


def standard_error(values: list[float]) -> float | None:
    """Return the standard error of the values' mean, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    return stdev(values) / len(values) ** 0.5
