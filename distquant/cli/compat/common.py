"""Turning a script's flags into a plain command, and putting its export at the script's paths."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distquant.base.files import (
    atomic,
    atomic_folder,
    checksum,
    leaf_paths,
    link_or_copy,
    read_json,
)
from distquant.base.paths import CARD, EXPORTS, RECORD
from distquant.config.arguments import parse_command
from distquant.errors import UserError

if TYPE_CHECKING:
    from distquant.model.source import Source

AddArgument = Callable[..., object]  # This is the type of a parser's `add_argument`.


def announce_command(words: list[object], overwrite: bool) -> Any:
    """Print the plain distquant command with these arguments, and return its parsed config."""
    arguments = [str(word) for word in words]
    if overwrite:
        arguments.append("--overwrite")
    print(f"This stands for:\n{shlex.join(['distquant', *arguments])}", flush=True)
    _, config = parse_command(arguments)
    return config


def path_argument(path: object) -> str:
    """Return a path as a command's argument, with `./` before a dash that would make it a flag."""
    text = str(path)
    return f"./{text}" if text.startswith("-") else text


def open_config_only(model: str, dtype: str = "auto", cache_dir: str | None = None) -> Source:
    """Open a model without downloading or reading its weights."""
    from distquant.model.formats.hub import locate
    from distquant.model.opening import open_source

    return open_source(locate(model, cache_dir), dtype, weights=False)


def check_replaceable(places: list[Path], runs: list[Path]) -> None:
    """Refuse to replace the files or folders at `places`, unless these runs exported them."""
    from distquant.store.run import is_run, read_run

    records: list[dict[str, Any]] = []
    for run in filter(is_run, runs):
        records += read_run(run).exports.values()
    exported_checksums = set()
    for record in records:
        exported_checksums.update(record["files"].values())
    # A record leaves out its card, which may be edited. A published card is a link to the run's.
    for run in runs:
        exported_checksums.update(checksum(card) for card in run.glob(f"{EXPORTS}/*/{CARD}"))

    def was_exported(path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if path.name == RECORD:
            return read_json(path) in records
        # With nothing to compare it with, a large file isn't read.
        return bool(exported_checksums) and checksum(path) in exported_checksums

    for place in places:
        paths = [place] if place.is_file() else [place / name for name in leaf_paths(place)]
        for path in paths:
            if not was_exported(path):
                raise UserError(f"{path} is in the way, and this command didn't write it. Move it.")


def publish(exported: Path, place: Path) -> None:
    """Link or copy an exported file or folder to `place`, where it appears whole or not at all."""
    if exported.is_dir():
        with atomic_folder(place) as new_folder:
            for name in leaf_paths(exported):
                link_or_copy(exported / name, new_folder / name)
    else:
        with atomic(place) as new_file:
            link_or_copy(exported, new_file)
