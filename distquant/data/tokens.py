"""From rows of text to calibration samples and evaluation windows."""

import copy
import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from distquant.config import DataOptions
from distquant.data import files, sources
from distquant.errors import UserError

logger = logging.getLogger(__name__)

SHUFFLE_BUFFER = 10_000  # rows
_PIECE = 4096  # characters


def calibration_rows(options: DataOptions, tokenizer: Any) -> list[list[int]]:
    """The first `samples` non-blank rows of `options.data`, each cut at `seq_len` tokens."""
    with closing(sources.texts(options, evaluating=False)) as texts:
        return tokenize_rows(texts, options, tokenizer)


def tokenize_rows(texts: Iterable[str], options: DataOptions, tokenizer: Any) -> list[list[int]]:
    """`calibration_rows` for texts in hand."""
    tokenizer = _safe_to_call(tokenizer)
    chosen = _shuffled((text for text in texts if text.strip()), options.seed)
    tokenized = (_first_tokens([text], options.seq_len, tokenizer) for text in chosen)
    rows = list(islice(filter(None, tokenized), options.samples))
    if not rows:
        raise _no_text(options)
    if len(rows) < options.samples:
        logger.warning(
            f"{options.data} has only {len(rows)} of the {options.samples} non-blank rows "
            "asked for by --samples. Calibrating on those."
        )
    return rows


def evaluation_windows(options: DataOptions, tokenizer: Any) -> list[list[int]]:
    """The first `samples` disjoint windows of `seq_len` tokens, the text being one string."""
    size = options.seq_len
    plain = sources.is_local(options.data) and files.format_of(options.data) == "txt"
    if plain and options.seed is None:
        source = files.characters(options)
        pieces: Iterable[str] = source
    else:
        source = sources.texts(options, evaluating=True)
        pieces = _joined(_shuffled(source, options.seed), "\n" if plain else "\n\n")
    with closing(source):
        wanted = options.samples * size
        ids = _first_tokens(_not_all_blank(pieces, options), wanted, _safe_to_call(tokenizer))
    windows = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
    if not windows:
        raise UserError(
            f"{options.data} holds {len(ids)} tokens, less than one window of {size}. "
            "Lower --seq-len, or pass more text with --data."
        )
    if len(windows) < options.samples:
        logger.warning(
            f"{options.data} fills only {len(windows)} of the {options.samples} windows "
            "asked for by --samples. Scoring those."
        )
    return windows


def _first_tokens(parts: Iterable[str], count: int, tokenizer: Any) -> list[int]:
    """`tokenizer("".join(parts))` cut at `count`, without reading or tokenizing all of it.

    Cutting text changes the tokens near the cut, so a prefix is trusted only once a longer one
    starts with the same `count` tokens.
    """
    pieces = (part[at : at + _PIECE] for part in parts for at in range(0, len(part), _PIECE))
    taken: list[str] = []
    length, goal = 0, 5 * count + 2 * _PIECE
    previous: list[int] = []
    for piece in pieces:
        if length >= goal:
            ids = _encode("".join(taken), tokenizer)
            if len(previous) > count and previous[:count] == ids[:count]:
                return ids[:count]
            previous = ids
            goal = length + _PIECE if len(ids) > count else 2 * length
        taken.append(piece)
        length += len(piece)
    return _encode("".join(taken), tokenizer)[:count]


def _encode(text: str, tokenizer: Any) -> list[int]:
    # verbose=False drops the warning about text that is longer than the model's context.
    return list(tokenizer(text, verbose=False)["input_ids"])


def _safe_to_call(tokenizer: Any) -> Any:
    """A call clears the truncation and padding that tokenizer.json set, so call a copy of such."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and (backend.truncation or backend.padding):
        return copy.deepcopy(tokenizer)
    return tokenizer


def _shuffled(texts: Iterable[str], seed: int | None) -> Iterator[str]:
    rest = iter(texts)
    if seed is None:
        yield from rest
        return
    # Of Random's methods only random() is promised to repeat across Python versions.
    draw = random.Random(seed).random
    buffer = list(islice(rest, SHUFFLE_BUFFER))
    while buffer:
        index = int(draw() * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        yield buffer.pop()
        buffer.extend(islice(rest, 1))


def _joined(texts: Iterable[str], separator: str) -> Iterator[str]:
    for index, text in enumerate(texts):
        yield separator + text if index else text


def _not_all_blank(pieces: Iterable[str], options: DataOptions) -> Iterator[str]:
    """The same text, unless it is all white space, which would score as if it were text."""
    rest = iter(pieces)
    leading = []
    for piece in rest:
        leading.append(piece)
        if piece.strip():
            yield from leading
            yield from rest
            return
    raise _no_text(options)


def _no_text(options: DataOptions) -> UserError:
    return UserError(
        f"{options.data} has no text: it is empty, or every row is blank. "
        "Pass other --data, or another --column."
    )
