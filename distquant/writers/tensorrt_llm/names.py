"""What TensorRT-LLM calls our recipes and tensors, and which part of a layer a rank holds."""

from dataclasses import dataclass

from distquant.config import Layout
from distquant.model.architecture import Architecture
from distquant.model.families import FALCON_40B, PHI3, QKV, Family


@dataclass(frozen=True)
class Algorithm:
    name: str | None  # `quant_algo`
    scale: str | None = None  # the tensor of a weight's scales
    smooths: bool = False  # it can scale an input by a vector
    own_attention: bool = False  # it replaces the attention module with a simpler one


ALGORITHMS = {
    "fp8": Algorithm("FP8", "weights_scaling_factor"),
    "fp8-dynamic": Algorithm("FP8_PER_CHANNEL_PER_TOKEN", "per_channel_scale", own_attention=True),
    "int8": Algorithm(
        "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
        "per_channel_scale",
        smooths=True,
        own_attention=True,
    ),
    # The one static algorithm that takes input and weight scales as they are.
    "int8-static": Algorithm("W8A8_SQ_PER_CHANNEL", "weights_scaling_factor", smooths=True),
    "w8": Algorithm("W8A16"),
    "w4": Algorithm("W4A16_AWQ", "weights_scaling_factor", smooths=True),
    "float": Algorithm(None),
}

INPUT_SCALE = "activation_scaling_factor"
MULTIPLIER = "prequant_scaling_factor"  # int8-static and w4 multiply every layer's input by this
DIVISOR = "smoother"  # int8 divides a row layer's input by this
OF_THE_INPUT = (INPUT_SCALE, MULTIPLIER, DIVISOR)
KV_SCALE = "attention.kv_cache_scaling_factor"

OUTER = {
    "embedding": "transformer.vocab_embedding",
    "positions": "transformer.position_embedding",
    "embedding_norm": "transformer.ln_embed",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}

# Ranks share out the inputs of these layers, and the outputs of the others.
ROW_ROLES = ("o", "down")


def linears(family: Family) -> dict[str, tuple[str, ...]]:
    """Module -> its roles, without an expert's number."""
    first: dict[str, tuple[str, ...]] = {"mlp.fc": ("up",)}
    if family.experts or family == PHI3:  # `swiglu` puts the second half under the activation
        first = {"mlp.fc": ("up", "gate")}
    elif "gate" in family.roles:  # `fc` is the layer under the activation, so `gate` is our `up`
        first = {"mlp.fc": ("gate",), "mlp.gate": ("up",)}
    return {"attention.qkv": QKV, "attention.dense": ("o",), **first, "mlp.proj": ("down",)}


def experts_in(family: Family, module: str) -> list[str]:
    """The prefixes of the roles that a module stacks along a first axis; none in a dense one."""
    return [f"expert{n}_" for n in range(family.experts)] if module.startswith("mlp.") else []


def norms(family: Family) -> dict[str, str]:
    """Role -> module."""
    modules = {
        "attn_norm": "input_layernorm",
        "attn_out_norm": "post_layernorm",
        "mlp_norm": "mlp_layernorm" if family == FALCON_40B else "post_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
        "q_norm": "attention.q_layernorm",
        "k_norm": "attention.k_layernorm",
        "router": "mlp.router",
    }
    if "attn_out_norm" in family.norms:
        modules["mlp_norm"] = "pre_feedforward_layernorm"
    return {role: modules[role] for role in family.norms}


def rank_file(layout: Layout, stage: int, part: int) -> str:
    return f"rank{stage * layout.tp + part}.safetensors"


def layer_prefix(arch: Architecture, layout: Layout, block: int) -> str:
    """Each pipeline stage numbers its layers from 0."""
    return f"transformer.layers.{block % (arch.blocks // layout.pp)}."


def share(arch: Architecture, role: str, tp: int, part: int) -> slice:
    """The channels of a layer that a rank holds. With too few KV heads, neighbours share one."""
    if role in ("k", "v"):
        start = part * arch.kv_heads // tp * arch.head_size
        return slice(start, start + max(1, arch.kv_heads // tp) * arch.head_size)
    size = (arch.heads * arch.head_size if role in ("q", "o") else arch.ffn_width) // tp
    return slice(part * size, (part + 1) * size)


def table_rows(arch: Architecture, role: str, tp: int, part: int) -> tuple[range, int]:
    """The rows of an embedding or the head that a rank holds, and how many zero rows follow."""
    total = arch.max_positions if role == "positions" else arch.vocab
    size = -(-total // tp)
    rows = range(total)[part * size : (part + 1) * size]
    return rows, size - len(rows)
