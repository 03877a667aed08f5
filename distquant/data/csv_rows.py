"""Rows of a CSV file as spreadsheets save it: any usual separator, and titles above the header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from distquant.data.columns import KNOWN_COLUMNS, Row, plain_name
from distquant.data.limits import few_blanks, first_few
from distquant.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a file of one column, every comma is part of the text.
_FENCES = ("```", "~~~")  # These lie around a table that was copied from Markdown.
_LINES_SEEN = 100  # The header must be within this many lines.
_MAX_CELL = 50_000_000  # characters; the csv module's default is too small for a long article
_NAME = re.compile(r"[^\W\d][\w.()/-]*( [\w.()/-]+){0,2}")


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    line: int  # the header's last line, counted from 1
    width: int  # in cells, with any unnamed ones at the end


def csv_rows(lines: Iterator[str], column: str | None, file: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    head = first_few(lines, _LINES_SEEN, len)
    if not _has_cells("".join(head)) and not any(
        map(_has_cells, few_blanks(lines, file, _has_cells))
    ):
        return
    header = _find_header(head, column, file)
    names = header.names
    reader = csv.reader(
        chain(head[header.line :], lines),
        delimiter=header.separator,
        skipinitialspace=f"{header.separator} " in head[header.line - 1],
        strict=True,
    )
    line = header.line + 1
    fenced = any(above.lstrip().startswith(_FENCES) for above in head[: header.line - 1])
    try:
        for cells in few_blanks(reader, file, _filled):
            if fenced and len(cells) == 1 and cells[0].strip() in _FENCES:
                return
            # An empty line or a run of separators is not a row, but "" in a single column is.
            if _filled(cells) or (len(names) == 1 and cells == [""]):
                if not len(names) <= len(cells) <= header.width or _filled(cells[len(names) :]):
                    raise UserError(
                        f"{file}: line {line} has {len(cells)} cells, but the header in line "
                        f"{header.line} names {len(names)}. Give each row one cell a column, with "
                        f"double quotes around text that holds {header.separator!r} or line breaks."
                    )
                yield dict(zip(names, cells, strict=False))
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise UserError(
            f"{file}: a quoted cell in the row at line {line} does not end where it should. Put "
            'the whole cell in double quotes, and write each quote inside it as "".'
        ) from None


def _has_cells(text: str) -> bool:
    return bool(text.strip(_SEPARATORS + " \n"))


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _find_header(head: list[str], column: str | None, file: str) -> _Header:
    candidates = [each for mark in _SEPARATORS for each in _candidates(head, mark, column)]
    if not candidates:
        raise UserError(
            f"{file} has no header row in its first {_LINES_SEEN} lines. Add one that names the "
            "text column `text`, pass --column, or rename it .txt to take each line as a row."
        )
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    for name in filter(None, header.names):
        if header.names.count(name) > 1 and (not column or plain_name(column) == plain_name(name)):
            raise UserError(f"{file} has two columns named `{name}`. Rename one of them.")
    return header


def _candidates(
    head: list[str], separator: str, column: str | None
) -> Iterator[tuple[tuple[int, ...], _Header]]:
    """Rows that could be the header, each with its rank.

    A row that names the text column ranks highest, then one that heads a table, then the earliest.
    """
    wanted = {plain_name(column)} if column else set(KNOWN_COLUMNS)
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, cells) for cells in reader if _filled(cells)]
    for index, (line, cells) in enumerate(rows):
        filled = _filled(cells)
        names_text = any(plain_name(cell) in wanted for cell in filled)
        one_word_each = all(cell.isidentifier() for cell in filled)
        like_names = len(filled) > 1 and all(map(_NAME.fullmatch, filled))
        if not (names_text or one_word_each or like_names):
            continue
        below = [len(row) for _, row in rows[index + 1 :]]
        names = [cell.strip() for cell in cells]
        while not names[-1]:
            names.pop()
        fitting = sum(len(names) <= width <= len(cells) for width in below)
        is_table = len(filled) > 1 and 2 * fitting > len(below)
        header = _Header(separator if len(cells) > 1 else _NO_SEPARATOR, names, line, len(cells))
        yield (names_text, is_table, -line, len(cells)), header
        if is_table and one_word_each and all(names[1:]) and not column:
            return  # The rows below are data, even where a cell says "text".
