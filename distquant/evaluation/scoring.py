"""The one way to score: a float model, some quantized ones, and some texts or tasks.

`eval`, the gate and a sweep differ only in the readers that they bring.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from distquant.engine.jobs.readers import Reader, Unwritten, while_decoding
from distquant.engine.jobs.scoring import Measurements, measure
from distquant.engine.pool import Supervisor
from distquant.evaluation import facts
from distquant.evaluation.tasks import Tasks
from distquant.evaluation.texts import calibration_overlaps
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.figures import (
    Figures,
    TokenScores,
    WindowScore,
    average_windows,
    kl_by_position,
)
from distquant.quant.plan import Plan
from distquant.store.result import export_bytes
from distquant.store.run import Run
from distquant.store.scores import Overlap, Score
from distquant.store.texts import Text


@dataclass(frozen=True)
class Subject:
    """A quantized model to score. One of our exports also has a digest of its files, and a name."""

    reader: Reader
    size_bytes: int
    files: str | None = None
    export: str | None = None

    @classmethod
    def unwritten(cls, reader: Unwritten, source: Source) -> "Subject":
        """Make a subject of a plan that has no export, with an estimate of that export's size."""
        return cls(reader, export_bytes(source, reader.plan))


@dataclass(frozen=True)
class Reference:
    """The float model that subjects are compared with, and the workers that do the scoring."""

    source: Source
    run: Run | None  # The subjects were made in this run. Third-party checkpoints have none.
    workers: Supervisor
    command: str  # A report quotes this.


def score(
    subjects: list[Subject], texts: Sequence[Text | Tasks], reference: Reference
) -> Iterator[list[Score]]:
    """Yield each subject's scores, one for each text, as soon as they are known.

    All texts go round the ring together, so a block is read or rounded once for them all.
    """
    run = reference.run
    source = reference.source
    readers = []
    for subject in subjects:
        readers += _subject_readers(subject)

    # The texts are scored end to end, so each has a slice of the micro-batches.
    batches: list[Batch] = []
    slices = []
    for text in texts:
        slices.append(slice(len(batches), len(batches) + len(text.batches)))
        batches += text.batches

    overlaps = {}
    if run is not None and any(_used_calibration(subject.reader.plan) for subject in subjects):
        overlaps = calibration_overlaps(run, source, [t for t in texts if isinstance(t, Text)])

    with ExitStack() as stack:
        folder = run.folder if run else Path(stack.enter_context(TemporaryDirectory()))
        measured = measure(readers, batches, source, folder, reference.workers)
        for subject in subjects:
            measurements = [next(measured) for _ in _subject_readers(subject)]
            scores = []
            for text, its_batches in zip(texts, slices, strict=True):
                blank = _blank_score(subject, text, overlaps.get(text.digest), reference)
                scores.append(
                    _with_outcome(blank, subject, text, measurements, its_batches, source)
                )
            yield scores


def has_decode_figures(plan: Plan) -> bool:
    """Tell whether a plan rounds differently while generating, so that it is scored twice.

    That is so if inputs have one scale for each call, since a call is then a single token.
    """
    return while_decoding(plan) != plan


def _subject_readers(subject: Subject) -> list[Reader]:
    """Return the subject's reader, followed by one for decoding if that would score differently."""
    if has_decode_figures(subject.reader.plan):
        return [subject.reader, replace(subject.reader, decoding=True)]
    return [subject.reader]


def _used_calibration(plan: Plan) -> bool:
    """Tell whether a plan may have been fitted to the calibration text.

    Layers in float count, since `--keep-float auto:N` may have chosen them from that text.
    """
    return plan.needs_statistics or len(plan.float_layers) > 0


def _blank_score(
    subject: Subject, text: Text | Tasks, overlap: Overlap | None, reference: Reference
) -> Score:
    """Start a score that says what was scored, on which text and how, but has no figures yet."""
    run = reference.run
    if not _used_calibration(subject.reader.plan):
        overlap = None
    return Score(
        files=subject.files,
        export=subject.export,
        text=text.digest,
        test=text.name,
        scored_text=text.summary,
        overlap=overlap,
        weights=run.weights.digest if run and run.weights else None,
        fingerprint=reference.source.fingerprint,
        facts=facts.of_scoring(text.settings, overlap, reference.workers, reference.command),
        scored_at=time.time(),
    )


def _with_outcome(
    blank: Score,
    subject: Subject,
    text: Text | Tasks,
    measurements: list[Measurements],
    batches: slice,
    source: Source,
) -> Score:
    """Fill in a score with the figures of one text's micro-batches, or the reason it has none.

    `measurements` holds those of prefill, and then any of decoding.
    """
    prefill = measurements[0]
    blank = replace(blank, blocks=prefill.blocks)
    for measured in measurements:
        if measured.failure:
            return replace(blank, error=measured.failure)

    tokens = prefill.tokens[batches]
    windows = _window_scores(text, tokens)
    figures = [_figures(windows, tokens, subject)]
    for decoding in measurements[1:]:
        decoded = decoding.tokens[batches]
        figures.append(_figures(_window_scores(text, decoded), decoded, subject))
    if None in figures:
        return replace(blank, error=_describe_overflow(subject, windows, source))
    scored = replace(
        blank,
        figures=figures[0],
        decode=figures[1] if len(figures) > 1 else None,
        windows=windows,
        drifts=prefill.drifts,
    )
    if isinstance(text, Tasks):
        return replace(scored, tasks=text.scores(tokens))
    positions = np.concatenate([batch.places % batch.tokens.shape[1] for batch in text.batches])
    return replace(scored, kl_by_position=kl_by_position(_all_kls(tokens), positions))


def _figures(
    windows: list[WindowScore], tokens: list[TokenScores], subject: Subject
) -> Figures | None:
    kls = _all_kls(tokens)
    if not np.isfinite(kls).all():
        return None
    percentile = float(np.percentile(kls, 99))
    return average_windows(windows, subject.size_bytes, percentile)


def _all_kls(tokens: list[TokenScores]) -> np.ndarray:
    return np.concatenate([batch.kl for batch in tokens])


def _window_scores(text: Text | Tasks, tokens: list[TokenScores]) -> list[WindowScore]:
    """Average the tokens' scores in each window. For tasks, a micro-batch stands for a window."""
    scores = []
    for batch, measured in zip(text.batches, tokens, strict=True):
        window_tokens = batch.tokens.shape[1] if isinstance(text, Text) else batch.tokens.size
        window_of_place = batch.places // window_tokens
        window_of_question = window_of_place[batch.asked_at]
        columns = [
            _means(window_of_question, measured.float_loss),
            _means(window_of_question, measured.loss),
            _means(window_of_place, measured.kl),
            _means(window_of_place, measured.agreement),
            np.bincount(window_of_place) / window_tokens,
        ]
        scores += [WindowScore(*figures) for figures in np.stack(columns, 1).tolist()]
    return scores


def _means(numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of the values that have each number, from 0 upwards."""
    return np.bincount(numbers, values) / np.bincount(numbers)


def _describe_overflow(subject: Subject, windows: list[WindowScore], source: Source) -> str:
    """Say which model's logits overflowed, the float or the quantized one, and what to do."""
    if not all(math.isfinite(window.float_loss) for window in windows):
        return (
            f"The float model's logits are non-finite on this text in {source.dtype_name}. Use a "
            "wider --dtype."
        )
    dtype = str(subject.reader.dtype or source.dtype).removeprefix("torch.")
    advice = "Use --dtype bfloat16" if dtype == "float16" else "Use a recipe with more bits"
    return f"Its logits are non-finite on this text in {dtype}, which it is shipped in. {advice}."
