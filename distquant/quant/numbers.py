"""Number formats and rounding methods, each as one record.

Imports no torch until there is a tensor, so that the command line can list them at once.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from distquant.errors import UserError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Number:
    """The codes that weights or inputs are rounded to, once they are divided by their scale."""

    bits: int
    largest: float
    label: Literal["int", "float"]
    storage: str  # the torch type that holds one code
    # With few codes, groups are small and many. Their scales are then searched (see clipping.py),
    # and kept in float16 as the kernels keep them.
    searched_groups: bool = False
    # One scale for a whole matrix is found and applied as by torch's `quantize_dynamic`.
    torch_rule: bool = False

    @property
    def dtype(self) -> torch.dtype:
        import torch

        return getattr(torch, self.storage)

    def nearest(self, scaled: torch.Tensor, lowest: float | None = None) -> torch.Tensor:
        """The nearest codes, in place and still as floats."""
        codes = self.saturated(scaled, lowest)
        return codes if self.label == "int" else codes.copy_(codes.to(self.dtype))

    def saturated(self, scaled: torch.Tensor, lowest: float | None = None) -> torch.Tensor:
        """In place: values whose cast to `dtype` is the nearest code. A cast alone would truncate
        to an integer, and overflow to NaN in FP8."""
        scaled.clamp_(lowest or -self.largest, self.largest)
        return scaled.round_() if self.label == "int" else scaled


NUMBERS = {
    "fp8": Number(8, 448.0, "float", "float8_e4m3fn"),
    "int8": Number(8, 127.0, "int", "int8", torch_rule=True),
    "int4": Number(4, 7.0, "int", "int8", searched_groups=True),
}


@dataclass(frozen=True)
class RoundingMethod:
    label: str | None = None  # in summaries
    # Hessians are too large to store, so such a method runs within a pass over the text, and its
    # results can't be made again from the statistics.
    needs_hessians: bool = False


ROUNDING_METHODS = {
    "nearest": RoundingMethod(),
    "gptq": RoundingMethod("GPTQ", needs_hessians=True),
}


def check_known(key: str, value: object, known: Collection[str]) -> None:
    if value not in known:
        raise UserError(f"`{key}` must be one of {', '.join(known)}, not {value!r}.")
