"""The sources that the options name (local, on the hub or in a Python program), and their rows."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

from distquant.base import remote
from distquant.base.paths import is_url
from distquant.config import DataOptions, DataSource
from distquant.config.values import SOURCE_KEYS, source_keys
from distquant.data import files, hub
from distquant.data.columns import Content, column_contents, is_blank, plain_name
from distquant.data.folders import data_files, files_under, has_split
from distquant.data.limits import few_blanks
from distquant.errors import UserError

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
        rows = tee(rows)[0] if isinstance(rows, Iterator) else rows
        opening = json.dumps(list(islice(_from_the_start(rows), 100)), default=str)
        texts = cls(f"<rows {hashlib.sha256(opening.encode()).hexdigest()[:8]} from Python>")
        texts.rows = rows
        return texts

    def __deepcopy__(self, _: object) -> str:
        return str(self)  # `asdict` makes deep copies, and a run stores only the name.


def _from_the_start(rows: Iterable[Any]) -> Iterable[Any]:
    """A copy of a `tee` gives its rows again, even if the iterator behind it is endless."""
    return copy.copy(rows) if isinstance(rows, Iterator) else rows


def sources_of(options: DataOptions) -> list[DataSource]:
    listed = [DataSource(data=options.data)] if isinstance(options.data, str) else options.data
    return [
        replace(
            source,
            split=source.split or options.split,
            data_config=source.data_config or options.data_config,
            column=source.column or options.column,
        )
        for source in listed
    ]


def settings_of(options: DataOptions) -> dict[str, Any]:
    """The options that the tokens depend on, as JSON values and with absolute paths."""
    settings = asdict(options)
    del settings["cache_dir"]
    if isinstance(options.data, str):
        return settings | {"data": _absolute(options.data)}
    listed = (asdict(source) | {"data": _absolute(source.data)} for source in options.data)
    return settings | {"data": [{k: v for k, v in keys.items() if v} for keys in listed]}


def origins(options: DataOptions) -> tuple[Path, ...] | None:
    """The local files behind the rows, or None if some rows may be private and have no file.

    Such rows come from Python, or from a hub data set other than the public ones in `hub.NAMED`.
    """
    names = [source.data for source in sources_of(options) if not hub.short_name(source.data)]
    if not all(map(is_local, names)) or any(map(is_url, names)):
        return None
    return tuple(file for name in names for file in files_under(Path(name)))


def _absolute(data: str) -> str:
    # Path.resolve would raise on a link that loops, which gets its message when it is read.
    return os.path.realpath(data) if is_local(data) and not is_url(data) else str(data)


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
    """Whether `data` names a file or a folder, even a missing one, and no hub data set."""
    if (repo := hub.short_name(data)) and os.path.lexists(data):
        raise UserError(
            f"The data `{data}` is both a path here and a data set on the hub. Pass --data "
            f"./{data} for the first, or --data {hub.PREFIX}{repo} for the second."
        )
    if isinstance(data, Texts) or repo or data.startswith(hub.PREFIX):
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
    return data_files(_on_disk(source.data), source.split, evaluating=evaluating)


def _on_disk(data: str) -> str:
    return str(remote.fetched(data)) if is_url(data) else data


def refuse_unused(options: DataOptions) -> None:
    """Refuse a choice of rows that can't be made. In a mix, one source that takes it will do."""
    listed = [DataSource(data=options.data)] if isinstance(options.data, str) else options.data
    for key in ("split", "data_config", "column"):
        choices = [(getattr(options, key), listed), *((getattr(s, key), [s]) for s in listed)]
        for value, among in choices:
            if value and not any(_takes(source.data, key, value) for source in among):
                raise UserError(
                    f"--{key.replace('_', '-')} {value} can't be honoured, since {among[0].data} "
                    "has no such part. Leave it out to read all of the data."
                )


def check_sources(options: DataOptions) -> None:
    """As far as that takes no reading."""
    for source in sources_of(options):
        if not is_url(source.data):
            local_files(source, evaluating=False)
        elif not remote.Bucket(source.data).contents():
            raise UserError(f"There is nothing at {source.data}. Check the URL.")


def _takes(data: str, key: str, value: str) -> bool:
    if not is_local(data):
        return is_on_the_hub(data) or key == "column"
    if key == "column":
        plain = is_plain([str(file) for file in files_under(Path(_on_disk(data)))])
        return not plain or plain_name(value) == "text"
    return key == "split" and has_split(Path(_on_disk(data)), value)


def is_plain(paths: list[str]) -> bool:
    return set(map(files.format_of, paths)) == {"txt"}


def contents(
    source: DataSource, paths: Iterable[str], cache_dir: str | None, *, evaluating: bool
) -> Generator[Content, None, None]:
    """Every row, blank ones included, read as it is asked for. The caller closes the generator."""
    with closing(_contents(source, paths, cache_dir, evaluating)) as rows:
        yield from few_blanks(rows, source.data, lambda row: not is_blank(row))


def _contents(
    source: DataSource, paths: Iterable[str], cache_dir: str | None, evaluating: bool
) -> Generator[Content, None, None]:
    if isinstance(source.data, Texts):
        held = _from_the_start(source.data.rows)
        rows = (dict(row) if isinstance(row, Mapping) else {"text": row} for row in held)
        yield from column_contents(rows, source.column, source.data)
    elif is_on_the_hub(source.data):
        with closing(hub.rows(source, cache_dir, evaluating=evaluating)) as rows:
            yield from column_contents(rows, source.column, source.data)
    for file in paths:
        column = None if is_plain([file]) else source.column
        with closing(files.rows(file, column)) as rows:
            yield from column_contents(rows, column, file)


def characters(paths: list[str]) -> Generator[str, None, None]:
    """Text files as they are, with an empty line between them."""
    for number, file in enumerate(paths):
        if number:
            yield "\n\n"
        yield from few_blanks(files.characters(file), file, str.strip)
