"""The text that a model is scored on."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from distquant import data
from distquant.config import DataOptions, EvalText
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.store.calibration import check_tokens, stored_calibration, within_positions
from distquant.store.run import TOKENS, Run, content_digest
from distquant.store.study import Study, Text

log = logging.getLogger(__name__)

_SPAN = 24  # two texts don't share this many tokens in a row by chance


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
        ":".join(filter(None, (_short(own.data), own.data_config, own.split, own.column)))
        for own in data.sources_of(options)
    )
    seed = "" if options.seed is None else f", seed {options.seed}"
    name = f"{' + '.join(sources)} ({len(windows)} x {len(windows[0])}{seed})"
    return Text(name, data.settings_of(options), windows)


def text_for_study(study: Study, options: DataOptions, source: Source, trust: bool) -> Text:
    """The study's own copy, if it is from the hub. A local file is read again: it may be edited."""
    kept = study.kept_text(text_key(options, source))
    on_the_hub = all(data.is_on_the_hub(each.data) for each in data.sources_of(options))
    return kept if kept and on_the_hub else read_text(options, source, trust)


def text_key(options: DataOptions, source: Source) -> str:
    model = source.location.revision or source.fingerprint
    return content_digest([data.settings_of(options), model])[:8]


def _short(name: str) -> str:
    return Path(name).name if data.is_local(name) else str(name)


def warn_if_calibrated_on(run: Run, source: Source, texts: list[Text]) -> None:
    """Compares tokens, so it sees the same text under another name or in another format."""
    if run.lacks([TOKENS]):
        return
    rows = {tuple(row) for row in stored_calibration(run, source, []).rows}
    spans = [_spans(row) for row in rows]
    counts = Counter(span for row in spans for span in set(row))
    # Text that several rows share, such as a system prompt, is no sign. Nor is a span that
    # reaches into such text, since its few other tokens may match by chance.
    own = {
        span
        for row in spans
        for at, span in enumerate(row)
        if at % 4 == 0 and all(counts[near] == 1 for near in row[max(0, at - _SPAN) : at + _SPAN])
    }
    for text in texts:
        if any(own.intersection(_spans(window)) for window in text.windows):
            told = "%s is the calibration text, so the scores flatter. Score on other data."
            log.warning(told, text.name)


def _spans(tokens: Sequence[int]) -> list[int]:
    return [hash(tuple(tokens[at : at + _SPAN])) for at in range(len(tokens) - _SPAN + 1)]
