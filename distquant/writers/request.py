"""What is asked of a target: a recipe and a layout, resolved into a plan."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from distquant.config import (
    TARGETS,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.config.options import spelling
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant import keep_float
from distquant.quant.formats import FLOAT, GROUP_SIZE, LayerFormat
from distquant.quant.layer_groups import (
    Group,
    all_groups,
    log_widening,
    quantized_groups,
    whole_groups,
)
from distquant.quant.mixes import assignments, mixed, part_of
from distquant.quant.plan import FLOAT_PLAN, SCHEME_NAMES, Plan, ScaleRule, recipe_plan
from distquant.quant.published import with_published
from distquant.quant.widths import check_widths
from distquant.writers import writer_for
from distquant.writers.bits import BITS_OPTIONS
from distquant.writers.consumers import check_consumed

log = logging.getLogger(__name__)

_SCALE_RULES: dict[str, ScaleRule] = {"auto": "signed", "positive": "positive", "max": "max"}


@dataclass(frozen=True)
class Export:
    target: str  # empty in a trial that leaves the recipe's plan as it is
    plan: Plan
    layout: LayoutOptions
    asked: Plan | None = field(default=None, compare=False)  # before the target adapted it
    to_spare: int = 0  # how many more groups `auto:N` will leave in float, once they are scored
    to_promote: bool = False  # --promote-to has yet to choose

    @property
    def needs_statistics(self) -> bool:
        return self.plan.needs_statistics or self.to_spare > 0

    @property
    def undecided(self) -> bool:
        """Some of its layers' formats wait for scores."""
        return self.to_spare > 0 or self.to_promote

    def sparing(self, layers: Iterable[str], source: Source) -> "Export":
        """This export with these layers in float too, as the target then adapts it."""
        assert self.asked is not None
        arch = source.arch
        spared = whole_groups([*self.asked.float_layers, *layers], arch)
        if len(spared) == sum(len(linear.keys) for _, linear in arch.linears()):
            raise UserError("--keep-float matches every layer. Narrow it, or use --recipe float.")
        return self._resolved(replace(self.asked, float_layers=spared), source)

    def promotable(self, source: Source) -> list[Group]:
        """The groups that are in the plan's own recipe."""
        named = {layer for part in self.plan.mix for layer in part.layers}
        return [g for g in quantized_groups(self.plan, source.arch) if g.names[0] not in named]

    def promoting(self, groups: Iterable[Group], source: Source) -> "Export":
        """This export with these groups in the recipe of --promote-to."""
        assert self.asked is not None
        *others, last = self.asked.mix
        chosen = {group.names[0] for group in groups}
        layers = (n for g in all_groups(source.arch) if g.names[0] in chosen for n in g.names)
        mix = (*others, replace(last, layers=tuple(layers)))
        return self._resolved(replace(self.asked, mix=mix), source)

    def _resolved(self, asked: Plan, source: Source) -> "Export":
        plan, signs = asked, asked.scales == "signed"
        if self.target:
            _check_known(self.target, asked, source)
            plan = writer_for(self.target).resolve(asked, source.in_type(asked.dtype), self.layout)
            plan = replace(plan, dtype=asked.dtype)
            signs &= writer_for(self.target).takes_signed_scales
        if plan.method.needs_text and plan.rounded_by_target:
            raise UserError(
                f"{self.target} rounds `{plan.recipe}` by itself, so {plan.method.label} would be "
                "lost. Use --rounding nearest."
            )
        if (plan.method.needs_gradients or plan.max_size) and not source.generates:
            raise UserError(
                f"--rounding best and --promote-to go by the next token's probabilities, which a "
                f"{source.class_name} doesn't give. Use --rounding gptq, or --layers."
            )
        check_widths(plan, source.arch)
        plan = with_published(_with_usable_scales(plan, signs), source, signs)
        plan = _without_unused_powers(plan, source.arch)
        return Export(self.target, plan, self.layout, asked)

    @property
    def layout_used(self) -> dict[str, Any]:
        """The layout options that were given and that this target reads."""
        values = {
            name: getattr(self.layout, name) for name in writer_for(self.target).layout_options
        }
        return {
            name: value for name, value in values.items() if value != getattr(LayoutOptions, name)
        }

    @property
    def name(self) -> str:
        """Such as `tensorrt-llm-fp8-tp4`."""
        options = {name.replace("_", "-"): value for name, value in self.layout_used.items()}
        suffixes = [
            value if isinstance(value, str) else name if value is True else f"{name}{value}"
            for name, value in options.items()
        ]
        return "-".join([self.target, self.plan.name, *suffixes, *filter(None, [self.plan.dtype])])


def plan_export(
    request: str,
    numbers: NumberOptions,
    layout: LayoutOptions,
    source: Source,
    dtype: str | None = None,
) -> Export:
    """Resolve `TARGET[:RECIPE]`. The target refuses here what it can't express."""
    target, _, recipe = request.partition(":")

    def plan_of(name: str) -> Plan:
        plan = recipe_plan(
            name,
            numbers.smooth,
            None if numbers.alpha == "auto" else numbers.alpha,
            None if numbers.kv_cache == "none" else numbers.kv_cache,
            numbers.group_size,
            numbers.rounding,
        )
        return replace(plan, scales=_SCALE_RULES[numbers.scales], dtype=dtype)

    asked = plan_of(recipe or numbers.recipe or TARGETS[target or "hf"])
    named = keep_float.named_layers(numbers.keep_float, source.arch)
    count = keep_float.auto_count(numbers.keep_float)
    if numbers.layers:
        asked = mixed(replace(asked, float_layers=named), numbers.layers, source.arch, plan_of)
    if numbers.promote_to or numbers.max_size is not None:
        asked = _with_budget(asked, numbers, count, plan_of)
    export = Export(target, asked, layout, asked)
    # A target may give a float recipe's layers formats of its own, or refuse some that are named.
    if asked.attention == FLOAT and (plain := export.sparing((), source)).plan.is_float:
        check_consumed(target, plain.plan, source)
        return plain
    export = export.sparing(named, source)
    if count:
        export.sparing(keep_float.trial_layers(export.plan, source.arch, count), source)
    if numbers.promote_to:  # refuse now what the target would refuse once layers are promoted
        promoted = export.promoting(export.promotable(source), source)
        check_consumed(target, promoted.plan, source)
    check_consumed(target, export.plan, source)
    return replace(export, to_spare=count, to_promote=bool(numbers.promote_to))


def _with_budget(
    plan: Plan, numbers: NumberOptions, to_spare: int, plan_of: Callable[[str], Plan]
) -> Plan:
    if not (numbers.promote_to and numbers.max_size):
        raise UserError(
            "--promote-to and --max-size go together, as in --recipe w4 --promote-to w8 --max-size "
            "4.5GB. Give both, or neither."
        )
    if to_spare:
        raise UserError("--keep-float auto:N can't go with a budget. Use --promote-to float.")
    if plan.attention.bits < 4:
        raise UserError(
            f"No target stores `{plan.name}`, so it has no size to budget. Use --layers."
        )
    higher = plan_of(numbers.promote_to)
    if higher.attention.bits <= plan.attention.bits:
        raise UserError(
            f"--promote-to {higher.name} has no more bits than {plan.recipe}. Give the smaller "
            "recipe as --recipe."
        )
    alpha = higher.alpha if plan.alpha is None else plan.alpha
    mix = (*plan.mix, part_of(higher, ()))
    return replace(plan, mix=mix, max_size=numbers.max_size, alpha=alpha)


def _with_usable_scales(plan: Plan, signs: bool) -> Plan:
    """A rule that changes no byte must not make another plan. `signs` allows negative ones."""
    integers = any(
        f.weight and f.weight.searched and f.weight.scale == "float" for f in plan.formats
    )
    signed = signs and integers and plan.method.needs_gradients
    kept = signed or (plan.scales == "max" and plan.has_searched_scales)
    return plan if kept else replace(plan, scales="positive")


def _without_unused_powers(plan: Plan, arch: Architecture) -> Plan:
    """If all of block FP8 keeps the source's codes, the plan must not claim powers of two."""
    rounded = (plan.rounds(index, linear) for index, linear in arch.linears())
    if not plan.published or any(fmt and fmt.scale == "power_of_two" for fmt in rounded):
        return plan
    return plan.with_formats(LayerFormat.with_any_scales)


def plan_conversion(target: str, layout: LayoutOptions, source: Source) -> Export:
    return Export(target, FLOAT_PLAN, layout, FLOAT_PLAN).sparing((), source)


def plan_exports(
    requests: Iterable[str], config: QuantizeConfig | ExportConfig, source: Source, imported: bool
) -> list[Export]:
    """With maxima `imported` from --act-scales, alpha can't be searched, so it is the paper's."""
    numbers = group(config, NumberOptions)
    numbers = replace(numbers, alpha=0.5) if imported and numbers.alpha == "auto" else numbers
    layout = group(config, LayoutOptions)
    is_other = isinstance(config, ExportConfig) and config.dtype not in ("auto", source.dtype_name)
    dtype = config.dtype if is_other else None
    exports = [plan_export(request, numbers, layout, source, dtype) for request in requests]
    if imported and any(export.to_spare for export in exports):
        raise UserError(
            "--keep-float auto needs sampled activations, and --act-scales holds only maxima. "
            "Calibrate with --data, or name the layers."
        )
    return exports


def check_honoured(
    config: QuantizeConfig | ExportConfig, exports: list[Export], arch: Architecture
) -> None:
    """Refuse an option that asks for other numbers than every export would get."""
    plans, targets = [e.plan for e in exports], " or ".join(e.target for e in exports)
    if config.alpha not in ("auto", None) and not any(plan.is_smoothed for plan in plans):
        raise UserError("--alpha has no effect: nothing is smoothed. Add --smooth all or norms.")
    layers = (layer for plan in plans for layer in (*plan.formats, plan.head))
    if config.group_size not in (
        GROUP_SIZE,
        None,
        *(f.weight and f.weight.group_size for f in layers),
    ):
        raise UserError(
            f"--group-size has no effect: no layer would have groups of {config.group_size}. Leave "
            "it out, or use w4 with a target that has groups."
        )
    if config.scales == "max" and not any(plan.has_searched_scales for plan in plans):
        log.warning("--scales has no effect: no layer has 4-bit groups.")
    check_bits(config, exports)
    for spec in _unused_layout(config, exports):
        log.warning("%s has no effect on %s.", spelling(spec), targets)
    patterns = [pattern for pattern in config.keep_float or () if pattern.lower() != "none"]
    log_widening(keep_float.named_patterns(patterns), arch, "--keep-float")
    log_widening((pattern for pattern, _ in assignments(config.layers or ())), arch, "--layers")
    if patterns and not any(e.to_spare or e.plan.float_layers for e in exports):
        log.warning("--keep-float has no effect: those layers are float already.")


def check_bits(config: LayoutOptions, exports: list[Export]) -> None:
    for spec in _unused_layout(config, exports):
        if spec.name in (*BITS_OPTIONS, "asymmetric"):
            raise UserError(
                f"{spelling(spec)} is for the MediaPipe targets that name it, so this would give "
                "other numbers than it asks for. Leave it out, or export to such a target."
            )


def _unused_layout(config: LayoutOptions, exports: list[Export]) -> list[Field[Any]]:
    used = {name for export in exports if export.target for name in export.layout_used}
    given = (spec for spec in fields(LayoutOptions) if getattr(config, spec.name) != spec.default)
    return [spec for spec in given if spec.name not in used]


def _check_known(target: str, plan: Plan, source: Source) -> None:
    """Refuse what a writer would get wrong without being able to tell."""
    arch, particular = source.arch, not writer_for(target).takes_any_model
    if particular and not source.generates:
        raise UserError(
            f"{target} would make a text generator of this {source.class_name}. Export it as hf."
        )
    if any(fmt.scheme not in SCHEME_NAMES for fmt in plan.formats):
        raise UserError(f"No target stores the formats of `{plan.name}`. A sweep can score it.")
    if plan.mix and particular:
        raise UserError(
            f"{target} has one recipe for all layers, and can't take `{plan.name}`. Export it as "
            "hf or modelopt, or name a recipe with no --layers and no --promote-to."
        )
    if arch.family.added and particular:
        raise UserError(f"{target} doesn't know the family `{arch.model_type}`. Export it as hf.")
    if particular and (unnamed := [name for b in arch.layouts for name in b.unnamed]):
        raise UserError(
            f"This is a variant of `{arch.model_type}` that {target} doesn't know: its blocks "
            f"hold {unnamed[0]}. Export it as hf."
        )
