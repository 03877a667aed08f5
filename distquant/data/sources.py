"""Find the sources that `--data` names, and read their rows.

A source is a local file or folder, a URL in object storage, a hub data set, or rows that a Python
program passed.
"""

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
from distquant.data.columns import Content, column_contents, is_blank, normal_name
from distquant.data.folders import accepts_split, all_data_files, data_files
from distquant.data.limits import limit_blanks
from distquant.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ASCII_WITHOUT_SPACES = re.compile("[!-~]+")
_ROWS_IN_DIGEST = 100


class Texts(str):
    """Rows that a Python program passed, under a name that can stand wherever a path would."""

    rows: Iterable[Any]

    @classmethod
    def of(cls, rows: Any) -> "Texts":
        """Wrap an iterable of rows, and name it by a digest of the first few."""
        # A mapping or a data frame would yield the names of its splits or columns.
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping) or hasattr(rows, "iterrows"):
            raise UserError(
                f"`data` can't be a {type(rows).__name__}. Pass rows, such as one split or one "
                "column, or sources such as [{'data': 'a.jsonl', 'weight': 3}, 'wikitext']."
            )
        if isinstance(rows, Iterator):
            (rows,) = tee(rows, 1)

        first_rows = list(islice(_restart_rows(rows), _ROWS_IN_DIGEST))
        digest = hashlib.sha256(json.dumps(first_rows, default=str).encode()).hexdigest()
        texts = cls(f"<rows {digest[:8]} from Python>")
        texts.rows = rows
        return texts

    def __deepcopy__(self, _: object) -> str:
        return str(self)  # `asdict` makes deep copies, and a run stores only the name.


def _restart_rows(rows: Iterable[Any]) -> Iterable[Any]:
    """Return the rows from their start. An iterator must be a `tee`, whose copies repeat it."""
    return copy.copy(rows) if isinstance(rows, Iterator) else rows


def _sources_as_given(options: DataOptions) -> Iterable[DataSource]:
    if isinstance(options.data, str):
        return [DataSource(data=options.data)]
    return options.data


def resolved_sources(options: DataOptions) -> list[DataSource]:
    """Return the sources, with the command's split, configuration and column as their defaults."""
    return [
        replace(
            source,
            split=source.split or options.split,
            data_config=source.data_config or options.data_config,
            column=source.column or options.column,
        )
        for source in _sources_as_given(options)
    ]


def token_settings(options: DataOptions) -> dict[str, Any]:
    """Return the options that the tokens depend on, as JSON values and with absolute paths."""
    settings = asdict(options)
    del settings["cache_dir"]
    if not settings.get("all_tokens"):  # Stored texts have keys that were made without this option.
        settings.pop("all_tokens", None)
    if isinstance(options.data, str):
        settings["data"] = absolute(options.data)
        return settings

    settings["data"] = []
    for source in options.data:
        keys = {**asdict(source), "data": absolute(source.data)}
        settings["data"].append({key: value for key, value in keys.items() if value})
    return settings


def absolute(name: str) -> str:
    """Return a local source's absolute path, and any other source's name as it is."""
    if is_local(name) and not is_url(name):
        # Path.resolve would raise on a link that loops, which gets its message when it is read.
        return os.path.realpath(name)
    return str(name)


def origins(options: DataOptions) -> tuple[Path, ...] | None:
    """Return the local files behind the rows, or None if some rows may be private and have no file.

    Such rows come from Python, from a URL, or from a hub data set other than the three public ones
    that have short names.
    """
    names = [source.data for source in resolved_sources(options)]
    names = [name for name in names if not hub.expand_short_name(name)]
    if not all(map(is_local, names)) or any(map(is_url, names)):
        return None

    paths: list[Path] = []
    for name in names:
        paths += all_data_files(Path(name))
    return tuple(paths)


def names_a_source(value: Any) -> bool:
    """Return whether an item of a Python list says where rows are, rather than being a row."""
    if isinstance(value, Mapping):
        return "data" in value and value.keys() <= set(SOURCE_KEYS)
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)

    name = source_keys(value)["data"]
    has_settings = name != value
    is_one_word = _ASCII_WITHOUT_SPACES.fullmatch(name)
    looks_like_a_path = is_one_word and ("/" in name or files.file_format(name))
    is_short_name = hub.expand_short_name(name)
    return bool(has_settings or looks_like_a_path or is_short_name or os.path.lexists(name))


def is_local(name: str) -> bool:
    """Return whether a source is a file, a folder or a URL, even one that does not exist.

    A short name such as `wikitext` is refused if a path of that name exists too.
    """
    repo = hub.expand_short_name(name)
    if repo and os.path.lexists(name):
        raise UserError(
            f"The data `{name}` is both a path here and a data set on the hub. Pass --data "
            f"./{name} for the first, or --data {hub.PREFIX}{repo} for the second."
        )
    if isinstance(name, Texts) or repo or name.startswith(hub.PREFIX):
        return False

    suffix = Path(name).suffix.lower()
    looks_like_a_file = suffix in files.FORMATS or suffix in files.COMPRESSIONS
    return looks_like_a_file or not _HUB_ID.fullmatch(name) or os.path.lexists(name)


def is_on_the_hub(name: str) -> bool:
    """Return whether a source is a data set on the Hugging Face Hub."""
    return not (is_local(name) or isinstance(name, Texts))


def local_files(source: DataSource, *, evaluating: bool) -> list[str]:
    """Return the files to read for a source. A source that is not local has none."""
    if not is_local(source.data):
        return []
    return data_files(_path_on_disk(source.data), source.split, evaluating=evaluating)


def _path_on_disk(name: str) -> str:
    """Return a local source's path, after downloading the source if it is a URL."""
    return str(remote.download_data(name)) if is_url(name) else name


def check_sources(options: DataOptions) -> None:
    """Refuse a file, folder or URL that is missing or of no known format, without reading it."""
    for source in resolved_sources(options):
        if not is_url(source.data):
            local_files(source, evaluating=False)
        elif not remote.Bucket(source.data).contents():
            raise UserError(f"There is nothing at {source.data}. Check the URL.")


def refuse_unused_options(options: DataOptions) -> None:
    """Refuse a split, configuration or column that would have no effect.

    A source's own setting must apply to that source. A setting for the whole command must apply to
    at least one source.
    """
    sources = list(_sources_as_given(options))
    for option in ("split", "data_config", "column"):
        _refuse_unless_accepted(option, getattr(options, option), sources)
        for source in sources:
            _refuse_unless_accepted(option, getattr(source, option), [source])


def _refuse_unless_accepted(option: str, value: str | None, sources: list[DataSource]) -> None:
    if value and not any(_accepts(source.data, option, value) for source in sources):
        raise UserError(
            f"--{option.replace('_', '-')} {value} can't be honoured, since {sources[0].data} "
            "has no such part. Leave it out to read all of the data."
        )


def _accepts(name: str, option: str, value: str) -> bool:
    """Return whether a source can have this `split`, `data_config` or `column`."""
    if is_on_the_hub(name):
        return True
    if isinstance(name, Texts):
        return option == "column"
    if option == "data_config":
        return False

    path = Path(_path_on_disk(name))
    if option == "split":
        return accepts_split(path, value)
    has_columns = not is_plain_text([str(file) for file in all_data_files(path)])
    return has_columns or normal_name(value) == "text"


def is_plain_text(paths: list[str]) -> bool:
    """Return whether there are files, and all of them are .txt or .md."""
    return {files.file_format(path) for path in paths} == {"txt"}


def read_contents(
    source: DataSource, paths: Iterable[str], cache_dir: str | None, *, evaluating: bool
) -> Generator[Content, None, None]:
    """Yield the content of every row of a source, blank ones included, as it is asked for.

    `paths` are a local source's files, in the order to read them. The caller closes the generator.
    """
    with closing(_read_unlimited(source, paths, cache_dir, evaluating)) as contents:
        yield from limit_blanks(contents, source.data, lambda content: not is_blank(content))


def _read_unlimited(
    source: DataSource, paths: Iterable[str], cache_dir: str | None, evaluating: bool
) -> Generator[Content, None, None]:
    """Yield the content of every row of a source, with no limit on the blank ones."""
    if isinstance(source.data, Texts):
        items = _restart_rows(source.data.rows)
        rows = (dict(item) if isinstance(item, Mapping) else {"text": item} for item in items)
        yield from column_contents(rows, source.column, source.data)
    elif is_on_the_hub(source.data):
        with closing(hub.read_rows(source, cache_dir, evaluating=evaluating)) as rows:
            yield from column_contents(rows, source.column, source.data)
    else:
        for file in paths:
            column = None if is_plain_text([file]) else source.column
            with closing(files.read_rows(file, column)) as rows:
                yield from column_contents(rows, column, file)


def read_whole_text(paths: list[str]) -> Generator[str, None, None]:
    """Yield the text of plain files in pieces, unchanged, with an empty line between files."""
    for index, file in enumerate(paths):
        if index > 0:
            yield "\n\n"
        yield from limit_blanks(files.read_text_pieces(file), file, str.strip)
