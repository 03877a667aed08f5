"""Object storage. All other code works in local folders, which this package fills and uploads."""

from distquant.base.remote.bucket import Bucket, fetched, local_folder, snapshot
from distquant.base.remote.opening import Mode, mirrored_url, open_url

__all__ = ["Bucket", "Mode", "fetched", "local_folder", "mirrored_url", "open_url", "snapshot"]
