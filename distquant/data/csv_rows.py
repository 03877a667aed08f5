"""Read a CSV file as spreadsheets save it: with any usual separator, and titles above the header.

The `csv` module does the parsing. This module finds the header and the separator, since
`csv.Sniffer` fails on a title and on a file of one column. pyarrow's reader is not used because it
takes the rest of the file as one cell after an unclosed quote, and can't skip a space before one.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from distquant.data.columns import KNOWN_COLUMNS, Row, normal_name
from distquant.data.limits import limit_blanks, look_ahead
from distquant.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a file of one column, every comma is part of the text.
_FENCES = ("```", "~~~")  # These lie around a table that was copied from Markdown.
_LINES_SEEN = 100  # The header must be within this many lines.
_MAX_CELL_CHARACTERS = 50_000_000  # The csv module's default is too small for a long article.
_UP_TO_THREE_WORDS = re.compile(r"[^\W\d][\w.()/-]*( [\w.()/-]+){0,2}")


class _Rank(NamedTuple):
    """How likely a row is to be the header. Ranks compare field by field, and the greatest wins."""

    names_the_text_column: bool
    heads_a_table: bool
    earliness: int
    width: int


@dataclass(frozen=True)
class _Header:
    """A row that could be the header, if the file has this separator."""

    separator: str
    names: list[str]
    last_line: int  # Lines count from 1.
    width: int  # This counts the unnamed cells at the row's end too.
    rank: _Rank


def csv_rows(lines: Iterator[str], column: str | None, file: str) -> Iterator[Row]:
    """Yield the rows below a CSV file's header, with every cell as text.

    `column` is the column that the user named, if any, which helps to find the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    opening = look_ahead(lines, _LINES_SEEN, len)
    if not any(map(_has_text, opening)):
        later_lines = limit_blanks(lines, file, _has_text)
        if not any(map(_has_text, later_lines)):
            return

    header = _find_header(opening, column, file)
    header_line = opening[header.last_line - 1]
    title_lines = opening[: header.last_line - 1]
    is_fenced = any(line.lstrip().startswith(_FENCES) for line in title_lines)
    reader = csv.reader(
        chain(opening[header.last_line :], lines),
        delimiter=header.separator,
        skipinitialspace=f"{header.separator} " in header_line,
        strict=True,
    )

    line_number = header.last_line + 1
    try:
        for cells in limit_blanks(reader, file, _filled_cells):
            if is_fenced and len(cells) == 1 and cells[0].strip() in _FENCES:
                return
            # An empty line or a line of separators is not a row, but "" in a single column is.
            if _filled_cells(cells) or (len(header.names) == 1 and cells == [""]):
                _check_width(cells, header, f"{file}: line {line_number}")
                yield dict(zip(header.names, cells, strict=False))
            line_number = header.last_line + reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{file}: a quoted cell in the row at line {line_number} does not end where it should. "
            'Put the whole cell in double quotes, and write each quote inside it as "".'
        ) from None


def _check_width(cells: list[str], header: _Header, where: str) -> None:
    """Refuse a row whose cells don't match the header, since an unquoted separator cuts text."""
    named = len(header.names)
    if named <= len(cells) <= header.width and not _filled_cells(cells[named:]):
        return
    raise UserError(
        f"{where} has {len(cells)} cells, but the header in line {header.last_line} names {named}. "
        "Give each row one cell a column, with double quotes around text that holds "
        f"{header.separator!r} or line breaks."
    )


def _has_text(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + " \n"))


def _filled_cells(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _find_header(opening: list[str], column: str | None, file: str) -> _Header:
    """Return the likeliest header in a file's opening lines, trying every separator."""
    candidates: list[_Header] = []
    for separator in _SEPARATORS:
        candidates += _possible_headers(opening, separator, column)
    if not candidates:
        raise UserError(
            f"{file} has no header row in its first {_LINES_SEEN} lines. Add one that names the "
            "text column `text`, pass --column, or rename it .txt to take each line as a row."
        )
    header = max(candidates, key=lambda candidate: candidate.rank)

    for name in header.names:
        may_be_read = not column or normal_name(column) == normal_name(name)
        if name and may_be_read and header.names.count(name) > 1:
            raise UserError(f"{file} has two columns named `{name}`. Rename one of them.")
    return header


def _possible_headers(opening: list[str], separator: str, column: str | None) -> Iterator[_Header]:
    """Yield each of the opening rows whose cells look like names, when split at `separator`."""
    text_columns = {normal_name(column)} if column else set(KNOWN_COLUMNS)
    reader = csv.reader(opening, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, cells) for cells in reader if _filled_cells(cells)]

    for index, (line_number, cells) in enumerate(rows):
        filled = _filled_cells(cells)
        names_the_text_column = any(normal_name(cell) in text_columns for cell in filled)
        all_identifiers = all(cell.isidentifier() for cell in filled)
        all_short_phrases = len(filled) > 1 and all(map(_UP_TO_THREE_WORDS.fullmatch, filled))
        if not (names_the_text_column or all_identifiers or all_short_phrases):
            continue

        names = [cell.strip() for cell in cells]
        while not names[-1]:
            names.pop()
        widths_below = [len(row) for _, row in rows[index + 1 :]]
        fitting_rows = sum(len(names) <= width <= len(cells) for width in widths_below)
        heads_a_table = len(filled) > 1 and fitting_rows > len(widths_below) / 2
        yield _Header(
            separator=separator if len(cells) > 1 else _NO_SEPARATOR,
            names=names,
            last_line=line_number,
            width=len(cells),
            rank=_Rank(names_the_text_column, heads_a_table, -line_number, len(cells)),
        )

        # The first name may be blank, as it is above the index that pandas writes.
        all_named = all(names[1:])
        if heads_a_table and all_identifiers and all_named and not column:
            return  # The rows below are data, even where a cell says "text".
