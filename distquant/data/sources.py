"""Whether a source is local, on the hub or in hand, and the rows that it holds."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from distquant.config import SOURCE_KEYS, DataSource, source_keys
from distquant.data import files, hub
from distquant.data.columns import Content, Row, column_contents
from distquant.data.folders import data_files
from distquant.errors import UserError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Texts(str):
    """Rows that a Python program holds, under a name that stands wherever `--data` would."""

    rows: Iterable[Any]

    @classmethod
    def of(cls, rows: Any) -> "Texts":
        # A mapping or a data frame would yield the names of its splits or columns.
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping) or hasattr(rows, "iterrows"):
            raise UserError(
                f"`data` can't be a {type(rows).__name__}. Pass rows, such as one split or one "
                "column, or sources such as [{'data': 'a.jsonl', 'weight': 3}, 'wikitext']."
            )
        rows = _Replayed(rows) if isinstance(rows, Iterator) else rows
        opening = json.dumps(list(islice(rows, 100)), default=str)
        texts = cls(f"<rows {hashlib.sha256(opening.encode()).hexdigest()[:8]} from Python>")
        texts.rows = rows
        return texts

    def __deepcopy__(self, _: object) -> str:
        return str(self)  # so that `asdict` stores just the name


class _Replayed:
    """An iterator that can be read again from its start. It may be endless."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self._rest, self._seen = rows, list[Any]()

    def __iter__(self) -> Iterator[Any]:
        yield from self._seen[:]
        for row in self._rest:
            self._seen.append(row)
            yield row


def names_a_source(value: Any) -> bool:
    """Whether an item of a Python list says where rows are, rather than being a row."""
    if isinstance(value, Mapping):
        return "data" in value and value.keys() <= set(SOURCE_KEYS)
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    name = source_keys(value)["data"]
    like_a_path = re.fullmatch("[!-~]+", name) and ("/" in name or files.format_of(name))
    return bool(name != value or like_a_path or hub.short_name(name) or os.path.lexists(name))


def is_local(data: str) -> bool:
    """Whether `data` names a local file or folder, there or not, rather than a hub data set."""
    if isinstance(data, Texts):
        return False
    if hub.short_name(data) or data.startswith(hub.PREFIX):
        return False
    suffix = Path(data).suffix.lower()
    looks_like_file = suffix in files.FORMATS or suffix in files.COMPRESSIONS
    return looks_like_file or not _HUB_ID.fullmatch(data) or os.path.lexists(data)


def is_on_the_hub(data: str) -> bool:
    return not (is_local(data) or isinstance(data, Texts))


def local_files(source: DataSource, *, evaluating: bool) -> list[str]:
    """The source's files. There are none if it is not local."""
    if not is_local(source.data):
        return []
    found = data_files(source.data, source.split, evaluating=evaluating)
    unused = {"--data-config": source.data_config, "--column": is_plain(found) and source.column}
    for flag in filter(unused.get, unused):
        logger.warning(f"{flag} has no effect on {source.data}.")
    return found


def is_plain(paths: list[str]) -> bool:
    return set(map(files.format_of, paths)) == {"txt"}


def contents(
    source: DataSource, paths: Iterable[str], cache_dir: str | None, *, evaluating: bool
) -> Generator[Content, None, None]:
    """Every row, blank ones included, read as it is asked for. Close it when done."""
    if isinstance(source.data, Texts):
        held = source.data.rows
        rows = (dict(row) if isinstance(row, Mapping) else {"text": row} for row in held)
        yield from _column(rows, source.column, source.data)
    elif is_on_the_hub(source.data):
        rows = hub.rows(source, cache_dir, evaluating=evaluating)
        yield from _column(rows, source.column, source.data)
    for file in paths:
        column = None if is_plain([file]) else source.column
        yield from _column(files.rows(file, column), column, file)


def characters(paths: list[str]) -> Generator[str, None, None]:
    """Text files as they are, with an empty line between them."""
    for number, file in enumerate(paths):
        if number:
            yield "\n\n"
        yield from files.characters(file)


def _column(rows: Generator[Row, None, None], column: str | None, name: str) -> Iterator[Content]:
    with closing(rows):
        yield from column_contents(rows, column, name)
