"""Files that appear whole or not at all, and their checksums."""

import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from distquant.base.paths import PARTIAL, is_url_lock
from distquant.errors import UserError


@contextmanager
def atomic(path: Path, guarded: bool = False) -> Iterator[Path]:
    """Yield a temporary name, and rename it to `path` if the body succeeds. The file is then on
    the disk, so a manifest that lists it afterwards holds even if the power fails.

    A `guarded` file, and any folder made for it, is no more readable than the folder above.
    """
    above = next(folder for folder in path.absolute().parents if folder.exists())
    mode = above.stat().st_mode & 0o777 if guarded else 0o777
    path.parent.mkdir(mode, parents=True, exist_ok=True)
    temporary = _temporary_name(path)
    try:
        if guarded:
            temporary.touch(mode & 0o666)
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        _sync(temporary)
        temporary.replace(path)
        for folder in path.absolute().parents:  # those that were made for it must last too
            _sync(folder)
            if folder == above:
                break
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a new folder, which takes the place of `folder` if the body succeeds.

    Modes, groups and access lists stay as the user set them, and a link to `folder` stays a link.
    """
    folder = folder.resolve()
    leftovers = f".{glob.escape(folder.name)}.{'[0-9a-f]' * 32}{PARTIAL}"

    def remove_leftovers() -> None:
        for path in folder.parent.glob(leftovers):
            shutil.rmtree(path, ignore_errors=True)

    # A new name each time, since a lost worker may still be writing under the last one.
    new, old = _temporary_name(folder), _temporary_name(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = folder.with_name(f".{folder.name}.{'0' * 32}{PARTIAL}")
    with locked(lock, folder):
        remove_leftovers()
        try:
            new.mkdir()
            copy_access(folder, new)  # now, so that the files are never more exposed than later
            yield new
            for path in (*new.rglob("*"), new):
                _sync(path)
            for name in entries(new):
                copy_access(folder / name, new / name)
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
            _sync(folder.parent)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            remove_leftovers()
            lock.unlink(missing_ok=True)


@contextmanager
def scratch_folder(place: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder beside `place`, and remove it afterwards. Jobs that name the
    same place take turns."""
    place.parent.mkdir(parents=True, exist_ok=True)
    scratch = place.with_name(f".{place.name}.{'1' * 32}{PARTIAL}")
    lock = place.with_name(f".{place.name}.{'0' * 32}{PARTIAL}")
    with filelock.FileLock(lock):
        shutil.rmtree(scratch, ignore_errors=True)  # of a job that was killed
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.unlink(missing_ok=True)


def locked(lock: Path, folder: Path | str) -> AbstractContextManager[object]:
    """The system drops this lock with its process, so a killed job never blocks the next."""
    try:
        return filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another job is using {folder}. Wait, or use another --out.") from None


def _sync(path: Path) -> None:
    with suppress(PermissionError):  # a folder may be writable and yet not readable
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems can't sync a folder
                raise
        finally:
            os.close(descriptor)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the mode, group and access list of the file or folder that it will replace."""
    if old.exists():
        was, now = old.stat(), new.stat()
        if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
            os.chown(new, -1 if os.geteuid() else was.st_uid, was.st_gid)  # only root gives away
        shutil.copystat(old, new)
        os.utime(new)


def readers_of(source: Path, copy: Path) -> int:
    """The permission bits that a folder `copy` may have, so that it shows what `source` holds
    to nobody new. Folders above both guard both alike, so they don't count."""
    source, copy, bits = source.resolve(), copy.resolve(), 0o777
    for path in (source, *(folder for folder in source.parents if folder not in copy.parents)):
        status = path.stat()
        group, others = (0o010, 0o001) if path.is_dir() else (0o040, 0o004)
        if not status.st_mode & group:
            return 0o700
        if not status.st_mode & others:
            bits &= 0o770 if status.st_gid == copy.stat().st_gid else 0o700
    return bits


def restrict(folder: Path, bits: int) -> None:
    """Take all permissions but `bits` from a folder and from what it holds."""
    for path in (folder, *folder.rglob("*")):
        with suppress(FileNotFoundError):  # a worker that is being replaced may rename its file
            if (mode := path.stat().st_mode) & 0o777 & ~bits and not path.is_symlink():
                path.chmod(mode & (0o7000 | bits))


def entries(folder: Path) -> list[str]:
    """The files, links and empty folders below `folder`, by their relative paths. The locks of a
    URL that it was downloaded from are left out."""
    leaves = (
        p for p in folder.rglob("*") if p.is_symlink() or not (p.is_dir() and any(p.iterdir()))
    )
    names = (str(path.relative_to(folder)) for path in leaves)
    return sorted(name for name in names if not is_url_lock(name))


def link_or_copy(existing: Path, new: Path) -> None:
    """Give a file a second name."""
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(existing, new)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(existing, new)


def is_start_of(part: Path, whole: Path) -> bool:
    """Whether `part` is a copy of `whole`, or what is left of one that was cut short."""
    with part.open("rb") as first, whole.open("rb") as second:
        chunks = iter(lambda: first.read(1 << 20), b"")
        return all(chunk == second.read(len(chunk)) for chunk in chunks)


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json_text(content), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path} as JSON ({error}). Correct or restore it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Correct or restore it.")
    return content


def checksum(path: Path) -> str:
    """XXH128, which finds damage at 15 times the speed of SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def damaged(folder: Path, checksums: dict[str, str]) -> list[str]:
    """The files that are missing or no longer as they were written."""
    return [
        name
        for name, expected in checksums.items()
        if not (folder / name).is_file() or checksum(folder / name) != expected
    ]


def refuse_later_version(stored: dict[str, Any], ours: int, where: Path) -> None:
    if isinstance(version := stored.get("format_version"), int) and version > ours:
        raise UserError(f"{where} has format version {version}. Upgrade distquant to open it.")


def folder_bytes(folder: Path) -> int:
    paths = (folder / name for name in entries(folder))
    return sum(path.stat().st_size for path in paths if path.is_file())
