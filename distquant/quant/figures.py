"""The figures that say how far a quantized model is from the float one.

A test text is cut into windows of equal length. Each window is scored alone, and the figures are
means over all the scored tokens. Their standard errors are taken over the windows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

_LARGEST_LOSS = 700  # `exp` overflows just above this.
_FIRST_POSITIONS = 64  # KL is given for this many first positions, and then for each doubling.


@dataclass(frozen=True)
class TokenScores:
    """What one quantized model and the float model make of one micro-batch, token by token."""

    # These two have a value for each of the micro-batch's places.
    kl: np.ndarray
    agreement: np.ndarray
    # These have one for each question: the asked token's cross-entropy, and whether it ranks first.
    float_loss: np.ndarray
    float_is_first: np.ndarray
    loss: np.ndarray
    is_first: np.ndarray


@dataclass(frozen=True)
class WindowScore:
    """One window's means over its scored tokens."""

    float_loss: float  # This is the float model's cross-entropy, and `loss` the quantized model's.
    loss: float
    kl: float  # This is KL(float || quantized) of the next token's distribution.
    agreement: float  # For this share of the tokens, both models rank the same next token first.
    # It counts this much in a mean. That is the share of its tokens that are scored.
    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A quantized model's accuracy on a whole text, and its size."""

    float_perplexity: float
    perplexity: float
    kl: float
    kl_stderr: float | None  # It is taken over the windows, so a single window gives None.
    kl_p99: float | None = None  # One token in 100 has a larger KL. Earlier releases lack this.
    top1_agreement: float
    size_bytes: int


@dataclass(frozen=True)
class TaskScore:
    """Both models' accuracy on one task, with each question asked of both."""

    task: str
    metric: str  # This is lm-eval's name for the accuracy, such as `acc_norm`.
    questions: int
    float_accuracy: float
    accuracy: float
    recovery: float | None  # This is the ratio of the two, or None if the float model has 0.
    recovery_stderr: float | None
    flipped: float  # This share of the answers went from right to wrong, or from wrong to right.

    @classmethod
    def of(
        cls, task: str, metric: str, float_marks: Sequence[float], marks: Sequence[float]
    ) -> "TaskScore":
        """Compare the marks that the two models got for each question, from 0 to 1."""
        pairs = list(zip(float_marks, marks, strict=True))
        float_accuracy = fmean(float_marks)
        recovery = None
        recovery_stderr = None
        if float_accuracy:
            recovery = fmean(marks) / float_accuracy
            # The models mostly agree, so the paired error is far below that of either accuracy.
            recovery_stderr = standard_error(
                [(mark - recovery * float_mark) / float_accuracy for float_mark, mark in pairs]
            )
        flipped = fmean((float_mark > 0.5) != (mark > 0.5) for float_mark, mark in pairs)
        return cls(
            task,
            metric,
            len(pairs),
            float_accuracy,
            fmean(marks),
            recovery,
            recovery_stderr,
            flipped,
        )


def average_windows(windows: list[WindowScore], size: int, kl_p99: float | None) -> Figures | None:
    """Average the windows' scores. Return None if either model's logits have overflowed."""
    weights = [window.weight for window in windows]
    float_loss = fmean([window.float_loss for window in windows], weights)
    loss = fmean([window.loss for window in windows], weights)
    kls = [window.kl for window in windows]
    is_finite = all(map(math.isfinite, kls)) and loss < _LARGEST_LOSS and float_loss < _LARGEST_LOSS
    if not is_finite:
        return None

    return Figures(
        float_perplexity=math.exp(float_loss),
        perplexity=math.exp(loss),
        kl=fmean(kls, weights),
        kl_stderr=error_over_windows(kls, windows),
        kl_p99=kl_p99,
        top1_agreement=fmean([window.agreement for window in windows], weights),
        size_bytes=size,
    )


def kl_by_position(kls: np.ndarray, positions: np.ndarray) -> dict[str, float]:
    """Return the mean of the tokens' KLs in each range of positions, under names like `64-127`."""
    means = {}
    last_position = int(positions.max())
    start = 0
    while start <= last_position:
        end = max(2 * start, _FIRST_POSITIONS)
        in_range = kls[(positions >= start) & (positions < end)]
        if len(in_range):
            means[f"{start}-{min(end - 1, last_position)}"] = float(in_range.mean(dtype=np.float64))
        start = end
    return means


def perplexity_error(windows: list[WindowScore]) -> float | None:
    """Return the standard error of the quantized model's perplexity, given the float model's.

    Windows differ far more than the two models do, so the error is that of the difference between
    the two losses on each window.
    """
    loss_error = error_over_windows(
        [window.loss - window.float_loss for window in windows], windows
    )
    if loss_error is None:
        return None
    loss = fmean([window.loss for window in windows], [window.weight for window in windows])
    return math.exp(loss) * loss_error


def error_over_windows(values: list[float], windows: list[WindowScore]) -> float | None:
    """Return the standard error of the weighted mean of a value for each window."""
    weights = [window.weight for window in windows]
    if len(set(weights)) <= 1:
        return standard_error(values)
    mean = fmean(values, weights)
    mean_weight = fmean(weights)
    pairs = zip(values, weights, strict=True)
    return standard_error([(value - mean) * weight / mean_weight for value, weight in pairs])


def standard_error(values: list[float]) -> float | None:
    """Return the standard error of the values' mean, or None if there are fewer than two."""
    if len(values) < 2:
        return None
    return stdev(values) / len(values) ** 0.5
