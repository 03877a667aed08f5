"""The type that each tensor gets under one of llama.cpp's recipes.

A recipe such as Q4_K_M names a main type, and `llama-quantize` gives wider ones to the tensors that
it deems sensitive. These are its rules when it has an importance matrix, so that a file of ours is
as large and as fast as one of theirs with the same name.
"""

from dataclasses import dataclass, replace

from distquant.model.source import Source
from distquant.quant.formats import FLOAT, GGML_TYPES, LayerFormat, WeightFormat
from distquant.quant.plan import Part, Plan, Smoothing, layer_name
from distquant.writers.gguf.families import model_pieces
from distquant.writers.gguf.pieces import Piece

# llama.cpp gives a row that 256 doesn't divide one of these types, whose packets have 32 weights.
_FALLBACKS = {
    "q6_k": "q8_0",
    "q5_k": "q5_1",
    "q4_k": "q5_0",
    "iq4_xs": "iq4_nl",
    "q3_k": "q4_0",
    "q2_k": "q4_0",
}
# A packet of ours can't reach across two heads that the file puts apart. llama.cpp rounds after it
# has moved them, so such a tensor gets the type of 32 whose size is nearest to theirs.
_WITHIN_A_HEAD = _FALLBACKS | {"q5_k": "q5_0", "q4_k": "iq4_nl", "q3_k": "iq4_nl", "q2_k": "iq4_nl"}
_VALUE_KINDS = ("attn_v", "attn_qkv")
_DEPTH_OF_70B = 80


@dataclass(frozen=True)
class _Traits:
    """What llama.cpp's rules ask about a model."""

    blocks: int
    queries_per_key: int
    has_eight_experts: bool
    is_70b: bool

    @classmethod
    def of(cls, source: Source) -> "_Traits":
        config = source.config.get_text_config()
        queries_per_key = config.num_attention_heads // config.num_key_value_heads
        is_llama_or_qwen2 = source.arch.model_type in ("llama", "mistral", "qwen2")
        is_70b = is_llama_or_qwen2 and source.arch.blocks == _DEPTH_OF_70B and queries_per_key > 1
        return cls(source.arch.blocks, queries_per_key, source.arch.experts == 8, is_70b)


def with_llama_cpps_types(plan: Plan, source: Source) -> Plan:
    """Return the plan with a type for each tensor, the embedding and the head included.

    A layer that the user has given another recipe gets that recipe's main type.
    """
    traits = _Traits.of(source)
    assigned = {layer for part in plan.mix for layer in part.layers}
    types: dict[Piece, str | None] = {}
    for piece in matrix_pieces(source):
        assert piece.block is not None
        ggml_type = plan.layer(piece.block, piece.linears[0]).ggml_type
        if ggml_type and layer_name(piece.block, piece.linears[0]) not in assigned:
            ggml_type = _mixed_type(ggml_type, piece.kind, piece.block, traits)
        types[piece] = fitted_type(ggml_type, piece)

    typed = with_types(plan, source, types, plan.attention.ggml_type)
    return replace(typed, scales="positive")  # These types have one rule, whatever --scales says.


def matrix_pieces(source: Source) -> list[Piece]:
    """List one piece for each linear module of the blocks: the one whose type is hardest to fit."""
    model_pieces(source, None)  # This refuses an unknown tensor outside the blocks too.
    by_module: dict[tuple[int, str], Piece] = {}
    for block in range(source.arch.blocks):
        for piece in model_pieces(source, block):
            if piece.linears:
                by_module.setdefault((block, piece.origin), piece)
    return list(by_module.values())


def fitted_type(ggml_type: str | None, piece: Piece) -> str | None:
    """Return the type, or the one that takes its place in this piece's rows. None means float."""
    if ggml_type is None:
        return None
    if piece.origin_shape[-1] % GGML_TYPES[ggml_type].packet_size:
        ggml_type = _FALLBACKS.get(ggml_type, ggml_type)
    if piece.unbroken_columns % GGML_TYPES[ggml_type].packet_size:
        ggml_type = _WITHIN_A_HEAD.get(ggml_type, ggml_type)
    return None if piece.unbroken_columns % GGML_TYPES[ggml_type].packet_size else ggml_type


def with_types(
    plan: Plan, source: Source, types: dict[Piece, str | None], main_type: str | None
) -> Plan:
    """Return the plan with these types for its matrices, and the tables that suit `main_type`."""
    plan = replace(plan, target_mix=())
    layers_by_part: dict[tuple[str | None, Smoothing], list[str]] = {}
    for piece, ggml_type in types.items():
        assert piece.block is not None
        for linear in piece.linears:
            if ggml_type != plan.layer(piece.block, linear).ggml_type:
                key = (ggml_type, plan.smoothing(piece.block, linear))
                layers_by_part.setdefault(key, []).append(layer_name(piece.block, linear))

    parts = []
    for (ggml_type, smooth), layers in layers_by_part.items():
        layer_format = LayerFormat(GGML_TYPES[ggml_type]) if ggml_type else FLOAT
        parts.append(Part(ggml_type or "float", layer_format, smooth, tuple(layers)))

    embedding, head = _table_formats(main_type, source)
    # A tied head is the embedding, which feedback fitted to the head's inputs would harm.
    is_calibrated = head is not None and head.searched and plan.is_smoothed and not source.tied
    return replace(
        plan,
        target_mix=tuple(parts),
        embedding=embedding,
        head=LayerFormat(head),
        stored_head=is_calibrated,
    )


def _table_formats(
    main_type: str | None, source: Source
) -> tuple[WeightFormat | None, WeightFormat | None]:
    """Return the formats of the embedding and of the head. A tied matrix counts as the head."""
    if main_type is None:
        return None, None
    table = Piece(None, None, "", (source.arch.vocab_size, source.arch.embedding_size))
    head_type = fitted_type("q8_0" if main_type == "q8_0" else "q6_k", table)
    embedding_type = head_type if source.tied else fitted_type(main_type, table)
    return GGML_TYPES.get(str(embedding_type)), GGML_TYPES.get(str(head_type))


def _mixed_type(main: str, kind: str, block: int, traits: _Traits) -> str:
    """Return the type that a recipe with this main type gives to one kind of tensor in a block."""
    if traits.has_eight_experts and kind in (*_VALUE_KINDS, "attn_k"):
        return "q8_0"
    if kind in _VALUE_KINDS:
        value_type = _value_type(main, block, traits)
        return "q5_k" if traits.is_70b and value_type in ("q3_k", "q4_k") else value_type
    if kind.startswith("ffn_down"):
        return _down_type(main, block, traits.blocks)
    if kind == "attn_output" and traits.has_eight_experts:
        return "q5_k" if main in ("q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs") else main
    if kind == "attn_output":
        return {"q2_k": "q3_k", "q3_k": "q4_k"}.get(main, main)
    return main


def _value_type(main: str, block: int, traits: _Traits) -> str:
    has_small_values = traits.queries_per_key >= 4
    if main == "q2_k":
        return "q4_k" if has_small_values else "q3_k"
    if main == "q3_k":
        return "q5_k" if block < 2 else "q4_k"
    if main in ("iq4_nl", "iq4_xs") and has_small_values:
        return "q5_k"
    if main in ("q4_k", "q5_k") and _gets_more_bits(block, traits.blocks):
        return "q6_k"
    return main


def _down_type(main: str, block: int, blocks: int) -> str:
    if main == "q2_k":
        return "q3_k"
    if main == "q3_k":
        return "q5_k" if block < blocks // 16 else "q4_k"
    if main in ("q4_k", "q5_k") and _gets_more_bits(block, blocks):
        return "q6_k"
    return main


def _gets_more_bits(block: int, blocks: int) -> bool:
    """Tell whether a block is in the first or the last eighth, or is every third one between."""
    first_eighth = blocks // 8
    return block < first_eighth or block >= 7 * blocks // 8 or (block - first_eighth) % 3 == 2
