"""Declare an option once, as a dataclass field, and parse it from a flag or a YAML key alike.

An option's parser takes the text that was typed and returns the value. It refuses by raising a
`ValueError` whose message ends the sentence "--flag can't be 'text': ...".
"""

import difflib
import errno
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

from distquant.base.paths import is_url, stays_inside
from distquant.errors import UserError

Parser = Callable[[str], Any]
ConfigT = TypeVar("ConfigT")

# A script that fills in a config may leave a key blank. For these keys, taking the default would
# silently drop a check, or use another text or model.
_MUST_NOT_BE_BLANK = (
    *("max_kl", "max_p99_kl", "min_recovery", "max_size"),
    *("eval", "data", "text", "tasks", "revision"),
)


def option(default: Any, parse: Callable[[Any], Any], metavar: str, help: str, **extra: Any) -> Any:
    """Declare a dataclass field that is also a flag and a config key.

    A `default` of MISSING makes the option required. `extra` may mark it as `positional` or
    `repeated`, as a flag that takes `several` values, or as `parses_structure`. Then `parse` gets
    the whole value, with any lists and mappings in it, instead of one piece of text at a time.
    """
    metadata = {"parse": parse, "metavar": metavar, "help": help, **extra}
    return field(default=default, metadata=metadata)


def choice(default: Any, choices: Collection[str], help: str) -> Any:
    """Declare an option that takes one of `choices`, which a plugin may still add to."""
    return option(default, lambda text: one_of(text, choices), "|".join(choices), help)


def switch(help: str) -> Any:
    """Declare an option that is off by default, and whose flag takes no value."""
    return option(False, _parse_boolean, "", help, switch=True)


def section(
    default: Any, parse: Callable[[dict[str, Any]], Any], help: str = "", repeated: bool = False
) -> Any:
    """Declare a config key that holds keys of its own, or a list of such sections if `repeated`.

    A single section is also a flag, which is given once for each key, as in `--eval samples=8`.
    """
    metadata = {
        "parse": parse,
        "section": True,
        "repeated": repeated,
        "metavar": "KEY=VALUE",
        "help": help,
    }
    return field(default_factory=lambda: default, metadata=metadata)


def spelling(spec: Field[Any]) -> str:
    """Return an option's name as the command line shows it, such as `--seq-len` or `MODEL`."""
    if spec.metadata.get("positional"):
        return str(spec.metadata["metavar"])
    return "--" + spec.name.replace("_", "-")


def spelled_name(text: str, names: Iterable[str]) -> str | None:
    """Return the name that `text` spells, if any, in any letter case and with `_` and `-` alike."""
    typed = text.lower().replace("_", "-")
    return next((name for name in names if name.replace("_", "-") == typed), None)


def one_of(text: str, names: Iterable[str]) -> str:
    """Return the name that `text` spells, or refuse it with the list of names."""
    name = spelled_name(text, names)
    if name is None:
        raise ValueError(f"choose one of {', '.join(names)}")
    return name


def integer(low: int, high: int) -> Parser:
    """Return a parser of the whole numbers from `low` to `high`, both included."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"give a whole number from {low} to {high}")
        return int(text)

    return parse


def _parse_boolean(text: str) -> bool:
    return one_of(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def path(text: str) -> str:
    """Expand a leading `~` as a shell would, since no shell sees a config file.

    `Path.expanduser` would raise where the `~` names no user, and a shell leaves that as it is.
    """
    return os.path.expanduser(text)  # noqa: PTH111


def local_path(text: str) -> str:
    """Parse a path on a mounted disk, which need not exist yet."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise ValueError("it is a URL that can't be used here. Mount or copy it, and give a path")

    expanded = path(text)
    try:
        os.path.realpath(expanded).encode()
        Path(expanded).stat()
    except UnicodeEncodeError:
        raise ValueError("its name, or that of a folder above it, is not UTF-8") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(error.strerror) from None
    return expanded


def path_or_url(text: str) -> str:
    """Parse a local path, a hub id, or an `s3://` or `gs://` URL."""
    url = re.sub(r"^\w+(?=://)", lambda scheme: scheme[0].lower(), text)
    if not is_url(url):
        return local_path(text)

    location = url.partition("://")[2].rstrip("/")
    bucket = location.partition("/")[0]
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in url or not stays_inside(location):
        # A ValueError's message would quote the URL, which may hold a secret key.
        raise UserError(
            "A URL must be s3://BUCKET/PATH or gs://BUCKET/PATH, with no key, query or empty part. "
            "Credentials come from the environment."
        )
    return url.rstrip("/")


def data_path(text: str) -> str:
    """Parse the name of a source of data. A path is checked only when it is read."""
    return path_or_url(text) if is_url(text.lower()) else path(text)


def parse_options(kind: type[ConfigT], file: dict[str, Any], flags: dict[str, Any]) -> ConfigT:
    """Build the dataclass `kind` from a config file's keys and the flags that override them.

    The values are text, or lists and sections of text. No plugin is loaded, so this is safe on a
    config that was stored in someone else's run.
    """
    specs = {spec.name: spec for spec in fields(kind)}  # type: ignore[arg-type]
    check_keys([*file, *flags], specs)
    if file.get("grid"):
        file = {**file, "grid": _grids_without(file["grid"], flags)}
    for key in file:
        if getattr(key, "is_blank", False) and key in _MUST_NOT_BE_BLANK and key not in flags:
            raise UserError(f"{_place(key)}`{key}` has no value. Give it one, or remove the line.")

    given = {name: value for name, value in (file | flags).items() if value is not None}
    for name, spec in specs.items():
        is_required = spec.default is MISSING and spec.default_factory is MISSING
        if is_required and name not in given:
            raise UserError(f"{spelling(spec)} is missing. Pass it, or set `{name}` in the config.")
    return kind(**{str(name): parse_value(specs[name], value) for name, value in given.items()})


def _grids_without(grids: Any, flags: Collection[str]) -> list[dict[str, Any]]:
    """Return a sweep's grids without the options that flags set, since a flag wins there too."""
    remaining = []
    for grid in _as_sections("grid", grids, repeated=True):
        remaining.append({name: values for name, values in grid.items() if name not in flags})
    return remaining


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first key that is not known, and suggest the nearest one that is."""
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Keys: {', '.join(known)}."
            raise UserError(f"{_place(key)}unknown key `{key}`. {hint}")


def _place(key: str) -> str:
    """Return a message's prefix with a key's file and line, or "" if it came from no file."""
    return getattr(key, "where", "")


def _as_sections(name: str, value: Any, repeated: bool) -> list[dict[str, Any]]:
    """Return the value of the key `name` as a list of sections, and refuse any other shape."""
    sections = value if repeated and isinstance(value, list) else [value]
    if not sections or not all(isinstance(keys, dict) for keys in sections):
        or_a_list = ", or a list of such" if repeated else ""
        raise UserError(f"`{name}` takes indented `key: value` lines{or_a_list}.")
    return sections


def parse_value(spec: Field[Any], value: Any) -> Any:
    """Parse what the user gave for one option. A repeated option's value is a tuple."""
    parse = spec.metadata["parse"]
    repeated = bool(spec.metadata.get("repeated"))
    if spec.metadata.get("parses_structure"):
        return parse(value)

    if spec.metadata.get("section"):
        parsed = [parse(keys) for keys in _as_sections(spec.name, value, repeated)]
    elif not isinstance(value, list):
        parsed = [_parse_text(spec, value)]
    elif repeated:
        parsed = [_parse_text(spec, text) for text in value]
    else:
        raise UserError(f"`{spec.name}` takes one value, not a list.")
    return tuple(parsed) if repeated else parsed[0]


def _parse_text(spec: Field[Any], text: Any) -> Any:
    """Parse one typed value of an option, and name the option if the value is refused."""
    if not isinstance(text, str):
        raise UserError(f"`{spec.name}` takes plain values, with no nested keys.")
    try:
        if not text.strip():
            raise ValueError("it is empty")
        if type(text) is not str:
            return text  # A subclass of str stands for rows that a Python program passed.
        return spec.metadata["parse"](text.strip())
    except ValueError as error:
        raise UserError(f"{spelling(spec)} can't be {text!r}: {error}.") from None
