"""How far a server's tensor parallelism can cut a quantized model, since no rank may get part of a
scale's group or tile. Read in the loaders of vLLM and SGLang."""

from collections.abc import Iterator

from distquant.model.architecture import Architecture
from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import Plan

MOST_RANKS = 8  # on one node


def parallel_limits(plan: Plan, arch: Architecture, expert_flag: str) -> Iterator[str]:
    """Remarks on a model that can't be cut for a whole node. With `expert_flag`, a server gives
    each rank whole experts."""
    dense = experts = MOST_RANKS
    for index, linear in arch.linears():
        fmt = plan.layer(index, linear).weight
        if fmt is None or fmt.group_size is None:
            continue
        if linear.role == DOWN:
            experts = min(experts, most_ranks(linear.shape[-1], fmt.group_size))
        elif not linear.experts:
            dense = min(dense, _dense_limit(linear, fmt, arch))
    if dense < MOST_RANKS:
        yield f"tensor parallelism of at most {dense}, so that each rank has whole scales"
    if experts < dense:
        yield f"add {expert_flag} for tensor parallelism over {experts}"


def most_ranks(width: int, unit: int) -> int:
    """The most ranks that can each take a multiple of `unit`; 0 if not even one can."""
    counts = (1, 2, 4, MOST_RANKS)
    return max((ranks for ranks in counts if width % (ranks * unit) == 0), default=0)


def _dense_limit(linear: Linear, fmt: WeightFormat, arch: Architecture) -> int:
    assert fmt.group_size is not None
    rows, columns = linear.shape
    # A layer that adds to the hidden states is cut along its inputs. Those that feed it are cut
    # along outputs of the same width, so they set no limit of their own.
    if rows == arch.hidden_size:
        return most_ranks(columns, fmt.group_size)
    # Keys and values are narrower. They are cut by heads, and a rank has at least one.
    if fmt.per == "block" and linear.role in ("k", "v") and arch.head_dim % fmt.group_size:
        return max(1, most_ranks(rows, fmt.group_size))
    return MOST_RANKS
