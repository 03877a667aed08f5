"""Reading the text that a model is scored on, and finding any calibration text inside it."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from distquant import data
from distquant.base.paths import TOKENS
from distquant.config import DataOptions, EvalText
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.store.calibration import (
    Rows,
    check_tokens,
    fit_to_context_length,
    is_all_on_the_hub,
    stored_calibration,
)
from distquant.store.run import Run, content_digest
from distquant.store.scores import Overlap
from distquant.store.texts import Text, load_text

log = logging.getLogger(__name__)

_NGRAM_TOKENS = 24  # Two texts don't share this many tokens in a row by chance.
_NGRAM_STRIDE = 4  # To save memory, only every fourth n-gram of a calibration row is indexed.

Row = tuple[int, ...]


def check_generates(source: Source) -> None:
    """Refuse to score a model that predicts no tokens."""
    if not source.generates:
        raise UserError(
            f"{source.location.name} is a {source.class_name}, so it has no perplexity. Export it "
            "with `distquant quantize`, and score that on its own task."
        )


def read_text(options: EvalText, source: Source, trust_remote_code: bool) -> Text:
    """Load a test text, and cut it into windows of the model's tokens."""
    check_generates(source)
    # The default length is lowered to fit the model, but a length that the user chose is not.
    if options.seq_len != EvalText.seq_len and options.seq_len > source.arch.max_positions:
        raise UserError(
            f"The model has {source.arch.max_positions} positions, so it can't score windows of "
            f"{options.seq_len}. Lower --seq-len."
        )

    tokenizer = source.tokenizer(trust_remote_code)
    fitted_options = fit_to_context_length(options, source)
    windows = data.evaluation_windows(
        fitted_options, tokenizer, source.arch.vocab_size, replies_only=not options.all_tokens
    )
    rows = [window.tokens for window in windows]
    check_tokens(rows, source)
    has_prompts = not all(all(window.is_scored) for window in windows)
    replies = [window.is_scored for window in windows] if has_prompts else None
    name = _text_name(options, rows, has_prompts)
    return Text(name, data.token_settings(options), rows, replies)


def _text_name(options: DataOptions, windows: Rows, replies_only: bool) -> str:
    """Name a test text for tables, as in `held-out.jsonl (16 x 2048, seed 1)`."""
    source_names = []
    for source in data.resolved_sources(options):
        name = Path(source.data).name if data.is_local(source.data) else str(source.data)
        parts = (name, source.data_config, source.split, source.column)
        source_names.append(":".join(part for part in parts if part))

    details = f"{len(windows)} x {len(windows[0])}"
    if options.seed is not None:
        details += f", seed {options.seed}"
    if replies_only:
        details += ", replies"
    return f"{' + '.join(source_names)} ({details})"


def stored_or_read_text(
    folder: Path, options: EvalText, source: Source, trust_remote_code: bool
) -> Text:
    """Return a test text, from the run's or sweep's stored copy if it is a data set on the hub.

    A local file is always read again, because it may have been edited.
    """
    stored = load_text(folder, text_key(options, source))
    if stored is not None and is_all_on_the_hub(options):
        return stored
    return read_text(options, source, trust_remote_code)


def text_key(options: DataOptions, source: Source) -> str:
    """Return the key under which a folder stores this text, as tokenized for this model."""
    model = source.location.revision or source.fingerprint
    return content_digest([data.token_settings(options), model])[:8]


def calibration_overlaps(run: Run, source: Source, texts: list[Text]) -> dict[str, Overlap]:
    """Warn of each test text that holds calibration rows, and return the overlaps by text digest.

    This compares tokens, so it sees the same text under another name or in another format.
    """
    if run.missing_or_damaged([TOKENS]):
        return {}
    calibration = stored_calibration(run, source, [])
    row_counts = Counter(tuple(row) for row in calibration.rows)
    row_by_ngram = _distinctive_ngrams(list(row_counts))

    overlaps = {}
    for text in texts:
        shared_rows: set[Row] = set()
        shared_windows = 0
        for window in text.windows:
            rows = {row_by_ngram[ngram] for ngram in _ngrams(window) if ngram in row_by_ngram}
            if rows:
                shared_rows |= rows
                shared_windows += 1
        if not shared_rows:
            continue

        overlap = Overlap(
            shared_rows=sum(row_counts[row] for row in shared_rows),
            rows=len(calibration.rows),
            shared_windows=shared_windows,
            windows=len(text.windows),
        )
        log.warning(
            "%s: %s, which flatters the scores. Score on other data.", text.name, overlap.describe()
        )
        overlaps[text.digest] = overlap
    return overlaps


def _distinctive_ngrams(rows: list[Row]) -> dict[int, Row]:
    """Map the hash of each n-gram that identifies a single calibration row to that row.

    Text that several rows share, such as a system prompt, identifies none. Nor does an n-gram that
    reaches into such text, since its few other tokens may match by chance.
    """
    ngrams_by_row = {row: _ngrams(row) for row in rows}
    rows_with_ngram: Counter[int] = Counter()
    for ngrams in ngrams_by_row.values():
        rows_with_ngram.update(set(ngrams))

    row_by_ngram = {}
    for row, ngrams in ngrams_by_row.items():
        for start in range(0, len(ngrams), _NGRAM_STRIDE):
            overlapping = ngrams[max(0, start - _NGRAM_TOKENS) : start + _NGRAM_TOKENS]
            if all(rows_with_ngram[ngram] == 1 for ngram in overlapping):
                row_by_ngram[ngrams[start]] = row
    return row_by_ngram


def _ngrams(tokens: Sequence[int]) -> list[int]:
    """Return the hash of the n-gram that starts at each position."""
    starts = range(len(tokens) - _NGRAM_TOKENS + 1)
    return [hash(tuple(tokens[start : start + _NGRAM_TOKENS])) for start in starts]
