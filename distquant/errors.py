"""The exceptions that distquant raises on purpose."""

import re

# This matches the `user:password@` that follows a URL's scheme.
_URL_CREDENTIALS = re.compile(r"(:/+)[^\s/@:]*:\S*@")


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote URLs and end up in shared logs, so any credentials are removed.
        super().__init__(_URL_CREDENTIALS.sub(r"\1", message))


class Impossible(UserError):
    """A dry run has found that the job can't be done. `result` is the dry run's whole report."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


class Stopped(Exception):
    """The job was asked to stop, and has saved its progress. The same command resumes it."""


class GateFailed(Exception):
    """A score is beyond a limit. The command did all of its work, and `result` is its outcome."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


class WorkerLost(Exception):
    """A worker or its node died. The work since the last snapshot can be done again."""

    def __init__(self, cause: str, during: str = "start-up") -> None:
        super().__init__(cause, during)
        self.cause = cause
        self.during = during


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the error's type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
