"""The rounding method that a plan gets when the user names none.

With 4 bits or fewer, the method decides much of the error, so such layers get the most accurate one
that the model and the target allow. Wider layers lose little by rounding to nearest.
"""

from dataclasses import replace

from distquant.model.source import Source
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import BUILT_IN, RECIPES, Plan

DEFAULT_ROUNDING = "best"
FEW_BITS = 4


def with_default_rounding(plan: Plan, source: Source, method: str) -> Plan:
    """Return the plan with `method`, if it takes the default and rounds any layer to few bits.

    A model that gives no gradients gets `gptq` in place of `best`. A target that rounds by itself
    would undo either, so its plan is left as it is.
    """
    if plan.rounded_by_target or not takes_default_rounding(plan):
        return plan
    if plan.published and not _rounds_any_layer_to_few_bits(plan, source):
        return plan
    if method == "best" and not source.generates:
        method = "gptq"
    return replace(plan, rounding=method)


def takes_default_rounding(plan: Plan) -> bool:
    """Tell whether a built-in recipe gives some of the blocks' layers few bits.

    A plan has one method for all its layers. If its main recipe is a user's, that recipe names it.
    """
    if not _is_built_in(plan.alias or plan.recipe):
        return False
    formats = [plan.attention, plan.feed_forward]
    formats += [part.format for part in plan.mix if _is_built_in(part.recipe)]
    return any(_has_few_bits(layer.weight) for layer in formats)


def _is_built_in(recipe: str) -> bool:
    """Tell whether this is one of our recipes, which no program has replaced with its own."""
    return recipe in BUILT_IN and RECIPES[recipe] is BUILT_IN[recipe]


def _has_few_bits(weight_format: WeightFormat | None) -> bool:
    return weight_format is not None and weight_format.codes.bits <= FEW_BITS


def _rounds_any_layer_to_few_bits(plan: Plan, source: Source) -> bool:
    """Tell whether any layer of few bits is rounded, and doesn't keep the source's codes."""
    return any(_has_few_bits(plan.rounds(block, linear)) for block, linear in source.arch.linears())
