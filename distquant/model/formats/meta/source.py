"""Opening a folder of Meta's shards or layer chunks as if it were a Hugging Face model."""

from math import lcm
from pathlib import Path
from typing import Any

import torch

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.families import LLAMA
from distquant.model.formats.checkpoint import ALL_ROWS, FLOAT_TYPES, Checkpoint, Stored
from distquant.model.formats.meta.checklist import check_checklist
from distquant.model.formats.meta.files import open_ranks, shard_name
from distquant.model.formats.meta.params import (
    PARAMS,
    SOURCE_CONFIG,
    make_config,
    read_params,
    with_defaults,
)
from distquant.model.formats.meta.tensors import BLOCK, KV, OUTER, PLACES, join
from distquant.model.formats.meta.tokenizer import side_file_folder, special_ids
from distquant.model.skeleton import check_sizes

# A weight goes by its role and its block, which is None outside the blocks.
WeightKey = tuple[str, int | None]
# Each weight has a part in every shard.
ShardedWeights = dict[WeightKey, list[Stored]]

_ROWS_SAMPLED_FOR_TYING = 256


def open_meta_folder(folder: Path) -> tuple[dict[str, Any], Checkpoint]:
    """Return a config.json that describes a Meta folder, and its tensors as transformers has them.

    Refuse a folder whose files are damaged, incomplete, or from more than one model.
    """
    params = read_params(folder / PARAMS)
    blocks = params["n_layers"]
    hidden_size = params["dim"]
    head_dim = hidden_size // params["n_heads"]
    check_sizes({"n_layers": blocks})

    ranks = open_ranks(folder, blocks)
    weights = _gather_weights(folder, ranks, blocks)
    _check_shard_count(folder, weights, hidden_size)

    # Each shard holds whole KV heads, so they are repeated if there are more shards than heads.
    stored_kv_heads = lcm(params["n_kv_heads"], len(ranks))
    vocab_size = join("embedding", weights["embedding", None], hidden_size, head_dim).shape[0]
    ffn_width = weights["gate", 0][0].shape[0] * len(ranks)
    _check_shapes(folder, weights, hidden_size, stored_kv_heads * head_dim, ffn_width, vocab_size)
    _check_one_model(folder, weights)
    check_checklist(folder)
    side_file_folder(folder, vocab_size)  # This refuses another model's tokenizer before any work.

    config = _recorded_config(folder, params, vocab_size, ffn_width)
    recorded_kv_heads = None
    if config:
        recorded_kv_heads = config.get("num_key_value_heads") or params["n_heads"]
    copies = _count_kv_copies(weights, stored_kv_heads, head_dim, recorded_kv_heads)
    checkpoint = {
        _transformers_name(role, block): join(role, parts, hidden_size, head_dim, copies)
        for (role, block), parts in weights.items()
    }

    if not config:
        config = make_config(params, vocab_size, ffn_width) | special_ids(folder, vocab_size)
        config["tie_word_embeddings"] = _looks_tied(checkpoint)
    kv_heads = stored_kv_heads // copies
    if kv_heads != recorded_kv_heads:
        config["num_key_value_heads"] = kv_heads
    return config, checkpoint


def _transformers_name(role: str, block: int | None) -> str:
    """Return the name that transformers' Llama has for a weight."""
    if block is None:
        return f"{LLAMA.outer[role]}.weight"
    module = LLAMA.norms.get(role) or LLAMA.module_with_role(role)
    return f"{LLAMA.blocks}.{block}.{module}.weight"


def _shard_path(folder: Path, rank: int, rank_count: int) -> Path:
    """Return what a message calls a rank: its shard, or the folder if there is only one rank."""
    return folder / shard_name(rank) if rank_count > 1 else folder


def _gather_weights(folder: Path, ranks: list[Checkpoint], blocks: int) -> ShardedWeights:
    """Collect each weight's parts from all ranks, which must hold just a float Llama's tensors."""
    keys: dict[str, WeightKey] = {place.name(): (role, None) for role, place in OUTER.items()}
    for block in range(blocks):
        for role, place in BLOCK.items():
            keys[place.name(block)] = (role, block)

    for rank, tensors in enumerate(ranks):
        _check_float(folder, tensors)
        mismatches = sorted(keys.keys() ^ tensors.keys())
        if mismatches:
            name = mismatches[0]
            verb = "lacks" if name in keys else "holds"
            raise UserError(
                f"{_shard_path(folder, rank, len(ranks))} {verb} {name}, unlike the plain "
                f"Llama of {blocks} layers that {PARAMS} describes. Use the {PARAMS} that belongs "
                "to these weights, or the model's Hugging Face folder."
            )
    return {key: [tensors[name] for tensors in ranks] for name, key in keys.items()}


def _check_float(folder: Path, tensors: Checkpoint) -> None:
    """Refuse a rank that holds quantized tensors."""
    for name, stored in tensors.items():
        if stored.dtype not in FLOAT_TYPES:
            kind = "FP8" if stored.dtype == torch.float8_e4m3fn else stored.dtype
            raise UserError(
                f"{folder} is already quantized: {name} is {kind}. Start from the float "
                "model that it was made from."
            )


def _check_shard_count(folder: Path, weights: ShardedWeights, hidden_size: int) -> None:
    """Refuse a folder that lacks its last shards, or that has one left from an earlier model.

    File names can't show either fault. But the query weight is square, so the shape of its part in
    one shard tells how many shards there should be.
    """
    queries = weights["q", 0]
    rows = queries[0].shape[0]
    columns = queries[0].shape[-1]
    if columns != hidden_size or hidden_size % rows:
        return  # `_check_shapes` has the message for this.

    needed = hidden_size // rows
    if needed != len(queries):
        remedy = "Copy every shard" if needed > len(queries) else "Move the others away"
        raise UserError(
            f"{folder} holds {len(queries)} of a model's shards, but {shard_name(0)} is one of "
            f"{needed}. {remedy}."
        )


def _check_shapes(
    folder: Path,
    weights: ShardedWeights,
    hidden_size: int,
    kv_width: int,
    ffn_width: int,
    vocab_size: int,
) -> None:
    """Refuse a weight whose parts have unexpected shapes for these sizes, or differ in type."""
    rows_by_role = {
        "k": kv_width,
        "v": kv_width,
        "gate": ffn_width,
        "up": ffn_width,
        "embedding": vocab_size,
        "head": vocab_size,
    }
    for (role, block), parts in weights.items():
        shape = [rows_by_role.get(role, hidden_size)]
        axis = PLACES[role].axis
        if axis is not None:
            shape.append(ffn_width if role == "down" else hidden_size)
            if role == "embedding" and parts[0].shape[-1] != hidden_size:
                axis = 1  # Llama 1 and 2 split the embedding's columns.
            shape[axis] //= len(parts)

        dtype = parts[0].dtype
        for rank, part in enumerate(parts):
            if list(part.shape) != shape or part.dtype != dtype:
                raise UserError(
                    f"In {_shard_path(folder, rank, len(parts))}, {PLACES[role].name(block)} is "
                    f"{list(part.shape)} {part.dtype}, but {PARAMS} and the other tensors imply "
                    f"{shape} {dtype}. Use files that belong together, or convert the original "
                    "model again."
                )


def _check_one_model(folder: Path, weights: ShardedWeights) -> None:
    """Refuse shards of different models. Each holds a full copy of every norm, and those agree."""
    for (role, block), (first, *others) in weights.items():
        if PLACES[role].axis is not None or not others:
            continue
        norm = first.read(ALL_ROWS)
        for rank, other in enumerate(others, start=1):
            if not torch.allclose(other.read(ALL_ROWS), norm, rtol=0, atol=0, equal_nan=True):
                raise UserError(
                    f"{folder / shard_name(rank)} and {shard_name(0)} differ in "
                    f"{PLACES[role].name(block)}, so they are of two models, or one is damaged. "
                    "Copy all the shards of one model again."
                )


def _recorded_config(
    folder: Path, params: dict[str, Any], vocab_size: int, ffn_width: int
) -> dict[str, Any]:
    """Return the config that distquant wrote this folder from, with later edits of params.json.

    The result is empty if another tool wrote the folder, or if its sizes have been edited since.
    """
    if not (folder / SOURCE_CONFIG).is_file():
        return {}
    record = read_json(folder / SOURCE_CONFIG)
    config = dict(record.get("config", {}))
    written = with_defaults(record.get("params", {}))

    edited = {key for key in params | written if params.get(key) != written.get(key)}
    edited_rope = {key for key in edited if "rope" in key}
    if edited - edited_rope - {"norm_eps"}:
        return {}

    if "norm_eps" in edited:
        config["rms_norm_eps"] = params["norm_eps"]
    if edited_rope:
        config.pop("rope_parameters", None)
        derived = make_config(params, vocab_size, ffn_width)
        for key in ("rope_theta", "rope_scaling", "max_position_embeddings"):
            config[key] = derived[key]
    return config


def _count_kv_copies(
    weights: ShardedWeights, stored_heads: int, head_dim: int, recorded_heads: int | None
) -> int:
    """Return how many times in a row the shards store each KV head, by comparing their values.

    If the model's own number of KV heads was recorded, only that number is tried.
    """
    kv_weights = [parts for (role, _), parts in weights.items() if role in KV]
    candidates = [recorded_heads] if recorded_heads else range(1, stored_heads)
    for distinct_heads in candidates:
        copies, remainder = divmod(stored_heads, distinct_heads)
        if copies < 2 or remainder:
            continue
        # If no head is repeated, the first comparison ends this.
        if all(_repeats_heads(parts, head_dim, copies) for parts in kv_weights):
            return copies
    return 1


def _repeats_heads(parts: list[Stored], head_dim: int, copies: int) -> bool:
    """Return whether a key or value weight's parts hold each head `copies` times in a row."""
    heads: list[torch.Tensor] = []
    for part in parts:
        heads += part.read(ALL_ROWS).split(head_dim)
    repeats = [number for number in range(len(heads)) if number % copies]
    return all(torch.equal(heads[number], heads[number - 1]) for number in repeats)


def _looks_tied(checkpoint: Checkpoint) -> bool:
    """Return whether the embedding and the head start alike, as Meta stores a tied head twice.

    `open_source` compares the remaining rows before it drops either tensor.
    """
    rows = slice(_ROWS_SAMPLED_FOR_TYING)
    embedding = checkpoint[_transformers_name("embedding", None)].read(rows)
    head = checkpoint[_transformers_name("head", None)].read(rows)
    return torch.equal(embedding, head)
