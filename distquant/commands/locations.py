"""A command's URLs are opened here, so that all the code below works in folders."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from distquant.base.paths import is_url
from distquant.base.remote import Mode, mirrored_url, open_url
from distquant.config import (
    ConvertConfig,
    EvalConfig,
    ExportConfig,
    InspectConfig,
    ReportConfig,
    VerifyConfig,
)
from distquant.errors import UserError


@contextmanager
def in_local_folders(config: Any) -> Iterator[Any]:
    """Yield the config with a local folder in place of each run's or export's URL.

    Models and data are fetched where they are opened, since a run records their URLs.
    """
    if isinstance(config, ConvertConfig) and is_url(config.out) and config.out == config.source:
        raise UserError("--out is the source itself. Convert into another folder.")
    opened: dict[str, Path] = {}
    folders = {}
    with ExitStack() as stack:
        for option, mode in _modes(config).items():
            place = getattr(config, option)
            url = place if is_url(place) else None
            # A command returns its mirror's paths. Writing there must go to the URL too.
            if place and not url and mode != "read":
                url = mirrored_url(Path(place))
            if url is None:
                continue
            if url not in opened:
                opened[url] = stack.enter_context(open_url(url, mode))
            if place == url:
                folders[option] = str(opened[url])
        yield replace(config, **folders)


def _modes(config: Any) -> dict[str, Mode]:
    """The options that name a folder of ours, and what the command does there."""
    if getattr(config, "dry_run", False):
        return {}
    if isinstance(config, InspectConfig):
        return {"path": "read"}
    if isinstance(config, VerifyConfig):
        return {"run": "read", "path": "read"}
    if isinstance(config, ExportConfig):
        return {"run": "write", "out": "write"}
    if isinstance(config, EvalConfig):
        return {"out": "write"} if config.reference else {"run": "annotate"}
    if isinstance(config, ReportConfig):
        goes_elsewhere = config.out or config.others
        return {"run": "read", "out": "write"} if goes_elsewhere else {"run": "annotate"}
    return {"out": "write"}
