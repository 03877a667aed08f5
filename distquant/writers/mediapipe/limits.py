"""What the graph and its runtime can express, and the formats that they really compute in."""

from dataclasses import replace
from math import isqrt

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
from distquant.writers.mediapipe.traits import FAMILIES, activation_name, rope_settings

DEFAULT_CONTEXT = 2048
GROUP_STEP = 32  # XNNPACK's 4-bit kernels take only groups that are multiples of this.

_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
# `dynamic` changes its frequencies only past the model's last position, which is out of reach.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def context_length(source: Source, layout: LayoutOptions) -> int:
    """Return the number of tokens that the KV cache holds: the user's choice, or the default."""
    return layout.context_length or min(DEFAULT_CONTEXT, _longest_context(source))


def _longest_context(source: Source) -> int:
    """Return the longest context that the graph can give this model.

    Past its original length, LongRoPE gives every position other frequencies, which would make
    the cached keys wrong.
    """
    longest = source.arch.max_positions
    for rope in rope_settings(source):
        if rope["rope_type"] == "longrope":
            longest = min(longest, int(rope["original_max_position_embeddings"]))
    return longest


def check_model(source: Source, layout: LayoutOptions) -> None:
    """Refuse a family, activation, rope scaling or context length that the graph can't express."""
    family = source.arch.model_type
    if family not in FAMILIES:
        falcon_advice = " For Falcon-RW, use mediapipe-bins." if family == "falcon" else ""
        raise UserError(
            f"The mediapipe target has no graph for `{family}`. Use a model of one of these "
            f"families: {', '.join(FAMILIES)}.{falcon_advice}"
        )
    activation = activation_name(source)
    if activation not in _ACTIVATIONS:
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
    """Refuse a context length that is too long for the model, or is a prime number."""
    longest = _longest_context(source)
    if context > longest:
        limit = f"{longest} positions"
        if longest < source.arch.max_positions:
            limit += " before LongRoPE changes its frequencies"
        raise UserError(
            f"--context-length {context} is more than this model's {limit}. Use {longest} or less."
        )
    is_prime = all(context % divisor for divisor in range(2, isqrt(context) + 1))
    if is_prime:
        raise UserError(
            f"LiteRT-LM takes a prime context length, such as {context}, for a placeholder and "
            f"rewrites the graph. Use --context-length {context - 1}."
        )


def runtime_plan(plan: Plan, arch: Architecture, layout: LayoutOptions) -> Plan:
    """Return the plan with the formats that the runtime really computes in, or refuse it.

    A quantized model gets an INT8 embedding and head, and then the `--*-bits` options are applied.
    """
    check_scheme("mediapipe", plan, (INT8, W8, W4, FLOAT))
    refuse_kv_cache("mediapipe", plan)
    scheme = plan.attention.scheme
    recipe_weights = plan.attention.weight

    int4 = WeightFormat("int4", "group", GROUP_STEP)
    if recipe_weights and scheme == W4:
        int4 = recipe_weights
    table_format = INT8_ROWS if recipe_weights else None
    plan = replace(plan, embedding=table_format, head=LayerFormat(table_format))
    plan = with_bits(plan, layout, int4)
    if int4 in (plan.attention.weight, plan.feed_forward.weight, plan.embedding):
        _check_group_size(int4, arch)

    def with_runtime_input(layer_format: LayerFormat) -> LayerFormat:
        # The runtime's integer kernels quantize their input, and 4 bits have no other kernel.
        uses_integer_kernel = scheme in (INT8, W4) or layer_format.weight == int4
        input_format = InputFormat("int8", "token") if uses_integer_kernel else None
        return replace(layer_format, input=input_format)

    return plan.with_formats(with_runtime_input)


def _check_group_size(int4: WeightFormat, arch: Architecture) -> None:
    """Refuse 4-bit weights if the group size or a layer's width is no multiple of `GROUP_STEP`."""
    rule = f"LiteRT's 4-bit kernels take groups of a multiple of {GROUP_STEP} weights"
    input_widths = (arch.hidden_size, arch.intermediate_size, arch.heads * arch.head_dim)
    if any(width % GROUP_STEP for width in input_widths):
        raise UserError(f"{rule}, and that doesn't divide this model's widths. Use 8 bits.")
    if int4.group_size and int4.group_size % GROUP_STEP:
        raise UserError(f"{rule}, not {int4.group_size}. Use --group-size {GROUP_STEP}.")
