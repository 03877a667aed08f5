"""Shuffle a stream through a buffer that is bounded in both rows and bytes.

The shuffle of `datasets` bounds only the rows, and draws them in another order. The order must not
change, since a run stores a digest of the tokens that its seed drew.
"""

import copy
import io
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from distquant.data.columns import nesting_error

ItemT = TypeVar("ItemT")

BUFFER_ROWS = 10_000
BUFFER_BYTES = 256_000_000


def shuffled(items: Iterable[ItemT], seed: int | None) -> Iterator[ItemT]:
    """Yield the items in an order that the seed decides, or as they come if there is no seed."""
    if seed is None:
        yield from items
        return

    generator = random.Random(seed)
    # A pickled row has a known size, and its token ids take a tenth of the memory.
    unread = map(_pickle, items)
    buffer: list[bytes] = []
    buffer_bytes = 0
    while True:
        while len(buffer) < BUFFER_ROWS and buffer_bytes < BUFFER_BYTES:
            row = next(unread, None)
            if row is None:
                break
            buffer.append(row)
            buffer_bytes += len(row)
        if not buffer:
            return

        # Of Random's methods, only random() is promised to repeat across Python versions.
        index = int(generator.random() * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        row = buffer.pop()
        buffer_bytes -= len(row)
        yield pickle.loads(row)


class _PlainPickler(pickle.Pickler):
    """A pickler that stores arrays as lists and mappings as dicts.

    A Python program's row may be a view of a tensor, and pickle would store the whole tensor.
    """

    def reducer_override(self, value: Any) -> Any:
        if hasattr(value, "tolist"):
            return copy.copy, (value.tolist(),)
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        return NotImplemented


def _pickle(item: object) -> bytes:
    stream = io.BytesIO()
    try:
        _PlainPickler(stream, protocol=5).dump(item)
    except RecursionError:
        raise nesting_error(getattr(item, "where", "A row")) from None
    return stream.getvalue()
