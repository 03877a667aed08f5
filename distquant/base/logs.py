"""distquant's log, as plain lines on standard error."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks standard error up each time, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("distquant")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
