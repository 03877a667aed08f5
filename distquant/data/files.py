"""Rows of a local file, read only as far as they are asked for.

The builders of `datasets` are not used. Those for JSON and CSV guess types ("NA" turns null), and
the one for Parquet starts threads that read the whole file, however few rows are taken.
"""

import bz2
import errno
import gzip
import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from distquant.data import json_rows
from distquant.data.columns import Row
from distquant.data.csv_rows import csv_rows
from distquant.data.limits import PER_VALUE, Meter
from distquant.data.tables import arrow_rows, parquet_rows
from distquant.errors import UserError, first_line


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    # The zstandard package would end without an error on a truncated file.
    from pyarrow import input_stream

    return input_stream(file, compression="zstd")


FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".txt": "txt",
    ".md": "txt",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
MAX_LINE = 200_000_000  # characters


def format_of(file: str) -> str | None:
    """The format that a file's name stands for."""
    path = Path(file)
    return FORMATS.get((Path(path.stem) if _decompressor(file) else path).suffix.lower())


def rows(file: str, column: str | None) -> Generator[Row, None, None]:
    with _opened(file) as (content, meter):
        for row in _rows_of(content, file, column):
            meter.end_row()
            yield row


def _rows_of(content: IO[bytes], file: str, column: str | None) -> Iterator[Row]:
    kind, size = format_of(file), Path(file).stat().st_size
    if kind == "parquet" and _decompressor(file):
        # Parquet's index is at its end, and a compressed stream can't seek there and back.
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(content, unpacked)
            yield from parquet_rows(unpacked, file, size)
    elif kind == "parquet":
        yield from parquet_rows(content, file, size)
    elif kind == "arrow":
        yield from arrow_rows(content, file, size)
    elif kind == "csv":
        yield from csv_rows(_lines(content, file), column, file)
    elif kind == "txt":
        yield from ({"text": line.removesuffix("\n")} for line in _lines(content, file))
    elif kind == "jsonl" or _holds_json_lines(file):
        yield from json_rows.line_rows(_lines(content, file), file)
    else:
        yield from json_rows.document_rows(_text(content), file)


def characters(file: str) -> Generator[str, None, None]:
    """A text file as it is, in pieces, however long its lines are."""
    with _opened(file) as (content, meter):
        for piece in _lines(content, file, cut_at=1 << 16):
            meter.end_row()
            yield piece


def _decompressor(file: str) -> Callable[[IO[bytes]], Any] | None:
    return COMPRESSIONS.get(Path(file).suffix.lower())


class _Metered(io.RawIOBase):
    def __init__(self, unpacked: IO[bytes], meter: Meter) -> None:
        self._unpacked, self._meter = unpacked, meter

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unpacked.read(min(len(buffer), 1 << 20))
        self._meter.add(len(data) + PER_VALUE * (data.count(b",") + data.count(b"\n")))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def _opened(file: str) -> Iterator[tuple[IO[bytes], Meter]]:
    """The file's bytes, decompressed. Whatever goes wrong in reading them becomes a message."""
    try:
        with Path(file).open("rb") as raw:
            meter, decompress = Meter(file, Path(file).stat().st_size), _decompressor(file)
            yield io.BufferedReader(_Metered(decompress(raw), meter)) if decompress else raw, meter
    except UserError:
        raise
    except UnicodeError:
        raise UserError(
            f"{file} is not UTF-8 text. Save it as UTF-8 or, if it is compressed, "
            "end its name with .gz, .bz2, .xz or .zst."
        ) from None
    except PermissionError:
        raise UserError(f"No permission to read {file}. Check its owner and mode.") from None
    except Exception as error:  # Each decompressor and Arrow has error types of its own.
        if isinstance(error, OSError) and error.filename:
            raise cannot_open(error) from None
        raise UserError(
            f"Can't read {file}: {first_line(error).rstrip('.')}. It is damaged, or is not what "
            "its name says. Save or download it again."
        ) from error


def cannot_open(error: OSError) -> UserError:
    cause = "it is a symbolic link that loops" if error.errno == errno.ELOOP else error.strerror
    return UserError(f"Can't open {error.filename}: {cause}. Check --data.")


def _text(content: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(content, encoding="utf-8-sig")


def _lines(content: IO[bytes], file: str, cut_at: int | None = None) -> Iterator[str]:
    with _text(content) as stream:
        while line := stream.readline(cut_at or MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise UserError(
                    f"{file} has a line of over {MAX_LINE:,} characters. "
                    "Save it with one row a line."
                )
            yield _not_utf16(line)


def _not_utf16(text: str) -> str:
    # UTF-16 without a byte order mark decodes as UTF-8, with a NUL beside each letter.
    if text.count("\0") > max(1, len(text) // 4):
        raise UnicodeError
    return text


def _holds_json_lines(file: str) -> bool:
    """JSON Lines are often named .json, as C4's shards are."""
    with _opened(file) as (content, _), _text(content) as stream:
        return bool(json_rows.TWO_VALUES.match(_not_utf16(stream.read(json_rows.SMALL_DOCUMENT))))
