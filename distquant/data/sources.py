"""Whether `--data` names a file or a hub data set, and the rows of text that it holds."""

import hashlib
import json
import os
import re
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from distquant.config import DataOptions
from distquant.data import files, hub
from distquant.data.columns import column_texts

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Texts(str):
    """Rows that a Python program holds, under a name that stands wherever `--data` would."""

    rows: Iterable[Any]

    @classmethod
    def of(cls, rows: Iterable[Any]) -> "Texts":
        rows = list(rows) if iter(rows) is rows else rows  # it may be read more than once
        opening = json.dumps(list(islice(rows, 100)), default=str)
        texts = cls(f"<rows {hashlib.sha256(opening.encode()).hexdigest()[:8]} from Python>")
        texts.rows = rows
        return texts

    def __deepcopy__(self, _: object) -> str:
        return str(self)  # so that `asdict` stores just the name


def is_local(data: str) -> bool:
    """Whether `data` names a local file, there or not, rather than a hub data set."""
    if isinstance(data, Texts):
        return False
    if hub.short_name(data) or data.startswith(hub.PREFIX):
        return False
    suffix = Path(data).suffix.lower()
    looks_like_file = suffix in files.FORMATS or suffix in files.COMPRESSIONS
    return looks_like_file or not _HUB_ID.fullmatch(data) or os.path.lexists(data)


def texts(options: DataOptions, *, evaluating: bool) -> Generator[str, None, None]:
    """Every row's text, blank ones included, read as it is asked for. Close it when done."""
    column = options.column
    if isinstance(options.data, Texts):
        rows = (row if isinstance(row, dict) else {"text": row} for row in options.data.rows)
    elif is_local(options.data):
        rows = files.rows(options)
        if files.format_of(options.data) == "txt":
            column = None
    else:
        rows = hub.rows(options, evaluating=evaluating)
    with closing(rows):
        yield from column_texts(rows, column, options.data)
