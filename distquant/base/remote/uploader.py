"""Uploading a mirror at each commit, in a thread, so that the job doesn't wait for the network.

Files go up before the records that list them, and are deleted after, so the prefix is always a
folder that a job could have left on a disk.
"""

import shutil
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from distquant.base import paths
from distquant.base.files import link_or_copy
from distquant.base.remote.bucket import side_by_side
from distquant.base.remote.lease import Lease
from distquant.base.remote.mirror import Mirror, Stamp, called, listed_files
from distquant.errors import UserError

# A waiting commit keeps its snapshot on the disk. Beyond this many, a new one replaces the last.
MOST_WAITING = 16


@dataclass(frozen=True)
class _Commit:
    """The mirror as it was at one moment. The job goes on to replace and delete its files."""

    files: dict[str, Stamp]
    folder: Path  # holds a hard link to each of them that had yet to go up


class Uploader:
    def __init__(self, mirror: Mirror, lease: Lease) -> None:
        self._mirror = mirror
        self._lease = lease
        self._outbox = mirror.folder.with_name("outbox")
        self._numbers = count()
        self._waiting: deque[_Commit] = deque()
        self._news = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> "Uploader":
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Upload the rest, also after a job that failed: the next one resumes from it."""
        try:
            if self._error is None:
                self._add_commit()
        finally:
            with self._news:
                self._closed = True
                self._news.notify()
            self._thread.join()
            shutil.rmtree(self._outbox, ignore_errors=True)
        self._mirror.is_ahead = self._error is not None
        self._mirror.save_state()
        if self._error and error is None:  # otherwise the job's own error says more
            raise self._error

    def commit(self) -> None:
        """Raises the error of an earlier commit's upload, which stops the job."""
        if self._error:
            raise self._error
        self._add_commit()

    def _add_commit(self) -> None:
        files = self._mirror.files()
        folder = self._outbox / str(next(self._numbers))
        for name in self._mirror.changed(files):
            try:
                link_or_copy(self._mirror.folder / name, folder / name)
            except FileNotFoundError:  # a worker has just removed it, so no record lists it
                del files[name]
        with self._news:
            if len(self._waiting) >= MOST_WAITING:
                shutil.rmtree(self._waiting.pop().folder, ignore_errors=True)
            self._waiting.append(_Commit(files, folder))
            self._news.notify()

    def _work(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                commit = self._waiting.popleft()
            try:
                self._send(commit)
            except BaseException as error:
                self._error = error
                return
            finally:
                shutil.rmtree(commit.folder, ignore_errors=True)
                with suppress(OSError):
                    self._mirror.save_state()

    def _send(self, commit: _Commit) -> None:
        mirror = self._mirror
        # A file that was already up when the commit was made has no link.
        changed = {name for name in mirror.changed(commit.files) if (commit.folder / name).exists()}
        # If the folder itself has been removed, that is no reason to empty the prefix.
        gone = set()
        if not commit.files.keys().isdisjoint(paths.RECORDS):
            gone = set(filter(self._may_delete, mirror.known.keys() - commit.files.keys()))
        if not (changed or gone):
            return
        self._lease.check()
        self._refuse_others_changes(changed | gone)

        records = set(filter(paths.is_record, changed))
        mirror.ours |= listed_files(commit.folder, records)
        exports = called(paths.RECORD, records)
        for record in exports:
            self._begin_export(commit, record, changed | gone)
        # A sweep's record lists no file, and marks the prefix as ours. A card precedes its export,
        # so that it is there if all the listed files are.
        self._upload(commit, called(paths.SWEEP, records) + called(paths.CARD, changed))
        self._upload(commit, changed - records)
        for kind in paths.RECORDS:
            self._upload(commit, called(kind, records))
        self._delete([*gone, *(_beside(record, paths.UNFINISHED_RECORD) for record in exports)])

    def _may_delete(self, name: str) -> bool:
        """A sweep's scores are whatever files `trials` holds, and a dead job's last snapshot may
        be in no record."""
        is_state = any(paths.is_snapshot(name, s) for s in (paths.RESUMING, paths.GRADIENTS))
        return name in self._mirror.ours or paths.is_trial(name) or is_state

    def _refuse_others_changes(self, names: set[str]) -> None:
        """The lock keeps other jobs out, but not a user with their own tools."""
        there = self._mirror.bucket.contents()
        for name in sorted(names & there.keys()):
            if there[name][0] != self._mirror.version(name):
                raise UserError(
                    f"{self._mirror.url}/{name} was changed while this job ran, so the job has "
                    "left it alone. Run the command again."
                )

    def _begin_export(self, commit: _Commit, record: str, outdated: set[str]) -> None:
        """An export is many objects. Until the last is up, nothing may take them for a whole one,
        and yet a record must say which are ours. So that goes up first, under another name."""
        mirror = self._mirror
        folder = PurePosixPath(record).parent
        old = {name for name in outdated if PurePosixPath(name).is_relative_to(folder)}
        self._delete((old & mirror.ours) - {record, _beside(record, paths.CARD)})
        unfinished = _beside(record, paths.UNFINISHED_RECORD)
        mirror.known[unfinished] = [mirror.bucket.upload(commit.folder / record, unfinished)]
        self._delete([record])

    def _upload(self, commit: _Commit, names: Iterable[str]) -> None:
        def upload(name: str) -> None:
            version = self._mirror.bucket.upload(commit.folder / name, name)
            self._mirror.known[name] = [version, *commit.files[name]]

        lacking = self._mirror.changed({name: commit.files[name] for name in names})
        if lacking:
            self._lease.check()
            side_by_side(upload, sorted(lacking))

    def _delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            self._mirror.bucket.delete(name)
            del self._mirror.known[name]

        present = {name for name in names if self._mirror.version(name)}
        if present:
            self._lease.check()
            side_by_side(delete, present)


def _beside(name: str, other: str) -> str:
    return str(PurePosixPath(name).with_name(other))
