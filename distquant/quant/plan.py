"""Recipes, and the plan that a recipe and a target resolve into: a format for each layer.

Imports no torch, so that the command line can list recipes at once.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Number = Literal["fp8", "int8", "int4"]
Rounding = Literal["nearest", "gptq"]
Smoothing = Literal["all", "norms", "none"]

ATTENTION_ROLES = ("q", "k", "v", "o")
# Servers run each of these groups as one matrix product.
FUSED_GROUPS = (("q", "k", "v"), ("gate", "up"))


def fused_with(role: str) -> tuple[str, ...]:
    """The group that a layer runs in, itself included. Each expert has groups of its own."""
    expert, bar, own = role.rpartition("_")
    return tuple(expert + bar + r for r in next((g for g in FUSED_GROUPS if own in g), (own,)))


@dataclass(frozen=True)
class WeightFormat:
    """Rounding of an [out, in] matrix, with one scale `per`:

    - `tensor`: the whole matrix
    - `fused`: all the matrices of a fused group
    - `channel`: each row
    - `group`: each run of `group_size` values in a row

    An `asymmetric` integer format spreads all its codes from the least value under a scale to the
    greatest, so each scale has a zero point. It is for `channel` and `group` only.
    """

    number: Number
    per: Literal["tensor", "fused", "channel", "group"]
    group_size: int | None = None
    asymmetric: bool = False

    @property
    def torch_rule(self) -> bool:
        """One INT8 scale for whole matrices is found and applied as by `quantize_dynamic`."""
        return self.number == "int8" and self.per in ("tensor", "fused")

    @property
    def searched(self) -> bool:
        """In blocks, the scales of symmetric 4-bit groups are searched; see clipping.py."""
        return self.number == "int4" and self.per == "group" and not self.asymmetric


@dataclass(frozen=True)
class InputFormat:
    """Rounding of a layer's input, with a scale that is calibrated (`static`) or found at run
    time for each `token` or each `call`."""

    number: Number
    per: Literal["static", "token", "call"]
    headroom: float = 1.0  # a static scale covers this multiple of the seen range; see ranges.py
    ceiling: float | None = None  # a token's scale covers at most this, and the rest saturates


@dataclass(frozen=True)
class LayerFormat:
    """None means float."""

    weight: WeightFormat | None = None
    input: InputFormat | None = None


FLOAT = LayerFormat()


@dataclass(frozen=True)
class Recipe:
    layer: LayerFormat
    smooth: Smoothing = "none"
    rounding: Rounding = "nearest"


INT8_ROWS = WeightFormat("int8", "channel")

RECIPES = {
    "fp8": Recipe(LayerFormat(WeightFormat("fp8", "fused"), InputFormat("fp8", "static"))),
    "fp8-dynamic": Recipe(LayerFormat(WeightFormat("fp8", "channel"), InputFormat("fp8", "token"))),
    "int8": Recipe(LayerFormat(INT8_ROWS, InputFormat("int8", "token")), "all"),
    "int8-static": Recipe(LayerFormat(INT8_ROWS, InputFormat("int8", "static", 1.25)), "all"),
    "int8-npu": Recipe(
        LayerFormat(WeightFormat("int8", "tensor"), InputFormat("int8", "call")), "all"
    ),
    "w8": Recipe(LayerFormat(INT8_ROWS)),
    "w4": Recipe(LayerFormat(WeightFormat("int4", "group", 64)), "all"),
    "float": Recipe(FLOAT),
}
BUILT_IN = tuple(RECIPES)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a result depends on, besides the model and its statistics."""

    recipe: str  # a built-in one, wherever the stored form is the same
    alias: str | None = None  # the name of the added recipe that then stands behind it
    attention: LayerFormat
    feed_forward: LayerFormat
    embedding: WeightFormat | None = None
    head: LayerFormat = FLOAT
    float_blocks: tuple[int, ...] = ()
    float_layers: tuple[str, ...] = ()  # such as `11.down`; always whole fused groups
    rounding: Rounding = "nearest"
    smooth: Smoothing = "none"
    alpha: float | None = None  # None: chosen per site
    explicit_smoothers: bool = False  # the target can divide an input by a vector
    rounded_by_target: bool = False  # the target rounds by itself, so units keep float weights
    kv_cache: Number | None = None
    shared_kv_scale: bool = False  # the target has one scale for both K and V

    @property
    def name(self) -> str:
        return self.alias or self.recipe

    def layer(self, block: int, role: str) -> LayerFormat:
        if block in self.float_blocks or f"{block}.{role}" in self.float_layers:
            return FLOAT
        return self.attention if role in ATTENTION_ROLES else self.feed_forward

    @property
    def needs_statistics(self) -> bool:
        inputs = (self.attention.input, self.feed_forward.input)
        static = any(fmt is not None and fmt.per == "static" for fmt in inputs)
        searched = self.smooth != "none" or self.rounding == "gptq"
        return static or searched or self.kv_cache is not None

    def describe(self) -> str:
        parts = [self.name]
        if self.smooth != "none":
            parts.append(
                f"smooth {self.smooth}, alpha {'auto' if self.alpha is None else self.alpha}"
            )
        if self.rounding == "gptq":
            parts.append("GPTQ")
        if self.float_layers:
            parts.append(f"{len(self.float_layers)} layers in float")
        if self.kv_cache:
            parts.append(f"{self.kv_cache} KV cache")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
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


def recipe_plan(
    name: str,
    smooth: Smoothing | None = None,
    alpha: float | None = None,
    kv_cache: Number | None = None,
    group_size: int = 64,
    rounding: Rounding | None = None,
) -> Plan:
    """The plan that a recipe asks for, before a target has had its say."""
    recipe = RECIPES[name]
    smooth, layer = smooth or recipe.smooth, recipe.layer
    if name in BUILT_IN and layer.weight and layer.weight.per == "group":
        layer = replace(layer, weight=replace(layer.weight, group_size=group_size))
    known = next((n for n in BUILT_IN if _stored_form(RECIPES[n]) == _stored_form(recipe)), name)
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


def _stored_form(recipe: Recipe) -> tuple[WeightFormat | None, InputFormat | None]:
    """What a consumer must understand: all but the group size and the headroom."""
    weight, inputs = recipe.layer.weight, recipe.layer.input
    return weight and replace(weight, group_size=None), inputs and replace(inputs, headroom=1.0)
