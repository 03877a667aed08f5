"""A YAML config as text. Values stay as typed, so `3.10` and `no` don't become something else."""

from pathlib import Path
from typing import Any

import yaml

from distquant.errors import UserError

CONFIG_VERSION = 1
MAX_BYTES = 100_000
MAX_DEPTH = 6  # `grid: [{data: [[{data: a}, b]]}]` is the deepest that means anything
MAX_VALUES = 100_000  # aliases can multiply a small file
_PASTED = {
    b"```": "\nRemove the Markdown code fence.",
    ":\u00a0".encode(): "\nA colon has a no-break space after it. Type a plain space there.",
    b"\n\t": "\nIndent with spaces, not tabs.",
}


class Key(str):
    """A key that knows where it was typed."""

    where = ""
    is_blank = False  # nothing follows its colon, not even `null`


def key_name(typed: str) -> str:
    return typed.strip().lower().removeprefix("--").replace("-", "_")


def read_config_file(file: str) -> dict[str, Any]:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{file} is over {MAX_BYTES:,} bytes. Is it the config file?")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Can't read the config {file}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        hint = next((hint for mark, hint in _PASTED.items() if mark in content), "")
        raise UserError(f"{file} is not valid YAML: {error}{hint}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{file} must hold `key: value` lines, such as `recipe: int8`.")
    values: dict[str, Any] = {} if root is None else _Reader(file).value(root, 1)
    if values.pop("version", None) not in (None, str(CONFIG_VERSION)):
        raise UserError(f"{file} is not a version {CONFIG_VERSION} config. Upgrade distquant.")
    return values


class _Reader:
    def __init__(self, file: str) -> None:
        self._file, self._count = file, 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise UserError(f"{self._file} holds over {MAX_VALUES:,} values. Use fewer aliases.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if depth > MAX_DEPTH:
            raise UserError(
                f"{self._where(node)}: this is nested over {MAX_DEPTH} deep. Flatten it."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        values: dict[str, Any] = {}
        for typed, item in node.value:
            key = Key(key_name(typed.value if isinstance(typed, yaml.ScalarNode) else "?"))
            key.where = f"{self._where(typed)}: "
            key.is_blank = item.tag.endswith(":null") and not item.value
            if key in values:
                raise UserError(f"{key.where}`{key}` is set twice. Keep one.")
            values[key] = self.value(item, depth + 1)
        return values

    def _where(self, node: yaml.Node) -> str:
        return f"{self._file}, line {node.start_mark.line + 1}"
