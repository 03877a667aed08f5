import re


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        # Messages quote addresses, ours and libraries', and end up in shared logs.
        super().__init__(re.sub(r"(:/+)[^\s/@:]*:\S*@", r"\1", message))


class Impossible(UserError):
    """A dry run has found that the job can't be done. `result` is its whole report."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Stopped(Exception):
    """The job was asked to stop, and has saved its place. The same command again goes on."""


class GateFailed(Exception):
    """The KL is over --max-kl. All else was done, and `result` is what would have been returned."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


class WorkerLost(Exception):
    """A worker or its node died. The work since the last snapshot can be done again."""

    def __init__(self, cause: str, during: str = "start-up") -> None:
        super().__init__(cause, during)
        self.cause, self.during = cause, during
