"""Several sources as one: each gives its share of the samples."""

import heapq
from collections.abc import Callable
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from distquant.config import DataOptions, DataSource
from distquant.data.folders import files_under
from distquant.data.hub import short_name
from distquant.data.sources import is_local
from distquant.errors import UserError

Rows = list[list[int]]


def sources_of(options: DataOptions) -> list[DataSource]:
    listed = [DataSource(data=options.data)] if isinstance(options.data, str) else options.data
    return [
        replace(
            source,
            split=source.split or options.split,
            data_config=source.data_config or options.data_config,
            column=source.column or options.column,
        )
        for source in listed
    ]


def settings_of(options: DataOptions) -> dict[str, Any]:
    """The options that the tokens depend on, as JSON has them, from any working folder."""
    settings = asdict(options)
    del settings["cache_dir"]
    if isinstance(options.data, str):
        return settings | {"data": _absolute(options.data)}
    listed = (asdict(source) | {"data": _absolute(source.data)} for source in options.data)
    return settings | {"data": [{k: v for k, v in keys.items() if v} for keys in listed]}


def origins(options: DataOptions) -> tuple[Path, ...] | None:
    """The local files behind the rows. None if some rows may be private and have no file: those
    from Python, and those of any hub data set but the three public ones that we name."""
    names = [source.data for source in sources_of(options) if not short_name(source.data)]
    if not all(map(is_local, names)):
        return None
    return tuple(file for name in names for file in files_under(Path(name)))


def mixed(options: DataOptions, read: Callable[[DataSource, int], Rows]) -> Rows:
    """`read(source, count)` of each source, taking turns, so that any stretch has the same mix."""
    sources = sources_of(options)
    counts = shares([source.weight for source in sources], options.samples)
    if not all(counts):
        raise UserError(
            f"{sources[counts.index(0)].data} would give none of the {options.samples} samples. "
            "Raise its weight or --samples, or leave it out."
        )
    parts = [read(source, count) for source, count in zip(sources, counts, strict=True)]
    turns = ([((n + 0.5) / len(part), row) for n, row in enumerate(part)] for part in parts)
    return [row for _, row in heapq.merge(*turns, key=lambda turn: turn[0])]


def shares(weights: list[float], total: int) -> list[int]:
    """Whole numbers that add up to `total`. The largest remainders are rounded up."""
    # Through its digits, so that 0.3 to 0.1 is exactly 3 to 1.
    ratios = [Fraction(str(weight)) for weight in weights]
    unit = total / sum(ratios, Fraction())
    counts = [int(ratio * unit) for ratio in ratios]
    by_remainder = sorted(range(len(ratios)), key=lambda n: counts[n] - ratios[n] * unit)
    for n in by_remainder[: total - sum(counts)]:
        counts[n] += 1
    return counts


def _absolute(data: str) -> str:
    return str(Path(data).resolve() if is_local(data) else data)
