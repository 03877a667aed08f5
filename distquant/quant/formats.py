"""How a layer's weights and inputs are rounded: a number, and how its scales are laid out.

This module imports no torch, so that the command line can list recipes at once.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal, get_args

from distquant.errors import UserError
from distquant.quant.numbers import NUMBERS, Number, check_known

WeightGranularity = Literal["tensor", "fused", "channel", "group", "block"]
InputGranularity = Literal["static", "token", "call", "group"]
# NVFP4's scales are E4M3, under one global scale for a matrix. MXFP4's are E8M0: powers of two.
# Block FP8's may be powers of two as well, but its loaders want them in float32.
ScaleType = Literal["float", "e4m3", "e8m0", "power_of_two"]


def optional(default: Any) -> Any:
    """Declare a dataclass field that a stored plan leaves out while it has this default.

    Runs name their results by a hash of their plans, so every field that a release adds must be
    declared in this way.
    """
    return field(default=default, metadata={"optional": True})


@dataclass(frozen=True)
class WeightFormat:
    """How an [out, in] matrix is quantized. `per` is the granularity, with one scale for:

    - `tensor`: the whole matrix
    - `fused`: all the matrices of a fused group
    - `channel`: each row
    - `group`: every `group_size` neighbouring values in a row
    - `block`: each square tile with sides of `group_size`

    An `asymmetric` integer format spreads all its codes from the least value under a scale to the
    greatest, so each scale has a zero point. It is for `channel` and `group` only. With
    `whole_zero_points`, that point is itself a code.
    """

    number: str
    per: WeightGranularity
    group_size: int | None = None
    asymmetric: bool = False
    scale: ScaleType = optional("float")
    whole_zero_points: bool = optional(False)

    def __post_init__(self) -> None:
        check_known("number", self.number, NUMBERS)
        check_known("per", self.per, get_args(WeightGranularity))
        _check_groups(self)
        if self.asymmetric and (self.codes.label != "int" or self.per not in ("channel", "group")):
            raise UserError("Only integers, per channel or per group, can be `asymmetric`.")
        if self.whole_zero_points and not (self.asymmetric and self.searched):
            raise UserError("`whole_zero_points` are for asymmetric groups of 4 bits or fewer.")

    @property
    def codes(self) -> Number:
        return NUMBERS[self.number]

    @property
    def torch_rule(self) -> bool:
        """Whether the scale is found and applied as torch's `quantize_dynamic` does it."""
        return self.codes.torch_rule and self.per in ("tensor", "fused")

    @property
    def searched(self) -> bool:
        """Whether each group's scale is searched, which pays with so few codes. See scales.py."""
        on_a_grid = self.whole_zero_points or not self.asymmetric
        return self.codes.bits <= 4 and self.per == "group" and on_a_grid

    @property
    def has_global_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def has_any_group_size(self) -> bool:
        """Whether `--group-size` applies. FP4's and block FP8's sizes are part of the format."""
        return self.per == "group" and self.scale == "float"

    @property
    def scale_dtype(self) -> str:
        """The torch type that holds a scale without loss. Kernels keep INT4's in float16."""
        plain = "float16" if self.searched else "float32"
        return {"e4m3": "float8_e4m3fn", "e8m0": "uint8"}.get(self.scale, plain)

    @property
    def bits(self) -> float:
        """The bits stored for each weight, with its share of a group's scale and zero point."""
        if self.per != "group":
            return self.codes.bits
        assert self.group_size is not None
        group_bits = {"float32": 32, "float16": 16}.get(self.scale_dtype, 8)
        if self.whole_zero_points:
            group_bits += self.codes.bits
        return self.codes.bits + group_bits / self.group_size

    @property
    def lowest(self) -> float:
        """The least code that is used, such as -8 or -7 for INT4.

        Integers have one more code below zero than above, which plain symmetric scales leave out.
        """
        uses_every_code = self.torch_rule or self.asymmetric or self.searched
        if uses_every_code and self.codes.label == "int":
            return -self.codes.largest - 1
        return -self.codes.largest


@dataclass(frozen=True)
class InputFormat:
    """How a layer's input is quantized.

    Its scale is either calibrated (`static`), or found at run time for each `token`, each `call`
    or each `group` of a token's channels.
    """

    number: str
    per: InputGranularity
    headroom: float = 1.0  # A static scale covers this multiple of the seen range. See ranges.py.
    ceiling: float | None = None  # A token's scale covers at most this, and the rest saturates.
    group_size: int | None = optional(None)
    scale: ScaleType = optional("float")

    def __post_init__(self) -> None:
        check_known("number", self.number, NUMBERS)
        check_known("per", self.per, get_args(InputGranularity))
        _check_groups(self)
        if not 0 < self.headroom < inf or (self.headroom != 1 and not self.calibrated):
            raise UserError('`headroom` must be a positive number, and goes with per="static".')
        if self.ceiling is not None and not (self.ceiling > 0 and self.per == "token"):
            raise UserError('`ceiling` must be a positive number, and goes with per="token".')

    @property
    def codes(self) -> Number:
        return NUMBERS[self.number]

    @property
    def calibrated(self) -> bool:
        """Whether there is a static scale: the only one, or a global one above the groups' own."""
        return self.per == "static" or self.scale == "e4m3"


def _check_groups(fmt: WeightFormat | InputFormat) -> None:
    """Refuse a group size or a type of scale that doesn't go with the rest of the format."""
    check_known("scale", fmt.scale, get_args(ScaleType))
    if (fmt.per in ("group", "block")) != bool(fmt.group_size):
        raise UserError('`group_size` and per="group" go together. Give both, or neither.')
    if fmt.group_size is not None and not (type(fmt.group_size) is int and fmt.group_size > 0):
        raise UserError(f"`group_size` must be a positive whole number, not {fmt.group_size!r}.")
    if fmt.scale == "power_of_two" and not (fmt.number == "fp8" and fmt.group_size):
        raise UserError('Only "fp8" in blocks or groups takes scale="power_of_two".')
    if fmt.scale in ("e4m3", "e8m0") and (fmt.number, fmt.per) != ("fp4", "group"):
        raise UserError(f'Only "fp4" with per="group" takes scales in {fmt.scale}.')


@dataclass(frozen=True)
class LayerFormat:
    """How a linear layer's weight and input are quantized. None leaves either in float."""

    weight: WeightFormat | None = None
    input: InputFormat | None = None

    @property
    def bits(self) -> float:
        """The bits stored for each weight. A float layer counts as 32."""
        return self.weight.bits if self.weight else 32

    @property
    def scheme(self) -> LayerFormat:
        """The part of this format that a consumer must understand, by which writers look it up.

        Formats that differ only in a free group size, in headroom, or in whether their float32
        scales are powers of two have the same scheme.
        """
        weight = self.with_any_scales().weight
        inputs = self.input
        if weight and weight.has_any_group_size:
            weight = replace(weight, group_size=GROUP_SIZE)
        if inputs:
            inputs = replace(inputs, headroom=1.0)
        return LayerFormat(weight, inputs)

    def with_any_scales(self) -> LayerFormat:
        """Drop the rule that float32 scales are powers of two, which no file's layout shows."""
        if self.weight and self.weight.scale == "power_of_two":
            return replace(self, weight=replace(self.weight, scale="float"))
        return self


GROUP_SIZE = 64
INT8_ROWS = WeightFormat("int8", "channel")
FLOAT = LayerFormat()
FP8 = LayerFormat(WeightFormat("fp8", "fused"), InputFormat("fp8", "static"))
FP8_DYNAMIC = LayerFormat(WeightFormat("fp8", "channel"), InputFormat("fp8", "token"))
INT8 = LayerFormat(INT8_ROWS, InputFormat("int8", "token"))
INT8_STATIC = LayerFormat(INT8_ROWS, InputFormat("int8", "static"))
INT8_NPU = LayerFormat(WeightFormat("int8", "tensor"), InputFormat("int8", "call"))
W8 = LayerFormat(INT8_ROWS)
W4 = LayerFormat(WeightFormat("int4", "group", GROUP_SIZE))
W3 = LayerFormat(WeightFormat("int3", "group", GROUP_SIZE, asymmetric=True, whole_zero_points=True))
W2 = LayerFormat(WeightFormat("int2", "group", GROUP_SIZE, asymmetric=True, whole_zero_points=True))
FP8_BLOCK = LayerFormat(
    WeightFormat("fp8", "block", 128), InputFormat("fp8", "group", group_size=128)
)
# With DeepGEMM's kernels, servers round block FP8 a second time unless its scales are like these.
FP8_BLOCK_POWERS = replace(
    FP8_BLOCK, weight=WeightFormat("fp8", "block", 128, scale="power_of_two")
)
NVFP4_WEIGHTS = LayerFormat(WeightFormat("fp4", "group", 16, scale="e4m3"))
NVFP4 = replace(NVFP4_WEIGHTS, input=InputFormat("fp4", "group", group_size=16, scale="e4m3"))
MXFP4_WEIGHTS = LayerFormat(WeightFormat("fp4", "group", 32, scale="e8m0"))
MXFP4 = replace(MXFP4_WEIGHTS, input=InputFormat("fp4", "group", group_size=32, scale="e8m0"))
