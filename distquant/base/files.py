"""Files and folders that appear whole or not at all, with their locks, access and checksums."""

import errno
import glob
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from distquant.base.paths import PARTIAL, is_url_lock
from distquant.errors import UserError

# A temporary name holds a tag of 32 hex digits. These two are fixed, so that other jobs find them.
_LOCK_TAG = "0" * 32
_SCRATCH_TAG = "1" * 32
_ANY_TAG_GLOB = "[0-9a-f]" * 32

_ALL_PERMISSIONS = 0o777
_OWNER_AND_GROUP = 0o770
_OWNER_ONLY = 0o700
_READ_AND_WRITE = 0o666
_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX

_COMPARED_BYTES = 1 << 20


@contextmanager
def atomic(path: Path, guarded: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the body succeeds.

    The file is synced to the disk, so a manifest that lists it afterwards holds even if the power
    fails. A `guarded` file, and any folder made for it, is no more readable than the nearest
    folder that existed before.
    """
    existing_parent = next(folder for folder in path.absolute().parents if folder.exists())
    mode = _ALL_PERMISSIONS
    if guarded:
        mode &= existing_parent.stat().st_mode
    path.parent.mkdir(mode, parents=True, exist_ok=True)

    temporary = _temporary_path(path)
    try:
        if guarded:
            temporary.touch(mode & _READ_AND_WRITE)
        yield temporary

        if path.exists():
            shutil.copymode(path, temporary)
        _sync(temporary)
        temporary.replace(path)
        # The folders that were made for the file must survive a power failure too.
        for folder in path.absolute().parents:
            _sync(folder)
            if folder == existing_parent:
                break
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a new, empty folder, which takes the place of `folder` if the body succeeds.

    Modes, groups and access lists stay as the user set them, and a link to `folder` stays a link.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The names are new each time, since a lost worker may still be writing under an old name.
    new = _temporary_path(folder)
    old = _temporary_path(folder)
    lock = _temporary_path(folder, _LOCK_TAG)

    with locked(lock, folder):
        _remove_temporary_folders(folder)
        try:
            new.mkdir()
            # Access is copied first, so that the files are never more exposed than they will be.
            copy_permissions(folder, new)
            yield new

            for path in (*new.rglob("*"), new):
                _sync(path)
            for name in leaf_paths(new):
                copy_permissions(folder / name, new / name)
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
            _sync(folder.parent)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            _remove_temporary_folders(folder)
            lock.unlink(missing_ok=True)


@contextmanager
def scratch_folder(place: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder beside `place`, and remove it afterwards.

    A job that names the same place waits until this one has finished.
    """
    place.parent.mkdir(parents=True, exist_ok=True)
    scratch = _temporary_path(place, _SCRATCH_TAG)
    lock = _temporary_path(place, _LOCK_TAG)
    with filelock.FileLock(lock):
        # A job that was killed may have left the folder.
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.unlink(missing_ok=True)


def locked(lock: Path, folder: Path | str) -> AbstractContextManager[object]:
    """Take the `lock` file that guards `folder`, or refuse if another job holds it.

    The system drops the lock when its process ends, so a killed job never blocks the next.
    """
    try:
        return filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another job is using {folder}. Wait, or use another --out.") from None


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk, where the system allows it."""
    with suppress(PermissionError):  # A folder may be writable and yet not readable.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems can't sync a folder.
                raise
        finally:
            os.close(descriptor)


def _temporary_path(path: Path, tag: str | None = None) -> Path:
    """Return a hidden path beside `path`. Without a `tag`, the path is a new one each time."""
    return path.with_name(f".{path.name}.{tag or uuid.uuid4().hex}{PARTIAL}")


def _remove_temporary_folders(folder: Path) -> None:
    """Remove the temporary folders that this job or an earlier one made beside `folder`."""
    pattern = f".{glob.escape(folder.name)}.{_ANY_TAG_GLOB}{PARTIAL}"
    for path in folder.parent.glob(pattern):
        shutil.rmtree(path, ignore_errors=True)


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, group and access list of `old`, which it will replace."""
    if not old.exists():
        return
    old_status = old.stat()
    new_status = new.stat()
    if (old_status.st_uid, old_status.st_gid) != (new_status.st_uid, new_status.st_gid):
        # Only root may give a file to another user. An owner of -1 is left unchanged.
        owner = old_status.st_uid if os.geteuid() == 0 else -1
        os.chown(new, owner, old_status.st_gid)
    shutil.copystat(old, new)
    os.utime(new)  # `copystat` has copied the old times too.


def safe_permissions(source: Path, copy: Path) -> int:
    """Return the permission bits with which the folder `copy` shows `source` to nobody new.

    The folders above `source` also limit who can read it. A folder that is above `copy` too guards
    both alike, so it doesn't count.
    """
    source = source.resolve()
    copy = copy.resolve()
    unshared_parents = [folder for folder in source.parents if folder not in copy.parents]

    bits = _ALL_PERMISSIONS
    for path in (source, *unshared_parents):
        status = path.stat()
        group_bit = stat.S_IXGRP if path.is_dir() else stat.S_IRGRP
        others_bit = stat.S_IXOTH if path.is_dir() else stat.S_IROTH
        if not status.st_mode & group_bit:
            return _OWNER_ONLY
        if not status.st_mode & others_bit:
            same_group = status.st_gid == copy.stat().st_gid
            bits &= _OWNER_AND_GROUP if same_group else _OWNER_ONLY
    return bits


def restrict(folder: Path, bits: int) -> None:
    """Remove every permission except `bits` from a folder and from all that it holds."""
    for path in (folder, *folder.rglob("*")):
        with suppress(FileNotFoundError):  # A worker that is being replaced may rename its file.
            mode = path.stat().st_mode
            excess_bits = mode & _ALL_PERMISSIONS & ~bits
            if excess_bits and not path.is_symlink():
                path.chmod(mode & (_SPECIAL_BITS | bits))


def leaf_paths(folder: Path) -> list[str]:
    """Return the sorted relative paths of the files, links and empty folders below `folder`.

    A folder that was downloaded from a URL may hold that URL's locks, which are left out.
    """
    names = []
    for path in folder.rglob("*"):
        has_children = not path.is_symlink() and path.is_dir() and any(path.iterdir())
        name = str(path.relative_to(folder))
        if not has_children and not is_url_lock(name):
            names.append(name)
    return sorted(names)


def link_or_copy(existing: Path, new: Path) -> None:
    """Make `new` a hard link to a file, or a copy of it on a file system that has no links."""
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(existing, new)
    except OSError:
        shutil.copyfile(existing, new)


def is_prefix_of(part: Path, whole: Path) -> bool:
    """Return whether the file `part` is a copy of `whole`, or a copy that was cut short."""
    with part.open("rb") as part_file, whole.open("rb") as whole_file:
        while chunk := part_file.read(_COMPARED_BYTES):
            if chunk != whole_file.read(len(chunk)):
                return False
    return True


def json_text(content: Any) -> str:
    """Return JSON in the form in which distquant stores it: indented, with a final newline."""
    return json.dumps(content, indent=2) + "\n"


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file atomically."""
    with atomic(path) as temporary:
        temporary.write_text(json_text(content), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or refuse a file that is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path} as JSON ({error}). Correct or restore it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Correct or restore it.")
    return content


def checksum(path: Path) -> str:
    """Return a file's XXH128 digest, which finds damage at 15 times the speed of SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def damaged_files(folder: Path, checksums: dict[str, str]) -> list[str]:
    """Return the names in `checksums` whose files are missing from `folder` or have changed."""
    return [
        name
        for name, expected in checksums.items()
        if not (folder / name).is_file() or checksum(folder / name) != expected
    ]


def refuse_later_version(stored: dict[str, Any], ours: int, where: Path) -> None:
    """Refuse a stored record whose `format_version` is later than `ours`."""
    version = stored.get("format_version")
    if isinstance(version, int) and version > ours:
        raise UserError(f"{where} has format version {version}. Upgrade distquant to open it.")


def folder_bytes(folder: Path) -> int:
    """Return the total size of the files below a folder."""
    paths = (folder / name for name in leaf_paths(folder))
    return sum(path.stat().st_size for path in paths if path.is_file())
