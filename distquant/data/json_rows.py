"""Rows of JSON Lines or of one JSON document. People give either one either extension."""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

from distquant.data.columns import TEXT_COLUMNS, Row, plain_name
from distquant.errors import UserError

MAX_DOCUMENT = 200_000_000  # characters; unlike JSON Lines, a document is parsed whole

# Decimal keeps a number's digits. Not strict, so that a typed tab may stand in a string.
_decode = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda _: None, strict=False).decode


def json_rows(lines: Iterator[str], file: str) -> Iterator[Row]:
    # Files that were joined with `cat` have a byte order mark at each seam.
    numbered = ((n, line.lstrip("\ufeff")) for n, line in enumerate(lines, 1) if line.strip())
    first = next(numbered, None)
    if first is None:
        return
    values: Iterable[Any]
    try:
        value = _decode(first[1])
    except json.JSONDecodeError:
        values = _unwrapped(_parse(_whole(chain([first[1]], lines), file), first[0], file))
    else:
        if second := next(numbered, None):
            rest = chain([second], numbered)
            values = chain([value], (_parse(line, number, file) for number, line in rest))
        else:
            values = _unwrapped(value)
    for value in values:
        yield value if isinstance(value, dict) else {"text": value}


def _parse(text: str, first_line: int, file: str) -> Any:
    try:
        return _decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file} is not valid JSON at line {first_line + error.lineno - 1}, column "
            f"{error.colno}: {error.msg.removesuffix(' at')}. Repair it there. It should hold one "
            'object a line, such as {"text": "..."}, or one list of them.'
        ) from None


def _whole(lines: Iterable[str], file: str) -> str:
    taken, length = [], 0
    for line in lines:
        taken.append(line)
        length += len(line)
        if length > MAX_DOCUMENT:
            raise UserError(
                f"The first line of {file} is not a whole JSON value, and the file is too large to "
                f"parse at once (over {MAX_DOCUMENT:,} characters). Save it with one object a line."
            )
    return "".join(taken)


def _unwrapped(document: Any) -> list[Any]:
    """The rows of `[...]`, `{"data": [{...}]}` or `{"text": [...]}`; anything else is one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    has_text = any(plain_name(name) in TEXT_COLUMNS for name in document.keys() - lists.keys())
    if has_text or not lists:
        return [document]
    tables = [rows for rows in lists.values() if rows and isinstance(rows[0], dict)]
    if len(tables) == 1 and "role" not in tables[0][0]:  # with a role, it is one conversation
        return tables[0]
    has_words = any(isinstance(value, str) for values in lists.values() for value in values)
    if has_words and not tables and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]
