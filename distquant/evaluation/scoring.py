"""The one way to score: a float model, some quantized ones, and some texts.

`eval`, the gate and a sweep differ only in the readers that they bring.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from distquant.engine.jobs.readers import Reader, Unwritten, while_decoding
from distquant.engine.jobs.scoring import Measurements, measure
from distquant.engine.pool import Supervisor
from distquant.evaluation import facts
from distquant.evaluation.texts import calibration_overlaps
from distquant.model.source import Source
from distquant.quant.figures import WindowScore, figures_of
from distquant.quant.plan import Plan
from distquant.store.result import export_bytes
from distquant.store.run import Run
from distquant.store.scores import Score
from distquant.store.texts import Text


@dataclass(frozen=True)
class Subject:
    """A quantized model to score."""

    reader: Reader
    size_bytes: int
    files: str | None = None  # a digest of them, for an export of ours
    export: str | None = None  # its name

    @classmethod
    def unwritten(cls, reader: Unwritten, source: Source) -> "Subject":
        """Its size can only be estimated."""
        return cls(reader, export_bytes(source, reader.plan))


@dataclass(frozen=True)
class Reference:
    """The float model, and where and by whom the scoring is done."""

    source: Source
    run: Run | None  # that the subjects were made in. Other tools' checkpoints have none
    workers: Supervisor
    command: str  # for the report


def score(
    subjects: list[Subject], texts: list[Text], reference: Reference
) -> Iterator[list[Score]]:
    """Yield each subject's scores, one for each text, as soon as they are known.

    All texts go round the ring together, so a block is read or rounded once for them all.
    """
    run = reference.run
    source = reference.source
    readers = [reader for subject in subjects for reader in _readers_of(subject)]
    batches = [batch for text in texts for batch in text.batches]
    edges = accumulate((len(text.windows) for text in texts), initial=0)
    spans = [slice(start, stop) for start, stop in pairwise(edges)]
    has_seen_text = run and any(_has_seen_text(subject.reader.plan) for subject in subjects)
    overlaps = calibration_overlaps(run, source, texts) if run and has_seen_text else {}
    with ExitStack() as stack:
        folder = run.folder if run else Path(stack.enter_context(TemporaryDirectory()))
        measured = measure(readers, batches, source, folder, reference.workers)
        for subject in subjects:
            found = [next(measured) for _ in _readers_of(subject)]
            scores = []
            for text, span in zip(texts, spans, strict=True):
                overlap = overlaps.get(text.digest) if _has_seen_text(subject.reader.plan) else None
                about = Score(
                    files=subject.files,
                    export=subject.export,
                    text=text.digest,
                    test=text.name,
                    scored_text=text.summary,
                    overlap=overlap,
                    weights=run.weights.digest if run and run.weights else None,
                    fingerprint=source.fingerprint,
                    facts=facts.of_scoring(text, overlap, reference.workers, reference.command),
                    scored_at=time.time(),
                )
                scores.append(_with_outcome(about, subject, found, span, source))
            yield scores


def has_decode_figures(plan: Plan) -> bool:
    """With one input scale for each call, a token alone is rounded otherwise than in a window."""
    return while_decoding(plan) != plan


def _readers_of(subject: Subject) -> list[Reader]:
    if has_decode_figures(subject.reader.plan):
        return [subject.reader, replace(subject.reader, decoding=True)]
    return [subject.reader]


def _has_seen_text(plan: Plan) -> bool:
    """`--keep-float auto` chooses by the text too, and a plan doesn't say who chose."""
    return plan.needs_statistics or bool(plan.float_layers)


def _with_outcome(
    about: Score, subject: Subject, found: list[Measurements], span: slice, source: Source
) -> Score:
    """`found` holds the measurements of prefill, and then any of decoding."""
    about = replace(about, blocks=found[0].blocks)
    if failures := [each.failure for each in found if each.failure]:
        return replace(about, error=failures[0])
    figures = [figures_of(each.windows[span], subject.size_bytes) for each in found]
    if None in figures:
        return replace(about, error=_overflow(subject, found[0].windows[span], source))
    return replace(
        about,
        figures=figures[0],
        decode=figures[1] if len(figures) > 1 else None,
        windows=found[0].windows[span],
        drifts=found[0].drifts,
    )


def _overflow(subject: Subject, windows: list[WindowScore], source: Source) -> str:
    if not all(math.isfinite(window.float_loss) for window in windows):
        return (
            f"The float model's logits are non-finite on this text in {source.dtype_name}. Use a "
            "wider --dtype."
        )
    dtype = str(subject.reader.dtype or source.dtype).removeprefix("torch.")
    advice = "Use --dtype bfloat16" if dtype == "float16" else "Use a recipe with more bits"
    return f"Its logits are non-finite on this text in {dtype}, which it is shipped in. {advice}."
