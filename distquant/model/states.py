"""What passes from block to block: a tree of tensors, kept flat under paths such as `kv/full/#0`.

Most models hand on only their hidden states. Others add indices, shared keys and values, or an
input for each block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

States = dict[str, Tensor]

HIDDEN = "hidden"
TOKENS = "tokens"  # present wherever there is more than [sequences, positions, width] hidden states


@dataclass(frozen=True)
class Flow:
    """How one block's call connects to the states. The hidden states are always its first argument
    and its first result. Its other arguments, such as masks, depend only on the tokens' shape."""

    returns: tuple[bool, ...] | None = None  # which of its results are set; None: one bare tensor
    takes: dict[str, str] = field(default_factory=dict)  # argument -> its key in the states
    gives: dict[str, int] = field(default_factory=dict)  # key -> its place among the results
    shares: tuple[str, ...] = ()  # those of `takes` that are mappings, which blocks add to
    ends: tuple[str, ...] = ()  # keys that no later block takes


def flat(tree: Any, key: str) -> States:
    if isinstance(tree, Tensor):
        return {key: tree}
    branches = dict(tree) if isinstance(tree, Mapping) else {}
    if isinstance(tree, tuple | list):
        branches = {f"#{place}": branch for place, branch in enumerate(tree)}
    return {p: t for name, each in branches.items() for p, t in flat(each, f"{key}/{name}").items()}


def nested(states: States, key: str) -> Any:
    """The inverse of `flat`."""
    if key in states:
        return states[key]
    inner = within(states, key)
    tree = {name: nested(inner, name) for name in {path.partition("/")[0] for path in inner}}
    if "#0" in tree:
        return tuple(tree[f"#{place}"] for place in range(len(tree)))
    return {int(name) if name.isdecimal() else name: each for name, each in sorted(tree.items())}


def within(states: States, key: str) -> States:
    return {p.removeprefix(f"{key}/"): t for p, t in states.items() if p.startswith(f"{key}/")}


def without(states: States, *keys: str) -> States:
    return {path: t for path, t in states.items() if path.partition("/")[0] not in keys}
