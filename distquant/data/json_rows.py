"""Rows of JSON Lines or of one JSON document. People give either one either extension."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from distquant.data.columns import (
    CHAT_COLUMNS,
    TEXT_COLUMNS,
    Row,
    by_plain_name,
    is_message,
    too_deep,
)
from distquant.errors import UserError

MAX_VALUE = 200_000_000  # characters that are parsed at once
SMALL_DOCUMENT = 1_000_000  # characters; a longer list of rows is read as far as it is used

# Decimal keeps a number's digits. Not strict, so that a typed tab may stand in a string.
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda _: None, strict=False)
# Files that were joined with `cat` have a byte order mark at each seam.
_GAP = re.compile(r"[\s\ufeff]*")
_STRING = r'"(?:[^"\\]|\\.)*+"'
# `[`, or an object up to its first list, if that holds objects and only plain values come before.
_OPENING = re.compile(
    rf"\[|\{{(?:\s*{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*,)*+\s*({_STRING})\s*:\s*\[(?=\s*\{{)"
)
_STRAYS = {
    "```": "It has a Markdown code fence",
    "'": "JSON takes double quotes",
    **dict.fromkeys(("//", "/*", "#"), "JSON has no comments"),
    **dict.fromkeys("]}", "A bracket comes too early, or after a comma"),
}
_TOO_LONG = object()


def json_rows(pieces: Iterator[str], file: str) -> Iterator[Row]:
    for value in _values(_Reader(pieces, file)):
        yield value if isinstance(value, dict) else {"text": value}


def _values(reader: "_Reader") -> Iterator[Any]:
    if not reader.next_character():
        return
    first = reader.value(SMALL_DOCUMENT)
    if first is _TOO_LONG and (opening := reader.open_list()):
        yield from _list_items(reader)
        if opening == "[" and reader.next_character():
            raise reader.invalid("More follows the list")
        return
    first = reader.row() if first is _TOO_LONG else first
    yield from [first] if reader.next_character() else _unwrapped(first)
    while reader.next_character():
        if not reader.take(","):
            yield reader.row()


def _list_items(reader: "_Reader") -> Iterator[Any]:
    while not reader.take("]"):
        yield reader.row()
        if not reader.take(",") and reader.next_character() != "]":
            raise reader.invalid("Expecting ',' or ']'")


class _Reader:
    """One JSON value after another, holding little more than the current one."""

    def __init__(self, pieces: Iterator[str], file: str) -> None:
        self._pieces, self._file = pieces, file
        self._text, self._at = "", 0
        self._start = (1, 1)  # the line and column of `_text` in the file

    def next_character(self) -> str:
        """The next that is not white space, or "" at the end. It stays unread."""
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.next_character() == mark
        self._at += found
        return found

    def open_list(self) -> str | None:
        """Go past the opening of a document's list of rows, if it has one."""
        match = _OPENING.match(self._text, self._at)
        if not match:
            return None
        if match[1]:  # unless this is one long row
            names = by_plain_name(_DECODER.decode(match[0] + "]}"))
            if names.keys() & {*TEXT_COLUMNS, *CHAT_COLUMNS, "tools"}:
                return None
        self._at = match.end()
        return match[0]

    def row(self) -> Any:
        self.next_character()
        if (value := self.value(MAX_VALUE)) is _TOO_LONG:
            raise UserError(
                f"{self._file}: the JSON value at line {self._place(self._at)[0]} is too large to "
                f"parse at once (over {MAX_VALUE:,} characters). Save it with one object a line."
            )
        return value

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep(f"{self._file}: line {self._place(self._at)[0]}") from None
            except json.JSONDecodeError as error:
                # A word or an escape that is cut short is reported a little before the end.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and len(self._text) - self._at > limit:
                    return _TOO_LONG
                if not (cut and self._read_more(limit)):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            else:
                # At the end of a piece, a number may go on.
                if end < len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def invalid(self, problem: str, at: int | None = None) -> UserError:
        at = self._at if at is None else at
        line, column = self._place(at)
        start = self._place(self._at)[0]
        within = f", in the value that starts at line {start}" if start < line else ""
        here = self._text[at : at + 3]
        problem = next((cause for mark, cause in _STRAYS.items() if here.startswith(mark)), problem)
        return UserError(
            f"{self._file} is not valid JSON at line {line}, column {column}{within}: {problem}. "
            'Repair it there. It should hold one object a line, such as {"text": "..."}, or one '
            "list of them."
        )

    def _read_more(self, limit: int = 0) -> bool:
        """Doubles the unread text, up to `limit`, so that a long value is parsed few times."""
        unread, more, length = len(self._text) - self._at, [], 0
        for piece in self._pieces:
            more.append(piece)
            length += len(piece)
            if length >= unread or unread + length > limit:
                break
        if more:
            self._start = self._place(self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _place(self, at: int) -> tuple[int, int]:
        line, column = self._start
        if breaks := self._text.count("\n", 0, at):
            return line + breaks, at - self._text.rindex("\n", 0, at)
        return line, column + at


def _unwrapped(document: Any) -> list[Any]:
    """The rows of `[...]`, `{"data": [{...}]}` or `{"text": [...]}`; anything else is one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    others = by_plain_name({name: document[name] for name in document.keys() - lists.keys()})
    is_chat = any(is_message(values[0]) for values in lists.values())
    if is_chat or others.keys() & set(TEXT_COLUMNS):
        return [document]
    tables = [rows for rows in lists.values() if isinstance(rows[0], dict)]
    if len(tables) == 1:
        return tables[0]
    has_rows = any(isinstance(value, str | list) for values in lists.values() for value in values)
    if has_rows and not tables and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]
