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
# NVFP4's scales are E4M3, under one global scale for a matrix. Those of MXFP4 and MXFP8 are
# E8M0: powers of two. Block FP8's may be powers of two as well, but its loaders want them in
# float32. W4A8's are stored as floats, but each is an E4M3 number times a factor for its row.
# The last four are llama.cpp's. With an integer type, the scales have two levels: each is a whole
# multiple of a float16 *super scale*, which 256 weights share.
ScaleType = Literal[
    "float", "e4m3", "e8m0", "power_of_two", "e4m3_by_row", "float16", "int4", "int6", "int8"
]

_MOST_SEARCHED_BITS = 6
_SCALE_BITS = {"int4": 4, "int6": 6, "int8": 8}
_SUPER_GROUP_SIZE = 256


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
    `whole_zero_points`, that point is itself a code. llama.cpp's types store a group's minimum in
    place of its zero point, in the same type as its scale.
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
        if self.whole_zero_points and not self.asymmetric:
            raise UserError("`whole_zero_points` are for asymmetric formats.")
        if self.scale == "e4m3_by_row" and (self.asymmetric or self.number != "int4"):
            raise UserError('Only symmetric "int4" takes scale="e4m3_by_row".')

    @property
    def codes(self) -> Number:
        """The number type that the codes have, with its bits and its largest value."""
        return NUMBERS[self.number]

    @property
    def torch_rule(self) -> bool:
        """Whether the scale is found and applied as torch's `quantize_dynamic` does it."""
        return self.codes.torch_rule and self.per in ("tensor", "fused")

    @property
    def searched(self) -> bool:
        """Whether each group's scale is searched, which pays with so few codes. See scales.py."""
        on_a_grid = self.whole_zero_points or not self.asymmetric or self.has_ggml_scales
        return self.codes.bits <= _MOST_SEARCHED_BITS and self.per == "group" and on_a_grid

    @property
    def has_ggml_scales(self) -> bool:
        """Whether the scales are stored as llama.cpp stores them, among the codes."""
        return self.scale == "float16" or self.scale_bits is not None

    @property
    def ggml_type(self) -> str | None:
        """llama.cpp's name for this format, such as `q4_k`, if it has one."""
        return _GGML_NAMES.get(self) if self.has_ggml_scales else None

    @property
    def scale_bits(self) -> int | None:
        """The bits of a group's scale, if that is a multiple of a super scale."""
        return _SCALE_BITS.get(self.scale)

    @property
    def packet_size(self) -> int:
        """The number of weights that share scales of any level. It must divide a row's length."""
        return _SUPER_GROUP_SIZE if self.scale_bits else self.group_size or 1

    @property
    def has_global_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def follows_group_size_option(self) -> bool:
        """Whether `--group-size` applies. Any other kind of scale comes with a size of its own."""
        return self.per == "group" and self.scale == "float"

    @property
    def may_have_negative_scales(self) -> bool:
        """Whether the search may try negative scales, for a consumer that reads them."""
        return self.searched and self.scale == "float" and not self.asymmetric

    @property
    def scale_dtype(self) -> str:
        """The torch type that holds a scale without loss. Searched ones are kept in float16."""
        plain = "float16" if self.searched or self.has_ggml_scales else "float32"
        return {"e4m3": "float8_e4m3fn", "e8m0": "uint8"}.get(self.scale, plain)

    @property
    def bits(self) -> float:
        """The bits stored for each weight, with its share of a group's scale and zero point."""
        if self.per != "group":
            return self.codes.bits
        assert self.group_size is not None
        if self.has_ggml_scales:
            scale_bits = (self.scale_bits or 0) / self.group_size + 16 / self.packet_size
            return self.codes.bits + scale_bits * (2 if self.asymmetric else 1)
        group_bits = {"float32": 32, "float16": 16}.get(self.scale_dtype, 8)
        if self.whole_zero_points:
            group_bits += self.codes.bits
        return self.codes.bits + group_bits / self.group_size

    @property
    def lowest(self) -> float:
        """The least code that is used, such as -8 or -7 for INT4.

        Integers have one more code below zero than above, which plain symmetric scales leave out.
        """
        if self.codes.table:
            return self.codes.table[0]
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
        """The number type that the codes have, with its bits and its largest value."""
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
    if fmt.scale == "e4m3" and (fmt.number, fmt.per) != ("fp4", "group"):
        raise UserError('Only "fp4" with per="group" takes scales in e4m3.')
    if fmt.scale == "e8m0" and not (fmt.number in ("fp4", "fp8") and fmt.per == "group"):
        raise UserError('Only "fp4" and "fp8" with per="group" take scales in e8m0.')
    is_for_weights = fmt.scale in ("e4m3_by_row", "float16", *_SCALE_BITS)
    if is_for_weights and not (isinstance(fmt, WeightFormat) and fmt.per == "group"):
        raise UserError(f'Only weights with per="group" take scale="{fmt.scale}".')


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
    def ggml_type(self) -> str | None:
        """llama.cpp's name for the weights' format, if it has one."""
        return self.weight.ggml_type if self.weight else None

    @property
    def scheme(self) -> LayerFormat:
        """The part of this format that a consumer must understand, by which writers look it up.

        Formats that differ only in a free group size, in headroom, or in whether their float32
        scales are powers of two have the same scheme.
        """
        weight = self.with_any_scales().weight
        inputs = self.input
        if weight and weight.follows_group_size_option:
            weight = replace(weight, group_size=GROUP_SIZE)
        if inputs:
            inputs = replace(inputs, headroom=1.0)
        return LayerFormat(weight, inputs)

    def with_any_scales(self) -> LayerFormat:
        """Drop the rule that float32 scales are powers of two, which no file's layout shows."""
        if self.weight and self.weight.scale == "power_of_two":
            return replace(self, weight=replace(self.weight, scale="float"))
        return self

    def with_zero_points(self) -> LayerFormat:
        """Give integer weights whole zero points, as `--asymmetric` asks.

        A format with quantized inputs is left as it is, since no server has a kernel for both.
        """
        weight = self.weight
        if weight is None or self.input is not None or weight.codes.label != "int":
            return self
        if weight.per not in ("channel", "group") or weight.scale != "float":
            return self
        return LayerFormat(replace(weight, asymmetric=True, whole_zero_points=True))


GROUP_SIZE = 64
INT8_ROWS = WeightFormat("int8", "channel")
FLOAT = LayerFormat()
FP8 = LayerFormat(WeightFormat("fp8", "fused"), InputFormat("fp8", "static"))
FP8_DYNAMIC = LayerFormat(WeightFormat("fp8", "channel"), InputFormat("fp8", "token"))
INT8 = LayerFormat(INT8_ROWS, InputFormat("int8", "token"))
INT8_STATIC = LayerFormat(INT8_ROWS, InputFormat("int8", "static"))
INT8_NPU = LayerFormat(WeightFormat("int8", "tensor"), InputFormat("int8", "call"))
W8 = LayerFormat(INT8_ROWS)
W6 = LayerFormat(WeightFormat("int6", "group", GROUP_SIZE))
W5 = LayerFormat(WeightFormat("int5", "group", GROUP_SIZE))
W4 = LayerFormat(WeightFormat("int4", "group", GROUP_SIZE))
W3 = LayerFormat(WeightFormat("int3", "group", GROUP_SIZE, asymmetric=True, whole_zero_points=True))
W2 = LayerFormat(WeightFormat("int2", "group", GROUP_SIZE, asymmetric=True, whole_zero_points=True))
# vLLM's kernel for this takes only groups of 128, and holds their scales in FP8.
W4A8 = LayerFormat(
    WeightFormat("int4", "group", 128, scale="e4m3_by_row"), InputFormat("fp8", "token")
)
FP8_BLOCK = LayerFormat(
    WeightFormat("fp8", "block", 128), InputFormat("fp8", "group", group_size=128)
)
# With DeepGEMM's kernels, servers round block FP8 again unless its scales are powers of two.
FP8_BLOCK_POWERS = replace(
    FP8_BLOCK, weight=WeightFormat("fp8", "block", 128, scale="power_of_two")
)
NVFP4_WEIGHTS = LayerFormat(WeightFormat("fp4", "group", 16, scale="e4m3"))
NVFP4 = replace(NVFP4_WEIGHTS, input=InputFormat("fp4", "group", group_size=16, scale="e4m3"))
MXFP4_WEIGHTS = LayerFormat(WeightFormat("fp4", "group", 32, scale="e8m0"))
MXFP4 = replace(MXFP4_WEIGHTS, input=InputFormat("fp4", "group", group_size=32, scale="e8m0"))
MXFP8 = LayerFormat(
    WeightFormat("fp8", "group", 32, scale="e8m0"),
    InputFormat("fp8", "group", group_size=32, scale="e8m0"),
)

# These are llama.cpp's types, by its names for them. `ggml_packets.py` has their bytes.
GGML_TYPES = {
    "q8_0": WeightFormat("int8", "group", 32, scale="float16"),
    "q6_k": WeightFormat("int6", "group", 16, scale="int8"),
    "q5_1": WeightFormat("int5", "group", 32, asymmetric=True, scale="float16"),
    "q5_k": WeightFormat("int5", "group", 32, asymmetric=True, scale="int6"),
    "q5_0": WeightFormat("int5", "group", 32, scale="float16"),
    "q4_k": WeightFormat("int4", "group", 32, asymmetric=True, scale="int6"),
    "q4_0": WeightFormat("int4", "group", 32, scale="float16"),
    "iq4_nl": WeightFormat("iq4", "group", 32, scale="float16"),
    "iq4_xs": WeightFormat("iq4", "group", 32, scale="int6"),
    "q3_k": WeightFormat("int3", "group", 16, scale="int6"),
    "q2_k": WeightFormat("int2", "group", 16, asymmetric=True, scale="int4"),
}
_GGML_NAMES = {weight_format: name for name, weight_format in GGML_TYPES.items()}
