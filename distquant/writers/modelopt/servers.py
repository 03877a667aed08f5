"""Which servers take ModelOpt's labels for a plan. See docs/targets/modelopt.md."""

from distquant.model.source import Source
from distquant.quant.formats import FP8_BLOCK, NVFP4_WEIGHTS, W4
from distquant.quant.plan import Plan
from distquant.writers.servers import (
    NO_CACHE,
    UNCHECKED,
    Findings,
    Obstacle,
    Servers,
    Unchecked,
    in_sglang,
    in_tensorrt,
    in_vllm,
    schemes_of,
)

_NO_INT4 = Obstacle("has no loader for ModelOpt's INT4; export to hf")


def _tensorrt(plan: Plan, source: Source) -> Findings:
    schemes, experts = schemes_of(plan, source)
    yield from in_tensorrt(plan, source)
    if source.arch.found:
        yield Unchecked(UNCHECKED)
    if W4 in experts:
        yield Obstacle("has no kernel for experts in w4; give them nvfp4 or fp8, or export to hf")
    if schemes & {FP8_BLOCK, NVFP4_WEIGHTS} or len(schemes) > 1:
        yield "needs release 1.3 or later"
    if plan.kv_cache:
        yield Obstacle(f"would ignore the KV scales, and run the cache at scale 1; {NO_CACHE}")


def _vllm(plan: Plan, source: Source) -> Findings:
    schemes, _ = schemes_of(plan, source)
    yield from in_vllm(plan, source)
    if W4 in schemes:  # in a mix, it would take those layers for floats
        yield _NO_INT4
    if source.arch.model_type == "bloom":
        yield Obstacle("fails to load BLOOM's fused scales; export to hf:fp8-dynamic")
    if plan.kv_cache and {layout.attention for layout in source.arch.layouts} - {"self_attn", None}:
        yield Obstacle("fails to load this family's KV scales under ModelOpt's names; export to hf")


def _sglang(plan: Plan, source: Source) -> Findings:
    schemes, _ = schemes_of(plan, source)
    yield from in_sglang(plan, source)
    if W4 in schemes:
        yield _NO_INT4
    if FP8_BLOCK in schemes:
        yield Obstacle("takes block FP8 under other labels and names; export to hf")


def _transformers(plan: Plan, source: Source) -> Findings:
    yield Obstacle("DO NOT USE: it would skip ModelOpt's labels and scales; export to hf")


SERVERS: Servers = {
    "TensorRT-LLM": _tensorrt,
    "vLLM": _vllm,
    "SGLang": _sglang,
    "transformers": _transformers,
}
