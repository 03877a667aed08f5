"""Rows of a Parquet or Arrow file, read only as far as they are asked for.

The Parquet builder of `datasets` runs Arrow's scanner, whose threads go on to read the whole file
however few rows are taken, and can still be at it when the process exits.
"""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from distquant.data.columns import Row


def parquet_rows(stream: IO[bytes]) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    # With no buffer size a row group is read whole, and one can be the whole file.
    with ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            yield from _rows(batch)


def arrow_rows(stream: IO[bytes]) -> Iterator[Row]:
    """Arrow's stream format, which `Dataset.save_to_disk` writes."""
    from pyarrow.ipc import open_stream

    for batch in open_stream(stream):
        for start in range(0, len(batch), 64):
            yield from _rows(batch.slice(start, 64))


def _rows(batch: Any) -> Iterator[Row]:
    from pyarrow import struct

    rows, decode = batch.to_pylist(), _json_decoder(struct(list(batch.schema)))
    return map(decode, rows) if decode else iter(rows)


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """`datasets` stores values of mixed types, as chats have, in Arrow's JSON type, which comes
    back as strings. None if there is none within `kind`."""
    from pyarrow import JsonType, StructType

    if isinstance(kind, JsonType):
        return lambda text: text and json.loads(text)
    if isinstance(kind, StructType):
        inner = {part.name: decode for part in kind if (decode := _json_decoder(part.type))}
        if inner:
            return lambda row: row and row | {name: f(row[name]) for name, f in inner.items()}
    elif hasattr(kind, "value_type") and (each := _json_decoder(kind.value_type)):
        return lambda items: items and list(map(each, items))
    return None
