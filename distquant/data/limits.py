"""Limits that keep a small file from taking gigabytes or minutes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from distquant.errors import UserError

ItemT = TypeVar("ItemT")

# Text unpacks to a few times its size. A file may always unpack to this many times its own, and
# beyond that to the three sizes below, in bytes.
EXPANSION = 50
MAX_ROW = 16_000_000
MAX_GROUP = 500_000_000  # of a table's rows, which Arrow may unpack all at once
MAX_TOTAL = 2_000_000_000
PER_VALUE = 16  # bytes more for a comma or a line break, since parsing makes an object of each

MAX_MESSAGES = 10_000

MAX_BLANKS = 200_000
BLANKS_PER_ROW = 100  # more are allowed for each row that is not blank
_SPACES_PER_BLANK = 100
_LOOK_AHEAD = 4_000_000  # characters


class Meter:
    """Counts the bytes that a file of `size` bytes unpacks to."""

    def __init__(self, file: str, size: int) -> None:
        self._file, self._size = file, size
        self._row = self._total = 0

    def add(self, count: int) -> None:
        self._row += count
        self._total += count
        self.check(self._row, MAX_ROW, "before a row ends")
        self.check(self._total, MAX_TOTAL, "in all")

    def end_row(self) -> None:
        self._row = 0

    def check(self, count: int, floor: int, where: str) -> None:
        if count > (limit := max(floor, EXPANSION * self._size)):
            raise UserError(
                f"{self._file} unpacks to over {limit:,} bytes {where}, which is the limit for a "
                f"file of {self._size:,} bytes. If it holds what you expect, save it uncompressed, "
                "with shorter rows."
            )


def first_few(items: Iterator[ItemT], count: int, size: Callable[[ItemT], int]) -> list[ItemT]:
    """The first `count` items, or fewer if they are large."""
    taken, total = list[ItemT](), 0
    for item in islice(items, count):
        taken.append(item)
        if (total := total + size(item)) > _LOOK_AHEAD:
            break
    return taken


def few_blanks(
    items: Iterable[ItemT], source: str, is_filled: Callable[[ItemT], object] = bool
) -> Iterator[ItemT]:
    """The same items, until too many are blank. Blank ones bring no sample nearer, so nothing
    else would end the reading."""
    allowed = MAX_BLANKS
    for item in items:
        if is_filled(item):
            allowed += BLANKS_PER_ROW
        else:
            allowed -= 1 + (len(item) // _SPACES_PER_BLANK if isinstance(item, str) else 0)
        if allowed < 0:
            raise UserError(
                f"{source} is blank beyond the limit of {MAX_BLANKS:,} rows or lines, plus "
                f"{BLANKS_PER_ROW} for each that holds text. Remove the blank ones, or pass "
                "another --column."
            )
        yield item
