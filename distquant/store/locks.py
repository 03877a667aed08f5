"""Holding a run's or a sweep's folder: alone to write it, or beside other readers."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distquant.base.files import locked
from distquant.base.paths import FOLDER_LOCK, PARTIAL, is_lock, is_partial
from distquant.errors import UserError


@contextmanager
def locked_folder(folder: Path, is_ours: Callable[[Path], bool]) -> Iterator[None]:
    """Hold a folder that is ours or empty. One that doesn't become ours is removed again."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_ours(folder):
            refuse_foreign(folder)
        lock = locked(folder / FOLDER_LOCK, folder)
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Use another folder.") from None
    try:
        with lock:
            _remove_leftovers(folder)
            try:
                yield
            finally:
                with suppress(OSError):  # the job's own error says more
                    _remove_leftovers(folder)
    finally:
        if not is_ours(folder):
            (folder / FOLDER_LOCK).unlink(missing_ok=True)
            for path in created:
                with suppress(OSError):
                    path.rmdir()


@contextmanager
def shared_lock(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            lock = os.open(folder / FOLDER_LOCK, os.O_RDONLY | os.O_CREAT, 0o666)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing {folder}. Wait until it ends.") from None
        except OSError:
            pass  # a read-only run can't be given a lock, and needs none
        yield


def refuse_foreign(folder: Path) -> None:
    names = [p.name for p in folder.iterdir() if not (is_lock(p.name) or is_partial(p.name))]
    if names:
        raise UserError(
            f"{folder} holds files that distquant didn't write, such as {min(names)}. Use a new "
            "or empty folder."
        )


def _remove_leftovers(folder: Path) -> None:
    """What a killed job or worker was in the middle of writing."""
    for path in [path for path in folder.rglob(f".*{PARTIAL}") if is_partial(path.name)]:
        if path.is_dir():
            # Workers may outlive their job by a moment, and still be at work in there.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
