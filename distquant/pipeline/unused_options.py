"""Refusing, or warning of, options that would have no effect on any of a job's exports."""

import logging
from dataclasses import Field, fields
from typing import Any

from distquant.config import ExportConfig, LayoutOptions, QuantizeConfig
from distquant.config.options import spelling
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.keep_float import auto_count, named_patterns
from distquant.quant.layer_groups import log_widening
from distquant.quant.mixes import parse_assignments
from distquant.quant.plan import Plan
from distquant.writers.bits import BITS_OPTIONS
from distquant.writers.request import CheckedRequest, SpareCostliest

log = logging.getLogger(__name__)


def check_options_used(
    config: QuantizeConfig | ExportConfig, requests: list[CheckedRequest], arch: Architecture
) -> None:
    """Refuse an option that asks for numbers which no export would get. Warn of harmless ones."""
    plans = [checked.plan for checked in requests]
    if config.alpha not in ("auto", None) and not any(plan.is_smoothed for plan in plans):
        raise UserError("--alpha has no effect: nothing is smoothed. Add --smooth all or norms.")
    if config.group_size not in (GROUP_SIZE, None, *_group_sizes(plans)):
        raise UserError(
            f"--group-size has no effect: no layer would have groups of {config.group_size}. Leave "
            "it out, or use w4 with a target that has groups."
        )
    if config.scales == "max" and not any(plan.has_searched_scales for plan in plans):
        log.warning("--scales has no effect: no layer has groups of 6 bits or fewer.")

    check_bits_used(config, requests)
    targets = " or ".join(checked.request.target or "" for checked in requests)
    for option in _unused_layout_options(config, requests):
        log.warning("%s has no effect on %s.", spelling(option), targets)

    _log_effect_of_patterns(config, requests, arch)


def check_bits_used(config: LayoutOptions, requests: list[CheckedRequest]) -> None:
    """Refuse the options for bits and zero points, unless some export or trial follows them."""
    for option in _unused_layout_options(config, requests):
        if option.name == "asymmetric":
            raise UserError(
                "--asymmetric has no effect. It is for integer weights with float inputs, such as "
                "those of w4, in hf and mediapipe-bins. Leave it out, or use such a recipe."
            )
        if option.name in BITS_OPTIONS:
            raise UserError(
                f"{spelling(option)} is for the MediaPipe targets that name it, so this would give "
                "other numbers than it asks for. Leave it out, or export to such a target."
            )


def _group_sizes(plans: list[Plan]) -> set[int | None]:
    """Return the group size of each quantized weight in these plans, the head's included."""
    sizes = set()
    for plan in plans:
        for layer in (*plan.formats, plan.head):
            if layer.weight:
                sizes.add(layer.weight.group_size)
    return sizes


def _unused_layout_options(
    config: LayoutOptions, requests: list[CheckedRequest]
) -> list[Field[Any]]:
    """Return the layout options that were given, and that none of the targets reads."""
    used: set[str] = set()
    for checked in requests:
        if checked.request.target is not None:
            used.update(checked.export.layout_used)
        elif checked.plan.has_zero_points:
            used.add("asymmetric")

    return [
        option
        for option in fields(LayoutOptions)
        if getattr(config, option.name) != option.default and option.name not in used
    ]


def _log_effect_of_patterns(
    config: QuantizeConfig | ExportConfig, requests: list[CheckedRequest], arch: Architecture
) -> None:
    """Say where --keep-float and --layers take more layers than they name, or spare none."""
    keep_float = config.keep_float or ()
    float_patterns = named_patterns(keep_float)
    log_widening(float_patterns, arch, "--keep-float")
    assignments = parse_assignments(config.layers or ())
    log_widening([assignment.pattern for assignment in assignments], arch, "--layers")

    spares_layers = any(
        checked.plan.float_layers or isinstance(checked.request.choice, SpareCostliest)
        for checked in requests
    )
    if (float_patterns or auto_count(keep_float)) and not spares_layers:
        log.warning("--keep-float has no effect: those layers are float already.")
