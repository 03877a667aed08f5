"""A folder of Meta shards or layer chunks, presented as a Hugging Face model."""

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
from distquant.model.formats.meta.tokenizer import companion_folder, special_ids
from distquant.model.skeleton import check_sizes

# By role and block, which is None outside the blocks: the tensor's part in each shard.
Parts = dict[tuple[str, int | None], list[Stored]]


def open_meta_folder(folder: Path) -> tuple[dict[str, Any], Checkpoint]:
    """The config.json that describes it, and its tensors under transformers' names."""
    params = read_params(folder / PARAMS)
    check_sizes({"n_layers": params["n_layers"]})
    hidden_size, head_dim = params["dim"], params["dim"] // params["n_heads"]
    parts = _gather(folder, open_ranks(folder, params["n_layers"]), params["n_layers"])
    _check_shards(folder, parts, hidden_size)
    shards = len(parts["q", 0])
    # Each shard holds whole KV heads, so more shards than heads means repeated ones.
    stored_heads = lcm(params["n_kv_heads"], shards)
    vocab = join("embedding", parts["embedding", None], hidden_size, head_dim).shape[0]
    ffn = parts["gate", 0][0].shape[0] * shards
    _check_shapes(folder, parts, hidden_size, stored_heads * head_dim, ffn, vocab)
    _check_one_model(folder, parts)
    check_checklist(folder)
    companion_folder(folder, vocab)  # refuses another model's tokenizer now, and not in the export

    config = _source_config(folder, params, vocab, ffn)
    known = config and (config.get("num_key_value_heads") or params["n_heads"])
    copies = _kv_copies(parts, stored_heads, head_dim, known or None)
    checkpoint = {
        _hf_name(role, block): join(role, stored, hidden_size, head_dim, copies)
        for (role, block), stored in parts.items()
    }
    if not config:
        config = make_config(params, vocab, ffn) | special_ids(folder, vocab)
        config["tie_word_embeddings"] = _looks_tied(checkpoint)
    if stored_heads // copies != known:
        config["num_key_value_heads"] = stored_heads // copies
    return config, checkpoint


def _hf_name(role: str, block: int | None) -> str:
    if block is None:
        return f"{LLAMA.outer[role]}.weight"
    return f"{LLAMA.blocks}.{block}.{LLAMA.norms.get(role) or LLAMA.module_of(role)}.weight"


def _gather(folder: Path, ranks: list[Checkpoint], blocks: int) -> Parts:
    """Every rank must hold exactly a float Llama's tensors."""
    keys: list[tuple[str, int | None]] = [(role, None) for role in OUTER]
    keys += [(role, block) for block in range(blocks) for role in BLOCK]
    names = {PLACES[role].name(block): (role, block) for role, block in keys}
    for rank, tensors in enumerate(ranks):
        where = folder / shard_name(rank) if len(ranks) > 1 else folder
        for name, stored in tensors.items():
            if stored.dtype not in FLOAT_TYPES:
                kind = "FP8" if stored.dtype == torch.float8_e4m3fn else stored.dtype
                raise UserError(
                    f"{folder} is already quantized: {name} is {kind}. Start from the float "
                    "model that it was made from."
                )
        if odd := sorted(names.keys() ^ tensors.keys()):
            raise UserError(
                f"{where} {'lacks' if odd[0] in names else 'holds'} {odd[0]}, unlike the plain "
                f"Llama of {blocks} layers that {PARAMS} describes. Use the {PARAMS} that belongs "
                "to these weights, or the model's Hugging Face folder."
            )
    return {key: [tensors[name] for tensors in ranks] for name, key in names.items()}


def _check_shards(folder: Path, parts: Parts, hidden_size: int) -> None:
    """Names can't show that the last shards are missing, or that one is left from before."""
    queries = parts["q", 0]
    rows, columns = queries[0].shape[0], queries[0].shape[-1]
    if (
        columns == hidden_size
        and hidden_size % rows == 0
        and (needed := hidden_size // rows) != len(queries)
    ):
        remedy = "Copy every shard" if needed > len(queries) else "Move the others away"
        raise UserError(
            f"{folder} holds {len(queries)} of a model's shards, but {shard_name(0)} is one of "
            f"{needed}. {remedy}."
        )


def _check_one_model(folder: Path, parts: Parts) -> None:
    """Each shard holds a whole copy of every norm."""
    for (role, block), (first, *others) in parts.items():
        if PLACES[role].axis is not None or not others:
            continue
        norm = first.read(ALL_ROWS)
        for rank, other in enumerate(others, 1):
            if not torch.allclose(other.read(ALL_ROWS), norm, rtol=0, atol=0, equal_nan=True):
                raise UserError(
                    f"{folder / shard_name(rank)} and {shard_name(0)} differ in "
                    f"{PLACES[role].name(block)}, so they are of two models, or one is damaged. "
                    "Copy all the shards of one model again."
                )


def _check_shapes(
    folder: Path, parts: Parts, hidden_size: int, kv: int, ffn: int, vocab: int
) -> None:
    rows = {"k": kv, "v": kv, "gate": ffn, "up": ffn, "embedding": vocab, "head": vocab}
    for (role, block), stored in parts.items():
        axis, shape = PLACES[role].axis, [rows.get(role, hidden_size)]
        if axis is not None:
            shape.append(ffn if role == "down" else hidden_size)
            by_columns = role == "embedding" and stored[0].shape[-1] != hidden_size
            shape[1 if by_columns else axis] //= len(stored)
        for rank, part in enumerate(stored):
            if list(part.shape) != shape or part.dtype != stored[0].dtype:
                where = folder / shard_name(rank) if len(stored) > 1 else folder
                raise UserError(
                    f"In {where}, {PLACES[role].name(block)} is {list(part.shape)} {part.dtype}, "
                    f"but {PARAMS} and the other tensors imply {shape} {stored[0].dtype}. Use "
                    "files that belong together, or convert the original model again."
                )


def _source_config(folder: Path, params: dict[str, Any], vocab: int, ffn: int) -> dict[str, Any]:
    """The config that distquant wrote this folder from, with any later edits of params.json.
    Empty if there is none, or if it is of a model of other sizes."""
    if not (folder / SOURCE_CONFIG).is_file():
        return {}
    record = read_json(folder / SOURCE_CONFIG)
    config, written = dict(record.get("config", {})), with_defaults(record.get("params", {}))
    edited = {key for key in params | written if params.get(key) != written.get(key)}
    if not all("rope" in key or key == "norm_eps" for key in edited):
        return {}
    if "norm_eps" in edited:
        config["rms_norm_eps"] = params["norm_eps"]
    if edited - {"norm_eps"}:
        config.pop("rope_parameters", None)
        derived = make_config(params, vocab, ffn)
        config |= {k: derived[k] for k in ("rope_theta", "rope_scaling", "max_position_embeddings")}
    return config


def _kv_copies(parts: Parts, heads: int, head_dim: int, known_heads: int | None) -> int:
    """How often in a row each KV head is stored. Without repeats, the first comparison ends it."""
    tensors = [stored for (role, _), stored in parts.items() if role in KV]

    def is_repeated(stored: list[Stored], copies: int) -> bool:
        each = [head for part in stored for head in part.read(ALL_ROWS).split(head_dim)]
        return all(torch.equal(each[n], each[n - 1]) for n in range(heads) if n % copies)

    for distinct in [known_heads] if known_heads else range(1, heads):
        copies, left = divmod(heads, distinct)
        if copies > 1 and not left and all(is_repeated(stored, copies) for stored in tensors):
            return copies
    return 1


def _looks_tied(checkpoint: Checkpoint) -> bool:
    """Meta stores a tied head twice. `open_source` compares the rest before it drops one."""
    tables = (checkpoint[_hf_name(role, None)].read(slice(256)) for role in ("embedding", "head"))
    return torch.equal(*tables)
