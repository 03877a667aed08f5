"""Recipes, and the plan that a recipe and a target resolve into: a format for each layer.

Imports no torch, so that the command line can list recipes at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, get_args

from distquant.errors import UserError
from distquant.quant.formats import (
    FLOAT,
    FP8,
    FP8_BLOCK_POWERS,
    FP8_DYNAMIC,
    GROUP_SIZE,
    INT8,
    INT8_NPU,
    INT8_ROWS,
    MXFP4,
    MXFP4_WEIGHTS,
    NVFP4,
    NVFP4_WEIGHTS,
    W2,
    W3,
    W4,
    W8,
    InputFormat,
    LayerFormat,
    WeightFormat,
    optional,
)
from distquant.quant.numbers import (
    NUMBERS,
    ROUNDING_METHODS,
    RoundingMethod,
    check_known,
    rounding_method,
)

if TYPE_CHECKING:
    from distquant.model.layout import Linear

Smoothing = Literal["all", "norms", "none"]
# The scales of 4-bit groups are searched, and may be `signed`; or they follow the group's `max`.
ScaleRule = Literal["signed", "positive", "max"]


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
    "fp8-block": Recipe(FP8_BLOCK_POWERS),
    "int8": Recipe(INT8, "all"),
    "int8-static": Recipe(LayerFormat(INT8_ROWS, InputFormat("int8", "static", 1.25)), "all"),
    "int8-npu": Recipe(INT8_NPU, "all"),
    "w8": Recipe(W8),
    "w4": Recipe(W4, "all"),
    "w3": Recipe(W3, "all"),
    "w2": Recipe(W2, "all"),
    "nvfp4": Recipe(NVFP4, "all"),
    "nvfp4-weights": Recipe(NVFP4_WEIGHTS, "all"),
    "mxfp4": Recipe(MXFP4, "all"),
    "mxfp4-weights": Recipe(MXFP4_WEIGHTS, "all"),
    "float": Recipe(FLOAT),
}
RECIPES = dict(BUILT_IN)  # `register_recipe` adds to these, or replaces one
# Those that some target stores. The rest can only be scored.
SCHEME_NAMES = {r.layer.scheme: name for name, r in BUILT_IN.items() if r.layer.bits >= 4}


@dataclass(frozen=True)
class Part:
    """Some layers of a mix, which have another recipe than the rest."""

    recipe: str
    format: LayerFormat
    smooth: Smoothing
    layers: tuple[str, ...] = ()  # as `layer_name` gives them; always whole fused groups

    def describe(self) -> str:
        """Such as `w8: q, k, v in blocks 0-3, 11; down in block 2`."""
        return f"{self.recipe}: {describe_layers(self.layers)}"


def describe_layers(layers: Iterable[str]) -> str:
    blocks: dict[str, list[int]] = {}
    for block, _, role in (layer.partition(".") for layer in layers):
        blocks.setdefault(role.replace("*", ""), []).append(int(block))
    alike: dict[tuple[int, ...], list[str]] = {}
    for role, own in blocks.items():
        alike.setdefault(tuple(own), []).append(role)
    places = (f"{', '.join(roles)} in {_spans(own)}" for own, roles in alike.items())
    return "; ".join(places) or "no layer"


def _spans(blocks: tuple[int, ...]) -> str:
    runs = ([b for _, b in run] for _, run in groupby(enumerate(blocks), lambda p: p[1] - p[0]))
    spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"block{'s' * (len(blocks) > 1)} {', '.join(spans)}"


def layer_name(block: int, linear: Linear) -> str:
    """Such as `3.q`, or `3.expert*_up` for all of a block's experts."""
    return f"{block}.{linear.role}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a result depends on, besides the model and its statistics."""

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
    scales: ScaleRule = optional("positive")
    mix: tuple[Part, ...] = optional(())
    max_size: int | None = optional(None)  # the last part of `mix` is what fits in this many bytes
    published: tuple[str, ...] = optional(())  # layers that keep the source's own codes
    dtype: str | None = optional(None)  # of the floats that it ships, where that is not the run's
    # The head is rounded from statistics, and stored after the last block. See head.py.
    stored_head: bool = optional(False)
    # What `rounding` names, if a user added it. The plan then opens without their code.
    added_method: RoundingMethod | None = optional(None)

    def __post_init__(self) -> None:
        if not self.added_method:
            check_known("rounding", self.rounding, ROUNDING_METHODS)
        if self.kv_cache:
            check_known("kv_cache", self.kv_cache, NUMBERS)

    @property
    def method(self) -> RoundingMethod:
        return self.added_method or ROUNDING_METHODS[self.rounding]

    @property
    def name(self) -> str:
        """Such as `nvfp4`, or `nvfp4+fp8` for a mix."""
        return "+".join(dict.fromkeys([self.alias or self.recipe, *(p.recipe for p in self.mix)]))

    def layer(self, block: int, linear: Linear) -> LayerFormat:
        if block in self.float_blocks or self.spares(block, linear):
            return FLOAT
        if part := self._parts.get(layer_name(block, linear)):
            return part.format
        return self.attention if linear.kind == "attention" else self.feed_forward

    def smoothing(self, block: int, linear: Linear) -> Smoothing:
        return self._parts.get(layer_name(block, linear), self).smooth

    def spares(self, block: int, linear: Linear) -> bool:
        """Whether --keep-float, or a promotion to `float`, leaves this layer in float."""
        part = self._parts.get(layer_name(block, linear))
        return f"{block}.{linear.keys[0]}" in self._spared or bool(part and part.format == FLOAT)

    def keeps_codes(self, block: int, linear: Linear) -> bool:
        return layer_name(block, linear) in self._published

    def rounds(self, block: int, linear: Linear) -> WeightFormat | None:
        """The format of a layer whose codes are yet to be found."""
        return None if self.keeps_codes(block, linear) else self.layer(block, linear).weight

    @cached_property
    def _spared(self) -> frozenset[str]:
        return frozenset(self.float_layers)

    @cached_property
    def _published(self) -> frozenset[str]:
        return frozenset(self.published)

    @cached_property
    def _parts(self) -> dict[str, Part]:
        return {layer: part for part in self.mix for layer in part.layers}

    @property
    def formats(self) -> list[LayerFormat]:
        """Those that the blocks' layers may have, besides float."""
        own = (self.attention, self.feed_forward, *(part.format for part in self.mix))
        return [fmt for fmt in dict.fromkeys(own) if fmt != FLOAT]

    @property
    def is_float(self) -> bool:
        return not self.formats

    @property
    def is_smoothed(self) -> bool:
        return {self.smooth, *(part.smooth for part in self.mix)} != {"none"}

    @property
    def has_static_inputs(self) -> bool:
        return any(fmt.input and fmt.input.calibrated for fmt in self.formats)

    @property
    def has_searched_scales(self) -> bool:
        return any(fmt.weight and fmt.weight.searched for fmt in self.formats)

    @property
    def needs_statistics(self) -> bool:
        searched = self.is_smoothed or self.method.needs_text or self.max_size is not None
        return self.has_static_inputs or searched or self.kv_cache is not None

    def to_nearest(self) -> Plan:
        scales: ScaleRule = "max" if self.scales == "max" else "positive"
        return replace(self, rounding="nearest", added_method=None, scales=scales)

    def with_formats(self, change: Callable[[LayerFormat], LayerFormat]) -> Plan:
        """With each layer's format changed, the head's too."""
        attention, feed_forward, head = map(change, (self.attention, self.feed_forward, self.head))
        mix = tuple(replace(part, format=change(part.format)) for part in self.mix)
        return replace(self, attention=attention, feed_forward=feed_forward, head=head, mix=mix)

    def describe(self) -> str:
        parts = [self.name]
        if self.smooth != "none":
            parts.append(
                f"smooth {self.smooth}, alpha {'auto' if self.alpha is None else self.alpha}"
            )
        if self.method.label:
            parts.append(self.method.label)
        if self.scales != "positive":
            parts.append(f"{self.scales} scales")
        if self.float_layers:
            parts.append(f"{len(self.float_layers)} layers in float")
        if self.kv_cache:
            parts.append(f"{self.kv_cache} KV cache")
        if self.dtype:
            parts.append(f"floats in {self.dtype}")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return _to_json(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Plan:
        def weight(fields: dict[str, Any] | None) -> WeightFormat | None:
            return WeightFormat(**fields) if fields else None

        def layer(fields: dict[str, Any]) -> LayerFormat:
            inputs = InputFormat(**fields["input"]) if fields["input"] else None
            return LayerFormat(weight(fields["weight"]), inputs)

        method = RoundingMethod(**stored["added_method"]) if "added_method" in stored else None
        loaded = rounding_method(name) if (name := stored["rounding"]) in ROUNDING_METHODS else None
        return replace(
            cls(**stored),
            added_method=loaded if method and loaded == method else method,
            attention=layer(stored["attention"]),
            feed_forward=layer(stored["feed_forward"]),
            head=layer(stored["head"]),
            embedding=weight(stored["embedding"]),
            float_blocks=tuple(stored["float_blocks"]),
            float_layers=tuple(stored["float_layers"]),
            mix=tuple(
                Part(**part | {"format": layer(part["format"]), "layers": tuple(part["layers"])})
                for part in stored.get("mix", ())
            ),
            published=tuple(stored.get("published", ())),
        )


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        own = ((spec, getattr(value, spec.name)) for spec in fields(value) if spec.compare)
        return {s.name: _to_json(v) for s, v in own if not (s.metadata and v == s.default)}
    return list(map(_to_json, value)) if isinstance(value, tuple) else value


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
    if recipe is BUILT_IN.get(name) and layer.weight and layer.weight.has_any_group_size:
        layer = replace(layer, weight=replace(layer.weight, group_size=group_size))
    known = SCHEME_NAMES.get(layer.scheme, name)
    rounding = (rounding or recipe.rounding) if layer.weight else "nearest"
    method = rounding_method(rounding)
    if method.function and layer.weight and layer.weight.per in ("fused", "block"):
        raise UserError(
            f"`{rounding}` rounds one matrix's rows, and `{name}` shares a scale between matrices "
            "or within tiles. Use another recipe, such as fp8-dynamic."
        )
    return Plan(
        recipe=known,
        alias=None if known == name else name,
        attention=layer,
        feed_forward=layer,
        rounding=rounding,
        added_method=method if method.function else None,
        smooth=smooth,
        alpha=None if smooth == "none" else alpha,
        kv_cache=kv_cache,
    )
