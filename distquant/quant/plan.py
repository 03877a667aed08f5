"""Recipes, and the plan that a request resolves into, which gives each layer its format.

This module imports no torch, so that the command line can list recipes at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

from distquant.errors import UserError
from distquant.quant.formats import (
    FLOAT,
    FP8,
    FP8_BLOCK_POWERS,
    FP8_DYNAMIC,
    GGML_TYPES,
    GROUP_SIZE,
    INT8,
    INT8_NPU,
    INT8_ROWS,
    MXFP4,
    MXFP4_WEIGHTS,
    MXFP8,
    NVFP4,
    NVFP4_WEIGHTS,
    W2,
    W3,
    W4,
    W4A8,
    W5,
    W6,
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

# These say which sites are smoothed: all, only those that follow a norm, or none.
Smoothing = Literal["all", "norms", "none"]
# The scales of groups of few bits are searched among `signed` or `positive` values, or else they
# follow the `max` magnitude in the group.
ScaleRule = Literal["signed", "positive", "max"]


@dataclass(frozen=True)
class Recipe:
    """A layer format, with the smoothing and the rounding method that it gets by default."""

    layer: LayerFormat
    smooth: Smoothing = "none"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        check_known("smooth", self.smooth, get_args(Smoothing))
        check_known("rounding", self.rounding, ROUNDING_METHODS)
        weight = self.layer.weight
        if weight and weight.has_ggml_scales and not weight.ggml_type:
            raise UserError(f'scale="{weight.scale}" is only for the types that llama.cpp has.')


def _gguf_recipe(ggml_type: str, smooth: Smoothing = "all") -> Recipe:
    """Return a recipe of llama.cpp's with this main type. The gguf target mixes in others."""
    return Recipe(LayerFormat(GGML_TYPES[ggml_type]), smooth)


BUILT_IN = {
    "fp8": Recipe(FP8),
    "fp8-dynamic": Recipe(FP8_DYNAMIC),
    "fp8-block": Recipe(FP8_BLOCK_POWERS),
    "mxfp8": Recipe(MXFP8),
    "int8": Recipe(INT8, "all"),
    "int8-static": Recipe(LayerFormat(INT8_ROWS, InputFormat("int8", "static", 1.25)), "all"),
    "int8-npu": Recipe(INT8_NPU, "all"),
    "w8": Recipe(W8),
    "w6": Recipe(W6, "all"),
    "w5": Recipe(W5, "all"),
    "w4": Recipe(W4, "all"),
    "w4a8": Recipe(W4A8, "all"),
    "w3": Recipe(W3, "all"),
    "w2": Recipe(W2, "all"),
    "nvfp4": Recipe(NVFP4, "all"),
    "nvfp4-weights": Recipe(NVFP4_WEIGHTS, "all"),
    "mxfp4": Recipe(MXFP4, "all"),
    "mxfp4-weights": Recipe(MXFP4_WEIGHTS, "all"),
    "q8_0": _gguf_recipe("q8_0", smooth="none"),
    "q6_k": _gguf_recipe("q6_k"),
    "q5_k_m": _gguf_recipe("q5_k"),
    "q4_k_m": _gguf_recipe("q4_k"),
    "q4_0": _gguf_recipe("q4_0"),
    "iq4_nl": _gguf_recipe("iq4_nl"),
    "iq4_xs": _gguf_recipe("iq4_xs"),
    "q3_k_m": _gguf_recipe("q3_k"),
    "q2_k": _gguf_recipe("q2_k"),
    "float": Recipe(FLOAT),
}
RECIPES = dict(BUILT_IN)  # `register_recipe` adds to these, or replaces one.


def _scheme_names() -> dict[LayerFormat, str]:
    """Map each scheme that some target stores to the built-in recipe, and any flag, that has it."""
    names = {recipe.layer.scheme: name for name, recipe in BUILT_IN.items()}
    for name, recipe in BUILT_IN.items():
        names.setdefault(recipe.layer.with_zero_points().scheme, f"{name} --asymmetric")
    return names


SCHEME_NAMES = _scheme_names()


def layer_name(block: int, linear: Linear) -> str:
    """Return a plan's name for a layer, such as `3.q`, or `3.expert*_up` for a stack of experts."""
    return f"{block}.{linear.role}"


def describe_layers(layers: Iterable[str]) -> str:
    """Summarize a list of layer names, as in `q, k, v in blocks 0-3, 11; down in block 2`."""
    blocks_by_role: dict[str, list[int]] = {}
    for layer in layers:
        block, _, role = layer.partition(".")
        blocks_by_role.setdefault(role.replace("*", ""), []).append(int(block))

    roles_by_blocks: dict[tuple[int, ...], list[str]] = {}
    for role, blocks in blocks_by_role.items():
        roles_by_blocks.setdefault(tuple(blocks), []).append(role)

    places = [
        f"{', '.join(roles)} in {_describe_blocks(blocks)}"
        for blocks, roles in roles_by_blocks.items()
    ]
    return "; ".join(places) or "no layer"


def _describe_blocks(blocks: tuple[int, ...]) -> str:
    """Write ascending block indices as ranges, as in `blocks 0-3, 11`."""
    ranges: list[list[int]] = []
    for block in blocks:
        if ranges and block == ranges[-1][-1] + 1:
            ranges[-1].append(block)
        else:
            ranges.append([block])

    texts = []
    for indices in ranges:
        texts.append(f"{indices[0]}-{indices[-1]}" if len(indices) > 1 else str(indices[0]))
    noun = "blocks" if len(blocks) > 1 else "block"
    return f"{noun} {', '.join(texts)}"


@dataclass(frozen=True)
class Part:
    """The layers of a mixed plan that have another recipe than the plan's main one."""

    recipe: str
    format: LayerFormat
    smooth: Smoothing
    # These are whole fused groups, named by `layer_name`. A size budget may have room for none.
    layers: tuple[str, ...] = ()

    def describe(self) -> str:
        """Summarize the part, as in `w8: q, k, v in blocks 0-3, 11; down in block 2`."""
        return f"{self.recipe}: {describe_layers(self.layers)}"


@dataclass(frozen=True)
class HeadRecipe:
    """The recipe that `--head` named, and how the head is rounded to its format."""

    name: str
    smoothed: bool  # Its input is smoothed through the final norm.
    feedback: bool  # It is rounded by GPTQ, and otherwise to nearest.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The format of each layer, and how it is smoothed and rounded.

    A result depends on nothing else but the model and its statistics. Runs name their results by a
    hash of `to_json`, so a new field must be `optional`.
    """

    # This is a built-in recipe's name wherever the scheme is the same. If a user's recipe has that
    # scheme, `alias` holds the user's name for it.
    recipe: str
    alias: str | None = None
    attention: LayerFormat
    feed_forward: LayerFormat
    embedding: WeightFormat | None = None
    head: LayerFormat = FLOAT
    float_blocks: tuple[int, ...] = ()
    float_layers: tuple[str, ...] = ()  # These are whole fused groups, with names like `11.down`.
    rounding: str = "nearest"
    smooth: Smoothing = "none"
    alpha: float | None = None  # With None, each site gets the alpha that suits it best.
    explicit_smoothers: bool = False  # The target can divide a layer's input by a vector.
    rounded_by_target: bool = False  # The target rounds by itself, so blocks keep float weights.
    kv_cache: str | None = None  # This names the number format of the keys and values.
    shared_kv_scale: bool = False  # The target has one scale for both K and V.
    scales: ScaleRule = optional("positive")
    mix: tuple[Part, ...] = optional(())
    # The target gives these layers other formats than their recipes have, as llama.cpp's mixes do.
    # They need not be whole fused groups.
    target_mix: tuple[Part, ...] = optional(())
    # With a size budget, the last part of `mix` holds the layers that fitted in this many bytes.
    # Among llama.cpp's types, the budget chooses `target_mix` instead.
    max_size: int | None = optional(None)
    published: tuple[str, ...] = optional(())  # These layers keep the source's own codes.
    dtype: str | None = optional(None)  # The export's floats have this type, if not the run's.
    # The head is rounded from statistics, and stored after the last block. See head.py.
    stored_head: bool = optional(False)
    head_recipe: HeadRecipe | None = optional(None)  # With None, `head` is the target's choice.
    # A user's own rounding method is recorded here, so that the plan opens without their code.
    added_method: RoundingMethod | None = optional(None)
    stores_importance: bool = optional(False)  # Each block holds its inputs' mean squares too.

    def __post_init__(self) -> None:
        if not self.added_method:
            check_known("rounding", self.rounding, ROUNDING_METHODS)
        if self.kv_cache:
            check_known("kv_cache", self.kv_cache, NUMBERS)

    @property
    def method(self) -> RoundingMethod:
        """The rounding method that `rounding` names."""
        return self.added_method or ROUNDING_METHODS[self.rounding]

    @property
    def name(self) -> str:
        """The names of the plan's recipes, such as `nvfp4`, or `nvfp4+fp8` for a mix."""
        if self.has_measured_types:
            return "mix"
        if self.stores_importance:
            return "imatrix"
        recipes = [self.alias or self.recipe, *(part.recipe for part in self.mix)]
        return "+".join(dict.fromkeys(recipes))

    @property
    def has_measured_types(self) -> bool:
        """Whether a size budget gives each tensor one of llama.cpp's types, by its cost."""
        return self.max_size is not None and self.attention.ggml_type is not None

    def searches_scales(self, fmt: WeightFormat) -> bool:
        """Tell whether this format's scales are searched. Those of llama.cpp's types always are."""
        return fmt.searched and (self.scales != "max" or fmt.has_ggml_scales)

    def layer(self, block: int, linear: Linear) -> LayerFormat:
        """Return the format of one linear layer of a block."""
        if block in self.float_blocks or self.spares(block, linear):
            return FLOAT
        part = self._part_holding(block, linear)
        if part is not None:
            return part.format
        return self.attention if linear.kind == "attention" else self.feed_forward

    def smoothing(self, block: int, linear: Linear) -> Smoothing:
        """Return the smoothing of the recipe that this layer has."""
        part = self._part_holding(block, linear)
        return self.smooth if part is None else part.smooth

    def spares(self, block: int, linear: Linear) -> bool:
        """Tell whether --keep-float, or a promotion to `float`, leaves this layer in float."""
        if f"{block}.{linear.keys[0]}" in self._float_layer_set:
            return True
        part = self._part_holding(block, linear)
        return part is not None and part.format == FLOAT

    def keeps_codes(self, block: int, linear: Linear) -> bool:
        """Tell whether this layer keeps the codes that an already quantized source has for it."""
        return layer_name(block, linear) in self._published_set

    def rounds(self, block: int, linear: Linear) -> WeightFormat | None:
        """Return the format to round this layer's weight to, or None if it needs no rounding."""
        if self.keeps_codes(block, linear):
            return None
        return self.layer(block, linear).weight

    def _part_holding(self, block: int, linear: Linear) -> Part | None:
        return self._parts_by_layer.get(layer_name(block, linear))

    @cached_property
    def _float_layer_set(self) -> frozenset[str]:
        return frozenset(self.float_layers)

    @cached_property
    def _published_set(self) -> frozenset[str]:
        return frozenset(self.published)

    @cached_property
    def _parts_by_layer(self) -> dict[str, Part]:
        return {layer: part for part in (*self.mix, *self.target_mix) for layer in part.layers}

    @property
    def formats(self) -> list[LayerFormat]:
        """The distinct formats, other than float, that the blocks' layers may have."""
        formats = [self.attention, self.feed_forward]
        formats += [part.format for part in (*self.mix, *self.target_mix)]
        return [layer for layer in dict.fromkeys(formats) if layer != FLOAT]

    @property
    def requested_formats(self) -> list[LayerFormat]:
        """The formats of the blocks' layers, and the head's if `--head` has chosen it."""
        return [*self.formats, self.head] if self.head_recipe else self.formats

    @property
    def is_float(self) -> bool:
        return not self.formats

    @property
    def is_smoothed(self) -> bool:
        return self.smooth != "none" or any(part.smooth != "none" for part in self.mix)

    @property
    def has_static_inputs(self) -> bool:
        """Whether any layer's input has a scale that comes from calibration."""
        return any(layer.input and layer.input.calibrated for layer in self.requested_formats)

    @property
    def has_zero_points(self) -> bool:
        """Whether any layer's weights are asymmetric."""
        return any(layer.weight and layer.weight.asymmetric for layer in self.requested_formats)

    @property
    def has_searched_scales(self) -> bool:
        """Whether any weight has groups of so few bits that their scales are searched for."""
        return any(layer.weight and layer.weight.searched for layer in self.requested_formats)

    @property
    def needs_statistics(self) -> bool:
        """Whether the plan's result depends on the calibration."""
        if self.head_recipe and (self.head_recipe.smoothed or self.head_recipe.feedback):
            return True
        return (
            self.has_static_inputs
            or self.is_smoothed
            or self.method.needs_text
            or self.max_size is not None
            or self.kv_cache is not None
            or self.stores_importance
        )

    def to_nearest(self) -> Plan:
        """Return this plan with rounding to nearest, which never gives a negative scale."""
        scales: ScaleRule = "max" if self.scales == "max" else "positive"
        return replace(self, rounding="nearest", added_method=None, scales=scales)

    def with_formats(self, change: Callable[[LayerFormat], LayerFormat]) -> Plan:
        """Return this plan with `change` applied to every layer's format, the head's included."""
        return replace(
            self,
            attention=change(self.attention),
            feed_forward=change(self.feed_forward),
            head=change(self.head),
            mix=tuple(replace(part, format=change(part.format)) for part in self.mix),
        )

    def describe(self) -> str:
        """Summarize the plan in one line, as in `int8, smooth all, alpha auto, fp8 KV cache`."""
        phrases = [self.name]
        if self.has_measured_types:
            phrases.append(f"at most {self.max_size:,} bytes")
        if self.smooth != "none":
            alpha = "auto" if self.alpha is None else self.alpha
            phrases.append(f"smooth {self.smooth}, alpha {alpha}")
        if self.method.label:
            phrases.append(self.method.label)
        if self.scales != "positive":
            phrases.append(f"{self.scales} scales")
        if self.float_layers:
            phrases.append(f"{len(self.float_layers)} layers in float")
        if self.head_recipe:
            phrases.append(f"head in {self.head_recipe.name}")
        if self.kv_cache:
            phrases.append(f"{self.kv_cache} KV cache")
        if self.dtype:
            phrases.append(f"floats in {self.dtype}")
        return ", ".join(phrases)

    def to_json(self) -> dict[str, Any]:
        """Return the plan as runs, exports and trials store it."""
        return _to_json(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Plan:
        """Read a plan that `to_json` of this release or of an earlier one gave."""
        parsed: dict[str, Any] = {
            "attention": _read_layer_format(stored["attention"]),
            "feed_forward": _read_layer_format(stored["feed_forward"]),
            "head": _read_layer_format(stored["head"]),
            "embedding": _read_weight_format(stored["embedding"]),
            "float_blocks": tuple(stored["float_blocks"]),
            "float_layers": tuple(stored["float_layers"]),
            "mix": tuple(_read_part(part) for part in stored.get("mix", ())),
            "target_mix": tuple(_read_part(part) for part in stored.get("target_mix", ())),
            "published": tuple(stored.get("published", ())),
            "added_method": _read_added_method(stored),
        }
        if "head_recipe" in stored:
            parsed["head_recipe"] = HeadRecipe(**stored["head_recipe"])
        return cls(**(stored | parsed))


def _to_json(value: Any) -> Any:
    """Convert nested dataclasses and tuples to dicts and lists.

    A field is left out if it takes no part in comparisons, as a function doesn't, or if it is
    `optional` and has its default.
    """
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    if not is_dataclass(value):
        return value

    content = {}
    for spec in fields(value):
        field_value = getattr(value, spec.name)
        is_left_out = spec.metadata.get("optional") and field_value == spec.default
        if spec.compare and not is_left_out:
            content[spec.name] = _to_json(field_value)
    return content


def _read_weight_format(stored: dict[str, Any] | None) -> WeightFormat | None:
    return WeightFormat(**stored) if stored else None


def _read_layer_format(stored: dict[str, Any]) -> LayerFormat:
    inputs = InputFormat(**stored["input"]) if stored["input"] else None
    return LayerFormat(_read_weight_format(stored["weight"]), inputs)


def _read_part(stored: dict[str, Any]) -> Part:
    parsed: dict[str, Any] = {
        "format": _read_layer_format(stored["format"]),
        "layers": tuple(stored["layers"]),
    }
    return Part(**(stored | parsed))


def _read_added_method(stored_plan: dict[str, Any]) -> RoundingMethod | None:
    """Return a stored plan's user-added rounding method, if it has one.

    The record lacks the method's function. If the same method is registered now, return that one,
    so that the plan can round again.
    """
    if "added_method" not in stored_plan:
        return None
    recorded = RoundingMethod(**stored_plan["added_method"])
    if stored_plan["rounding"] in ROUNDING_METHODS:
        registered = rounding_method(stored_plan["rounding"])
        if registered == recorded:
            return registered
    return recorded


def has_formats_of_its_recipes(plan: Plan) -> bool:
    """Tell whether each of the plan's recipes is known by its name, with the same scheme as there.

    A program may have registered its own recipe under a built-in one's name, and be absent now.
    This is for a plan that no target has adapted.
    """
    formats_by_name = {plan.alias or plan.recipe: plan.attention}
    for part in plan.mix:
        formats_by_name[part.recipe] = part.format
    if plan.head_recipe:
        formats_by_name[plan.head_recipe.name] = plan.head

    for name, layer in formats_by_name.items():
        if name not in RECIPES:
            return False
        scheme = RECIPES[name].layer.scheme
        if layer.scheme not in (scheme, scheme.with_zero_points()):
            return False
    return True


FLOAT_PLAN = Plan(recipe="float", attention=FLOAT, feed_forward=FLOAT)


def recipe_plan(
    name: str,
    smooth: Smoothing | None = None,
    alpha: float | None = None,
    kv_cache: str | None = None,
    group_size: int = GROUP_SIZE,
    rounding: str | None = None,
) -> Plan:
    """Return the plan that gives every layer this recipe, before any target has adapted it.

    Where `smooth` or `rounding` is None, the recipe's default holds.
    """
    recipe = RECIPES[name]
    smooth = smooth or recipe.smooth

    # A user's recipe states its own group size, so --group-size changes only the built-in ones.
    layer = recipe.layer
    if recipe is BUILT_IN.get(name) and layer.weight and layer.weight.follows_group_size_option:
        layer = replace(layer, weight=replace(layer.weight, group_size=group_size))

    rounding = rounding or recipe.rounding
    if layer.weight is None:
        rounding = "nearest"
    method = rounding_method(rounding)
    if method.function and layer.weight and layer.weight.per in ("fused", "block"):
        raise UserError(
            f"`{rounding}` rounds one matrix's rows, and `{name}` shares a scale between matrices "
            "or within tiles. Use another recipe, such as fp8-dynamic."
        )
    if method.function and layer.ggml_type:
        raise UserError(
            f"`{rounding}` chooses its own scales, which `{name}` could not store. Use a built-in "
            "--rounding, or another recipe."
        )

    built_in_name = SCHEME_NAMES.get(layer.scheme)
    scheme_name = built_in_name if built_in_name in BUILT_IN else name
    return Plan(
        recipe=scheme_name,
        alias=None if scheme_name == name else name,
        attention=layer,
        feed_forward=layer,
        rounding=rounding,
        added_method=method if method.function else None,
        smooth=smooth,
        alpha=None if smooth == "none" else alpha,
        kv_cache=kv_cache,
    )
