"""Object storage. All other code works in local folders, which this package fills and uploads."""

from distquant.base.remote.bucket import Bucket, download_data, download_model, local_folder
from distquant.base.remote.opening import Mode, mirrored_url, open_url

__all__ = [
    "Bucket",
    "Mode",
    "download_data",
    "download_model",
    "local_folder",
    "mirrored_url",
    "open_url",
]
