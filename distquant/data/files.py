"""Read the rows of a local file, only as far as they are asked for.

The builders of `datasets` are not used. Those for JSON and CSV guess types ("NA" turns null), the
one for Parquet starts threads that read the whole file, and a compute node may lack the package.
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
from distquant.data.limits import BYTES_PER_VALUE, UnpackingMeter
from distquant.data.tables import arrow_rows, parquet_rows
from distquant.errors import UserError, first_line


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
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
# No one library will do: pyarrow has no xz, and fsspec reads a truncated .zst without an error.
COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
MAX_LINE_CHARACTERS = 200_000_000
_PIECE_CHARACTERS = 1 << 16
_READ_BYTES = 1 << 20


def file_format(file: str) -> str | None:
    """Return the format that a file's name stands for, such as "csv" for rows.tsv.gz, or None."""
    path = Path(file)
    if _decompressor(file):
        path = Path(path.stem)
    return FORMATS.get(path.suffix.lower())


def read_rows(file: str, column: str | None) -> Generator[Row, None, None]:
    """Yield a file's rows. `column` is the column that the user named, if any."""
    with _open_decompressed(file) as (stream, meter):
        for row in _parse_rows(stream, file, column):
            meter.end_row()
            yield row


def read_text_pieces(file: str) -> Generator[str, None, None]:
    """Yield a text file's whole text in short pieces, however long its lines are."""
    with _open_decompressed(file) as (stream, meter), _decode(stream) as text:
        while piece := text.readline(_PIECE_CHARACTERS):
            _refuse_nul(piece, file)
            meter.end_row()
            yield piece


def cannot_open_error(error: OSError) -> UserError:
    """Return the error for a data file or folder that the system would not open."""
    cause = "it is a symbolic link that loops" if error.errno == errno.ELOOP else error.strerror
    return UserError(f"Can't open {error.filename}: {cause}. Check --data.")


def _parse_rows(stream: IO[bytes], file: str, column: str | None) -> Iterator[Row]:
    """Yield the rows in a file's decompressed bytes, through the parser for its format."""
    file_size = Path(file).stat().st_size
    match file_format(file):
        case "parquet" if _decompressor(file):
            # Parquet's index is at its end, and a compressed stream can't seek there and back.
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(stream, unpacked)
                yield from parquet_rows(unpacked, file, file_size)
        case "parquet":
            yield from parquet_rows(stream, file, file_size)
        case "arrow":
            yield from arrow_rows(stream, file, file_size)
        case "csv":
            yield from csv_rows(_read_lines(stream, file), column, file)
        case "txt":
            for line in _read_lines(stream, file):
                yield {"text": line.removesuffix("\n")}
        case "json" if not _holds_json_lines(file):
            yield from json_rows.document_rows(_decode(stream), file)
        case _:
            yield from json_rows.line_rows(_read_lines(stream, file), file)


def _holds_json_lines(file: str) -> bool:
    """Return whether a .json file really holds JSON Lines, as C4's shards do."""
    with _open_decompressed(file) as (stream, _), _decode(stream) as text:
        opening = text.read(json_rows.CHUNK_CHARACTERS)
    _refuse_nul(opening, file)
    return json_rows.starts_as_json_lines(opening)


def _decode(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _read_lines(stream: IO[bytes], file: str) -> Iterator[str]:
    """Yield a stream's lines as text, and refuse a line that is too long or holds a NUL."""
    with _decode(stream) as text:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{file} has a line of over {MAX_LINE_CHARACTERS:,} characters. "
                    "Save it with one row a line."
                )
            _refuse_nul(line, file)
            yield line


def _refuse_nul(text: str, file: str) -> None:
    """Refuse text that holds a NUL character.

    UTF-16 without a byte order mark decodes as UTF-8 with no error, but with NULs between letters.
    """
    if "\0" in text:
        raise UserError(
            f"{file} holds a NUL character, so it is probably UTF-16 and not UTF-8 text. "
            "Save it as UTF-8, with no NUL characters."
        )


def _decompressor(file: str) -> Callable[[IO[bytes]], Any] | None:
    return COMPRESSIONS.get(Path(file).suffix.lower())


class _MeteredStream(io.RawIOBase):
    """A decompressed stream that tells a meter how much memory its content will take."""

    def __init__(self, stream: IO[bytes], meter: UnpackingMeter) -> None:
        self._stream = stream
        self._meter = meter

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(min(len(buffer), _READ_BYTES))
        values = chunk.count(b",") + chunk.count(b"\n")
        self._meter.add(len(chunk) + BYTES_PER_VALUE * values)
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def _open_decompressed(file: str) -> Iterator[tuple[IO[bytes], UnpackingMeter]]:
    """Open a file's decompressed bytes, with the meter that limits how much they unpack to.

    Any error that arises while the bytes are read or parsed becomes a `UserError`.
    """
    try:
        with Path(file).open("rb") as raw:
            meter = UnpackingMeter(file, Path(file).stat().st_size)
            decompress = _decompressor(file)
            if decompress:
                yield io.BufferedReader(_MeteredStream(decompress(raw), meter)), meter
            else:
                yield raw, meter
    except UserError:
        raise
    except UnicodeError:
        raise UserError(
            f"{file} is not UTF-8 text. Save it as UTF-8 or, if it is compressed, "
            "end its name with .gz, .bz2, .xz or .zst."
        ) from None
    except PermissionError:
        raise UserError(f"No permission to read {file}. Check its owner and mode.") from None
    except Exception as error:  # Arrow and each decompressor have their own types of error.
        if isinstance(error, OSError) and error.filename:
            raise cannot_open_error(error) from None
        raise UserError(
            f"Can't read {file}: {first_line(error).rstrip('.')}. It is damaged, or is not what "
            "its name says. Save or download it again."
        ) from error
