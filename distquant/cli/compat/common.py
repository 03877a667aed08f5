"""From a script's flags to a plain command, and from its export to the script's own paths."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distquant.base.files import atomic, atomic_folder, checksum, entries, link_or_copy, read_json
from distquant.config.arguments import parse_command
from distquant.errors import UserError

if TYPE_CHECKING:  # the rest imports torch, so it waits until there is work
    from distquant.model.source import Source

Add = Callable[..., object]  # a parser's `add_argument`
DEFAULT = "default: %(default)s"


def plain(*words: object, overwrite: bool) -> Any:
    """Print a command, and return its config."""
    command = [*map(str, words), *["--overwrite"] * overwrite]
    print(f"This stands for:\n{shlex.join(['distquant', *command])}", flush=True)
    return parse_command(command)[1]


def typed(path: object) -> str:
    """A path that can't be taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def open_outline(model: str, dtype: str = "auto", cache_dir: str | None = None) -> Source:
    from distquant.model.formats.hub import locate
    from distquant.model.opening import open_source

    return open_source(locate(model, cache_dir), dtype, weights=False)


def check_replaceable(places: list[Path], runs: list[Path]) -> None:
    """A file may be replaced only if it is one that these runs exported."""
    from distquant.base.paths import EXPORTS
    from distquant.pipeline.export_folder import RECORD
    from distquant.store.run import is_run, read_run

    records = [r for run in runs if is_run(run) for r in read_run(run).exports.values()]
    ours = {digest for record in records for digest in record["files"].values()}
    # A record leaves out its card, which may be edited. Our copy of one is the run's own file.
    ours |= {checksum(card) for run in runs for card in run.glob(f"{EXPORTS}/*/README.md")}
    for path in (p for place in places for p in (place, *(place / n for n in entries(place)))):
        if path.is_file() and not path.is_symlink():
            in_the_way = (
                read_json(path) not in records
                if path.name == RECORD
                else not (ours and checksum(path) in ours)
            )
        else:
            in_the_way = path not in places or path.is_file()
        if in_the_way:
            raise UserError(f"{path} is in the way, and this command didn't write it. Move it.")


def publish(exported: Path, place: Path) -> None:
    """Give a file or folder a second name, whole or not at all."""
    if not exported.is_dir():
        with atomic(place) as new:
            link_or_copy(exported, new)
        return
    with atomic_folder(place) as new:
        for name in entries(exported):
            link_or_copy(exported / name, new / name)
