"""What the graph and its runtime can express, and the formats that they really compute in."""

from dataclasses import replace
from math import gcd, isqrt

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.formats import (
    FLOAT,
    INT8,
    INT8_ROWS,
    W4,
    W8,
    InputFormat,
    LayerFormat,
    WeightFormat,
)
from distquant.quant.plan import Plan
from distquant.writers.bits import with_bits
from distquant.writers.common import check_scheme, refuse_kv_cache
from distquant.writers.mediapipe.traits import FAMILIES, activation_of, rope_settings

DEFAULT_CONTEXT = 2048
GROUP_STEP = 32  # XNNPACK's 4-bit kernels take only groups that are multiples of this

_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
# `dynamic` changes its frequencies only past the model's last position, which is out of reach.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def context_length(source: Source, layout: LayoutOptions) -> int:
    return layout.context_length or min(DEFAULT_CONTEXT, _longest_context(source))


def _longest_context(source: Source) -> int:
    """Past its original length, LongRoPE gives every position other frequencies, which would
    make the cached keys wrong."""
    longropes = (rope for rope in rope_settings(source) if rope["rope_type"] == "longrope")
    lengths = (int(rope["original_max_position_embeddings"]) for rope in longropes)
    return min([source.arch.max_positions, *lengths])


def check_model(source: Source, layout: LayoutOptions) -> None:
    arch = source.arch
    if arch.model_type not in FAMILIES:
        other = " For Falcon-RW, use mediapipe-bins." if arch.model_type == "falcon" else ""
        raise UserError(
            f"The mediapipe target has no graph for `{arch.model_type}`. Use a model of one of "
            f"these families: {', '.join(FAMILIES)}.{other}"
        )
    if (activation := activation_of(source)) not in _ACTIVATIONS:
        raise UserError(
            f"The mediapipe graph's activation is SiLU or GELU's tanh form, and this model's is "
            f"{activation}. Use the hf target."
        )
    for rope in rope_settings(source):
        if rope["rope_type"] not in _ROPE_TYPES:
            raise UserError(
                f"The mediapipe graph can't express the rope scaling `{rope['rope_type']}`, only "
                f"{', '.join(_ROPE_TYPES)}. Use the hf target."
            )
    _check_context(source, context_length(source, layout))


def _check_context(source: Source, context: int) -> None:
    if context > (longest := _longest_context(source)):
        reason = " before LongRoPE changes its frequencies" * (longest < source.arch.max_positions)
        raise UserError(
            f"--context-length {context} is more than this model's {longest} positions{reason}. "
            f"Use {longest} or less."
        )
    if all(context % divisor for divisor in range(2, isqrt(context) + 1)):
        raise UserError(
            f"LiteRT-LM takes a prime context length, such as {context}, for a placeholder and "
            f"rewrites the graph. Use --context-length {context - 1}."
        )


def runtime_plan(plan: Plan, arch: Architecture, layout: LayoutOptions) -> Plan:
    check_scheme("mediapipe", plan, (INT8, W8, W4, FLOAT))
    refuse_kv_cache("mediapipe", plan)
    own, scheme = plan.attention.weight, plan.attention.scheme
    int4 = own if own and scheme == W4 else WeightFormat("int4", "group", GROUP_STEP)
    table = INT8_ROWS if own else None
    plan = with_bits(replace(plan, embedding=table, head=LayerFormat(table)), layout, int4)
    if int4 in (plan.attention.weight, plan.feed_forward.weight, plan.embedding):
        _check_groups(int4, arch)

    def computed(fmt: LayerFormat) -> LayerFormat:
        """The runtime's integer kernels round their input, and 4 bits have no other kernel."""
        integer = scheme in (INT8, W4) or fmt.weight == int4
        return replace(fmt, input=InputFormat("int8", "token") if integer else None)

    return plan.with_formats(computed)


def _check_groups(int4: WeightFormat, arch: Architecture) -> None:
    rule = f"LiteRT's 4-bit kernels take groups of a multiple of {GROUP_STEP} weights"
    if gcd(arch.hidden_size, arch.intermediate_size, arch.heads * arch.head_dim) % GROUP_STEP:
        raise UserError(f"{rule}, and that doesn't divide this model's widths. Use 8 bits.")
    if int4.group_size and int4.group_size % GROUP_STEP:
        raise UserError(f"{rule}, not {int4.group_size}. Use --group-size {GROUP_STEP}.")
