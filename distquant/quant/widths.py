"""Refusing a plan whose groups or tiles don't divide a layer's shape, and saying what would."""

from math import gcd

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import SCHEME_NAMES, Plan


def check_widths(plan: Plan, arch: Architecture) -> None:
    """Refuse a plan that gives any layer a format whose groups or tiles don't divide its shape."""
    _check_group_size(plan, arch)
    _check_head_width(plan, arch)
    for block, linear in arch.linears():
        layer_format = plan.layer(block, linear)
        need = _unmet_need(layer_format, linear, arch.block(block).fused_with(linear))
        if need is None:
            continue

        recipe = SCHEME_NAMES.get(layer_format.scheme, plan.name)
        module = linear.module.partition(".*")[0]  # For experts, this is the module of them all.
        is_narrow = layer_format.bits < 8
        alternative = "w4 with a --group-size that divides it" if is_narrow else "fp8-dynamic"
        raise UserError(
            f"`{recipe}` needs {need} in {arch.stored_name(block, module)}. Use {alternative}, or "
            f"give such layers another recipe, as in --layers {module}=fp8-dynamic, or spare them "
            "with --keep-float."
        )


def _check_head_width(plan: Plan, arch: Architecture) -> None:
    """Refuse a --head whose groups have a size of their own that doesn't divide its inputs."""
    if plan.head_recipe is None:
        return
    for side in (plan.head.weight, plan.head.input):
        if side and side.group_size and arch.embedding_size % side.group_size:
            raise UserError(
                f"--head {plan.head_recipe.name} needs a multiple of {side.group_size} inputs, and "
                f"the head has {arch.embedding_size}. Use --head w8 or fp8-dynamic."
            )


def _check_group_size(plan: Plan, arch: Architecture) -> None:
    """Refuse a --group-size that doesn't divide the input width of a matrix that it applies to."""
    matrices = [(plan.embedding, arch.embedding_size), (plan.head.weight, arch.embedding_size)]
    for block, linear in arch.linears():
        matrices.append((plan.layer(block, linear).weight, linear.shape[-1]))

    grouped = []
    for weight_format, width in matrices:
        if weight_format and weight_format.follows_group_size_option:
            grouped.append((weight_format.group_size or 1, width))

    for group_size, width in grouped:
        if width % group_size:
            common_divisor = gcd(*(width for _, width in grouped))
            raise UserError(
                f"--group-size {group_size} doesn't divide this model's width of {width}. Use a "
                f"divisor of {common_divisor}, or --keep-float for the layers of that width."
            )


def _unmet_need(layer_format: LayerFormat, linear: Linear, fused: list[Linear]) -> str | None:
    """Say what shape the format needs and the layer lacks, or return None if the shape fits.

    `fused` holds the layers that a server joins into one matrix with this one, in order.
    """
    rows, columns = linear.shape[-2:]
    weight = layer_format.weight
    for side in (weight, layer_format.input):
        if side and side.group_size and columns % side.group_size:
            return f"a multiple of {side.group_size} inputs, and there are {columns}"
    if weight and columns % weight.packet_size:
        return f"a multiple of {weight.packet_size} inputs, and there are {columns}"

    if weight is None or weight.per != "block" or not weight.group_size:
        return None
    # No tile may reach from one layer of a fused matrix into the next, so only the last may end
    # in a partial tile.
    is_last = linear == fused[-1] and linear.interleaved == 1 and not linear.experts
    consecutive_rows = rows // linear.interleaved
    if not is_last and consecutive_rows % weight.group_size:
        return (
            f"a multiple of {weight.group_size} outputs in a row, and there are {consecutive_rows}"
        )
    return None
