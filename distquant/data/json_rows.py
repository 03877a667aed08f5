"""Read the rows of JSON Lines, or of one JSON document.

The `json` module parses lines and small documents, and ijson streams a long list of rows. pyarrow's
reader is not used: it turns "2024-01-02" into a date, and refuses both a row that is a string and
a field whose type varies, as a chat message's content does.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from distquant.data.columns import (
    CHAT_COLUMNS,
    MAX_DEPTH,
    TEXT_COLUMNS,
    Row,
    by_normal_name,
    is_message,
    nesting_error,
    normal_name,
)
from distquant.data.exchanges import exchange_columns
from distquant.data.limits import limit_blanks
from distquant.errors import UserError, first_line

MAX_VALUE_CHARACTERS = 200_000_000  # A value that is parsed at once may be at most this long.
CHUNK_CHARACTERS = 1_000_000  # A longer list of rows is streamed, in chunks of this size.

_BYTE_ORDER_MARK = "\ufeff"
# An object with one of these keys is itself a row, and no wrapper around a list of rows.
_KEYS_OF_A_ROW = {*TEXT_COLUMNS, *CHAT_COLUMNS, "tools"}
# Decimal keeps a number's digits, NaN counts as null, and a string may hold a typed tab.
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda _: None, strict=False)


def starts_as_json_lines(opening: str) -> bool:
    """Return whether a file's first line is a whole JSON value, with more text below it."""
    line, _, rest = opening.lstrip(_BYTE_ORDER_MARK).lstrip().partition("\n")
    if not rest.strip():
        return False
    try:
        _DECODER.decode(line.rstrip())
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def line_rows(lines: Iterable[str], file: str) -> Iterator[Row]:
    """Return the rows of JSON Lines. A file of one line may hold a whole document instead."""
    values = _parse_lines(lines, file)
    first_values = list(islice(values, 2))
    if len(first_values) == 1:
        return map(_as_row, _unwrap_rows(first_values[0]))
    return map(_as_row, chain(first_values, values))


def document_rows(stream: IO[str], file: str) -> Iterator[Row]:
    """Return the rows of one JSON document. A long list is streamed, and the rest parsed whole."""
    import ijson

    opening = stream.read(CHUNK_CHARACTERS)
    path = _path_to_rows(opening) if len(opening) == CHUNK_CHARACTERS else None
    if path:
        events = _stream_events(opening, stream, len(path), file)
        return map(_as_row, ijson.items(ijson.parse(events), ".".join(path)))

    text = opening + stream.read(MAX_VALUE_CHARACTERS + 1 - len(opening))
    if len(text) > MAX_VALUE_CHARACTERS:
        raise _too_large_error(file)
    if not text.strip():
        return iter(())
    return map(_as_row, _unwrap_rows(_parse(text, file, 1)))


def _as_row(value: Any) -> Row:
    return value if isinstance(value, dict) else {"text": value}


def _parse_lines(lines: Iterable[str], file: str) -> Iterator[Any]:
    """Yield the JSON value on each line that is not blank."""
    # Files that were joined with `cat` have a byte order mark at each seam.
    lines = (line.lstrip(_BYTE_ORDER_MARK) for line in lines)
    for number, line in enumerate(limit_blanks(lines, file, str.strip), 1):
        if line.strip():
            yield _parse(line.rstrip(), file, number)


def _parse(text: str, file: str, line_number: int) -> Any:
    """Parse the JSON value that starts at a given line of a file, and place any error in it."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise nesting_error(f"{file}: the value that starts at line {line_number}") from None
    except json.JSONDecodeError as error:
        place = f"at line {line_number + error.lineno - 1}, column {error.colno}"
        raise _invalid_json_error(file, place, error) from None


def _path_to_rows(opening: str) -> list[str] | None:
    """Return ijson's path to the rows, given a document's `opening`, or None if they can't stream.

    The rows can stream if the document is a list, or an object such as `{"version": 1, "data":
    [{...}]}`, in which only plain values come before a list of objects.
    """
    from ijson import JSONError
    from ijson.backends.python import basic_parse

    if opening.lstrip().startswith("["):
        return ["item"]

    # A document that is not standard JSON is left to the `json` module, which accepts more.
    with suppress(JSONError, ValueError), closing(basic_parse(opening.encode())) as events:
        first_event, _ = next(events)
        if first_event != "start_map":
            return None
        for event, key in events:
            if event != "map_key" or normal_name(key) in _KEYS_OF_A_ROW:
                return None
            value_event, _ = next(events)
            if value_event == "start_map":
                return None
            if value_event == "start_array":
                item_event, _ = next(events)
                return [key, "item"] if item_event == "start_map" else None
    return None


def _stream_events(
    opening: str, rest: IO[str], list_depth: int, file: str
) -> Iterator[tuple[str, Any]]:
    """Yield ijson's events for a document, and refuse a row that is too long or too deep.

    `list_depth` is the number of containers around a row. The chunks are pushed to the parser,
    because a parser that reads for itself can't be stopped inside one endless string.
    """
    # ijson's C backend would turn half of a surrogate pair into "?" without an error.
    from ijson import JSONError, sendable_list
    from ijson.backends.python import basic_parse_coro

    events = sendable_list()
    parser = basic_parse_coro(events)
    depth = 0
    row_length = 0
    chunk = opening
    try:
        while chunk:
            row_length += len(chunk)
            if row_length > MAX_VALUE_CHARACTERS:
                raise _too_large_error(file)
            parser.send(chunk.encode())

            for event, value in events:
                if event.startswith("start_"):
                    depth += 1
                elif event.startswith("end_"):
                    depth -= 1
                if depth > list_depth + 1 + MAX_DEPTH:
                    raise nesting_error(f"{file}: a row")
                if depth <= list_depth:
                    row_length = 0
                yield event, value
            events.clear()
            chunk = rest.read(CHUNK_CHARACTERS)
        parser.close()
    except (JSONError, json.JSONDecodeError) as error:
        raise _invalid_json_error(file, "in its list of rows", error) from None
    finally:
        with suppress(JSONError):  # Once enough rows are taken, the parser is left inside a value.
            parser.close()


def _unwrap_rows(document: Any) -> list[Any]:
    """Return the rows of `[...]`, `{"data": [{...}]}` or `{"text": [...]}`.

    Any other document is a single row.
    """
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]

    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    scalars = by_normal_name({key: value for key, value in document.items() if key not in lists})
    is_chat = any(is_message(items[0]) for items in lists.values())
    has_text = any(name in scalars for name in TEXT_COLUMNS)
    if is_chat or has_text or exchange_columns(scalars):
        return [document]

    tables = [items for items in lists.values() if isinstance(items[0], dict)]
    if len(tables) == 1:
        return tables[0]

    # What is left may be a table by columns. Lists of numbers alone are one row's token ids.
    has_rows = any(isinstance(item, str | list) for item in chain.from_iterable(lists.values()))
    lengths = {len(items) for items in lists.values()}
    if has_rows and not tables and len(lengths) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]


def _invalid_json_error(file: str, place: str, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        nearby = error.doc[max(error.pos - 10, 0) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}, near {nearby!r}"
    else:
        cause = first_line(error)[:100]
    return UserError(
        f"{file} is not valid JSON {place} ({cause}). Save one whole row a line as .jsonl, or one "
        "list of rows as .json. JSON takes double quotes and null, and has no comments, trailing "
        "commas or Markdown code fences."
    )


def _too_large_error(file: str) -> UserError:
    return UserError(
        f"{file} holds a JSON value that is too large to parse at once (over "
        f"{MAX_VALUE_CHARACTERS:,} characters). Save it as .jsonl, with one object a line."
    )
