"""Rows of Parquet and Arrow files, which may be compressed within."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from distquant.data import limits
from distquant.data.columns import Row
from distquant.data.limits import Meter

_BATCH = 64  # rows
_FRAME = re.compile(rb"(?<=\0\0\0)(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")  # Zstandard's or LZ4's


def parquet_rows(content: IO[bytes], file: str, size: int) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    meter = Meter(file, size)
    # With no buffer size a row group is read whole, and one row group can be the whole file.
    with ParquetFile(content, pre_buffer=False, buffer_size=1 << 20) as table:
        for index in range(table.num_row_groups):
            step = _batch_size(table.metadata.row_group(index), meter)
            for batch in table.iter_batches(step, [index], use_threads=False):
                yield from _batch_rows(batch, meter)


def _batch_size(group: Any, meter: Meter) -> int:
    """How many rows to take at once. A row group that is too large is refused unread."""
    columns = [group.column(index) for index in range(group.num_columns)]
    # A list of equal numbers takes no room in the file, even before compression.
    in_lists = sum(column.num_values - group.num_rows for column in columns)
    unpacked = max(sum(column.total_uncompressed_size for column in columns), 8 * in_lists)
    meter.check(unpacked, limits.MAX_GROUP, "in one row group")
    meter.check(unpacked // max(group.num_rows, 1), limits.MAX_ROW, "before a row ends")
    # Every row may repeat one long value, which is stored once.
    packed = sum(column.total_compressed_size for column in columns)
    return 1 if unpacked > max(limits.MAX_ROW // _BATCH, limits.EXPANSION * packed) else _BATCH


def arrow_rows(content: IO[bytes], file: str, size: int) -> Iterator[Row]:
    """Arrow's stream format, which `Dataset.save_to_disk` writes."""
    from pyarrow.ipc import open_stream

    meter = Meter(file, size)
    for batch in open_stream(_CheckedStream(content, meter)):
        for start in range(0, len(batch), _BATCH):
            yield from _batch_rows(batch.slice(start, _BATCH), meter)


class _CheckedStream(io.RawIOBase):
    """Arrow reads a batch in one call, and has no way to ask what it will unpack to. But each
    compressed buffer starts with that length, in the 8 bytes before its frame."""

    def __init__(self, content: IO[bytes], meter: Meter) -> None:
        self._content, self._meter = content, meter

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._content.read(size)
        starts = (frame.start() for frame in _FRAME.finditer(data) if frame.start() % 8 == 0)
        unpacked = sum(int.from_bytes(data[at - 8 : at], "little") for at in starts)
        self._meter.check(unpacked, limits.MAX_GROUP, "in one batch")
        return data


def _batch_rows(batch: Any, meter: Meter) -> list[Row]:
    from pyarrow import struct

    mean = batch.nbytes // max(len(batch), 1)
    for _ in range(len(batch)):
        meter.add(mean)
        meter.end_row()
    rows, decode = batch.to_pylist(), _json_decoder(struct(list(batch.schema)))
    return list(map(decode, rows)) if decode else rows


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """A function that parses the JSON fields within an Arrow type, or None if it has none.

    `datasets` stores values of mixed types, as chats have, as JSON, and Arrow returns strings.
    """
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
