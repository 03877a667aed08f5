"""What vLLM, SGLang and TensorRT-LLM make of a model, whatever its folder's labels. vLLM's part is
tested, and the others were read in their loaders' source. A server that would run another model
gets no command. `consumers.py` turns these findings into the table that commands print."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from distquant.model.source import Source
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.plan import Plan
from distquant.writers import writer_for
from distquant.writers.hf_classes import model_class
from distquant.writers.parallelism import parallel_limits

_TENSORRT_FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma3_text",
    "phi3",
)
# Traced families whose exports vLLM has loaded in the tests. For its sake, the first few may hold
# their experts apart, though transformers doesn't read that.
EXPERTS_APART_IN_VLLM = ("gemma4", "gemma4_text", "llama4", "llama4_text", "qwen3_vl_moe")
TRACED_IN_VLLM = (
    *EXPERTS_APART_IN_VLLM,
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen2_moe", "deepseek_v3", "deepseek_v32"),
    *("deepseek_v4", "kimi_k25", "glm4_moe", "glm_moe_dsa", "minimax_m2", "nemotron_h", "gpt_oss"),
    *("granite", "olmo2", "cohere2", "smollm3", "gpt_neox", "qwen3_vl", "mistral3"),
)
UNCHECKED = "its loader has not been checked against this family"
_SGLANG_LACKS = {"falcon": "Falcon", "bloom": "BLOOM"}
_SGLANG_DROPS_KV_SCALES = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "opt")
NO_CACHE = "leave out --kv-cache"
ENGINE = "for the trtllm-build of releases up to 1.2, export to tensorrt-llm"
_ROUNDS_AGAIN = "DeepGEMM rounds weights again unless their scales are powers of two"
# Family -> the settings that a server's own model code fixes. It refuses or ignores other values.
_Fixed = dict[str, dict[str, object]]
_SILU: dict[str, object] = {"hidden_act": "silu"}
_GPT2: dict[str, object] = {
    "scale_attn_by_inverse_layer_idx": False,
    "reorder_and_upcast_attn": False,
    "scale_attn_weights": True,
}
_VLLM_FIXES: _Fixed = dict.fromkeys(("mistral", "mixtral", "qwen3", "qwen3_moe"), _SILU) | {
    "gpt2": _GPT2,
    "falcon": {"activation": "gelu"},
    "gemma2": {"hidden_activation": "gelu_pytorch_tanh"},
}
_TENSORRT_FIXES: _Fixed = dict.fromkeys(set(_TENSORRT_FAMILIES) - {"gemma3_text"}, _SILU)
_SGLANG_FIXES: _Fixed = _VLLM_FIXES | _TENSORRT_FIXES
_SGLANG_FIXES["gpt2"] = _GPT2 | {"activation_function": "gelu_new"}


@dataclass(frozen=True)
class Obstacle:
    """Why a server can't be used. A plain string is a remark on one that runs the same model."""

    reason: str


@dataclass(frozen=True)
class Option:
    """A setting without which the server would fail. Its command gets it."""

    name: str
    value: str


@dataclass(frozen=True)
class Unchecked:
    """The server gets a command, but nobody has run or read its loader for such a model."""

    remark: str


Findings = Iterator[Obstacle | Option | Unchecked | str]
Servers = dict[str, Callable[[Plan, Source], Findings]]  # a target's checks, by the server's name


def servers_of(target: str) -> Servers:
    """Empty for a target that no server loads as it is, and for a trial that has no target."""
    return writer_for(target).servers if target else {}


def schemes_of(plan: Plan, source: Source) -> tuple[set[LayerFormat], set[LayerFormat]]:
    """Those of all quantized layers; and those of the experts, with float."""
    layers = {(plan.layer(i, linear), bool(linear.experts)) for i, linear in source.arch.linears()}
    quantized = {fmt.scheme for fmt, _ in layers} - {FLOAT}
    return quantized, {fmt.scheme for fmt, is_experts in layers if is_experts}


def in_vllm(plan: Plan, source: Source) -> Findings:
    family = source.arch.model_type
    if not source.generates:
        yield Unchecked(_unchecked_class(source))
    elif source.arch.family.added and family not in TRACED_IN_VLLM:
        yield Unchecked(UNCHECKED)
    if _is_mislabelled(source):  # it would serve embeddings
        yield Option("runner", "generate")
    yield from _fixed_settings(source, _VLLM_FIXES)
    if family in ("deepseek_v3", "deepseek_v32", "kimi_k25", "glm_moe_dsa") and source.tied:
        yield Obstacle("DO NOT USE: it would leave this model's tied head unset")
    if family == "deepseek_v4" and plan.attention.weight:
        yield Obstacle("takes this family quantized only in its published block FP8")
    if family == "falcon" and source.arch.intermediate_size != 4 * source.arch.hidden_size:
        yield Obstacle("has no Falcon with an `ffn_hidden_size` other than 4 times its width")
    if family == "qwen3" and len(set(source.config.layer_types)) > 1:
        yield Obstacle("would ignore a sliding window that only some of a Qwen3's layers have")
    if not (source.arch.found or _has_windows(source)) and _short_window(source):
        yield Obstacle("would apply a `sliding_window` that this family lacks; remove that key")
    if family in ("gemma2", "bloom") and not source.tied:
        yield Obstacle("fails to load this family with a head of its own")
    yield from parallel_limits(plan, source.arch, "--enable-expert-parallel")
    if _has_other_block_scales(plan, source):
        yield _ROUNDS_AGAIN


def in_sglang(plan: Plan, source: Source) -> Findings:
    family = source.arch.model_type
    if source.arch.family.added:
        yield Obstacle(UNCHECKED)
    yield from _only_generators(source)
    if family in _SGLANG_LACKS:
        yield Obstacle(f"has no {_SGLANG_LACKS[family]} of its own")
    yield from _fixed_settings(source, _SGLANG_FIXES)
    yield from _dense_blocks(source)
    if family.startswith(("gemma", "gpt2")) and not source.tied:
        yield Obstacle("DO NOT USE: it would skip this model's own head, with no error")
    if source.arch.experts and source.tied:
        yield Obstacle("DO NOT USE: it would leave this model's tied head unset, with no error")
    if plan.kv_cache and family == "gemma":
        yield Obstacle(f"fails to load the first Gemma's KV scales; {NO_CACHE}")
    if plan.kv_cache == "int8":
        yield Obstacle(f"would ignore an INT8 KV cache; {NO_CACHE}")
    if plan.kv_cache and family in _SGLANG_DROPS_KV_SCALES:
        yield Obstacle(f"would run this family's KV cache at scale 1; {NO_CACHE}")
    if plan.kv_cache:
        yield "needs release 1.0.1 or later, for the KV scales"
    if family not in ("gemma2", "gemma3_text"):
        yield from _ignored_window(source)
    yield from parallel_limits(plan, source.arch, "--ep-size")
    if _has_other_block_scales(plan, source):
        yield f"on Blackwell, {_ROUNDS_AGAIN}"


def in_tensorrt(plan: Plan, source: Source) -> Findings:
    family = source.arch.model_type
    if not source.arch.found and family not in _TENSORRT_FAMILIES:
        yield Obstacle(f"its PyTorch backend lacks this family; {ENGINE}")
    yield from _only_generators(source)
    yield from _fixed_settings(source, _TENSORRT_FIXES)
    yield from _dense_blocks(source)
    if family == "phi3" and plan.attention.weight:
        yield Obstacle(f"some releases would drop the scales of Phi-3's fused layers; {ENGINE}")
    if not source.arch.found and family not in ("mistral", "mixtral", "gemma3_text"):
        yield from _ignored_window(source)
    if source.dtype_name == "float32":
        yield "wants a 16-bit --dtype"


def _has_other_block_scales(plan: Plan, source: Source) -> bool:
    """Whether some block FP8 may have scales that aren't powers of two, as published ones do."""
    for index, linear in source.arch.linears():
        fmt = plan.layer(index, linear).weight
        if fmt and fmt.per == "block" and (fmt.scale == "float" or plan.keeps_codes(index, linear)):
            return True
    return False


def _only_generators(source: Source) -> Findings:
    if not source.generates or _is_mislabelled(source):
        yield Obstacle(_unchecked_class(source))


def _is_mislabelled(source: Source) -> bool:
    """Whether a text generator's config names the bare model. Servers go by that name."""
    bare = MODEL_MAPPING_NAMES.get(source.config_json["model_type"])
    return source.generates and source.class_name == bare != model_class(source)


def _unchecked_class(source: Source) -> str:
    return f"its loader has not been checked against a {source.class_name}"


def _fixed_settings(source: Source, fixes: _Fixed) -> Findings:
    for key, fixed in fixes.get(source.arch.model_type, {}).items():
        if (value := getattr(source.config, key)) != fixed:
            yield Obstacle(f"has this family only with `{key}` {fixed}, and not {value}")


def _dense_blocks(source: Source) -> Findings:
    if source.arch.family.router and not all(layout.experts for layout in source.arch.layouts):
        yield Obstacle("gives every block experts, and some of this model's are dense")


def _has_windows(source: Source) -> bool:
    """A config of any other family may still hold the key, which its attention never reads."""
    return hasattr(type(source.config), "sliding_window")


def _short_window(source: Source) -> int | None:
    """The config's window, if a token can slide out of it in any layer."""
    window = getattr(source.config, "sliding_window", None)
    kinds = getattr(source.config, "layer_types", None) or ["sliding_attention"]
    slides = window and window < source.arch.max_positions and "sliding_attention" in kinds
    return window if slides else None


def _ignored_window(source: Source) -> Findings:
    if _has_windows(source) and (window := _short_window(source)):
        yield Obstacle(f"would ignore the sliding window, and differ past {window} tokens")
