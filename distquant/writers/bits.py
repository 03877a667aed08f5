"""Applying `--attention-bits`, `--feed-forward-bits` and `--embedding-bits` to a plan."""

from dataclasses import replace

from distquant.config import LayoutOptions
from distquant.quant.formats import INT8_ROWS, LayerFormat, WeightFormat
from distquant.quant.plan import Plan

BITS_OPTIONS = ("attention_bits", "feed_forward_bits", "embedding_bits")


def with_bits(plan: Plan, layout: LayoutOptions, int4: WeightFormat) -> Plan:
    """Return the plan with the weight formats that the `--*-bits` options ask for.

    Eight bits are INT8 with a scale for each row, and four are the target's own `int4` format. A
    kind of layer with no option keeps the plan's weights, and every layer keeps its input format.
    """
    formats_by_bits = {4: int4, 8: INT8_ROWS}

    def weight_format(planned: WeightFormat | None, bits: int | None) -> WeightFormat | None:
        return planned if bits is None else formats_by_bits[bits]

    def layer_format(planned: LayerFormat, bits: int | None) -> LayerFormat:
        return replace(planned, weight=weight_format(planned.weight, bits))

    return replace(
        plan,
        attention=layer_format(plan.attention, layout.attention_bits),
        feed_forward=layer_format(plan.feed_forward, layout.feed_forward_bits),
        embedding=weight_format(plan.embedding, layout.embedding_bits),
        head=layer_format(plan.head, layout.embedding_bits),
    )
