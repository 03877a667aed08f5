"""distquant's log, as plain lines on standard error."""

import logging
import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")


def printable(text: str) -> str:
    """Replace control characters with their escapes, leaving tabs and newlines.

    Names may come from a stranger's files. A terminal would obey control characters in them, and
    XML forbids such characters.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _StderrHandler(logging.Handler):
    """A handler that looks `sys.stderr` up for each record, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    """Send distquant's log to standard error, from the INFO level up."""
    logger = logging.getLogger("distquant")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
