"""The `datasets` library, imported late and kept quiet."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SETTINGS = {
    # Each load would otherwise be reported to a download counter, even of a local file.
    "HF_UPDATE_DOWNLOAD_COUNTS": False,
    # The dataset viewer is a second host, which mirrors lack and streaming does not need.
    "USE_PARQUET_EXPORT": False,
    # The default is 20 tries, each of which huggingface_hub retries as well.
    "STREAMING_READ_MAX_RETRIES": 2,
    "STREAMING_OPEN_MAX_RETRIES": 2,
}


@contextmanager
def quiet_datasets(cache_dir: str | None = None) -> Iterator[Any]:
    """The module, without progress bars, logs or side requests. Its settings are put back."""
    import datasets
    from huggingface_hub import constants

    with ExitStack() as undo:
        for name, value in _SETTINGS.items():
            undo.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if cache_dir:  # A data set's card is fetched without regard to the `cache_dir` argument.
            undo.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
            constants.HF_HUB_CACHE = cache_dir
        for logger in map(logging.getLogger, ("datasets", "huggingface_hub")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield datasets
