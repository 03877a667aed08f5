"""From the rows of each source to calibration samples and evaluation windows."""

import logging
import random
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from typing import Any, TypeVar

from distquant.config import DataOptions, DataSource
from distquant.data import sources
from distquant.data.columns import Content, is_blank
from distquant.data.encoding import Encoder
from distquant.data.mixing import Rows, mixed
from distquant.errors import UserError

logger = logging.getLogger(__name__)

ItemT = TypeVar("ItemT")

SHUFFLE_BUFFER = 10_000  # rows


def calibration_rows(options: DataOptions, tokenizer: Any, vocab: int | None = None) -> Rows:
    """The first `samples` non-blank rows, or packs of rows, each cut at `seq_len` tokens."""
    encoder = Encoder(tokenizer, vocab)
    return mixed(options, lambda source, count: _samples(source, count, options, encoder))


def evaluation_windows(options: DataOptions, tokenizer: Any, vocab: int | None = None) -> Rows:
    """The first `samples` disjoint windows of `seq_len` tokens, each source being one sequence."""
    encoder = Encoder(tokenizer, vocab)
    return mixed(options, lambda source, count: _windows(source, count, options, encoder))


def _samples(source: DataSource, count: int, options: DataOptions, encoder: Encoder) -> Rows:
    paths = _shuffled(sources.local_files(source, evaluating=False), options.seed)
    with closing(sources.contents(source, paths, options.cache_dir, evaluating=False)) as contents:
        chosen = _shuffled((row for row in contents if not is_blank(row)), options.seed)
        rows = filter(None, (encoder.row(row, options.seq_len) for row in chosen))
        samples = list(
            islice(_packed(rows, options.seq_len, encoder) if options.pack else rows, count)
        )
    if not samples:
        raise _no_text(source)
    if len(samples) < count:
        logger.warning(
            f"{source.data} has only {len(samples)} of the {count} "
            f"{'packed samples' if options.pack else 'non-blank rows'} asked for by --samples. "
            "Calibrating on those."
        )
    return samples


def _packed(rows: Iterable[list[int]], size: int, encoder: Encoder) -> Iterator[list[int]]:
    """The last row of a pack is cut, and not carried over: a sample must start as a text does,
    since the first token's activations are unlike any other's."""
    pack: list[int] = []
    for row in rows:
        pack += row + encoder.separator(row)
        if len(pack) >= size:
            yield pack[:size]
            pack = []
    if pack:
        yield pack


def _windows(source: DataSource, count: int, options: DataOptions, encoder: Encoder) -> Rows:
    size, paths = options.seq_len, sources.local_files(source, evaluating=True)
    contents: Generator[Content, None, None]
    if sources.is_plain(paths) and options.seed is None:
        contents, between = sources.characters(paths), ""
    else:
        order = _shuffled(paths, options.seed)
        contents = sources.contents(source, order, options.cache_dir, evaluating=True)
        between = "\n" if sources.is_plain(paths) else "\n\n"
    with closing(contents):
        ids = _one_sequence(_shuffled(contents, options.seed), between, count * size, encoder)
    if not ids:
        raise _no_text(source)
    windows = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
    if not windows:
        raise UserError(
            f"{source.data} holds {len(ids)} tokens, less than one window of {size}. "
            "Lower --seq-len, or pass more text with --data."
        )
    if len(windows) < count:
        logger.warning(
            f"{source.data} fills only {len(windows)} of the {count} windows "
            "asked for by --samples. Scoring those."
        )
    return windows


def _one_sequence(rows: Iterable[Any], between: str, count: int, encoder: Encoder) -> list[int]:
    """Text is joined and then tokenized. Chats and token ids follow one another as they are."""
    ids: list[int] = []
    for is_text, run in groupby(rows, key=lambda row: isinstance(row, str)):
        if not is_text:
            tokens = chain.from_iterable(encoder.row(row, count) for row in run)
            ids += islice(tokens, count - len(ids))
        elif text := _unless_blank(_joined(run, between)):
            ids += encoder.text(text, count - len(ids))
        if len(ids) == count:
            break
    return ids


def _shuffled(items: Iterable[ItemT], seed: int | None) -> Iterator[ItemT]:
    rest = iter(items)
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


def _unless_blank(pieces: Iterator[str]) -> Iterator[str] | None:
    """The same text, unless it is all white space, which would score as if it were text."""
    leading = []
    for piece in pieces:
        leading.append(piece)
        if piece.strip():
            return chain(leading, pieces)
    return None


def _no_text(source: DataSource) -> UserError:
    return UserError(
        f"{source.data} has no text: it is empty, or every row is blank. "
        "Pass other --data, or another --column."
    )
