"""How an option is declared once, and then read from a flag or from a YAML file alike."""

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

# A script that fills in a config may leave a key blank. With these, going on by the default would
# drop a check unseen, or take another text or model.
_NEED_A_VALUE = ("max_kl", "max_size", "eval", "data", "revision")


def option(default: Any, parse: Callable[[Any], Any], metavar: str, help: str, **extra: Any) -> Any:
    """A dataclass field that is also a flag and a config key.

    `extra` may mark it `positional` or `repeated`; with `whole`, `parse` gets the value as given,
    lists and keys included. A `default` of MISSING makes it required.
    """
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": help, **extra}
    )


def choice(default: Any, choices: Collection[str], help: str) -> Any:
    """`choices` is consulted when parsing, so a table may grow after this."""
    return option(default, lambda text: one_of(text, choices), "|".join(choices), help)


def switch(help: str) -> Any:
    return option(False, _boolean, "", help, switch=True)


def one_of(text: str, names: Iterable[str]) -> str:
    name = text.lower().replace("_", "-")
    if name not in names:
        raise ValueError(f"choose one of {', '.join(names)}")
    return name


def integer(low: int, high: int) -> Parser:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"give a whole number from {low} to {high}")
        return int(text)

    return parse


def path(text: str) -> str:
    """A path or a hub id. No shell expands the ~ in a config file, so we do, by a shell's rule:
    it stays as it is unless it names a user."""
    return os.path.expanduser(text)  # noqa: PTH111


def local_path(text: str) -> str:
    """A place on a mounted disk, which may not exist yet."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise ValueError("it is a URL that can't be used here. Mount or copy it, and give a path")
    try:
        os.path.realpath(path(text)).encode()
        Path(path(text)).stat()
    except UnicodeEncodeError:
        raise ValueError("its name, or that of a folder above it, is not UTF-8") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise ValueError(error.strerror) from None
    return path(text)


def path_or_url(text: str) -> str:
    """Also a place in object storage. The refusal leaves a URL out, since it may hold a key."""
    if not is_url(url := re.sub(r"^\w+(?=://)", lambda scheme: scheme[0].lower(), text)):
        return local_path(text)
    key = url.partition("://")[2].rstrip("/")
    bucket = key.partition("/")[0]
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in url or not stays_inside(key):
        raise UserError(
            "A URL must be s3://BUCKET/PATH or gs://BUCKET/PATH, with no key, query or empty part. "
            "Credentials come from the environment."
        )
    return url.rstrip("/")


def data_path(text: str) -> str:
    return path_or_url(text) if is_url(text.lower()) else path(text)


def _boolean(text: str) -> bool:
    return one_of(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def spelling(spec: Field[Any]) -> str:
    """The option as a user types it on the command line."""
    if spec.metadata.get("positional"):
        return str(spec.metadata["metavar"])
    return "--" + spec.name.replace("_", "-")


def section(
    default: Any, parse: Callable[[dict[str, Any]], Any], help: str = "", repeated: bool = False
) -> Any:
    """A config key that holds keys of its own, or a list of such if `repeated`.

    A single section is also a flag, which is given once for each key: `--eval samples=8`.
    """
    about = {"parse": parse, "section": True, "repeated": repeated}
    about |= {"metavar": "KEY=VALUE", "help": help}
    return field(default_factory=lambda: default, metadata=about)


def parse_options(kind: type[ConfigT], file: dict[str, Any], flags: dict[str, Any]) -> ConfigT:
    """Validate flags over a config file's keys. Their values are text, or lists of text.

    This runs no plugin, so it is safe on a config that was stored in someone else's run.
    """
    specs = {spec.name: spec for spec in fields(kind)}  # type: ignore[arg-type]
    check_keys([*file, *flags], specs)
    if file.get("grid"):  # a flag wins over the grids too
        grids = _sections("grid", file["grid"], repeated=True)
        file = file | {"grid": [{k: v for k, v in g.items() if k not in flags} for g in grids]}
    for key in file:
        if getattr(key, "is_blank", False) and key in _NEED_A_VALUE and key not in flags:
            where = getattr(key, "where", "")
            raise UserError(f"{where}`{key}` has no value. Give it one, or remove the line.")
    given = {name: value for name, value in (file | flags).items() if value is not None}
    for name, spec in specs.items():
        if spec.default is MISSING and spec.default_factory is MISSING and name not in given:
            raise UserError(f"{spelling(spec)} is missing. Pass it, or set `{name}` in the config.")
    return kind(**{str(name): parse_value(specs[name], value) for name, value in given.items()})


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Keys: {', '.join(known)}."
            raise UserError(f"{getattr(key, 'where', '')}unknown key `{key}`. {hint}")


def _sections(name: str, value: Any, repeated: bool) -> list[dict[str, Any]]:
    sections = value if repeated and isinstance(value, list) else [value]
    if not (sections and all(isinstance(each, dict) for each in sections)):
        or_more = ", or a list of such" if repeated else ""
        raise UserError(f"`{name}` takes indented `key: value` lines{or_more}.")
    return sections


def parse_value(spec: Field[Any], value: Any) -> Any:
    repeated = bool(spec.metadata.get("repeated"))
    if spec.metadata.get("section"):
        sections = tuple(map(spec.metadata["parse"], _sections(spec.name, value, repeated)))
        return sections if repeated else sections[0]
    if spec.metadata.get("whole"):
        return spec.metadata["parse"](value)
    if isinstance(value, list) and not repeated:
        raise UserError(f"`{spec.name}` takes one value, not a list.")
    parsed = []
    for text in value if isinstance(value, list) else [value]:
        if not isinstance(text, str):
            raise UserError(f"`{spec.name}` takes plain values, with no nested keys.")
        try:
            if not text.strip():
                raise ValueError("it is empty")
            # A subclass of str stands for rows that a program passed, so it is not parsed.
            parsed.append(spec.metadata["parse"](text.strip()) if type(text) is str else text)
        except ValueError as error:
            raise UserError(f"{spelling(spec)} can't be {text!r}: {error}.") from None
    return tuple(parsed) if repeated else parsed[0]
