"""Which servers take an hf export, as read from their loaders' source (see docs/targets/hf.md)."""

import shlex
from pathlib import Path

from distquant.quant.plan import Plan

_TENSORRT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Of their CUDA kernels.
_VLLM_GROUPS = (32, 64, 128, 256)
_SGLANG_GROUPS = (32, 64, 128)
_ENGINE = "for trtllm-build, export to tensorrt-llm"


def describe_servers(plan: Plan, model_type: str, dtype: str, folder: Path) -> list[str]:
    path = shlex.quote(str(folder))
    servers = {
        "vLLM": (f"vllm serve {path}", _vllm(plan, model_type)),
        "SGLang": (
            f"python -m sglang.launch_server --model-path {path}",
            _sglang(plan, model_type),
        ),
        "TensorRT-LLM": (
            f"trtllm-serve {path} --backend pytorch",
            _tensorrt(plan, model_type, dtype),
        ),
    }
    lines = [f"transformers: {_transformers(plan, model_type, folder)}"]
    for server, (command, (takes, remark)) in servers.items():
        text = (f"{command}  # {remark}" if remark else command) if takes else remark
        lines.append(f"{server}: {text}")
    return lines


def _transformers(plan: Plan, model_type: str, folder: Path) -> str:
    call = f"AutoModelForCausalLM.from_pretrained({str(folder)!r})"
    if plan.kv_cache and model_type == "falcon":
        return f"{call}  # needs compressed-tensors; ignores Falcon's KV scales"
    return f"{call}  # needs compressed-tensors" if plan.attention.weight or plan.kv_cache else call


def _vllm(plan: Plan, model_type: str) -> tuple[bool, str]:
    if model_type == "falcon" and plan.attention.weight and not plan.attention.input:
        return False, "refuses Falcon's unpacked weights; use --recipe int8"
    if plan.kv_cache == "int8":
        return False, "refuses an INT8 KV cache; use --kv-cache fp8"
    return _groups(plan, _VLLM_GROUPS)


def _sglang(plan: Plan, model_type: str) -> tuple[bool, str]:
    if model_type == "falcon":
        return False, "has no Falcon"
    if plan.recipe == "int8-static":
        return False, "fails to load static INT8; use --recipe int8"
    if not (groups := _groups(plan, _SGLANG_GROUPS))[0]:
        return groups
    if plan.kv_cache == "int8":
        return True, "ignores the INT8 KV cache"
    if plan.kv_cache and model_type in ("qwen2", "qwen3"):
        return True, "drops Qwen's KV scales, and runs the cache at scale 1"
    return True, ""


def _groups(plan: Plan, sizes: tuple[int, ...]) -> tuple[bool, str]:
    size = plan.attention.weight and plan.attention.weight.group_size
    if size and size not in sizes:
        return False, f"has no kernel for groups of {size}; use --group-size 32, 64 or 128"
    return True, ""


def _tensorrt(plan: Plan, model_type: str, dtype: str) -> tuple[bool, str]:
    if model_type not in _TENSORRT_FAMILIES:
        return False, f"its PyTorch backend lacks this family; {_ENGINE}"
    if plan.recipe == "int8":
        return False, f"DO NOT USE: it would misread these INT8 weights as FP8; {_ENGINE}"
    if plan.recipe in ("int8-static", "w8", "w4") or (plan.recipe == "float" and plan.kv_cache):
        return False, f"refuses these labels; {_ENGINE}"
    remarks = []
    if plan.recipe == "fp8-dynamic":
        remarks.append("releases up to 1.2 may reject the scales' shape")
    if plan.kv_cache:
        remarks.append("ignores the KV scales")
    if dtype == "float32":
        remarks.append("wants a 16-bit --dtype")
    return True, "; ".join(remarks)
