class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
