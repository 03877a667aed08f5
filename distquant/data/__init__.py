"""Read the text that calibration and evaluation use, and turn it into tokens.

`sources` finds the rows, in local `files` and `folders` or on the `hub`. `columns` picks the text,
chat or token ids out of each row, and `tokens` makes samples or windows of them.

A run stores digests of its tokens, so the same file and options must always give the same tokens.
The `datasets` package is imported only to read from the hub, since a compute node may lack it.
"""

from distquant.data.sources import (
    Texts,
    absolute,
    check_sources,
    is_local,
    is_on_the_hub,
    names_a_source,
    origins,
    resolved_sources,
    token_settings,
)
from distquant.data.tokens import calibration_rows, evaluation_windows

__all__ = [
    "Texts",
    "absolute",
    "calibration_rows",
    "check_sources",
    "evaluation_windows",
    "is_local",
    "is_on_the_hub",
    "names_a_source",
    "origins",
    "resolved_sources",
    "token_settings",
]
