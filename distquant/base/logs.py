"""distquant's log, as plain lines on standard error."""

import logging
import re
import sys


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey and XML forbids. Names may come
    from a stranger's files."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]"
    return re.sub(controls, lambda found: found[0].encode("unicode_escape").decode(), text)


class _StderrHandler(logging.Handler):
    """Looks standard error up each time, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("distquant")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
