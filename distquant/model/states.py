"""The tensors that pass from one block to the next.

Most models pass on only their hidden states. Others add indices, shared keys and values, or an
input for each block. Together they form a tree, which is kept flat, as a dict from paths such as
`kv/full/#0` to tensors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

States = dict[str, Tensor]

HIDDEN = "hidden"
# The token ids travel too, unless the states are just one tensor of [sequences, positions, width].
TOKENS = "tokens"
# Sequences that hold several continuations of a context carry their numbers. See `branches.py`.
BRANCHES = "branches"


@dataclass(frozen=True)
class Flow:
    """How one block's arguments and results connect to the states.

    The hidden states are always its first argument and its first result. Any argument that `takes`
    doesn't list, such as a mask, depends only on the shape of the tokens.
    """

    # For a block that returns a tuple, this says which items are not None.
    returns: tuple[bool, ...] | None = None
    takes: dict[str, str] = field(default_factory=dict)  # argument -> its key in the states
    gives: dict[str, int] = field(default_factory=dict)  # key -> its position among the results
    shares: tuple[str, ...] = ()  # the arguments in `takes` that are dicts, which blocks add to
    ends: tuple[str, ...] = ()  # the keys that no later block takes


def flatten_tree(tree: Any, key: str) -> States:
    """Return every tensor in nested dicts, tuples and lists, keyed by a path starting with `key`.

    An item of a tuple or list is named `#0`, `#1` and so on. Anything but a tensor is left out.
    """
    if isinstance(tree, Tensor):
        return {key: tree}
    if isinstance(tree, tuple | list):
        branches = {f"#{position}": branch for position, branch in enumerate(tree)}
    elif isinstance(tree, Mapping):
        branches = dict(tree)
    else:
        return {}

    tensors: States = {}
    for name, branch in branches.items():
        tensors.update(flatten_tree(branch, f"{key}/{name}"))
    return tensors


def unflatten_tree(states: States, key: str) -> Any:
    """Rebuild the tensor, tuple or dict that `flatten_tree` stored under `key`."""
    if key in states:
        return states[key]
    subtree = subtree_tensors(states, key)
    names = sorted({path.partition("/")[0] for path in subtree})
    branches = {name: unflatten_tree(subtree, name) for name in names}
    if "#0" in branches:
        return tuple(branches[f"#{position}"] for position in range(len(branches)))
    return {int(name) if name.isdecimal() else name: branch for name, branch in branches.items()}


def subtree_tensors(states: States, key: str) -> States:
    """Return the tensors whose paths start with `key/`, keyed by their paths without that start."""
    prefix = f"{key}/"
    return {
        path.removeprefix(prefix): tensor
        for path, tensor in states.items()
        if path.startswith(prefix)
    }


def drop_subtrees(states: States, *keys: str) -> States:
    """Return the states, less every tensor that is at or below one of these top-level keys."""
    return {path: tensor for path, tensor in states.items() if path.partition("/")[0] not in keys}
