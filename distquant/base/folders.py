"""All that a job knows of a folder that stands in for another place, such as a URL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_STAND_INS: dict[Path, tuple[str, Callable[[], None]]] = {}


@contextmanager
def standing_in(folder: Path, place: str, on_commit: Callable[[], None]) -> Iterator[None]:
    _STAND_INS[folder] = (place, on_commit)
    try:
        yield
    finally:
        del _STAND_INS[folder]


def committed(folder: Path) -> None:
    """Call this whenever the folder holds a state that a later job could resume from."""
    for root, (_, on_commit) in _STAND_INS.items():
        if folder.is_relative_to(root):
            on_commit()


def address(folder: Path) -> str:
    """The name by which a user on any machine knows this folder."""
    for root, (place, _) in _STAND_INS.items():
        if folder.is_relative_to(root):
            return "/".join([place, *folder.relative_to(root).parts])
    return str(folder)
