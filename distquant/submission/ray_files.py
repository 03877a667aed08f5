"""The files that a Ray job can see: those that we send with it, and those at absolute paths.

A job starts in a temporary folder on the cluster's head, which holds only what `pack` put there.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import distquant
from distquant.base.paths import is_url
from distquant.config.arguments import build_parser, prepares_another_command
from distquant.config.options import local_path, path_or_url, spelling
from distquant.config.plugins import is_file
from distquant.errors import UserError

PACKAGE = "distquant"
_PACKED_CONFIG = f"{PACKAGE}/job.yaml"
_OUTPUT_OPTIONS = ("out", "cache_dir")
_MODEL_OPTIONS = ("model", "source", "reference", "checkpoint", "others")


class _PathOption(NamedTuple):
    """One value of an option that may hold a path."""

    name: str
    label: str  # The option as the user wrote it, for messages.
    value: str | None


def check_paths(config: Any) -> None:
    """Refuse a command that has a relative path, which would mean the job's temporary folder."""
    for name, label, value in _path_options(config):
        if not value or Path(value).is_absolute() or is_url(value) or _is_hub_id(name, value):
            continue
        problem = "would vanish with" if name in _OUTPUT_OPTIONS else "won't be in"
        raise UserError(
            f"{label} is the relative path {value}, which {problem} the job's temporary folder. "
            "Give an absolute path, as the cluster's head sees it."
        )


def pack(command: list[str], folder: Path, plugins: tuple[str, ...] = ()) -> list[str]:
    """Copy this very distquant, the command's config file and its plugins' files into `folder`.

    Return the command as it must be run from that folder.
    """
    package = Path(distquant.__file__).parent
    shutil.copytree(package, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))

    new_flags = []
    config_file = _config_file(command)
    if config_file:
        if not Path(config_file).is_file():
            raise UserError(
                f"The config {config_file} is a pipe, and can't be sent. Save it in a file."
            )
        shutil.copyfile(config_file, folder / _PACKED_CONFIG)
        new_flags += ["--config", _PACKED_CONFIG]  # The last --config wins.

    for number, plugin in enumerate(plugins):
        if is_file(plugin):
            packed_plugin = f"{PACKAGE}/plugin-{number}-{Path(plugin).name}"
            shutil.copyfile(plugin, folder / packed_plugin)
            new_flags += ["--plugin", packed_plugin]
        else:
            new_flags += ["--plugin", plugin]

    end_of_flags = command.index("--") if "--" in command else len(command)
    return [*_without_plugin_flags(command[:end_of_flags]), *new_flags, *command[end_of_flags:]]


def _config_file(command: list[str]) -> str | None:
    """Return the config file that a command names, if any."""
    if prepares_another_command(command):
        command = command[1:]
    return getattr(build_parser().parse_args(command), "config", None)


def _without_plugin_flags(words: list[str]) -> list[str]:
    """Return a command's words without any `--plugin NAME` or `--plugin=NAME`."""
    kept = []
    previous = ""
    for word in words:
        if previous != "--plugin" and word.partition("=")[0] != "--plugin":
            kept.append(word)
        previous = word
    return kept


def _path_options(config: Any, section: str = "") -> Iterator[_PathOption]:
    """Yield each value of a config's path options, including those in a sweep's grid and `eval`."""
    grids: Any = getattr(config, "grid", ({},))
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name == "eval" and value:
            for test_text in _as_tuple(value):
                yield from _path_options(test_text, section="eval")
            continue
        if field.name in ("text", "tasks"):
            label = f"`{field.name}` in `{section}`" if section else spelling(field)
            yield from _test_paths(field.name, label, value)
            continue
        if field.metadata["parse"] not in (local_path, path_or_url) and field.name != "data":
            continue

        where = "grid" if any(field.name in grid for grid in grids) else section
        label = f"`{field.name}` in `{where}`" if where else spelling(field)
        name = field.name
        if name == "run" and getattr(config, "reference", None):
            name = "checkpoint"  # With --reference, `eval` takes a model in place of a run.
        for path in _paths_in_grids(grids, field.name, value):
            yield _PathOption(name, label, path)


def _test_paths(name: str, label: str, value: tuple[Any, ...]) -> Iterator[_PathOption]:
    """Yield the source of each of `--text`, or each of `--tasks` that names a file here."""
    for item in value:
        if name == "text":
            yield _PathOption("data", label, item.data)
        elif item.endswith((".yaml", ".yml")) or "/" in item:
            yield _PathOption(name, label, item)


def _paths_in_grids(grids: Any, name: str, value: Any) -> Iterator[str | None]:
    """Yield an option's paths: each grid's choices for it, or its `value` if the grid has none."""
    for grid in grids:
        for choice in grid.get(name, [value]):
            for item in _as_tuple(choice):
                # One part of a mixture of datasets holds its path in `data`.
                yield getattr(item, "data", item)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_hub_id(option: str, value: str) -> bool:
    """Return whether an option's value names something on the Hugging Face Hub, and not a file."""
    if option == "data":
        from distquant.data import is_local

        return not is_local(value)
    if option not in _MODEL_OPTIONS or os.path.lexists(value):
        return False

    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(value)
    except ValueError:
        return False
    return True
