"""Object storage. All other code works in local folders, which this fills and mirrors."""

from distquant.base.folders import address as url_of
from distquant.base.folders import committed as push
from distquant.base.paths import is_url
from distquant.base.remote.bucket import Bucket, fetched, local_folder, snapshot
from distquant.base.remote.opening import Mode, mirrored_url, open_url

__all__ = [
    "Bucket",
    "Mode",
    "fetched",
    "is_url",
    "local_folder",
    "mirrored_url",
    "open_url",
    "push",
    "snapshot",
    "url_of",
]
