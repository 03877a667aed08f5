"""Rules for what vLLM, SGLang and TensorRT-LLM make of a model, whatever its folder's labels.

`hf` and `modelopt` add the rules for their own labels to these. The rules for vLLM are tested.
Those for the other servers were read in their loaders' source.
"""

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from distquant.model.source import Source
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.writers import writer_for
from distquant.writers.findings import (
    Findings,
    Gpus,
    Obstacle,
    Option,
    SchemeTable,
    Servers,
    Unchecked,
)
from distquant.writers.hf_classes import model_class
from distquant.writers.parallelism import parallel_limits

# Several rules share these phrases.
UNCHECKED_FAMILY = "has not been checked against this family"
DROP_KV_CACHE = "Leave out --kv-cache"
USE_TRTLLM_BUILD = "For the trtllm-build of releases up to 1.2, export to `tensorrt-llm`"
_ROUNDS_AGAIN = "DeepGEMM rounds weights again unless their scales are powers of two"

# vLLM loads these traced families with a matrix for each expert, though transformers doesn't.
_TESTED_WITH_EXPERTS_APART = (
    "aria",
    "aria_text",
    "gemma4",
    "gemma4_text",
    "granitemoe",
    "granitemoe_swa",
    "granitemoehybrid",
    "granitemoeshared",
    "hy_v4",
    "llama4",
    "llama4_text",
    "mistral4",
    "qwen3_vl_moe",
)
# vLLM builds `hy_v4_vl` only on a GPU. Its source hands the language model to `hy_v4`'s loader.
EXPERTS_APART_IN_VLLM = (*_TESTED_WITH_EXPERTS_APART, "hy_v4_vl")
# The tests load an export of each of these traced families in vLLM.
TRACED_IN_VLLM = (
    *_TESTED_WITH_EXPERTS_APART,
    "cohere2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm4_moe",
    "glm_moe_dsa",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "kimi_k25",
    "minimax_m2",
    "mistral3",
    "nemotron_h",
    "olmo2",
    "qwen2_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "qwen3_vl",
    "smollm3",
)
_VLLM_NEVER_TIES = ("deepseek_v3", "deepseek_v32", "kimi_k25", "glm_moe_dsa")
_SGLANG_LACKS = {"falcon": "Falcon", "bloom": "BLOOM"}
_SGLANG_DROPS_KV_SCALES = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "opt")
_TENSORRT_SILU_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3")
_TENSORRT_FAMILIES = (*_TENSORRT_SILU_FAMILIES, "gemma3_text")
TENSORRT_W4_GROUP_SIZES = {64, 128}

# For each family, these are the config values that a server's own model code assumes. The server
# refuses or ignores any other value.
_AssumedSettings = dict[str, dict[str, object]]
_SILU: dict[str, object] = {"hidden_act": "silu"}
_PLAIN_GPT2: dict[str, object] = {
    "scale_attn_by_inverse_layer_idx": False,
    "reorder_and_upcast_attn": False,
    "scale_attn_weights": True,
}
_PLAIN_GRANITE: dict[str, object] = {**_SILU, "attention_bias": False}
_VLLM_ASSUMES: _AssumedSettings = {
    "granitemoe": _PLAIN_GRANITE,
    "granitemoe_swa": _PLAIN_GRANITE,
    "granitemoehybrid": _SILU,
    "granitemoeshared": _PLAIN_GRANITE,
    "mistral": _SILU,
    "mixtral": _SILU,
    "qwen3": _SILU,
    "qwen3_moe": _SILU,
    "gpt2": _PLAIN_GPT2,
    "falcon": {"activation": "gelu"},
    "gemma2": {"hidden_activation": "gelu_pytorch_tanh"},
}
_TENSORRT_ASSUMES: _AssumedSettings = dict.fromkeys(_TENSORRT_SILU_FAMILIES, _SILU)
_SGLANG_ASSUMES: _AssumedSettings = {
    **_VLLM_ASSUMES,
    **_TENSORRT_ASSUMES,
    "gpt2": _PLAIN_GPT2 | {"activation_function": "gelu_new"},
}


def server_rules(target: str) -> Servers:
    """Return a target's rule function for each server.

    There are none for a target that no server loads as it is, or if `target` is empty, as it is in
    a sweep that exports nothing.
    """
    return writer_for(target).servers if target else {}


def quantized_schemes(plan: Plan, source: Source) -> set[LayerFormat]:
    """Return the schemes of all the model's quantized layers, the head included."""
    schemes = {plan.layer(index, linear).scheme for index, linear in source.arch.linears()}
    schemes.add(plan.head.scheme)
    return schemes - {FLOAT}


def expert_schemes(plan: Plan, source: Source) -> set[LayerFormat]:
    """Return the schemes of the model's experts, including `FLOAT` if some stay in float."""
    linears = source.arch.linears()
    return {plan.layer(index, linear).scheme for index, linear in linears if linear.experts}


def scheme_findings(server: str, table: SchemeTable, plan: Plan, source: Source) -> Findings:
    """Look up a plan's schemes in a target's table, and yield the GPUs that the server needs.

    Yield an obstacle instead if the table doesn't list the server for one of the schemes.
    """
    schemes = quantized_schemes(plan, source)
    needs = []
    for scheme, entry in table.items():
        if scheme not in schemes:
            continue
        if server not in entry.servers:
            yield Obstacle(f"is not known to load `{SCHEME_NAMES[scheme]}` from this folder")
            return
        needs.append(entry.servers[server])

    known_needs = [need for need in needs if need is not None]
    if needs and len(known_needs) == len(needs):
        yield _gpus_for_all(known_needs)


def _gpus_for_all(needs: list[Gpus]) -> Gpus:
    """Return the GPUs that run every scheme of a mix, given those that run each scheme."""
    oldest = max(need.oldest for need in needs)
    newest = min((need.newest for need in needs if need.newest), default=None)
    if newest:  # A scheme that needs a later GPU runs on this one too, with float inputs.
        oldest = min(oldest, newest)
    weights_only = max(need.weights_only or need.oldest for need in needs)
    return Gpus(oldest, weights_only if weights_only < oldest else None, newest)


def vllm_model_findings(plan: Plan, source: Source) -> Findings:
    """Yield what vLLM would make of this model's family and config, under any labels."""
    arch = source.arch
    family = arch.model_type
    if not source.generates:
        yield Unchecked(f"vLLM {_unchecked_class(source)}")
    elif arch.family.added and family not in TRACED_IN_VLLM:
        yield Unchecked(f"vLLM {UNCHECKED_FAMILY}")
    if _is_labelled_as_bare_model(source):  # Otherwise vLLM would serve embeddings.
        yield Option("runner", "generate")

    yield from _setting_obstacles(source, _VLLM_ASSUMES)
    if family in _VLLM_NEVER_TIES and source.tied:
        yield Obstacle("would leave this model's tied head unset", silent=True)
    if family == "deepseek_v4" and plan.attention.weight:
        yield Obstacle("loads a quantized DeepSeek V4 only in its published block FP8")
    if family == "minimax_m3_vl_text":
        yield Obstacle("has no code for this class, and would run another model", silent=True)
    if _wraps_unnamed_mistral4(source):
        yield Obstacle("finds no class for the Mistral 4 inside this checkpoint")
    if family == "falcon" and arch.intermediate_size != 4 * arch.hidden_size:
        yield Obstacle("can't load a Falcon whose `ffn_hidden_size` is not 4 times its width")
    if family == "qwen3" and len(set(source.config.layer_types)) > 1:
        yield Obstacle("would ignore a sliding window that only some of a Qwen3's layers have")
    if not arch.has_no_table and not _family_has_windows(source) and _effective_window(source):
        yield Obstacle(
            "would apply a `sliding_window` that this family lacks",
            "Remove that key from the model's config.json",
        )
    if family in ("gemma2", "bloom") and not source.tied:
        yield Obstacle("fails to load this family with an untied head")

    yield from parallel_limits(plan, arch, "--enable-expert-parallel")
    if _may_have_any_block_scales(plan, source):
        yield _ROUNDS_AGAIN


def sglang_model_findings(plan: Plan, source: Source) -> Findings:
    """Yield what SGLang would make of this model's family and config, under any labels."""
    arch = source.arch
    family = arch.model_type
    if arch.family.added:
        yield Obstacle(UNCHECKED_FAMILY)
    yield from _task_obstacles(source)
    if family in _SGLANG_LACKS:
        yield Obstacle(f"has no model code for {_SGLANG_LACKS[family]}")

    yield from _setting_obstacles(source, _SGLANG_ASSUMES)
    yield from _dense_block_obstacles(source)
    if family.startswith(("gemma", "gpt2")) and not source.tied:
        yield Obstacle("would skip this model's own head, with no error", silent=True)
    if arch.experts and source.tied:
        yield Obstacle("would leave this model's tied head unset, with no error", silent=True)

    if plan.kv_cache:
        if family == "gemma":
            yield Obstacle("fails to load the first Gemma's KV scales", DROP_KV_CACHE)
        if plan.kv_cache == "int8":
            yield Obstacle("would ignore an INT8 KV cache", DROP_KV_CACHE)
        if family in _SGLANG_DROPS_KV_SCALES:
            yield Obstacle("would run this family's KV cache at scale 1", DROP_KV_CACHE)
        yield "needs release 1.0.1 or later, for the KV scales"
    if family not in ("gemma2", "gemma3_text"):
        yield from _window_obstacles(source)

    yield from parallel_limits(plan, arch, "--ep-size")
    if _may_have_any_block_scales(plan, source):
        yield f"on Blackwell, {_ROUNDS_AGAIN}"


def tensorrt_model_findings(plan: Plan, source: Source) -> Findings:
    """Yield what TensorRT-LLM's PyTorch backend would make of this model, under any labels."""
    arch = source.arch
    family = arch.model_type
    if not arch.has_no_table and family not in _TENSORRT_FAMILIES:
        yield Obstacle("lacks this family in its PyTorch backend", USE_TRTLLM_BUILD)
    yield from _task_obstacles(source)

    yield from _setting_obstacles(source, _TENSORRT_ASSUMES)
    yield from _dense_block_obstacles(source)
    if family == "phi3" and plan.attention.weight:
        reason = "would drop the scales of Phi-3's fused layers in some releases"
        yield Obstacle(reason, USE_TRTLLM_BUILD)
    if not arch.has_no_table and family not in ("mistral", "mixtral", "gemma3_text"):
        yield from _window_obstacles(source)
    if source.dtype_name == "float32":
        yield "needs an export with a 16-bit --dtype"


def _wraps_unnamed_mistral4(source: Source) -> bool:
    """Return whether a vision checkpoint holds a Mistral 4, and doesn't name that model's class."""
    text_config = source.config_json.get("text_config") or {}
    return text_config.get("model_type") == "mistral4" and not text_config.get("architectures")


def _may_have_any_block_scales(plan: Plan, source: Source) -> bool:
    """Return whether any layer in block FP8 may have scales that aren't powers of two.

    That is so for a layer that keeps a published checkpoint's scales, and for one in a stored plan
    whose scales are plain floats.
    """
    for index, linear in source.arch.linears():
        weight_format = plan.layer(index, linear).weight
        if weight_format is None or weight_format.per != "block":
            continue
        if weight_format.scale == "float" or plan.keeps_codes(index, linear):
            return True
    return False


def _task_obstacles(source: Source) -> Findings:
    """Yield an obstacle unless the model's config names a class that generates text."""
    if not source.generates or _is_labelled_as_bare_model(source):
        yield Obstacle(_unchecked_class(source))


def _is_labelled_as_bare_model(source: Source) -> bool:
    """Return whether a text generator's config names the class with no head, such as `LlamaModel`.

    Servers choose the task by that name.
    """
    bare_class = MODEL_MAPPING_NAMES.get(source.config_json["model_type"])
    has_head = model_class(source) != bare_class
    return source.generates and has_head and source.class_name == bare_class


def _unchecked_class(source: Source) -> str:
    return f"has not been checked against a {source.class_name}"


def _setting_obstacles(source: Source, assumed: _AssumedSettings) -> Findings:
    """Yield an obstacle for each config value that differs from the one that a server assumes."""
    for key, assumed_value in assumed.get(source.arch.model_type, {}).items():
        value = getattr(source.config, key)
        if value != assumed_value:
            yield Obstacle(f"runs this family only with `{key}` {assumed_value}, and not {value}")


def _dense_block_obstacles(source: Source) -> Findings:
    """Yield an obstacle if a mixture of experts has some blocks without experts."""
    arch = source.arch
    if arch.family.router and not all(layout.experts for layout in arch.layouts):
        yield Obstacle("gives every block experts, and some of this model's are dense")


def _family_has_windows(source: Source) -> bool:
    """Return whether the family's config class declares `sliding_window`.

    A config.json of any other family may still hold that key, which its attention never reads.
    """
    return hasattr(type(source.config), "sliding_window")


def _effective_window(source: Source) -> int | None:
    """Return the config's sliding window, or None if no token can slide out of it in any layer."""
    window = getattr(source.config, "sliding_window", None)
    if not window or window >= source.arch.max_positions:
        return None
    layer_types = getattr(source.config, "layer_types", None)
    if layer_types and "sliding_attention" not in layer_types:
        return None
    return window


def _window_obstacles(source: Source) -> Findings:
    """Yield an obstacle if the model needs a sliding window, for a server that ignores those."""
    if not _family_has_windows(source):
        return
    window = _effective_window(source)
    if window:
        yield Obstacle(f"would ignore the sliding window, and differ past {window} tokens")
