"""What a user asks for, and how that request is resolved into a plan.

`parse_request` reads the options into a `Request`, with no model at hand. `resolve` gives it a
`Plan` for one model, or refuses it. `--keep-float auto:N` and `--promote-to` leave the choice of
some layers to their measured costs, so `resolve` takes the chosen layers as an argument.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distquant.config import (
    TARGETS,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant import keep_float
from distquant.quant.default_rounding import DEFAULT_ROUNDING, FEW_BITS, with_default_rounding
from distquant.quant.formats import FLOAT, GROUP_SIZE, LayerFormat
from distquant.quant.head import can_smooth_head
from distquant.quant.layer_groups import FusedGroup, all_groups, quantized_groups, with_fused_layers
from distquant.quant.mixes import Assignment, mixed_plan, parse_assignments, part_in_recipe
from distquant.quant.numbers import rounding_method
from distquant.quant.plan import (
    FLOAT_PLAN,
    RECIPES,
    SCHEME_NAMES,
    HeadRecipe,
    Plan,
    ScaleRule,
    Smoothing,
    recipe_plan,
)
from distquant.quant.published import with_published
from distquant.quant.widths import check_widths
from distquant.writers import writer_for
from distquant.writers.consumers import check_some_consumer_loads

_SCALE_RULES: dict[str, ScaleRule] = {"auto": "signed", "positive": "positive", "max": "max"}
_PAPERS_ALPHA = 0.5  # This is the SmoothQuant paper's default.


@dataclass(frozen=True)
class SpareCostliest:
    """`--keep-float auto:N`: leave in float the `count` fused groups that cause most KL."""

    count: int


@dataclass(frozen=True)
class SizeBudget:
    """`--promote-to`: give `recipe` to the groups that gain most, within `max_size` bytes."""

    recipe: str
    max_size: int


@dataclass(frozen=True)
class TypeBudget:
    """`--max-size` for gguf: choose each tensor's type by its cost, within `max_size` bytes."""

    max_size: int


Choice = SpareCostliest | SizeBudget | TypeBudget


@dataclass(frozen=True, kw_only=True)
class Request:
    """One export as the user asked for it. Nothing in it depends on the model."""

    target: str | None  # A sweep's trial may have none, and is then scored as its recipe has it.
    layout: LayoutOptions
    recipe: str
    smooth: Smoothing | None = None  # With None, each recipe has its default.
    rounding: str | None = None
    # With no `rounding`, layers of 4 bits or fewer get this method, or the next best one available.
    default_rounding: str = DEFAULT_ROUNDING
    alpha: float | None = None  # With None, each site gets the alpha that suits it best.
    scales: ScaleRule = "signed"
    group_size: int = GROUP_SIZE
    head: str | None = None  # This is the head's recipe. With None, the target chooses.
    kv_cache: str | None = None
    dtype: str | None = None  # The export's floats have this type, if not the run's.
    layers: tuple[Assignment, ...] = ()
    keep_float: tuple[str, ...] = ()  # These are patterns. An `auto:N` is the `choice`.
    choice: Choice | None = None  # This picks layers by their costs.


@dataclass(frozen=True)
class Export:
    """What a writer is given: a target, a plan, and the target's own options."""

    target: str
    plan: Plan
    layout: LayoutOptions

    @property
    def layout_used(self) -> dict[str, Any]:
        """The layout options that this target reads, and that differ from their defaults."""
        used = {}
        for name in writer_for(self.target).layout_options:
            value = getattr(self.layout, name)
            if value != getattr(LayoutOptions, name):
                used[name] = value
        if not self.plan.has_zero_points:  # The recipe had no weights that could take them.
            used.pop("asymmetric", None)
        return used

    @property
    def name(self) -> str:
        """The name of the export's folder in a run, such as `tensorrt-llm-fp8-tp4`."""
        words = list(dict.fromkeys([self.target, self.plan.name]))
        if self.plan.has_measured_types:
            words.append(_short_size(self.plan.max_size or 0))
        for option, value in self.layout_used.items():
            flag = option.replace("_", "-")
            if isinstance(value, str):
                words.append(value)
            elif value is True:
                words.append(flag)
            else:
                words.append(f"{flag}{value}")
        if self.plan.dtype:
            words.append(self.plan.dtype)
        return "-".join(words)


def _short_size(size: int) -> str:
    """Write a size for a folder's name, such as `4.5gb`."""
    return f"{size / 1e9:g}gb" if size >= 1e9 else f"{size / 1e6:g}mb"


@dataclass(frozen=True)
class CheckedRequest:
    """A request that the model and the target can take.

    `plan` is what it resolves to when no layer is chosen by cost. That is the final plan of a
    request with no `choice`. For any other, it is the plan under which the costs are measured.
    """

    request: Request
    plan: Plan

    @property
    def needs_statistics(self) -> bool:
        """Whether the plan or the choice of layers depends on the calibration."""
        return self.plan.needs_statistics or self.request.choice is not None

    @property
    def export(self) -> Export:
        """The export of `plan`. Only a request that has a target has one."""
        assert self.request.target is not None
        return Export(self.request.target, self.plan, self.request.layout)

    def candidates(self, arch: Architecture) -> list[FusedGroup]:
        """Return the fused groups that the request's `choice` picks from.

        They are the quantized ones. A budget leaves alone those that --layers has given a recipe.
        """
        groups = quantized_groups(self.plan, arch)
        if not isinstance(self.request.choice, SizeBudget):
            return groups
        assigned = {layer for part in self.plan.mix for layer in part.layers}
        return [candidate for candidate in groups if candidate.key not in assigned]


def parse_request(
    target_and_recipe: str | None,
    numbers: NumberOptions,
    layout: LayoutOptions,
    dtype: str | None = None,
) -> Request:
    """Read `TARGET[:RECIPE]` and the options into a request. None asks for no target."""
    target, _, recipe = (target_and_recipe or "").partition(":")
    if target and not writer_for(target).holds_weights:  # No option for numbers bears on it.
        return Request(target=target, layout=layout, recipe=TARGETS[target])

    recipe = recipe or numbers.recipe or TARGETS[target or "hf"]
    if not target and RECIPES[recipe].layer.ggml_type:  # Such a recipe is a mix that gguf defines.
        target = "gguf"
    return Request(
        target=target or None,
        layout=layout,
        recipe=recipe,
        smooth=numbers.smooth,
        rounding=numbers.rounding,
        alpha=None if numbers.alpha == "auto" else numbers.alpha,
        scales=_SCALE_RULES[numbers.scales],
        group_size=numbers.group_size,
        head=numbers.head,
        kv_cache=None if numbers.kv_cache == "none" else numbers.kv_cache,
        dtype=dtype,
        layers=parse_assignments(numbers.layers),
        keep_float=tuple(keep_float.named_patterns(numbers.keep_float)),
        choice=_parse_type_budget(numbers, recipe) if target == "gguf" else _parse_choice(numbers),
    )


def _parse_type_budget(numbers: NumberOptions, recipe: str) -> Choice | None:
    """Return the gguf target's rule for picking layers, which needs no --promote-to."""
    if numbers.promote_to:
        raise UserError("For gguf, --max-size chooses among all the types. Drop --promote-to.")
    if numbers.max_size is None:
        return _parse_choice(numbers)
    if recipe != TARGETS["gguf"] or keep_float.auto_count(numbers.keep_float):
        raise UserError(
            "For gguf, --max-size chooses each tensor's type by itself. Give it with no recipe, "
            "and with no --keep-float auto:N."
        )
    return TypeBudget(numbers.max_size)


def _parse_choice(numbers: NumberOptions) -> Choice | None:
    """Return the rule by which layers are picked from their costs, if the options give one."""
    count = keep_float.auto_count(numbers.keep_float)
    if not numbers.promote_to and numbers.max_size is None:
        return SpareCostliest(count) if count else None

    if not (numbers.promote_to and numbers.max_size):
        raise UserError(
            "--promote-to and --max-size go together, as in --recipe w4 --promote-to w8 --max-size "
            "4.5GB. Give both, or neither."
        )
    if count:
        raise UserError("--keep-float auto:N can't go with a budget. Use --promote-to float.")
    return SizeBudget(numbers.promote_to, numbers.max_size)


def resolve(request: Request, source: Source, chosen: Collection[FusedGroup] = ()) -> Plan:
    """Return the plan that a request gives this model, or refuse what the target can't express.

    `chosen` holds the groups that the request's `choice` has picked, to be spared or promoted.
    """
    plan = _requested_plan(request, source.arch, chosen)
    # A float recipe has nothing to spare, unless the target gives its layers formats of its own.
    if plan.attention == FLOAT:
        with_none_spared = _adapted_plan(replace(plan, float_layers=()), request, source)
        if with_none_spared.is_float or not plan.float_layers:
            return with_none_spared

    matrices = sum(len(linear.keys) for _, linear in source.arch.linears())
    if len(plan.float_layers) == matrices:
        raise UserError("--keep-float matches every layer. Narrow it, or use --recipe float.")
    return _adapted_plan(plan, request, source)


def _adapted_plan(plan: Plan, request: Request, source: Source) -> Plan:
    """Adapt the requested formats to the target, and to any codes that the source already has."""
    allows_negative_scales = request.scales == "signed"
    plan = _with_head(plan, request, source)
    if request.target is None and request.layout.asymmetric:
        plan = plan.with_formats(LayerFormat.with_zero_points)
    if request.target is not None:
        writer = writer_for(request.target)
        _check_target_knows(request.target, plan, source)
        plan = writer.resolve(plan, source.in_type(request.dtype), request.layout)
        plan = replace(plan, dtype=request.dtype)
        allows_negative_scales = allows_negative_scales and writer.takes_signed_scales

    _check_rounding(request, plan, source)
    check_widths(plan, source.arch)
    plan = with_published(plan, source, allows_negative_scales)
    if request.rounding is None:
        plan = with_default_rounding(plan, source, request.default_rounding)
    plan = _with_effective_scale_rule(plan, allows_negative_scales)
    return _without_unused_powers_of_two(plan, source.arch)


def check_request(request: Request, source: Source) -> CheckedRequest:
    """Resolve a request, and refuse now whatever would be refused after the long work."""
    checked = CheckedRequest(request, resolve(request, source))
    if checked.plan.is_float:  # There is no quantized layer to choose.
        checked = replace(checked, request=replace(request, choice=None))

    plans_to_load = [checked.plan]
    choice = checked.request.choice
    if isinstance(choice, SpareCostliest):
        resolve(request, source, _sample_to_spare(checked, choice.count, source.arch))
    elif isinstance(choice, SizeBudget):
        plans_to_load.insert(0, resolve(request, source, checked.candidates(source.arch)))

    if request.target is not None:
        for plan in plans_to_load:
            check_some_consumer_loads(request.target, plan, source)
    return checked


def check_requests(
    targets: Iterable[str | None],
    config: QuantizeConfig | ExportConfig,
    source: Source,
    has_only_maxima: bool,
    default_rounding: str = DEFAULT_ROUNDING,
) -> list[CheckedRequest]:
    """Parse and check a config's request for each `TARGET[:RECIPE]`.

    `has_only_maxima` says that the statistics come from --act-scales. Alpha can't be searched then,
    and the default is to round to nearest, whatever `default_rounding` says.
    """
    numbers = group(config, NumberOptions)
    if has_only_maxima and numbers.alpha == "auto":
        numbers = replace(numbers, alpha=_PAPERS_ALPHA)
    if has_only_maxima:
        default_rounding = "nearest"
    layout = group(config, LayoutOptions)
    dtype = None
    if isinstance(config, ExportConfig) and config.dtype not in ("auto", source.dtype_name):
        dtype = config.dtype

    requests = []
    for target in targets:
        request = parse_request(target, numbers, layout, dtype)
        checked = check_request(replace(request, default_rounding=default_rounding), source)
        if has_only_maxima and isinstance(checked.request.choice, SpareCostliest):
            raise UserError(
                "--keep-float auto needs text, and --act-scales holds only maxima. Calibrate with "
                "--data, or name the layers."
            )
        head_input = checked.plan.head.input
        if has_only_maxima and head_input and head_input.calibrated:
            raise UserError(
                f"--head {numbers.head} needs the range of the head's input, which --act-scales "
                "lacks. Calibrate with --data, or use --head fp8-dynamic."
            )
        requests.append(checked)
    return requests


def plan_export(
    target_and_recipe: str, numbers: NumberOptions, layout: LayoutOptions, source: Source
) -> Export:
    """Return the export that `TARGET[:RECIPE]` gives, with no layer chosen by its cost."""
    return check_request(parse_request(target_and_recipe, numbers, layout), source).export


def plan_conversion(target: str, layout: LayoutOptions, source: Source) -> Export:
    """Return the export that writes the model in a target's layout, with no quantization."""
    request = Request(target=target, layout=layout, recipe="float", scales="positive")
    return Export(target, _adapted_plan(FLOAT_PLAN, request, source), layout)


def _requested_plan(request: Request, arch: Architecture, chosen: Collection[FusedGroup]) -> Plan:
    """Return the formats that a request asks for, before the target has adapted them."""
    plan = _plan_for_recipe(request, request.recipe)
    spared = list(keep_float.named_layers(request.keep_float, arch))
    if request.layers:
        base = replace(plan, float_layers=tuple(spared))
        plan = mixed_plan(base, request.layers, arch, partial(_plan_for_recipe, request))
        spared = list(plan.float_layers)

    if isinstance(request.choice, SizeBudget):
        promoted = [candidate for candidate in all_groups(arch) if candidate in chosen]
        plan = _with_promoted(plan, request, request.choice, promoted)
    elif isinstance(request.choice, TypeBudget):
        plan = replace(plan, max_size=request.choice.max_size)
    else:
        for fused_group in chosen:
            spared += fused_group.layers

    return replace(plan, float_layers=with_fused_layers(spared, arch))


def _plan_for_recipe(request: Request, recipe: str) -> Plan:
    """Return the plan that gives every layer this recipe, under the request's other options."""
    plan = recipe_plan(
        recipe,
        smooth=request.smooth,
        alpha=request.alpha,
        kv_cache=request.kv_cache,
        group_size=request.group_size,
        rounding=request.rounding,
    )
    return replace(plan, scales=request.scales, dtype=request.dtype)


def _with_head(plan: Plan, request: Request, source: Source) -> Plan:
    """Give the head the recipe that `--head` names, or refuse it where it can't have one."""
    if request.head is None:
        return plan
    head_plan = _plan_for_recipe(replace(request, rounding="nearest"), request.head)
    head = head_plan.attention
    if head.weight is None:
        return plan

    if request.target is not None and not writer_for(request.target).takes_head_recipe:
        raise UserError(
            f"The {request.target} target chooses the head's format by itself. Use --head float, "
            "or export to hf."
        )
    if not source.generates:
        raise UserError(f"A {source.class_name} has no head that predicts tokens. Drop --head.")
    if plan.is_float:
        raise UserError("--head goes with quantized blocks. Name a --recipe, or use --head float.")

    # The head needs no pass of its own, so `best` means GPTQ for it. A user's method is for the
    # blocks' layers, and leaves the head to the default.
    feedback = head.weight.codes.bits <= FEW_BITS
    if request.rounding and not rounding_method(request.rounding).function:
        feedback = rounding_method(request.rounding).needs_hessians
    smoothed = head_plan.is_smoothed and can_smooth_head(source.arch)
    recipe = HeadRecipe(head_plan.name, smoothed, feedback)
    return replace(plan, head=head, head_recipe=recipe, stored_head=True)


def _with_promoted(
    plan: Plan, request: Request, budget: SizeBudget, promoted: list[FusedGroup]
) -> Plan:
    """Add a last part to the plan's mix, which gives the `promoted` groups the budget's recipe."""
    wider = _plan_for_recipe(request, budget.recipe)
    if wider.attention.bits <= plan.attention.bits:
        raise UserError(
            f"--promote-to {wider.name} has no more bits than {plan.recipe}. Give the smaller "
            "recipe as --recipe."
        )
    return replace(
        plan,
        mix=(*plan.mix, part_in_recipe(wider, promoted)),
        max_size=budget.max_size,
        alpha=wider.alpha if plan.alpha is None else plan.alpha,
    )


def _sample_to_spare(checked: CheckedRequest, count: int, arch: Architecture) -> list[FusedGroup]:
    """Return groups that `auto:count` might pick, to ask the target about before costs are known.

    The sample has one group of each kind, from different blocks, and never every group.
    """
    candidates = checked.candidates(arch)
    if count >= len(candidates):
        raise UserError(
            f"--keep-float auto:{count} would leave nothing to quantize: `{checked.plan.recipe}` "
            f"has {len(candidates)} groups of layers here. Use a smaller count."
        )

    by_kind: dict[str, list[FusedGroup]] = {}
    for candidate in candidates:
        by_kind.setdefault(candidate.linears[0].role, []).append(candidate)
    sample = [groups[number % len(groups)] for number, groups in enumerate(by_kind.values())]
    return sample[: len(candidates) - 1]


def _check_target_knows(target: str, plan: Plan, source: Source) -> None:
    """Refuse a model or a format that the target's writer would get wrong without noticing."""
    arch = source.arch
    takes_any_model = writer_for(target).takes_any_model
    if not takes_any_model and not source.generates:
        raise UserError(
            f"{target} would make a text generator of this {source.class_name}. Export it as hf."
        )
    if any(layer.scheme not in SCHEME_NAMES for layer in plan.formats):
        raise UserError(f"No target stores the formats of `{plan.name}`. A sweep can score it.")
    if plan.head_recipe and plan.head.scheme not in SCHEME_NAMES:
        raise UserError(f"No target stores `{plan.head_recipe.name}`. A sweep can score it.")
    if takes_any_model:
        return

    if plan.mix:
        raise UserError(
            f"{target} has one recipe for all layers, and can't take `{plan.name}`. Export it as "
            "hf or modelopt, or name a recipe with no --layers and no --promote-to."
        )
    if arch.family.added:
        raise UserError(f"{target} doesn't know the family `{arch.model_type}`. Export it as hf.")
    unnamed = [name for layout in arch.layouts for name in layout.unnamed]
    if unnamed:
        raise UserError(
            f"This is a variant of `{arch.model_type}` that {target} doesn't know: its blocks "
            f"hold {unnamed[0]}. Export it as hf."
        )


def _check_rounding(request: Request, plan: Plan, source: Source) -> None:
    """Refuse a rounding method or a budget that the target would undo, or the model can't serve."""
    if plan.method.needs_text and plan.rounded_by_target:
        raise UserError(
            f"{request.target} rounds `{plan.recipe}` by itself, so {plan.method.label} would be "
            "lost. Use --rounding nearest."
        )
    if (plan.method.needs_gradients or plan.max_size) and not source.generates:
        raise UserError(
            "--rounding best and --promote-to go by the next token's probabilities, which a "
            f"{source.class_name} doesn't give. Use --rounding gptq, or --layers."
        )


def _with_effective_scale_rule(plan: Plan, allows_negative_scales: bool) -> Plan:
    """Reset a scale rule that would change no byte, so that it doesn't make another plan."""
    weights = [layer.weight for layer in plan.requested_formats if layer.weight]
    has_integer_groups = any(weight.searched and weight.scale == "float" for weight in weights)
    if allows_negative_scales and has_integer_groups and plan.method.needs_gradients:
        return plan
    if plan.scales == "max" and plan.has_searched_scales:
        return plan
    return replace(plan, scales="positive")


def _without_unused_powers_of_two(plan: Plan, arch: Architecture) -> Plan:
    """Drop block FP8's rule that scales are powers of two, if all such layers keep the source's
    codes. The source's scales may be any numbers."""
    if not plan.published:
        return plan
    for block, linear in arch.linears():
        weight_format = plan.rounds(block, linear)
        if weight_format and weight_format.scale == "power_of_two":
            return plan
    return plan.with_formats(LayerFormat.with_any_scales)
