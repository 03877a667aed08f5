"""Make calibration samples and evaluation windows from the rows of one or more sources."""

import heapq
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import chain, groupby, islice, tee
from typing import Any, NamedTuple, TypeVar

from distquant.config import DataOptions, DataSource
from distquant.data import sources
from distquant.data.columns import Content, is_blank
from distquant.data.encoder import Encoder
from distquant.data.limits import limit_blanks
from distquant.data.shuffling import shuffled
from distquant.errors import UserError

logger = logging.getLogger(__name__)

Rows = list[list[int]]
RowT = TypeVar("RowT")


class Window(NamedTuple):
    """One window of a test text."""

    tokens: list[int]
    is_scored: list[int]  # This has 0 for each token of a chat that the assistant didn't write.


def calibration_rows(options: DataOptions, tokenizer: Any, vocab: int | None = None) -> Rows:
    """Return the token ids of the first `samples` non-blank rows, each cut at `seq_len` tokens.

    With `pack`, each sample holds as many rows as it takes to fill it. `vocab` is the model's
    number of embeddings, which bounds the ids of rows that are tokenized already.
    """
    return _read_mix(_read_samples, options, Encoder(tokenizer, vocab))


def evaluation_windows(
    options: DataOptions, tokenizer: Any, vocab: int | None = None, replies_only: bool = False
) -> list[Window]:
    """Join each source's rows, and return the first `samples` windows of `seq_len` token ids.

    The windows don't overlap. `vocab` is the model's number of embeddings. With `replies_only`,
    windows that hold nothing but chats' prompts are left out.
    """
    read_source = partial(_read_windows, replies_only=replies_only)
    return _read_mix(read_source, options, Encoder(tokenizer, vocab))


def _read_mix(
    read_source: Callable[[DataSource, int, DataOptions, Encoder], list[RowT]],
    options: DataOptions,
    encoder: Encoder,
) -> list[RowT]:
    """Read each source's share of the samples, and interleave the shares evenly."""
    mix = sources.resolved_sources(options)
    counts = apportion([source.weight for source in mix], options.samples)
    if 0 in counts:
        raise UserError(
            f"{mix[counts.index(0)].data} would give none of the {options.samples} samples. "
            "Raise its weight or --samples, or leave it out."
        )

    shares = [
        read_source(source, count, options, encoder)
        for source, count in zip(mix, counts, strict=True)
    ]
    sources.refuse_unused_options(options)
    return _interleave(shares)


def _interleave(shares: list[list[RowT]]) -> list[RowT]:
    """Merge lists of rows so that any part of the result holds them in the same proportions."""
    positioned = []
    for rows in shares:
        positioned.append([((index + 0.5) / len(rows), row) for index, row in enumerate(rows)])
    merged = heapq.merge(*positioned, key=lambda item: item[0])
    return [row for _, row in merged]


def apportion(weights: list[float], total: int) -> list[int]:
    """Divide `total` into whole numbers in proportion to the weights, by largest remainders."""
    # Fractions are made from the weights' digits, so that 0.3 to 0.1 is exactly 3 to 1.
    ratios = [Fraction(str(weight)) for weight in weights]
    unit = total / sum(ratios, Fraction())
    counts = [int(ratio * unit) for ratio in ratios]
    remainders = [ratio * unit - count for ratio, count in zip(ratios, counts, strict=True)]

    largest_first = sorted(range(len(counts)), key=lambda index: -remainders[index])
    for index in largest_first[: total - sum(counts)]:
        counts[index] += 1
    return counts


def _read_samples(source: DataSource, count: int, options: DataOptions, encoder: Encoder) -> Rows:
    """Return up to `count` calibration samples from one source, and warn if it has fewer."""
    paths = shuffled(sources.local_files(source, evaluating=False), options.seed)
    contents = sources.read_contents(source, paths, options.cache_dir, evaluating=False)
    with closing(contents):
        non_blank = (content for content in contents if not is_blank(content))
        drawn = shuffled(non_blank, options.seed)
        encoded = (encoder.encode_row(content, options.seq_len) for content in drawn)
        # A chat or a row of token ids shows itself to be blank only when it is encoded.
        rows: Iterator[list[int]] = filter(None, limit_blanks(encoded, source.data))
        if options.pack:
            rows = _pack(rows, options.seq_len, encoder)
        samples = list(islice(rows, count))

    if not samples:
        raise _no_text_error(source)
    if len(samples) < count:
        unit = "packed samples" if options.pack else "non-blank rows"
        logger.warning(
            f"{source.data} has only {len(samples)} of the {count} {unit} asked for by --samples. "
            "Calibrating on those."
        )
    return samples


def _pack(rows: Iterable[list[int]], seq_len: int, encoder: Encoder) -> Iterator[list[int]]:
    """Join rows, each ending in the EOS token, into samples of `seq_len` tokens.

    The row that overflows a sample is cut, and not carried over. Each sample must start as a text
    does, since the first token's activations are unlike any other's.
    """
    sample: list[int] = []
    for row in rows:
        sample += encoder.end_with_eos(row)
        if len(sample) >= seq_len:
            yield sample[:seq_len]
            sample = []
    if sample:
        yield sample


def _read_windows(
    source: DataSource, count: int, options: DataOptions, encoder: Encoder, replies_only: bool
) -> list[Window]:
    """Return up to `count` evaluation windows from one source, and warn if it fills fewer."""
    seq_len = options.seq_len
    paths = sources.local_files(source, evaluating=True)
    is_plain_text = sources.is_plain_text(paths)

    contents: Generator[Content, None, None]
    if is_plain_text and options.seed is None:
        contents = sources.read_whole_text(paths)
        separator = ""
    else:
        order = shuffled(paths, options.seed)
        contents = sources.read_contents(source, order, options.cache_dir, evaluating=True)
        separator = "\n" if is_plain_text else "\n\n"
    with closing(contents):
        drawn = shuffled(contents, options.seed)
        cutter = _WindowCutter(count, seq_len)
        _encode_as_one_sequence(drawn, separator, cutter, encoder, source.data, replies_only)

    windows = cutter.windows
    if not cutter.tokens_seen:
        raise _no_text_error(source)
    if not windows and cutter.tokens_seen >= seq_len:
        raise UserError(
            f"No whole window of {source.data} holds a reply. Lower --seq-len, or pass more chats."
        )
    if not windows:
        raise UserError(
            f"{source.data} holds {cutter.tokens_seen} tokens, less than one window of {seq_len}. "
            "Lower --seq-len, or pass more text with --data."
        )
    if len(windows) < count:
        logger.warning(
            f"{source.data} fills only {len(windows)} of the {count} windows "
            "asked for by --samples. Scoring those."
        )
    return windows


class _WindowCutter:
    """Cuts a sequence of tokens into `count` windows as it comes, and drops any with no score."""

    def __init__(self, count: int, seq_len: int) -> None:
        self.windows: list[Window] = []
        self.tokens_seen = 0
        self.capacity = count * seq_len
        self._seq_len = seq_len
        self._unfinished = Window([], [])

    @property
    def missing(self) -> int:
        """The number of tokens that would fill the windows, if none of them is dropped."""
        return self.capacity - len(self.windows) * self._seq_len - len(self._unfinished.tokens)

    def add(self, ids: list[int], is_scored: list[int]) -> None:
        self.tokens_seen += len(ids)
        for token, flag in zip(ids, is_scored, strict=True):
            if not self.missing:
                return
            self._unfinished.tokens.append(token)
            self._unfinished.is_scored.append(flag)
            if len(self._unfinished.tokens) == self._seq_len:
                if any(self._unfinished.is_scored[1:]):  # Nothing predicts the first token.
                    self.windows.append(self._unfinished)
                self._unfinished = Window([], [])


def _encode_as_one_sequence(
    contents: Iterable[Any],
    separator: str,
    cutter: _WindowCutter,
    encoder: Encoder,
    source: str,
    replies_only: bool,
) -> None:
    """Give the cutter the token ids of the rows, one after another, until it is full.

    Consecutive rows of text are joined by `separator` and tokenized together. Chats and rows of
    token ids are encoded one by one, with nothing between them.
    """
    for is_text, alike in groupby(contents, key=lambda content: isinstance(content, str)):
        if is_text:
            pieces = _unless_all_blank(_with_separators(alike, separator))
            ids = encoder.encode_text(pieces, cutter.missing) if pieces else []
            cutter.add(ids, [1] * len(ids))
        else:
            to_encode, to_flag = tee(alike)
            rows = (encoder.encode_row(content, cutter.capacity) for content in to_encode)
            for ids, content in zip(limit_blanks(rows, source), to_flag, strict=False):
                needs_flags = replies_only and ids
                cutter.add(
                    ids, encoder.reply_flags(content, ids) if needs_flags else [1] * len(ids)
                )
                if not cutter.missing:
                    break
        if not cutter.missing:
            return


def _with_separators(texts: Iterable[str], separator: str) -> Iterator[str]:
    """Yield the pieces of `separator.join(texts)`, without reading ahead."""
    for index, text in enumerate(texts):
        yield text if index == 0 else separator + text


def _unless_all_blank(pieces: Iterator[str]) -> Iterator[str] | None:
    """Return the same pieces, or None if all are white space, which must not be scored as text."""
    leading = []
    for piece in pieces:
        leading.append(piece)
        if piece.strip():
            return chain(leading, pieces)
    return None


def _no_text_error(source: DataSource) -> UserError:
    return UserError(
        f"{source.data} has no text: it is empty, or every row is blank. "
        "Pass other --data, or another --column."
    )
