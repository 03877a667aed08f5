"""Opening a URL as a local folder, for as long as a command works on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from distquant.base import folders, paths
from distquant.base.files import locked
from distquant.base.remote.bucket import Bucket, Denied, home_of, local_folder
from distquant.base.remote.lease import Lease
from distquant.base.remote.mirror import Mirror, stored_url
from distquant.base.remote.uploader import Uploader
from distquant.errors import UserError

log = logging.getLogger(__name__)

# To `annotate` is to add scores or a report. That is a write, but one that may be denied.
Mode = Literal["read", "annotate", "write"]


@contextmanager
def open_url(url: str, mode: Mode) -> Iterator[Path]:
    bucket = Bucket(url)
    _check_ours(bucket, may_be_empty=mode == "write")
    home = home_of(url)
    home.mkdir(0o700, parents=True, exist_ok=True)
    with locked(home / "lock", url):
        lease = Lease(url)
        mirror = Mirror(bucket, local_folder(url))
        if mode == "read" and mirror.has_changes():
            # A reader must see what the URL holds, and the changes must wait for a writer.
            mirror = mirror.clean_copy(home / "copy")
        log.info("Working on %s in %s", url, mirror.folder)
        try:
            if mode == "read":
                mirror.pull(to_write=False)
                yield mirror.folder
            else:
                with _writing(mirror, lease, may_be_denied=mode == "annotate"):
                    yield mirror.folder
        except UserError as error:
            if not isinstance(error, Mirror.Conflict):
                error.args = (str(error).replace(str(mirror.folder), url),)
            raise


def mirrored_url(path: Path) -> str | None:
    """The URL whose mirror is, or holds, this path. Commands print such paths, and return them."""
    path = path.resolve()
    for folder in (path, *path.parents):
        url = stored_url(folder)
        if url and local_folder(url) == folder:
            return url
    return None


def _check_ours(bucket: Bucket, may_be_empty: bool) -> None:
    """This comes before anything is downloaded or locked."""
    names = bucket.listing().keys()
    if not names and not may_be_empty:
        raise UserError(f"There is nothing at {bucket.url}. Check the URL.")
    has_record = not names.isdisjoint(paths.RECORDS)
    was_locked = any(name.startswith(f"{paths.URL_LOCKS}/") for name in names)
    if names and not has_record and not was_locked:
        raise UserError(
            f"{bucket.url} holds files that distquant didn't write, such as "
            f"{min(names) or 'itself'}. Give a run, an export or, to write, an unused prefix."
        )


@contextmanager
def _writing(mirror: Mirror, lease: Lease, may_be_denied: bool) -> Iterator[None]:
    try:
        lease.take()
    except Denied:
        if not may_be_denied:
            raise
        log.warning(
            "%s is read-only, so what this command writes stays in %s.", mirror.url, mirror.folder
        )
        mirror.pull(to_write=True)
        yield
        return
    try:
        mirror.pull(to_write=True)
        with (
            Uploader(mirror, lease) as uploader,
            folders.standing_in(mirror.folder, mirror.url, uploader.commit),
        ):
            yield
        log.info("Uploaded to %s", mirror.url)
    finally:
        with suppress(UserError):  # the next job then waits to see that the lock is dead
            lease.release()
