"""Running a command whose folders may be URLs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from distquant.base import remote
from distquant.config import EvalConfig, ExportConfig, ReportConfig

T = TypeVar("T")


def in_local_folders(command: Callable[[Any], T], config: Any) -> T:
    """Models and data are fetched where they are opened, since a run records their URLs."""
    places = {name: getattr(config, name, None) for name in ("run", "path", "out")}
    if getattr(config, "reference", None):  # `eval` then takes models
        del places["run"]
    urls = {name: str(place) for name, place in places.items() if remote.is_url(place)}
    if not urls or getattr(config, "dry_run", False):
        return command(config)
    mode: Any = "annotate" if isinstance(config, EvalConfig | ReportConfig) else "read"
    mode = "write" if isinstance(config, ExportConfig) else mode
    with ExitStack() as stack:
        folders = {
            name: str(stack.enter_context(remote.mirror(url, "write" if name == "out" else mode)))
            for name, url in urls.items()
        }
        return command(replace(config, **folders))
