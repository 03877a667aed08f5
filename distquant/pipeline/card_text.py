"""Making a user's text fit for a published model card: free of paths, and inert as Markdown."""

import re
from typing import Any

from distquant.base.paths import is_url
from distquant.config import DataSource
from distquant.model.formats.hub import Location

_PRIVATE_DATA = "DATA"
_LONGEST_CODE = 600  # A list of layers is cut off after this many characters.
_MOST_DATA_NAMES = 9


def hub_id(location: Location) -> str | None:
    """Return a model's id on the Hub, or None if it lies in a folder or in object storage."""
    if location.revision and not is_url(location.name):
        return location.name
    return None


def public_data_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Return data options with a placeholder for each path, each URL, and rows from Python."""
    if "act_scales" in settings:
        return {"act_scales": "FILE"}
    if isinstance(settings["data"], str):
        return settings | {"data": _public_name(settings["data"])}

    sources = []
    for source in settings["data"]:
        sources.append(DataSource(**source | {"data": _public_name(source["data"])}))
    return settings | {"data": tuple(sources)}


def _public_name(name: str) -> str:
    """Return a data set's name on the Hub as it is, and a placeholder for any other text."""
    # Stored options hold a local file as an absolute path, and rows from Python as `<...>`.
    is_private = name.startswith(("/", "<")) or is_url(name)
    return _PRIVATE_DATA if is_private else name


def describe_data(settings: dict[str, Any]) -> str:
    """Name a text's sources in Markdown: the data sets on the Hub, and otherwise "private text"."""
    data = public_data_options(settings)["data"]
    names = [data] if isinstance(data, str) else [source.data for source in data]
    descriptions = [
        "private text" if name == _PRIVATE_DATA else code_span(name)
        for name in names[:_MOST_DATA_NAMES]
    ]
    return ", ".join(dict.fromkeys(descriptions))


def code_span(text: str) -> str:
    """Format any text as one line of inline code, shortened if it is very long."""
    text = " ".join(text.split())
    if len(text) > _LONGEST_CODE:
        text = f"{text[:_LONGEST_CODE]}..."
    fence = _fence_for(text, shortest=1)
    if "`" in text:  # Spaces keep a backtick at either end from joining the fence.
        text = f" {text} "
    return f"{fence}{text}{fence}"


def code_block(lines: list[str]) -> str:
    """Format any lines as a fenced block of code."""
    text = "\n".join(lines)
    fence = _fence_for(text, shortest=3)
    return f"{fence}\n{text}\n{fence}"


def _fence_for(text: str, shortest: int) -> str:
    """Return more backticks than the text has in a row, so that it can't close the fence."""
    longest_inside = max((len(ticks) for ticks in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_inside + 1)
