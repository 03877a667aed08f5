"""The export targets. Each is a module or package that satisfies `Writer`, imported when used."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from distquant.base.tensorfile import NamedTensors
    from distquant.config import LayoutOptions
    from distquant.model.source import Source
    from distquant.quant.plan import Plan
    from distquant.store.result import Result
    from distquant.writers.listing import Entry


# Path inside the export -> the function that writes that file. The files are independent: any
# process may write any of them, in any order. Only those that a writer names in a tuple `LAST`
# are written after all the others, and may read them.
Files = dict[str, Callable[[Path], object]]
BlockReader = Callable[[int | None], "NamedTensors"]


class Writer(Protocol):
    """A writer sets `ANY_MODEL` if it takes traced families, classifiers and mixes of recipes, and
    `SIGNED_SCALES` if its consumers read negative scales rightly. One that servers load as it is
    lists their rules in `SERVERS`, from which `consumers.py` makes its table, and its exports get
    a model card."""

    LAYOUT: tuple[str, ...]  # the layout options that this target reads

    def resolve(self, plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
        """Adapt a recipe's plan to the target, or raise a UserError that says what would work.

        Called before calibration. It reads no weights: there may be none yet.
        """

    def files(self, result: Result, layout: LayoutOptions) -> Files:
        """List the export's files. Listing is cheap, and each file's function does the work."""

    def next_steps(self, result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
        """Lines for the user: what takes this export, how, and what would misread it."""

    def contents(self, folder: Path) -> Iterable[Entry]:
        """The export's tensors, from its own files alone and without reading the large ones."""

    def read_back(self, folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
        """Open the files once, and return a function that gives one block's real values, with the
        target's splits, orders and packing undone.

        Names are by role: `q.weight` (dequantized, [out, in]), `q.bias`, `attn_norm.weight`, and
        where the target keeps them `q.input_scale`, `q.smoother`, `k_scale` and `v_scale`. For
        block None: `embedding.weight`, `head.weight` (a tied one too), `final_norm.weight` and so
        on, in chunks of rows if need be. `shapes` holds meta tensors only. A writer whose
        consumer defines some tensors in another way gives `as_stored(result)` to compare with,
        and its inverse `as_computed(tensors, source)` for `eval`. One that casts them gives a
        relative `TOLERANCE`. The function may have a method `codes(block, device)`, which leaves
        the matrices undecoded, so that `eval` takes less memory.
        """


def writer_for(target: str) -> Writer:
    return cast(Writer, importlib.import_module(f"{__name__}.{target.replace('-', '_')}"))
