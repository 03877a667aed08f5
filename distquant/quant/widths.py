"""Refusing a layer whose shape its format can't divide, with the way out."""

from math import gcd

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import SCHEME_NAMES, Plan


def check_widths(plan: Plan, arch: Architecture) -> None:
    _check_group_size(plan, arch)
    for index, linear in arch.linears():
        fmt = plan.layer(index, linear)
        if problem := _undivided(fmt, linear, arch.block(index).fused_with(linear)):
            module = linear.module.partition(".*")[0]
            other = "w4 with a --group-size that divides it" if fmt.bits < 8 else "fp8-dynamic"
            raise UserError(
                f"`{SCHEME_NAMES.get(fmt.scheme, plan.name)}` needs {problem} in "
                f"{arch.stored_name(index, module)}. Use {other}, or give such layers another "
                f"recipe, as in --layers {module}=fp8-dynamic, or spare them with --keep-float."
            )


def _check_group_size(plan: Plan, arch: Architecture) -> None:
    formats = [(plan.embedding, arch.embedding_size), (plan.head.weight, arch.embedding_size)]
    formats += [(plan.layer(i, linear).weight, linear.shape[-1]) for i, linear in arch.linears()]
    sizes = [(f.group_size or 1, width) for f, width in formats if f and f.has_any_group_size]
    for size, width in sizes:
        if width % size:
            raise UserError(
                f"--group-size {size} doesn't divide this model's width of {width}. Use a divisor "
                f"of {gcd(*(width for _, width in sizes))}, or --keep-float for the layers of that "
                "width."
            )


def _undivided(fmt: LayerFormat, linear: Linear, fused: list[Linear]) -> str | None:
    rows, columns = linear.shape[-2:]
    for size in (own.group_size for own in (fmt.weight, fmt.input) if own):
        if size and columns % size:
            return f"a multiple of {size} inputs, and there are {columns}"
    # No tile may reach from one part of a fused layer into the next.
    ends_the_layer = linear == fused[-1] and linear.interleaved == 1 and not linear.experts
    size = fmt.weight.group_size if fmt.weight and fmt.weight.per == "block" else None
    if size and not ends_the_layer and rows // linear.interleaved % size:
        return f"a multiple of {size} outputs in a row, and there are {rows // linear.interleaved}"
    return None
