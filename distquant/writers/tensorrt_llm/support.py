"""What TensorRT-LLM's engine backend would fail to build, or would build into another model."""

from collections.abc import Iterator

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.formats import FP8_DYNAMIC, INT8, INT8_STATIC, W4, W8, LayerFormat
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.writers.common import check_scheme
from distquant.writers.tensorrt_llm.float_layers import spares_any
from distquant.writers.tensorrt_llm.model_config import (
    FAMILY_KEYS,
    attention_windows,
    family_keys,
    has_parallel_blocks,
    sliding_period,
)
from distquant.writers.tensorrt_llm.names import ALGORITHMS, ROW_MODULES, linears
from distquant.writers.tensorrt_llm.rope import lacking_rope

_ACTIVATIONS = ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_NO_STAGES = ("gptj", "phi3", "opt", "bloom")
# Family -> the settings that its class in TensorRT-LLM fixes, and their values there.
_FIXED: dict[str, dict[str, object]] = {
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
_LATER = "For NVFP4 and block FP8, which its PyTorch backend runs, export to modelopt."


def check_support(plan: Plan, source: Source, layout: LayoutOptions) -> None:
    check_scheme("tensorrt-llm", plan, ALGORITHMS, _LATER)
    if lacking := next(_lacking(source), None):
        raise UserError(
            f"TensorRT-LLM's engines have no {lacking}. Use the hf target, or modelopt."
        )
    _check_tp(source.arch, layout.tp)
    _check_pp(source, layout.pp)
    _check_groups(plan, source.arch, layout.tp)
    problems = {
        scheme: _scheme_problem(scheme, source, layout.tp)
        or _sparing_problem(scheme, plan, source, layout.tp)
        for scheme in ALGORITHMS
    }
    if problem := problems[plan.attention.scheme]:
        others = ", ".join(SCHEME_NAMES[scheme] for scheme, found in problems.items() if not found)
        raise UserError(f"TensorRT-LLM's `{plan.recipe}` {problem}. Use one of {others}.")


def _lacking(source: Source) -> Iterator[str]:
    """The model's properties that its family's class in TensorRT-LLM has no setting for."""
    arch, config, kind = source.arch, source.config, source.arch.model_type
    if kind not in FAMILY_KEYS:
        yield f"`{kind}` that distquant can write"
    for key, fixed in _FIXED.get(kind, {}).items():
        if (getattr(config, key) or False) != fixed:
            yield f"`{kind}` with `{key}` {getattr(config, key)}, only {fixed}"
    yield from lacking_rope(source)
    activation = family_keys(source)["hidden_act"]
    if activation not in (*_ACTIVATIONS, "swiglu"):
        yield f"activation `{activation}`"
    if kind == "gptj" and arch.intermediate_size != 4 * arch.hidden_size:
        yield "GPT-J with an `n_inner` other than 4 times its width"
    if kind == "falcon" and config.new_decoder_architecture and not config.parallel_attn:
        yield "`new_decoder_architecture` without `parallel_attn`"
    if kind == "phi3" and arch.heads * arch.head_dim != arch.hidden_size:
        yield "Phi-3 with a `head_dim` other than its width over its heads"
    if kind == "gemma3_text" and sliding_period(source) is None:
        yield "`layer_types` but those in which every Nth layer has full attention"
    if arch.family.router and not all(layout.experts for layout in arch.layouts):
        yield "dense blocks among blocks of experts that distquant can write"
    if arch.experts == 1:
        yield "mixture of one expert"


def _check_tp(arch: Architecture, tp: int) -> None:
    valid = [
        n
        for n in range(1, arch.heads + 1)
        if arch.heads % n == 0
        and arch.intermediate_size % n == 0
        and max(arch.kv_heads, n) % min(arch.kv_heads, n) == 0
    ]
    if tp not in valid:
        raise UserError(
            f"--tp {tp} can't share out {arch.heads} heads, {arch.kv_heads} KV heads and a "
            f"feed-forward width of {arch.intermediate_size}. Use one of "
            f"{', '.join(map(str, valid))}."
        )


def _check_pp(source: Source, pp: int) -> None:
    blocks, kind = source.arch.blocks, source.arch.model_type
    if pp > 1 and kind in _NO_STAGES:
        raise UserError(
            f"TensorRT-LLM's `{kind}` has no pipeline stages. Use --tp in place of --pp."
        )
    if pp > 1 and len(attention_windows(source)) > 1:
        raise UserError(
            "Only some of this model's layers have a sliding window, which distquant can't state "
            "for pipeline stages. Use --tp in place of --pp."
        )
    if blocks % pp:
        valid = ", ".join(str(n) for n in range(1, blocks + 1) if blocks % n == 0)
        raise UserError(f"--pp {pp} doesn't divide {blocks} blocks. Use one of {valid}.")


def _scheme_problem(scheme: LayerFormat, source: Source, tp: int) -> str | None:
    arch = source.arch
    if arch.experts and scheme in (FP8_DYNAMIC, INT8, INT8_STATIC):
        return "has no kernel for experts"
    if ALGORITHMS[scheme].own_attention and (problem := _per_token_problem(source)):
        return problem
    if scheme == FP8_DYNAMIC and arch.model_type == "qwen2":
        return "has an attention module that its Qwen can't call"
    multiple = _WEIGHT_ONLY_MULTIPLE * tp
    if scheme in (W8, W4) and (odd := _odd_width(arch, tp, multiple)):
        return f"needs widths that are multiples of {multiple} at --tp {tp}, and one is {odd}"
    return None


def _per_token_problem(source: Source) -> str | None:
    """These algorithms simplify attention, and make every norm of a block put out codes."""
    norms = source.arch.family.norms
    if "q_norm" in norms:
        return "would drop this model's norms of queries and keys"
    if "attn_out_norm" in norms:
        return "would round the norms that feed this model's residual stream"
    if source.arch.model_type == "opt":
        return "has norms whose output its OPT doesn't accept"
    positions = family_keys(source)["position_embedding_type"]
    lacking = {"alibi_with_scale": "Falcon's scaled ALiBi", "long_rope": "rope scaling `longrope`"}
    return f"lacks {lacking[positions]}" if positions in lacking else None


def _odd_width(arch: Architecture, tp: int, multiple: int) -> int | None:
    """Weight-only layers pad such a width, and then expect padded tensors."""
    queries, keys = arch.heads * arch.head_dim, max(arch.kv_heads, tp) * arch.head_dim
    widths = (arch.hidden_size, arch.intermediate_size, queries, queries + 2 * keys)
    return next((width for width in widths if width % multiple), None)


def _check_groups(plan: Plan, arch: Architecture, tp: int) -> None:
    size = plan.attention.weight and plan.attention.weight.group_size
    fitting = [n for n in _GROUP_SIZES if not _odd_width(arch, tp, n * tp)]
    if size and fitting and size not in fitting:  # if none fits, the recipe is refused
        raise UserError(
            "TensorRT-LLM's `w4` takes groups of 64 or 128, and widths that are multiples of the "
            f"group size times --tp. Use --group-size {' or '.join(map(str, fitting))}."
        )


def _sparing_problem(scheme: LayerFormat, plan: Plan, source: Source, tp: int) -> str | None:
    if plan.float_layers and ALGORITHMS[scheme].own_attention:
        return "converts whole modules with their norms, so it can't follow --keep-float"
    if scheme != W4 or tp == 1 or has_parallel_blocks(source):
        return None
    # The W4 loader clears these biases on all ranks but one, and a float layer needs them on each.
    for linear in (linears(source.arch)[module][0] for module in ROW_MODULES):
        biased = f"{linear.module}.bias" in source.block_names(0)
        if biased and spares_any(plan, source.arch, linear.role):
            return f"would lose the bias of a float `{linear.role}` layer, unless --tp is 1"
    return None
