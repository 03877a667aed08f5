"""Uploading a mirror in a thread, so that the job doesn't wait for the network.

A commit is a state of the mirror from which a job could resume. Its files are uploaded before the
records that list them, and old files are deleted last. So the URL always holds a folder that a job
could have left on a disk.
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
from distquant.base.remote.bucket import in_threads
from distquant.base.remote.lease import Lease
from distquant.base.remote.mirror import Mirror, Stamp, listed_files, sibling, with_file_name
from distquant.errors import UserError

# A waiting commit keeps its snapshot on the disk. Once this many are waiting, a new commit replaces
# the last of them.
MOST_WAITING = 16


@dataclass(frozen=True)
class _Commit:
    """The mirror as it was at one moment, while the job goes on to replace and delete its files."""

    files: dict[str, Stamp]
    folder: Path  # This holds a hard link to each of the files that had yet to be uploaded.


class Uploader:
    """A context that uploads a mirror's commits in order, and its final state on leaving."""

    def __init__(self, mirror: Mirror, lease: Lease) -> None:
        self._mirror = mirror
        self._lease = lease
        self._outbox = mirror.folder.with_name("outbox")
        self._commit_numbers = count()
        self._waiting: deque[_Commit] = deque()
        self._queue_changed = threading.Condition()
        self._closed = False
        self._upload_error: BaseException | None = None
        self._thread = threading.Thread(target=self._send_waiting_commits, daemon=True)

    def __enter__(self) -> "Uploader":
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, job_error: BaseException | None, traceback: object) -> None:
        """Upload the mirror's final state, even if the job failed: the next job resumes from it."""
        try:
            if self._upload_error is None:
                self._queue_commit()
        finally:
            with self._queue_changed:
                self._closed = True
                self._queue_changed.notify()
            self._thread.join()
            shutil.rmtree(self._outbox, ignore_errors=True)

        self._mirror.is_ahead = self._upload_error is not None
        self._mirror.save_state()
        # If the job failed too, its own error tells the user more.
        if self._upload_error and job_error is None:
            raise self._upload_error

    def commit(self) -> None:
        """Queue the mirror's present state for upload, or raise an earlier upload's error."""
        if self._upload_error:
            raise self._upload_error
        self._queue_commit()

    def _queue_commit(self) -> None:
        """Link the mirror's changed files into a new folder, and hand that to the thread."""
        files = self._mirror.files()
        folder = self._outbox / str(next(self._commit_numbers))
        for name in self._mirror.needing_upload(files):
            try:
                link_or_copy(self._mirror.folder / name, folder / name)
            except FileNotFoundError:  # A worker has just removed it, so no record lists it.
                del files[name]

        with self._queue_changed:
            if len(self._waiting) >= MOST_WAITING:
                superseded = self._waiting.pop()
                shutil.rmtree(superseded.folder, ignore_errors=True)
            self._waiting.append(_Commit(files, folder))
            self._queue_changed.notify()

    def _send_waiting_commits(self) -> None:
        """Send each commit as it is queued, until the uploader is closed or an upload fails."""
        while True:
            with self._queue_changed:
                self._queue_changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                commit = self._waiting.popleft()

            try:
                self._send(commit)
            except BaseException as error:
                self._upload_error = error
                return
            finally:
                shutil.rmtree(commit.folder, ignore_errors=True)
                with suppress(OSError):
                    self._mirror.save_state()

    def _send(self, commit: _Commit) -> None:
        """Bring the URL to a commit's state: upload files, then records, then delete old files."""
        mirror = self._mirror
        # A file that had already been uploaded when the commit was made has no link.
        changed = {
            name for name in mirror.needing_upload(commit.files) if (commit.folder / name).exists()
        }
        removed = self._removed_files(commit)
        if not changed and not removed:
            return
        self._lease.check()
        self._refuse_outside_changes(changed | removed)

        records = set(filter(paths.is_record, changed))
        mirror.listed |= listed_files(commit.folder, records)
        export_records = with_file_name(paths.RECORD, records)
        for record in export_records:
            self._mark_export_unfinished(commit, record, changed | removed)

        # A sweep's record lists no file, and marks the URL as distquant's. A card precedes its
        # export, so that it is there if all the listed files are.
        first = with_file_name(paths.SWEEP, records) + with_file_name(paths.CARD, changed)
        self._upload(commit, first)
        self._upload(commit, changed - records)
        for file_name in paths.RECORDS:
            self._upload(commit, with_file_name(file_name, records))

        unfinished = [sibling(record, paths.UNFINISHED_RECORD) for record in export_records]
        self._delete([*removed, *unfinished])

    def _removed_files(self, commit: _Commit) -> set[str]:
        """Return distquant's own objects whose files the job has removed from the mirror."""
        # A mirror with no record has itself been removed, which is no reason to empty the URL.
        if commit.files.keys().isdisjoint(paths.RECORDS):
            return set()
        missing = self._mirror.synced.keys() - commit.files.keys()
        return {name for name in missing if self._may_delete(name)}

    def _may_delete(self, name: str) -> bool:
        """Return whether an object is one that distquant wrote.

        Most are listed in a record. Scores never are, and a dead job's last snapshot may not be.
        """
        return (
            name in self._mirror.listed
            or paths.is_trial(name)
            or paths.is_snapshot(name, paths.RESUMING)
            or paths.is_snapshot(name, paths.GRADIENTS)
        )

    def _refuse_outside_changes(self, names: set[str]) -> None:
        """Refuse to replace or delete an object that has changed since it was last synced.

        The lock keeps other jobs out, but not a user with their own tools.
        """
        objects = self._mirror.bucket.contents()
        for name in sorted(names & objects.keys()):
            version, _ = objects[name]
            if version != self._mirror.version(name):
                raise UserError(
                    f"{self._mirror.url}/{name} was changed while this job ran, so the job has "
                    "left it alone. Run the command again."
                )

    def _mark_export_unfinished(self, commit: _Commit, record: str, outdated: set[str]) -> None:
        """Delete an export's `outdated` objects, and upload its record under the unfinished name.

        An export is many objects. Until the last is uploaded, they must not look like a whole
        export, and yet a record must say which of them distquant wrote.
        """
        mirror = self._mirror
        export_folder = PurePosixPath(record).parent
        old_files = {name for name in outdated if PurePosixPath(name).is_relative_to(export_folder)}
        self._delete((old_files & mirror.listed) - {record, sibling(record, paths.CARD)})

        unfinished = sibling(record, paths.UNFINISHED_RECORD)
        version = mirror.bucket.upload(commit.folder / record, unfinished)
        mirror.mark_synced(unfinished, version, stamp=[])  # The mirror has no such file.
        self._delete([record])

    def _upload(self, commit: _Commit, names: Iterable[str]) -> None:
        """Upload those of the commit's named files that the URL doesn't have yet."""

        def upload(name: str) -> None:
            version = self._mirror.bucket.upload(commit.folder / name, name)
            self._mirror.mark_synced(name, version, commit.files[name])

        to_upload = self._mirror.needing_upload({name: commit.files[name] for name in names})
        if to_upload:
            self._lease.check()
            in_threads(upload, sorted(to_upload))

    def _delete(self, names: Iterable[str]) -> None:
        """Delete those of the named objects that are known to exist."""

        def delete(name: str) -> None:
            self._mirror.bucket.delete(name)
            del self._mirror.synced[name]

        existing = {name for name in names if self._mirror.version(name)}
        if existing:
            self._lease.check()
            in_threads(delete, existing)
