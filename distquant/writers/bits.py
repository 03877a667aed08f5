"""The `--*-bits` options applied to a plan."""

from dataclasses import replace

from distquant.config import LayoutOptions
from distquant.quant.formats import INT8_ROWS, LayerFormat, WeightFormat
from distquant.quant.plan import Plan

BITS_OPTIONS = ("attention_bits", "feed_forward_bits", "embedding_bits")


def with_bits(plan: Plan, layout: LayoutOptions, int4: WeightFormat) -> Plan:
    """`int4` is the target's 4-bit format. A kind of layer with no option keeps the plan's
    weights, and every layer keeps its input format."""

    def weight(fmt: WeightFormat | None, bits: int | None) -> WeightFormat | None:
        return fmt if bits is None else {4: int4, 8: INT8_ROWS}[bits]

    def layer(fmt: LayerFormat, bits: int | None) -> LayerFormat:
        return replace(fmt, weight=weight(fmt.weight, bits))

    return replace(
        plan,
        attention=layer(plan.attention, layout.attention_bits),
        feed_forward=layer(plan.feed_forward, layout.feed_forward_bits),
        embedding=weight(plan.embedding, layout.embedding_bits),
        head=layer(plan.head, layout.embedding_bits),
    )
