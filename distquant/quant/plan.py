"""Recipes, and the plan that a recipe and a target resolve into: a format for each layer.

Imports no torch, so that the command line can list recipes at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Literal, get_args

from distquant.errors import UserError
from distquant.quant.numbers import NUMBERS, ROUNDING_METHODS, Number, RoundingMethod, check_known

if TYPE_CHECKING:
    from distquant.model.layout import Linear

Smoothing = Literal["all", "norms", "none"]
WeightGranularity = Literal["tensor", "fused", "channel", "group"]
InputGranularity = Literal["static", "token", "call"]


@dataclass(frozen=True)
class WeightFormat:
    """Rounding of an [out, in] matrix. `per` is the granularity, with one scale for:

    - `tensor`: the whole matrix
    - `fused`: all the matrices of a fused group
    - `channel`: each row
    - `group`: each run of `group_size` values in a row

    An `asymmetric` integer format spreads all its codes from the least value under a scale to the
    greatest, so each scale has a zero point. It is for `channel` and `group` only.
    """

    number: str
    per: WeightGranularity
    group_size: int | None = None
    asymmetric: bool = False

    def __post_init__(self) -> None:
        check_known("number", self.number, NUMBERS)
        check_known("per", self.per, get_args(WeightGranularity))
        if (self.per == "group") != bool(self.group_size):
            raise UserError('`group_size` and per="group" go together. Give both, or neither.')
        if self.group_size is not None and not (
            type(self.group_size) is int and self.group_size > 0
        ):
            raise UserError(
                f"`group_size` must be a positive whole number, not {self.group_size!r}."
            )
        if self.asymmetric and (self.codes.label != "int" or self.per not in ("channel", "group")):
            raise UserError("Only integers, per channel or per group, can be `asymmetric`.")

    @property
    def codes(self) -> Number:
        return NUMBERS[self.number]

    @property
    def torch_rule(self) -> bool:
        return self.codes.torch_rule and self.per in ("tensor", "fused")

    @property
    def searched(self) -> bool:
        return self.codes.searched_groups and self.per == "group" and not self.asymmetric

    @property
    def lowest(self) -> float:
        """The least code. Symmetric integers leave theirs unused, but these rules take it."""
        return -self.codes.largest - (self.torch_rule or self.asymmetric or self.searched)


@dataclass(frozen=True)
class InputFormat:
    """Rounding of a layer's input, with a scale that is calibrated (`static`) or found at run
    time for each `token` or each `call`."""

    number: str
    per: InputGranularity
    headroom: float = 1.0  # a static scale covers this multiple of the seen range; see ranges.py
    ceiling: float | None = None  # a token's scale covers at most this, and the rest saturates

    def __post_init__(self) -> None:
        check_known("number", self.number, NUMBERS)
        check_known("per", self.per, get_args(InputGranularity))
        if not 0 < self.headroom < inf or (self.headroom != 1 and self.per != "static"):
            raise UserError('`headroom` must be a positive number, and goes with per="static".')
        if self.ceiling is not None and not (self.ceiling > 0 and self.per == "token"):
            raise UserError('`ceiling` must be a positive number, and goes with per="token".')

    @property
    def codes(self) -> Number:
        return NUMBERS[self.number]


@dataclass(frozen=True)
class LayerFormat:
    """None means float."""

    weight: WeightFormat | None = None
    input: InputFormat | None = None

    @property
    def scheme(self) -> LayerFormat:
        """What a consumer must understand, and so what a writer has a label for: the format, with
        any group size and any headroom taken as the usual one."""
        weight, inputs = self.weight, self.input
        if weight and weight.group_size:
            weight = replace(weight, group_size=GROUP_SIZE)
        return LayerFormat(weight, inputs and replace(inputs, headroom=1.0))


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


@dataclass(frozen=True)
class Recipe:
    layer: LayerFormat
    smooth: Smoothing = "none"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        check_known("smooth", self.smooth, get_args(Smoothing))
        check_known("rounding", self.rounding, ROUNDING_METHODS)


BUILT_IN = {
    "fp8": Recipe(FP8),
    "fp8-dynamic": Recipe(FP8_DYNAMIC),
    "int8": Recipe(INT8, "all"),
    "int8-static": Recipe(LayerFormat(INT8_ROWS, InputFormat("int8", "static", 1.25)), "all"),
    "int8-npu": Recipe(INT8_NPU, "all"),
    "w8": Recipe(W8),
    "w4": Recipe(W4, "all"),
    "float": Recipe(FLOAT),
}
RECIPES = dict(BUILT_IN)  # `register_recipe` adds to these, or replaces one
SCHEME_NAMES = {recipe.layer.scheme: name for name, recipe in BUILT_IN.items()}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a result depends on, besides the model and its statistics.

    Stored runs name their results by a hash of `to_json`, so it must leave out any field that is
    added here while that field has its default.
    """

    recipe: str  # a built-in one, wherever the scheme is the same
    alias: str | None = None  # the name of the added recipe that then stands behind it
    attention: LayerFormat
    feed_forward: LayerFormat
    embedding: WeightFormat | None = None
    head: LayerFormat = FLOAT
    float_blocks: tuple[int, ...] = ()
    float_layers: tuple[str, ...] = ()  # such as `11.down`; always whole fused groups
    rounding: str = "nearest"
    smooth: Smoothing = "none"
    alpha: float | None = None  # None: chosen per site
    explicit_smoothers: bool = False  # the target can divide an input by a vector
    rounded_by_target: bool = False  # the target rounds by itself, so blocks keep float weights
    kv_cache: str | None = None  # a number format
    shared_kv_scale: bool = False  # the target has one scale for both K and V

    def __post_init__(self) -> None:
        check_known("rounding", self.rounding, ROUNDING_METHODS)
        if self.kv_cache:
            check_known("kv_cache", self.kv_cache, NUMBERS)

    @property
    def method(self) -> RoundingMethod:
        return ROUNDING_METHODS[self.rounding]

    @property
    def name(self) -> str:
        return self.alias or self.recipe

    def layer(self, block: int, linear: Linear) -> LayerFormat:
        if block in self.float_blocks or self.spares(block, linear):
            return FLOAT
        return self.attention if linear.kind == "attention" else self.feed_forward

    def spares(self, block: int, linear: Linear) -> bool:
        """Whether --keep-float leaves this layer in float."""
        return f"{block}.{linear.keys[0]}" in self._spared

    @cached_property
    def _spared(self) -> frozenset[str]:
        return frozenset(self.float_layers)

    @property
    def is_float(self) -> bool:
        return self.attention == self.feed_forward == FLOAT

    @property
    def has_static_inputs(self) -> bool:
        inputs = (self.attention.input, self.feed_forward.input)
        return any(fmt is not None and fmt.per == "static" for fmt in inputs)

    @property
    def needs_statistics(self) -> bool:
        searched = self.smooth != "none" or self.method.needs_hessians
        return self.has_static_inputs or searched or self.kv_cache is not None

    def with_formats(self, change: Callable[[LayerFormat], LayerFormat]) -> Plan:
        """With each layer's format changed, the head's too."""
        attention, feed_forward, head = map(change, (self.attention, self.feed_forward, self.head))
        return replace(self, attention=attention, feed_forward=feed_forward, head=head)

    def describe(self) -> str:
        parts = [self.name]
        if self.smooth != "none":
            parts.append(
                f"smooth {self.smooth}, alpha {'auto' if self.alpha is None else self.alpha}"
            )
        if self.method.label:
            parts.append(self.method.label)
        if self.float_layers:
            parts.append(f"{len(self.float_layers)} layers in float")
        if self.kv_cache:
            parts.append(f"{self.kv_cache} KV cache")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Plan:
        def weight(fields: dict[str, Any] | None) -> WeightFormat | None:
            return WeightFormat(**fields) if fields else None

        def layer(fields: dict[str, Any]) -> LayerFormat:
            inputs = InputFormat(**fields["input"]) if fields["input"] else None
            return LayerFormat(weight(fields["weight"]), inputs)

        return replace(
            cls(**stored),
            attention=layer(stored["attention"]),
            feed_forward=layer(stored["feed_forward"]),
            head=layer(stored["head"]),
            embedding=weight(stored["embedding"]),
            float_blocks=tuple(stored["float_blocks"]),
            float_layers=tuple(stored["float_layers"]),
        )


FLOAT_PLAN = Plan(recipe="float", attention=FLOAT, feed_forward=FLOAT)


def recipe_plan(
    name: str,
    smooth: Smoothing | None = None,
    alpha: float | None = None,
    kv_cache: str | None = None,
    group_size: int = GROUP_SIZE,
    rounding: str | None = None,
) -> Plan:
    """The plan that a recipe asks for, before a target has had its say."""
    recipe = RECIPES[name]
    smooth, layer = smooth or recipe.smooth, recipe.layer
    if recipe is BUILT_IN.get(name) and layer.weight and layer.weight.group_size:
        layer = replace(layer, weight=replace(layer.weight, group_size=group_size))
    known = SCHEME_NAMES.get(layer.scheme, name)
    return Plan(
        recipe=known,
        alias=None if known == name else name,
        attention=layer,
        feed_forward=layer,
        rounding=(rounding or recipe.rounding) if layer.weight else "nearest",
        smooth=smooth,
        alpha=None if smooth == "none" else alpha,
        kv_cache=kv_cache,
    )
