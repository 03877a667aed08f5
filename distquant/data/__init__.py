"""Rows to calibrate and evaluate on. `datasets` is imported only to read from the hub."""

from distquant.data.sources import (
    Texts,
    check_sources,
    is_local,
    is_on_the_hub,
    names_a_source,
    origins,
    settings_of,
    sources_of,
)
from distquant.data.tokens import calibration_rows, evaluation_windows

__all__ = [
    "Texts",
    "calibration_rows",
    "check_sources",
    "evaluation_windows",
    "is_local",
    "is_on_the_hub",
    "names_a_source",
    "origins",
    "settings_of",
    "sources_of",
]
