"""Shuffling a stream through a buffer that is bounded in rows and in bytes."""

import copy
import io
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from distquant.data.columns import too_deep

ItemT = TypeVar("ItemT")

BUFFER_ROWS = 10_000
BUFFER_BYTES = 256_000_000


def shuffled(items: Iterable[ItemT], seed: int | None) -> Iterator[ItemT]:
    if seed is None:
        yield from items
        return
    # Of Random's methods, only random() is promised to repeat across Python versions.
    draw = random.Random(seed).random
    # Pickled, a row has a known size, and its token ids take a tenth of the memory.
    rest, buffer, held = map(_pickled, items), list[bytes](), 0
    while True:
        while len(buffer) < BUFFER_ROWS and held < BUFFER_BYTES and (row := next(rest, None)):
            buffer.append(row)
            held += len(row)
        if not buffer:
            return
        index = int(draw() * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        held -= len(buffer[-1])
        yield pickle.loads(buffer.pop())


class _PlainPickler(pickle.Pickler):
    """For a Python program's rows. A tensor's row would be pickled with the whole tensor."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(value, "tolist"):
            return copy.copy, (value.tolist(),)
        return (dict, (list(value.items()),)) if isinstance(value, Mapping) else NotImplemented


def _pickled(item: object) -> bytes:
    stream = io.BytesIO()
    try:
        _PlainPickler(stream, protocol=5).dump(item)
    except RecursionError:
        raise too_deep(getattr(item, "where", "A row")) from None
    return stream.getvalue()
