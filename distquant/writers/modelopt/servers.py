"""Rules for which servers load a plan under ModelOpt's labels. See docs/targets/modelopt.md.

`schemes.py` says which servers take each scheme. The rules here are the exceptions and remedies.
"""

from distquant.model.source import Source
from distquant.quant.formats import FP8_BLOCK, NVFP4_WEIGHTS, W4
from distquant.quant.plan import Plan
from distquant.writers.findings import Findings, Obstacle, Servers, Unchecked
from distquant.writers.modelopt.schemes import SCHEMES
from distquant.writers.servers import (
    DROP_KV_CACHE,
    UNCHECKED_FAMILY,
    expert_schemes,
    quantized_schemes,
    scheme_findings,
    sglang_model_findings,
    tensorrt_model_findings,
    vllm_model_findings,
)

_USE_HF = "Export to `hf` for it"
_NO_INT4 = Obstacle("has no loader for ModelOpt's INT4", _USE_HF)


def _tensorrt_findings(plan: Plan, source: Source) -> Findings:
    """Yield what TensorRT-LLM's PyTorch backend would make of a `modelopt` export."""
    schemes = quantized_schemes(plan, source)
    yield from tensorrt_model_findings(plan, source)
    if source.arch.has_no_table:
        yield Unchecked(f"TensorRT-LLM {UNCHECKED_FAMILY}")
    if W4 in expert_schemes(plan, source):
        remedy = "Give them nvfp4 or fp8, or export to `hf`"
        yield Obstacle("has no kernel for experts in w4", remedy)
    if schemes & {FP8_BLOCK, NVFP4_WEIGHTS} or len(schemes) > 1:
        yield "needs release 1.3 or later"
    if plan.kv_cache:
        yield Obstacle("would ignore the KV scales, and run the cache at scale 1", DROP_KV_CACHE)
    yield from scheme_findings("TensorRT-LLM", SCHEMES, plan, source)


def _vllm_findings(plan: Plan, source: Source) -> Findings:
    """Yield what vLLM would make of a `modelopt` export."""
    yield from vllm_model_findings(plan, source)
    if W4 in quantized_schemes(plan, source):  # In a mix, it would take those layers for floats.
        yield _NO_INT4
    if source.arch.model_type == "bloom":
        yield Obstacle("fails to load BLOOM's fused scales", "Export to `hf:fp8-dynamic` for it")

    attention_modules = {layout.attention for layout in source.arch.layouts if layout.attention}
    if plan.kv_cache and attention_modules - {"self_attn"}:
        yield Obstacle("fails to load this family's KV scales under ModelOpt's names", _USE_HF)
    yield from scheme_findings("vLLM", SCHEMES, plan, source)


def _sglang_findings(plan: Plan, source: Source) -> Findings:
    """Yield what SGLang would make of a `modelopt` export."""
    schemes = quantized_schemes(plan, source)
    yield from sglang_model_findings(plan, source)
    if W4 in schemes:
        yield _NO_INT4
    if FP8_BLOCK in schemes:
        yield Obstacle("can't load block FP8 under ModelOpt's labels", _USE_HF)
    yield from scheme_findings("SGLang", SCHEMES, plan, source)


def _transformers_findings(plan: Plan, source: Source) -> Findings:
    """Yield the warning that transformers misreads every `modelopt` export."""
    yield Obstacle("would skip ModelOpt's labels and scales", _USE_HF, silent=True)


SERVERS: Servers = {
    "TensorRT-LLM": _tensorrt_findings,
    "vLLM": _vllm_findings,
    "SGLang": _sglang_findings,
    "transformers": _transformers_findings,
}
