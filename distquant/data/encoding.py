"""The first tokens of one row, whether it holds text, a chat or token ids."""

import copy
import logging
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from distquant.data import chat
from distquant.data.columns import Chat, Content, TokenIds, as_list
from distquant.errors import UserError

logger = logging.getLogger(__name__)

_PIECE = 4096  # characters


class Encoder:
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
            return self.text([text], count, is_chat=True) if text.strip() else []
        return self.text([content], count)

    def separator(self, ids: list[int]) -> list[int]:
        """What ends a row that another follows. A chat's EOS may have a line break after it."""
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
        # Text that was saved from a template has one already.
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
    """A call clears the truncation and padding that tokenizer.json set, so call a copy of such."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and (backend.truncation or backend.padding):
        return copy.deepcopy(tokenizer)
    return tokenizer
