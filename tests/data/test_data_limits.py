"""A small file that unpacks to far more is refused. Most tests lower the limits to stay quick."""

import io
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from byte_tokens import byte_tokenizer, evaluation_windows
from test_data_files import PACKERS

from distquant.config import DataOptions
from distquant.data import calibration_rows, limits
from distquant.errors import UserError

both_readers = pytest.mark.parametrize("reader", [calibration_rows, evaluation_windows])


@pytest.fixture
def low_limits(monkeypatch):
    lowered = {
        "MAX_ROW_BYTES": 50_000,
        "MAX_ROW_GROUP_BYTES": 200_000,
        "MAX_TOTAL_BYTES": 400_000,
        "MAX_BLANKS": 300,
    }
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)


@pytest.fixture
def read(tmp_path):
    def read(name, content, reader=calibration_rows, **options):
        (tmp_path / name).write_bytes(content)
        return reader(DataOptions(data=str(tmp_path / name), seq_len=4, **options), byte_tokenizer)

    return read


def table(kind, values, compression="zstd"):
    """Return the bytes of a Parquet or Arrow file with one column, `text`."""
    file = io.BytesIO()
    content = pa.table({"text": values})
    if kind == "parquet":
        pq.write_table(content, file, compression=compression)
    else:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(file, content.schema, options=options) as writer:
            writer.write_table(content)
    return file.getvalue()


@pytest.mark.parametrize("packing", [".gz", ".bz2", ".xz", ".zst"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "txt", "csv", "parquet", "arrow"])
def test_a_long_row_is_refused(kind, packing, read, low_limits):
    content = table(kind, ["a" * 99_000], None) if kind == "arrow" else b'"' + b"a" * 99_000
    with pytest.raises(UserError, match=r"over 50,000 bytes before a row ends.*limit"):
        read(f"a.{kind}{packing}", PACKERS[packing](content))


def test_values_count_for_more_than_their_bytes(read, low_limits):
    with pytest.raises(UserError, match="before a row ends"):
        read("a.json.zst", zstandard.compress(b"[[" + b"0," * 5000 + b"0]]"))
    with pytest.raises(UserError, match="limit of 10,000 messages"):
        read("a.jsonl", b'{"messages": [' + b'"a",' * 10_000 + b'"a"]}\n{}')


def test_an_uncompressed_file_has_no_such_limit(read, low_limits):
    assert read("a.txt", (b"a" * 99_000 + b"\n") * 9) == [list(b"aaaa")] * 9


def test_many_long_rows_are_read_up_to_a_total(read, low_limits):
    content = zstandard.compress((b"a" * 10_000 + b"\n") * 99)
    assert len(read("a.txt.zst", content, samples=35)) == 35
    with pytest.raises(UserError, match="over 400,000 bytes in all"):
        read("a.txt.zst", content)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("parquet", ["a" * 99_000], "before a row ends"),
        ("parquet", ["a" * 99_000, "b", "c"], "before a row ends"),
        ("parquet", [[0] * 99_000], "in one row group"),
        ("parquet", [f"{n:20000}" for n in range(20)], "in one row group"),
        ("parquet", ["a" * 40_000] * 99, "in all"),
        ("arrow", ["a" * 99_000], "before a row ends"),
        ("arrow", ["a" * 10_000] * 30, "in one batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tables_that_are_compressed_within(kind, values, message, read, low_limits):
    assert read(f"a.{kind}", table(kind, ["abcd"] * 3)) == [list(b"abcd")] * 3
    with pytest.raises(UserError, match=f"unpacks to over .* {message}"):
        read(f"a.{kind}", table(kind, values))


@both_readers
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        *((kind, b"\n" * 999) for kind in ("txt", "jsonl", "csv")),
        ("txt", (b" " * 9000 + b"\n") * 9),
        ("csv", b"id,text\n" + b",\n" * 999),
        ("json", b"[" + b'"",' * 999 + b'""]'),
        ("jsonl", b'{"text": null}\n' * 999),
        ("jsonl", b'{"messages": [""]}\n' * 999),
        ("parquet", table("parquet", pa.nulls(999, pa.string()))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_endless_blanks_are_refused(kind, content, reader, read, low_limits):
    with pytest.raises(UserError, match="blank beyond the limit of 300 rows or lines"):
        read(f"a.{kind}", content, reader)


def test_each_row_of_text_allows_more_blanks(read, low_limits):
    assert len(read("a.txt", (b"a" + b"\n" * 100) * 20)) == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "byte", "count", "message"),
    [
        ("a.parquet.zst", b"\0", 4000, "over 16,000,000 bytes"),
        ("a.jsonl.zst", b"a", 189, "over 16,000,000 bytes"),
        ("a.jsonl.zst", b"\n", 1000, "limit of 200,000 rows"),
        ("a.txt.zst", b"\n", 1000, "limit of 200,000 rows"),
    ],
)
def test_the_real_limits(name, byte, count, message, read):
    with pytest.raises(UserError, match=message):
        read(name, zstandard.compress(byte * 10**6) * count)


@pytest.mark.slow
def test_rows_of_a_megabyte_are_shuffled_in_bounded_memory(read):
    content = zstandard.compress(b'{"text": "' + b"a" * 10**6 + b'"}\n') * 11_000
    tracemalloc.start()
    try:
        assert read("a.jsonl.zst", content, samples=8, seed=0) == [list(b"aaaa")] * 8
        assert tracemalloc.get_traced_memory()[1] < 350e6
    finally:
        tracemalloc.stop()
