"""`--keep-float`: the layers that stay in float, named by patterns or counted by `auto:N`."""

import re
from collections.abc import Iterable

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.layer_groups import matching_layers, with_fused_layers

# This also matches a malformed `auto`, so that it gets its own message and isn't taken for a name.
_AUTO = re.compile(r"\s*auto\s*(?:[:=]\s*(?P<count>.*?)\s*)?", re.IGNORECASE)
_VALID_COUNT = re.compile(r"0*[1-9][0-9]{0,5}")


def auto_count(settings: Iterable[str]) -> int:
    """Return the N of an `auto:N` among the values of --keep-float, or 0 if there is none."""
    counts = set()
    for setting in settings:
        match = _AUTO.fullmatch(setting)
        if match:
            counts.add(match["count"] or "")

    if len(counts) > 1 or not all(_VALID_COUNT.fullmatch(count) for count in counts):
        raise UserError("--keep-float auto takes one count of 1 or more, such as auto:6.")
    return int(counts.pop()) if counts else 0


def named_patterns(settings: Iterable[str]) -> list[str]:
    """Return those values of --keep-float that name layers, which `auto:N` and `none` don't."""
    return [
        setting
        for setting in settings
        if not _AUTO.fullmatch(setting) and setting.lower() != "none"
    ]


def named_layers(settings: Iterable[str], arch: Architecture) -> tuple[str, ...]:
    """Return the layers that the patterns of --keep-float match, widened to whole fused groups."""
    matched: set[str] = set()
    for pattern in named_patterns(settings):
        matched.update(matching_layers(pattern, arch, "--keep-float"))
    return with_fused_layers(matched, arch)
