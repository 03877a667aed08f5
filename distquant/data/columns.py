"""Which column of a table to read, and what each row holds there: text, a chat or token ids."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from distquant.data.exchanges import exchange_columns, exchange_messages
from distquant.data.limits import first_few
from distquant.errors import UserError

logger = logging.getLogger(__name__)

Row = dict[str, Any]

TEXT_COLUMNS = ("text", "article", "content", "document", "body", "sentence")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, "input_ids")
MAX_DEPTH = 100  # of lists and objects in a row
_ROWS_SEEN = 32  # The column is chosen from this many rows.
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*(\{|"|\]\s*$)""")


@dataclass(frozen=True)
class Chat:
    """A chat as its row holds it. The messages are checked only when they are rendered."""

    messages: list[Any]
    system: Any
    tools: Any
    where: str
    needs_template: bool = True  # A prompt and its reply make sense as plain text too.


@dataclass(frozen=True)
class TokenIds:
    ids: list[Any]
    mask: Any
    where: str


Content = str | Chat | TokenIds


def plain_name(name: object) -> str:
    return str(name).strip().casefold()


def by_plain_name(row: Mapping[Any, Any]) -> Row:
    return {plain_name(name): value for name, value in row.items()}


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & by_plain_name(value).keys())


def is_blank(content: Content) -> bool:
    return isinstance(content, str) and not content.strip()


def too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested over {MAX_DEPTH} deep. Flatten or remove that row.")


def parsed(value: Any, where: str) -> Any:
    """`value` parsed, if it is a string of JSON. Any other value stays as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except RecursionError:
        raise too_deep(where.rstrip(",")) from None
    except ValueError:
        return value


def as_list(value: Any, where: str) -> list[Any]:
    """`value` as a list. It may be an array, or a table's cell that holds a list as JSON."""
    if isinstance(value := parsed(value, where), str):
        raise UserError(
            f"{where} is a string, and not a list in JSON. Save the rows as .jsonl or .parquet."
        )
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise UserError(f"{where} holds {_kind(value)}, not a list. Repair or remove that row.")
    return list(value)


def checked_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{where} holds half of a Unicode surrogate pair. Repair or remove that row."
        ) from None
    return text


def column_contents(rows: Iterator[Row], wanted: str | None, source: str) -> Iterator[Content]:
    """What each row holds. A null or absent value is a blank row."""
    try:
        first = first_few(rows, _ROWS_SEEN, lambda row: len(repr(row)))
    except RecursionError:
        raise too_deep(f"{source}: a row") from None
    if not first:
        return
    columns = {name: [row.get(name) for row in first] for row in first for name in row}
    pair = next(filter(None, (exchange_columns(by_plain_name(row)) for row in first)), None)
    column = _named(columns, wanted, source) if wanted else _likeliest(columns, pair, source)
    # One file may hold rows of several kinds.
    others = () if wanted else ("text", *CHAT_COLUMNS, "input_ids")
    # A number in a column of text has lost its quotes, but a column of numbers is the wrong column.
    has_text = column is not None and any(isinstance(value, str) for value in columns[column])
    warned = False
    for number, row in enumerate(chain(first, rows), 1):
        cells, name = by_plain_name(row), plain_name(column)
        value = row.get(column, cells.get(name)) if column is not None else None
        if value is None:
            filled = ((other, cells[other]) for other in others if cells.get(other) is not None)
            name, value = next(filled, (name, None))
        if value is None and not wanted and (names := exchange_columns(cells)):
            messages, where = exchange_messages(cells, *names), f"{source}: row {number}"
            system = cells.get("system") or cells.get("system_prompt")
            yield Chat(messages, system, cells.get("tools"), where, needs_template=False)
            continue
        if name not in cells and row and not warned:
            lack = f"`{column}`" if column else "prompt with a reply"
            logger.warning(f"{source}: row {number} has no {lack}. Such rows count as blank.")
            warned = True
        if has_text and type(value) in (int, Decimal):
            value = str(value)
        yield _content(value, name, cells, f"{source}: `{name}` in row {number}")


def _content(value: Any, name: str, cells: Row, where: str) -> Content:
    if value is None or (isinstance(value, str) and not value.strip()):
        return value or ""
    if isinstance(value, str):
        if name != "input_ids" and not (name in CHAT_COLUMNS and _LIST_OF_MESSAGES.match(value)):
            return checked_text(value, where)
    elif not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        raise _unreadable(value, where)
    items = as_list(value, where)
    if not items:
        return ""
    if name in CHAT_COLUMNS or isinstance(items[0], Mapping):
        return Chat(items, cells.get("system"), cells.get("tools"), where)
    if name == "input_ids" or type(items[0]) is int:
        return TokenIds(items, cells.get("attention_mask"), where)
    raise _unreadable(items, where)


def _named(columns: dict[str, list[Any]], wanted: str, source: str) -> str:
    if wanted in columns:
        return wanted
    matches = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) == 1:
        return matches[0]
    problem = "several columns like" if matches else "no column"
    raise UserError(f"{source} has {problem} `{wanted}`. {_choose_from(columns)}")


def _likeliest(
    columns: dict[str, list[Any]], pair: tuple[str, str] | None, source: str
) -> str | None:
    """None if the rows are to be read as a prompt and a reply, which `pair` names."""
    for known in KNOWN_COLUMNS:
        if known in map(plain_name, columns):
            return _named(columns, known, source)
    if len(columns) == 1 and not _is_id(only := next(iter(columns))):
        return only
    lists = {
        name: [value for value in values if isinstance(value, list)]
        for name, values in columns.items()
    }
    chats = [name for name, values in lists.items() if any(v and is_message(v[0]) for v in values)]
    if pair and (len(chats) != 1 or plain_name(chats[0]) in (*pair, "history")):
        return None
    if len(chats) == 1:
        return chats[0]
    # If any column holds lists, the only column of words may be a label and not the text.
    worded = [name for name, values in columns.items() if _holds_words(name, values)]
    if len(worded) == 1 and not any(lists.values()):
        return worded[0]
    raise UserError(f"Can't tell which column of {source} to read. {_choose_from(columns)}")


def _is_id(name: str) -> bool:
    return plain_name(name) == "id" or plain_name(name).endswith("_id")


def _holds_words(name: str, values: list[Any]) -> bool:
    if _is_id(name):
        return False
    return any(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)


def _choose_from(columns: dict[str, list[Any]]) -> str:
    names = ", ".join(f"`{name}`" for name in islice(columns, 40)) or "none"
    return f"Pass --column with one of its columns: {names}."


def _unreadable(value: Any, where: str) -> UserError:
    return UserError(
        f"{where} holds {_kind(value)}, not text, chat messages or token ids. "
        "Pass another --column, or save each row as one of those."
    )


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return "a list of strings" if isinstance(value[0], str) else "a list"
    if type(value) in (int, float, Decimal):
        return "a number"
    return "an object" if isinstance(value, dict) else f"a {type(value).__name__} value"
