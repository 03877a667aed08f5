"""Load plugins, which are modules or files that call distquant's `register_` functions."""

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
    """Return a module's name, or a file's absolute path so that a run's config works anywhere."""
    if text.endswith(".py") or "/" in text:
        file = Path(local_path(text))
        if not file.is_file():
            raise ValueError("there is no such file")
        return str(file.resolve())
    if not all(part.isidentifier() for part in text.split(".")):
        raise ValueError("give a module's name, or a file that ends in .py")
    return text


def is_file(plugin: str) -> bool:
    """Return whether a parsed plugin is a file, rather than a module's name."""
    return plugin.startswith("/")


def load_plugins(plugins: tuple[str, ...]) -> None:
    """Run each plugin's code, in order."""
    for plugin in plugins:
        log.info("Loading the plugin %s", plugin)
        try:
            if is_file(plugin):
                # A file stays out of `sys.modules`, so Ray sends its functions whole to workers.
                runpy.run_path(plugin)
            else:
                importlib.import_module(plugin)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The plugin {plugin} failed to load. {cause}") from error


def describe_plugins(plugins: tuple[str, ...]) -> list[str]:
    """Return each plugin's name with the checksum of its file, as a run records them."""
    descriptions = []
    for plugin in plugins:
        file = plugin if is_file(plugin) else getattr(find_spec(plugin), "origin", None)
        if file and Path(file).is_file():
            descriptions.append(f"{plugin} ({checksum(Path(file))})")
        else:
            descriptions.append(plugin)
    return descriptions
