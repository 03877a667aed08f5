"""Rules for which servers load a plan under compressed-tensors' labels. See docs/targets/hf.md.

`schemes.py` says which servers take each scheme. The rules here are the exceptions and remedies.
"""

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
    MXFP8,
    NVFP4,
    NVFP4_WEIGHTS,
    W2,
    W3,
    W4,
    W4A8,
    W5,
    W6,
    W8,
    LayerFormat,
)
from distquant.quant.plan import Plan
from distquant.writers.findings import Findings, Obstacle, Option, Servers
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks
from distquant.writers.hf.head_rules import (
    sglang_head_findings,
    tensorrt_head_findings,
    vllm_head_findings,
)
from distquant.writers.hf.schemes import SCHEMES
from distquant.writers.hf.trial import decodes_to_bfloat16, trial_obstacle
from distquant.writers.parallelism import MOST_RANKS, most_ranks
from distquant.writers.servers import (
    DROP_KV_CACHE,
    TENSORRT_W4_GROUP_SIZES,
    UNCHECKED_FAMILY,
    USE_TRTLLM_BUILD,
    expert_schemes,
    quantized_schemes,
    scheme_findings,
    sglang_model_findings,
    tensorrt_model_findings,
    vllm_model_findings,
)

# The servers' CUDA kernels take integers in groups of these sizes. vLLM has one more for `w4`.
_GROUP_SIZES = {32, 64, 128}
_VLLM_W4_GROUP_SIZES = {*_GROUP_SIZES, 256}
# vLLM's kernels for `w8` and MXFP4 experts work in tiles of this width.
_EXPERT_TILE = 128
_W4A8_EXPERT_TILE = 256
_WORD_BITS = 32

_INT8_SCHEMES = {INT8, INT8_STATIC}
_NVFP4_SCHEMES = {NVFP4, NVFP4_WEIGHTS}
_MXFP4_SCHEMES = {MXFP4, MXFP4_WEIGHTS}
_FP4_SCHEMES = _NVFP4_SCHEMES | _MXFP4_SCHEMES
_ASYMMETRIC_W8 = W8.with_zero_points()
# Marlin's kernels take these, and SGLang has no others for integers with float inputs.
_MARLIN_SCHEMES = {W8, W4, W4.with_zero_points()}
_HUMMING_SCHEMES = {W6, W6.with_zero_points(), W5, W5.with_zero_points(), W3, W2, _ASYMMETRIC_W8}
_PACKED_SCHEMES = {*_MARLIN_SCHEMES, *_HUMMING_SCHEMES, W4A8}


def _transformers_findings(plan: Plan, source: Source) -> Findings:
    """Yield what transformers would make of an `hf` export."""
    if not plan.attention.weight and not plan.kv_cache:
        return
    if has_mxfp4_stacks(plan, source.arch):
        yield "where Triton is installed, it fetches its MXFP4 kernels from the hub"
        return

    family = source.arch.model_type
    yield "needs compressed-tensors"
    schemes = quantized_schemes(plan, source)
    if family == "falcon" and schemes & _FP4_SCHEMES:
        yield Obstacle("fails to load this family in FP4", "Use --recipe int8 or fp8")
    if any(map(decodes_to_bfloat16, schemes)) and source.dtype_name != "bfloat16":
        yield Option("dtype", "bfloat16")
    yield from _transformers_expert_findings(plan, source)
    if plan.kv_cache and family in ("falcon", "bloom"):
        yield Obstacle("would ignore this family's KV scales", DROP_KV_CACHE)

    if source.arch.family.added:
        obstacle = trial_obstacle(plan, source)
        if obstacle:
            yield obstacle


def _transformers_expert_findings(plan: Plan, source: Source) -> Findings:
    """Yield what transformers would make of the experts in a folder with quantization labels."""
    forms = [layout.form for layout in source.arch.layouts if layout.form]
    if not forms:
        return
    experts = expert_schemes(plan, source)

    reads_only_stacks = not forms[0].loads_apart and not forms[0].repeated
    if reads_only_stacks:
        if experts - {FLOAT}:
            yield Obstacle("would find no experts, and initialize them at random", silent=True)
        return

    if experts & _NVFP4_SCHEMES:
        yield Obstacle("would load NVFP4 experts without their global scales", silent=True)
    if experts & _INT8_SCHEMES:
        yield Obstacle("fails to load INT8 experts", "Use --recipe w8, w4 or fp8-dynamic")
    if FP8_BLOCK in experts:
        yield Obstacle("fails to load experts in fp8-block", "Use --recipe fp8-dynamic")
    if MXFP8 in experts:
        yield Obstacle("fails to load experts in mxfp8", "Use --recipe fp8-dynamic")
    if any(scheme.weight and scheme.weight.asymmetric for scheme in experts):
        yield Obstacle("fails to load experts with zero points", "Use a symmetric recipe")
    if FLOAT in experts:
        yield Obstacle(
            "fails to load float experts beside quantization labels",
            "Use --recipe w8, w4 or fp8-dynamic, and keep no expert in float",
        )
    if len(experts) > 1:
        yield Obstacle("would decode every block's experts by one recipe", silent=True)
    if any(scheme.input for scheme in experts):
        yield "leaves the experts' inputs unquantized"


def _vllm_findings(plan: Plan, source: Source) -> Findings:
    """Yield what vLLM would make of an `hf` export."""
    family = source.arch.model_type
    schemes = quantized_schemes(plan, source)
    experts = expert_schemes(plan, source)
    yield from vllm_model_findings(plan, source)

    if family == "falcon" and schemes & _PACKED_SCHEMES:
        yield Obstacle("refuses Falcon's unpacked weights", "Use --recipe int8")
    # vLLM reorders every tensor of BLOOM's fused layer by head, even a single scale or a shape.
    if family == "bloom" and schemes - {FP8_DYNAMIC, INT8, *_MXFP4_SCHEMES}:
        yield Obstacle("fails to load BLOOM in this recipe", "Use --recipe fp8-dynamic or int8")
    if INT8_STATIC in experts:
        yield Obstacle("refuses static INT8 experts", "Use --recipe int8")
    if plan.kv_cache == "int8":
        yield Obstacle("refuses an INT8 KV cache", "Use --kv-cache fp8")
    yield from _group_size_obstacles(plan, _VLLM_W4_GROUP_SIZES)
    yield from _zero_point_obstacles(plan, source)
    yield from vllm_head_findings(plan, source)

    # gpt-oss's published layout has other kernels, without these limits.
    is_gpt_oss_layout = has_mxfp4_stacks(plan, source.arch)
    if MXFP4_WEIGHTS in schemes and not is_gpt_oss_layout:
        yield "from Blackwell on, it quantizes the inputs too, as for mxfp4"
    if _ASYMMETRIC_W8 in experts:
        yield Obstacle("has no kernel for w8 experts with zero points", "Leave out --asymmetric")
    possible_experts = experts | _promoted_expert_schemes(plan, experts)
    if W8 in possible_experts and possible_experts & {*_HUMMING_SCHEMES, W4A8}:
        yield Obstacle(
            "can't run some experts in w8 and others in w2, w3, w5, w6 or w4a8",
            "Use w6 in place of w8",
        )
    if W8 in experts:
        yield from _vllm_w8_expert_findings(experts, source)
    if W4A8 in experts:
        yield from _vllm_w4a8_expert_findings(plan, source)
    if W4A8 in schemes and source.dtype_name != "bfloat16":  # Its kernel gives no other type.
        yield Option("dtype", "bfloat16")
    if experts & _MXFP4_SCHEMES and not is_gpt_oss_layout:
        yield from _vllm_mxfp4_expert_findings(plan, source)
    yield from scheme_findings("vLLM", SCHEMES, plan, source)


def _promoted_expert_schemes(plan: Plan, experts: set[LayerFormat]) -> set[LayerFormat]:
    """Return the scheme that a size budget may give to some blocks' experts, if there is one."""
    if plan.max_size is None or plan.feed_forward.scheme not in experts:
        return set()
    return {plan.mix[-1].format.scheme}


def _vllm_w4a8_expert_findings(plan: Plan, source: Source) -> Findings:
    """Yield the limits that vLLM's loader sets on the widths of `w4a8` experts."""
    ranks = MOST_RANKS
    for index, down in _expert_down_layers(source):
        if plan.layer(index, down) != W4A8:
            continue
        hidden_size, inner_size = down.shape[-2:]
        if hidden_size % _W4A8_EXPERT_TILE or inner_size % _W4A8_EXPERT_TILE:
            reason = f"runs w4a8 experts only if their widths are multiples of {_W4A8_EXPERT_TILE}"
            yield Obstacle(reason, "Add --layers experts=w4")
        ranks = min(ranks, most_ranks(inner_size, _W4A8_EXPERT_TILE))
    if ranks < MOST_RANKS:
        yield f"w4a8 experts need --enable-expert-parallel for tensor parallelism over {ranks}"


def _vllm_w8_expert_findings(experts: set[LayerFormat], source: Source) -> Findings:
    """Yield the option and the limits of Marlin, vLLM's only kernel for `w8` experts."""
    hidden_sizes = [down.shape[-2] for _, down in _expert_down_layers(source)]
    if any(size % _EXPERT_TILE for size in hidden_sizes):
        yield Obstacle(f"runs w8 experts only if the hidden size is a multiple of {_EXPERT_TILE}")
    if INT8 in experts:  # The option holds for all experts, and Marlin has no kernel for these.
        yield Obstacle("can't run experts in both w8 and int8", "Give them one recipe")
    # Without the option, an H100 would get another kernel, which takes no scale for each row.
    yield Option("moe_backend", "marlin")


def _vllm_mxfp4_expert_findings(plan: Plan, source: Source) -> Findings:
    """Yield a remark if MXFP4 experts limit vLLM's tensor parallelism on Blackwell.

    There vLLM pads each rank's scales to whole tiles, and then fails if that added any.
    """
    ranks = MOST_RANKS
    for index, down in _expert_down_layers(source):
        if plan.layer(index, down) not in _MXFP4_SCHEMES:
            continue
        hidden_size, inner_size = down.shape[-2:]
        layer_ranks = 0 if hidden_size % _EXPERT_TILE else most_ranks(inner_size, _EXPERT_TILE)
        ranks = min(ranks, layer_ranks)

    if ranks == 0:
        yield f"not on Blackwell, where the experts' widths must be multiples of {_EXPERT_TILE}"
    elif ranks < MOST_RANKS:
        yield f"on Blackwell, add --enable-expert-parallel for tensor parallelism over {ranks}"


def _expert_down_layers(source: Source) -> list[tuple[int, Linear]]:
    """Return each block's index with its experts' down projection, [experts, hidden, inner]."""
    return [(index, linear) for index, linear in source.arch.linears() if linear.role == DOWN]


def _sglang_findings(plan: Plan, source: Source) -> Findings:
    """Yield each obstacle to SGLang's loading of an `hf` export, and each note as plain text."""
    schemes = quantized_schemes(plan, source)
    experts = expert_schemes(plan, source)
    yield from sglang_model_findings(plan, source)

    if experts & _MXFP4_SCHEMES:
        reason = "would skip MXFP4 experts, or fail on them"
        yield Obstacle(reason, "Use --recipe nvfp4", silent=True)
    if FP8_BLOCK in schemes and plan.attention.scheme != FP8_BLOCK:
        yield Obstacle("takes fp8-block in a mix only as --recipe, and not in --layers")
    # SGLang reads the experts' packing from the top `format` label, which a mix of packings lacks.
    if experts & _MARLIN_SCHEMES and schemes - _MARLIN_SCHEMES:
        yield Obstacle("refuses w4 or w8 experts in a mix with any other recipe than these two")
    if MXFP8 in experts:
        yield Obstacle("has no kernel for experts in mxfp8", "Use --recipe fp8-dynamic")
    if experts & _INT8_SCHEMES:
        yield Obstacle("has no CUDA kernel for INT8 experts", "Use --recipe fp8 or w8")
    if INT8_STATIC in schemes:
        yield Obstacle("fails to load static INT8", "Use --recipe int8")
    yield from _group_size_obstacles(plan, _GROUP_SIZES)
    yield from sglang_head_findings(plan, source)

    if MXFP4 in schemes:
        yield "leaves the inputs unquantized"
    yield from scheme_findings("SGLang", SCHEMES, plan, source)
    yield from _zero_point_obstacles(plan, source)


def _tensorrt_findings(plan: Plan, source: Source) -> Findings:
    """Yield what TensorRT-LLM's PyTorch backend would make of an `hf` export."""
    scheme = plan.attention.scheme
    has_experts = bool(source.arch.experts)
    use_modelopt = "Export to `modelopt` for it" if _runs_from_modelopt(plan, source) else ""
    if source.arch.family.added:
        yield Obstacle(UNCHECKED_FAMILY, use_modelopt)
    yield from tensorrt_model_findings(plan, source)
    yield from tensorrt_head_findings(plan, source)

    if plan.mix:
        yield Obstacle("would take a mix's first recipe for every layer", use_modelopt, silent=True)
    if scheme in _FP4_SCHEMES:
        yield Obstacle("can't load FP4 from this folder", use_modelopt)
    if has_experts and scheme == FP8_BLOCK:
        yield Obstacle("would leave these experts' scales unset", use_modelopt, silent=True)
    if has_experts and scheme in (FP8_DYNAMIC, *_INT8_SCHEMES):
        yield Obstacle(f"has no kernel for experts in {plan.recipe}", "Use --recipe fp8")
    if scheme in _INT8_SCHEMES:
        yield Obstacle(f"has no kernel for {plan.recipe} in its PyTorch backend", USE_TRTLLM_BUILD)
    if scheme in (W8, W4):
        remedy = use_modelopt or USE_TRTLLM_BUILD
        yield Obstacle(f"can't load {plan.recipe} from this folder", remedy)
    if scheme == FP8_DYNAMIC:
        yield "releases up to 1.2 may reject the scales' shape"

    kv_remedy = f"{DROP_KV_CACHE}. {USE_TRTLLM_BUILD}"
    if plan.kv_cache and scheme == FLOAT:
        yield Obstacle("can't load KV scales beside float weights", kv_remedy)
    if plan.kv_cache:
        yield Obstacle("would ignore the KV scales", kv_remedy)
    yield from scheme_findings("TensorRT-LLM", SCHEMES, plan, source)


def _runs_from_modelopt(plan: Plan, source: Source) -> bool:
    """Return whether TensorRT-LLM would run this plan's formats from a `modelopt` export."""
    if plan.kv_cache or plan.head.weight or W4 in expert_schemes(plan, source):
        return False
    has_labels = quantized_schemes(plan, source) <= {FP8, FP8_BLOCK, W4, *_NVFP4_SCHEMES}
    return has_labels and _w4_group_sizes(plan) <= TENSORRT_W4_GROUP_SIZES


def _w4_group_sizes(plan: Plan) -> set[int | None]:
    return {
        layer.weight.group_size for layer in plan.formats if layer.weight and layer.scheme == W4
    }


def _group_size_obstacles(plan: Plan, w4_sizes: set[int]) -> Findings:
    """Yield an obstacle if integers have a group size that a server's kernels don't take."""
    for layer in plan.requested_formats:
        if layer.weight is None or not layer.weight.follows_group_size_option:
            continue
        size = layer.weight.group_size
        if size not in (w4_sizes if layer.scheme == W4 else _GROUP_SIZES):
            yield Obstacle(f"has no kernel for groups of {size}", "Use --group-size 32, 64 or 128")


def _zero_point_obstacles(plan: Plan, source: Source) -> Findings:
    """Yield an obstacle if a layer's packed zero points end within a word.

    A server joins fused layers' zero points word by word, so the next layer's would be shifted.
    """
    for index, linear in source.arch.linears():
        weight = plan.layer(index, linear).weight
        rows = linear.shape[-2]
        if weight is None or not weight.asymmetric or rows * weight.codes.bits % _WORD_BITS == 0:
            continue
        module = linear.module.partition(".*")[0]
        yield Obstacle(
            f"needs zero points to fill whole words, and the {rows} outputs of {module} don't",
            f"Add --keep-float {module}",
        )


SERVERS: Servers = {
    "transformers": _transformers_findings,
    "vLLM": _vllm_findings,
    "SGLang": _sglang_findings,
    "TensorRT-LLM": _tensorrt_findings,
}
