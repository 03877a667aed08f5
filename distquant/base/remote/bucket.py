"""The objects under one URL, through fsspec, and read-only copies of them."""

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

EXTRAS = {"s3": "s3", "gs": "gcs"}  # by the URL's scheme
MAX_DATA_BYTES = 20 * 10**9
_AT_ONCE = 8  # files in transfer
# s3fs holds each part in memory until it is sent, so uploads take 400 MB at most.
_PARTS_AT_ONCE = 3
_PART_BYTES = 16 * 2**20
_CLIENT = {"s3": {"config_kwargs": {"max_pool_connections": _AT_ONCE * _PARTS_AT_ONCE}}}
_UPLOAD = {"s3": {"chunksize": _PART_BYTES, "max_concurrency": _PARTS_AT_ONCE}}
# s3fs resumes after a dropped connection only where it reads an object as one stream.
_DOWNLOAD = {"s3": {"max_concurrency": 1}}


class Denied(UserError):
    """This machine's credentials don't allow it."""


def local_folder(place: str) -> Path:
    """Where we work on what lies at a path or a URL."""
    return home_of(place) / "mirror" if is_url(place) else Path(place)


def home_of(url: str, cache_dir: str | None = None) -> Path:
    """This machine's folder for all that it keeps of a URL."""
    cache = Path(cache_dir or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.resolve() / "distquant/remote" / hashlib.sha256(url.encode()).hexdigest()[:16]


class Bucket:
    def __init__(self, url: str, shares_connections: bool = True) -> None:
        import fsspec

        self.url = url
        self._scheme, _, self._root = url.partition("://")
        try:
            self._storage: Any = fsspec.filesystem(
                self._scheme,
                use_listings_cache=False,
                skip_instance_cache=not shares_connections,
                **_CLIENT.get(self._scheme, {}),
            )
        except ImportError:
            extra = EXTRAS[self._scheme]
            raise UserError(f"{url} needs `pip install 'distquant[{extra}]'`.") from None

    def listing(self, folder: str = "") -> dict[str, tuple[str, int]]:
        """Each object's version and size, by its name below the URL. The URL's own is ""."""
        with self._asking("list"):
            try:
                found = self._storage.find(self._key(folder), detail=True)
            except FileNotFoundError:
                found = {}
        # Consoles mark a folder with an empty object.
        files = {key: i for key, i in found.items() if i["type"] == "file" and key[-1] != "/"}
        named = {key[len(self._root) + 1 :]: _version(info) for key, info in files.items()}
        if odd := [name for name in named if name and not stays_inside(name)]:
            raise UserError(f"{self.url} holds {odd[0]!r}, which no file can be called. Remove it.")
        return named

    def contents(self) -> dict[str, tuple[str, int]]:
        return {name: each for name, each in self.listing().items() if not is_lock(name)}

    def download(self, name: str, path: Path) -> None:
        with atomic(path) as temporary, self._asking("read"):
            options = _DOWNLOAD.get(self._scheme, {})
            self._storage.get_file(self._key(name), str(temporary), **options)

    def upload(self, path: Path, name: str) -> str:
        """Returns its version. An object appears whole, or not at all."""
        with self._asking("write to"):
            self._storage.put_file(str(path), self._key(name), **_UPLOAD.get(self._scheme, {}))
            return _version(self._storage.info(self._key(name)))[0]

    def read(self, name: str) -> bytes | None:
        with self._asking("read"):
            try:
                return bytes(self._storage.cat_file(self._key(name)))
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes, mode: str = "overwrite") -> bool:
        """In the mode `create`, the store itself refuses a name that is taken."""
        with self._asking("write to"):
            try:
                self._storage.pipe_file(self._key(name), content, mode=mode)
            except OSError:  # the libraries differ in which
                if mode == "create" and self._storage.exists(self._key(name)):
                    return False
                raise
        return True

    def delete(self, name: str) -> None:
        with self._asking("write to"):
            self._storage.rm_file(self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each cloud's library has its own, and has retried already
            # s3fs has a type for this, and gcsfs only a word.
            is_denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
            kind = Denied if is_denied else UserError
            raise kind(
                f"Can't {verb} {self.url} ({first_line(error)}). Check the bucket, the network and "
                "this machine's credentials, then run the command again."
            ) from None


def _version(info: dict[str, Any]) -> tuple[str, int]:
    return str(info.get("generation") or info["ETag"]), int(info["size"])


def side_by_side(work: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(work, names))


def snapshot(url: str, cache_dir: str | None, wanted: Callable[[str], bool]) -> Path:
    """A folder with the `wanted` objects of a model. It is named for the versions of the files at
    the top, so as in the hub's cache, a file that is there is the right one."""
    bucket = Bucket(url)
    found = bucket.contents()
    if not (top := {name: each for name, each in found.items() if name and "/" not in name}):
        raise UserError(f"No such model: {url} is no folder with files in it. Check the URL.")
    return _copy(bucket, cache_dir, top, {name: name for name in found if wanted(name)})


def fetched(url: str) -> Path:
    """A copy of one object, or of a folder of them."""
    bucket = Bucket(url)
    if not (found := bucket.contents()):
        raise UserError(f"There is nothing at {url}. Check the URL.")
    if (size := sum(size for _, size in found.values())) > MAX_DATA_BYTES:
        raise UserError(
            f"{url} holds {decimal(size)}, and it would be downloaded whole. Name a file or a "
            f"folder of up to {decimal(MAX_DATA_BYTES)}."
        )
    last_part = PurePosixPath(url).name
    places = {name: f"{last_part}/{name}" for name in found}
    return _copy(bucket, None, found, places) / last_part


def _copy(bucket: Bucket, cache_dir: str | None, versions: dict, places: dict[str, str]) -> Path:
    home = home_of(bucket.url, cache_dir)
    home.mkdir(0o700, parents=True, exist_ok=True)
    folder = home / hashlib.sha256(repr(sorted(versions.items())).encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    with filelock.FileLock(home / "copying.lock"):  # a node's workers may want the same shard
        missing = [name for name, place in places.items() if not (folder / place).exists()]
        side_by_side(lambda name: bucket.download(name, folder / places[name]), missing)
    return folder
