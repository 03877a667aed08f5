"""Limits that keep a small file from taking gigabytes of memory or minutes to read."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from distquant.errors import UserError

ItemT = TypeVar("ItemT")

# Text unpacks to a few times its compressed size. A file may always unpack to this many times its
# size, and beyond that up to the three sizes below.
MAX_EXPANSION = 50
MAX_ROW_BYTES = 16_000_000
MAX_ROW_GROUP_BYTES = 500_000_000  # Arrow may unpack a whole row group or batch at once.
MAX_TOTAL_BYTES = 2_000_000_000
BYTES_PER_VALUE = 16  # Each comma or line break adds this, since parsing makes an object there.

MAX_MESSAGES = 10_000

MAX_BLANKS = 200_000
BLANKS_PER_ROW = 100  # Each row that holds text allows this many more.
_SPACES_PER_BLANK = 100  # A long line of white space counts as several blank rows.

_LOOK_AHEAD_CHARACTERS = 4_000_000


class UnpackingMeter:
    """A count of the bytes that a compressed file has unpacked to, which refuses too many."""

    def __init__(self, file: str, file_size: int) -> None:
        self._file = file
        self._file_size = file_size
        self._row_bytes = 0
        self._total_bytes = 0

    def add(self, count: int) -> None:
        """Count more unpacked bytes, and refuse if the row or the file is over its limit."""
        self._row_bytes += count
        self._total_bytes += count
        self.check(self._row_bytes, MAX_ROW_BYTES, "before a row ends")
        self.check(self._total_bytes, MAX_TOTAL_BYTES, "in all")

    def end_row(self) -> None:
        """Start counting the next row's bytes."""
        self._row_bytes = 0

    def check(self, count: int, allowed: int, scope: str) -> None:
        """Refuse `count` bytes if they exceed both `allowed` and what the file's size explains."""
        limit = max(allowed, MAX_EXPANSION * self._file_size)
        if count > limit:
            raise UserError(
                f"{self._file} unpacks to over {limit:,} bytes {scope}, which is the limit for a "
                f"file of {self._file_size:,} bytes. If it holds what you expect, save it "
                "uncompressed, with shorter rows."
            )


def look_ahead(items: Iterator[ItemT], count: int, length: Callable[[ItemT], int]) -> list[ItemT]:
    """Take the next `count` items, or fewer once their lengths add up to millions of characters."""
    taken = []
    characters = 0
    for item in islice(items, count):
        taken.append(item)
        characters += length(item)
        if characters > _LOOK_AHEAD_CHARACTERS:
            break
    return taken


def limit_blanks(
    items: Iterable[ItemT], source: str, is_filled: Callable[[ItemT], object] = bool
) -> Iterator[ItemT]:
    """Yield every item, blank or not, but refuse the source once too many have been blank.

    Reading stops when there are enough samples, so nothing else would end a flood of blank rows.
    """
    blanks_left = MAX_BLANKS
    for item in items:
        if is_filled(item):
            blanks_left += BLANKS_PER_ROW
        else:
            blanks_left -= 1
            if isinstance(item, str):
                blanks_left -= len(item) // _SPACES_PER_BLANK
        if blanks_left < 0:
            raise UserError(
                f"{source} is blank beyond the limit of {MAX_BLANKS:,} rows or lines, plus "
                f"{BLANKS_PER_ROW} for each that holds text. Remove the blank ones, or pass "
                "another --column."
            )
        yield item
