"""The objects under one URL, reached through fsspec, and read-only local copies of them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import filelock
from rich.filesize import decimal

from distquant.base.files import atomic
from distquant.base.paths import is_lock, is_url, stays_inside
from distquant.errors import UserError, first_line

MAX_DATA_BYTES = 20 * 10**9

_FILES_AT_ONCE = 8
# s3fs holds each part in memory until it is sent, so uploads take 400 MB at most.
_PARTS_AT_ONCE = 3
_PART_BYTES = 16 * 2**20

# These tables are keyed by the URL's scheme.
_PIP_EXTRAS = {"s3": "s3", "gs": "gcs"}
_CLIENT_OPTIONS = {
    "s3": {"config_kwargs": {"max_pool_connections": _FILES_AT_ONCE * _PARTS_AT_ONCE}}
}
_UPLOAD_OPTIONS = {"s3": {"chunksize": _PART_BYTES, "max_concurrency": _PARTS_AT_ONCE}}
# s3fs resumes after a dropped connection only where it reads an object as one stream.
_DOWNLOAD_OPTIONS = {"s3": {"max_concurrency": 1}}

# A listing maps each object's name to its version and its size in bytes. The version changes
# whenever the object's content does.
Listing = dict[str, tuple[str, int]]


class Denied(UserError):
    """The object store has refused a request with this machine's credentials."""


def local_folder(place: str) -> Path:
    """Return the folder in which a command works: a path itself, or a URL's local mirror."""
    if is_url(place):
        return url_cache(place) / "mirror"
    return Path(place)


def url_cache(url: str, cache_dir: str | None = None) -> Path:
    """Return the folder in which this machine keeps its copies, mirror and state of a URL."""
    cache = Path(cache_dir or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.resolve() / "distquant/remote" / _short_digest(url)


class Bucket:
    """The objects under one URL, named relative to it. Any failure is raised as a `UserError`."""

    def __init__(self, url: str, shares_connections: bool = True) -> None:
        import fsspec

        self.url = url
        self._scheme, _, self._root = url.partition("://")
        try:
            self._storage: Any = fsspec.filesystem(
                self._scheme,
                use_listings_cache=False,
                skip_instance_cache=not shares_connections,
                **_CLIENT_OPTIONS.get(self._scheme, {}),
            )
        except ImportError:
            extra = _PIP_EXTRAS[self._scheme]
            raise UserError(f"{url} needs `pip install 'distquant[{extra}]'`.") from None

    def listing(self, folder: str = "") -> Listing:
        """List the objects below a folder. An object at the URL itself has an empty name."""
        with self._explaining_errors("list"):
            try:
                details = self._storage.find(self._key(folder), detail=True)
            except FileNotFoundError:
                details = {}

        objects = {}
        for key, info in details.items():
            # Web consoles mark a folder with an empty object whose key ends in a slash.
            if info["type"] != "file" or key.endswith("/"):
                continue
            name = key[len(self._root) + 1 :]
            if name and not stays_inside(name):
                raise UserError(
                    f"{self.url} holds {name!r}, which no file can be called. Remove it."
                )
            objects[name] = (_version(info), int(info["size"]))
        return objects

    def contents(self) -> Listing:
        """List all the objects except the locks."""
        return {name: entry for name, entry in self.listing().items() if not is_lock(name)}

    def download(self, name: str, path: Path) -> None:
        """Download an object to a file, which appears whole or not at all."""
        options = _DOWNLOAD_OPTIONS.get(self._scheme, {})
        with atomic(path) as temporary, self._explaining_errors("read"):
            self._storage.get_file(self._key(name), str(temporary), **options)

    def upload(self, path: Path, name: str) -> str:
        """Upload a file, and return the new object's version. It appears whole or not at all."""
        options = _UPLOAD_OPTIONS.get(self._scheme, {})
        with self._explaining_errors("write to"):
            self._storage.put_file(str(path), self._key(name), **options)
            return _version(self._storage.info(self._key(name)))

    def read(self, name: str) -> bytes | None:
        """Return a small object's content, or None if there is no such object."""
        with self._explaining_errors("read"):
            try:
                return bytes(self._storage.cat_file(self._key(name)))
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes, mode: str = "overwrite") -> bool:
        """Write a small object, and return whether it was written.

        In the mode `create`, the store itself refuses a name that is taken.
        """
        with self._explaining_errors("write to"):
            try:
                self._storage.pipe_file(self._key(name), content, mode=mode)
            except OSError:  # The libraries raise different subclasses for a name that is taken.
                if mode == "create" and self._storage.exists(self._key(name)):
                    return False
                raise
        return True

    def delete(self, name: str) -> None:
        """Delete an object."""
        with self._explaining_errors("write to"):
            self._storage.rm_file(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextmanager
    def _explaining_errors(self, verb: str) -> Iterator[None]:
        """Turn any error in the body into a `UserError` that says "Can't VERB URL"."""
        try:
            yield
        except Exception as error:  # Each cloud's library has its own types, and has retried.
            # s3fs raises PermissionError for a refusal, but gcsfs only says so in its message.
            is_denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
            error_type = Denied if is_denied else UserError
            raise error_type(
                f"Can't {verb} {self.url} ({first_line(error)}). Check the bucket, the network and "
                "this machine's credentials, then run the command again."
            ) from None


def _version(info: dict[str, Any]) -> str:
    """Return an object's version: its generation in Google's storage, or its ETag in S3."""
    return str(info.get("generation") or info["ETag"])


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def in_threads(transfer: Callable[[str], object], names: Iterable[str]) -> None:
    """Call `transfer` for each name, several at a time, and raise the first error."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(transfer, names))


def download_model(url: str, cache_dir: str | None, is_needed: Callable[[str], bool]) -> Path:
    """Download the needed files of a model at a URL, and return the folder that holds them.

    The folder is named for the versions of the model's top-level files. So, as in the hub's
    cache, a file that is already there is the right one.
    """
    bucket = Bucket(url)
    objects = bucket.contents()
    top_level = {name: entry for name, entry in objects.items() if name and "/" not in name}
    if not top_level:
        raise UserError(f"No such model: {url} is no folder with files in it. Check the URL.")
    local_names = {name: name for name in objects if is_needed(name)}
    return _cached_copy(bucket, cache_dir, top_level, local_names)


def download_data(url: str) -> Path:
    """Download the object or the folder of objects at a URL, and return the copy's path."""
    bucket = Bucket(url)
    objects = bucket.contents()
    if not objects:
        raise UserError(f"There is nothing at {url}. Check the URL.")
    total_bytes = sum(size for _, size in objects.values())
    if total_bytes > MAX_DATA_BYTES:
        raise UserError(
            f"{url} holds {decimal(total_bytes)}, and it would be downloaded whole. Name a file or "
            f"a folder of up to {decimal(MAX_DATA_BYTES)}."
        )

    last_part = PurePosixPath(url).name
    local_names = {name: f"{last_part}/{name}" for name in objects}
    return _cached_copy(bucket, None, objects, local_names) / last_part


def _cached_copy(
    bucket: Bucket, cache_dir: str | None, versions: Listing, local_names: dict[str, str]
) -> Path:
    """Return the cache folder for these `versions`, after downloading the objects that it lacks.

    `local_names` maps the name of each object that is needed to its path in the folder.
    """
    cache = url_cache(bucket.url, cache_dir)
    cache.mkdir(0o700, parents=True, exist_ok=True)
    folder = cache / _short_digest(repr(sorted(versions.items())))
    folder.mkdir(exist_ok=True)

    paths = {name: folder / local_name for name, local_name in local_names.items()}
    with filelock.FileLock(cache / "copying.lock"):  # A node's workers may want the same shard.
        missing = [name for name, path in paths.items() if not path.exists()]
        in_threads(lambda name: bucket.download(name, paths[name]), missing)
    return folder
