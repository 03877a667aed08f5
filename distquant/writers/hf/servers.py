"""Which servers take an hf export (see docs/targets/hf.md). vLLM's part is tested, and the others
were read in their loaders' source. A server that would run another model gets no command."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distquant.model.source import Source
from distquant.quant.formats import (
    FLOAT,
    FP8_BLOCK,
    FP8_DYNAMIC,
    INT8,
    INT8_STATIC,
    MXFP4,
    MXFP4_WEIGHTS,
    NVFP4,
    NVFP4_WEIGHTS,
    W4,
    W8,
    LayerFormat,
)
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks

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
_UNCHECKED = "its loader has not been checked against this family"
_SGLANG_LACKS = {"falcon": "Falcon", "bloom": "BLOOM"}
_SGLANG_DROPS_KV_SCALES = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "opt")
# The group sizes that each server's CUDA kernels take.
_VLLM_GROUPS = (32, 64, 128, 256)
_SGLANG_GROUPS = (32, 64, 128)
_INT8S, _NVFP4S, _MXFP4S = {INT8, INT8_STATIC}, {NVFP4, NVFP4_WEIGHTS}, {MXFP4, MXFP4_WEIGHTS}
_NO_CACHE = "leave out --kv-cache"
_ENGINE = "for the trtllm-build of releases up to 1.2, export to tensorrt-llm"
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
class _Obstacle:
    """Why a server can't be used. A plain string is a remark on one that runs the same model."""

    reason: str


_Findings = Iterator[_Obstacle | str]


def describe_servers(result: Result, folder: Path) -> list[str]:
    path, plan, source = shlex.quote(str(folder)), result.plan, result.source
    kind = "ImageTextToText" if source.arch.towers else "CausalLM"
    servers = {
        "transformers": (f"AutoModelFor{kind}.from_pretrained({str(folder)!r})", _transformers),
        "vLLM": (f"vllm serve {path}", _vllm),
        "SGLang": (f"python -m sglang.launch_server --model-path {path}", _sglang),
        "TensorRT-LLM": (f"trtllm-serve {path} --backend pytorch", _tensorrt),
    }
    return [f"{name}: {_line(use, check(plan, source))}" for name, (use, check) in servers.items()]


def consumers(result: Result) -> list[str]:
    """Those that run it."""
    checks = {
        "transformers": _transformers,
        "vLLM": _vllm,
        "SGLang": _sglang,
        "TensorRT-LLM": _tensorrt,
    }
    found = {name: check(result.plan, result.source) for name, check in checks.items()}
    return [name for name, each in found.items() if not any(isinstance(f, _Obstacle) for f in each)]


def _line(command: str, findings: _Findings) -> str:
    remarks = []
    for finding in findings:
        if isinstance(finding, _Obstacle):
            return finding.reason
        remarks.append(finding)
    return f"{command}  # {'; '.join(remarks)}" if remarks else command


def _schemes(plan: Plan, source: Source) -> tuple[set[LayerFormat], set[LayerFormat]]:
    """Those of all quantized layers; and those of the experts, with float."""
    own = {(plan.layer(i, each), bool(each.experts)) for i, each in source.arch.linears()}
    return {fmt.scheme for fmt, _ in own} - {FLOAT}, {fmt.scheme for fmt, stack in own if stack}


def _transformers(plan: Plan, source: Source) -> _Findings:
    if not (plan.attention.weight or plan.kv_cache):
        return
    if has_mxfp4_stacks(plan, source.arch):
        return
    yield "needs compressed-tensors"
    schemes, experts = _schemes(plan, source)
    if schemes & (_NVFP4S | _MXFP4S):
        if source.arch.model_type == "falcon":
            yield _Obstacle("fails to load this family in FP4; use --recipe int8 or fp8")
        yield "runs FP4 only in bfloat16"
    form = next((layout.form for layout in source.arch.layouts if layout.form), None)
    if form and not (form.loads_apart or form.repeated):
        if experts - {FLOAT}:
            yield _Obstacle("DO NOT USE: it would find no experts, and draw them at random")
    elif form:
        if experts & _NVFP4S:
            yield _Obstacle("DO NOT USE: it would load NVFP4 experts without their global scales")
        if experts & _INT8S:
            yield _Obstacle("fails to load INT8 experts; use --recipe w8, w4 or fp8-dynamic")
        if FP8_BLOCK in experts:
            yield _Obstacle("fails to load experts in fp8-block; use --recipe fp8-dynamic")
        if FLOAT in experts:
            yield _Obstacle(
                "fails to load float experts beside quantization labels; use --recipe w8, w4 or "
                "fp8-dynamic, and keep no expert in float"
            )
        if len(experts) > 1:
            yield _Obstacle("DO NOT USE: it would decode every block's experts by one recipe")
        if any(scheme.input for scheme in experts):
            yield "leaves the experts' inputs unrounded"
    if plan.kv_cache and source.arch.model_type in ("falcon", "bloom"):
        yield _Obstacle(f"would ignore this family's KV scales; {_NO_CACHE}")


def _vllm(plan: Plan, source: Source) -> _Findings:
    family, (schemes, experts) = source.arch.model_type, _schemes(plan, source)
    if source.arch.family.added and family not in TRACED_IN_VLLM:
        yield _UNCHECKED
    yield from _fixed_settings(source, _VLLM_FIXES)
    if family in ("deepseek_v3", "deepseek_v32", "kimi_k25", "glm_moe_dsa") and source.tied:
        yield _Obstacle("DO NOT USE: it would leave this model's tied head unset")
    if family == "deepseek_v4" and plan.attention.weight:
        yield _Obstacle("takes this family quantized only in its published block FP8")
    if family == "falcon" and source.arch.intermediate_size != 4 * source.arch.hidden_size:
        yield _Obstacle("has no Falcon with an `ffn_hidden_size` other than 4 times its width")
    if family == "qwen3" and len(set(source.config.layer_types)) > 1:
        yield _Obstacle("would ignore a sliding window that only some of a Qwen3's layers have")
    if not (source.arch.found or _has_windows(source)) and _short_window(source):
        yield _Obstacle("would apply a `sliding_window` that this family lacks; remove that key")
    if family == "falcon" and schemes & {W8, W4}:
        yield _Obstacle("refuses Falcon's unpacked weights; use --recipe int8")
    # vLLM reorders every tensor of BLOOM's fused layer by head, even a single scale or a shape.
    if family == "bloom" and schemes - {FP8_DYNAMIC, INT8, *_MXFP4S}:
        yield _Obstacle(f"fails to load BLOOM in {plan.name}; use --recipe fp8-dynamic or int8")
    if family in ("gemma2", "bloom") and not source.tied:
        yield _Obstacle("fails to load this family with a head of its own")
    if INT8_STATIC in experts:
        yield _Obstacle("refuses static INT8 experts; use --recipe int8")
    if plan.kv_cache == "int8":
        yield _Obstacle("refuses an INT8 KV cache; use --kv-cache fp8")
    yield from _groups(plan, _VLLM_GROUPS)
    if MXFP4_WEIGHTS in schemes and not has_mxfp4_stacks(plan, source.arch):
        yield "from Blackwell on, it rounds the inputs too, as for mxfp4"
    if plan.scales == "signed":
        yield "for Marlin's INT8 inputs, export with --scales positive"


def _sglang(plan: Plan, source: Source) -> _Findings:
    family, (schemes, experts) = source.arch.model_type, _schemes(plan, source)
    if source.arch.found:
        yield _Obstacle(_UNCHECKED)
    if family in _SGLANG_LACKS:
        yield _Obstacle(f"has no {_SGLANG_LACKS[family]} of its own")
    yield from _fixed_settings(source, _SGLANG_FIXES)
    yield from _dense_blocks(source)
    if experts & _MXFP4S:
        yield _Obstacle("DO NOT USE: it would skip MXFP4 experts, or fail on them; use nvfp4")
    if FP8_BLOCK in schemes and plan.attention != FP8_BLOCK:
        yield _Obstacle("takes fp8-block in a mix only as --recipe, and not in --layers")
    if experts & _INT8S:
        yield _Obstacle("has no CUDA kernel for INT8 experts; use --recipe fp8 or w8")
    if INT8_STATIC in schemes:
        yield _Obstacle("fails to load static INT8; use --recipe int8")
    yield from _groups(plan, _SGLANG_GROUPS)
    if family.startswith(("gemma", "gpt2")) and not source.tied:
        yield _Obstacle("DO NOT USE: it would skip this model's own head, with no error")
    if experts and source.tied:
        yield _Obstacle("DO NOT USE: it would leave this model's tied head unset, with no error")
    if plan.kv_cache and family == "gemma":
        yield _Obstacle(f"fails to load the first Gemma's KV scales; {_NO_CACHE}")
    if plan.kv_cache == "int8":
        yield _Obstacle(f"would ignore an INT8 KV cache; {_NO_CACHE}")
    if plan.kv_cache and family in _SGLANG_DROPS_KV_SCALES:
        yield _Obstacle(f"would run this family's KV cache at scale 1; {_NO_CACHE}")
    if plan.kv_cache:
        yield "needs release 1.0.1 or later, for the KV scales"
    if MXFP4 in schemes:
        yield "leaves the inputs unrounded"
    if family not in ("gemma2", "gemma3_text"):
        yield from _ignored_window(source)


def _tensorrt(plan: Plan, source: Source) -> _Findings:
    family, experts = source.arch.model_type, source.arch.experts
    if source.arch.found:
        yield _Obstacle(_UNCHECKED)
    if family not in _TENSORRT_FAMILIES:
        yield _Obstacle(f"its PyTorch backend lacks this family; {_ENGINE}")
    yield from _fixed_settings(source, _TENSORRT_FIXES)
    yield from _dense_blocks(source)
    if plan.mix:
        yield _Obstacle("DO NOT USE: it would take the first recipe of a mix for every layer")
    if plan.attention.scheme in (*_NVFP4S, *_MXFP4S):
        yield _Obstacle("fails to load FP4 under compressed-tensors' names")
    if experts and plan.attention == FP8_BLOCK:
        yield _Obstacle("DO NOT USE: it would leave these experts' scales unset; use --recipe fp8")
    if experts and plan.attention.scheme in (FP8_DYNAMIC, INT8, INT8_STATIC):
        yield _Obstacle(f"has no kernel for experts in {plan.recipe}; use --recipe fp8")
    if plan.attention.scheme in (INT8, INT8_STATIC):
        yield _Obstacle(f"its PyTorch backend has no kernel for {plan.recipe}; {_ENGINE}")
    if plan.attention.scheme in (W8, W4) or (plan.attention.scheme == FLOAT and plan.kv_cache):
        yield _Obstacle(f"refuses these labels; {_ENGINE}")
    if plan.attention.scheme == FP8_DYNAMIC:
        yield "releases up to 1.2 may reject the scales' shape"
    if family == "phi3" and plan.attention.weight:
        yield _Obstacle(f"some releases would drop the scales of Phi-3's fused layers; {_ENGINE}")
    if family not in ("mistral", "mixtral", "gemma3_text"):
        yield from _ignored_window(source)
    if plan.kv_cache:
        yield _Obstacle(f"would ignore the KV scales; {_NO_CACHE}, or {_ENGINE}")
    if source.dtype_name == "float32":
        yield "wants a 16-bit --dtype"


def _fixed_settings(source: Source, fixes: _Fixed) -> _Findings:
    for key, fixed in fixes.get(source.arch.model_type, {}).items():
        if (value := getattr(source.config, key)) != fixed:
            yield _Obstacle(f"has this family only with `{key}` {fixed}, and not {value}")


def _dense_blocks(source: Source) -> _Findings:
    if source.arch.family.router and not all(layout.experts for layout in source.arch.layouts):
        yield _Obstacle("gives every block experts, and some of this model's are dense")


def _groups(plan: Plan, sizes: tuple[int, ...]) -> _Findings:
    for size in {fmt.weight.group_size for fmt in plan.formats if fmt.weight and fmt.scheme == W4}:
        if size not in sizes:
            yield _Obstacle(f"has no kernel for groups of {size}; use --group-size 32, 64 or 128")


def _has_windows(source: Source) -> bool:
    """A config of any other family may still hold the key, which its attention never reads."""
    return hasattr(type(source.config), "sliding_window")


def _short_window(source: Source) -> int | None:
    """The config's window, if a token can slide out of it in any layer."""
    window = getattr(source.config, "sliding_window", None)
    kinds = getattr(source.config, "layer_types", None) or ["sliding_attention"]
    slides = window and window < source.arch.max_positions and "sliding_attention" in kinds
    return window if slides else None


def _ignored_window(source: Source) -> _Findings:
    if _has_windows(source) and (window := _short_window(source)):
        yield _Obstacle(f"would ignore the sliding window, and differ past {window} tokens")
