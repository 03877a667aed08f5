"""Open a command's URLs as local mirror folders, so that the layers below see only folders."""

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

    What the command writes there is uploaded. Models and data are not replaced here, since a run
    records their URLs: they are fetched where they are opened.
    """
    if isinstance(config, ConvertConfig) and is_url(config.out) and config.out == config.source:
        raise UserError("--out is the source itself. Convert into another folder.")

    mirrors: dict[str, Path] = {}
    replacements = {}
    with ExitStack() as stack:
        for option, mode in _folder_modes(config).items():
            location = getattr(config, option)
            url = _url_to_open(location, mode)
            if url is None:
                continue
            if url not in mirrors:
                mirrors[url] = stack.enter_context(open_url(url, mode))
            if location == url:
                replacements[option] = str(mirrors[url])
        yield replace(config, **replacements)


def _url_to_open(location: str | None, mode: Mode) -> str | None:
    """Return the URL that must be opened to use a location in this mode, or None."""
    if not location:
        return None
    if is_url(location):
        return location
    if mode == "read":
        return None
    # A command returns paths in its mirror. What a later command writes there must be uploaded too.
    return mirrored_url(Path(location))


def _folder_modes(config: Any) -> dict[str, Mode]:
    """Map each option that names a run, an export or a report to what the command does there."""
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
        if config.out or config.others:
            return {"run": "read", "out": "write"}
        return {"run": "annotate"}
    return {"out": "write"}
