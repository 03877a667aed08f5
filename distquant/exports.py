"""What is asked of a target: a recipe and a layout, resolved into a plan."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from math import gcd
from typing import Any

from distquant.config import ExportConfig, Layout, NumberOptions, QuantizeConfig, group
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.options import spelling
from distquant.quant.plan import Plan, recipe_plan
from distquant.writers import TARGETS, writer_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    target: str
    plan: Plan
    layout: Layout

    @property
    def layout_used(self) -> dict[str, Any]:
        """The layout options that were given and that this target reads."""
        values = {name: getattr(self.layout, name) for name in writer_for(self.target).LAYOUT}
        return {name: value for name, value in values.items() if value != getattr(Layout, name)}

    @property
    def name(self) -> str:
        """Such as `tensorrt-llm-fp8-tp4`."""
        options = {name.replace("_", "-"): value for name, value in self.layout_used.items()}
        suffixes = [
            value if isinstance(value, str) else name if value is True else f"{name}{value}"
            for name, value in options.items()
        ]
        return "-".join([self.target, self.plan.recipe, *suffixes])

    def identity(self, source: Source, calibration: str | None) -> dict[str, Any]:
        """All that its bytes depend on. It holds no path, time or worker count."""
        return {
            "target": self.target,
            "plan": self.plan.to_json(),
            "layout": self.layout_used,
            "model": source.fingerprint,
            "dtype": source.dtype_name,
            "rotation": source.rotated,
            "calibration": calibration if self.plan.needs_statistics else None,
        }


def plan_export(request: str, numbers: NumberOptions, layout: Layout, source: Source) -> Export:
    """Resolve `TARGET[:RECIPE]`. The target refuses here what it can't express."""
    target, _, recipe = request.partition(":")
    plan = _asked_plan(recipe or numbers.recipe or TARGETS[target], numbers)
    plan = writer_for(target).resolve(plan, source, layout)
    _check_groups(plan, source.arch)
    return Export(target, plan, layout)


def plan_trial(config: QuantizeConfig, source: Source) -> Plan:
    """The plan of the config's first export; with none, the recipe's own."""
    if config.export:
        return plan_exports(config.export[:1], config, source, bool(config.act_scales), True)[
            0
        ].plan
    plan = _asked_plan(config.recipe or TARGETS["hf"], config)
    _check_groups(plan, source.arch)
    return plan


def _asked_plan(recipe: str, numbers: NumberOptions) -> Plan:
    return recipe_plan(
        recipe,
        numbers.smooth,
        None if numbers.alpha == "auto" else numbers.alpha,
        None if numbers.kv_cache == "none" else numbers.kv_cache,
        numbers.group_size,
        numbers.rounding,
    )


def plan_exports(
    requests: Iterable[str],
    config: QuantizeConfig | ExportConfig,
    source: Source,
    imported: bool,
    quiet: bool = False,
) -> list[Export]:
    """`imported` maxima don't allow a search, so they get the paper's alpha."""
    numbers = replace(config, alpha=0.5) if imported and config.alpha == "auto" else config
    exports = [plan_export(request, numbers, group(config, Layout), source) for request in requests]
    if not quiet:
        _warn_of_unused_options(config, exports)
    return exports


def _warn_of_unused_options(config: QuantizeConfig | ExportConfig, exports: list[Export]) -> None:
    if config.alpha != "auto" and all(export.plan.smooth == "none" for export in exports):
        log.warning("--alpha has no effect: nothing is smoothed. Add --smooth all or norms.")
    used = {name for export in exports for name in export.layout_used}
    for spec in fields(Layout):
        if getattr(config, spec.name) != spec.default and spec.name not in used:
            log.warning(
                "%s has no effect on %s.", spelling(spec), " or ".join(e.target for e in exports)
            )


def _check_groups(plan: Plan, arch: Architecture) -> None:
    formats = [(plan.embedding, arch.width), (plan.head.weight, arch.width)]
    formats += [
        (plan.layer(block, role).weight, arch.input_width(role))
        for block in range(arch.blocks)
        for role in arch.family.roles
    ]
    for fmt, width in formats:
        if fmt and fmt.group_size and width % fmt.group_size:
            raise UserError(
                f"--group-size {fmt.group_size} doesn't divide this model's width of {width}. "
                f"Use a divisor of {gcd(*map(arch.input_width, arch.family.roles))}."
            )
