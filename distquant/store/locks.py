"""Locking a run's or a sweep's folder: exclusively to write it, or shared to read it."""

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
    """Create a folder and lock it exclusively. Refuse it unless it is empty or `is_ours`.

    If the job ends before the folder has become ours, the folders created here are removed again.
    """
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_ours(folder):
            refuse_unless_empty(folder)
        lock = locked(folder / FOLDER_LOCK, folder)
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Use another folder.") from None

    try:
        with lock:
            _remove_partial_files(folder)
            try:
                yield
            finally:
                # A failure to clean up must not hide the job's own error.
                with suppress(OSError):
                    _remove_partial_files(folder)
    finally:
        if not is_ours(folder):
            (folder / FOLDER_LOCK).unlink(missing_ok=True)
            for path in new_folders:
                with suppress(OSError):
                    path.rmdir()


@contextmanager
def shared_lock(folder: Path) -> Iterator[None]:
    """Lock a folder against writers, beside any other readers. Refuse if a job is writing it."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder / FOLDER_LOCK, os.O_RDONLY | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing {folder}. Wait until it ends.") from None
        except OSError:
            pass  # A read-only folder can't be given a lock, and needs none.
        yield


def refuse_unless_empty(folder: Path) -> None:
    """Refuse a folder that holds anything but our lock files and half-written files."""
    names = [path.name for path in folder.iterdir()]
    user_names = [name for name in names if not is_lock(name) and not is_partial(name)]
    if user_names:
        raise UserError(
            f"{folder} holds files that distquant didn't write, such as {min(user_names)}. Use a "
            "new or empty folder."
        )


def _remove_partial_files(folder: Path) -> None:
    """Delete whatever a killed job or worker was in the middle of writing."""
    partial_paths = [path for path in folder.rglob(f".*{PARTIAL}") if is_partial(path.name)]
    for path in partial_paths:
        if path.is_dir():
            # Workers may outlive their job by a moment, and still be at work in there.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
