"""Read a YAML config, leaving its values as the text that was typed.

YAML's own typing would turn `3.10` into 3.1 and `no` into False, so each option parses its own.
"""

from pathlib import Path
from typing import Any

import yaml

from distquant.errors import UserError

CONFIG_VERSION = 1
MAX_BYTES = 100_000
MAX_DEPTH = 6  # `grid: [{data: [[{data: a}, b]]}]` is the deepest that means anything.
MAX_VALUES = 100_000  # Aliases can multiply a small file.
# Pasting a config from a web page or an editor often leaves one of these marks in it.
_PASTING_HINTS = {
    b"```": "Remove the Markdown code fence.",
    ":\u00a0".encode(): "A colon has a no-break space after it. Type a plain space there.",
    b"\n\t": "Indent with spaces, not tabs.",
}


class Key(str):
    """A config's key that remembers where it was typed, for error messages."""

    where = ""  # A prefix for a message, such as "job.yaml, line 3: ".
    is_blank = False  # Nothing follows the key's colon, not even `null`.


def key_name(typed: str) -> str:
    """Return the field name for a key or flag as a user typed it: `seq_len` for `--Seq-Len`."""
    return typed.strip().lower().removeprefix("--").replace("-", "_")


def read_config_file(file: str) -> dict[str, Any]:
    """Return a config's keys and values. A value is text, None, or a list or dict of such."""
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Can't read the config {file}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{file} is over {MAX_BYTES:,} bytes. Is it the config file?")

    root = _compose(content, file)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{file} must hold `key: value` lines, such as `recipe: int8`.")

    keys: dict[str, Any] = _NodeReader(file).read(root, depth=1)
    if keys.pop("version", None) not in (None, str(CONFIG_VERSION)):
        raise UserError(f"{file} is not a version {CONFIG_VERSION} config. Upgrade distquant.")
    return keys


def _compose(content: bytes, file: str) -> yaml.Node | None:
    """Parse YAML into its tree of nodes, or refuse it with a hint at the likely cause."""
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        lines = [f"{file} is not valid YAML: {error}"]
        lines += [hint for mark, hint in _PASTING_HINTS.items() if mark in content]
        raise UserError("\n".join(lines)) from None


class _NodeReader:
    """A converter from YAML nodes to plain values, which limits their number and their depth."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._values_read = 0

    def read(self, node: yaml.Node, depth: int) -> Any:
        """Return a node as text, None, a list, or a dict whose keys are `Key`s."""
        self._values_read += 1
        if self._values_read > MAX_VALUES:
            raise UserError(f"{self._file} holds over {MAX_VALUES:,} values. Use fewer aliases.")
        if isinstance(node, yaml.ScalarNode):
            return None if _is_null(node) else node.value
        if depth > MAX_DEPTH:
            raise UserError(
                f"{self._place(node)}: this is nested over {MAX_DEPTH} deep. Flatten it."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]

        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            # A key that is itself a list or a mapping is later refused as unknown.
            typed = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            key = Key(key_name(typed))
            key.where = f"{self._place(key_node)}: "
            key.is_blank = _is_null(value_node) and not value_node.value
            if key in mapping:
                raise UserError(f"{key.where}`{key}` is set twice. Keep one.")
            mapping[key] = self.read(value_node, depth + 1)
        return mapping

    def _place(self, node: yaml.Node) -> str:
        return f"{self._file}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
