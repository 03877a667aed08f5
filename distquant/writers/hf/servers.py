"""Which servers take an hf export, as read from their loaders' source (see docs/targets/hf.md)."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distquant.model.source import Source
from distquant.quant.plan import FLOAT, FP8_DYNAMIC, INT8, INT8_STATIC, W4, W8, Plan
from distquant.store.result import Result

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
_SGLANG_LACKS = {"falcon": "Falcon", "bloom": "BLOOM"}
_SGLANG_DROPS_KV_SCALES = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "opt")
# The group sizes that each server's CUDA kernels take.
_VLLM_GROUPS = (32, 64, 128, 256)
_SGLANG_GROUPS = (32, 64, 128)
_ENGINE = "for trtllm-build, export to tensorrt-llm"


@dataclass(frozen=True)
class _Obstacle:
    """Why a server can't be used. A plain string is a remark on one that can."""

    reason: str


_Findings = Iterator[_Obstacle | str]


def describe_servers(result: Result, folder: Path) -> list[str]:
    path, plan, source = shlex.quote(str(folder)), result.plan, result.source
    servers = {
        "transformers": (f"AutoModelForCausalLM.from_pretrained({str(folder)!r})", _transformers),
        "vLLM": (f"vllm serve {path}", _vllm),
        "SGLang": (f"python -m sglang.launch_server --model-path {path}", _sglang),
        "TensorRT-LLM": (f"trtllm-serve {path} --backend pytorch", _tensorrt),
    }
    return [f"{name}: {_line(use, check(plan, source))}" for name, (use, check) in servers.items()]


def _line(command: str, findings: _Findings) -> str:
    remarks = []
    for finding in findings:
        if isinstance(finding, _Obstacle):
            return finding.reason
        remarks.append(finding)
    return f"{command}  # {'; '.join(remarks)}" if remarks else command


def _transformers(plan: Plan, source: Source) -> _Findings:
    if not (plan.attention.weight or plan.kv_cache):
        return
    yield "needs compressed-tensors"
    if source.arch.experts:
        if plan.attention.scheme in (INT8, INT8_STATIC):
            yield _Obstacle("fails to load INT8 experts; use --recipe w8, w4 or fp8-dynamic")
        if plan.attention.scheme == FLOAT or any(
            each.experts and plan.spares(i, each) for i, each in source.arch.linears()
        ):
            yield _Obstacle(
                "fails to load float experts beside quantization labels; use --recipe w8, w4 or "
                "fp8-dynamic, and keep no expert in float"
            )
        if plan.feed_forward.input:
            yield "leaves the experts' inputs unrounded"
    if plan.kv_cache and source.arch.model_type in ("falcon", "bloom"):
        yield "ignores the KV scales"


def _vllm(plan: Plan, source: Source) -> _Findings:
    family, inputs = source.arch.model_type, plan.attention.input
    if family == "falcon" and plan.attention.weight and not inputs:
        yield _Obstacle("refuses Falcon's unpacked weights; use --recipe int8")
    # vLLM reorders every tensor of BLOOM's fused layer by head, even a single scale or a shape.
    if family == "bloom" and plan.attention.weight and not (inputs and inputs.per == "token"):
        yield _Obstacle(f"fails to load BLOOM in {plan.recipe}; use --recipe fp8-dynamic or int8")
    if family in ("gemma2", "bloom") and not source.tied:
        yield _Obstacle("fails to load this family with a head of its own")
    if source.arch.experts and plan.attention.scheme == INT8_STATIC:
        yield _Obstacle("refuses static INT8 experts; use --recipe int8")
    if plan.kv_cache == "int8":
        yield _Obstacle("refuses an INT8 KV cache; use --kv-cache fp8")
    yield from _groups(plan, _VLLM_GROUPS)


def _sglang(plan: Plan, source: Source) -> _Findings:
    family, experts = source.arch.model_type, source.arch.experts
    if family in _SGLANG_LACKS:
        yield _Obstacle(f"has no {_SGLANG_LACKS[family]} of its own")
    yield from _dense_blocks(source)
    if experts and plan.attention.scheme in (INT8, INT8_STATIC):
        yield _Obstacle("has no CUDA kernel for INT8 experts; use --recipe fp8 or w8")
    if plan.attention.scheme == INT8_STATIC:
        yield _Obstacle("fails to load static INT8; use --recipe int8")
    yield from _groups(plan, _SGLANG_GROUPS)
    if family.startswith("gemma") and not source.tied:
        yield _Obstacle("DO NOT USE: it would skip this Gemma's own head, with no error")
    if experts and source.tied:
        yield _Obstacle("DO NOT USE: it would leave this model's tied head unset, with no error")
    if plan.kv_cache and family == "gemma":
        yield _Obstacle("fails to load the first Gemma's KV scales; leave out --kv-cache")
    if plan.kv_cache == "int8":
        yield "ignores the INT8 KV cache"
    elif plan.kv_cache and family in _SGLANG_DROPS_KV_SCALES:
        yield "drops this family's KV scales, and runs the cache at scale 1"
    if family in ("mistral", "mixtral", "phi3"):
        yield from _ignored_window(source)


def _tensorrt(plan: Plan, source: Source) -> _Findings:
    family, experts = source.arch.model_type, source.arch.experts
    if family not in _TENSORRT_FAMILIES:
        yield _Obstacle(f"its PyTorch backend lacks this family; {_ENGINE}")
    yield from _dense_blocks(source)
    if experts and plan.attention.scheme in (FP8_DYNAMIC, INT8, INT8_STATIC):
        yield _Obstacle(f"has no kernel for experts in {plan.recipe}; use --recipe fp8")
    if plan.attention.scheme == INT8:
        yield _Obstacle(f"DO NOT USE: it would misread these INT8 weights as FP8; {_ENGINE}")
    if plan.attention.scheme in (INT8_STATIC, W8, W4) or (
        plan.attention.scheme == FLOAT and plan.kv_cache
    ):
        yield _Obstacle(f"refuses these labels; {_ENGINE}")
    if plan.attention.scheme == FP8_DYNAMIC:
        yield "releases up to 1.2 may reject the scales' shape"
    if family == "phi3" and plan.attention.weight:
        yield "early releases drop the scales of Phi-3's fused layers"
    if family == "phi3":
        yield from _ignored_window(source)
    if plan.kv_cache:
        yield "ignores the KV scales"
    if source.dtype_name == "float32":
        yield "wants a 16-bit --dtype"


def _dense_blocks(source: Source) -> _Findings:
    if source.arch.family.experts and not all(layout.experts for layout in source.arch.layouts):
        yield _Obstacle("gives every block experts, and some of this model's are dense")


def _groups(plan: Plan, sizes: tuple[int, ...]) -> _Findings:
    size = plan.attention.weight and plan.attention.weight.group_size
    if size and size not in sizes:
        yield _Obstacle(f"has no kernel for groups of {size}; use --group-size 32, 64 or 128")


def _ignored_window(source: Source) -> _Findings:
    window = source.config.sliding_window
    if window and window < source.arch.max_positions:
        yield f"ignores the sliding window, so it differs past {window} tokens"
