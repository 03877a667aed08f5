"""What TensorRT-LLM calls our formats and tensors, and which part of a layer a rank holds."""

from dataclasses import dataclass
from math import ceil

from distquant.config import LayoutOptions
from distquant.model import experts
from distquant.model.architecture import Architecture
from distquant.model.families import FALCON_40B, PHI3, QKV
from distquant.model.layout import Linear
from distquant.quant.formats import FLOAT, FP8, FP8_DYNAMIC, INT8, INT8_STATIC, W4, W8
from distquant.quant.plan import Plan


@dataclass(frozen=True)
class Algorithm:
    """One of TensorRT-LLM's quantization algorithms, and the tensors that it reads."""

    # This is the config's `quant_algo`.
    name: str | None
    # This tensor holds a weight's scales.
    scale_name: str | None = None
    # This tensor scales a layer's input, channel by channel, if the algorithm can do that.
    smoother_name: str | None = None
    # The per-token algorithms replace the attention module with a simpler one.
    replaces_attention: bool = False
    # The loader may round float weights itself, into the private order of its kernels.
    loader_rounds: bool = False


INPUT_SCALE = "activation_scaling_factor"
MULTIPLIER = "prequant_scaling_factor"  # This vector multiplies the input of every layer.
DIVISOR = "smoother"  # This vector divides the input of a row-parallel layer.
INPUT_TENSORS = (INPUT_SCALE, MULTIPLIER, DIVISOR)
KV_SCALE = "attention.kv_cache_scaling_factor"

ALGORITHMS = {
    FP8: Algorithm("FP8", "weights_scaling_factor"),
    FP8_DYNAMIC: Algorithm(
        "FP8_PER_CHANNEL_PER_TOKEN", "per_channel_scale", replaces_attention=True
    ),
    INT8: Algorithm(
        "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
        "per_channel_scale",
        smoother_name=DIVISOR,
        replaces_attention=True,
    ),
    # This is the one static INT8 algorithm that takes input and weight scales as they are.
    INT8_STATIC: Algorithm(
        "W8A8_SQ_PER_CHANNEL", "weights_scaling_factor", smoother_name=MULTIPLIER
    ),
    W8: Algorithm("W8A16", loader_rounds=True),
    W4: Algorithm("W4A16_AWQ", "weights_scaling_factor", smoother_name=MULTIPLIER),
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

# Ranks split the inputs of these modules. The others are column-parallel: ranks split the outputs.
ROW_PARALLEL = ("attention.dense", "mlp.proj")


def algorithm_for(plan: Plan) -> Algorithm:
    """Return the one algorithm that a checkpoint has for all of its quantized layers."""
    return ALGORITHMS[plan.attention.scheme]


def linear_modules(arch: Architecture) -> dict[str, list[Linear]]:
    """Map each linear module of a TensorRT-LLM block to the layers that are fused in it."""
    linears = arch.block(0).linears  # All blocks are alike in the models that this target takes.
    gate, up, down = experts.ROLES if arch.experts else ("gate", "up", "down")

    roles: dict[str, tuple[str, ...]] = {"attention.qkv": QKV, "attention.dense": ("o",)}
    if arch.experts or arch.family == PHI3:
        # `swiglu` applies the activation to the second half of one fused output.
        roles["mlp.fc"] = (up, gate)
    elif gate in linears:
        # `fc` is the layer under the activation, so TensorRT-LLM's `gate` is our `up`.
        roles["mlp.fc"] = (gate,)
        roles["mlp.gate"] = (up,)
    else:
        roles["mlp.fc"] = (up,)
    roles["mlp.proj"] = (down,)

    return {module: [linears[role] for role in fused] for module, fused in roles.items()}


def norm_modules(arch: Architecture) -> dict[str, str]:
    """Map the role of each norm in a block, and of any router, to its module in TensorRT-LLM."""
    if "attn_out_norm" in arch.family.norms:
        mlp_norm = "pre_feedforward_layernorm"
    elif arch.family == FALCON_40B:
        mlp_norm = "mlp_layernorm"
    else:
        mlp_norm = "post_layernorm"

    modules = {
        "attn_norm": "input_layernorm",
        "attn_out_norm": "post_layernorm",
        "mlp_norm": mlp_norm,
        "mlp_out_norm": "post_feedforward_layernorm",
        "q_norm": "attention.q_layernorm",
        "k_norm": "attention.k_layernorm",
        "router": "mlp.router",
    }
    return {role: modules[role] for role in arch.block(0).norms}


def rank_file(layout: LayoutOptions, stage: int, tp_rank: int) -> str:
    """Return the name of the file for one tensor-parallel rank of one pipeline stage."""
    return f"rank{stage * layout.tp + tp_rank}.safetensors"


def layer_prefix(arch: Architecture, layout: LayoutOptions, block: int) -> str:
    """Return the start of a block's tensor names. Each pipeline stage numbers its blocks from 0."""
    blocks_per_stage = arch.blocks // layout.pp
    return f"{LAYERS}.{block % blocks_per_stage}."


def rank_channels(arch: Architecture, role: str, tp: int, tp_rank: int) -> slice:
    """Return the channels of a layer that one of `tp` ranks holds.

    These are inputs of a row-parallel layer, and outputs of any other. With fewer KV heads than
    ranks, neighbouring ranks hold the same head.
    """
    if role in ("k", "v"):
        first_head = tp_rank * arch.kv_heads // tp
        head_count = max(1, arch.kv_heads // tp)
        return slice(first_head * arch.head_dim, (first_head + head_count) * arch.head_dim)

    width = arch.heads * arch.head_dim if role in ("q", "o") else arch.intermediate_size
    channels_per_rank = width // tp
    return slice(tp_rank * channels_per_rank, (tp_rank + 1) * channels_per_rank)


def table_rows(arch: Architecture, role: str, tp: int, tp_rank: int) -> tuple[range, int]:
    """Return the rows of an embedding or the head that a rank holds, and its rows of padding.

    All `tp` ranks have tensors of one size, so the table's end is padded with zero rows.
    """
    total_rows = arch.max_positions if role == "positions" else arch.vocab_size
    rows_per_rank = ceil(total_rows / tp)
    rows = range(total_rows)[tp_rank * rows_per_rank : (tp_rank + 1) * rows_per_rank]
    return rows, rows_per_rank - len(rows)
