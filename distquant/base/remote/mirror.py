"""A local folder that stands in for a prefix, and is uploaded at each commit.

Files go up before the records that list them, and are deleted after, so the prefix is always a
folder that a job could have left on a disk.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from distquant.base import folders
from distquant.base.files import PARTIAL, locked, read_json, write_json
from distquant.base.remote.bucket import Bucket, home_of, side_by_side
from distquant.base.remote.lease import Lease
from distquant.errors import UserError

log = logging.getLogger(__name__)

_EXPORT_RECORD = "distquant.json"
# In the order in which they go up, after all other files.
_RECORDS = (_EXPORT_RECORD, ".run.json.spare", "run.json", "sweep.json")
_WRITING: dict[Path, "_Mirror"] = {}


@contextmanager
def mirror(url: str, mode: Literal["read", "annotate", "write"]) -> Iterator[Path]:
    """To `annotate` is to add a score or a report, which needs no lock."""
    bucket, home = Bucket(url), home_of(url)
    _check_ours(bucket, may_be_empty=mode == "write")
    home.mkdir(0o700, parents=True, exist_ok=True)
    with locked(home / "lock", url):
        lease, copy = Lease(bucket), _Mirror(bucket, home / "mirror")
        if mode != "write" and copy.is_ahead:  # leave that work for its job
            copy = _Mirror(bucket, home / "copy")
        log.info("Working on %s in %s", url, copy.folder)
        try:
            with _writing(copy, lease) if mode == "write" else _reading(copy, lease, mode):
                yield copy.folder
        except UserError as error:
            error.args = (str(error).replace(str(copy.folder), url),)
            raise


def push(folder: Path) -> None:
    """If this folder is, or lies in, a mirror that is being written."""
    for root, copy in _WRITING.items():
        if folder.is_relative_to(root):
            copy.push()


def url_of(folder: Path) -> str:
    for root, copy in _WRITING.items():
        if folder.is_relative_to(root):
            return "/".join([copy.bucket.url, *folder.relative_to(root).parts])
    return str(folder)


def _check_ours(bucket: Bucket, may_be_empty: bool) -> None:
    """Before anything is downloaded or locked."""
    if not ((everything := bucket.listing()) or may_be_empty):
        raise UserError(f"There is nothing at {bucket.url}. Check the URL.")
    if everything.keys().isdisjoint(_RECORDS) and everything and everything == bucket.contents():
        raise UserError(
            f"{bucket.url} holds files that distquant didn't write, such as "
            f"{min(everything) or 'itself'}. Give a run, an export or, to write, an unused prefix."
        )


@contextmanager
def _reading(copy: "_Mirror", lease: Lease, mode: str) -> Iterator[None]:
    copy.pull(lease.unfinished)
    try:
        yield
    finally:  # scores that fail a gate are kept too
        try:
            for name in copy.changed() if mode == "annotate" else ():
                copy.upload(name)
        except UserError as error:
            log.warning("%s The result is only in %s.", error, copy.folder)


@contextmanager
def _writing(copy: "_Mirror", lease: Lease) -> Iterator[None]:
    lease.take()
    try:
        copy.pull(lease.unfinished)
        _WRITING[copy.folder], copy.lease = copy, lease
        copy.save_state(ahead=True)
        try:
            with folders.standing_in(copy.folder, copy.bucket.url, copy.push):
                yield
        except BaseException:
            with suppress(UserError):  # the job's own error says more
                copy.push(last=True)
            raise
        copy.push(last=True)
        log.info("Uploaded to %s", copy.bucket.url)
    finally:
        _WRITING.pop(copy.folder, None)
        with suppress(UserError):  # the next job then waits to see that it is dead
            lease.release()


class _Mirror:
    lease: Lease

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket, self.folder, self._state = bucket, folder, folder.with_suffix(".json")
        state = read_json(self._state) if self._state.exists() else {}
        # Each object's version, and its file's size and time when the two were the same.
        self._known: dict[str, list] = state.get("files", {})
        self.is_ahead = bool(state.get("ahead"))  # a job ended here before all was uploaded

    def save_state(self, ahead: bool) -> None:
        write_json(self._state, {"files": self._known, "ahead": ahead})

    def pull(self, unfinished: list[str]) -> None:
        """Make the folder what the prefix holds. Work that is yet to go up stays, unless another
        job has written there since."""
        there = {name: version for name, (version, _) in self.bucket.contents().items()}
        usable = [name for name in there if not name.startswith(tuple(unfinished))]
        self.folder.mkdir(exist_ok=True)
        here, known = self._files(), self._known
        records = (
            {n for n in names if PurePosixPath(n).name in _RECORDS} for names in (there, known)
        )
        if self.is_ahead and all(
            known.get(n, [None])[0] == there.get(n) for n in set.union(*records)
        ):
            kept = set(here)
        else:
            kept = {n for n in usable if n in here and known.get(n) == [there[n], *here[n]]}
        for name in here.keys() - kept:
            (self.folder / name).unlink()
        for folder in sorted(self.folder.rglob("*"), reverse=True):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        missing = [name for name in usable if name not in kept]
        side_by_side(lambda name: self.bucket.download(name, self.folder / name), missing)
        here = self._files()
        self._known = {name: known.get(name) or [there[name]] for name in there}
        self._known |= {name: [there[name]] for name in there if name not in usable}
        self._known |= {name: [there[name], *here[name]] for name in missing}
        self.save_state(ahead=False)

    def changed(self) -> list[str]:
        return [n for n, stat in self._files().items() if self._known.get(n, [])[1:] != stat]

    def upload(self, name: str) -> None:
        stat = (self.folder / name).stat()
        version = self.bucket.upload(self.folder / name, name)
        self._known[name] = [version, stat.st_size, stat.st_mtime_ns]

    def push(self, last: bool = False) -> None:
        changed, lease = self.changed(), self.lease
        turns = [[n for n in changed if PurePosixPath(n).name == record] for record in _RECORDS]
        others = [name for name in changed if PurePosixPath(name).name not in _RECORDS]
        try:
            lease.check()
            # An export is many objects. Until the last is up, nothing may take them for one.
            exports = [name.removesuffix(_EXPORT_RECORD) for name in turns[0]]
            lease.note_unfinished(sorted({*lease.unfinished, *exports}))
            self._delete([name for name in turns[0] if name in self._known])
            for names in filter(None, (others, *turns)):
                side_by_side(self.upload, names)
                lease.check()
            # If the folder itself has been removed, that is no reason to empty the prefix.
            if not (here := self._files()).keys().isdisjoint(_RECORDS):
                self._delete([name for name in self._known if name not in here])
                lease.note_unfinished([])
        except BaseException:
            last = False
            raise
        finally:
            self.save_state(ahead=not last)

    def _delete(self, names: list[str]) -> None:
        side_by_side(self.bucket.delete, names)
        for name in names:
            del self._known[name]

    def _files(self) -> dict[str, list[int]]:
        """Those that are finished."""
        found = {}
        for path in self.folder.rglob("*"):
            name = path.relative_to(self.folder)
            if path.name != ".lock" and not any(part.endswith(PARTIAL) for part in name.parts):
                with suppress(FileNotFoundError):
                    if path.is_file():
                        stat = path.stat()
                        found[str(name)] = [stat.st_size, stat.st_mtime_ns]
        return found
