"""Rows of a Parquet file, read only as far as they are asked for.

The Parquet builder of `datasets` runs Arrow's scanner, whose threads go on to read the whole file
however few rows are taken, and can still be at it when the process exits.
"""

from collections.abc import Iterator
from typing import IO

from distquant.data.columns import Row


def parquet_rows(stream: IO[bytes]) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    # With no buffer size a row group is read whole, and one can be the whole file.
    with ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            yield from batch.to_pylist()
