"""A backward pass through attention that gives the same bytes each time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import Node


@contextmanager
def deterministic_attention(outputs: list[Tensor]) -> Iterator[None]:
    """Make attention deterministic in a backward pass from these outputs.

    On a GPU, flash and efficient attention add up the queries' gradients in any order, unless torch
    is in its strict deterministic mode: with `warn_only` they only warn. That mode also refuses
    operations that some models need, such as `cumsum`, so it is on for attention's nodes alone.
    """
    callers_mode = torch.get_deterministic_debug_mode()

    def be_strict(*_: object) -> None:
        torch.set_deterministic_debug_mode("error")

    def restore(*_: object) -> None:
        torch.set_deterministic_debug_mode(callers_mode)

    for node in _graph_nodes(outputs):
        if node.name().startswith("ScaledDotProduct"):
            node.register_prehook(be_strict)
            node.register_hook(restore)
    try:
        yield
    finally:
        restore()


def _graph_nodes(outputs: list[Tensor]) -> set[Node]:
    """Return every node of the graph that leads to these outputs."""
    nodes: set[Node] = set()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return nodes
