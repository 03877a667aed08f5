"""What TensorRT-LLM calls our formats and tensors, and which part of a layer a rank holds."""

from dataclasses import dataclass

from distquant.config import LayoutOptions
from distquant.model import experts
from distquant.model.architecture import Architecture
from distquant.model.families import FALCON_40B, PHI3, QKV
from distquant.model.layout import Linear
from distquant.quant.formats import FLOAT, FP8, FP8_DYNAMIC, INT8, INT8_STATIC, W4, W8
from distquant.quant.plan import Plan


@dataclass(frozen=True)
class Algorithm:
    name: str | None  # `quant_algo`
    scale: str | None = None  # the tensor of a weight's scales
    smoother: str | None = None  # the tensor by which it can scale an input, if any
    own_attention: bool = False  # it replaces the attention module with a simpler one
    rounds: bool = False  # its loader rounds float weights, into its kernels' private order


INPUT_SCALE = "activation_scaling_factor"
MULTIPLIER = "prequant_scaling_factor"  # multiplies the input of every layer
DIVISOR = "smoother"  # divides the input of a row layer
OF_THE_INPUT = (INPUT_SCALE, MULTIPLIER, DIVISOR)
KV_SCALE = "attention.kv_cache_scaling_factor"

ALGORITHMS = {
    FP8: Algorithm("FP8", "weights_scaling_factor"),
    FP8_DYNAMIC: Algorithm("FP8_PER_CHANNEL_PER_TOKEN", "per_channel_scale", own_attention=True),
    INT8: Algorithm("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", "per_channel_scale", DIVISOR, True),
    # The one static algorithm that takes input and weight scales as they are.
    INT8_STATIC: Algorithm("W8A8_SQ_PER_CHANNEL", "weights_scaling_factor", MULTIPLIER),
    W8: Algorithm("W8A16", rounds=True),
    W4: Algorithm("W4A16_AWQ", "weights_scaling_factor", MULTIPLIER),
    FLOAT: Algorithm(None),
}

LAYERS = "transformer.layers"
OUTER = {
    "embedding": "transformer.vocab_embedding",
    "positions": "transformer.position_embedding",
    "embedding_norm": "transformer.ln_embed",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}

# Ranks share out the inputs of these modules, and the outputs of the others.
ROW_MODULES = ("attention.dense", "mlp.proj")


def algorithm(plan: Plan) -> Algorithm:
    """A checkpoint has one, for all layers that are not float."""
    return ALGORITHMS[plan.attention.scheme]


def linears(arch: Architecture) -> dict[str, list[Linear]]:
    """Module -> the layers that are fused in it. All blocks are alike."""
    gate, up, down = experts.ROLES if arch.experts else ("gate", "up", "down")
    own = arch.block(0).linears
    first: dict[str, tuple[str, ...]] = {"mlp.fc": (up,)}
    if arch.experts or arch.family == PHI3:  # `swiglu` puts the second half under the activation
        first = {"mlp.fc": (up, gate)}
    elif gate in own:  # `fc` is the layer under the activation, so its `gate` is our `up`
        first = {"mlp.fc": (gate,), "mlp.gate": (up,)}
    roles = {"attention.qkv": QKV, "attention.dense": ("o",), **first, "mlp.proj": (down,)}
    return {module: [own[role] for role in fused] for module, fused in roles.items()}


def norms(arch: Architecture) -> dict[str, str]:
    """Role -> module."""
    family = arch.family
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
    return {role: modules[role] for role in arch.block(0).norms}


def rank_file(layout: LayoutOptions, stage: int, part: int) -> str:
    return f"rank{stage * layout.tp + part}.safetensors"


def layer_prefix(arch: Architecture, layout: LayoutOptions, block: int) -> str:
    """Each pipeline stage numbers its layers from 0."""
    return f"{LAYERS}.{block % (arch.blocks // layout.pp)}."


def share(arch: Architecture, role: str, tp: int, part: int) -> slice:
    """The channels of a layer that a rank holds. With too few KV heads, neighbours share one."""
    if role in ("k", "v"):
        start = part * arch.kv_heads // tp * arch.head_dim
        return slice(start, start + max(1, arch.kv_heads // tp) * arch.head_dim)
    size = (arch.heads * arch.head_dim if role in ("q", "o") else arch.intermediate_size) // tp
    return slice(part * size, (part + 1) * size)


def table_rows(arch: Architecture, role: str, tp: int, part: int) -> tuple[range, int]:
    """The rows of an embedding or the head that a rank holds, and how many zero rows follow."""
    total = arch.max_positions if role == "positions" else arch.vocab_size
    size = -(-total // tp)
    rows = range(total)[part * size : (part + 1) * size]
    return rows, size - len(rows)
