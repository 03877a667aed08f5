"""Read the rows of Parquet and Arrow files with pyarrow, within the limits on unpacking.

Both formats compress their columns, so a small file may hold gigabytes.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from distquant.data import limits
from distquant.data.columns import Row
from distquant.data.limits import UnpackingMeter

Decoder = Callable[[Any], Any]

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_BYTES_PER_LIST_ITEM = 8
# A compressed Arrow buffer is its unpacked length, in 8 little-endian bytes, and then a frame. This
# matches the magic number of a Zstandard or LZ4 frame, after the zeros that end such a length.
_LENGTH_BYTES = 8
_FRAME_START = re.compile(rb"(?<=\0\0\0)(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")


def parquet_rows(stream: IO[bytes], file: str, file_size: int) -> Iterator[Row]:
    """Yield a Parquet file's rows, reading no more of it than they need."""
    from pyarrow.parquet import ParquetFile

    meter = UnpackingMeter(file, file_size)
    # With no buffer size a row group is read whole, and one row group can be the whole file.
    with ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES) as table:
        for index in range(table.num_row_groups):
            batch_size = _safe_batch_size(table.metadata.row_group(index), meter)
            for batch in table.iter_batches(batch_size, [index], use_threads=False):
                yield from _batch_rows(batch, meter)


def _safe_batch_size(row_group: Any, meter: UnpackingMeter) -> int:
    """Return how many of a row group's rows to unpack at once, or refuse the group as too large."""
    columns = [row_group.column(index) for index in range(row_group.num_columns)]
    compressed_bytes = sum(column.total_compressed_size for column in columns)
    uncompressed_bytes = sum(column.total_uncompressed_size for column in columns)
    # A list of equal numbers takes no room in the file, even before compression.
    list_items = sum(column.num_values - row_group.num_rows for column in columns)
    unpacked_bytes = max(uncompressed_bytes, _BYTES_PER_LIST_ITEM * list_items)

    mean_row_bytes = unpacked_bytes // max(row_group.num_rows, 1)
    meter.check(unpacked_bytes, limits.MAX_ROW_GROUP_BYTES, "in one row group")
    meter.check(mean_row_bytes, limits.MAX_ROW_BYTES, "before a row ends")

    # Every row may repeat one long value that is stored once, so a group that compresses
    # suspiciously well is read one row at a time.
    safe_bytes = max(limits.MAX_ROW_BYTES // _BATCH_ROWS, limits.MAX_EXPANSION * compressed_bytes)
    return 1 if unpacked_bytes > safe_bytes else _BATCH_ROWS


def arrow_rows(stream: IO[bytes], file: str, file_size: int) -> Iterator[Row]:
    """Yield the rows of a file in Arrow's stream format, which `Dataset.save_to_disk` writes."""
    from pyarrow.ipc import open_stream

    meter = UnpackingMeter(file, file_size)
    for batch in open_stream(_CheckedArrowStream(stream, meter)):
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from _batch_rows(batch.slice(start, _BATCH_ROWS), meter)


class _CheckedArrowStream(io.RawIOBase):
    """An Arrow stream that refuses a batch which would unpack to too much, before Arrow sees it.

    pyarrow can't say what a batch will unpack to. It does read each batch in one call, so this adds
    up the lengths that the batch's compressed buffers declare.
    """

    def __init__(self, stream: IO[bytes], meter: UnpackingMeter) -> None:
        self._stream = stream
        self._meter = meter

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self._stream.read(size)
        unpacked_bytes = 0
        for frame in _FRAME_START.finditer(content):
            start = frame.start()
            if start % _LENGTH_BYTES == 0:  # Arrow aligns every buffer.
                unpacked_bytes += int.from_bytes(content[start - _LENGTH_BYTES : start], "little")
        self._meter.check(unpacked_bytes, limits.MAX_ROW_GROUP_BYTES, "in one batch")
        return content


def _batch_rows(batch: Any, meter: UnpackingMeter) -> list[Row]:
    """Count a record batch against the limits, and return its rows as dicts."""
    from pyarrow import struct

    mean_row_bytes = batch.nbytes // max(len(batch), 1)
    for _ in range(len(batch)):
        meter.add(mean_row_bytes)
        meter.end_row()

    rows = batch.to_pylist()
    decode = _json_decoder(struct(list(batch.schema)))
    if decode is None:
        return rows
    return [decode(row) for row in rows]


def _json_decoder(arrow_type: Any) -> Decoder | None:
    """Return a function that parses the JSON fields in a value of this type, if it has any.

    `datasets` stores a field as JSON if its type varies, as it does in chats. pyarrow returns such
    a field as a string.
    """
    from pyarrow import JsonType, StructType

    if isinstance(arrow_type, JsonType):
        return _skipping_empty(json.loads)

    if isinstance(arrow_type, StructType):
        decoders = {}
        for field in arrow_type:
            decoder = _json_decoder(field.type)
            if decoder:
                decoders[field.name] = decoder

        def decode_struct(row: Row) -> Row:
            return row | {name: decode(row[name]) for name, decode in decoders.items()}

        return _skipping_empty(decode_struct) if decoders else None

    is_list = hasattr(arrow_type, "value_type")
    decode_item = _json_decoder(arrow_type.value_type) if is_list else None
    if decode_item is None:
        return None
    return _skipping_empty(lambda items: [decode_item(item) for item in items])


def _skipping_empty(decode: Decoder) -> Decoder:
    """Wrap a decoder so that it leaves a null or empty value as it is."""
    return lambda value: decode(value) if value else value
