"""`--plugin`: a module or a file that calls the `register_` functions."""

import importlib
import logging
import runpy
from importlib.util import find_spec
from pathlib import Path

from distquant.base.files import checksum
from distquant.config.options import local_path
from distquant.errors import UserError, first_line

log = logging.getLogger(__name__)


def parse_plugin(text: str) -> str:
    """A file gets its absolute path, so that a run's config works from any folder."""
    if text.endswith(".py") or "/" in text:
        if not (file := Path(local_path(text))).is_file():
            raise ValueError("there is no such file")
        return str(file.resolve())
    if not all(part.isidentifier() for part in text.split(".")):
        raise ValueError("give a module's name, or a file that ends in .py")
    return text


def is_file(plugin: str) -> bool:
    return plugin.startswith("/")


def load_plugins(plugins: tuple[str, ...]) -> None:
    for plugin in plugins:
        log.info("Loading the plugin %s", plugin)
        try:
            # A file stays out of `sys.modules`, so Ray sends its functions whole to the workers.
            runpy.run_path(plugin) if is_file(plugin) else importlib.import_module(plugin)
        except Exception as error:
            why = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The plugin {plugin} failed to load. {why}") from error


def describe_plugins(plugins: tuple[str, ...]) -> list[str]:
    """As a run records them."""
    files = (p if is_file(p) else getattr(find_spec(p), "origin", None) for p in plugins)
    return [
        f"{plugin} ({checksum(Path(file))})" if file and Path(file).is_file() else plugin
        for plugin, file in zip(plugins, files, strict=True)
    ]
