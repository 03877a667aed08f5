"""Find the data files that a local path stands for: the file itself, or those in a folder.

`datasets` resolves a folder by other rules. It takes the path as a pattern, reads one format only,
and puts `part-10` before `part-2`.
"""

import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from distquant.data.files import FORMATS, cannot_open_error, file_format
from distquant.errors import UserError

logger = logging.getLogger(__name__)

MAX_ENTRIES = 200_000
MAX_DEPTH = 20
_NOT_DATA = re.compile(
    r"""
    \..* | __.* | ~\$.*                     # Hidden files, __MACOSX and Office's lock files.
    | (readme|licen[cs]e)(\.\w+)?
    | (state|dataset_(infos?|dict))\.json   # `Dataset.save_to_disk` leaves these two kinds.
    | cache-.*\.arrow
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SPLITS = {"train", "test", "validation"}
_SPLIT_ALIASES = {"valid": "validation", "val": "validation", "dev": "validation"}
_EXTENSIONS = f"{', '.join(FORMATS)}, followed by .gz, .bz2, .xz or .zst if it is compressed"


def data_files(path: str, split: str | None, *, evaluating: bool) -> list[str]:
    """Return the files to read for a path, in order: the file itself, or a folder's split."""
    try:
        # Path.is_dir would hide why a path can't be opened.
        if stat.S_ISDIR(Path(path).stat().st_mode):
            folder = Path(path)
            files = _select_split(folder, _sorted_data_files(folder), split, evaluating)
            return [str(folder / file) for file in files]
    except FileNotFoundError:
        raise UserError(
            f"There is no file {path}. Check the path: --data takes a local file or folder, or a "
            "hub data set as OWNER/NAME. To mix several, repeat it as --data PATH,weight=3."
        ) from None
    except OSError as error:
        raise cannot_open_error(error) from None

    if not file_format(path):
        raise UserError(
            f"Can't tell the format of {path} from its name. "
            f"Save or rename it as one of {_EXTENSIONS}."
        )
    return [path]


def accepts_split(path: Path, split: str) -> bool:
    """Return whether `--split` makes sense for a path: a folder, or a file named for that split."""
    return path.is_dir() or _words(split) <= _words(f"{path.parent.name}/{path.name}")


def all_data_files(path: Path) -> list[Path]:
    """Return every data file that a path may stand for, of any split."""
    candidates = [path / entry for entry, _ in _walk(path, Path())] if path.is_dir() else [path]
    return [file for file in candidates if file.exists() and file_format(str(file))]


def _sorted_data_files(folder: Path) -> list[Path]:
    """Return a folder's data files, relative to it, and warn of any files of other formats."""
    files = []
    for count, (entry, is_folder) in enumerate(_walk(folder, Path()), 1):
        if count > MAX_ENTRIES:
            raise UserError(f"{folder} holds over {MAX_ENTRIES:,} files. Pass a folder inside it.")
        if not is_folder:
            files.append(entry)

    readable = [file for file in files if file_format(file.name)]
    if not readable:
        raise UserError(
            f"The folder {folder} has no data file. Each must end in one of {_EXTENSIONS}."
        )
    skipped = set(files) - set(readable)
    if skipped:
        logger.warning(
            f"{folder}: skipping {len(skipped)} of {len(files)} files, such as {min(skipped)}, "
            "whose format is not one that distquant reads."
        )
    return sorted(readable, key=_natural_order)


def _natural_order(path: Path) -> tuple[str, Path]:
    """Return a sorting key that compares numbers by value, so `part-2` precedes `part-10`."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
    return padded, path


def _walk(root: Path, subfolder: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each path under `root / subfolder`, relative to `root`, and whether it is a folder.

    Links are followed. Hidden files and others that are never data are left out.
    """
    if len(subfolder.parts) > MAX_DEPTH:
        raise UserError(
            f"{root} has folders nested over {MAX_DEPTH} deep, or a link that loops, under "
            f"{subfolder.parts[0]}. Pass the folder that holds the files."
        )
    with os.scandir(root / subfolder) as entries:
        for entry in entries:
            if _NOT_DATA.fullmatch(entry.name):
                continue
            yield subfolder / entry.name, entry.is_dir()
            if entry.is_dir():
                yield from _walk(root, subfolder / entry.name)


def _select_split(
    folder: Path, files: list[Path], split: str | None, evaluating: bool
) -> list[Path]:
    """Return the files of `split`, or else of the default split, or else all of them.

    A folder has a default split only if every file's path names one, as `train/0.jsonl` does.
    """
    words_by_file = {file: _words(str(file)) for file in files}
    if split:
        preferred = [split]
    elif all(words & _SPLITS for words in words_by_file.values()):
        preferred = ["test", "validation"] if evaluating else ["train"]
    else:
        return files

    for name in preferred:
        split_words = _words(name)
        matching = [file for file, words in words_by_file.items() if split_words <= words]
        if matching:
            return matching

    splits_present = _SPLITS & set().union(*words_by_file.values())
    if not split and len(splits_present) == 1:
        return files
    names = " or ".join(f"`{name}`" for name in preferred)
    raise UserError(
        f"{folder} has no file with {names} in its path. "
        f"Pass --split with a word from the paths to read, such as {files[0]}."
    )


def _words(text: str) -> set[str]:
    """Return the words and numbers in a path, in lower case, with `val` or `dev` spelled out."""
    words = re.findall(r"[^\W\d_]+|\d+", text.lower())
    return {_SPLIT_ALIASES.get(word, word) for word in words}
