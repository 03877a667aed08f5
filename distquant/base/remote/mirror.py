"""A local folder that stands in for a prefix, and what we know of how the two differ.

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
from distquant.base.remote.bucket import Bucket, side_by_side
from distquant.errors import UserError

log = logging.getLogger(__name__)

Stamp = list[int]  # a file's size, and its time of change


class Mirror:
    class Conflict(UserError):
        """A file has changed on both sides."""

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket = bucket
        self.url = bucket.url
        self.folder = folder
        state = read_json(_state_file(folder)) if _state_file(folder).exists() else {}
        # For each name: the object's version, and then the file's stamp.
        self.known: dict[str, list] = state.get("files", {})
        # The files that a record has listed, which a job may delete.
        self.ours: set[str] = set(state.get("ours", ()))
        # Whether a job ended here before all of its work was uploaded.
        self.is_ahead = bool(state.get("ahead"))

    def save_state(self) -> None:
        state = {"url": self.url, "files": self.known, "ahead": self.is_ahead}
        write_json(_state_file(self.folder), state | {"ours": sorted(self.ours)})

    def files(self) -> dict[str, Stamp]:
        """The folder's finished files."""
        found = {}
        for parent, _, names in os.walk(self.folder):  # a walk lets folders vanish meanwhile
            for path in (Path(parent, name) for name in names):
                name = str(path.relative_to(self.folder))
                if not (paths.is_lock(name) or paths.is_partial(name)):
                    with suppress(FileNotFoundError):
                        found[name] = stamp_of(path)
        return found

    def changed(self, files: dict[str, Stamp]) -> set[str]:
        """Those of these files that should go up. The inputs that a backward pass keeps never do:
        they are tens of gigabytes, and quicker to compute again than to move."""
        names = (name for name in files if not paths.is_snapshot(name, paths.KEPT))
        return {name for name in names if self.known.get(name, [])[1:] != files[name]}

    def has_changes(self) -> bool:
        return self.is_ahead or bool(self.changed(self.files()))

    def version(self, name: str) -> str | None:
        return self.known[name][0] if name in self.known else None

    def clean_copy(self, folder: Path) -> "Mirror":
        """Another mirror of the prefix, which starts with this one's unchanged files."""
        shutil.rmtree(folder, ignore_errors=True)
        _state_file(folder).unlink(missing_ok=True)
        copy = Mirror(self.bucket, folder)
        for name, stamp in self.files().items():
            if self.known.get(name, [])[1:] == stamp:
                link_or_copy(self.folder / name, folder / name)
                copy.known[name] = [self.version(name), *stamp_of(folder / name)]
        return copy

    def pull(self, to_write: bool) -> None:
        """Bring down what has changed at the URL. What has changed here stays, to go up."""
        self.folder.mkdir(exist_ok=True)
        self._give_up_unfinished_exports()
        there = {name: version for name, (version, _) in self.bucket.contents().items()}
        here = self.files()
        changed_here = self.changed(here)
        changed_there = {n for n in {*there, *self.known} if there.get(n) != self.version(n)}

        # A job's unfinished work builds on the records that it saw. Once another job has replaced
        # those, none of that work fits any more.
        overtaken = self.is_ahead and any(map(paths.is_record, changed_there))
        contested = changed_here if overtaken else changed_here & changed_there
        self._settle(contested, there)

        dropped = set() if overtaken else self._dropped(here) - changed_there
        for name in changed_there - there.keys():
            (self.folder / name).unlink(missing_ok=True)
        self._remove_empty_folders()
        self.known = {name: each for name, each in self.known.items() if name in there}
        outdated = changed_there | contested
        wanted = [n for n in there if n in outdated or not (n in here or n in dropped)]
        try:
            side_by_side(lambda name: self._download(name, there[name]), wanted)
            self.is_ahead = to_write
            if to_write:
                self._adopt_unfinished_exports()
            self.ours = dropped | listed_files(self.folder, self.files())
        finally:
            self.save_state()

    def _dropped(self, here: dict[str, Stamp]) -> set[str]:
        """The files that an unfinished job took out of its records, and had yet to delete."""
        missing = self.ours - here.keys()
        if not self.is_ahead or any(map(paths.is_record, missing)):  # the cache has been cleaned
            return set()
        return missing - listed_files(self.folder, here)

    def _download(self, name: str, version: str) -> None:
        self.bucket.download(name, self.folder / name)
        self.known[name] = [version, *stamp_of(self.folder / name)]

    def _settle(self, contested: set[str], there: dict[str, str]) -> None:
        """Clear these local changes out of the way of the URL's, without losing one."""
        differing = sorted(n for n in contested if not (n in there and self._equals_object(n)))
        if not differing:
            return
        if not self.is_ahead:
            raise self.Conflict(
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
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            self.bucket.download(name, Path(scratch, "object"))
            return filecmp.cmp(self.folder / name, Path(scratch, "object"), shallow=False)

    def _adopt_unfinished_exports(self) -> None:
        """An export whose upload was cut short becomes one with files missing, as on a disk. Its
        record says which files are ours to replace."""
        here = self.files()
        for name in called(paths.UNFINISHED_RECORD, here):
            record = str(PurePosixPath(name).with_name(paths.RECORD))
            if record in here:
                (self.folder / name).unlink()
                continue
            (self.folder / name).rename(self.folder / record)
            lacking = listed_files(self.folder, [record]) - here.keys() - {record}
            if lacking - {*called(paths.CARD, lacking)}:
                self.known[record] = [None, *here[name]]  # which keeps it from going up

    def _give_up_unfinished_exports(self) -> None:
        """Undo an earlier job's adoption, unless that job wrote the export again."""
        for record in [name for name in self.known if self.version(name) is None]:
            path = self.folder / record
            stamp = self.known.pop(record)[1:]
            if path.exists() and stamp_of(path) == stamp:
                path.unlink()

    def _remove_empty_folders(self) -> None:
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


def listed_files(folder: Path, names: Iterable[str]) -> set[str]:
    """The records among these files of the folder, and all the files that they list."""
    listed = set()
    for record in map(PurePosixPath, filter(paths.is_record, names)):
        files = [record.name, paths.CARD] if record.name == paths.RECORD else [record.name]
        with suppress(UserError, TypeError):  # a damaged record lists nothing
            files += read_json(folder / record).get("files", ())
        listed |= {str(record.parent / str(name)) for name in files}
    return listed


def called(file_name: str, names: Iterable[str]) -> list[str]:
    """Those of the names that end in this one, in whatever folder."""
    return [name for name in names if PurePosixPath(name).name == file_name]


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def stored_url(folder: Path) -> str | None:
    """The URL that this folder mirrors, if it is a mirror."""
    if folder.name != "mirror" or folder.parent.parent.name != "remote":
        return None
    return read_json(_state_file(folder)).get("url") if _state_file(folder).is_file() else None


def _state_file(folder: Path) -> Path:
    return folder.with_suffix(".json")
