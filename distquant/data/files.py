"""Rows of a local file, from the stream that `datasets` opens.

Its JSON and CSV builders guess types ("NA" turns null, "2024-01-01" a timestamp) and take a row's
extra cells for an index, so those formats are parsed here.
"""

import io
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from distquant.data.columns import Row
from distquant.data.csv_rows import csv_rows
from distquant.data.json_rows import json_rows
from distquant.data.library import quiet_datasets
from distquant.data.parquet_rows import arrow_rows, parquet_rows
from distquant.errors import UserError, first_line

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".txt": "txt",
    ".md": "txt",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
MAX_LINE = 200_000_000  # characters


def format_of(file: str) -> str | None:
    """The format that a file's name stands for."""
    path = Path(file)
    return FORMATS.get((Path(path.stem) if _compression(file) else path).suffix.lower())


def rows(file: str, column: str | None) -> Generator[Row, None, None]:
    kind = format_of(file)
    with _opened(file) as (datasets, link):
        if kind == "parquet":
            yield from _parquet_rows(datasets, link)
        elif kind == "arrow":
            with _byte_stream(datasets, link) as content:
                yield from arrow_rows(content)
        else:
            with _text_stream(datasets, link) as stream:
                if kind == "json":
                    yield from json_rows(_pieces(stream), file)
                elif kind == "csv":
                    yield from csv_rows(_lines(stream, file), column, file)
                else:
                    yield from ({"text": line.removesuffix("\n")} for line in _lines(stream, file))


def characters(file: str) -> Generator[str, None, None]:
    """A text file as it is, in pieces, however long its lines are."""
    with _opened(file) as (datasets, link), _text_stream(datasets, link) as stream:
        yield from _pieces(stream)


def _compression(file: str) -> str:
    suffix = Path(file).suffix.lower()
    return suffix if suffix in COMPRESSIONS else ""


@contextmanager
def _opened(file: str) -> Iterator[tuple[Any, Path]]:
    """`datasets` and a link to the file. Whatever goes wrong in reading it becomes a message.

    The link has a plain name, as `datasets` takes a path for a glob pattern and a chain of URLs.
    """
    with quiet_datasets() as datasets, tempfile.TemporaryDirectory(prefix="distquant-") as folder:
        link = Path(folder, f"rows.{format_of(file)}{_compression(file)}")
        link.symlink_to(Path(file).absolute())
        try:
            yield datasets, link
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
            cause = first_line(error).replace(str(link), file)
            raise UserError(
                f"Can't read {file}: {cause.rstrip('.')}. It is damaged, or is not what its name "
                "says. Save or download it again."
            ) from error


def _byte_stream(datasets: Any, link: Path) -> IO[bytes]:
    from datasets.utils.file_utils import xopen
    from pyarrow import input_stream

    if link.suffix in (".zst", ".zstd"):
        # The zstandard package, which `datasets` would use, ends quietly on a truncated file.
        return input_stream(link, compression="zstd")
    return xopen(datasets.StreamingDownloadManager().extract(str(link)), "rb")


def _text_stream(datasets: Any, link: Path) -> IO[str]:
    return io.TextIOWrapper(_byte_stream(datasets, link), encoding="utf-8-sig")


def _pieces(stream: IO[str]) -> Iterator[str]:
    """Lines, the long ones in parts."""
    while piece := stream.readline(1 << 16):
        yield _checked(piece)


def _lines(stream: IO[str], file: str) -> Iterator[str]:
    while line := stream.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise UserError(
                f"{file} has a line of over {MAX_LINE:,} characters. Save it with one row a line."
            )
        yield _checked(line)


def _checked(text: str) -> str:
    # UTF-16 without a byte order mark is valid UTF-8, with a NUL beside each letter.
    if text.count("\0") > max(1, len(text) // 4):
        raise UnicodeError
    return text


def _parquet_rows(datasets: Any, link: Path) -> Iterator[Row]:
    with _byte_stream(datasets, link) as stream:
        if not _compression(link.name):
            yield from parquet_rows(stream)
            return
        # Parquet's index is at its end, and a compressed stream can't seek there and back.
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            yield from parquet_rows(unpacked)
