"""Local folders that stand in for a URL while a command works on it.

A job sees only the folder. Through this module it says when the folder is worth uploading, and
finds the address to show to the user.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _StandIn:
    """The URL that a folder stands in for, and the function that uploads the folder."""

    url: str
    on_commit: Callable[[], None]


_STAND_INS: dict[Path, _StandIn] = {}


@contextmanager
def standing_in(folder: Path, url: str, on_commit: Callable[[], None]) -> Iterator[None]:
    """Register `folder` as the stand-in for `url`, for as long as the body runs."""
    _STAND_INS[folder] = _StandIn(url, on_commit)
    try:
        yield
    finally:
        del _STAND_INS[folder]


def announce_commit(folder: Path) -> None:
    """Announce that a later job could resume from the folder's present state.

    If the folder is, or lies in, the stand-in for a URL, this starts an upload.
    """
    for root, stand_in in _STAND_INS.items():
        if folder.is_relative_to(root):
            stand_in.on_commit()


def address(folder: Path) -> str:
    """Return the URL that a folder stands in for, or the path of an ordinary folder."""
    for root, stand_in in _STAND_INS.items():
        if folder.is_relative_to(root):
            return "/".join([stand_in.url, *folder.relative_to(root).parts])
    return str(folder)
