"""The fields that every view of a model's scores has, in `--json` and in Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distquant.errors import UserError
from distquant.evaluation.suite import Test
from distquant.quant.figures import Figures, TaskScore
from distquant.store.scores import Overlap, Score


@dataclass(frozen=True, kw_only=True)
class TextScores(Figures):
    """A model's scores on one text."""

    text: str
    windows: int
    seq_len: int
    replies_only: bool  # The text has chats, of which only the assistant's tokens were scored.
    kl_by_position: dict[str, float]  # The keys are ranges of positions, such as `64-127`.
    # If inputs have one scale for each call, these figures are for generating token by token, and
    # the inherited ones are for prefill.
    decode: Figures | None
    calibration_overlap: Overlap | None
    passed: bool | None  # This is the gate's verdict on this text, or None if it has no limit.


@dataclass(frozen=True, kw_only=True)
class ModelScores(Figures):
    """A model's scores on all of a command's tests.

    The inherited figures are those of the first text or, with only tasks, of their answers' tokens.
    """

    windows: int
    seq_len: int
    texts: list[TextScores]
    tasks: list[TaskScore]
    gate: str | None  # This says why it failed the gate, if it did.


def refuse_failed(name: str, scores: Sequence[Score]) -> None:
    """Raise the first error among a model's scores, if there is any."""
    for score in scores:
        if score.figures is None:
            raise UserError(f"{name}: {score.error}")


def model_fields(scores: Sequence[Score], tests: list[Test], gate: str | None) -> dict[str, Any]:
    """Return the fields of `ModelScores`, from a model's score on each test, with no errors."""
    first = scores[0]
    assert first.figures is not None
    pairs = zip(scores, tests, strict=True)
    return vars(first.figures) | {
        "windows": tests[0].text.summary.windows,
        "seq_len": tests[0].text.summary.seq_len,
        "texts": [_text_scores(score, test) for score, test in pairs if not score.tasks],
        "tasks": [task for score in scores for task in score.tasks],
        "gate": gate,
    }


def _text_scores(score: Score, test: Test) -> TextScores:
    assert score.figures is not None
    summary = test.text.summary
    return TextScores(
        **vars(score.figures),
        text=test.text.name,
        windows=summary.windows,
        seq_len=summary.seq_len,
        replies_only=summary.replies_only,
        kl_by_position=score.kl_by_position,
        decode=score.decode,
        calibration_overlap=score.overlap,
        passed=not score.failures(test.limits) if test.limits else None,
    )
