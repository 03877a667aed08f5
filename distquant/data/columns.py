"""Which column of a table holds the text."""

import logging
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from distquant.errors import UserError

logger = logging.getLogger(__name__)

Row = dict[str, Any]

TEXT_COLUMNS = ("text", "article", "content", "document", "body", "sentence")
_ROWS_SEEN = 32  # to choose the column


def plain_name(name: str) -> str:
    return name.strip().casefold()


def column_texts(rows: Iterator[Row], wanted: str | None, source: str) -> Iterator[str]:
    """The text of each row. A null or absent value is a blank row."""
    first = list(islice(rows, _ROWS_SEEN))
    if not first:
        return
    columns = {name: [row.get(name) for row in first] for row in first for name in row}
    column = _named(columns, wanted, source) if wanted else _likeliest(columns, source)
    # A number among texts is a text that lost its quotes; a column of numbers is a mistake.
    has_text = any(isinstance(value, str) for value in columns[column])
    warned = False
    for number, row in enumerate(chain(first, rows), 1):
        if column not in row and row and not warned:
            logger.warning(f"{source}: row {number} has no `{column}`. Such rows count as blank.")
            warned = True
        value = row.get(column)
        if has_text and type(value) in (int, Decimal):
            value = str(value)
        yield _text(value, f"{source}: `{column}` in row {number}")


def _named(columns: dict[str, list[Any]], wanted: str, source: str) -> str:
    if wanted in columns:
        return wanted
    matches = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) == 1:
        return matches[0]
    problem = "several columns like" if matches else "no column"
    raise UserError(f"{source} has {problem} `{wanted}`. {_choose_from(columns)}")


def _likeliest(columns: dict[str, list[Any]], source: str) -> str:
    for known in TEXT_COLUMNS:
        if known in map(plain_name, columns):
            return _named(columns, known, source)
    if len(columns) == 1:
        return next(iter(columns))
    # Beside chat messages or token ids, the only string is a label and not the text.
    lists = [name for name, values in columns.items() if any(type(v) is list for v in values)]
    worded = [name for name, values in columns.items() if _holds_words(name, values)]
    if len(worded) == 1 and not lists:
        return worded[0]
    note = f" `{lists[0]}` holds lists; chat messages and token ids are not read." if lists else ""
    raise UserError(
        f"Can't tell which column of {source} is the text.{note} {_choose_from(columns)}"
    )


def _holds_words(name: str, values: list[Any]) -> bool:
    if plain_name(name) == "id" or plain_name(name).endswith("_id"):
        return False
    return any(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)


def _choose_from(columns: dict[str, list[Any]]) -> str:
    names = ", ".join(f"`{name}`" for name in islice(columns, 40)) or "none"
    return f"Pass --column with one of its columns: {names}."


def _text(value: Any, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(
            f"{where} holds {_kind(value)}, not text. "
            "Pass --column with a text column, or save each row as one string."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{where} holds half of a Unicode surrogate pair. Repair or remove that row."
        ) from None
    return value


def _kind(value: Any) -> str:
    if isinstance(value, list):
        first = type(value[0]) if value else None
        return "chat messages" if first is dict else "token ids" if first is int else "a list"
    if type(value) in (int, float, Decimal):
        return "a number"
    return "an object" if isinstance(value, dict) else f"a {type(value).__name__} value"
