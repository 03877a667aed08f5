"""Choose a table's column, and read what each row holds there: text, a chat or token ids.

Throughout, `where` names a row for error messages, as in "rows.jsonl: `text` in row 3".
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from distquant.data.exchanges import exchange_columns, exchange_messages
from distquant.data.limits import look_ahead
from distquant.errors import UserError

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Columns = dict[str, list[Any]]  # Each column's values in the first few rows.

TEXT_COLUMNS = ("text", "article", "content", "document", "body", "sentence")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
KNOWN_COLUMNS = (*TEXT_COLUMNS, *CHAT_COLUMNS, "input_ids")
# One file may hold rows of several kinds, so a row that lacks the chosen column may use these.
_FALLBACK_COLUMNS = ("text", *CHAT_COLUMNS, "input_ids")

MAX_DEPTH = 100  # Lists and objects in a row may nest this deep.
_ROWS_SEEN = 32  # The column is chosen from this many rows.
_COLUMNS_LISTED = 40
_STARTS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*(\{|"|\]\s*$)""")


# The shuffle's buffer counts a row by its pickled size. Moving or renaming these two classes, or
# their fields, would therefore change which of a source's long rows a seed draws.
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
    """A row that is tokenized already, with its attention mask if it has one."""

    ids: list[Any]
    mask: Any
    where: str


Content = str | Chat | TokenIds


def normal_name(name: object) -> str:
    """Return a column's name in the form that names are compared in: trimmed and in lower case."""
    return str(name).strip().casefold()


def by_normal_name(row: Mapping[Any, Any]) -> Row:
    """Return a copy of a row whose keys are trimmed and in lower case."""
    return {normal_name(name): value for name, value in row.items()}


def is_message(value: Any) -> bool:
    """Return whether a value is a chat's message, which is a mapping that names a role."""
    if not isinstance(value, Mapping):
        return False
    keys = by_normal_name(value)
    return "role" in keys or "from" in keys


def is_blank(content: Content) -> bool:
    """Return whether a row's content is text with nothing but white space."""
    return isinstance(content, str) and not content.strip()


def nesting_error(where: str) -> UserError:
    """Return the error for a row whose lists and objects are nested too deeply."""
    return UserError(f"{where} is nested over {MAX_DEPTH} deep. Flatten or remove that row.")


def parse_if_json(value: Any, where: str) -> Any:
    """Parse a string that holds JSON. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except RecursionError:
        raise nesting_error(where.rstrip(",")) from None
    except ValueError:
        return value


def as_list(value: Any, where: str) -> list[Any]:
    """Convert an array, a tuple or a string of JSON to a list, and refuse anything else."""
    value = parse_if_json(value, where)
    if isinstance(value, str):
        raise UserError(
            f"{where} is a string, and not a list in JSON. Save the rows as .jsonl or .parquet."
        )
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise UserError(
            f"{where} holds {_describe_type(value)}, not a list. Repair or remove that row."
        )
    return list(value)


def check_encodable(text: str, where: str) -> None:
    """Refuse text that has no UTF-8 form, which JSON's escapes can give and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{where} holds half of a Unicode surrogate pair. Repair or remove that row."
        ) from None


def column_contents(rows: Iterator[Row], asked: str | None, source: str) -> Iterator[Content]:
    """Yield each row's text, chat or token ids. A null or absent value gives a blank row.

    `asked` is the column that the user named. Without it, the first rows decide the column.
    """
    try:
        first_rows = look_ahead(rows, _ROWS_SEEN, lambda row: len(repr(row)))
    except RecursionError:
        raise nesting_error(f"{source}: a row") from None
    if not first_rows:
        return

    names = dict.fromkeys(chain.from_iterable(first_rows))
    columns = {name: [row.get(name) for row in first_rows] for name in names}
    if asked:
        column: str | None = _find_column(columns, asked, source)
    else:
        column = _guess_column(columns, _first_exchange(first_rows), source)
    fallbacks = () if asked else _FALLBACK_COLUMNS
    # A number in a column of text has lost its quotes, but a column of numbers is the wrong column.
    holds_text = column is not None and any(isinstance(value, str) for value in columns[column])

    has_warned = False
    for number, row in enumerate(chain(first_rows, rows), 1):
        cells = by_normal_name(row)
        name, value = _pick_cell(row, cells, column, fallbacks)

        if value is None and not asked:
            chat = _exchange_as_chat(cells, f"{source}: row {number}")
            if chat:
                yield chat
                continue
        if row and name not in cells and not has_warned:
            missing = f"`{column}`" if column else "prompt with a reply"
            logger.warning(f"{source}: row {number} has no {missing}. Such rows count as blank.")
            has_warned = True

        if holds_text and type(value) in (int, Decimal):
            value = str(value)
        yield _cell_content(value, name, cells, f"{source}: `{name}` in row {number}")


def _pick_cell(
    row: Row, cells: Row, column: str | None, fallbacks: tuple[str, ...]
) -> tuple[str, Any]:
    """Return the name and value of the row's cell in `column`, or else in a fallback column.

    `cells` is the same row by normal names. The value is None if all of those cells are null.
    """
    name = normal_name(column)
    if column is not None:
        value = row.get(column, cells.get(name))
        if value is not None:
            return name, value
    for fallback in fallbacks:
        if cells.get(fallback) is not None:
            return fallback, cells[fallback]
    return name, None


def _exchange_as_chat(cells: Row, where: str) -> Chat | None:
    """Return a row's prompt and reply as a chat, or None if it lacks either."""
    exchange = exchange_columns(cells)
    if not exchange:
        return None
    messages = exchange_messages(cells, *exchange)
    system = cells.get("system") or cells.get("system_prompt")
    return Chat(messages, system, cells.get("tools"), where, needs_template=False)


def _cell_content(value: Any, name: str, cells: Row, where: str) -> Content:
    """Interpret the value in the column `name` as text, a chat or token ids."""
    if value is None:
        return ""
    if isinstance(value, str):
        # A CSV cell holds a chat or a list of token ids as JSON.
        is_chat = name in CHAT_COLUMNS and _STARTS_LIKE_A_CHAT.match(value)
        holds_a_list = value.strip() and (is_chat or name == "input_ids")
        if not holds_a_list:
            check_encodable(value, where)
            return value
    elif not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        raise _wrong_type_error(value, where)

    items = as_list(value, where)
    if not items:
        return ""
    if name in CHAT_COLUMNS or isinstance(items[0], Mapping):
        return Chat(items, cells.get("system"), cells.get("tools"), where)
    if name == "input_ids" or type(items[0]) is int:
        return TokenIds(items, cells.get("attention_mask"), where)
    raise _wrong_type_error(items, where)


def _find_column(columns: Columns, asked: str, source: str) -> str:
    """Return the column named `asked`, or else the only one that differs in case or spaces."""
    if asked in columns:
        return asked
    matches = [name for name in columns if normal_name(name) == normal_name(asked)]
    if len(matches) == 1:
        return matches[0]
    problem = "several columns like" if matches else "no column"
    raise UserError(f"{source} has {problem} `{asked}`. {_column_advice(columns)}")


def _first_exchange(rows: list[Row]) -> tuple[str, str] | None:
    """Return the columns of the prompt and the reply, from the first row that has both."""
    for row in rows:
        exchange = exchange_columns(by_normal_name(row))
        if exchange:
            return exchange
    return None


def _guess_column(columns: Columns, exchange: tuple[str, str] | None, source: str) -> str | None:
    """Return the column to read when the user names none, or refuse if that is ambiguous.

    Return None if the rows are best read as the prompt and reply whose columns `exchange` names.
    """
    normal_names = {normal_name(name) for name in columns}
    for known in KNOWN_COLUMNS:
        if known in normal_names:
            return _find_column(columns, known, source)
    if len(columns) == 1:
        (only_column,) = columns
        if not _is_id(only_column):
            return only_column

    chat_columns = [name for name, values in columns.items() if any(map(_is_chat, values))]
    if len(chat_columns) == 1:
        is_part_of_exchange = exchange and normal_name(chat_columns[0]) in (*exchange, "history")
        return None if is_part_of_exchange else chat_columns[0]
    if exchange:
        return None

    # If any column holds lists, the only column of words may be a label and not the text.
    has_lists = any(isinstance(value, list) for value in chain.from_iterable(columns.values()))
    word_columns = [
        name for name, values in columns.items() if not _is_id(name) and any(map(_is_words, values))
    ]
    if len(word_columns) == 1 and not has_lists:
        return word_columns[0]
    raise UserError(f"Can't tell which column of {source} to read. {_column_advice(columns)}")


def _is_id(name: str) -> bool:
    return normal_name(name) == "id" or normal_name(name).endswith("_id")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_message(value[0])


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and any(character.isalpha() for character in value)


def _column_advice(columns: Columns) -> str:
    names = ", ".join(f"`{name}`" for name in islice(columns, _COLUMNS_LISTED))
    return f"Pass --column with one of its columns: {names or 'none'}."


def _wrong_type_error(value: Any, where: str) -> UserError:
    return UserError(
        f"{where} holds {_describe_type(value)}, not text, chat messages or token ids. "
        "Pass another --column, or save each row as one of those."
    )


def _describe_type(value: Any) -> str:
    """Name a value's type in JSON's terms, for an error message."""
    if isinstance(value, list):
        return "a list of strings" if isinstance(value[0], str) else "a list"
    if type(value) in (int, float, Decimal):
        return "a number"
    if isinstance(value, dict):
        return "an object"
    return f"a {type(value).__name__} value"
