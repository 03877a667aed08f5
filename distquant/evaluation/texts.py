"""The text that a model is scored on."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from distquant import data
from distquant.base.paths import TOKENS
from distquant.config import DataOptions, EvalText
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.store.calibration import check_tokens, stored_calibration, within_positions
from distquant.store.run import Run, content_digest
from distquant.store.scores import Overlap
from distquant.store.texts import Text, kept_text

log = logging.getLogger(__name__)

_SPAN = 24  # two texts don't share this many tokens in a row by chance

Row = tuple[int, ...]


def read_text(options: DataOptions, source: Source, trust_remote_code: bool) -> Text:
    if not source.generates:
        raise UserError(
            f"{source.location.name} is a {source.class_name}, so it has no perplexity. Export it "
            "with `distquant quantize`, and score that on its own task."
        )
    if options.seq_len != EvalText.seq_len and options.seq_len > source.arch.max_positions:
        raise UserError(
            f"The model has {source.arch.max_positions} positions, so it can't score windows of "
            f"{options.seq_len}. Lower --seq-len."
        )
    tokenizer = source.tokenizer(trust_remote_code)
    windows = data.evaluation_windows(
        within_positions(options, source), tokenizer, source.arch.vocab_size
    )
    check_tokens(windows, source)
    sources = (
        ":".join(filter(None, (_short(each.data), each.data_config, each.split, each.column)))
        for each in data.sources_of(options)
    )
    seed = "" if options.seed is None else f", seed {options.seed}"
    name = f"{' + '.join(sources)} ({len(windows)} x {len(windows[0])}{seed})"
    return Text(name, data.settings_of(options), windows)


def kept_or_read(folder: Path, options: DataOptions, source: Source, trust: bool) -> Text:
    """Take the folder's copy of a hub text. A local file is read again: it may be edited."""
    kept = kept_text(folder, text_key(options, source))
    on_the_hub = all(data.is_on_the_hub(each.data) for each in data.sources_of(options))
    return kept if kept and on_the_hub else read_text(options, source, trust)


def text_key(options: DataOptions, source: Source) -> str:
    model = source.location.revision or source.fingerprint
    return content_digest([data.settings_of(options), model])[:8]


def _short(name: str) -> str:
    return Path(name).name if data.is_local(name) else str(name)


def calibration_overlaps(run: Run, source: Source, texts: list[Text]) -> dict[str, Overlap]:
    """Find and warn of the texts that hold calibration rows. The result goes by their digests.

    This compares tokens, so it sees the same text under another name or in another format.
    """
    if run.lacks([TOKENS]):
        return {}
    rows = [tuple(row) for row in stored_calibration(run, source, []).rows]
    copies = Counter(rows)
    row_of = _telling_spans(list(copies))
    overlaps = {}
    for text in texts:
        by_window = [
            {row_of[span] for span in _spans(window) if span in row_of} for window in text.windows
        ]
        if shared := set().union(*by_window):
            shared_rows = sum(copies[row] for row in shared)
            overlap = Overlap(shared_rows, len(rows), sum(map(bool, by_window)), len(by_window))
            log.warning(
                "%s: %s, which flatters the scores. Score on other data.",
                text.name,
                overlap.describe(),
            )
            overlaps[text.digest] = overlap
    return overlaps


def _telling_spans(rows: list[Row]) -> dict[int, Row]:
    """Map the spans of tokens that only one row has to that row.

    Text that several rows share, such as a system prompt, is no sign. Nor is a span that reaches
    into such text, since its few other tokens may match by chance.
    """
    spans_by_row = {row: _spans(row) for row in rows}
    counts = Counter(span for spans in spans_by_row.values() for span in set(spans))
    return {
        spans[at]: row
        for row, spans in spans_by_row.items()
        for at in range(0, len(spans), 4)
        if all(counts[near] == 1 for near in spans[max(0, at - _SPAN) : at + _SPAN])
    }


def _spans(tokens: Sequence[int]) -> list[int]:
    return [hash(tuple(tokens[at : at + _SPAN])) for at in range(len(tokens) - _SPAN + 1)]
