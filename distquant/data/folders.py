"""The data files that a local path stands for: itself, or those in a folder."""

import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from distquant.data.files import FORMATS, cannot_open, format_of
from distquant.errors import UserError

logger = logging.getLogger(__name__)

MAX_ENTRIES = 200_000
MAX_DEPTH = 20
# These files lie beside the data in a download, in an archive and after `Dataset.save_to_disk`.
_NOT_DATA = re.compile(
    r"\..*|__.*|~\$.*|(readme|licen[cs]e)(\.\w+)?|(state|dataset_(infos?|dict))\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
_SPLITS = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_FORMATS = f"{', '.join(FORMATS)}, followed by .gz, .bz2, .xz or .zst if it is compressed"


def data_files(data: str, split: str | None, *, evaluating: bool) -> list[str]:
    try:
        if stat.S_ISDIR(Path(data).stat().st_mode):
            return _of_split(Path(data), _readable(Path(data)), split, evaluating)
    except FileNotFoundError:
        raise UserError(
            f"There is no file {data}. Check the path: --data takes a local file or folder, or a "
            "hub data set as OWNER/NAME. To mix several, repeat it as --data PATH,weight=3."
        ) from None
    except OSError as error:
        raise cannot_open(error) from None
    if not format_of(data):
        raise UserError(
            f"Can't tell the format of {data} from its name. "
            f"Save or rename it as one of {_FORMATS}."
        )
    return [data]


def has_split(path: Path, split: str) -> bool:
    """A folder has splits to choose from, and a file is the one that it is named for."""
    return path.is_dir() or _words(split) <= _words(f"{path.parent.name}/{path.name}")


def files_under(path: Path) -> list[Path]:
    """Every data file that a path may stand for, of any split."""
    names = [name for name, _ in _entries(path, Path())] if path.is_dir() else [Path()]
    return [file for name in names if (file := path / name).exists() and format_of(str(file))]


def _readable(folder: Path) -> list[Path]:
    """The folder's data files, relative to it, sorted by name with `part-2` before `part-10`."""
    found = []
    for count, (path, is_folder) in enumerate(_entries(folder, Path()), 1):
        if count > MAX_ENTRIES:
            raise UserError(f"{folder} holds over {MAX_ENTRIES:,} files. Pass a folder inside it.")
        if not is_folder:
            found.append(path)
    known = [path for path in found if format_of(path.name)]
    if not known:
        raise UserError(
            f"The folder {folder} has no data file. Each must end in one of {_FORMATS}."
        )
    if others := set(found) - set(known):
        logger.warning(
            f"{folder}: passing over {len(others)} of {len(found)} files, such as {min(others)}, "
            "whose format is not one that distquant reads."
        )
    return sorted(
        known, key=lambda path: (re.sub(r"\d+", lambda m: m[0].zfill(20), str(path)), path)
    )


def _entries(folder: Path, inside: Path) -> Iterator[tuple[Path, bool]]:
    if len(inside.parts) > MAX_DEPTH:
        raise UserError(
            f"{folder} has folders nested over {MAX_DEPTH} deep, or a link that loops, under "
            f"{inside.parts[0]}. Pass the folder that holds the files."
        )
    with os.scandir(folder / inside) as entries:
        for entry in entries:
            if not _NOT_DATA.fullmatch(entry.name):
                yield inside / entry.name, entry.is_dir()
                if entry.is_dir():
                    yield from _entries(folder, inside / entry.name)


def _of_split(folder: Path, paths: list[Path], split: str | None, evaluating: bool) -> list[str]:
    """A folder has splits if the path of every file names one, as `train/0.jsonl` does."""
    named = {path: _words(str(path)) for path in paths}
    if split:
        preferred = [split]
    elif all(words & set(_SPLITS) for words in named.values()):
        preferred = ["test", "validation"] if evaluating else ["train"]
    else:
        preferred = []
    for name in preferred:
        wanted = _words(name)
        if chosen := [path for path, words in named.items() if wanted <= words]:
            return [str(folder / path) for path in chosen]
    found = {word for words in named.values() for word in words & set(_SPLITS)}
    if split or (preferred and len(found) > 1):
        raise UserError(
            f"{folder} has no file with {' or '.join(f'`{name}`' for name in preferred)} in its "
            f"path. Pass --split with a word from the paths to read, such as {paths[0]}."
        )
    return [str(folder / path) for path in paths]


def _words(text: str) -> set[str]:
    return {_SPLITS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", text.lower())}
