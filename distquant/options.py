"""How an option is declared once, and then read from a flag or from a YAML file alike."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

import yaml

from distquant.errors import UserError

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 100_000

Parser = Callable[[str], Any]
ConfigT = TypeVar("ConfigT")


def option(default: Any, parse: Parser, metavar: str, help: str, **extra: Any) -> Any:
    """A dataclass field that is also a flag and a config key.

    `extra` may mark it `positional` or `repeated`. A `default` of MISSING makes it required.
    """
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": help, **extra}
    )


def choice(default: Any, choices: Iterable[str], help: str) -> Any:
    names = tuple(choices)
    return option(default, lambda text: one_of(text, names), "|".join(names), help)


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
    """A path or a hub id. No shell expands the ~ in a config file, so we do."""
    return str(Path(text).expanduser()) if text.startswith("~") else text


def _boolean(text: str) -> bool:
    return one_of(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def spelling(spec: Field[Any]) -> str:
    """The option as a user types it on the command line."""
    if spec.metadata.get("positional"):
        return str(spec.metadata["metavar"])
    return "--" + spec.name.replace("_", "-")


def build_config(kind: type[ConfigT], flags: dict[str, Any], file: str | None = None) -> ConfigT:
    """Validate flags over a config file's keys. Both hold text, or lists of text."""
    specs = {spec.name: spec for spec in fields(kind)}  # type: ignore[arg-type]
    given = (_read_yaml(file, specs) if file else {}) | flags
    for name, spec in specs.items():
        if spec.default is MISSING and name not in given:
            raise UserError(f"{spelling(spec)} is missing. Pass it, or set `{name}` in --config.")
    return kind(**{name: _parse(specs[name], value) for name, value in given.items()})


def _parse(spec: Field[Any], value: str | list[str]) -> Any:
    repeated = spec.metadata.get("repeated")
    if isinstance(value, list) and not repeated:
        raise UserError(f"`{spec.name}` takes one value, not a list.")
    parsed = []
    for text in value if isinstance(value, list) else [value]:
        try:
            if not text.strip():
                raise ValueError("it is empty")
            parsed.append(spec.metadata["parse"](text.strip()))
        except ValueError as error:
            raise UserError(f"{spelling(spec)} can't be {text!r}: {error}.") from None
    return tuple(parsed) if repeated else parsed[0]


def _read_yaml(file: str, known: Iterable[str]) -> dict[str, str | list[str]]:
    """Values stay as typed, so that YAML can't turn `3.10` or `no` into something else."""
    values: dict[str, str | list[str]] = {}
    for key, node in _yaml_entries(file):
        where = f"{file}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lower().removeprefix("--").replace("-", "_")
        if name not in (*known, "version"):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Keys: {', '.join(known)}."
            raise UserError(f"{where}: unknown key `{key.value}`. {hint}")
        if name in values:
            raise UserError(f"{where}: `{name}` is set twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: `{name}` takes plain values, with no nested keys.")
        if not node.tag.endswith(":null"):
            texts = [item.value for item in items]
            values[name] = texts if isinstance(node, yaml.SequenceNode) else texts[0]
    if values.pop("version", str(CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(f"{file} is not a version {CONFIG_VERSION} config. Upgrade distquant.")
    return values


def _yaml_entries(file: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise UserError(f"{file} is over {MAX_CONFIG_BYTES:,} bytes. Is it the config file?")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Can't read the config {file}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{file} must hold `key: value` lines, such as `recipe: int8`.")
    return [] if root is None else root.value
