"""Rules for which servers load a quantized head from an `hf` export.

A server's code for each family decides whether the head follows the labels. Where it doesn't, the
head has only a float `weight`, with no place for scales.
"""

from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.writers.findings import Findings, Obstacle

_LEAVE_IN_FLOAT = "Use --head float"

# vLLM's code for these families gives the labels to the head.
QUANTIZED_HEAD_IN_VLLM = (
    "deepseek_v3",
    "deepseek_v32",
    "falcon",
    "gemma",
    "gemma3",
    "gemma3_text",
    "gemma4",
    "gemma4_text",
    "glm4_moe",
    "glm_moe_dsa",
    "gpt_neox",
    "gptj",
    "granite",
    "granitemoe",
    "granitemoe_swa",
    "granitemoehybrid",
    "granitemoeshared",
    "kimi_k25",
    "llama",
    "llama4",
    "llama4_text",
    "minimax_m2",
    "mistral",
    "mistral3",
    "mixtral",
    "nemotron_h",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smollm3",
)
# SGLang's code does so for these families. That code was read, but never run.
_QUANTIZED_HEAD_IN_SGLANG = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def vllm_head_findings(plan: Plan, source: Source) -> Findings:
    """Yield an obstacle if the head is quantized, and vLLM would not load it."""
    yield from _head_obstacles(plan, source, QUANTIZED_HEAD_IN_VLLM)


def sglang_head_findings(plan: Plan, source: Source) -> Findings:
    """Yield an obstacle if the head is quantized, and SGLang would not load it."""
    yield from _head_obstacles(plan, source, _QUANTIZED_HEAD_IN_SGLANG)


def tensorrt_head_findings(plan: Plan, source: Source) -> Findings:
    """Yield an obstacle if the head is quantized, since TensorRT-LLM reads only the first group."""
    yield from _head_obstacles(plan, source, ())


def _head_obstacles(plan: Plan, source: Source, families: tuple[str, ...]) -> Findings:
    """Yield the obstacles to a quantized head in a server that takes one in these families."""
    weight = plan.head.weight
    if weight is None:
        return
    if source.arch.model_type not in families:
        yield Obstacle("is not known to load a quantized head in this family", _LEAVE_IN_FLOAT)
    # Servers expect every tensor of the head to have a row for each token, or no rows at all.
    if weight.per == "block":
        yield Obstacle("can't load a head in fp8-block", "Use --head fp8-dynamic")
    if weight.asymmetric and source.arch.vocab_size * weight.codes.bits % 32:
        yield Obstacle(
            f"can't load the head's zero points, as {source.arch.vocab_size} of them fill no whole "
            "number of words",
            "Give the head a symmetric recipe",
        )
