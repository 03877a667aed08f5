"""What TensorRT-LLM's engine backend would fail to build, or would build into another model."""

from collections.abc import Iterator

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.formats import FP8_DYNAMIC, INT8, INT8_STATIC, W4, W8, LayerFormat
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.writers.common import check_scheme
from distquant.writers.tensorrt_llm.float_layers import keeps_any_in_float
from distquant.writers.tensorrt_llm.model_config import (
    FAMILY_KEYS,
    attention_windows,
    family_keys,
    has_parallel_blocks,
    sliding_period,
)
from distquant.writers.tensorrt_llm.names import ALGORITHMS, ROW_PARALLEL, linear_modules
from distquant.writers.tensorrt_llm.rope import unsupported_rope_features

_ACTIVATIONS = ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_FAMILIES_WITHOUT_STAGES = ("gptj", "phi3", "opt", "bloom")
# TensorRT-LLM's class for each of these families has these settings built in.
_FIXED_SETTINGS: dict[str, dict[str, object]] = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "scale_attn_weights": True},
    "gptj": {"layer_norm_epsilon": 1e-5},
    "falcon": {"layer_norm_epsilon": 1e-5},
    "bloom": {"layer_norm_epsilon": 1e-5, "apply_residual_connection_post_layernorm": False},
    "opt": {
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "_remove_final_layer_norm": False,
    },
    "qwen3": {"attention_bias": False},
    "qwen3_moe": {"attention_bias": False, "hidden_act": "silu"},
    "mixtral": {"hidden_act": "silu"},
    "phi3": {"hidden_act": "silu"},
    "gemma3_text": {"use_bidirectional_attention": False},
}
_WEIGHT_ONLY_MULTIPLE = 64
_GROUP_SIZES = (64, 128)
_MODELOPT_ADVICE = "For NVFP4 and block FP8, which its PyTorch backend runs, export to modelopt."


def check_support(plan: Plan, source: Source, layout: LayoutOptions) -> None:
    """Refuse a model, split or recipe that TensorRT-LLM can't build, and say what would work."""
    check_scheme("tensorrt-llm", plan, ALGORITHMS, _MODELOPT_ADVICE)
    feature = next(_unsupported_features(source), None)
    if feature:
        raise UserError(
            f"TensorRT-LLM's engines have no {feature}. Use the hf target, or modelopt."
        )
    _check_tp(source.arch, layout.tp)
    _check_pp(source, layout.pp)
    _check_group_size(plan, source.arch, layout.tp)

    problems = {
        scheme: _scheme_problem(scheme, source, layout.tp)
        or _keep_float_problem(scheme, plan, source, layout.tp)
        for scheme in ALGORITHMS
    }
    # `writers/request.py` refuses a mix of recipes for this target, so all layers have one scheme.
    problem = problems[plan.attention.scheme]
    if problem:
        usable = ", ".join(SCHEME_NAMES[scheme] for scheme in ALGORITHMS if not problems[scheme])
        raise UserError(f"TensorRT-LLM's `{plan.recipe}` {problem}. Use one of {usable}.")


def _unsupported_features(source: Source) -> Iterator[str]:
    """Yield each feature of the model that TensorRT-LLM lacks, as a phrase to follow "has no"."""
    arch = source.arch
    config = source.config
    family = arch.model_type
    if family not in FAMILY_KEYS:
        yield f"`{family}` that distquant can write"
        return

    for key, fixed_value in _FIXED_SETTINGS.get(family, {}).items():
        value = getattr(config, key)
        if (value or False) != fixed_value:  # A config may hold None for false.
            yield f"`{family}` with `{key}` {value}, only {fixed_value}"
    yield from unsupported_rope_features(source)
    activation = family_keys(source)["hidden_act"]
    if activation not in (*_ACTIVATIONS, "swiglu"):
        yield f"activation `{activation}`"

    if family == "gptj" and arch.intermediate_size != 4 * arch.hidden_size:
        yield "GPT-J with an `n_inner` other than 4 times its width"
    if family == "falcon" and config.new_decoder_architecture and not config.parallel_attn:
        yield "`new_decoder_architecture` without `parallel_attn`"
    if family == "phi3" and arch.heads * arch.head_dim != arch.hidden_size:
        yield "Phi-3 with a `head_dim` other than its width over its heads"
    if family == "gemma3_text" and sliding_period(source) is None:
        yield "`layer_types` but those in which every Nth layer has full attention"
    if arch.family.router and not all(layout.experts for layout in arch.layouts):
        yield "dense blocks among blocks of experts that distquant can write"
    if arch.experts == 1:
        yield "mixture of one expert"


def _check_tp(arch: Architecture, tp: int) -> None:
    """Refuse a number of tensor-parallel ranks that can't split the model's layers evenly."""

    def splits_evenly(ranks: int) -> bool:
        # With more ranks than KV heads, each head is repeated on several ranks.
        fits_kv_heads = arch.kv_heads % ranks == 0 or ranks % arch.kv_heads == 0
        return fits_kv_heads and arch.heads % ranks == 0 and arch.intermediate_size % ranks == 0

    valid = [ranks for ranks in range(1, arch.heads + 1) if splits_evenly(ranks)]
    if tp not in valid:
        raise UserError(
            f"--tp {tp} can't share out {arch.heads} heads, {arch.kv_heads} KV heads and a "
            f"feed-forward width of {arch.intermediate_size}. Use one of "
            f"{', '.join(map(str, valid))}."
        )


def _check_pp(source: Source, pp: int) -> None:
    """Refuse a number of pipeline stages that the model can't be divided into."""
    family = source.arch.model_type
    if pp > 1 and family in _FAMILIES_WITHOUT_STAGES:
        raise UserError(
            f"TensorRT-LLM's `{family}` has no pipeline stages. Use --tp in place of --pp."
        )
    if pp > 1 and len(attention_windows(source)) > 1:
        raise UserError(
            "Only some of this model's layers have a sliding window, which distquant can't state "
            "for pipeline stages. Use --tp in place of --pp."
        )
    blocks = source.arch.blocks
    if blocks % pp:
        valid = ", ".join(str(stages) for stages in range(1, blocks + 1) if blocks % stages == 0)
        raise UserError(f"--pp {pp} doesn't divide {blocks} blocks. Use one of {valid}.")


def _check_group_size(plan: Plan, arch: Architecture, tp: int) -> None:
    """Refuse a `w4` group size that TensorRT-LLM can't take, if another size would work."""
    weight_format = plan.attention.weight
    if weight_format is None or weight_format.group_size is None:
        return
    fitting = [size for size in _GROUP_SIZES if not _indivisible_width(arch, tp, size * tp)]
    # If no size fits, `_scheme_problem` refuses the recipe itself.
    if fitting and weight_format.group_size not in fitting:
        raise UserError(
            "TensorRT-LLM's `w4` takes groups of 64 or 128, and widths that are multiples of the "
            f"group size times --tp. Use --group-size {' or '.join(map(str, fitting))}."
        )


def _scheme_problem(scheme: LayerFormat, source: Source, tp: int) -> str | None:
    """Return why TensorRT-LLM can't run this model in a scheme, or None if it can."""
    arch = source.arch
    if arch.experts and scheme in (FP8_DYNAMIC, INT8, INT8_STATIC):
        return "has no kernel for experts"
    if ALGORITHMS[scheme].replaces_attention:
        problem = _per_token_problem(source)
        if problem:
            return problem
    if scheme == FP8_DYNAMIC and arch.model_type == "qwen2":
        return "has an attention module that its Qwen can't call"
    if scheme in (W8, W4):
        multiple = _WEIGHT_ONLY_MULTIPLE * tp
        width = _indivisible_width(arch, tp, multiple)
        if width:
            return f"needs widths that are multiples of {multiple} at --tp {tp}, and one is {width}"
    return None


def _per_token_problem(source: Source) -> str | None:
    """Return why the algorithms with per-token scales can't run this model, or None if they can.

    Those algorithms simplify attention, and make every norm of a block put out quantized codes.
    """
    norms = source.arch.family.norms
    if "q_norm" in norms:
        return "would drop this model's norms of queries and keys"
    if "attn_out_norm" in norms:
        return "would round the norms that feed this model's residual stream"
    if source.arch.model_type == "opt":
        return "has norms whose output its OPT doesn't accept"

    positions = family_keys(source)["position_embedding_type"]
    if positions == "alibi_with_scale":
        return "lacks Falcon's scaled ALiBi"
    if positions == "long_rope":
        return "lacks rope scaling `longrope`"
    return None


def _indivisible_width(arch: Architecture, tp: int, multiple: int) -> int | None:
    """Return the first of the layers' widths that `multiple` doesn't divide, if there is one.

    TensorRT-LLM's weight-only layers pad such a width, and then expect padded tensors.
    """
    query_width = arch.heads * arch.head_dim
    key_width = max(arch.kv_heads, tp) * arch.head_dim
    fused_qkv_width = query_width + 2 * key_width
    for width in (arch.hidden_size, arch.intermediate_size, query_width, fused_qkv_width):
        if width % multiple:
            return width
    return None


def _keep_float_problem(scheme: LayerFormat, plan: Plan, source: Source, tp: int) -> str | None:
    """Return why a scheme can't keep the plan's float layers in float, or None if it can."""
    if plan.float_layers and ALGORITHMS[scheme].replaces_attention:
        return "converts whole modules with their norms, so it can't follow --keep-float"
    if scheme != W4 or tp == 1 or has_parallel_blocks(source):
        return None

    # The W4 loader clears these biases on all ranks but one, and a float layer needs them on each.
    modules = linear_modules(source.arch)
    for module in ROW_PARALLEL:
        (linear,) = modules[module]
        has_bias = f"{linear.module}.bias" in source.block_names(0)
        if has_bias and keeps_any_in_float(plan, source.arch, linear.role):
            return f"would lose the bias of a float `{linear.role}` layer, unless --tp is 1"
    return None
