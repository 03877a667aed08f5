"""Opening a URL as a local folder, for as long as a command works on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from distquant.base import folders, paths
from distquant.base.files import locked
from distquant.base.remote.bucket import Bucket, Denied, local_folder, url_cache
from distquant.base.remote.lease import Lease
from distquant.base.remote.mirror import Conflict, Mirror, stored_url
from distquant.base.remote.uploader import Uploader
from distquant.errors import UserError

log = logging.getLogger(__name__)

# To annotate is to add scores or a report. That is a write, but the command still succeeds if the
# store denies it.
Mode = Literal["read", "annotate", "write"]


@contextmanager
def open_url(url: str, mode: Mode) -> Iterator[Path]:
    """Yield an up-to-date local mirror of a URL. Unless the mode is `read`, upload its changes."""
    bucket = Bucket(url)
    _check_contents(bucket, may_be_empty=mode == "write")
    cache = url_cache(url)
    cache.mkdir(0o700, parents=True, exist_ok=True)

    with locked(cache / "lock", url):
        lease = Lease(url)
        mirror = Mirror(bucket, local_folder(url))
        if mode == "read" and mirror.has_changes():
            # A reader must see what the URL holds, and the changes must wait for a writer.
            mirror = mirror.clean_copy(cache / "copy")
        log.info("Working on %s in %s", url, mirror.folder)

        try:
            if mode == "read":
                mirror.pull(to_write=False)
                yield mirror.folder
            else:
                with _uploading_changes(mirror, lease, may_be_denied=mode == "annotate"):
                    yield mirror.folder
        except UserError as error:
            # The user knows the folder by its URL. Only a conflict is about the local file itself.
            if not isinstance(error, Conflict):
                error.args = (str(error).replace(str(mirror.folder), url),)
            raise


def mirrored_url(path: Path) -> str | None:
    """Return the URL whose local mirror is, or holds, this path, or None if there is none.

    Commands print and return paths in a mirror, so users pass them to later commands.
    """
    path = path.resolve()
    for folder in (path, *path.parents):
        url = stored_url(folder)
        if url and local_folder(url) == folder:
            return url
    return None


def _check_contents(bucket: Bucket, may_be_empty: bool) -> None:
    """Refuse a URL that holds only other people's files, before anything is copied or locked."""
    names = bucket.listing().keys()
    if not names:
        if may_be_empty:
            return
        raise UserError(f"There is nothing at {bucket.url}. Check the URL.")

    has_record = not names.isdisjoint(paths.RECORDS)
    was_locked = any(name.startswith(f"{paths.URL_LOCKS}/") for name in names)
    if not has_record and not was_locked:
        example = min(names) or "itself"  # An object at the URL itself has an empty name.
        raise UserError(
            f"{bucket.url} holds files that distquant didn't write, such as {example}. Give a "
            "run, an export or, to write, an unused prefix."
        )


@contextmanager
def _uploading_changes(mirror: Mirror, lease: Lease, may_be_denied: bool) -> Iterator[None]:
    """Hold the URL's lock, update the mirror, and upload what the body changes in it.

    With `may_be_denied`, a read-only URL is no error, and the changes stay in the mirror.
    """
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
        # If the lock can't be released, the next job waits to see that it is dead.
        with suppress(UserError):
            lease.release()
