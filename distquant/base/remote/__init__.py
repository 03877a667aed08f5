"""Object storage. All other code works in local folders, which this fills and mirrors."""

from distquant.base.remote.bucket import Bucket, fetched, is_url, local_folder, snapshot
from distquant.base.remote.mirror import mirror, push, url_of

__all__ = ["Bucket", "fetched", "is_url", "local_folder", "mirror", "push", "snapshot", "url_of"]
