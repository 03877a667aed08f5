"""Turn one row into token ids, whether it holds text, a chat or ids already."""

import copy
import logging
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any

from distquant.data import chat, replies
from distquant.data.columns import Chat, Content, TokenIds, as_list
from distquant.errors import UserError

logger = logging.getLogger(__name__)

_PIECE_CHARACTERS = 4096
_CHARACTERS_PER_TOKEN = 5  # This is only a first guess of how much text to tokenize.


class Encoder:
    """A model's tokenizer, wrapped to give the first tokens of any kind of row."""

    def __init__(self, tokenizer: Any, vocab_size: int | None) -> None:
        """Wrap a tokenizer for a model with `vocab_size` embeddings, by default one per token."""
        self._tokenizer = _copy_if_calling_changes_it(tokenizer)
        self._vocab_size = vocab_size
        self._bos: Any = getattr(tokenizer, "bos_token_id", None)
        self._eos = getattr(tokenizer, "eos_token_id", None)
        self._pad = getattr(tokenizer, "pad_token_id", None)
        self._warn_once = cache(logger.warning)

    def encode_row(self, content: Content, count: int) -> list[int]:
        """Return the first `count` token ids of a row."""
        if isinstance(content, TokenIds):
            return self._checked_ids(content)[:count]
        if isinstance(content, Chat):
            text = chat.render(content, self._tokenizer, self._warn_once)
            if not text.strip():
                return []
            is_templated = bool(getattr(self._tokenizer, "chat_template", None))
            return self.encode_text([text], count, is_templated)
        return self.encode_text([content], count)

    def reply_flags(self, content: Content, ids: list[int]) -> list[int]:
        """Return 1 for each of a row's first tokens that is in a reply, and 0 for the others.

        A row that is no chat, or has no reply, counts as a whole.
        """
        if not isinstance(content, Chat):
            return [1] * len(ids)
        text = chat.render(content, self._tokenizer, self._warn_once)
        marked = chat.render(content, self._tokenizer, self._warn_once, marks_replies=True)
        if replies.without_marks(marked) != text or not self._tokenizer.is_fast:
            raise UserError(
                f"{content.where} is a chat whose replies can't be told apart, with this model's "
                "template and tokenizer. Pass --all-tokens to score all of it."
            )
        spans = replies.reply_spans(marked, self._special_tokens)
        if not spans:
            return [1] * len(ids)

        # Twice the tokens' own text is sure to hold them, and a row may be far longer.
        start_of_text = text[: 2 * len(self._tokenizer.decode(ids)) + _PIECE_CHARACTERS]
        in_reply = bytearray(len(text))
        for start, end in spans:
            in_reply[start:end] = b"\1" * (end - start)
        encoding = self._tokenizer(
            start_of_text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        flags = [int(any(in_reply[start:end])) for start, end in encoding["offset_mapping"]]
        if ids[:1] != encoding["input_ids"][:1]:  # A BOS token was put in front.
            flags.insert(0, 0)
        return [*flags, 0][: len(ids)]

    def encode_text(
        self, parts: Iterable[str], count: int, is_templated: bool = False
    ) -> list[int]:
        """Return the first `count` token ids of the joined parts, without tokenizing all of them.

        Cutting text changes the tokens near the cut, so a prefix is trusted only once a longer one
        starts with the same `count` tokens. Templated text has its special tokens already.
        """
        prefix: list[str] = []
        length = 0
        length_to_try = _CHARACTERS_PER_TOKEN * count + 2 * _PIECE_CHARACTERS
        previous_ids: list[int] = []
        for piece in _short_pieces(parts):
            if length >= length_to_try:
                ids = self._tokenize("".join(prefix), is_templated)
                if len(previous_ids) > count and previous_ids[:count] == ids[:count]:
                    return ids[:count]
                previous_ids = ids
                has_enough = len(ids) > count
                length_to_try = length + _PIECE_CHARACTERS if has_enough else 2 * length
            prefix.append(piece)
            length += len(piece)
        return self._tokenize("".join(prefix), is_templated)[:count]

    def end_with_eos(self, ids: list[int]) -> list[int]:
        """Return a row's ids followed by the EOS token, unless the row ends in one already."""
        # A chat template may put a line break after its EOS.
        if self._eos is None or self._eos in ids[-2:]:
            return ids
        return [*ids, self._eos]

    def _tokenize(self, text: str, is_templated: bool) -> list[int]:
        """Tokenize text so that it starts with exactly one BOS token, if the model uses one."""
        # verbose=False drops the warning about text that is longer than the model's context.
        encoding = self._tokenizer(text, add_special_tokens=not is_templated, verbose=False)
        ids = list(encoding["input_ids"])
        # Most templates write the BOS themselves, perhaps after white space.
        if is_templated and self._adds_bos and self._bos not in ids[:3]:
            ids.insert(0, self._bos)
        # Text that was saved from a chat template has its own BOS, so the second one is dropped.
        if ids[:2] == [self._bos, self._bos]:
            del ids[0]
        return ids

    @cached_property
    def _special_tokens(self) -> list[str]:
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        return [token.content for token in added_tokens if token.special]

    @cached_property
    def _adds_bos(self) -> bool:
        """Whether the tokenizer starts plain text with a BOS token."""
        return self._tokenize("a", is_templated=False)[:1] == [self._bos]

    def _checked_ids(self, row: TokenIds) -> list[int]:
        """Return a tokenized row's ids without padding, and refuse any outside the vocabulary."""
        ids = _without_batch_axis(row.ids)
        if row.mask is None:
            ids = self._strip_padding(ids)
        else:
            mask = _without_batch_axis(as_list(row.mask, f"{row.where}: its `attention_mask`"))
            if len(mask) != len(ids) or any(flag not in (0, 1) for flag in mask):
                raise UserError(
                    f"{row.where} has {len(ids)} tokens, and needs an `attention_mask` of as many "
                    "zeros and ones. Repair the mask, or leave it out."
                )
            ids = [token for token, attended in zip(ids, mask, strict=True) if attended]

        vocab_size = self._vocab_size or len(self._tokenizer)
        for token in ids:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise UserError(
                    f"{row.where} holds {token!s:.40}, and this model's token ids are the whole "
                    f"numbers from 0 to {vocab_size - 1}. Tokenize the rows with its tokenizer, or "
                    "pass their text."
                )
        return ids

    def _strip_padding(self, ids: list[Any]) -> list[Any]:
        """Drop the padding at either end of a row that has no attention mask.

        Pad and EOS tokens both count as padding. The row keeps one BOS before its text and one EOS
        after it, if it has them.
        """
        padding = [token for token in (self._pad, self._eos) if token is not None]
        positions = [position for position, token in enumerate(ids) if token not in padding]
        if not positions:
            return []
        start = positions[0]
        end = positions[-1] + 1

        # The pad token is often the BOS or the EOS token too. So the token just before the text may
        # be the row's real BOS, and the one just after it the row's real EOS.
        if start > 0 and ids[start - 1] == self._bos and ids[start] != self._bos:
            start -= 1
        if end < len(ids) and ids[end] == self._eos:
            end += 1
        return ids[start:end]


def _short_pieces(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            yield text[start : start + _PIECE_CHARACTERS]


def _without_batch_axis(values: list[Any]) -> list[Any]:
    """Unwrap a batch of one row, which a tokenizer makes when it is asked for tensors."""
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    return values


def _copy_if_calling_changes_it(tokenizer: Any) -> Any:
    """Copy a tokenizer if its file sets truncation or padding, since a call would clear those."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and (backend.truncation or backend.padding):
        return copy.deepcopy(tokenizer)
    return tokenizer
