"""A local folder that stands in for a URL, and what is known of how the two differ.

For each file we keep the object's version and the file's size and time, from when the two were
last the same. That shows on which side a file has changed since. A change on one side is taken
to the other, and no change is ever dropped.
"""

import filecmp
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from distquant.base import paths
from distquant.base.files import link_or_copy, read_json, write_json
from distquant.base.remote.bucket import Bucket, in_threads
from distquant.errors import UserError

log = logging.getLogger(__name__)

# A stamp is a file's size and its time of change. It is a list, as it is in the saved JSON.
Stamp = list[int]


class Conflict(UserError):
    """A file has changed both in the mirror and at the URL."""


class Mirror:
    """A local copy of the objects under a URL. Its state is saved beside it between commands."""

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket = bucket
        self.url = bucket.url
        self.folder = folder

        state_file = _state_file(folder)
        state = read_json(state_file) if state_file.exists() else {}
        # This maps a name to `[version, *stamp]`, from when the object and the file were the same.
        self.synced: dict[str, list] = state.get("files", {})
        # These are the files that one of distquant's records has listed, so a job may delete them.
        self.listed: set[str] = set(state.get("ours", ()))
        # The mirror is ahead if a job ended here before all of its work was uploaded.
        self.is_ahead = bool(state.get("ahead"))

    def save_state(self) -> None:
        """Save what is known of each file, for the next command on this machine."""
        state = {
            "url": self.url,
            "files": self.synced,
            "ahead": self.is_ahead,
            "ours": sorted(self.listed),
        }
        write_json(_state_file(self.folder), state)

    def files(self) -> dict[str, Stamp]:
        """Return the stamp of each file in the folder, except locks and unfinished files."""
        stamps = {}
        # Workers remove files and folders meanwhile, which `os.walk` allows for.
        for parent, _, file_names in os.walk(self.folder):
            for file_name in file_names:
                path = Path(parent, file_name)
                name = str(path.relative_to(self.folder))
                if paths.is_lock(name) or paths.is_partial(name):
                    continue
                with suppress(FileNotFoundError):
                    stamps[name] = _read_stamp(path)
        return stamps

    def needing_upload(self, files: dict[str, Stamp]) -> set[str]:
        """Return the names of those `files` that have changed since they were last synced.

        The hidden states that are kept for a backward pass are left out. They take tens of
        gigabytes, and are quicker to compute again than to upload.
        """
        return {
            name
            for name, stamp in files.items()
            if stamp != self._synced_stamp(name) and not paths.is_snapshot(name, paths.KEPT)
        }

    def has_changes(self) -> bool:
        """Return whether the mirror holds work or edits that the URL lacks."""
        return self.is_ahead or bool(self.needing_upload(self.files()))

    def version(self, name: str) -> str | None:
        """Return an object's version from when it was last synced, or None if it never was."""
        return self.synced[name][0] if name in self.synced else None

    def mark_synced(self, name: str, version: str | None, stamp: Stamp) -> None:
        """Note that the file with this stamp equals this version of its object."""
        self.synced[name] = [version, *stamp]

    def _synced_stamp(self, name: str) -> Stamp | None:
        return self.synced[name][1:] if name in self.synced else None

    def clean_copy(self, folder: Path) -> "Mirror":
        """Return a second mirror of the URL in `folder`, with only this one's unchanged files."""
        shutil.rmtree(folder, ignore_errors=True)
        _state_file(folder).unlink(missing_ok=True)
        copy = Mirror(self.bucket, folder)
        for name, stamp in self.files().items():
            if stamp == self._synced_stamp(name):
                link_or_copy(self.folder / name, folder / name)
                copy.mark_synced(name, self.version(name), _read_stamp(folder / name))
        return copy

    def pull(self, to_write: bool) -> None:
        """Download what has changed at the URL, and keep local changes for a later upload.

        `to_write` says that a job is about to change the mirror.
        """
        self.folder.mkdir(exist_ok=True)
        self._undo_adoptions()
        versions = {name: version for name, (version, _) in self.bucket.contents().items()}
        local_files = self.files()
        changed_locally = self.needing_upload(local_files)
        changed_at_url = {
            name for name in {*versions, *self.synced} if versions.get(name) != self.version(name)
        }

        # A job's unfinished work builds on the records that it saw. Once another job has replaced
        # those, none of that work fits any more.
        is_overtaken = self.is_ahead and any(map(paths.is_record, changed_at_url))
        contested = changed_locally if is_overtaken else changed_locally & changed_at_url
        self._resolve_conflicts(contested, versions)

        to_delete_at_url: set[str] = set()
        if not is_overtaken:
            to_delete_at_url = self._pending_deletions(local_files) - changed_at_url
        for name in changed_at_url - versions.keys():
            (self.folder / name).unlink(missing_ok=True)
        self._remove_empty_folders()
        self.synced = {name: entry for name, entry in self.synced.items() if name in versions}

        outdated = changed_at_url | contested
        missing = versions.keys() - local_files.keys() - to_delete_at_url
        to_download = [name for name in versions if name in outdated or name in missing]
        try:
            in_threads(lambda name: self._download(name, versions[name]), to_download)
            self.is_ahead = to_write
            if to_write:
                self._adopt_unfinished_exports()
            self.listed = to_delete_at_url | listed_files(self.folder, self.files())
        finally:
            self.save_state()

    def _pending_deletions(self, local_files: dict[str, Stamp]) -> set[str]:
        """Return the files that an unfinished job removed here, but had yet to delete at the URL.

        A job takes such a file out of its record first. Any other missing file was lost.
        """
        missing = self.listed - local_files.keys()
        # No job removes a record, so one that is missing shows that the cache has been cleaned.
        if not self.is_ahead or any(map(paths.is_record, missing)):
            return set()
        return missing - listed_files(self.folder, local_files)

    def _download(self, name: str, version: str) -> None:
        path = self.folder / name
        self.bucket.download(name, path)
        self.mark_synced(name, version, _read_stamp(path))

    def _resolve_conflicts(self, contested: set[str], versions: dict[str, str]) -> None:
        """Make sure that no local change is lost when the URL's objects replace these files.

        A failed job's files are moved to a folder beside the mirror. If only the user has changed
        a file, a `Conflict` is raised. `versions` lists the objects at the URL.
        """
        differing = sorted(
            name for name in contested if name not in versions or not self._equals_object(name)
        )
        if not differing:
            return
        if not self.is_ahead:
            raise Conflict(
                f"You have changed {self.folder / differing[0]}, and {self.url}/{differing[0]} "
                "has changed too. Move your file elsewhere, and run the command again."
            )

        # The user's edits can't be told from the job's work, so all of it is kept.
        aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.folder.parent))
        for name in differing:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(aside / name)
        log.warning(
            "%s has changed since a job here failed to upload. That job's files are now in %s, "
            "which you may delete.",
            self.url,
            aside,
        )

    def _equals_object(self, name: str) -> bool:
        """Return whether a local file has the same bytes as its object, by downloading that."""
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            downloaded = Path(scratch, "object")
            self.bucket.download(name, downloaded)
            return filecmp.cmp(self.folder / name, downloaded, shallow=False)

    def _adopt_unfinished_exports(self) -> None:
        """Give each half-uploaded export its record back, in the mirror only.

        The job then sees an export with files missing, as it might on a disk, and the record tells
        it which files are distquant's to replace.
        """
        local_files = self.files()
        for unfinished in with_file_name(paths.UNFINISHED_RECORD, local_files):
            record = sibling(unfinished, paths.RECORD)
            if record in local_files:
                (self.folder / unfinished).unlink()
                continue

            (self.folder / unfinished).rename(self.folder / record)
            missing = listed_files(self.folder, [record]) - local_files.keys() - {record}
            missing -= set(with_file_name(paths.CARD, missing))
            if missing:
                # The record of an incomplete export must not be uploaded, so it counts as synced.
                self.mark_synced(record, None, local_files[unfinished])

    def _undo_adoptions(self) -> None:
        """Remove the records that an earlier job adopted, unless it wrote their exports again."""
        adopted = [name for name in self.synced if self.version(name) is None]
        for record in adopted:
            path = self.folder / record
            if path.exists() and _read_stamp(path) == self._synced_stamp(record):
                path.unlink()
            del self.synced[record]

    def _remove_empty_folders(self) -> None:
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


def listed_files(folder: Path, names: Iterable[str]) -> set[str]:
    """Return the records among these files of `folder`, and all the files that they list.

    An export's card counts as listed, though its record leaves it out.
    """
    listed: set[str] = set()
    for name in filter(paths.is_record, names):
        record = PurePosixPath(name)
        files = [record.name]
        if record.name == paths.RECORD:
            files.append(paths.CARD)
        with suppress(UserError, TypeError):  # A damaged record lists nothing.
            files += read_json(folder / record).get("files", ())
        listed.update(str(record.parent / str(file)) for file in files)
    return listed


def with_file_name(file_name: str, names: Iterable[str]) -> list[str]:
    """Return those of the `names` whose last part is `file_name`, in whatever folder."""
    return [name for name in names if PurePosixPath(name).name == file_name]


def sibling(name: str, file_name: str) -> str:
    """Return the name of the file called `file_name` in the same folder as `name`."""
    return str(PurePosixPath(name).with_name(file_name))


def stored_url(folder: Path) -> str | None:
    """Return the URL that a folder mirrors, or None if the folder is not a mirror."""
    if folder.name != "mirror" or folder.parent.parent.name != "remote":
        return None
    state_file = _state_file(folder)
    return read_json(state_file).get("url") if state_file.is_file() else None


def _read_stamp(path: Path) -> Stamp:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _state_file(folder: Path) -> Path:
    return folder.with_suffix(".json")
