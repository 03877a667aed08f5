"""Whether `--data` names a file or a hub data set, and the rows of text that it holds."""

import os
import re
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from distquant.config import DataOptions
from distquant.data import files, hub
from distquant.data.columns import column_texts

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_local(data: str) -> bool:
    """Whether `data` names a local file, there or not, rather than a hub data set."""
    if hub.short_name(data) or data.startswith(hub.PREFIX):
        return False
    suffix = Path(data).suffix.lower()
    looks_like_file = suffix in files.FORMATS or suffix in files.COMPRESSIONS
    return looks_like_file or not _HUB_ID.fullmatch(data) or os.path.lexists(data)


def texts(options: DataOptions, *, evaluating: bool) -> Generator[str, None, None]:
    """Every row's text, blank ones included, read as it is asked for. Close it when done."""
    column = options.column
    if is_local(options.data):
        rows = files.rows(options)
        if files.format_of(options.data) == "txt":
            column = None
    else:
        rows = hub.rows(options, evaluating=evaluating)
    with closing(rows):
        yield from column_texts(rows, column, options.data)
