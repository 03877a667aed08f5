"""Which servers take compressed-tensors' labels for a plan. See docs/targets/hf.md."""

from distquant.model.experts import DOWN
from distquant.model.layout import Linear
from distquant.model.source import Source
from distquant.quant.formats import (
    FLOAT,
    FP8,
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
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks
from distquant.writers.hf.trial import trial_failure
from distquant.writers.parallelism import MOST_RANKS, most_ranks
from distquant.writers.servers import (
    ENGINE,
    NO_CACHE,
    UNCHECKED,
    Findings,
    Obstacle,
    Option,
    Servers,
    in_sglang,
    in_tensorrt,
    in_vllm,
    schemes_of,
)

# The group sizes that each server's CUDA kernels take.
_VLLM_GROUPS = (32, 64, 128, 256)
_SGLANG_GROUPS = (32, 64, 128)
_INT8S = {INT8, INT8_STATIC}
_NVFP4S = {NVFP4, NVFP4_WEIGHTS}
_MXFP4S = {MXFP4, MXFP4_WEIGHTS}


def _transformers(plan: Plan, source: Source) -> Findings:
    if not (plan.attention.weight or plan.kv_cache):
        return
    if has_mxfp4_stacks(plan, source.arch):
        yield "where Triton is installed, it fetches its MXFP4 kernels from the hub"
        return
    yield "needs compressed-tensors"
    schemes, experts = schemes_of(plan, source)
    if schemes & (_NVFP4S | _MXFP4S):
        if source.arch.model_type == "falcon":
            yield Obstacle("fails to load this family in FP4; use --recipe int8 or fp8")
        if source.dtype_name != "bfloat16":  # compressed-tensors decodes FP4 to that type
            yield Option("dtype", "bfloat16")
    form = next((layout.form for layout in source.arch.layouts if layout.form), None)
    if form and not (form.loads_apart or form.repeated):
        if experts - {FLOAT}:
            yield Obstacle("DO NOT USE: it would find no experts, and draw them at random")
    elif form:
        if experts & _NVFP4S:
            yield Obstacle("DO NOT USE: it would load NVFP4 experts without their global scales")
        if experts & _INT8S:
            yield Obstacle("fails to load INT8 experts; use --recipe w8, w4 or fp8-dynamic")
        if FP8_BLOCK in experts:
            yield Obstacle("fails to load experts in fp8-block; use --recipe fp8-dynamic")
        if FLOAT in experts:
            yield Obstacle(
                "fails to load float experts beside quantization labels; use --recipe w8, w4 or "
                "fp8-dynamic, and keep no expert in float"
            )
        if len(experts) > 1:
            yield Obstacle("DO NOT USE: it would decode every block's experts by one recipe")
        if any(scheme.input for scheme in experts):
            yield "leaves the experts' inputs unrounded"
    if plan.kv_cache and source.arch.model_type in ("falcon", "bloom"):
        yield Obstacle(f"would ignore this family's KV scales; {NO_CACHE}")
    if source.arch.family.added and (failure := trial_failure(plan, source)):
        yield Obstacle(failure)


def _vllm(plan: Plan, source: Source) -> Findings:
    family = source.arch.model_type
    schemes, experts = schemes_of(plan, source)
    yield from in_vllm(plan, source)
    if family == "falcon" and schemes & {W8, W4}:
        yield Obstacle("refuses Falcon's unpacked weights; use --recipe int8")
    # vLLM reorders every tensor of BLOOM's fused layer by head, even a single scale or a shape.
    if family == "bloom" and schemes - {FP8_DYNAMIC, INT8, *_MXFP4S}:
        yield Obstacle("fails to load BLOOM in this recipe; use --recipe fp8-dynamic or int8")
    if INT8_STATIC in experts:
        yield Obstacle("refuses static INT8 experts; use --recipe int8")
    if plan.kv_cache == "int8":
        yield Obstacle("refuses an INT8 KV cache; use --kv-cache fp8")
    yield from _groups(plan, _VLLM_GROUPS)
    if MXFP4_WEIGHTS in schemes and not has_mxfp4_stacks(plan, source.arch):
        yield "from Blackwell on, it rounds the inputs too, as for mxfp4"
    if W8 in experts:
        yield from _w8_experts_in_vllm(experts, source)
    if experts & _MXFP4S and not has_mxfp4_stacks(plan, source.arch):
        yield from _mxfp4_experts_in_vllm(plan, source)


def _w8_experts_in_vllm(experts: set[LayerFormat], source: Source) -> Findings:
    """Only Marlin takes experts with a scale for each row, and an H100 would get Humming."""
    if any(down.shape[-2] % 128 for _, down in _experts_down(source)):
        yield Obstacle("has w8 experts only with a hidden size that is a multiple of 128")
    if INT8 in experts:  # the option is for all experts, and Marlin has no kernel for these
        yield Obstacle("has no one kernel for experts in w8 and in int8; give them one recipe")
    yield Option("moe_backend", "marlin")


def _mxfp4_experts_in_vllm(plan: Plan, source: Source) -> Findings:
    """On Blackwell it pads their scales to tiles of 128, and then fails if that added any."""
    ranks = min(
        most_ranks(down.shape[-1], 128) if down.shape[-2] % 128 == 0 else 0
        for index, down in _experts_down(source)
        if plan.layer(index, down) in _MXFP4S
    )
    if ranks == 0:
        yield "not on Blackwell, where the experts' widths must be multiples of 128"
    elif ranks < MOST_RANKS:
        yield f"on Blackwell, add --enable-expert-parallel for tensor parallelism over {ranks}"


def _experts_down(source: Source) -> list[tuple[int, Linear]]:
    return [(index, linear) for index, linear in source.arch.linears() if linear.role == DOWN]


def _sglang(plan: Plan, source: Source) -> Findings:
    schemes, experts = schemes_of(plan, source)
    yield from in_sglang(plan, source)
    if experts & _MXFP4S:
        yield Obstacle("DO NOT USE: it would skip MXFP4 experts, or fail on them; use nvfp4")
    if FP8_BLOCK in schemes and plan.attention.scheme != FP8_BLOCK:
        yield Obstacle("takes fp8-block in a mix only as --recipe, and not in --layers")
    if experts & {W8, W4} and schemes - {W8, W4}:  # it asks the mix's own label for their packing
        yield Obstacle("refuses w4 or w8 experts in a mix with any other recipe than these two")
    if experts & _INT8S:
        yield Obstacle("has no CUDA kernel for INT8 experts; use --recipe fp8 or w8")
    if INT8_STATIC in schemes:
        yield Obstacle("fails to load static INT8; use --recipe int8")
    yield from _groups(plan, _SGLANG_GROUPS)
    if MXFP4 in schemes:
        yield "leaves the inputs unrounded"


def _tensorrt(plan: Plan, source: Source) -> Findings:
    scheme = plan.attention.scheme
    has_experts = bool(source.arch.experts)
    remedy = "; export to modelopt" if _fits_modelopt(plan, source) else ""
    if source.arch.family.added:
        yield Obstacle(f"{UNCHECKED}{remedy}")
    yield from in_tensorrt(plan, source)
    if plan.mix:
        yield Obstacle(f"DO NOT USE: it would take a mix's first recipe for every layer{remedy}")
    if scheme in (*_NVFP4S, *_MXFP4S):
        yield Obstacle(f"fails to load FP4 under compressed-tensors' names{remedy}")
    if has_experts and scheme == FP8_BLOCK:
        yield Obstacle(f"DO NOT USE: it would leave these experts' scales unset{remedy}")
    if has_experts and scheme in (FP8_DYNAMIC, INT8, INT8_STATIC):
        yield Obstacle(f"has no kernel for experts in {plan.recipe}; use --recipe fp8")
    if scheme in (INT8, INT8_STATIC):
        yield Obstacle(f"its PyTorch backend has no kernel for {plan.recipe}; {ENGINE}")
    if scheme in (W8, W4):
        yield Obstacle(f"can't load {plan.recipe} from this folder{remedy or f'; {ENGINE}'}")
    if scheme == FP8_DYNAMIC:
        yield "releases up to 1.2 may reject the scales' shape"
    if plan.kv_cache and scheme == FLOAT:
        yield Obstacle(f"can't load KV scales beside float weights; {NO_CACHE}, or {ENGINE}")
    if plan.kv_cache:
        yield Obstacle(f"would ignore the KV scales; {NO_CACHE}, or {ENGINE}")


def _fits_modelopt(plan: Plan, source: Source) -> bool:
    """Whether TensorRT-LLM would run these formats from that target, so that we may point to it."""
    schemes, experts = schemes_of(plan, source)
    takes_w4 = W4 not in experts and _w4_groups(plan) <= {64, 128}
    return schemes <= {FP8, FP8_BLOCK, W4, *_NVFP4S} and takes_w4 and not plan.kv_cache


def _w4_groups(plan: Plan) -> set[int | None]:
    return {fmt.weight.group_size for fmt in plan.formats if fmt.weight and fmt.scheme == W4}


def _groups(plan: Plan, sizes: tuple[int, ...]) -> Findings:
    for size in _w4_groups(plan).difference(sizes):
        yield Obstacle(f"has no kernel for groups of {size}; use --group-size 32, 64 or 128")


SERVERS: Servers = {
    "transformers": _transformers,
    "vLLM": _vllm,
    "SGLang": _sglang,
    "TensorRT-LLM": _tensorrt,
}
