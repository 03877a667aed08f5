"""How far a server's tensor parallelism can split a quantized model.

No rank may get only part of a group or tile of weights that share a scale. These rules were read in
the loaders of vLLM and SGLang.
"""

from collections.abc import Iterator

from distquant.model.architecture import Architecture
from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import Plan

MOST_RANKS = 8  # A node has this many GPUs.


def parallel_limits(plan: Plan, arch: Architecture, expert_flag: str) -> Iterator[str]:
    """Yield remarks for the user if the model can't be split over all the GPUs of a node.

    `expert_flag` is the server's option that gives each rank whole experts, which lifts the
    experts' limit.
    """
    dense_limit = MOST_RANKS
    experts_limit = MOST_RANKS
    for block, linear in arch.linears():
        weight_format = plan.layer(block, linear).weight
        if weight_format is None or weight_format.group_size is None:
            continue
        if linear.role == DOWN:
            limit = most_ranks(linear.shape[-1], weight_format.group_size)
            experts_limit = min(experts_limit, limit)
        elif not linear.experts:
            dense_limit = min(dense_limit, _dense_layer_limit(linear, weight_format, arch))

    if dense_limit < MOST_RANKS:
        yield f"tensor parallelism of at most {dense_limit}, so that each rank has whole scales"
    if experts_limit < dense_limit:
        yield f"add {expert_flag} for tensor parallelism over {experts_limit}"


def most_ranks(width: int, unit: int) -> int:
    """Return the most ranks (1, 2, 4 or 8) that split `width` into equal multiples of `unit`.

    The answer is 0 if `width` itself is no multiple of `unit`.
    """
    fitting = [ranks for ranks in (1, 2, 4, MOST_RANKS) if width % (ranks * unit) == 0]
    return max(fitting, default=0)


def _dense_layer_limit(linear: Linear, weight_format: WeightFormat, arch: Architecture) -> int:
    """Return the most ranks that can share a dense layer without splitting a scale's group."""
    group_size = weight_format.group_size
    assert group_size is not None
    rows, columns = linear.shape

    # A layer that adds to the hidden states is split along its inputs. Those that feed it are
    # split along outputs of the same width, so they set no limit of their own.
    if rows == arch.hidden_size:
        return most_ranks(columns, group_size)
    # Keys and values are narrower. They are split by heads, and a rank has at least one.
    if weight_format.per == "block" and linear.role in ("k", "v") and arch.head_dim % group_size:
        return max(1, most_ranks(rows, group_size))
    return MOST_RANKS
