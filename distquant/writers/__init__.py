"""The export targets. Each is one module that satisfies `Writer`, imported when first used."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from distquant.config import Layout
    from distquant.model.source import Source
    from distquant.quant.plan import Plan
    from distquant.result import Result

# Target -> its default recipe.
TARGETS = {"hf": "fp8"}

# Path inside the export -> the function that writes that file. The files are independent.
Files = dict[str, Callable[[Path], object]]


class Writer(Protocol):
    LAYOUT: tuple[str, ...]  # the layout options that this target reads

    def resolve(self, plan: Plan, source: Source, layout: Layout) -> Plan:
        """Adapt a recipe's plan to the target, or raise a UserError that says what would work."""

    def files(self, result: Result, layout: Layout) -> Files: ...

    def next_steps(self, result: Result, layout: Layout, folder: Path) -> list[str]:
        """Lines for the user: what takes this export, how, and what would misread it."""


def writer_for(target: str) -> Writer:
    return cast(Writer, importlib.import_module(f"{__name__}.{target.replace('-', '_')}"))
