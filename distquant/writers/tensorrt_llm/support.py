"""What TensorRT-LLM's engine backend would fail to build, or would build into another model."""

from collections.abc import Iterator

from distquant.config import Layout
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.tensorrt_llm.model_config import (
    FAMILY_KEYS,
    attention_windows,
    family_keys,
    has_parallel_blocks,
)
from distquant.writers.tensorrt_llm.names import ALGORITHMS, ROW_ROLES

_ACTIVATIONS = ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# Kind of rope scaling -> the settings that TensorRT-LLM reads as transformers does.
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow"),
}
_ROPE_BASICS = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "truncate": True}
_FIXED_EPSILON = 1e-5
_WEIGHT_ONLY_MULTIPLE = 64
_GROUP_SIZES = (64, 128)


def check_support(plan: Plan, source: Source, layout: Layout) -> None:
    if plan.recipe not in ALGORITHMS:
        raise UserError(
            f"The tensorrt-llm target has no `{plan.recipe}`. Use one of {', '.join(ALGORITHMS)}."
        )
    if lacking := next(_lacking(source), None):
        raise UserError(f"TensorRT-LLM's engines have no {lacking}. Use the hf target.")
    _check_tp(source.arch, layout.tp)
    _check_pp(source, layout.pp)
    _check_groups(plan, source.arch, layout.tp)
    problems = {
        name: _recipe_problem(name, source, layout.tp)
        or _sparing_problem(name, plan.float_layers, source, layout.tp)
        for name in ALGORITHMS
    }
    if problem := problems[plan.recipe]:
        others = ", ".join(name for name, found in problems.items() if not found)
        raise UserError(f"TensorRT-LLM's `{plan.recipe}` {problem}. Use one of {others}.")


def _lacking(source: Source) -> Iterator[str]:
    """The model's properties that its family's class in TensorRT-LLM has no setting for."""
    arch, config, kind = source.arch, source.config, source.arch.model_type
    if kind not in FAMILY_KEYS:
        yield f"`{kind}` that distquant can write"
    keys = family_keys(source)
    if keys["hidden_act"] not in _ACTIVATIONS:
        yield f"activation `{keys['hidden_act']}`"
    yield from _lacking_rope(source)
    if kind == "qwen3" and keys["attn_bias"]:
        yield "bias on the attention output of Qwen3"
    if kind == "gpt2" and config.scale_attn_by_inverse_layer_idx:
        yield "`scale_attn_by_inverse_layer_idx`"
    if kind == "gpt2" and not config.scale_attn_weights:
        yield "GPT-2 without `scale_attn_weights`"
    if kind == "gptj" and arch.ffn_width != 4 * arch.width:
        yield "GPT-J with an `n_inner` other than 4 times its width"
    if kind in ("gptj", "falcon") and keys["norm_epsilon"] != _FIXED_EPSILON:
        yield f"`layer_norm_epsilon` but {_FIXED_EPSILON} in the final norm of `{kind}`"
    if kind == "falcon" and config.new_decoder_architecture and not config.parallel_attn:
        yield "`new_decoder_architecture` without `parallel_attn`"


def _lacking_rope(source: Source) -> Iterator[str]:
    if source.arch.model_type in ("gpt2", "gptj"):
        return
    rope = source.config.rope_parameters
    kind = rope["rope_type"]
    if kind not in _ROPE_SETTINGS or (kind != "default" and source.arch.model_type == "falcon"):
        yield f"rope scaling `{kind}` for `{source.arch.model_type}`"
    for key, value in rope.items():
        known = key in (*_ROPE_BASICS, *_ROPE_SETTINGS[kind])
        if not known and value not in (None, _ROPE_DEFAULTS.get(key)):
            yield f"rope setting `{key}`"


def _check_tp(arch: Architecture, tp: int) -> None:
    valid = [
        n
        for n in range(1, arch.heads + 1)
        if arch.heads % n == 0
        and arch.ffn_width % n == 0
        and max(arch.kv_heads, n) % min(arch.kv_heads, n) == 0
    ]
    if tp not in valid:
        raise UserError(
            f"--tp {tp} can't share out {arch.heads} heads, {arch.kv_heads} KV heads and a "
            f"feed-forward width of {arch.ffn_width}. Use one of {', '.join(map(str, valid))}."
        )


def _check_pp(source: Source, pp: int) -> None:
    blocks = source.arch.blocks
    if pp > 1 and source.arch.model_type == "gptj":
        raise UserError("TensorRT-LLM's GPT-J has no pipeline stages. Use --tp in place of --pp.")
    if pp > 1 and len(attention_windows(source)) > 1:
        raise UserError(
            "Only some of this model's layers have a sliding window, which distquant can't state "
            "for pipeline stages. Use --tp in place of --pp."
        )
    if blocks % pp:
        valid = ", ".join(str(n) for n in range(1, blocks + 1) if blocks % n == 0)
        raise UserError(f"--pp {pp} doesn't divide {blocks} blocks. Use one of {valid}.")


def _recipe_problem(recipe: str, source: Source, tp: int) -> str | None:
    arch = source.arch
    if ALGORITHMS[recipe].own_attention and "q_norm" in arch.family.norms:
        return "would drop this model's norms of queries and keys"
    if ALGORITHMS[recipe].own_attention and getattr(source.config, "alibi", False):
        return "lacks Falcon's scaled ALiBi"
    if recipe == "fp8-dynamic" and arch.model_type == "qwen2":
        return "has an attention module that its Qwen can't call"
    multiple = _WEIGHT_ONLY_MULTIPLE * tp
    if recipe in ("w8", "w4") and (odd := _odd_width(arch, tp, multiple)):
        return f"needs widths that are multiples of {multiple} at --tp {tp}, and one is {odd}"
    return None


def _odd_width(arch: Architecture, tp: int, multiple: int) -> int | None:
    """Weight-only layers pad such a width, and then expect padded tensors."""
    queries, keys = arch.heads * arch.head_size, max(arch.kv_heads, tp) * arch.head_size
    widths = (arch.width, arch.ffn_width, queries, queries + 2 * keys)
    return next((width for width in widths if width % multiple), None)


def _check_groups(plan: Plan, arch: Architecture, tp: int) -> None:
    size = plan.attention.weight and plan.attention.weight.group_size
    fitting = [n for n in _GROUP_SIZES if not _odd_width(arch, tp, n * tp)]
    if size and fitting and size not in fitting:  # if none fits, the recipe is refused
        raise UserError(
            "TensorRT-LLM's `w4` takes groups of 64 or 128, and widths that are multiples of the "
            f"group size times --tp. Use --group-size {' or '.join(map(str, fitting))}."
        )


def _sparing_problem(recipe: str, layers: tuple[str, ...], source: Source, tp: int) -> str | None:
    if layers and ALGORITHMS[recipe].own_attention:
        return "converts whole modules with their norms, so it can't follow --keep-float"
    if recipe != "w4" or tp == 1 or has_parallel_blocks(source):
        return None
    # Its loader clears these biases on all ranks but one, and a float layer needs them on each.
    for role in ROW_ROLES:
        biased = f"{source.arch.family.module_of(role)}.bias" in source.block_names(0)
        if biased and any(layer.endswith(f".{role}") for layer in layers):
            return f"would lose the bias of a float `{role}` layer, unless --tp is 1"
    return None
