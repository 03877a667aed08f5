"""checklist.chk, which Meta's download script passes to `md5sum -c`."""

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
_LINE = re.compile(r"([0-9a-fA-F]{32})[ \t]+\*?(?:\S*/)?(\S+)")
_NOTICEABLE = 1 << 30  # bytes


def write_checklist(names: list[str], path: Path) -> None:
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(_md5, (path.with_name(name) for name in names)))
    lines = [f"{digest}  {name}\n" for digest, name in zip(sums, names, strict=True)]
    path.write_bytes("".join(lines).encode())


def check_checklist(folder: Path) -> None:
    """Only the weights and the tokenizer are checked, since params.json is edited on purpose."""
    if not (checklist := folder / CHECKLIST).is_file():
        return
    try:
        listed = {
            path: digest.lower()
            for digest, name in _LINE.findall(checklist.read_bytes().decode(errors="replace"))
            if (name.endswith(".pth") or name == TOKENIZER) and (path := folder / name).is_file()
        }
        states = tuple((s.st_size, s.st_ino, s.st_ctime_ns) for s in map(Path.stat, listed))
        sums = _sums(tuple(listed), states)
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {error.strerror}.") from None
    for (path, expected), found in zip(listed.items(), sums, strict=True):
        if found != expected:
            raise UserError(
                f"{path} fails its checksum in {CHECKLIST}: it is damaged, or of another model. "
                f"Download it again or, if you changed it on purpose, delete {CHECKLIST}."
            )


@cache
def _sums(paths: tuple[Path, ...], states: tuple[tuple[int, ...], ...]) -> list[str]:
    """A command may open its model several times, and reads unchanged files only once."""
    if sum(size for size, *_ in states) > _NOTICEABLE:
        log.info("Checking the weights against %s.", CHECKLIST)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_md5, paths))


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
