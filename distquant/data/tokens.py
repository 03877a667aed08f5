"""From the rows of each source to calibration samples and evaluation windows."""

import copy
import heapq
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import cache, cached_property
from itertools import chain, groupby, islice
from typing import Any

from distquant.config import DataOptions, DataSource
from distquant.data import chat, sources
from distquant.data.columns import Chat, Content, TokenIds, as_list, is_blank
from distquant.data.limits import few_blanks
from distquant.data.shuffling import shuffled
from distquant.errors import UserError

logger = logging.getLogger(__name__)

Rows = list[list[int]]

_PIECE = 4096  # characters


class Encoder:
    """Gives the first tokens of a row, whether it holds text, a chat or token ids."""

    def __init__(self, tokenizer: Any, vocab: int | None) -> None:
        """`vocab` is the number of the model's embeddings. The default is the tokenizer's size."""
        self._tokenizer, self._vocab = _safe_to_call(tokenizer), vocab
        self._bos, self._eos, self._pad = (
            getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad")
        )
        self._warn_once = cache(logger.warning)

    def row(self, content: Content, count: int) -> list[int]:
        if isinstance(content, TokenIds):
            return self._given_ids(content)[:count]
        if isinstance(content, Chat):
            text = chat.render(content, self._tokenizer, self._warn_once)
            is_chat = bool(getattr(self._tokenizer, "chat_template", None))
            return self.text([text], count, is_chat) if text.strip() else []
        return self.text([content], count)

    def separator(self, ids: list[int]) -> list[int]:
        """The EOS token, unless the row ends in one. A line break may follow a chat's EOS."""
        return [] if self._eos is None or self._eos in ids[-2:] else [self._eos]

    def text(self, parts: Iterable[str], count: int, is_chat: bool = False) -> list[int]:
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
                ids = self._encode("".join(taken), is_chat)
                if len(previous) > count and previous[:count] == ids[:count]:
                    return ids[:count]
                previous = ids
                goal = length + _PIECE if len(ids) > count else 2 * length
            taken.append(piece)
            length += len(piece)
        return self._encode("".join(taken), is_chat)[:count]

    def _encode(self, text: str, is_chat: bool) -> list[int]:
        # verbose=False drops the warning about text that is longer than the model's context.
        found = self._tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        # Most templates write the BOS themselves, perhaps after white space.
        if is_chat and self._adds_bos and self._bos not in found[:3]:
            found = [self._bos, *found]
        # Text that was saved from a chat template has its own BOS, so drop the second one.
        return list(found[1:] if found[:2] == [self._bos] * 2 else found)

    @cached_property
    def _adds_bos(self) -> bool:
        return self._encode("a", is_chat=False)[:1] == [self._bos]

    def _given_ids(self, row: TokenIds) -> list[int]:
        ids = _without_batch(row.ids)
        if row.mask is None:
            ids = self._without_padding(ids)
        else:
            mask = _without_batch(as_list(row.mask, f"{row.where}: its `attention_mask`"))
            if len(mask) != len(ids) or any(flag not in (0, 1) for flag in mask):
                raise UserError(
                    f"{row.where} has {len(ids)} tokens, and needs an `attention_mask` of as many "
                    "zeros and ones. Repair the mask, or leave it out."
                )
            ids = [token for token, attended in zip(ids, mask, strict=True) if attended]
        vocab = self._vocab or len(self._tokenizer)
        for token in ids:
            if type(token) is not int or not 0 <= token < vocab:
                raise UserError(
                    f"{row.where} holds {token!s:.40}, and this model's token ids are the whole "
                    f"numbers from 0 to {vocab - 1}. Tokenize the rows with its tokenizer, or pass "
                    "their text."
                )
        return ids

    def _without_padding(self, ids: list[Any]) -> list[Any]:
        """With no mask, a run of pad or EOS tokens at either end is padding."""
        padding = [token for token in (self._pad, self._eos) if token is not None]
        real = [at for at, token in enumerate(ids) if token not in padding]
        if not real:
            return []
        start, end = real[0], real[-1] + 1
        # The pad token often doubles as the row's own BOS or EOS.
        start -= start > 0 and ids[start - 1] == self._bos != ids[start]
        end += end < len(ids) and ids[end] == self._eos
        return ids[start:end]


def _without_batch(values: list[Any]) -> list[Any]:
    """A tokenizer that is asked for tensors puts even one row in a batch."""
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _safe_to_call(tokenizer: Any) -> Any:
    """Calling a tokenizer clears any truncation and padding from tokenizer.json, so call a copy."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and (backend.truncation or backend.padding):
        return copy.deepcopy(tokenizer)
    return tokenizer


def calibration_rows(options: DataOptions, tokenizer: Any, vocab: int | None = None) -> Rows:
    """The first `samples` non-blank rows, or packs of rows, each cut at `seq_len` tokens."""
    encoder = Encoder(tokenizer, vocab)
    return _mixed(options, lambda source, count: _samples(source, count, options, encoder))


def evaluation_windows(options: DataOptions, tokenizer: Any, vocab: int | None = None) -> Rows:
    """The first `samples` disjoint windows of `seq_len` tokens, each source being one sequence."""
    encoder = Encoder(tokenizer, vocab)
    return _mixed(options, lambda source, count: _windows(source, count, options, encoder))


def _mixed(options: DataOptions, read: Callable[[DataSource, int], Rows]) -> Rows:
    """Each source's share of the samples, interleaved so that any stretch has the same mix."""
    listed = sources.sources_of(options)
    counts = shares([source.weight for source in listed], options.samples)
    if not all(counts):
        raise UserError(
            f"{listed[counts.index(0)].data} would give none of the {options.samples} samples. "
            "Raise its weight or --samples, or leave it out."
        )
    parts = [read(source, count) for source, count in zip(listed, counts, strict=True)]
    sources.refuse_unused(options)
    turns = ([((n + 0.5) / len(part), row) for n, row in enumerate(part)] for part in parts)
    return [row for _, row in heapq.merge(*turns, key=lambda turn: turn[0])]


def shares(weights: list[float], total: int) -> list[int]:
    """Whole numbers that add up to `total`. The largest remainders are rounded up."""
    # Fractions are made from the weights' digits, so that 0.3 to 0.1 is exactly 3 to 1.
    ratios = [Fraction(str(weight)) for weight in weights]
    unit = total / sum(ratios, Fraction())
    counts = [int(ratio * unit) for ratio in ratios]
    by_remainder = sorted(range(len(ratios)), key=lambda n: counts[n] - ratios[n] * unit)
    for n in by_remainder[: total - sum(counts)]:
        counts[n] += 1
    return counts


def _samples(source: DataSource, count: int, options: DataOptions, encoder: Encoder) -> Rows:
    paths = shuffled(sources.local_files(source, evaluating=False), options.seed)
    with closing(sources.contents(source, paths, options.cache_dir, evaluating=False)) as contents:
        chosen = shuffled((row for row in contents if not is_blank(row)), options.seed)
        encoded = (encoder.row(row, options.seq_len) for row in chosen)
        rows = filter(None, few_blanks(encoded, source.data))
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
        order = shuffled(paths, options.seed)
        contents = sources.contents(source, order, options.cache_dir, evaluating=True)
        between = "\n" if sources.is_plain(paths) else "\n\n"
    with closing(contents):
        rows = shuffled(contents, options.seed)
        ids = _one_sequence(rows, between, count * size, encoder, source.data)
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


def _one_sequence(
    rows: Iterable[Any], between: str, count: int, encoder: Encoder, source: str
) -> list[int]:
    """Text is joined and then tokenized. Chats and token ids follow one another as they are."""
    ids: list[int] = []
    for is_text, run in groupby(rows, key=lambda row: isinstance(row, str)):
        if not is_text:
            tokens = chain.from_iterable(
                few_blanks((encoder.row(row, count) for row in run), source)
            )
            ids += islice(tokens, count - len(ids))
        elif text := _unless_blank(_joined(run, between)):
            ids += encoder.text(text, count - len(ids))
        if len(ids) == count:
            break
    return ids


def _joined(texts: Iterable[str], separator: str) -> Iterator[str]:
    for index, text in enumerate(texts):
        yield separator + text if index else text


def _unless_blank(pieces: Iterator[str]) -> Iterator[str] | None:
    """The same pieces, or None if they are all white space, which must not be scored as text."""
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
