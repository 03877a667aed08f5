"""The export targets. Each is a module or package with a record named `WRITER`.

A target is imported only when it is used, since some need packages that are optional.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from distquant.base.tensorfile import NamedTensors
    from distquant.config import LayoutOptions
    from distquant.model.source import Source
    from distquant.quant.plan import Plan
    from distquant.store.result import Result
    from distquant.writers.findings import Servers
    from distquant.writers.listing import Entry


# This maps a path inside the export to the function that writes that file. The files are
# independent, so any process may write any of them, in any order.
Files = dict[str, Callable[[Path], object]]

# A block reader takes a block's index, or None for the tensors outside the blocks, and yields real
# values, with the target's splits, orders and packing undone. It names them by role.
#
# - A block has `q.weight` (dequantized, [out, in]), `q.bias`, `attn_norm.weight` and so on. Where
#   the target keeps them, it also has `q.input_scale`, `q.smoother`, `k_scale` and `v_scale`.
# - Outside the blocks are `embedding.weight`, `head.weight` (even if it is tied),
#   `final_norm.weight` and so on. These may come in several chunks of rows.
BlockReader = Callable[[int | None], "NamedTensors"]

# A code reader takes a block's index and a device to unpack it on. It yields the same tensors as a
# block reader, except that quantized matrices stay in codes and scales, as a result holds them.
CodeReader = Callable[[int, "torch.device"], "NamedTensors"]


def _result_unchanged(result: Result) -> Result:
    return result


def _block_unchanged(tensors: dict[str, Tensor], source: Source) -> dict[str, Tensor]:
    return tensors


@dataclass(frozen=True, kw_only=True)
class Writer:
    """An export target: the functions that write and read its files, and what it can take."""

    # Adapts a plan to the target, or raises a UserError that says what would work. It is called
    # before calibration, and must read no weights, which may not be downloaded yet.
    resolve: Callable[[Plan, Source, LayoutOptions], Plan]
    # Lists the export's files. Listing is cheap, because each file's function does the work.
    files: Callable[[Result, LayoutOptions], Files]
    # Returns lines for the user on what loads the export in this folder, and what would misread it.
    next_steps: Callable[[Result, LayoutOptions, Path], list[str]]
    # Lists the tensors in an export's folder, without reading the large ones.
    contents: Callable[[Path], Iterable[Entry]]
    # Opens an export's files. The result that it is given has shapes only, in meta tensors.
    read_back: Callable[[Path, Result, LayoutOptions], BlockReader]

    # Opens an export's blocks without dequantizing them. `eval` prefers this to `read_back`,
    # because a block of experts may be too large to hold in floats.
    read_codes: Callable[[Path, Result], CodeReader] | None = None
    # These are the fields of `LayoutOptions` that the target reads.
    layout_options: tuple[str, ...] = ()
    # A target that doesn't define the model's arithmetic itself can take traced families,
    # classifiers and mixes of recipes.
    takes_any_model: bool = False
    # Any other target leaves the head in float, or chooses its format by itself.
    takes_head_recipe: bool = False
    # Only some consumers read a negative scale correctly.
    takes_signed_scales: bool = False
    # A target that servers load as it is lists their rules here. Its exports get a model card.
    servers: Servers = field(default_factory=dict)
    # These files are written after all the others, so they may read them.
    written_last: tuple[str, ...] = ()
    # `verify` allows this relative error, for a target that casts or inverts its scales.
    tolerance: float = 0.0
    absolute_tolerance: float = 0.0
    # A target that holds only what calibration found has no model to score.
    holds_weights: bool = True
    # If the consumer defines some tensors differently, `as_stored` converts a result to its
    # definitions for `verify`, and `as_computed` converts a block back for `eval`.
    as_stored: Callable[[Result], Result] = _result_unchanged
    as_computed: Callable[[dict[str, Tensor], Source], dict[str, Tensor]] = _block_unchanged


def writer_for(target: str) -> Writer:
    """Import the module of a target, such as `ryzen-ai`, and return its record."""
    module = importlib.import_module(f"{__name__}.{target.replace('-', '_')}")
    return module.WRITER
