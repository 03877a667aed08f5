"""Number formats and rounding methods, each as one record.

This module imports no torch until there is a tensor, so that `--help` can list them at once.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from distquant.errors import UserError

if TYPE_CHECKING:
    import torch

_ONE_THREAD_VALUES = 1 << 15  # torch adds up to this many values on one thread.


@dataclass(frozen=True)
class Number:
    """The codes that weights or inputs are rounded to, once they are divided by their scale."""

    bits: int
    largest: float
    label: Literal["int", "float"]
    storage: str  # the torch type that holds one code
    # One scale for a whole matrix is found and applied as by torch's `quantize_dynamic`.
    torch_rule: bool = False
    # If there is a table, its ascending integers are the only codes.
    table: tuple[int, ...] | None = None

    @property
    def dtype(self) -> torch.dtype:
        import torch

        return getattr(torch, self.storage)

    @property
    def mantissa_bits(self) -> int | None:
        """The bits in a float format's mantissa: 1 for E2M1, 3 for E4M3, and None for integers."""
        return self.bits // 2 - 1 if self.label == "float" else None

    @property
    def finest_step(self) -> float:
        """The least positive code."""
        if self.mantissa_bits is None:
            return 1.0
        exponent_bits = self.bits - 1 - self.mantissa_bits
        return 2.0 ** (2 - 2 ** (exponent_bits - 1) - self.mantissa_bits)

    def nearest(
        self, scaled: torch.Tensor, lowest: float | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Round values that are already divided by their scale to the nearest codes, as floats.

        The codes are written to `out`, or else in place. No code is below `lowest`, if that is
        given.
        """
        codes = self.saturated(scaled, lowest, out)
        needs_cast = self.label == "float" and self.bits == 8
        return codes.copy_(codes.to(self.dtype)) if needs_cast else codes

    def saturated(
        self, scaled: torch.Tensor, lowest: float | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Clamp and round scaled values just enough that a cast to `dtype` gives the nearest code.

        A cast alone would truncate to an integer, and overflow to NaN in FP8.
        """
        import torch

        limits = (self.table[0] if self.table else lowest or -self.largest, self.largest)
        values = scaled.clamp_(*limits) if out is None else torch.clamp(scaled, *limits, out=out)
        if self.table:
            return _nearest_in_table(values, self.table)
        if self.label == "int":
            return _nearest_integer(values)
        return _nearest_fp4(values) if self.bits == 4 else values


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    """Return the largest power of two within each float32's magnitude: its exponent bits alone."""
    import torch

    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)


def _nearest_integer(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest integers in place, with ties to even.

    On a CPU, `round` wakes every thread for as few as 2,048 values, which takes longer than the
    work. Adding and subtracting a number whose last float32 bit is worth 1 rounds in the same way.
    """
    if values.is_cpu and values.itemsize == 4 and values.numel() <= _ONE_THREAD_VALUES:
        return values.add_(1.5 * 2**23).sub_(1.5 * 2**23)
    return values.round_()


@cache
def half_step_lookup(table: tuple[int, ...]) -> tuple[int, ...]:
    """List the nearest of a table's codes for each half step up from its least one.

    Midpoints between integers are multiples of a half, so all values in a half step agree.
    """
    middles = [table[0] + (step + 0.5) / 2 for step in range(2 * (table[-1] - table[0]) + 1)]
    return tuple(min(table, key=lambda code: abs(code - middle)) for middle in middles)


def _nearest_in_table(values: torch.Tensor, table: tuple[int, ...]) -> torch.Tensor:
    """Round values within a table's range to its nearest codes in place, with ties upwards."""
    from distquant.model.kernels import constant

    lookup = constant(half_step_lookup(table), values.device)
    half_steps = values.sub_(table[0]).mul_(2).nan_to_num_().int()
    return values.copy_(lookup.index_select(0, half_steps.flatten()).view_as(values))


def _nearest_fp4(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest E2M1 numbers in place, with ties to the even code.

    E2M1 steps by half of the power of two below a value, and by 0.5 at least. Adding and
    subtracting a number whose last float32 bit is worth that step rounds to it.
    """
    power = power_of_two_below(values).clamp_(min=1)
    shift = 1.5 * 2**22
    return values.add_(power, alpha=shift).sub_(power, alpha=shift)


# The codes of llama.cpp's IQ4 types lie closer together near zero, as weights do.
_NON_LINEAR_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

NUMBERS = {
    "fp8": Number(8, 448.0, "float", "float8_e4m3fn"),
    "int8": Number(8, 127.0, "int", "int8", torch_rule=True),
    "int6": Number(6, 31.0, "int", "int8"),
    "int5": Number(5, 15.0, "int", "int8"),
    "int4": Number(4, 7.0, "int", "int8"),
    "int3": Number(3, 3.0, "int", "int8"),
    "int2": Number(2, 1.0, "int", "int8"),
    "fp4": Number(4, 6.0, "float", "float8_e4m3fn"),  # E4M3 holds every E2M1 value exactly.
    "iq4": Number(4, 113.0, "int", "int8", table=_NON_LINEAR_CODES),
}


@dataclass(frozen=True)
class RoundingMethod:
    """A way to choose codes for weights, and what it needs from calibration."""

    label: str | None = None  # This is its name in summaries.
    # Hessians are too large to store, so such a method runs within a pass over the text, and its
    # results can't be made again from the statistics.
    needs_hessians: bool = False
    needs_gradients: bool = False  # It needs a backward pass too.
    # These are set for a method that a user has added. A plan holds the digest of its code, so
    # that changed code makes a new result.
    digest: str | None = None
    function: Callable[..., Any] | None = field(default=None, compare=False, repr=False)

    @property
    def needs_text(self) -> bool:
        return self.needs_hessians or self.digest is not None


ROUNDING_METHODS = {
    "nearest": RoundingMethod(),
    "gptq": RoundingMethod("GPTQ", needs_hessians=True),
    "best": RoundingMethod("best rounding", needs_hessians=True, needs_gradients=True),
}


def rounding_method(name: str) -> RoundingMethod:
    """Look up a rounding method by name. A user's method comes with the digest of its code."""
    method = ROUNDING_METHODS.get(name)
    if method is None:
        raise UserError(f"The rounding method `{name}` is not loaded. Pass its --plugin.")
    return replace(method, digest=_code_digest(method.function)) if method.function else method


@cache
def _code_digest(function: Any) -> str:
    """Hash a function's code and the values that it refers to, wherever in a file it stands.

    The hasher knows an importable function only by its name, so its module's source is hashed too.
    """
    from datasets.fingerprint import Hasher

    name = getattr(function, "func", function).__module__  # A partial wraps its function as `func`.
    module = sys.modules.get(name) if name != "__main__" else None
    module_source = inspect.getsource(module) if module else None
    return str(Hasher.hash([function, module_source]))


def check_known(key: str, value: object, known: Collection[str]) -> None:
    """Refuse a `value` for the setting `key` that is not among the `known` ones."""
    if value not in known:
        raise UserError(f"`{key}` must be one of {', '.join(known)}, not {value!r}.")
