"""Writing and checking checklist.chk, the list of MD5 sums that comes with Meta's downloads."""

import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from distquant.errors import UserError
from distquant.model.formats.meta.tokenizer import TOKENIZER

log = logging.getLogger(__name__)

CHECKLIST = "checklist.chk"
# `md5sum` writes a digest and a file's name. The name may follow a `*` or a folder.
_LINE = re.compile(r"([0-9a-fA-F]{32})[ \t]+\*?(?:\S*/)?(\S+)")
_SLOW_TO_CHECK_BYTES = 1 << 30

FileState = tuple[int, int, int]  # a file's size, its inode, and when it last changed


def write_checklist(names: list[str], path: Path) -> None:
    """Write a checklist to `path` for the files of these names beside it, as `md5sum` would."""
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_md5, [path.with_name(name) for name in names]))
    lines = [f"{digest}  {name}\n" for digest, name in zip(digests, names, strict=True)]
    path.write_bytes("".join(lines).encode())


def check_checklist(folder: Path) -> None:
    """Refuse a Meta folder whose weights or tokenizer don't match its checklist, if it has one."""
    if not (folder / CHECKLIST).is_file():
        return
    try:
        expected = _read_checklist(folder)
        states = tuple(_file_state(path) for path in expected)
        digests = _cached_md5s(tuple(expected), states)
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {error.strerror}.") from None

    for path, digest in zip(expected, digests, strict=True):
        if digest != expected[path]:
            raise UserError(
                f"{path} fails its checksum in {CHECKLIST}: it is damaged, or of another model. "
                f"Download it again or, if you changed it on purpose, delete {CHECKLIST}."
            )


def _read_checklist(folder: Path) -> dict[Path, str]:
    """Return the listed digest of each weight or tokenizer file that the folder has.

    params.json is left out, since users edit it on purpose.
    """
    text = (folder / CHECKLIST).read_bytes().decode(errors="replace")
    digests = {}
    for digest, name in _LINE.findall(text):
        if (name.endswith(".pth") or name == TOKENIZER) and (folder / name).is_file():
            digests[folder / name] = digest.lower()
    return digests


def _file_state(path: Path) -> FileState:
    status = path.stat()
    return status.st_size, status.st_ino, status.st_ctime_ns


@cache
def _cached_md5s(paths: tuple[Path, ...], states: tuple[FileState, ...]) -> list[str]:
    """Return each file's MD5. A process reads the files again only if their `states` change."""
    if sum(size for size, _, _ in states) > _SLOW_TO_CHECK_BYTES:
        log.info("Checking the weights against %s.", CHECKLIST)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_md5, paths))


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
