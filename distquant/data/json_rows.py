"""Rows of JSON Lines, or of one JSON document."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from distquant.data.columns import (
    CHAT_COLUMNS,
    MAX_DEPTH,
    TEXT_COLUMNS,
    Row,
    by_plain_name,
    is_message,
    too_deep,
)
from distquant.data.exchanges import exchange_columns
from distquant.data.limits import few_blanks
from distquant.errors import UserError, first_line

MAX_VALUE = 200_000_000  # characters that are parsed at once
SMALL_DOCUMENT = 1_000_000  # characters; a longer list of rows is streamed

# Within one document, a comma or a colon lies between any two values.
TWO_VALUES = re.compile(r'\s*+.*[]}"]\s*\n\s*[\[{"]')
_STRING = r'"(?:[^"\\]|\\.)*+"'
# An object up to its first list, if that list holds objects and only plain values come before it.
_WRAPPER = re.compile(
    rf"\s*\{{(?:\s*{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*,)*+\s*{_STRING}\s*:\s*\[(?=\s*\{{)"
)


def line_rows(lines: Iterable[str], file: str) -> Iterator[Row]:
    lines = few_blanks(lines, file, lambda line: line.lstrip("\ufeff").strip())
    # Files that were joined with `cat` have a byte order mark at each seam.
    numbered = enumerate((line.lstrip("\ufeff").rstrip() for line in lines), 1)
    values = (_loads(line, file, number) for number, line in numbered if line)
    first = list(islice(values, 2))
    return map(_row, _unwrapped(first[0]) if len(first) == 1 else chain(first, values))


def document_rows(stream: IO[str], file: str) -> Iterator[Row]:
    text = stream.read(SMALL_DOCUMENT)
    if len(text) == SMALL_DOCUMENT and (prefix := _prefix_of_rows(text)):
        from ijson import items, parse

        events = _events(text, stream, 1 if prefix == "item" else 2, file)
        return map(_row, items(parse(events), prefix))
    text += stream.read(MAX_VALUE + 1 - len(text))
    if len(text) > MAX_VALUE:
        raise _too_large(file)
    return map(_row, _unwrapped(_loads(text, file, 1)) if text.strip() else [])


def _row(value: Any) -> Row:
    return value if isinstance(value, dict) else {"text": value}


def _loads(text: str, file: str, line: int) -> Any:
    try:
        # Decimal keeps a number's digits, and strict=False lets a typed tab stand in a string.
        return json.loads(text, parse_float=Decimal, parse_constant=lambda _: None, strict=False)
    except RecursionError:
        raise too_deep(f"{file}: the value that starts at line {line}") from None
    except json.JSONDecodeError as error:
        place = f"at line {line + error.lineno - 1}, column {error.colno}"
        raise _invalid(file, place, error) from None


def _prefix_of_rows(text: str) -> str | None:
    """ijson's path to the rows of a document that starts with `text`, if they can be streamed."""
    if wrapper := _WRAPPER.match(text):
        opening = json.loads(wrapper[0] + "]}", strict=False)
        is_one_row = by_plain_name(opening).keys() & {*TEXT_COLUMNS, *CHAT_COLUMNS, "tools"}
        return None if is_one_row else f"{list(opening)[-1]}.item"
    return "item" if text.lstrip().startswith("[") else None


def _events(text: str, rest: IO[str], list_depth: int, file: str) -> Iterator[tuple[str, Any]]:
    """ijson's events for `text` and the rest of its file, within the limits on a row."""
    # ijson's C backend would turn half of a surrogate pair into "?" without an error.
    from ijson import JSONError, sendable_list
    from ijson.backends.python import basic_parse_coro

    events = sendable_list()
    parser, depth, row_length = basic_parse_coro(events), 0, 0
    try:
        while text:
            if (row_length := row_length + len(text)) > MAX_VALUE:
                raise _too_large(file)
            parser.send(text.encode())
            for event, value in events:
                depth += event.startswith("start_") - event.startswith("end_")
                if depth > list_depth + 1 + MAX_DEPTH:
                    raise too_deep(f"{file}: a row")
                row_length = row_length if depth > list_depth else 0
                yield event, value
            events.clear()
            text = rest.read(SMALL_DOCUMENT)
        parser.close()
    except (JSONError, json.JSONDecodeError) as error:
        raise _invalid(file, "in its list of rows", error) from None
    finally:
        with suppress(JSONError):  # Once enough rows are taken, the parser is left inside a value.
            parser.close()


def _unwrapped(document: Any) -> list[Any]:
    """The rows of `[...]`, `{"data": [{...}]}` or `{"text": [...]}`; anything else is one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    others = by_plain_name({name: document[name] for name in document.keys() - lists.keys()})
    is_chat = any(is_message(values[0]) for values in lists.values())
    if is_chat or others.keys() & set(TEXT_COLUMNS) or exchange_columns(others):
        return [document]
    tables = [rows for rows in lists.values() if isinstance(rows[0], dict)]
    if len(tables) == 1:
        return tables[0]
    has_rows = any(isinstance(value, str | list) for values in lists.values() for value in values)
    if has_rows and not tables and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]


def _invalid(file: str, place: str, error: Exception) -> UserError:
    cause = f"{first_line(error):.100}"
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 10, 0) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}, near {near!r}"
    return UserError(
        f"{file} is not valid JSON {place} ({cause}). Save one whole row a line as .jsonl, or one "
        "list of rows as .json. JSON takes double quotes and null, and has no comments, trailing "
        "commas or Markdown code fences."
    )


def _too_large(file: str) -> UserError:
    return UserError(
        f"{file} holds a JSON value that is too large to parse at once (over {MAX_VALUE:,} "
        "characters). Save it as .jsonl, with one object a line."
    )
